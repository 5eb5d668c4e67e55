"""Reads one file of workflows/: the keys that ci-matrix owns, and as much of GitHub's as render relies on."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator

from ci_matrix.core.errors import Problem
from ci_matrix.project.action_use import ActionUse, find_action_use
from ci_matrix.project.fields import check_cron, choose_from, is_computed, step_minutes_problem
from ci_matrix.project.model import AcceleratorJob, Target, Workflow
from ci_matrix.project.schema import AcceleratorKeys, LimitKeys, StepKeys, TargetKeys
from ci_matrix.project.steps import can_have_scripts, is_group, steps_of
from ci_matrix.project.validate import key_names, validate
from ci_matrix.project.yaml_nodes import Node

LIMIT_KEYS = key_names(LimitKeys)
STEP_KEYS = key_names(StepKeys)

_JOB_KEYS = ["accelerator"]
_BLOCK_ONLY_KEYS = {*LIMIT_KEYS, "targets", "software", "devices", "preflight", "requires"}
# Any other key passes through too; these are only never taken for a slip in typing one of ours.
_GITHUB_KEYS = {"id", "name", "if", "run", "uses", "with", "env", "shell", "timeout-minutes", "working-directory"}
_GITHUB_KEYS |= {"runs-on", "steps", "needs", "strategy", "container", "permissions", "continue-on-error"}


def read_workflow(
    node: Node, aliases: Collection[str] | None, problems: list[Problem], action: str | None = None
) -> Workflow:
    """`aliases` is None where ci-matrix.yaml could not be read, so that none is called unknown."""
    triggers = triggers_of(node)
    if not triggers:
        problems.append(node.problem("the workflow has no triggers", "add `on:`, as in any GitHub workflow"))
    if not node.entries_at("jobs"):
        problems.append(node.problem("the workflow has no jobs", "add `jobs:`, as in any GitHub workflow"))
    if "accelerator" in node.entries:
        problems.append(node.entries["accelerator"][0].problem("'accelerator' is outside a job", "move it into one"))
    problems += _schedule_problems(node)
    jobs = tuple(_job(name, *pair, action, problems) for name, pair in node.entries_at("jobs").items())
    for job in jobs:
        for target in job.targets:
            problems += _event_problems(target, triggers)
        if aliases is not None:
            problems += _alias_problems(job.node.get("accelerator"), aliases)
    return Workflow(node, triggers, jobs)


def triggers_of(workflow: Node) -> tuple[str, ...]:
    on = workflow.get("on")
    return tuple(on.entries or on.texts()) if on else ()


def unknown_alias(name: str, aliases: Collection[str]) -> Problem | None:
    """A bare word is an alias: a reference has a registry, a tag or a digest."""
    if name in aliases or is_computed(name) or any(sign in name for sign in "/:@"):
        return None
    fix = choose_from(name, aliases) if aliases else "add it under `images:` in ci-matrix.yaml"
    return Problem(f"unknown image alias {name!r}", f"{fix} (an image of that name is {name}:latest)")


def alias_problem(name: str, node: Node, aliases: Collection[str]) -> Problem | None:
    problem = unknown_alias(name, aliases)
    return problem and node.problem(problem.cause, problem.fix)


def _schedule_problems(workflow: Node) -> Iterator[Problem]:
    schedule = workflow.get("on", "schedule")
    if schedule and schedule.shape != "list":
        yield schedule.problem("'schedule' is not a list", "write it like [{cron: '23 0 * * *'}]")
    for entry in workflow.items_at("on", "schedule"):
        try:
            check_cron(entry.text_at("cron") or "")
        except ValueError as error:
            yield (entry.get("cron") or entry).problem_from(error)


def _job(name: str, key: Node, node: Node, action: str | None, problems: list[Problem]) -> AcceleratorJob:
    if node.shape != "map":
        problems.append(key.problem(f"the job {name!r} is not a map", "indent its keys under it"))
    problems += _slips(node, _JOB_KEYS)
    problems += [
        node.entries[stray][0].problem(f"{stray!r} is not a key of a job", "move it under `accelerator:`")
        for stray in _BLOCK_ONLY_KEYS.intersection(node.entries)
    ]
    block_key, block = node.entries.get("accelerator", (None, None))
    action_use = find_action_use(node, action)
    targets = tuple(_targets(block_key, block, action_use, problems)) if block_key and block else ()
    step_keys = {}
    for step in steps_of(node):
        problems += filter(None, [step_minutes_problem(step)])
        if keys := _step_keys(step, block is not None, problems):
            step_keys[step] = keys
    for group in filter(is_group, node.items_at("steps")):
        for ours in sorted(group.entries.keys() & STEP_KEYS):
            problems.append(group.entries[ours][0].problem(f"{ours!r} is on a group", "put it on the steps within"))
    job = AcceleratorJob(name, key, node, targets, step_keys, action_use)
    if targets and not job.calls_workflow:
        problems += _shape_problems(job)
    return job


def _targets(key: Node, block: Node, action_use: ActionUse | None, problems: list[Problem]) -> Iterator[Target]:
    shared = validate(AcceleratorKeys, block, problems)
    if not shared:
        return
    if "targets" in block.entries and not shared.targets:
        problems.append(block.entries["targets"][0].problem("'targets' is empty", "list one, or remove the key"))
    for keys, node in (
        zip(shared.targets, block.items_at("targets"), strict=True) if shared.targets else [(shared, block)]
    ):
        own = {name: getattr(keys, name) for name in keys.model_fields_set}
        merged: TargetKeys = shared.model_copy(update=own)
        written = {name: value for name, (_, value) in {**block.entries, **node.entries}.items()}
        env = {name: value for name, (_, value) in {**block.entries_at("env"), **node.entries_at("env")}.items()}
        problems += [
            value.problem(f"the variable {name!r} is a {value.shape}", "write one value, in quotes")
            for name, value in env.items()
            if value.shape != "scalar"
        ]
        step_inputs = action_use.inputs(written) if action_use else {}
        yield Target(merged, node if shared.targets else key, written, env, step_inputs)


def _step_keys(step: Node, in_accelerator_job: bool, problems: list[Problem]) -> StepKeys | None:
    problems += _slips(step, STEP_KEYS)
    ours = [name for name in STEP_KEYS if name in step.entries]
    if not ours:
        return None
    key = step.entries[ours[0]][0]
    if not in_accelerator_job:
        problems.append(key.problem(f"{ours[0]!r} needs an accelerator job", "add `accelerator: {}` to the job"))
    elif "run" not in step.entries and "uses" not in step.entries:
        problems.append(key.problem(f"{ours[0]!r} is on a step that runs nothing", "remove it"))
    elif not can_have_scripts(step) and ours != ["guard"]:
        fix = "remove it, and limit this step with timeout-minutes"
        problems.append(key.problem(f"{ours[0]!r} works only on a `run:` step or a local action", fix))
    return validate(StepKeys, step, problems, only=ours)


def _slips(node: Node, ours: list[str]) -> Iterator[Problem]:
    """Keys so like one of ours that passing them on to GitHub cannot be what was meant."""
    for name, (key, _) in node.entries.items():
        if name not in _GITHUB_KEYS and name not in ours:
            for meant in difflib.get_close_matches(name.lower()[:100], ours, n=1, cutoff=0.79):
                yield key.problem(f"unknown key {name!r}", f"did you mean {meant!r}?")


def _shape_problems(job: AcceleratorJob) -> Iterator[Problem]:
    steps = steps_of(job.node)
    if not steps:
        yield job.key.problem(f"the job {job.id!r} has no list of steps", "add `steps:`")
    yield from (s.problem("this step is not a map", "write `- run: COMMAND`") for s in steps if s.shape != "map")
    for target in job.targets:
        runs_on = target.written["runs-on"] if target.keys.runs_on else job.node.get("runs-on")
        if not runs_on or not (runs_on.texts() or runs_on.entries):
            yield target.node.problem("this target has nowhere to run", "give it or its job `runs-on:`")
    if len(job.targets) > 1 and "outputs" in job.node.entries:
        cause = "a job with several targets cannot have outputs, since each target would set them"
        yield job.node.entries["outputs"][0].problem(cause, "keep one target, or pass the values as artifacts")


def _event_problems(target: Target, triggers: tuple[str, ...]) -> Iterator[Problem]:
    for event in target.keys.events:
        # A called workflow sees its caller's event.
        if event not in triggers and not ("workflow_call" in triggers and event.isidentifier()):
            cause = f"{event!r} is not a trigger of this workflow"
            yield target.written["events"].problem(cause, choose_from(event, triggers))
        elif event == "workflow_call":
            yield target.written["events"].problem("no run has the event 'workflow_call'", "name the caller's event")


def _alias_problems(block: Node | None, aliases: Collection[str]) -> Iterator[Problem]:
    for node in (block, *block.items_at("targets")) if block else ():
        image = node.get("image")
        if image and image.text and (problem := alias_problem(image.text.strip(), image, aliases)):
            yield problem
