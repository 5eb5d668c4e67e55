"""Keeps the meaning of a job whose targets become several jobs: its `if`, `needs`, artifacts and `concurrency`."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.project.model import AcceleratorJob, Workflow
from ci_matrix.project.workflow_syntax import is_computed, split_expressions, steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.yaml_text import Entries, Placed, entries, put
from ci_matrix.workflows.expressions import literal, sole_expression

_STATUS_CHECK = re.compile(r"\b(?:success|failure|cancelled|always) *\( *\)", re.IGNORECASE)
_SUCCESS = re.compile(r"\bsuccess *\( *\)", re.IGNORECASE)
# On these, a branch rule can require the job's check, or a caller can wait for it.
_CHECKED_EVENTS = ("pull_request", "pull_request_target", "pull_request_review", "merge_group", "push", "workflow_call")
_OF_ONE_WORKFLOW = ("github.workflow_ref", "github.run_id")


def condition_of(
    job: AcceleratorJob, events: Sequence[str], follows_skips: bool, earlier: Sequence[str] = ()
) -> str | None:
    """Returns the job's `if:` where it must change, and else None.

    It must for a target's `events`, behind a job that `jobs_after_skips` names, and where the target waits for
    `earlier` ones. Their failure does not hold it back, but their being cancelled by a newer run does.
    """
    if not events and not follows_skips and not earlier:
        return None
    typed = (job.node.text_at("if") or "").strip()
    # Text around `${{ }}` makes a string, which is always true.
    own = (sole_expression(typed) or "").strip() if is_computed(typed) else typed
    parts = [own] if own else []
    if follows_skips or earlier:
        succeeded = " && ".join(["!cancelled()", *(f"needs.{name}.result == 'success'" for name in job.needs)])
        parts = [_SUCCESS.sub(f"({succeeded})", own)] if _STATUS_CHECK.search(own) else [succeeded, *parts]
    parts += [f"needs.{name}.result != 'cancelled'" for name in earlier]
    if events:
        parts.insert(0, " || ".join(f"github.event_name == {literal(event)}" for event in events))
    return "${{ " + (parts[0] if len(parts) == 1 else " && ".join(f"({part})" for part in parts)) + " }}"


def jobs_after_skips(workflow: Workflow) -> set[str]:
    """Returns the ids of the jobs that come, however far, after a target that runs only on some events.

    GitHub skips a job if any job before it was skipped, even behind an aggregate that passed.
    """
    skipping = {job.id for job in workflow.jobs if job.is_split and any(t.keys.events for t in job.targets)}
    after: set[str] = set()
    while skipping:
        skipping = {job.id for job in workflow.jobs if any(map(job.waits_for, skipping))} - after
        after |= skipping
    return after


def needs_aggregate(workflow: Workflow, job: AcceleratorJob) -> bool:
    """Says whether a job is split although another job, a branch rule or a caller may wait for it by its own id."""
    if not job.is_split:
        return False
    is_needed = any(other.waits_for(job.id) for other in workflow.jobs)
    return is_needed or any(event in _CHECKED_EVENTS for event in workflow.triggers)


def aggregate(job: AcceleratorJob, target_ids: Sequence[str], runs_on: object) -> Placed:
    """Returns the job that stands for a split job's targets, and fails if one of them failed or timed out.

    In a cancelled run it does not start, so the run stays cancelled. GitHub then reports it as cancelled, not as
    skipped, which would pass a required check. That holds only while `!cancelled()` is the one false part of its
    condition (https://github.com/PostHog/posthog/pull/92226).
    """
    name = job.node.text_at("name")
    any_ran = " || ".join(f"needs.{target}.result != 'skipped'" for target in target_ids)
    tree: Entries = {"name": name} if name and not is_computed(name) else {}
    tree |= {
        "needs": tuple(target_ids),
        "if": f"${{{{ !cancelled() && ({any_ran}) }}}}",
        "runs-on": runs_on,
        "timeout-minutes": 5,
        "permissions": {},
        "steps": [
            {
                "name": "Pass only if no target failed",
                "shell": "sh",
                "working-directory": ".",
                "env": {"RESULTS": "${{ join(needs.*.result, ' ') }}"},
                "run": 'echo "$RESULTS"\ncase "$RESULTS" in *failure* | *cancelled*) exit 1 ;; esac\n',
            }
        ],
    }
    return Placed(tree, above=["", "# Stands for the targets above, in `needs` and as a required check."])


def artifact_warnings(job: AcceleratorJob) -> Iterator[Finding]:
    """Yields a warning for each artifact that all of a job's targets would upload under one name."""
    for step in steps_of(job.node):
        is_upload = (step.text_at("uses") or "").startswith("actions/upload-artifact@")
        artifact = step.text_at("with", "name") or ""
        if is_upload and not any(word in artifact for word in ("env.", "github.job", "steps.", "runner.name")):
            message = "each target uploads this artifact under one name, and GitHub takes only the first"
            yield step.finding("artifact-name", Verdict.WARN, message, "put ${{ env.CI_MATRIX_TARGET }} in its name")


def give_own_group(tree: Entries, job: Node, target: str) -> None:
    """Gives a target a concurrency group of its own, since in one group a third job cancels the one that waits."""
    if group := _group_of(job):
        concurrency = entries(job.get("concurrency"))
        put(concurrency, "group", f"{group}-{target}")
        put(tree, "concurrency", f"{group}-{target}" if job.text_at("concurrency") else concurrency)


class GroupName(NamedTuple):
    """The name of a concurrency group, which may hold expressions."""

    text: str  # in lower case, as GitHub ignores it, and with each expression in one spelling
    pattern: str  # a glob of the names that it can take

    def covers(self, other: GroupName) -> bool:
        has_words = bool(re.search(r"\w", self.pattern))  # a bare `*` would cover every group, which says nothing
        return self.text == other.text or (has_words and fnmatchcase(other.text, self.pattern))


def concurrency_groups(workflows: Iterable[Node]) -> dict[Node, GroupName]:
    """Returns the group of each workflow and job that has one."""
    return {
        owner: _group_name(owner, workflow)
        for workflow in workflows
        for owner in (workflow, *workflow.values_at("jobs").values())
        if _group_of(owner)
    }


def shares_group(job: Node, groups: Mapping[Node, GroupName]) -> bool:
    """Says whether another's group may have the name of this job's. It is then a lock, at which targets take turns."""
    own, others = groups.get(job), (name for owner, name in groups.items() if owner is not job)
    return own is not None and any(own.covers(other) or other.covers(own) for other in others)


def _group_name(owner: Node, workflow: Node) -> GroupName:
    text = pattern = ""
    for plain, inside in split_expressions(_group_of(owner).lower()):
        expression = "".join((inside or "").split())
        if expression == "github.workflow":
            plain, expression = plain + (workflow.text_at("name") or workflow.source.name).lower(), ""
        elif expression in _OF_ONE_WORKFLOW:
            plain, expression = plain + workflow.source.name, ""
        text += f"{plain}<{expression}>" if expression else plain
        pattern += glob.escape(plain) + ("*" if expression else "")
    return GroupName(text, pattern)


def _group_of(owner: Node) -> str:
    return (owner.text_at("concurrency") or owner.text_at("concurrency", "group") or "").strip()
