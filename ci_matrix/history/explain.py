"""Why a job ended as it did, and what differs from the last time that it passed. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ci_matrix.core.findings import Finding, Level, Verdict, level_of
from ci_matrix.history.job_runs import JobRun, doubts, trusted
from ci_matrix.history.machines import failures_follow
from ci_matrix.watchdog.changes import Difference, differences, headline
from ci_matrix.watchdog.judge import Ruling
from ci_matrix.watchdog.logs import LogVerdict, Sign


@dataclass(frozen=True)
class Explanation:
    name: str
    ruling: Ruling
    notes: Sequence[str] = ()  # what else was seen, and decides nothing
    run: JobRun | None = None  # None for a log
    file: str | None = None
    line: int | None = None
    last_good: JobRun | None = None
    changed: str | None = None  # the likeliest difference, beside what stood still
    differences: Sequence[Difference] = ()
    machine: str | None = None

    @property
    def verdict(self) -> Verdict:
        return self.ruling.verdict

    @property
    def commits_url(self) -> str | None:
        if not self.run or not self.run.url or not self.last_good:
            return None
        old, new = (run.record.job.commit or "" for run in (self.last_good, self.run))
        if old == new or not all(commit.isascii() and commit.isalnum() for commit in (old, new)):
            return None
        return f"{self.run.url.partition('/actions/runs/')[0]}/compare/{old}...{new}"

    def finding(self) -> Finding:
        ruling, record = self.ruling, self.run.record if self.run else None
        reason = ruling.reason if self.name == self.file else f"{self.name}: {ruling.reason}"
        message = "; ".join(filter(None, (reason, self.changed, self.machine)))
        return Finding(
            ruling.rule,
            # An ordinary failure is the tests' own, and no finding against the machine.
            Level.WARNING if ruling.verdict is Verdict.FAILED else level_of(ruling.verdict),
            ruling.verdict,
            message,
            ruling.fix,
            "\n".join(ruling.lines) or None,
            self.file,
            self.line if self.name == self.file else None,  # a line of a job's log is none of the zip
            record.runner if record else None,
            record.image if record else None,
        )

    def to_json(self) -> dict[str, Any]:
        run, good = self.run, self.last_good
        return {
            "workflow": run and run.workflow,
            "run_id": run and run.record.job.run_id,
            "job_id": run and run.job_id,
            "name": self.name,
            "verdict": self.verdict,
            "reason": self.ruling.reason,
            "fix": self.ruling.fix,
            "lines": self.ruling.lines,
            "line": self.line,
            "notes": self.notes,
            "runner": run and run.record.runner,
            "url": run and run.url,
            "last_good": good and {"run_id": good.record.job.run_id, "url": good.url},
            "differences": [asdict(difference) for difference in self.differences],
            "machine": self.machine,
        }


def explain_run(run: JobRun, last_good: JobRun | None, others: Sequence[JobRun] = ()) -> Explanation:
    """`others` are runs of the same workflow, among which a pattern by machine may show."""
    found = differences(last_good.record, run.record) if last_good else []
    return Explanation(
        run.name,
        run.ruling,
        notes=[f"preflight warned: {doubt}" for doubt in doubts(run)] if not run.passed else (),
        run=run,
        last_good=last_good,
        changed=headline(last_good.record, run.record) if last_good and found else None,
        differences=found,
        machine=failures_follow(run, others),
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
        good = next((old for old in reversed(by_cell[run.cell]) if old.passed and old.order < run.order), None)
        explanations.append(explain_run(run, good, by_workflow[run.workflow] if run.went_wrong else ()))
    return explanations


def explain_log(file: str, job: str | None, log: LogVerdict) -> Explanation:
    cause = log.cause
    notes = [
        *(_note("also", sign) for sign in log.signs[1:]),
        *(_note("the job got over this", sign) for sign in log.survived),
    ]
    ruling = Ruling(cause.verdict, cause.rule, cause.reason, cause.fix, cause.lines)
    return Explanation(job or file, ruling, notes, file=file, line=cause.line)


def worst_first(explanations: Iterable[Explanation]) -> list[Explanation]:
    return sorted(explanations, key=lambda explanation: -list(Verdict).index(explanation.verdict))


def _note(lead: str, sign: Sign) -> str:
    return f"{lead} (line {sign.line}): {sign.reason}" if sign.line else f"{lead}: {sign.reason}"
