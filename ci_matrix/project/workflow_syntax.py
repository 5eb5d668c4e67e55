"""Reads GitHub's own workflow syntax: `${{ }}` expressions, triggers, and a job's steps wherever they are nested."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest

from ci_matrix.core.errors import Problem
from ci_matrix.project.yaml_nodes import Node

_EXPRESSION_BODY = re.compile(r"(?:[^'}]|'[^']*'|\}(?!\}))*")
_MAX_STEP_MINUTES = 360  # GitHub's limit, also on self-hosted runners


def is_computed(text: str) -> bool:
    """Says whether a text holds an expression, which GitHub fills in only during a run."""
    return "${{" in text


def split_expressions(text: str) -> Iterator[tuple[str, str | None]]:
    """Yields pairs of plain text and the expression that follows it, without its braces. The last pair has none."""
    position = 0
    while (start := text.find("${{", position)) >= 0:
        body = _EXPRESSION_BODY.match(text, start + 3)
        if not body or not text.startswith("}}", body.end()):
            break
        yield text[position:start], body[0]
        position = body.end() + 2
    yield text[position:], None


def replace_expressions(text: str, replacement: Callable[[str], str]) -> str:
    """Returns the text with each `${{ }}` replaced by what `replacement` makes of its inside."""
    parts = split_expressions(text)
    return "".join(plain if inside is None else plain + replacement(inside) for plain, inside in parts)


def triggers_of(workflow: Node) -> tuple[str, ...]:
    """Returns the events that start a workflow, from any form of `on:`."""
    on = workflow.get("on")
    return tuple(on.entries or on.texts()) if on else ()


def steps_of(job: Node) -> list[Node]:
    """Lists a job's steps in their order, with those of a `parallel:` group in the group's place."""
    return ungrouped(job.items_at("steps"))


def steps_in_groups(job: Node) -> list[Node]:
    """Lists the steps of a job that are in a `parallel:` group."""
    return ungrouped(filter(is_group, job.items_at("steps")))


def ungrouped(items: Iterable[Node]) -> list[Node]:
    """Lists the steps that these items of a `steps:` list stand for."""
    steps = []
    for item in items:
        steps += ungrouped(item.items_at("parallel")) if is_group(item) else [item]
    return steps


def is_group(item: Node) -> bool:
    return bool(item.items_at("parallel"))


def can_have_scripts(step: Node) -> bool:
    """Says whether this is a `run:` step or a local action, which are the steps that take the guard's limits."""
    return "run" in step.entries or (step.text_at("uses") or "").startswith("./")


def step_minutes_problem(step: Node) -> Problem | None:
    """Returns the problem with a step's `timeout-minutes`, if GitHub would reject it."""
    node = step.get("timeout-minutes")
    if not node:
        return None
    text = node.text or ""
    if is_computed(text) or (re.fullmatch(r"[0-9]{1,9}", text) and 0 < int(text) <= _MAX_STEP_MINUTES):
        return None
    cause = f"a step's timeout-minutes is a whole number from 1 to {_MAX_STEP_MINUTES} on GitHub, not {text!r}"
    return node.problem(cause, "correct it, or remove it and set the job's, which can be longer")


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
