"""Sets a job's run against its earlier nights: what differs, what has moved, and which machine failures follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ci_matrix.diagnosis.changes import differences, headline
from ci_matrix.diagnosis.explanation import Explanation
from ci_matrix.diagnosis.job_runs import JobRun, doubts, trusted
from ci_matrix.diagnosis.machines import failures_follow
from ci_matrix.diagnosis.metric_shifts import is_usual, metric_notes, shifts


def explain_run(run: JobRun, passes: Sequence[JobRun] = (), others: Sequence[JobRun] = ()) -> Explanation:
    """Compares a run with its cell's earlier `passes`, which are oldest first.

    `others` are runs of the same workflow, among which a pattern by machine may show.
    """
    earlier = [old.record for old in passes]
    shifted = shifts(run.record, earlier)
    # What moved a metric two nights ago is no difference from last night, so a pass is set against a usual night.
    usual = (old for old in reversed(passes) if not run.passed or is_usual(old.record, shifted))
    last_good = next(usual, passes[-1] if passes else None)
    warned = [f"preflight warned: {doubt}" for doubt in doubts(run) if not run.passed]
    found = differences(last_good.record, run.record) if last_good else []
    return Explanation(
        run.name,
        run.diagnosis,
        notes=[*warned, *metric_notes(run.record, earlier)],
        run=run,
        last_good=last_good,
        changed=headline(last_good.record, run.record) if last_good and found else None,
        differences=found,
        machine=failures_follow(run, others),
        shifts=shifted,
    )


def explain_latest(asked: Iterable[JobRun], known: Iterable[JobRun]) -> list[Explanation]:
    """The latest of each cell that is asked about, against all that is known. Both are oldest first."""
    by_cell: dict[str, list[JobRun]] = defaultdict(list)
    by_workflow: dict[str, list[JobRun]] = defaultdict(list)
    history = {(run.cell, run.order): run for run in trusted(known)}
    explanations = []
    latest = {run.cell: run for run in asked}.values()
    for run in (history | {(run.cell, run.order): run for run in latest if (run.cell, run.order) in history}).values():
        by_cell[run.cell].append(run)
        by_workflow[run.workflow].append(run)
    for run in latest:
        passes = [old for old in by_cell[run.cell] if old.passed and old.order < run.order]
        explanations.append(explain_run(run, passes, by_workflow[run.workflow] if run.went_wrong else ()))
    return explanations
