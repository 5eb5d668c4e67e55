"""What one look makes of real and made-up processes."""

import itertools
import os
import socket
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard.container_watch import ContainerActivity
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.sampler import Sampler
from ci_matrix.agent.guard.signs import Activity

PID = 2**22 + 1  # above any real pid


def sampler_of(processes, clients=()):
    tree = SimpleNamespace(sample=processes, zombies=list, root=PID)
    elsewhere = SimpleNamespace(sample=lambda processes, is_quiet: ContainerActivity(clients))
    return Sampler(tree, 1, 900, containers=lambda: elsewhere)


def seen_by(sampler, activity):
    return [sign.what for sign in sampler.look(is_quiet=True).signs if sign.activity is activity]


@pytest.mark.parametrize(
    ("names", "clients", "waits"),
    [
        ({"name": "python"}, (), []),
        ({"name": "ssh"}, (), ["it waits for ssh, whose work runs elsewhere"]),
        ({"name": "python3", "script": "sky"}, (), ["it waits for sky, whose work runs elsewhere"]),
        ({"name": "docker"}, [PID], []),
    ],
)
def test_a_client_that_is_seen_twice_is_waited_for_unless_the_guard_sees_its_work(names, clients, waits):
    sampler = sampler_of(lambda: [Process(PID, **names)], clients)
    assert [seen_by(sampler, Activity.OUTSIDE_WAIT) for _ in range(2)] == [[], waits]


@pytest.mark.parametrize(("rate", "talk"), [(0, []), (1, ["python keeps writing to a pipe or a socket"])])
def test_a_clients_polling_of_its_engine_is_no_sign_and_hides_no_other_talk(rate, talk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where no file explains the bytes
    turns = itertools.count()

    def processes():
        turn = next(turns)
        return [
            Process(PID, name="podman", written=turn * 99),
            Process(PID + 1, name="python", executable="python", written=turn * rate),
        ]

    sampler = sampler_of(processes, clients=[PID])
    sampler.look(is_quiet=True)
    assert seen_by(sampler, Activity.POLL) == talk


def test_traffic_on_a_socket_is_a_poll_and_counts_as_input():
    sampler = sampler_of(lambda: [Process(os.getpid())])
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        sampler.look(is_quiet=True)
        client.send(b"weights")
        look = sampler.look(is_quiet=True)
    assert "data keeps moving over a socket" in [sign.what for sign in look.signs]
    assert look.processes[0].new_input >= len(b"weights") and not look.has_unread_output
