"""Lets a job's steps find the hook's shells, without taking anything from their PATH.

On the host that is GITHUB_PATH. For a job container it would make the runner drop the job's own PATH, so there bash is
reached through BASH_ENV, and sh through a link. The container does not exist while the hook runs, so a process stays
behind to wait for it.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from pathlib import Path
from typing import Collection

from ci_matrix.agent import docker, file_commands
from ci_matrix.agent.hook.job_message import JobMessage
from ci_matrix.agent.job import runner_temp
from ci_matrix.agent.probe import run_bounded
from ci_matrix.agent.programs import ENGINES, add_bash_env, add_program, save_own_bash_env

_WORK_IN_CONTAINER = Path("/__w")
_TEMP_IN_CONTAINER = _WORK_IN_CONTAINER / "_temp"
_LINKED = ("sh", "nice")
_PAUSE = 0.04  # seconds; the runner takes several times as long from the container's start to its first step
_LINK_SECONDS = 30


def get_in(home: Path, message: JobMessage) -> str | None:
    """Returns why no step will be guarded, if that is so."""
    # On the host, the runner takes any `bash` on PATH for its default shell.
    for shell in (*_LINKED, "bash") if message.has_container or shutil.which("bash") else _LINKED:
        add_program(home / "guarded-shells" / shell)
    if run_bounded([str(home / "guarded-shells/sh"), "-c", ":"], _LINK_SECONDS).code != 0:
        return "programs cannot be run from the runner's work folder"  # as on `noexec`, where every step would fail
    if not message.has_container:
        if any(map(shutil.which, ENGINES)):
            file_commands.add_folder(home / "bin")
        file_commands.add_folder(home / "guarded-shells")
        (home / "on-path").touch()
        return None
    (home / "in-container").touch()
    if "ACTIONS_RUNNER_CONTAINER_HOOKS" in os.environ and "ACTIONS_RUNNER_POD_NAME" in os.environ:
        # In Kubernetes mode, a job's own PATH wins.
        file_commands.add_folder(_WORK_IN_CONTAINER / home.name / "guarded-shells")
        return None
    earlier = docker.containers_with_mount(runner_temp(), _TEMP_IN_CONTAINER)
    if earlier is None:
        return "it cannot reach the Docker socket, and has no other way into a container that leaves PATH as it is"
    _leave_behind(home, earlier)
    # No link stands in for bash, so this reaches it. It must not replace a value that we cannot give back.
    if "BASH_ENV" not in message.names and "BASH_ENV" not in os.environ:
        file_commands.set_variable("BASH_ENV", add_bash_env(home))  # the runner translates the path for a container
    return None


def _leave_behind(home: Path, earlier: Collection[str]) -> None:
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
    """Waits until the container runs, or a step has begun without one, or the job is over."""
    has_saved = False
    while home.exists():
        is_last_look = _steps_begun() > steps_so_far
        states = docker.containers_with_mount(runner_temp(), _TEMP_IN_CONTAINER) or {}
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
    as_root = ["docker", "exec", "--user", "0", "--env", f"RUNNER_TEMP={_TEMP_IN_CONTAINER}", container]
    shells = [str(home / "guarded-shells" / name) for name in _LINKED]
    run_bounded([*as_root, str(home / "lib/launcher"), "link", *shells], _LINK_SECONDS)


def _steps_begun() -> int:
    """The runner makes a new GITHUB_ENV for each."""
    return sum(1 for _ in Path(os.environ["GITHUB_ENV"]).parent.glob("set_env_*"))
