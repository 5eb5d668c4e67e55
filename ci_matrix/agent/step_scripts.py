"""Names a job's `run:` steps, and tells which of them ran unguarded, and why.

The runner keeps each step's script in RUNNER_TEMP until the job ends, and launcher.sh notes in `seen/` each one that
it meets. So a script with no note belongs to a step that never came by. Secrets are pasted into a script, so no part
of one is ever in a name.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Collection, Iterator, NamedTuple, Sequence

from ci_matrix.agent.job import JobState, hook_home, is_in_a_job, runner_temp
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.records.record import short_hash

STEP_NAME = "CI_MATRIX_STEP"  # from render, for a step whose script it cannot know in advance

_SCRIPT_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:\.sh|\.py|\.ps1)?")
_SCRIPT_LIMIT = 512_000  # bytes, as for a whole workflow: a larger file is an action's download
_OWN_SCRIPT = re.compile(r'/agent/setup\.sh"|\$CI_MATRIX_HOME/bin/ci-matrix|\Arm -rf \.ci-matrix\s*\Z')
# In Kubernetes mode, the runner's hooks start each step, and prepare the job, with a script that is named alike.
_KUBERNETES_SCRIPT = re.compile(r"#!/bin/sh -l\n.*(?:&&[\s\\]{1,9}exec |/__w/_temp/_github_home )", re.DOTALL)
_REACH_THE_GUARD = "put `nice -n 0` before its shell, as in `shell: nice -n 0 python {0}`"

# Why a step ran unguarded, and how to cover it. launcher.sh writes all of these words but the last three.
_CAUSES = {
    "no-python": ("there was no Python 3.8 or later yet", "add python3 to the image"),
    "failed": ("ci-matrix itself had failed", "report this to ci-matrix, with the job's log"),
    "read-only": (
        "its container's user may not write to the runner's work folder",
        "run the container as root or the runner's user",
    ),
    "off": ("it sets CI_MATRIX_GUARD=off", ""),
    "own-guard": ("its script starts `ci-matrix guard`, which guards that command alone", ""),
    "not-named": ("its shell does not name the guard", "take `guard-steps: named` from the action"),
    "early": ("it came before ci-matrix's step", "make that the job's first step"),
    "missed": ("its shell is not a plain `bash` or `sh`, or an action has put another first on PATH", _REACH_THE_GUARD),
    "no-way-in": (
        "in the job's container, the guard could not reach its shell without changing the job",
        f"use a `bash` with no `-l` and no BASH_ENV of the job's; or keep /usr/sbin on its PATH and {_REACH_THE_GUARD}",
    ),
}


class StepName(NamedTuple):
    name: str
    number: int | None = None  # its place among the scripts that the job has run, those of composite actions too

    def __str__(self) -> str:
        place = _place(self.number) if self.number else self.name
        return place if self.name == place else f"{self.name} ({place})"


def script_key(text: str) -> str:
    """Returns the key under which render tells the name of the step that has this script."""
    return short_hash(text.strip())


def name_step(argv: Sequence[str], job: JobState | None) -> StepName:
    """Names the step in which a guard runs this command. Only outside a job does the command stand for it."""
    given = os.environ.get(STEP_NAME)
    if not is_in_a_job(job):
        from ci_matrix.agent.redact import Redactor

        return StepName(given or Redactor(os.environ)(shlex.join(argv)))
    if not job:
        return StepName(given or Path(argv[0]).name)
    scripts = _scripts(job)
    # A guard that a script starts is not given that script, which is then the latest.
    own = [script for script in scripts if any(script.id in word for word in argv)] or scripts[-1:]
    if own:
        return own[0].name._replace(name=given or own[0].name.name)
    number = len(job.steps()) + 1
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if "/act/workflow/" in argv[-1]:  # act keeps its scripts elsewhere
            given = given or job.step_names.get(script_key(Path(argv[-1]).read_text(encoding="utf-8")))
    return StepName(given or _place(number), number)


def unguarded(job: JobState) -> list[Finding]:
    """Lists the steps so far that ran unguarded, in their order."""
    return [finding for _, finding in _unguarded(job)]


def newly_unguarded(job: JobState) -> list[Finding]:
    """Lists those that no earlier call has given, so that each is told once."""
    findings = []
    for script, finding in _unguarded(job):
        with contextlib.suppress(OSError):
            Path(job.home, "seen", f"{script.id}.told").touch(exist_ok=False)
            findings.append(finding)
    return findings


class _Script(NamedTuple):
    id: str
    name: StepName
    written_at: int


def _unguarded(job: JobState) -> Iterator[tuple[_Script, Finding]]:
    notes = _notes(job)
    for script in _scripts(job):
        cause = notes.get(script.id)
        if cause == "":
            continue
        reason, fix = _CAUSES.get(cause or "") or _CAUSES[_why_missed(script, job)]
        message = f"{script.name} ran unguarded, since {reason}"
        yield script, Finding("unguarded-step", Level.WARNING if fix else Level.NOTE, Verdict.UNKNOWN, message, fix)


def _why_missed(script: _Script, job: JobState) -> str:
    if script.written_at < job.shells_folder.stat().st_mtime_ns:
        return "early"
    if not job.guards_all:
        return "not-named"
    return "no-way-in" if Path(job.home, "in-container").exists() else "missed"


def _notes(job: JobState) -> dict[str, str]:
    """Reads the hook's notes and the action's. An empty one is of a step that was guarded."""
    paths = (path for home in (hook_home(), Path(job.home)) for path in home.glob("seen/*"))
    return {path.name: path.read_text().strip() for path in paths if not path.suffix}


def _scripts(job: JobState) -> list[_Script]:
    """Lists the job's scripts so far, in their order. The list is kept, since a step may empty RUNNER_TEMP."""
    kept, rows = Path(job.home, "scripts"), {}
    with contextlib.suppress(OSError), kept.open() as file:
        rows = {line.split()[0]: line for line in file if line.count(" ") == 2 and line.endswith("\n")}
    new = {script: f"{script} {at} {key}\n" for at, script, key in sorted(_read_scripts(but=rows))}
    with contextlib.suppress(OSError), kept.open("a") as file:
        file.write("".join(new.values()))
    return [
        _Script(script, StepName(job.step_names.get(key) or _place(number), number), int(written_at))
        for number, (script, written_at, key) in enumerate(map(str.split, [*rows.values(), *new.values()]), 1)
    ]


def _read_scripts(but: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Yields the time, the id and the key of each other script. What is not text is an action's download."""
    for path in runner_temp().glob("????????-*"):
        named = _SCRIPT_NAME.fullmatch(path.name)
        with contextlib.suppress(OSError, UnicodeDecodeError):
            if named and named[1] not in but and path.is_file() and path.stat().st_size <= _SCRIPT_LIMIT:
                text = path.read_text(encoding="utf-8")
                if not (_OWN_SCRIPT.search(text) or _KUBERNETES_SCRIPT.match(text)):
                    yield path.stat().st_mtime_ns, named[1], script_key(text)


def _place(number: int) -> str:
    return f"run step {number}"
