"""Tells what a runner's labels or name mean to GitHub. Case does not count."""

from __future__ import annotations

import glob
import re
from typing import Iterable

# Every self-hosted runner on Linux gets these, so they say nothing of its pool.
DEFAULT_LABELS = frozenset({"self-hosted", "linux", "x64"})

_HOSTED_LABEL = re.compile(
    r"(?:ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-(?:arm|intel|x?large|vs\d+|\d+-?cores?))?", re.IGNORECASE
)
# Actions Runner Controller names a pod after its scale set, a hash of the set's settings, and five letters of its own.
_SCALE_SET_POD = re.compile(r"(.+?)(-[a-z0-9]{5})?-runner-(?![0-9]{5})[a-z0-9]{5}")
_ADDRESS = re.compile(r"(?<=-)(?:[0-9]{1,3}-){3}[0-9]{1,3}(?!\w).*")
_SERIAL = re.compile(r"(?!20[0-9]{2}[01][0-9][0-3][0-9]$)(?:[0-9]{6,}|(?=.*[0-9])[0-9a-f]{8,})")  # and not a date
# Kubernetes leaves out vowels, and digits that look like them. People put their numbers last, as in `dgx24`.
_POD_SUFFIX = re.compile(r"(?![a-z]*[0-9]+$)(?:[bcdfghj-np-tv-xz24-9]{5}){1,2}")


def is_github_hosted(labels: Iterable[str] = (), runner_name: str = "") -> bool:
    """Says whether a job is on one of GitHub's standard runners, which have no accelerator.

    The runner's name settles it once the job has one. Until then its labels do: `ubuntu-22.04` is GitHub's, and
    `ubuntu-gpu` is a team's own.
    """
    if runner_name:
        return runner_name.startswith("GitHub Actions")
    asked = list(labels)
    return bool(asked) and all(_HOSTED_LABEL.fullmatch(label) for label in asked)


def label_set(labels: Iterable[str]) -> frozenset[str]:
    """Returns labels as GitHub compares them: without regard to case or order."""
    return frozenset(label.lower() for label in labels)


def pool_labels(labels: Iterable[str]) -> frozenset[str]:
    """Returns the labels that name a job's pool: all but the defaults, which its jobs may or may not ask for."""
    labels = label_set(labels)
    return labels - DEFAULT_LABELS or labels


def pool_pattern(runner_name: str, labels: Iterable[str] = ()) -> str | None:
    """Returns a glob for the names in a short-lived runner's pool, or None for a name that a person chose.

    `gpu-7fk2x-runner-q9zl4` gives `gpu-?????-runner-?????`, and `i-07a31c088bbb395f9` gives `i-*`. A word that is
    also in one of its job's `labels` is taken to be chosen.
    """
    chosen = set(re.findall(r"[a-z0-9]+", " ".join(labels).lower()))
    if pod := _SCALE_SET_POD.fullmatch(runner_name):
        settings = pod[2] and (pod[2] if pod[2][1:] in chosen else "-?????")
        return f"{glob.escape(pod[1])}{settings or ''}-runner-?????"
    pattern = ""
    for part in re.split(r"([-_. ]+)", _ADDRESS.sub("000000", runner_name)):
        if _SERIAL.fullmatch(part):
            return f"{pattern or '[0-9a-f]' * len(part)}*"  # a bare `*` would answer to every runner
        is_suffix = pattern and part not in chosen and _POD_SUFFIX.fullmatch(part)
        pattern += "?" * len(part) if is_suffix else glob.escape(part)
    return None if pattern == glob.escape(runner_name) else pattern
