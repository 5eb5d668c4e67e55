"""The signs of work that earn the busy limit."""

import itertools
import os
import socket
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.outside import OutsideActivity
from ci_matrix.agent.guard.sampler import Sampler

PID = 2**22 + 1  # above any real pid


def sampler_of(processes, outside=None):
    tree = SimpleNamespace(sample=processes, zombies=list)
    elsewhere = SimpleNamespace(sample=lambda processes: outside or OutsideActivity())
    return Sampler(tree, SimpleNamespace(inodes=(), size=0), elsewhere, 1)


@pytest.mark.parametrize(
    ("name", "outside", "work"),
    [
        ("python", None, None),
        ("ssh", None, "ssh may be running work that the guard cannot see"),
        ("docker", OutsideActivity(clients=[PID]), None),
        ("docker", OutsideActivity(clients=[PID], work="it computes"), "it computes"),
    ],
)
def test_a_client_may_be_working_unless_the_guard_sees_its_work(name, outside, work):
    look = sampler_of(lambda: [Process(PID, name=name, executable=name)], outside).look(is_quiet=True)
    assert look.sample.work == work and not look.has_unread_output


@pytest.mark.parametrize(("rate", "work"), [(0, None), (1, "python keeps writing to a pipe or a socket")])
def test_a_clients_polling_of_its_engine_is_no_work_and_hides_no_other_talk(rate, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where no file explains the bytes
    turns = itertools.count()

    def processes():
        turn = next(turns)
        return [
            Process(PID, name="podman", written=turn * 99),
            Process(PID + 1, name="python", executable="python", written=turn * rate),
        ]

    sampler = sampler_of(processes, OutsideActivity(clients=[PID]))
    sampler.look(is_quiet=True)
    assert sampler.look(is_quiet=True).sample.work == work


def test_traffic_on_a_socket_is_work_but_no_progress():
    sampler = sampler_of(lambda: [Process(os.getpid())])
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        sampler.look(is_quiet=True)
        client.send(b"weights")
        look = sampler.look(is_quiet=True)
    assert look.sample.work == "data keeps moving over a socket" and not look.has_unread_output
