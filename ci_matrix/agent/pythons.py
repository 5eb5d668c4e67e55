"""Finds the Python environments that a job's steps use, and judges the accelerator wheels in each."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, Mapping, MutableMapping, Sequence, Tuple

from ci_matrix.agent.probe import run_bounded
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.wheels import TORCH, Wheel, installed_packages, installed_wheels

_LOG = logging.getLogger(__name__)
_ANSWER_SECONDS = 10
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
    """Holds the accelerator wheels of one Python environment, and how the job comes to it."""

    wheels: Wheels
    is_on_path: bool = True  # else it was only found in one of the job's folders
    is_chosen: bool = False  # someone picked it for the job, so it is not just the Python that the machine has

    @property
    def fingerprint(self) -> str:
        """Returns a text that changes whenever one of its wheels is installed, removed or installed again."""
        return ", ".join(f"{wheel} {wheel.software} {wheel.folder} {wheel.installed_at}" for wheel in self.wheels)


@dataclass(frozen=True)
class PythonUse:
    """Describes a Python that a step was seen to run."""

    python: str
    folder: str  # its working folder
    environ: Mapping[str, str]
    is_tests_or_training: bool = False

    @property
    def settings(self) -> tuple[tuple[str, str], ...]:
        """Returns the variables that say where its packages, libraries and devices are."""
        return tuple((name, text) for name, text in sorted(self.environ.items()) if re.fullmatch(_SETTINGS, name))

    def wheels(self, known_folders: MutableMapping[str, list[str]]) -> Wheels:
        """Reads its wheels. The interpreter is asked without the other variables, which could start a coverage run."""
        environ = dict(self.settings)
        extra_folders = [each for each in environ.get("PYTHONPATH", "").split(":") if each]
        environ["PYTHONPATH"] = ":".join(str(Path(self.folder, each)) for each in extra_folders)
        return _wheels_of(self.python, environ, known_folders)


# --- Finding them ---


def python_facts(workspace: Path | None = None, interpreter: str | None = None) -> tuple[str | None, dict[str, str]]:
    """Returns the version and packages of `interpreter`, else of a virtual environment in `workspace`, else PATH's."""
    candidates = [interpreter] if interpreter else []
    if workspace:
        candidates += [str(workspace / name / "bin/python") for name in (".venv", "venv")]
    for candidate in (*candidates, "python3", "python"):
        python = shutil.which(candidate)
        if python:
            version, folders = ask_python(python)
            return version, {name: package.version for name, package in sorted(installed_packages(folders).items())}
    return None, {}


def ask_python(python: str, environ: Mapping[str, str] | None = None) -> tuple[str | None, list[str]]:
    """Returns an interpreter's version, and the folders in which it looks for packages."""
    answer = run_bounded([python, "-B", "-c", _ASK], _ANSWER_SECONDS, environ).output.split("\0")[1:-1]
    _LOG.debug("%s answered %s", python, answer)
    return (answer[0], list(dict.fromkeys(answer[1:]))) if answer else (None, [])


def _wheels_of(python: str, environ: Mapping[str, str], known_folders: MutableMapping[str, list[str]]) -> Wheels:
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
    """Lists the environments that have wheels, on PATH or in the usual places. `_wheels_of` has `known_folders`."""
    found, covered = [], set()
    on_path = (shutil.which(name, path=environ.get("PATH")) for name in ("python3", "python"))
    # The folder tells virtual environments apart, whose links may lead to one program.
    distinct = {(Path(python).parent, os.path.realpath(python)): python for python in on_path if python}
    for (folder, _), python in distinct.items():
        wheels = _wheels_of(python, environ, known_folders)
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
    """Yields the environments in the usual places, since a step that activates one leaves no trace of that."""
    homes = [Path(environ[name]) for name in _HOME_VARIABLES if environ.get(name)]
    for parent in set(filter(None, (".", environ.get("GITHUB_WORKSPACE"), environ.get("RUNNER_TEMP")))):
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            folders = [Path(entry) for entry in entries if entry.is_dir()]
            homes += [folder / name for folder in folders for name in ("", ".venv", "venv")]
    return (home for home in homes if _is_virtual(home) or os.access(home / "conda-meta", os.F_OK))


def _is_virtual(home: Path) -> bool:
    return os.access(home / "pyvenv.cfg", os.F_OK)


# --- Judging their wheels. These functions are pure. ---


def judge_wheels(
    wheels: Sequence[Wheel], host: Host, team_rules: Sequence[TeamRule], is_in_use: bool
) -> Iterator[tuple[Wheel, Finding]]:
    """Yields each of an environment's wheels that matters to this host, with the finding on it.

    Only a wheel that the job uses can stop it. `is_in_use` is false where the job may yet replace or ignore them.
    """
    judged = [(wheel, judge_software(wheel.software, host, team_rules)) for wheel in wheels]
    has_one_that_fits = any(w.software.kind == host.kind and f.verdict is not Verdict.MISMATCH for w, f in judged)
    for wheel, finding in judged:
        is_foreign = wheel.software.kind != host.kind
        if is_foreign and (has_one_that_fits or finding.verdict is not Verdict.MISMATCH):
            continue  # it only runs on the CPU, beside what drives the device
        if not is_foreign and not wheel.software.release:
            continue
        place = f"it is installed in {wheel.folder}"
        evidence = f"{place}; {finding.evidence}" if finding.evidence else place
        finding = replace(finding, message=f"{wheel} is installed: {finding.message}", evidence=evidence)
        if is_foreign:
            finding = replace(finding, fix=f"install a build of {wheel.name} for {host.kind}")
        doubt = _doubt(wheel, is_foreign, has_one_that_fits, is_in_use)
        if doubt and finding.verdict is Verdict.MISMATCH:
            finding = finding.with_verdict(Verdict.WARN, message=f"{finding.message} ({doubt})")
        yield wheel, finding


def uses_the_toolkit(wheels: Sequence[Wheel], host: Host) -> bool:
    """Says whether a wheel drives the device through the installed toolkit, and names no release, as torch-npu."""
    has_no_release = any(wheel.software.kind == host.kind and not wheel.software.release for wheel in wheels)
    return has_no_release and not VENDORS[host.kind].rules.bundled_in_wheels


def _doubt(wheel: Wheel, is_foreign: bool, has_one_that_fits: bool, is_in_use: bool) -> str | None:
    """Returns why a wheel that cannot run may still not harm the job, or None if it will."""
    if wheel.is_runtime:
        return "it may only be left over from another package"
    if is_foreign and (wheel.is_default_build or wheel.name != TORCH):
        return "it may only have come as another package's dependency"
    if has_one_that_fits and wheel.name != TORCH:
        return "the job may use only the other packages beside it"
    return None if is_in_use else "the job stops only if tests or a training start on it"
