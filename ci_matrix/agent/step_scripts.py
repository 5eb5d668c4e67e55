"""Which of a job's `run:` steps ran unguarded, and why.

The runner keeps each step's script in RUNNER_TEMP until the job ends, and launcher.sh notes in `seen/` each one that
it meets. So a script with no note belongs to a step that never came by.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Iterator

from ci_matrix.agent.job import JobState
from ci_matrix.agent.redact import Redactor, masked_values
from ci_matrix.core.findings import Finding, Level, Verdict

_SCRIPT_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:\.sh|\.py|\.ps1)?")
_SCRIPT_LIMIT = 512_000  # bytes, as for a whole workflow: a larger file is an action's download
_OWN_SCRIPT = re.compile(r'/agent/setup\.sh"|\$CI_MATRIX_HOME/bin/ci-matrix|\Arm -rf \.ci-matrix\s*\Z')
_NAME_THE_GUARD = "give it `shell: ci-matrix guard -- ` and its shell, such as `python {0}`"

# Why a step ran unguarded, and how to cover it. launcher.sh writes all of these words but the last two.
_CAUSES = {
    "no-python": ("there was no Python 3.8 or later yet", "add python3 to the image"),
    "failed": ("ci-matrix itself had failed", "report this to ci-matrix, with the job's log"),
    "read-only": (
        "its container's user may not write to RUNNER_TEMP",
        "run the container as root or the runner's user",
    ),
    "off": ("it sets CI_MATRIX_GUARD=off", ""),
    "own-guard": ("its script starts `ci-matrix guard`, which guards that command alone", ""),
    "not-named": ("its shell does not name the guard", "give the action `guard-steps: all`"),
    "early": ("it came before ci-matrix's step", "make that the job's first step"),
    "missed": ("its shell is not a plain `bash` or `sh`, or an action has put another first on PATH", _NAME_THE_GUARD),
}


def script_name(text: str) -> str:
    """Stands for a step's name, which the runner does not tell.

    Secrets are pasted into a script, so only its first words are safe to keep.
    """
    lines = (line.strip() for line in text.splitlines())
    return " ".join(next((line for line in lines if line[:1] not in "#"), "run").split()[:2]).partition("=")[0][:80]


def unguarded(job: JobState) -> list[Finding]:
    """Lists the steps so far that ran unguarded, in their order."""
    return [finding for _, finding in _unguarded(job)]


def newly_unguarded(job: JobState) -> list[Finding]:
    """Lists those that no earlier call has given, so that each is told once."""
    findings = []
    for script, finding in _unguarded(job):
        with contextlib.suppress(OSError):
            Path(job.home, "seen", f"{script}.told").touch(exist_ok=False)
            findings.append(finding)
    return findings


def _unguarded(job: JobState) -> Iterator[tuple[str, Finding]]:
    temp, redact = Path(job.home).parent, None
    notes = _notes(temp)
    for script, path in _scripts(temp):
        cause = notes.get(script)
        text = _text(path) if cause != "" else None
        if text is None or _OWN_SCRIPT.search(text):
            continue
        if cause not in _CAUSES:
            is_early = path.stat().st_mtime < job.shells_folder.stat().st_mtime
            cause = "early" if is_early else "missed" if job.guards_all else "not-named"
        reason, fix = _CAUSES[cause]
        redact = redact or Redactor(os.environ, masked_values(job.masks()))
        message = f"the step `{script_name(redact(text))}` ran unguarded, since {reason}"
        yield script, Finding("unguarded-step", Level.WARNING if fix else Level.NOTE, Verdict.UNKNOWN, message, fix)


def _notes(temp: Path) -> dict[str, str]:
    """Reads the action's notes and the hook's. An empty one is of a step that was guarded."""
    return {path.name: path.read_text().strip() for path in temp.glob("ci-matrix*/seen/*") if not path.suffix}


def _scripts(temp: Path) -> list[tuple[str, Path]]:
    matches = ((_SCRIPT_NAME.fullmatch(path.name), path) for path in temp.iterdir())
    scripts = [(match[1], path) for match, path in matches if match and path.is_file()]
    return sorted(scripts, key=lambda script: script[1].stat().st_mtime_ns)


def _text(path: Path) -> str | None:
    """Gives None for a file that cannot be a script."""
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if path.stat().st_size <= _SCRIPT_LIMIT:
            return path.read_text(encoding="utf-8")
    return None
