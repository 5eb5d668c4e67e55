"""Rewrites the few steps for which `guard-steps: all` is not enough. Their scripts stay as typed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_matrix.agent.job import PASTED_SECRET, limit_variable
from ci_matrix.agent.step_scripts import STEP_NAME, script_key
from ci_matrix.agent.steps import IN_PARALLEL
from ci_matrix.fleet.cells import Cell
from ci_matrix.project.fields import is_computed
from ci_matrix.project.schema import StepKeys
from ci_matrix.project.steps import (
    can_have_scripts,
    is_group,
    steps_in_groups,
    steps_of,
    steps_running_beside_later_ones,
    ungrouped,
)
from ci_matrix.project.workflow import STEP_KEYS
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.action_inputs import limits_of
from ci_matrix.render.notes import Notes
from ci_matrix.render.secrets import secrets_in
from ci_matrix.render.step_names import name_of, names_by_script
from ci_matrix.render.yaml_text import Flow, Placed, comments_of, entries, put
from ci_matrix.workflows.guarding import WRAPPED_PREFIX, missed_by_wrapper, shell_of

_GUARD = "ci-matrix guard"
# What GitHub runs for each keyword, since a custom shell gets no flags but its own.
_KEYWORD_SHELLS = {
    "": "bash -e {0}",  # on the host
    "bash": "bash --noprofile --norc -e -o pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python {0}",
}
# These need the script's file extension, which a custom shell loses.
_UNGUARDABLE = re.compile(r"(?:\S*/)?(?:pwsh|powershell|cmd)\b", re.IGNORECASE)
_LINK_FOLDERS = ("/usr/local/sbin", "/usr/sbin")  # as in launcher.sh


def guarded_steps(cell: Cell, first: int, in_container: bool, notes: Notes) -> tuple[list[Placed], str | None]:
    """Gives the job's steps, guarded from the item `first` on, and a default shell if that takes fewer lines."""
    items, keys = cell.job.node.items_at("steps"), cell.job.step_keys
    steps, early = steps_of(cell.job.node), set(ungrouped(items[:first]))
    in_background = steps_running_beside_later_ones(cell.job.node)
    exempt = {step for step in steps if (not keys[step].guard if step in keys else step in in_background)}
    for step in steps:
        if cause := _why_unguarded(cell, step, is_early=step in early, is_exempt=step in exempt):
            _warn_unguarded(step, cause, notes)
    unguarded = early | exempt
    shells = {step: _guarded_shell(cell, step, in_container, notes) for step in steps if step not in unguarded}
    heirs = [step for step in steps if "run" in step.entries and "shell" not in step.entries]
    missed = [step for step in heirs if shells.get(step)]
    default = shells[missed[0]] if len(missed) > 1 and unguarded.isdisjoint(heirs) else None
    named, in_groups = names_by_script(cell.job.node), set(steps_in_groups(cell.job.node))

    def guarded(step: Node) -> Placed:
        if step in exempt:
            return _rewritten(step, None, {"CI_MATRIX_GUARD": "off"}, notes)
        variables = dict(_guard_variables(step, keys.get(step), named, is_parallel=step in in_groups))
        if cell.target.keys.upload_output:
            variables |= _pasted_secrets(step)
        if in_container:
            _warn_of_own_path(step, notes)
        return _rewritten(step, None if default and step in heirs else shells.get(step), variables, notes)

    return [*unguarded_steps(cell)[:first], *_with_each_step(items[first:], guarded)], default


def unguarded_steps(cell: Cell) -> list[Placed]:
    return _with_each_step(cell.job.node.items_at("steps"), lambda step: _rewritten(step, None, {}, Notes()))


def _with_each_step(items: Sequence[Node], rewrite: Callable[[Node], Placed]) -> list[Placed]:
    """Rewrites a list of steps, and keeps its `parallel:` groups."""

    def group(item: Node) -> Placed:
        tree = entries(item)
        put(tree, "parallel", _with_each_step(item.items_at("parallel"), rewrite))
        return Placed(tree, item, item)

    return [group(item) if is_group(item) else rewrite(item) for item in items]


def _why_unguarded(cell: Cell, step: Node, *, is_early: bool, is_exempt: bool) -> str | None:
    keys = cell.job.step_keys.get(step)
    if not can_have_scripts(step) or (keys and not keys.guard):
        return None
    if is_early and cell.job.action_use:
        return "it runs before the job's step that uses ci-matrix"
    if is_early:
        return "it runs before ci-matrix is fetched, which has to follow the job's repair of its workspace"
    return "a step in the background may well be silent" if is_exempt else None


def _warn_unguarded(step: Node, cause: str, notes: Notes) -> None:
    notes.warn("unguarded-step", step, f"this step is not guarded: {cause}", "say `guard: false` to accept that")


def _guarded_shell(cell: Cell, step: Node, in_container: bool, notes: Notes) -> str | None:
    """Returns the `shell:` by which the guard reaches a step that the action's `bash` and `sh` would miss."""
    owners = (cell.workflow.node, cell.job.node, step)
    shell = shell_of(*owners)
    if (
        "run" not in step.entries
        or shell.startswith(_GUARD)
        or not missed_by_wrapper(*owners, in_container=in_container)
    ):
        return None
    if in_container and not shell:  # `sh`, but `bash` where the container's image is an expression that is empty
        return None
    command = _KEYWORD_SHELLS.get(shell.lower(), shell)
    if is_computed(shell) or _UNGUARDABLE.match(shell) or "{0}" not in command:
        _warn_unguarded(step, f"the shell {shell!r} cannot be wrapped", notes)
        return None
    return f"{WRAPPED_PREFIX} {command}"


def _guard_variables(
    step: Node, keys: StepKeys | None, named: Mapping[str, str], *, is_parallel: bool
) -> Iterator[tuple[str, str]]:
    """What the guard cannot learn by itself, for the few steps that have any."""
    limits, script = limits_of(keys) if keys else {}, step.text_at("run")
    if name_of(step) and (script_key(script) not in named if script else limits):
        yield STEP_NAME, name_of(step)
    yield from ((limit_variable(name), text) for name, text in limits.items())
    if "run" in step.entries and (minutes := step.text_at("timeout-minutes")):
        yield "CI_MATRIX_STEP_MINUTES", minutes
    if is_parallel and ("run" in step.entries or "uses" in step.entries):  # a composite action's steps are guarded too
        yield IN_PARALLEL, "true"


def _pasted_secrets(step: Node) -> dict[str, str]:
    """A secret that is pasted into the script has no variable by which the guard could know it."""
    expressions = dict.fromkeys(secrets_in(step.text_at("run")))
    return {f"{PASTED_SECRET}{number}": f"${{{{ {each} }}}}" for number, each in enumerate(expressions, 1)}


def _warn_of_own_path(step: Node, notes: Notes) -> None:
    """In a job container, the guard's `sh` and `nice` are links in the system's `sbin` folders."""
    path = step.get("env", "PATH")
    if "run" in step.entries and path and not is_computed(path.text or ""):
        system = (folder for folder in (path.text or "").split(":") if folder in (*_LINK_FOLDERS, "/usr/bin", "/bin"))
        if next(system, None) not in _LINK_FOLDERS:
            message = "in a job container, a step with this PATH may run unguarded"
            notes.warn("step-path", path, message, "put /usr/sbin before /usr/bin in it, or say `guard: false`")


def _rewritten(step: Node, shell: str | None, variables: dict[str, str], notes: Notes) -> Placed:
    ours = [name for name in STEP_KEYS if name in step.entries]
    if not (ours or shell or variables):
        return Placed(step, step, step)
    tree = {name: entry for name, entry in entries(step).items() if name not in ours}
    if shell:
        put(tree, "shell", shell)
    own = step.get("env")
    if own and own.text:
        if (ours and variables) or IN_PARALLEL in variables:
            lost = f"its {ours[0]!r}" if ours else IN_PARALLEL
            message = f"this step's env is one expression, so {lost} cannot reach the guard"
            notes.warn("step-env", own, message, "write the env as a map")
    elif own and variables:
        put(tree, "env", entries(own) | {name: value for name, value in variables.items() if name not in own.entries})
    elif variables:
        tree["env"] = Flow(variables)
    return Placed(tree, step, step, above=[comment for name in ours for comment in comments_of(*step.entries[name])])
