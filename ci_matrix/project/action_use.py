"""Finds the steps in which a source's job already uses ci-matrix's action, so that render adds no second."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_nodes import Node


@dataclass(frozen=True)
class ActionUse:
    start: Node
    has_finish: bool

    def inputs(self, target_keys: Collection[str]) -> dict[str, Node]:
        """Returns the inputs that its first step gives, less those that a target's keys replace."""
        replaced = {*target_keys, "software"} if "image" in target_keys else target_keys
        return {name: node for name, (_, node) in self.start.entries_at("with").items() if name not in replaced}


def find_action_use(job: Node, action: str | None) -> ActionUse | None:
    """Returns the job's use of the action, if it surely has one. `action` is what the settings call it.

    `audit` also accepts a like name. Here a wrong guess would leave the job with no preflight and no guard.
    """
    steps = steps_of(job)
    start = next((step for step in steps if _uses_the_action(step, action) and not _finishes(step)), None)
    if not start:
        return None
    return ActionUse(start, any(_finishes(step) and _place_of(step) == _place_of(start) for step in steps))


def _uses_the_action(step: Node, action: str | None) -> bool:
    place = _place_of(step)
    is_configured = action is not None and place == _without_ref(action)
    return is_configured or place.endswith("/ci-matrix") or bool(step.get("with", "guard-steps"))


def _finishes(step: Node) -> bool:
    return step.text_at("with", "finish") == "true"


def _place_of(step: Node) -> str:
    return _without_ref(step.text_at("uses") or "")


def _without_ref(uses: str) -> str:
    return uses.partition("@")[0].rstrip("/").lower()
