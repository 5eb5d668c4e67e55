"""Lists what changed between a test's last pass and its first failure. None of it is shown to be the cause."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ci_matrix.agent.probe import run_bounded
from ci_matrix.diagnosis.differences import Difference, differences
from ci_matrix.diagnosis.model import JobResult

# Likeliest first, behind the packages in the failure's frames. An image's digest and the runner may change any night.
_ORDER = (
    *("software", "driver", "firmware", "stack package", "model", "devices", "setting", "python"),
    *("commit", "package", "image", "digest", "kernel", "runner"),
)
_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_COMMITS_LISTED = 10
_GIT_SECONDS = 20


class Suspect(NamedTuple):
    """One change."""

    kind: str  # that of a `Difference`
    text: str


class Commits(NamedTuple):
    """The commits between two others."""

    listed: Sequence[tuple[str, str, str]] = ()  # each one's id, title and author, the newest first
    total: int = 0


CommitReader = Callable[[str, str], Commits]  # is given the older commit and the newer


def no_commits(old: str, new: str) -> Commits:
    """Stands for a reader where there is none."""
    return Commits()


def commits_in_checkout(old: str, new: str) -> Commits:
    """Asks git in the working folder, which may have no such commits."""
    answer = run_bounded(
        ["git", "log", "--no-show-signature", "--format=%x00%H%x00%s%x00%an", f"{old}..{new}", "--"], _GIT_SECONDS
    )
    rows = [line.split("\0")[1:] for line in answer.output.split("\n") if line.count("\0") == 3]
    return Commits([(commit, title, author) for commit, title, author in rows], len(rows))


def suspects(good: JobResult, bad: JobResult, in_frames: Collection[str], read_commits: CommitReader) -> list[Suspect]:
    """Returns what differs between two nights, the likeliest first. `in_frames` are the failure's packages."""

    def is_in_frames(difference: Difference) -> bool:
        return difference.kind.endswith("package") and difference.subject in in_frames

    found = []
    changed = differences(good.record, bad.record)
    for difference in sorted(changed, key=lambda each: (not is_in_frames(each), _ORDER.index(each.kind))):
        if difference.kind == "commit":
            found += _commits(good.commit, bad.commit, read_commits) or [Suspect("commit", str(difference))]
        else:
            found.append(
                Suspect(difference.kind, f"{difference}{', and is in the failure' * is_in_frames(difference)}")
            )
    return found


def _commits(old: str, new: str, read_commits: CommitReader) -> list[Suspect]:
    commits = read_commits(old, new) if _COMMIT.fullmatch(old) and _COMMIT.fullmatch(new) else Commits()
    listed = commits.listed[:_COMMITS_LISTED]
    texts = [f"commit {commit[:7]} by {author[:100]}: {title[:200]}" for commit, title, author in listed]
    if commits.total > len(texts):
        texts.append(f"{commits.total - len(texts):,} more commits in {old[:7]}..{new[:7]}")
    return [Suspect("commit", text) for text in texts]
