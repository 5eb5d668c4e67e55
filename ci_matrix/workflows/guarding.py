"""Tells which of a job's steps run under the guard. `audit` and `render` share this one judgement."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ci_matrix.agent.steps import IN_PARALLEL
from ci_matrix.project.workflow_syntax import can_have_scripts, is_computed, steps_in_groups, steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.runners import Selector

# Put before any shell, this leads a step to the guard, since the action stands in for `nice` too. Where the guard is
# not there, the real `nice` runs the step unchanged.
WRAPPED_PREFIX = "nice -n 0"

_GUARD = re.compile("ci.matrix guard")
_LOGIN = re.compile(r" (?:--login|-[a-zA-Z]*l[a-zA-Z]*)(?= )")
_WINDOWS_SHELL = re.compile(r"(?:cmd|powershell)\b", re.IGNORECASE)
# These actions put an environment first on PATH, and an environment can hold a `bash` of its own.
_ADDS_ENVIRONMENT = re.compile(r"/setup-(?:miniconda|conda|micromamba|miniforge|pixi)\b", re.IGNORECASE)


def action_step(job: Node) -> Node | None:
    """Returns the step that seems to use ci-matrix's action, under whatever name the team keeps it.

    A like name is enough here, where a wrong guess only spares a warning or a cancel. Render wants proof.
    """
    for step in steps_of(job):
        is_named = re.search(r"ci[-_]matrix[^/]*/?$", (step.text_at("uses") or "").partition("@")[0], re.IGNORECASE)
        if step.get("with", "guard-steps") or (is_named and step.text_at("with", "finish") != "true"):
            return step
    return None


def is_guarded(workflow: Node, job: Node) -> bool:
    """Says whether any of the job's steps runs under the guard. A hook on the runner cannot be seen from here."""
    return _guards_all(action_step(job)) or bool(commands_naming_the_guard(workflow, job))


def commands_naming_the_guard(workflow: Node, job: Node) -> list[str]:
    """Returns the shell and the script of each step that calls the guard itself."""
    steps = (step for step in steps_of(job) if "run" in step.entries)
    commands = (f"{shell_of(workflow, job, step)} {step.text_at('run')}" for step in steps)
    return [command for command in commands if _GUARD.search(command)]


def unguarded_steps(workflow: Node, job: Node) -> Iterator[tuple[Node, str]]:
    """Yields the steps that `guard-steps: all` is meant to cover and does not, each with the cause."""
    action, steps = action_step(job), steps_of(job)
    if not action or not _guards_all(action):
        return
    for step in steps[steps.index(action) :]:
        is_meant = not _turns_guard_off(step) and "run" in step.entries
        if is_meant and not _GUARD.search(shell_of(workflow, job, step)):
            cause = missed_by_wrapper(workflow, job, step, in_container="container" in job.entries)
            if cause:
                yield step, cause


def steps_taken_for_background(job: Node) -> list[Node]:
    """Returns the guarded steps under `parallel:` that do not say so, which only `timeout` will stop."""
    grouped = filter(can_have_scripts, steps_in_groups(job)) if _guards_all(action_step(job)) else ()
    return [step for step in grouped if not _turns_guard_off(step) and step.text_at("env", IN_PARALLEL) != "true"]


def _turns_guard_off(step: Node) -> bool:
    return step.text_at("env", "CI_MATRIX_GUARD") == "off"


def _guards_all(action: Node | None) -> bool:
    return action is not None and (action.text_at("with", "guard-steps") or "all").strip().lower() == "all"


def runs_on_windows(workflow: Node, job: Node, selectors: Iterable[Selector | None]) -> bool:
    """Says whether a job is on Windows: by its labels, or else its file's name, or by a shell that only Windows has."""
    places = (str(selector) if selector else workflow.source.name.rpartition("/")[2] for selector in selectors)
    steps = (step for step in steps_of(job) if "run" in step.entries and "if" not in step.entries)
    shells = (shell_of(workflow, job, step) for step in steps)
    return any("windows" in place.lower() for place in places) or any(map(_WINDOWS_SHELL.match, shells))


def shell_of(workflow: Node, job: Node, step: Node) -> str:
    """Returns the step's `shell:`, or else its job's or workflow's default. It is empty where the runner chooses."""
    defaults = (owner.text_at("defaults", "run", "shell") for owner in (job, workflow))
    return (step.text_at("shell") or next(filter(None, defaults), "")).strip()


def missed_by_wrapper(workflow: Node, job: Node, step: Node, *, in_container: bool) -> str | None:
    """Returns why `guard-steps: all`, which stands in for `bash` and `sh`, would not reach this `run:` step."""
    shell = shell_of(workflow, job, step)
    if shell.startswith(f"{WRAPPED_PREFIX} "):
        return None
    if cause := _missed_shell(shell):
        return cause
    if in_container and shell.startswith("bash") and (_LOGIN.search(shell) or step.get("env", "BASH_ENV")):
        return "in a job container, the guard reaches bash through BASH_ENV, and not a login shell or one that sets it"
    for earlier in steps_of(job):
        if earlier is step:
            break
        if _ADDS_ENVIRONMENT.search(uses := earlier.text_at("uses") or ""):
            return f"{uses.partition('@')[0]} can put another bash first on PATH"
    return None


def _missed_shell(shell: str) -> str | None:
    if is_computed(shell):
        return f"its shell, {shell}, is computed"
    if shell and shell.split()[0] not in ("bash", "sh"):
        return f"its shell, {shell}, is not a plain bash or sh"
    return None
