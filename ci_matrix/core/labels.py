"""Tells what a runner's labels or name mean to GitHub. Case does not count."""

from __future__ import annotations

import re
from typing import Iterable

# Every self-hosted runner on Linux gets these, so they say nothing of its pool.
DEFAULT_LABELS = frozenset({"self-hosted", "linux", "x64"})

_HOSTED_LABEL = re.compile(
    r"(?:ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-(?:arm|intel|x?large|vs\d+|\d+-?cores?))?", re.IGNORECASE
)


def is_github_hosted(labels: Iterable[str] = (), runner_name: str = "") -> bool:
    """Says whether a job is on one of GitHub's standard runners, which have no accelerator.

    The runner's name settles it once the job has one. Until then its labels do: `ubuntu-22.04` is GitHub's, and
    `ubuntu-gpu` is a team's own.
    """
    if runner_name:
        return runner_name.startswith("GitHub Actions")
    asked = list(labels)
    return bool(asked) and all(_HOSTED_LABEL.fullmatch(label) for label in asked)
