"""What one step's guard learns of the job's other steps."""

import os
import signal
import subprocess
import time
import uuid

import pytest

from ci_matrix.agent import steps
from ci_matrix.agent.job import JobState
from tests.support.action import Job
from tests.support.machines import gaudi

pytestmark = pytest.mark.slow

POLL = "until [ -e done ]; do sleep 0.2; done"
TRAINING = "for i in $(seq 30); do echo step $i; sleep 0.2; done; touch done"
ENDLESS = "while sleep 0.2; do echo step $((i += 1)); done"
SERVER = "while sleep 0.2; do echo alive; done"


@pytest.fixture
def begin_step(tmp_path, monkeypatch):
    def begin(seconds):
        path = tmp_path / f"save_state_{seconds}"
        path.touch()
        os.utime(path, (seconds, seconds))
        monkeypatch.setenv("GITHUB_STATE", str(path))
        return steps.step_began()

    return begin


def test_a_step_is_in_the_background_once_a_later_one_has_begun(begin_step, tmp_path, monkeypatch):
    begin_step(100)
    began = begin_step(200)
    (tmp_path / "save_state_200").write_text("its own")
    assert steps.next_step_began(began) is None
    begin_step(300)
    monkeypatch.setenv("GITHUB_STATE", str(tmp_path / "save_state_200"))
    assert steps.next_step_began(began) == 300 * 10**9


@pytest.mark.parametrize(
    ("status", "in_container", "next_began", "is_interrupted"),
    [
        ("cancelled", True, 101, True),
        ("failure", True, 160, True),
        ("failure", True, 101, False),
        ("failure", False, 160, False),
        ("success", True, 160, False),
    ],
)
def test_finish_interrupts_only_a_step_that_the_runner_gave_up_on(
    begin_step, tmp_path, status, in_container, next_began, is_interrupted
):
    job, (ready, tell) = JobState(str(tmp_path)), os.pipe()
    if in_container:
        (tmp_path / "in-container").touch()
    begin_step(100)
    guard = os.fork()
    if not guard:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        with steps.running(job):
            os.write(tell, b"!")
            time.sleep(60)
        os._exit(0)
    os.read(ready, 1)
    begin_step(next_began)
    begin_step(900)
    left_alone = steps.interrupt_abandoned(job, status)
    os.kill(guard, signal.SIGKILL)
    assert (left_alone, os.waitpid(guard, 0)[1]) == ((0, signal.SIGINT) if is_interrupted else (1, signal.SIGKILL))


@pytest.mark.parametrize(
    ("earlier", "variables", "later", "code"),
    [
        (f"({TRAINING}) >train.log 2>&1", {}, POLL, 0),
        (f"({TRAINING})", {}, POLL, 0),
        (f"({SERVER}) >server.log 2>&1", {}, POLL, 124),
        (f"({SERVER})", {}, POLL, 124),
        (f"({ENDLESS}) >train.log 2>&1", {"GITHUB_RUN_ID": "another"}, POLL, 124),
        (f"({ENDLESS}) >train.log 2>&1", {}, "python3 -c 'import threading; threading.Event().wait(60)'", 124),
    ],
    ids=["in a file", "on the screen", "a server's file", "a server's screen", "another job's", "a deadlock"],
)
def test_a_step_may_wait_for_what_an_earlier_one_started_while_that_gets_on(tmp_path, earlier, variables, later, code):
    job = Job(tmp_path, gaudi("1.19.1"))
    job.preflight(stall_timeout="2s", busy_timeout="3s")
    command, env = ["ci-matrix", "guard", "--", "sh", "-c", f"{earlier} &"], {**job.env, **variables}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL, start_new_session=True) as first:
        first.wait()
    done = job.step(later)
    subprocess.run(["kill", "-KILL", "--", f"-{first.pid}"], capture_output=True)
    assert done.returncode == code, done.stdout


def test_a_step_under_parallel_is_not_in_the_background(begin_step, monkeypatch):
    began = begin_step(100)
    begin_step(200)
    begin_step(100)
    assert steps.is_in_background(began)
    monkeypatch.setenv("CI_MATRIX_PARALLEL", "true")
    assert not steps.is_in_background(began)


@pytest.mark.parametrize(
    ("text", "is_a_step"),
    [
        ('#!/bin/sh -l\n\ncd /__w/a/a && exec env "CI=true" sh -e /__w/_temp/b.sh\n', False),
        ("#!/bin/sh -l\nset -e\ncp -R /__w/_temp/_github_home /github/home\n", False),
        ("#!/bin/sh -l\npytest\n", True),
    ],
)
def test_the_scripts_of_kubernetes_hooks_are_no_steps(tmp_path, text, is_a_step):
    job = Job(tmp_path)
    job.preflight()
    (tmp_path / "temp" / f"{uuid.uuid1()}.sh").write_text(text)
    job.plain_step("true")
    record = job.finish()
    assert ([step.number for step in record.steps], len(record.unguarded)) == ([1 + is_a_step], is_a_step)
