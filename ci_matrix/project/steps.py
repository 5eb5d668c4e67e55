"""A job's steps, wherever they are nested, and which of them run beside others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ci_matrix.project.yaml_nodes import Node


def steps_of(job: Node) -> list[Node]:
    """Lists a job's steps in their order, with those of a `parallel:` group in the group's place."""
    return list(ungrouped(job.items_at("steps")))


def ungrouped(items: Iterable[Node]) -> Iterator[Node]:
    """Yields the steps that these items of a list of steps stand for."""
    for item in items:
        yield from ungrouped(item.items_at("parallel")) if is_group(item) else [item]


def is_group(item: Node) -> bool:
    return bool(item.items_at("parallel"))


def is_in_background(step: Node) -> bool:
    return (step.text_at("background") or "false").lower() != "false"


def leaves_steps_running(job: Node) -> bool:
    """Says whether a `background:` step may still run after the job's last, as no step waits for it or cancels it."""
    running: set[str | None] = set()
    for step in job.items_at("steps"):
        if is_in_background(step):
            running.add(step.text_at("id"))
        elif "wait-all" in step.entries:
            running.clear()
        elif ended := step.get("wait") or step.get("cancel"):
            running.difference_update(ended.texts())
    return bool(running)
