"""Keeps the meaning of a job's `concurrency` when its targets become several jobs.

In one group, a third job cancels the one that waits. So each target gets a group of its own, unless other jobs
share the group as a lock. Then its name must stay, and the targets take it one after the other.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape

from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.yaml_text import Entries, entries, put
from ci_matrix.workflows.expressions import split

_OF_ONE_WORKFLOW = ("github.workflow_ref", "github.run_id")


class SharedGroups:
    def __init__(self, workflows: Iterable[Node]) -> None:
        self._workflows = workflows

    @cached_property
    def _groups(self) -> list[tuple[Node, str, str]]:
        """Read on first use, since few projects split a job that has a group."""
        return [
            (owner, *_forms(group, workflow))
            for workflow in self._workflows
            for owner in (workflow, *(job for _, job in workflow.entries_at("jobs").values()))
            if (group := _group_of(owner))
        ]

    def is_shared(self, workflow: Node, job: Node) -> bool:
        """Whether the group of another job or workflow could come to have the same name as this job's."""
        if not (group := _group_of(job)):
            return False
        text, pattern = _forms(group, workflow)
        others = ((its_text, its_pattern) for owner, its_text, its_pattern in self._groups if owner is not job)
        return any(text == its_text or _covers(pattern, its_text) or _covers(its, text) for its_text, its in others)


def give_own_group(tree: Entries, job: Node, target: str) -> None:
    if group := _group_of(job):
        concurrency = entries(job.get("concurrency"))
        put(concurrency, "group", f"{group}-{target}")
        put(tree, "concurrency", f"{group}-{target}" if job.text_at("concurrency") else concurrency)


def _group_of(owner: Node) -> str:
    return (owner.text_at("concurrency") or owner.text_at("concurrency", "group") or "").strip()


def _forms(group: str, workflow: Node) -> tuple[str, str]:
    """The group as text to compare, and as a glob of the names that it can take. GitHub ignores their case."""
    texts, globs = zip(*_parts(group.lower(), workflow), strict=True)
    return "".join(texts), "".join(globs)


def _parts(group: str, workflow: Node) -> Iterator[tuple[str, str]]:
    for plain, inside in split(group):
        expression = "".join((inside or "").split())
        if expression == "github.workflow":
            plain, expression = plain + (workflow.text_at("name") or workflow.source.name).lower(), ""
        elif expression in _OF_ONE_WORKFLOW:
            plain, expression = plain + workflow.source.name, ""
        yield plain, escape(plain)
        if expression:
            yield f"<{expression}>", "*"


def _covers(pattern: str, text: str) -> bool:
    """A pattern with no word of its own would cover every group, which says nothing."""
    return bool(re.search(r"\w", pattern)) and fnmatchcase(text, pattern)
