"""Jobs' `if:`, and the aggregate that stands for a job whose targets became several."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ci_matrix.project.model import AcceleratorJob, Workflow
from ci_matrix.render.yaml_text import Entries, Placed
from ci_matrix.workflows.expressions import literal, sole_expression

_STATUS_CHECK = re.compile(r"\b(?:success|failure|cancelled|always) *\( *\)", re.IGNORECASE)
_SUCCESS = re.compile(r"\bsuccess *\( *\)", re.IGNORECASE)
# On these, a branch rule can require the job's check, or a caller can wait for it.
_CHECKED_EVENTS = ("pull_request", "pull_request_target", "pull_request_review", "merge_group", "push", "workflow_call")


def condition_of(
    job: AcceleratorJob, events: Sequence[str], follows_skips: bool, earlier: Sequence[str] = ()
) -> str | None:
    """Gives the job's `if:` where it must change, and else None.

    It must for a target's `events`, behind a job that `jobs_after_skips` names, and where the target waits for
    `earlier` ones. Their failure does not hold it back, but their being cancelled by a newer run does.
    """
    if not events and not follows_skips and not earlier:
        return None
    typed = (job.node.text_at("if") or "").strip()
    # Text around `${{ }}` makes a string, which is always true.
    own = (sole_expression(typed) or ("" if "${{" in typed else typed)).strip()
    parts = [own] if own else []
    if follows_skips or earlier:
        succeeded = " && ".join(["!cancelled()", *(f"needs.{name}.result == 'success'" for name in job.needs)])
        parts = [_SUCCESS.sub(f"({succeeded})", own)] if _STATUS_CHECK.search(own) else [succeeded, *parts]
    parts += [f"needs.{name}.result != 'cancelled'" for name in earlier]
    if events:
        parts.insert(0, " || ".join(f"github.event_name == {literal(event)}" for event in events))
    return "${{ " + (parts[0] if len(parts) == 1 else " && ".join(f"({part})" for part in parts)) + " }}"


def jobs_after_skips(workflow: Workflow) -> set[str]:
    """GitHub skips a job if any job before it was skipped, even behind an aggregate that passed."""
    skipping = {job.id for job in workflow.jobs if job.is_split and any(t.keys.events for t in job.targets)}
    after: set[str] = set()
    while skipping:
        skipping = {job.id for job in workflow.jobs if skipping.intersection(job.needs)} - after
        after |= skipping
    return after


def wants_aggregate(workflow: Workflow, job: AcceleratorJob) -> bool:
    is_needed = any(job.id.lower() in map(str.lower, other.needs) for other in workflow.jobs)
    return is_needed or any(event in _CHECKED_EVENTS for event in workflow.triggers)


def aggregate(job: AcceleratorJob, target_ids: Sequence[str], runs_on: object) -> Placed:
    """It fails if a target failed or timed out. In a cancelled run it does not start, so the run stays cancelled.

    GitHub then reports it as cancelled, not as skipped, which would pass a required check. That holds only while
    `!cancelled()` is the one false part of its condition (https://github.com/PostHog/posthog/pull/92226).
    """
    name = job.node.text_at("name")
    any_ran = " || ".join(f"needs.{target}.result != 'skipped'" for target in target_ids)
    tree: Entries = {"name": name} if name and "${{" not in name else {}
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
