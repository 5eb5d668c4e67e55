"""Whether anything would end a job that hangs: its time limits, and the guard."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ci_matrix.agent.steps import IN_PARALLEL
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.project.fields import is_computed, step_minutes_problem
from ci_matrix.project.steps import can_have_scripts, steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.guarding import (
    WRAPPED_PREFIX,
    is_guarded,
    runs_on_windows,
    steps_taken_for_background,
    unguarded_steps,
)
from ci_matrix.workflows.places import Place

_MAX_JOB_MINUTES = 5 * 24 * 60  # on a self-hosted runner


def hang_findings(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    if not job.calls_workflow:
        yield from _timeouts(job)
        yield from _guard(job)


def can_be_guarded(job: FoundJob) -> bool:
    """The guard wraps `run:` steps, also those of local actions, and it does not run on Windows."""
    is_windows = runs_on_windows(job.workflow, job.node, (site.selector for site in job.sites))
    return not is_windows and any(map(can_have_scripts, steps_of(job.node)))


def _timeouts(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    steps, node = steps_of(job.node), job.node.get("timeout-minutes")
    text = (node.text if node else None) or ""
    scripts = [step for step in steps if "run" in step.entries]
    if not node and not (scripts and all("timeout-minutes" in step.entries for step in scripts)):
        message = f"{job.id} has no timeout-minutes, so a hang can hold its runner for 6 hours"
        yield _warning(job.key, "no-timeout", message, "add timeout-minutes, at about twice the job's usual time")
    is_valid = re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) and 0 < float(text) <= _MAX_JOB_MINUTES
    if node and not is_valid and not is_computed(text):
        message = f"a job's timeout-minutes is a number from 1 to {_MAX_JOB_MINUTES} on GitHub, not {text!r}"
        yield _warning(node, "invalid-timeout", message, "write a plain number of minutes")
    for step in steps:
        if problem := step_minutes_problem(step):
            yield _warning(step.entries["timeout-minutes"][1], "invalid-timeout", problem.cause, problem.fix)


def _guard(job: FoundJob) -> Iterator[tuple[Place, Finding]]:
    if can_be_guarded(job) and not is_guarded(job.workflow, job.node):
        message = f"nothing in {job.id} notices a hang before a time limit does, or saves its stacks"
        fix = "add ci-matrix's action as its first step, or `ci-matrix import` this file"
        yield _warning(job.key, "no-hang-protection", message, fix)
    for step, cause in unguarded_steps(job.workflow, job.node):
        fix = f"start its shell with `{WRAPPED_PREFIX}`, or set CI_MATRIX_GUARD to off in its env to accept that"
        yield _warning(step, "unguarded-step", f"this step is not guarded: {cause}", fix)
    for step in steps_taken_for_background(job.node):
        message = "the guard takes this parallel step for one in the background, and lets it hang until `timeout`"
        yield _warning(step, "unguarded-step", message, f'set {IN_PARALLEL} to "true" in its env')


def _warning(node: Node, rule: str, message: str, fix: str) -> tuple[Place, Finding]:
    return Place.at(node), Finding.of(rule, Verdict.WARN, message, fix)
