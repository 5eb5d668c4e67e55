"""Lets a job's steps find the hook's shells, without taking anything from their PATH.

On the host that is GITHUB_PATH. For a job container it would make the runner drop the job's own PATH, so there bash is
reached through BASH_ENV, and sh through a link. The container does not exist while the hook runs, so a process stays
behind to wait for it.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Collection, NamedTuple

from ci_matrix.agent import docker, workflow_commands
from ci_matrix.agent.job import ENGINES, add_bash_env, add_program, runner_temp, save_own_bash_env
from ci_matrix.agent.probe import run_bounded

TEMP_IN_CONTAINER = Path("/__w/_temp")

_WORK_IN_CONTAINER = TEMP_IN_CONTAINER.parent
_LINKED = ("sh", "nice")
_PAUSE = 0.04  # seconds; the runner takes several times as long from the container's start to its first step
_LINK_SECONDS = 30
_LOG_SIZE_LIMIT = 20_000_000  # characters


class JobMessage(NamedTuple):
    """Holds the little that the hook must know of a job's workflow."""

    has_container: bool
    names: frozenset[str]  # of the variables that it may set, whose values the hook cannot learn


def read_job_message(runner: Path) -> JobMessage:
    """Reads the job's message from the runner's newest diagnostic log, the only place where the runner tells it.

    It is searched as text, since the runner's masking of secrets can break its JSON.
    """
    text = ""
    for log in sorted(runner.glob("_diag/Worker_*.log"))[-1:]:
        with log.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_LOG_SIZE_LIMIT).partition("Job message:")[2]
    return JobMessage(
        has_container=bool(re.search(r'"jobContainer": *(?!null)\S', text)),
        # A whole JSON string, as a key of `env:` is, or one within JSON that `fromJSON` may turn into `env:`.
        names=frozenset(re.findall(r'"([A-Z][A-Z_]{1,60})\\*"', text)),
    )


def put_shells_in_reach(home: Path, message: JobMessage) -> str | None:
    """Makes the hook's shells, and lets the job's steps find them. Returns why that cannot be done, if it cannot."""
    # On the host, the runner takes any `bash` on PATH for its default shell.
    may_have_bash = message.has_container or shutil.which("bash")
    for shell in (*_LINKED, "bash") if may_have_bash else _LINKED:
        add_program(home / "guarded-shells" / shell)
    if run_bounded([str(home / "guarded-shells/sh"), "-c", ":"], _LINK_SECONDS).code != 0:
        return "programs cannot be run from the runner's work folder"  # as on `noexec`, where every step would fail
    if not message.has_container:
        if any(map(shutil.which, ENGINES)):
            workflow_commands.add_to_path(home / "bin")
        workflow_commands.add_to_path(home / "guarded-shells")
        (home / "on-path").touch()
        return None
    (home / "in-container").touch()
    if "ACTIONS_RUNNER_CONTAINER_HOOKS" in os.environ and "ACTIONS_RUNNER_POD_NAME" in os.environ:
        # In Kubernetes mode, a job's own PATH wins.
        workflow_commands.add_to_path(_WORK_IN_CONTAINER / home.name / "guarded-shells")
        return None
    earlier = docker.containers_with_mount(runner_temp(), TEMP_IN_CONTAINER)
    if earlier is None:
        return "it cannot reach the Docker socket, and has no other way into a container that leaves PATH as it is"
    _link_in_background(home, earlier)
    # No link stands in for bash, so this reaches it. It must not replace a value that we cannot give back.
    if "BASH_ENV" not in message.names and "BASH_ENV" not in os.environ:
        workflow_commands.set_variable("BASH_ENV", add_bash_env(home))  # the runner translates the path for a container
    return None


def _link_in_background(home: Path, earlier: Collection[str]) -> None:
    """Forks a process that links the shells into the job's container, and ends. The runner does not wait for it."""
    steps_so_far = _steps_begun()
    sys.stdout.flush()
    if os.fork():
        return
    try:
        os.setsid()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        _link_once_started(home, earlier, steps_so_far)
    finally:
        os._exit(0)


def _link_once_started(home: Path, earlier: Collection[str], steps_so_far: int) -> None:
    """Links the shells once the job's container runs. It gives up if a step begins without one, or the job ends."""
    has_saved = False
    while home.exists():
        is_last_look = _steps_begun() > steps_so_far
        states = docker.containers_with_mount(runner_temp(), TEMP_IN_CONTAINER) or {}
        container = next((each for each in states if each not in earlier), None)
        if container and not has_saved:
            save_own_bash_env(home, docker.container_variables(container).get("BASH_ENV"))
            has_saved = True
        if container and states[container] == "running":
            _link_shells(container, _WORK_IN_CONTAINER / home.name)
            return
        if is_last_look:
            return
        time.sleep(_PAUSE)


def _link_shells(container: str, home: Path) -> None:
    """Runs the launcher inside, as root, since the container's own user may be able to write in none of its folders."""
    as_root = ["docker", "exec", "--user", "0", "--env", f"RUNNER_TEMP={TEMP_IN_CONTAINER}", container]
    shells = [str(home / "guarded-shells" / name) for name in _LINKED]
    run_bounded([*as_root, str(home / "lib/launcher"), "link", *shells], _LINK_SECONDS)


def _steps_begun() -> int:
    """Counts the job's steps so far, by the GITHUB_ENV file that the runner makes for each."""
    return sum(1 for _ in Path(os.environ["GITHUB_ENV"]).parent.glob("set_env_*"))
