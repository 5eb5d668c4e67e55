"""Reads the little that the hook must know of a job's workflow. The runner tells that only its own diagnostic log."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

_SIZE_LIMIT = 20_000_000  # characters


class JobMessage(NamedTuple):
    has_container: bool
    names: frozenset[str]  # of the variables that it may set, whose values the hook cannot learn


def read_job_message(runner: Path) -> JobMessage:
    """Searches the message as text, since the runner's masking of secrets can break its JSON."""
    text = ""
    for log in sorted(runner.glob("_diag/Worker_*.log"))[-1:]:
        with log.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_SIZE_LIMIT).partition("Job message:")[2]
    return JobMessage(
        has_container=bool(re.search(r'"jobContainer": *(?!null)\S', text)),
        # A whole JSON string, as a key of `env:` is, or one within JSON that `fromJSON` may turn into `env:`.
        names=frozenset(re.findall(r'"([A-Z][A-Z_]{1,60})\\*"', text)),
    )
