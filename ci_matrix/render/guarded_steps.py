"""Rewrites the few steps for which `guard-steps: all` is not enough. Their scripts stay as typed.

A step may need a `shell:` that leads to the guard, and variables for what the guard cannot learn by itself: the step's
limits, its name, and where its secrets are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_matrix.agent.job import PASTED_SECRET
from ci_matrix.agent.steps import IN_PARALLEL, STEP_NAME, script_key
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import LIMITS
from ci_matrix.fleet.cells import Cell
from ci_matrix.project.model import AcceleratorJob
from ci_matrix.project.schema import STEP_KEYS, limits_in
from ci_matrix.project.workflow_syntax import (
    can_have_scripts,
    is_computed,
    is_group,
    replace_expressions,
    split_expressions,
    steps_in_groups,
    steps_of,
    steps_running_beside_later_ones,
    ungrouped,
)
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.yaml_text import Flow, Placed, comments_of, entries, put
from ci_matrix.workflows.guarding import WRAPPED_PREFIX, missed_by_wrapper, shell_of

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
_SECRET = re.compile(r"\bsecrets\b|\bgithub\.token\b", re.IGNORECASE)


def guarded_steps(
    cell: Cell, first: int, in_container: bool, findings: list[Finding]
) -> tuple[list[Placed], str | None]:
    """Returns the job's steps, guarded from the item `first` on, and a default shell if that takes fewer lines."""
    job, keys = cell.job, cell.job.step_keys
    items, steps = job.node.items_at("steps"), steps_of(job.node)
    early = set(ungrouped(items[:first]))
    opted_out = {step for step in keys if not keys[step].guard}
    in_background = steps_running_beside_later_ones(job.node) - keys.keys()  # any key of ours asks for the guard
    for step in steps:
        if can_have_scripts(step) and step not in opted_out:
            if step in early:
                findings.append(_unguarded(step, _why_early(job)))
            elif step in in_background:
                findings.append(_unguarded(step, "a step in the background may well be silent"))
    unguarded = early | opted_out | in_background
    shells = {step: _guarded_shell(cell, step, in_container, findings) for step in steps if step not in unguarded}
    on_default = [step for step in steps if "run" in step.entries and "shell" not in step.entries]
    missed = [step for step in on_default if shells.get(step)]
    default = shells[missed[0]] if len(missed) > 1 and unguarded.isdisjoint(on_default) else None
    names, in_groups = names_by_script(job.node), set(steps_in_groups(job.node))

    def guarded(step: Node) -> Placed:
        if step in opted_out or step in in_background:
            variables = {"CI_MATRIX_GUARD": "off"}
        else:
            variables = _guard_variables(cell, step, names, is_parallel=step in in_groups)
            if in_container:
                findings.extend(_path_warnings(step))
        findings.extend(_env_warnings(step, variables))
        return _rewritten(step, None if default and step in on_default else shells.get(step), variables)

    return [*unguarded_steps(items[:first]), *_with_each_step(items[first:], guarded)], default


def unguarded_steps(items: Sequence[Node]) -> list[Placed]:
    """Returns a list of steps as typed, less ci-matrix's keys."""
    return _with_each_step(items, lambda step: _rewritten(step, None, {}))


def _with_each_step(items: Sequence[Node], rewrite: Callable[[Node], Placed]) -> list[Placed]:
    """Rewrites a list of steps, and keeps its `parallel:` groups."""

    def group(item: Node) -> Placed:
        tree = entries(item)
        put(tree, "parallel", _with_each_step(item.items_at("parallel"), rewrite))
        return Placed(tree, item, item)

    return [group(item) if is_group(item) else rewrite(item) for item in items]


def _rewritten(step: Node, shell: str | None, variables: dict[str, str]) -> Placed:
    """Returns a step without ci-matrix's keys, and with this shell and these variables. Its own variables win."""
    ours = [name for name in STEP_KEYS if name in step.entries]
    if not (ours or shell or variables):
        return Placed(step, step, step)
    tree = {name: entry for name, entry in entries(step).items() if name not in ours}
    if shell:
        put(tree, "shell", shell)
    own = step.get("env")
    if variables and not own:
        tree["env"] = Flow(variables)
    elif variables and own and not own.text:
        put(tree, "env", entries(own) | {name: value for name, value in variables.items() if name not in own.entries})
    return Placed(tree, step, step, above=[comment for name in ours for comment in comments_of(*step.entries[name])])


def _guarded_shell(cell: Cell, step: Node, in_container: bool, findings: list[Finding]) -> str | None:
    """Returns the `shell:` by which the guard reaches a step that the action's `bash` and `sh` would miss."""
    owners = (cell.workflow.node, cell.job.node, step)
    shell = shell_of(*owners)
    if "run" not in step.entries or shell.startswith("ci-matrix guard"):
        return None
    if not missed_by_wrapper(*owners, in_container=in_container):
        return None
    if in_container and not shell:  # `sh`, but `bash` where the container's image is an expression that is empty
        return None
    command = _KEYWORD_SHELLS.get(shell.lower(), shell)
    if is_computed(shell) or _UNGUARDABLE.match(shell) or "{0}" not in command:
        findings.append(_unguarded(step, f"the shell {shell!r} cannot be wrapped"))
        return None
    return f"{WRAPPED_PREFIX} {command}"


def _guard_variables(cell: Cell, step: Node, names: Mapping[str, str], *, is_parallel: bool) -> dict[str, str]:
    """Returns the variables that tell the guard what it cannot learn by itself. Most steps need none."""
    keys, script = cell.job.step_keys.get(step), step.text_at("run")
    limits = limits_in(keys) if keys else {}
    variables = {}
    needs_name = script_key(script) not in names if script else bool(limits)
    if needs_name and _name_of(step):
        variables[STEP_NAME] = _name_of(step)
    variables |= {LIMITS[name].variable: text for name, text in limits.items()}
    if "run" in step.entries and (minutes := step.text_at("timeout-minutes")):
        variables["CI_MATRIX_STEP_MINUTES"] = minutes
    if is_parallel and ("run" in step.entries or "uses" in step.entries):  # a composite action's steps are guarded too
        variables[IN_PARALLEL] = "true"
    if cell.target.keys.upload_output:
        # A secret that is pasted into the script has no variable by which the guard could know it.
        for number, expression in enumerate(dict.fromkeys(_secrets_in(script)), 1):
            variables[f"{PASTED_SECRET}{number}"] = f"${{{{ {expression} }}}}"
    return variables


# Warnings


def _unguarded(step: Node, cause: str) -> Finding:
    fix = "say `guard: false` to accept that"
    return step.finding("unguarded-step", Verdict.WARN, f"this step is not guarded: {cause}", fix)


def _why_early(job: AcceleratorJob) -> str:
    if job.action_step:
        return "it runs before the job's step that uses ci-matrix"
    return "it runs before ci-matrix is fetched, which has to follow the job's repair of its workspace"


def _path_warnings(step: Node) -> Iterator[Finding]:
    """Warns if a step's PATH passes over the guard's `sh` and `nice`, which in a container are links in `sbin`."""
    path = step.get("env", "PATH")
    if "run" in step.entries and path and not is_computed(path.text or ""):
        system = (folder for folder in (path.text or "").split(":") if folder in (*_LINK_FOLDERS, "/usr/bin", "/bin"))
        if next(system, None) not in _LINK_FOLDERS:
            message = "in a job container, a step with this PATH may run unguarded"
            fix = "put /usr/sbin before /usr/bin in it, or say `guard: false`"
            yield path.finding("step-path", Verdict.WARN, message, fix)


def _env_warnings(step: Node, variables: Mapping[str, str]) -> Iterator[Finding]:
    """Warns if a step's `env` is one expression, so that variables which change a verdict cannot be added."""
    own = step.get("env")
    lost = [f"its {name!r}" for name in STEP_KEYS if name in step.entries]
    if IN_PARALLEL in variables:
        lost.append(IN_PARALLEL)
    if own and own.text and variables and lost:
        message = f"this step's env is one expression, so {lost[0]} cannot reach the guard"
        yield own.finding("step-env", Verdict.WARN, message, "write the env as a map")


# Steps' names, which the runner does not pass on


def names_by_script(job: Node) -> dict[str, str]:
    """Returns the names of the steps that the guard can know by their scripts, which then need no added line."""
    names: dict[str, set[str]] = {}
    for step in steps_of(job):
        script = step.text_at("run")
        if script and not is_computed(script):
            names.setdefault(script_key(script), set()).add(_name_of(step))
    return {key: name for key, (name, *others) in names.items() if name and not others}


def _name_of(step: Node) -> str:
    """Returns a step's `name:`, without its expressions, since GitHub would fill a secret into one."""
    name = replace_expressions(step.text_at("name") or "", lambda _: "...")
    before_an_unclosed_one = name.partition("${{")[0]
    return " ".join(before_an_unclosed_one.split())[:80]


# Secrets


def secret_variables(cell: Cell) -> list[str]:
    """Returns the names of a job's variables that are set from `secrets`."""
    job = cell.job.node
    variables = [*cell.target.env.items(), *job.values_at("container", "env").items()]
    for owner in (cell.workflow.node, job, *steps_of(job)):
        variables += owner.values_at("env").items()
    return sorted({name for name, value in variables if _secrets_in(value.text)})


def without_secrets(text: str, cell: Cell) -> str:
    """Puts the word `secret` in place of each expression that reads one, or a variable that holds one."""

    def shown(expression: str) -> str:
        words = set(re.findall(r"[\w-]+", expression))
        is_secret = _SECRET.search(expression) or words.intersection(secret_variables(cell))
        return "secret" if is_secret else "${{" + expression + "}}"

    return replace_expressions(text, shown)


def _secrets_in(text: str | None) -> list[str]:
    """Lists the expressions of a text that read a secret."""
    return [inside.strip() for _, inside in split_expressions(text or "") if inside and _SECRET.search(inside)]
