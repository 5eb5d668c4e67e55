"""What `explain` tells of one job, whether from its run or from its log alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from ci_matrix.core.findings import Finding, Verdict, rank
from ci_matrix.diagnosis.model import Cause

if TYPE_CHECKING:  # a log needs none of these, and they load pydantic
    from ci_matrix.diagnosis.changes import Difference
    from ci_matrix.diagnosis.job_runs import JobRun
    from ci_matrix.diagnosis.metric_shifts import Shift


@dataclass(frozen=True)
class Explanation:
    name: str
    diagnosis: Cause
    notes: Sequence[str] = ()  # what else was seen, and decides nothing
    run: JobRun | None = None  # None for a log
    file: str | None = None
    last_good: JobRun | None = None
    changed: str | None = None  # the likeliest difference, beside what stood still
    differences: Sequence[Difference] = ()
    machine: str | None = None
    shifts: Sequence[Shift] = ()  # metrics outside their usual spread

    @property
    def verdict(self) -> Verdict:
        return self.diagnosis.verdict

    @property
    def is_plain_pass(self) -> bool:
        return self.verdict is Verdict.PASSED and not self.notes and not self.shifts

    @property
    def line(self) -> int | None:
        """Only a saved log has lines that a reader can go to."""
        return self.diagnosis.line if self.file else None

    @property
    def commits_url(self) -> str | None:
        if not self.run or not self.run.url or not self.last_good:
            return None
        old, new = (run.record.job.commit or "" for run in (self.last_good, self.run))
        if old == new or not all(commit.isascii() and commit.isalnum() for commit in (old, new)):
            return None
        return f"{self.run.url.partition('/actions/runs/')[0]}/compare/{old}...{new}"

    def finding(self) -> Finding:
        record, is_whole_file = self.run and self.run.record, self.name == self.file
        finding = self.diagnosis.finding(
            "" if is_whole_file else self.name,
            file=self.file,
            line=self.line if is_whole_file else None,  # a line of a job's log is not a line of the zip
            runner=record and record.runner,
            image=record and record.image,
        )
        parts = (finding.message, *map(str, self.shifts), self.changed, self.machine)
        return replace(finding, message="; ".join(filter(None, parts)))

    def to_json(self) -> dict[str, Any]:
        run, good = self.run, self.last_good
        return {
            "workflow": run and run.workflow,
            "run_id": run and run.record.job.run_id,
            "job_id": run and run.job_id,
            "name": self.name,
            "verdict": self.verdict,
            "suspected": self.diagnosis.suspected,
            "reason": self.diagnosis.reason,
            "fix": self.diagnosis.fix,
            "lines": self.diagnosis.lines,
            "line": self.line,
            "rule": self.diagnosis.rule,
            "failed_tests": self.diagnosis.tests,
            "notes": self.notes,
            "runner": run and run.record.runner,
            "url": run and run.url,
            "last_good": good and {"run_id": good.record.job.run_id, "url": good.url},
            "differences": [asdict(difference) for difference in self.differences],
            "machine": self.machine,
            "shifts": [asdict(shift) for shift in self.shifts],
        }


def explain_log(file: str, job: str | None, log: Cause) -> Explanation:
    notes = [
        *(_note("also", each) for each in log.also),
        *(_note("the job got over this", each) for each in log.survived),
    ]
    return Explanation(job or file, log, notes, file=file)


def worst_first(explanations: Iterable[Explanation]) -> list[Explanation]:
    return sorted(explanations, key=lambda explanation: -rank(explanation.verdict))


def _note(lead: str, seen: Cause) -> str:
    return f"{lead} (line {seen.line}): {seen.reason}" if seen.line else f"{lead}: {seen.reason}"
