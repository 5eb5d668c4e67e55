"""A job's steps, wherever they are nested, and which of them run beside others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import zip_longest

from ci_matrix.project.yaml_nodes import Node


def steps_of(job: Node) -> list[Node]:
    """Lists a job's steps in their order, with those of a `parallel:` group in the group's place."""
    return list(ungrouped(job.items_at("steps")))


def ungrouped(items: Iterable[Node]) -> Iterator[Node]:
    """Yields the steps that these items of a list of steps stand for."""
    for item in items:
        yield from ungrouped(item.items_at("parallel")) if is_group(item) else [item]


def steps_in_groups(job: Node) -> list[Node]:
    return list(ungrouped(filter(is_group, job.items_at("steps"))))


def can_have_scripts(step: Node) -> bool:
    """Says whether this is a `run:` step or a local action, which are the steps that take the guard's limits."""
    return "run" in step.entries or (step.text_at("uses") or "").startswith("./")


def is_group(item: Node) -> bool:
    return bool(item.items_at("parallel"))


def is_in_background(step: Node) -> bool:
    return (step.text_at("background") or "false").lower() != "false"


def steps_running_beside_later_ones(job: Node) -> set[Node]:
    """Returns the `background:` steps that the job goes on without, unlike one that the next step waits for."""
    steps = steps_of(job)
    return {
        step
        for step, following in zip_longest(steps, steps[1:])
        if is_in_background(step) and not (following and _waits_for(following, step))
    }


def _waits_for(step: Node, other: Node) -> bool:
    awaited = step.get("wait")
    return "wait-all" in step.entries or bool(awaited and other.text_at("id") in awaited.texts())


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
