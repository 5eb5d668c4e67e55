"""Makes the files by which a job's steps reach the guard: copies of launcher.sh, and what BASH_ENV names."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from ci_matrix.core.files import write_all

LAUNCHER_SOURCE = Path(__file__).with_name("launcher.sh")
ENGINES = ("docker", "podman")


def add_program(path: Path) -> None:
    """Puts a copy of the launcher there in one move, since another step may be running that program."""
    staged = path.with_name(f".{path.name}-{os.getpid()}")
    staged.write_bytes(LAUNCHER_SOURCE.read_bytes())
    staged.chmod(0o755)
    staged.replace(path)


def add_bash_env(home: Path) -> Path:
    """Adds the file that hands a step's bash to the guard, and returns its path, for BASH_ENV."""
    return shutil.copyfile(LAUNCHER_SOURCE.with_name("bash_env.sh"), home / "bash-env")


def save_own_bash_env(home: Path, value: str | None) -> None:
    """Keeps the job's own BASH_ENV, which that file gives back to every bash."""
    write_all({home / "bash-env.own": os.fsencode("" if value is None else f"export BASH_ENV={shlex.quote(value)}\n")})


def link_in_container(program: Path) -> None:
    """Links a program from a folder on the PATH of the job's container. On the host, it does nothing."""
    nowhere = subprocess.DEVNULL
    subprocess.run(["/bin/sh", LAUNCHER_SOURCE, "link", program], stdin=nowhere, stdout=nowhere, stderr=nowhere)
