"""Finds the Python environments that a job's steps use, and the accelerator wheels in each."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping, MutableMapping, Tuple

from ci_matrix.agent.probe import run_bounded
from ci_matrix.software.installed import Wheel, installed_wheels

_LOG = logging.getLogger(__name__)
_LIMIT = 10  # seconds
_HOME_VARIABLES = ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "CONDA_PREFIX")
_SETTINGS = r"HOME|PATH|PYTHON(?:PATH|HOME|USERBASE|NOUSERSITE)|LD_LIBRARY_PATH|\w+_VISIBLE_\w+"
# The user's own folder joins sys.path only once it exists, which may be after a later step.
_ASK = """import site, sys
folders, user = [folder for folder in sys.path if folder], site.ENABLE_USER_SITE and site.getusersitepackages()
if user and user not in folders:
    folders.insert(min([i for i, folder in enumerate(folders) if folder in site.getsitepackages()] or [0]), user)
print('', sys.version.split()[0], *folders, *site.getsitepackages(), '', sep='\\0')"""

Wheels = Tuple[Wheel, ...]  # those of one environment


@dataclass(frozen=True)
class Environment:
    wheels: Wheels
    is_on_path: bool = True  # else it was only found in one of the job's folders
    is_chosen: bool = False  # someone picked it for the job, so it is not just the Python that the machine has

    @property
    def fingerprint(self) -> str:
        """Changes when a wheel is installed again."""
        return ", ".join(f"{wheel} {wheel.software} {wheel.folder} {wheel.installed_at}" for wheel in self.wheels)


@dataclass(frozen=True)
class PythonUse:
    """A Python that a step was seen to run."""

    python: str
    folder: str  # its working folder
    environ: Mapping[str, str]
    is_tests_or_training: bool = False

    @property
    def settings(self) -> tuple[tuple[str, str], ...]:
        """The variables that say where its packages, libraries and devices are."""
        return tuple((name, text) for name, text in sorted(self.environ.items()) if re.fullmatch(_SETTINGS, name))

    def wheels(self, known_folders: MutableMapping[str, list[str]]) -> Wheels:
        """Reads its wheels. The interpreter is asked without the other variables, which could start a coverage run."""
        environ = dict(self.settings)
        extra_folders = filter(None, environ.get("PYTHONPATH", "").split(":"))
        environ["PYTHONPATH"] = ":".join(str(Path(self.folder, each)) for each in extra_folders)
        return wheels_of(self.python, environ, known_folders)


def ask_python(python: str, environ: Mapping[str, str] | None = None) -> tuple[str | None, list[str]]:
    """Gives an interpreter's version, and the folders in which it looks for packages."""
    answer = run_bounded([python, "-B", "-c", _ASK], _LIMIT, environ).output.split("\0")[1:-1]
    _LOG.debug("%s answered %s", python, answer)
    return (answer[0], list(dict.fromkeys(answer[1:]))) if answer else (None, [])


def wheels_of(python: str, environ: Mapping[str, str], known_folders: MutableMapping[str, list[str]]) -> Wheels:
    """Reads an interpreter's wheels. `known_folders` keeps its answer, so that no process is started for it again."""
    key = ":".join([python, os.path.realpath(python), *_extra_folders(environ)])
    if key not in known_folders:
        known_folders[key] = ask_python(python, environ)[1]
    return tuple(installed_wheels(known_folders[key]))


def interpreter_path(program: str, folder: str, environ: Mapping[str, str]) -> str | None:
    """Finds an interpreter as its own process did, since a step may activate an environment first."""
    if not re.fullmatch(r"python[0-9.]*", Path(program).name):
        return None
    return shutil.which(str(Path(folder, program)) if "/" in program else program, path=environ.get("PATH"))


def find_environments(environ: Mapping[str, str], known_folders: MutableMapping[str, list[str]]) -> list[Environment]:
    """Lists those that have wheels, on PATH or in the usual places. See `wheels_of` for `known_folders`."""
    found, covered = [], set()
    on_path = (shutil.which(name, path=environ.get("PATH")) for name in ("python3", "python"))
    # The folder tells virtual environments apart, whose links may lead to one program.
    distinct = {(Path(python).parent, os.path.realpath(python)): python for python in on_path if python}
    for (folder, _), python in distinct.items():
        wheels = wheels_of(python, environ, known_folders)
        is_chosen = _is_virtual(folder.parent) or any(wheel.folder in _extra_folders(environ) for wheel in wheels)
        found.append(Environment(wheels, is_chosen=is_chosen))
        covered.add(os.path.realpath(folder.parent))
    for home in sorted(set(map(os.path.realpath, _environments_off_path(environ))) - covered):
        wheels = tuple(installed_wheels(map(str, Path(home).glob("lib/python*/site-packages"))))
        found.append(Environment(wheels, is_on_path=False))
    return [environment for environment in dict.fromkeys(found) if environment.wheels]


def _extra_folders(environ: Mapping[str, str]) -> list[str]:
    return [os.path.abspath(folder) for folder in environ.get("PYTHONPATH", "").split(":") if folder]  # noqa: PTH100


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
