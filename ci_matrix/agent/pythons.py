"""Finds the Python environments that a job's steps use, and the accelerator wheels in each."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping, MutableMapping

from ci_matrix.agent.probe import run_bounded
from ci_matrix.software.installed import Wheel, installed_wheels

_LOG = logging.getLogger(__name__)
_LIMIT = 10  # seconds
_HOME_VARIABLES = ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "CONDA_PREFIX")
# The user's own folder joins sys.path only once it exists, which may be after a later step.
_ASK = """import site, sys
folders, user = [folder for folder in sys.path if folder], site.ENABLE_USER_SITE and site.getusersitepackages()
if user and user not in folders:
    folders.insert(min([i for i, folder in enumerate(folders) if folder in site.getsitepackages()] or [0]), user)
print('', sys.version.split()[0], *folders, *site.getsitepackages(), '', sep='\\0')"""


@dataclass(frozen=True)
class Environment:
    wheels: tuple[Wheel, ...]
    is_on_path: bool = True  # else it was only found in one of the job's folders
    is_chosen: bool = False  # someone picked it for the job, so it is not just the Python that the machine has


def ask_python(python: str, environ: Mapping[str, str] | None = None) -> tuple[str | None, list[str]]:
    """Gives an interpreter's version, and the folders in which it looks for packages."""
    answer = run_bounded([python, "-B", "-c", _ASK], _LIMIT, environ).output.split("\0")[1:-1]
    _LOG.debug("%s answered %s", python, answer)
    return (answer[0], list(dict.fromkeys(answer[1:]))) if answer else (None, [])


def find_environments(environ: Mapping[str, str], known_folders: MutableMapping[str, list[str]]) -> list[Environment]:
    """`known_folders` keeps each interpreter's answer, so that no process is started for it again."""
    found, covered = [], set()
    extra_folders = [os.path.abspath(folder) for folder in environ.get("PYTHONPATH", "").split(":") if folder]  # noqa: PTH100
    on_path = (shutil.which(name, path=environ.get("PATH")) for name in ("python3", "python"))
    # The folder tells virtual environments apart, whose links may lead to one program.
    distinct = {(Path(python).parent, os.path.realpath(python)): python for python in on_path if python}
    for (folder, program), python in distinct.items():
        key = ":".join([python, program, *extra_folders])
        if key not in known_folders:
            known_folders[key] = ask_python(python, environ)[1]
        wheels = tuple(installed_wheels(known_folders[key]))
        is_chosen = _is_virtual(folder.parent) or any(wheel.folder in extra_folders for wheel in wheels)
        found.append(Environment(wheels, is_chosen=is_chosen))
        covered.add(os.path.realpath(folder.parent))
    for home in sorted(set(map(os.path.realpath, _environments_off_path(environ))) - covered):
        wheels = tuple(installed_wheels(map(str, Path(home).glob("lib/python*/site-packages"))))
        found.append(Environment(wheels, is_on_path=False))
    return [environment for environment in dict.fromkeys(found) if environment.wheels]


def _environments_off_path(environ: Mapping[str, str]) -> Iterator[Path]:
    """A step that activates one in its script leaves no trace of that, so the usual places are searched."""
    homes = [Path(environ[name]) for name in _HOME_VARIABLES if environ.get(name)]
    for parent in set(filter(None, (".", environ.get("GITHUB_WORKSPACE"), environ.get("RUNNER_TEMP")))):
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            folders = [Path(entry) for entry in entries if entry.is_dir()]
            homes += [folder / name for folder in folders for name in ("", ".venv", "venv")]
    return (home for home in homes if _is_virtual(home) or os.access(home / "conda-meta", os.F_OK))


def _is_virtual(home: Path) -> bool:
    return os.access(home / "pyvenv.cfg", os.F_OK)
