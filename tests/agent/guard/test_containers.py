"""The shim in front of an engine's client, and the reading of a container from within. Real engines are in e2e/."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from ci_matrix.agent.guard import container_watch
from ci_matrix.agent.guard.containers import install_shim
from tests.support.machines import path_with
from tests.support.programs import guarded

ECHOING_CLIENT = '#!/bin/bash\nprintf "%s\\0" "$@"; cat; exit 7\n'


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def call(tmp_path):
    """Runs `docker` through the shim, and gives the words that reached the client, and the calls that were noted."""
    shim, ours = install_shim({"PATH": path_with(tmp_path, {"docker": ECHOING_CLIENT})}, None)

    def run(*words, **variables):
        environ = {**ours, **(variables or {"PYTHONFAULTHANDLER": "1"})}
        done = subprocess.run(["docker", *words], env=environ, input="typed", capture_output=True, text=True)
        *passed, stdin = done.stdout.replace(shim.mark, "MARK").split("\0")
        assert (done.returncode, stdin, done.stderr) == (7, "typed", "")
        return passed, shim.new_calls()

    run.stand_in, run.shim = shutil.which("docker", path=ours["PATH"]), shim
    return run


@pytest.mark.parametrize(
    "words", [["ps", "-a"], ["build", "-t", "run", "."], ["compose", "run", "x"], ["--version"], ["logs", "exec"]]
)
def test_a_command_that_starts_nothing_goes_through_unchanged(call, words):
    assert call(*words) == (words, [])


@pytest.mark.parametrize(
    "start", [["run"], ["create"], ["container", "run"], ["-H", "run", "--debug", "--config=/c", "run"]]
)
def test_a_new_container_is_marked_and_keeps_every_word(call, start):
    rest = ["-e", "A=two words", "image", "sh", "-c", "echo '$(x)' \"*\"\n\t;", ""]
    passed, (noted,) = call(*start, *rest)
    assert passed == [*start, "--label", f"MARK={noted.client}", *rest]
    assert noted.engine[2:] == tuple(word for word in start[:-1] if word != "container")


@pytest.mark.parametrize(
    ("options", "user"),
    [
        ([], ""),
        (["-it", "-e", "A=1", "--workdir", "/w"], ""),
        (["--user", "ci", "-w", "/w"], "ci"),
        (["-itu", "1000:1000"], "1000:1000"),
        (["-uroot", "--env=A=1"], "root"),
        (["--user=ci", "--env-file", "vars", "-d"], "ci"),
    ],
)
def test_an_exec_is_noted_with_its_container_and_its_user(call, options, user):
    passed, (noted,) = call("exec", *options, "tests", "pytest", "-u", "other")
    assert passed == [
        "exec",
        "--env",
        "MARK=1",
        "--env",
        "PYTHONFAULTHANDLER",
        *options,
        "tests",
        "pytest",
        "-u",
        "other",
    ]
    assert (noted.container, noted.user) == ("tests", user)


def test_the_guard_reaches_the_engine_that_the_step_reached(call):
    _, (noted,) = call("run", "image", DOCKER_HOST="unix:///other.sock")
    assert noted.engine[:2] == ("env", "DOCKER_HOST=unix:///other.sock")


@pytest.mark.parametrize("mount", ["--volume={}:/usr/bin/docker", "--mount=type=bind,src={},dst=/usr/bin/docker"])
def test_a_step_that_mounts_the_client_mounts_the_real_one(call, mount):
    passed, (noted,) = call("run", mount.format(call.stand_in), "image")
    assert passed[-2] == mount.format(noted.engine[1])


def test_a_variable_that_the_step_has_unset_is_not_passed_on(call):
    assert call("exec", "tests", "true", HOME="/")[0] == ["exec", "--env", "MARK=1", "tests", "true"]


@pytest.mark.parametrize(
    ("words", "is_given"),
    [
        ("run --rm image", True),
        ("run -it --gpus all -e A=1 --ipc=host --privileged --rm image tool -d", True),
        ("run --name build image", False),
        ("run -it image --rm", False),
        ("run -v /a:/b image tool --rm", False),
        ("run --rm -d image", False),
        ("run -itd --rm image", False),
        ("run --rm=false image", False),
        ("create --rm image", False),
    ],
)
def test_only_a_container_that_cannot_be_committed_is_given_a_variable(call, words, is_given):
    passed, _ = call(*words.split())
    assert passed[3 : len(passed) - len(words.split()) + 1] == ["--env", "PYTHONFAULTHANDLER"] * is_given


def test_a_call_goes_through_once_the_shim_has_gone(call):
    call.shim.script.unlink()
    assert call("run", "--rm", "image") == (["run", "--rm", "image"], [])


def test_outside_a_job_path_is_the_same_in_every_run_and_under_a_second_guard(tmp_path):
    path = path_with(tmp_path, {"docker": ECHOING_CLIENT})
    first, second = (install_shim({"PATH": path}, None)[1]["PATH"] for _ in range(2))
    assert first == second == install_shim({"PATH": first}, None)[1]["PATH"] and first.partition(":")[2] == path


def test_another_users_folder_is_not_put_on_path(tmp_path, monkeypatch):
    path = path_with(tmp_path, {"docker": ECHOING_CLIENT})
    monkeypatch.setattr(os, "getuid", lambda: 4242)
    assert install_shim({"PATH": path}, None)[1]["PATH"] == path


def test_where_no_engine_is_installed_there_is_no_shim(tmp_path):
    assert install_shim({"PATH": str(tmp_path)}, None) is None


def test_a_container_that_was_started_past_the_shim_is_left_alone_and_named(tmp_path):
    client = tmp_path / "elsewhere" / "docker"
    client.parent.mkdir()
    client.symlink_to("/bin/sh")
    done = guarded(tmp_path, [str(client), "-c", "sleep 99; true", "run"], "--busy-timeout", "2s", "--timeout", "6s")
    assert done.code == 124
    assert "it waits for docker, whose work runs elsewhere" in done.err and "the overall limit" in done.err
    assert "cannot tell which container is this step's" in done.err


def look(mark):
    return container_watch.read_view(
        subprocess.run(["sh", "-c", container_watch.LOOK, "sh", mark], capture_output=True).stdout.decode()
    )


def test_only_marked_processes_and_their_children_are_the_steps_and_their_files_are_progress(tmp_path):
    mark = f"MARK_{os.getpid()}"
    script = "exec 3>log; env -i sleep 99 & echo $!; read go; echo line >&3; echo written; read go; kill $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(["sh", "-c", script], cwd=tmp_path, env={**os.environ, mark: "1"}, **pipes) as step:
        child = int(step.stdout.readline())
        before, idle = look(mark), look(mark)
        print(file=step.stdin)
        step.stdout.readline()
        after = look(mark)
        described = subprocess.run(
            ["sh", "-c", container_watch.DESCRIBE, "sh", str(step.pid)], capture_output=True, text=True
        )
    assert {process.pid for process in after.own} == {step.pid, child}
    assert os.getpid() in {process.pid for process in after.processes}
    assert (container_watch.has_written(before, idle), container_watch.has_written(idle, after)) == (False, True)
    (description,) = container_watch.describe("here", after.own, described.stdout)
    assert (description.command, description.is_python, description.variables[mark]) == (f"sh -c {script}", False, "1")


def test_under_pid_host_the_machines_other_processes_are_neither_the_containers_nor_the_steps():
    script = ["sh", "-c", container_watch.LOOK, "sh", ""]
    # The child is named `sh` until it has started `sleep`.
    start = 'sleep 99 >&- 2>&- & while read name </proc/$!/comm && [ "$name" != sleep ]; do :; done'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{start}; "$@"; kill $!', "sh"]
    view = container_watch.read_view(
        subprocess.run([*container, *script], capture_output=True).stdout.decode(errors="replace")
    )
    assert [process.name for process in view.own] == [process.name for process in view.processes]
    assert sorted(process.name for process in view.own) == ["sh", "sleep"]


@pytest.mark.parametrize(("waits", "counts"), [("kept=$(eval $ticks)", True), ("sleep 60", False)])
def test_in_a_container_captured_output_counts_and_a_monitors_file_does_not(tmp_path, waits, counts):
    mark = f"MARK_{os.getpid()}"
    shutil.copy("/bin/sh", tmp_path / "nvidia-smi")
    script = f"""ticks='while :; do echo tick; sleep 0.05; done'; ./nvidia-smi -c "$ticks" >gpu.csv & echo; {waits}"""
    options = {"cwd": tmp_path, "env": {**os.environ, mark: "1"}, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", script], **options) as step:
        step.stdout.readline()
        views = [time.sleep(0.5) or look(mark) for _ in range(2)]
        os.killpg(step.pid, signal.SIGKILL)
    assert container_watch.has_written(*views) == counts


@pytest.mark.parametrize(
    "text", ["", 'exec: "sh": executable file not found', f"1/stat:{Path('/proc/1/stat').read_text()}"]
)
def test_a_container_whose_script_did_not_finish_is_not_seen(text):
    assert container_watch.read_view(text) is None
