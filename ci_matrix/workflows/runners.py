"""Tells which tracked runners GitHub could give a job to."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ci_matrix.core.labels import DEFAULT_LABELS, is_github_hosted
from ci_matrix.project.model import Project, Runner
from ci_matrix.workflows.expressions import is_known, to_text


@dataclass(frozen=True)
class Selector:
    """A `runs-on`: a runner must be in the group and carry every label. Case does not count."""

    labels: tuple[str, ...]
    group: str | None = None

    @classmethod
    def from_value(cls, value: Any) -> Selector | None:
        """Reads any form that `runs-on` takes. Returns None where only the run can tell."""
        if not is_known(value):
            return None
        labels, group = (value.get("labels"), value.get("group")) if isinstance(value, dict) else (value, None)
        texts = tuple(filter(None, map(to_text, labels if isinstance(labels, list) else [labels])))
        return cls(texts, to_text(group) or None) if texts or group else None

    @property
    def is_hosted(self) -> bool:
        """Says whether it names one of GitHub's standard runners, which have no accelerator."""
        return not self.group and is_github_hosted(self.labels)

    @property
    def is_general(self) -> bool:
        """Says whether it has only labels that every self-hosted runner gets."""
        return not self.group and all(label.lower() in DEFAULT_LABELS for label in self.labels)

    @property
    def system(self) -> str:
        """Returns the operating system that the labels name, as `runner.os` spells it."""
        words = re.findall("[a-z]+", str(self).lower())
        return "Windows" if {"windows", "win"} & set(words) else "macOS" if {"macos", "mac"} & set(words) else "Linux"

    def to_value(self) -> Any:
        """Returns it as the value of a `runs-on`."""
        if self.group:
            return {"group": self.group, "labels": list(self.labels)} if self.labels else {"group": self.group}
        return list(self.labels)

    def __str__(self) -> str:
        labels = f"[{', '.join(self.labels)}]" if self.labels else ""
        return f"group {self.group} {labels}".rstrip() if self.group else labels


class Fleet:
    """The tracked runners, indexed by label and group."""

    def __init__(self, runners: Sequence[Runner], cpu_runners: Sequence[Runner] = ()) -> None:
        self.runners = tuple(runners)
        self._cpu = Fleet(cpu_runners) if cpu_runners else None
        self._index: dict[tuple[str, str], set[int]] = defaultdict(set)
        self._matches: dict[Selector, tuple[Runner, ...]] = {}
        for position, runner in enumerate(runners):
            for key in _keys(runner.labels, runner.group):
                self._index[key].add(position)

    @classmethod
    def of(cls, project: Project) -> Fleet:
        return cls(project.runners, project.cpu_runners)

    def has_only_cpus(self, selector: Selector) -> bool:
        """Says whether the runner files say that these labels have no accelerator."""
        return bool(self._cpu and self._cpu.matching(selector)) and not self.matching(selector)

    def matching(self, selector: Selector) -> tuple[Runner, ...]:
        if selector not in self._matches:
            sets = sorted((self._index[key] for key in _keys(selector.labels, selector.group)), key=len)
            self._matches[selector] = tuple(self.runners[i] for i in sorted(set.intersection(*sets)))
        return self._matches[selector]

    def unknown_labels(self, selector: Selector) -> list[str]:
        return [label for label in selector.labels if not self._index["label", label.lower()]]


def _keys(labels: Iterable[str], group: str | None) -> list[tuple[str, str]]:
    return [("label", label.lower()) for label in labels] + ([("group", group.lower())] if group else [])
