"""Compares a job's result with its earlier nights: what differs, what has moved, and which machine failures follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.words import name_some
from ci_matrix.diagnosis.differences import Difference, differences, headline
from ci_matrix.diagnosis.metric_shifts import Shift, is_usual, metric_notes, shifts
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.diagnosis.test_history.comparing import (
    TestHistory,
    compare_tests,
    is_explained_by_tests,
    too_few_tests,
    with_tests_in_order,
)
from ci_matrix.diagnosis.test_history.states import failed_tests
from ci_matrix.diagnosis.test_history.suspects import CommitReader, no_commits

_NIGHTS_OF_ONE_CELL = 2
_CELLS_OF_ONE_JOB = 3  # two broken rows of a matrix often land on one runner by chance


@dataclass(frozen=True)
class JobHistory:
    """A job's result beside its earlier nights, as `explain` shows it. A saved log has none."""

    result: JobResult
    notes: Sequence[str] = ()  # what else was seen, and decides nothing
    last_good: JobResult | None = None
    changed: str | None = None  # the likeliest difference, beside what stood still
    differences: Sequence[Difference] = ()
    machine: str | None = None
    shifts: Sequence[Shift] = ()  # metrics outside their usual spread
    file: str | None = None  # the saved log
    tests: Sequence[TestHistory] = ()  # those of interest, the most pressing first

    @classmethod
    def of_log(cls, file: str, job: str | None, cause: Cause) -> JobHistory:
        """Returns what is known of a job from its log alone. A log that is a file by itself names no job."""

        def note(lead: str, seen: Cause) -> str:
            return f"{lead} (line {seen.line}): {seen.reason}" if seen.line else f"{lead}: {seen.reason}"

        notes = [note("also", each) for each in cause.also]
        notes += [note("the job got over this", each) for each in cause.survived]
        return cls(JobResult(job or file, cause), notes, file=file)

    @property
    def is_plain_pass(self) -> bool:
        return self.result.verdict is Verdict.PASSED and not (self.notes or self.shifts or self.tests)

    @property
    def line(self) -> int | None:
        """Returns the line that shows the cause, if it is in a saved log that a reader can open."""
        return self.result.cause.line if self.file else None

    @property
    def commits_url(self) -> str | None:
        """Returns the address of the commits since the last good run, if there are any."""
        if not self.result.link or not self.last_good:
            return None
        old, new = self.last_good.commit, self.result.commit
        if old == new or not all(commit.isascii() and commit.isalnum() for commit in (old, new)):
            return None
        return f"{self.result.link.partition('/actions/runs/')[0]}/compare/{old}...{new}"

    def finding(self) -> Finding:
        result = self.result
        is_whole_file = result.name == self.file
        finding = result.cause.finding(
            "" if is_whole_file else result.name,
            file=self.file,
            line=self.line if is_whole_file else None,  # a line of a job's log is not a line of the zip
            runner=result.record.runner,
            image=result.record.image,
        )
        parts = (finding.message, *map(str, self.shifts), self.changed, self.machine)
        return replace(finding, message="; ".join(part for part in parts if part))

    def to_json(self) -> dict[str, Any]:
        result, cause, good = self.result, self.result.cause, self.last_good
        return {
            "workflow": None if self.file else result.workflow,
            "run_id": result.run_id,
            "job_id": result.job_id,
            "name": result.name,
            "verdict": cause.verdict,
            "suspected": cause.suspected,
            "reason": cause.reason,
            "fix": cause.fix,
            "lines": cause.lines,
            "line": self.line,
            "rule": cause.rule,
            "failed_tests": list(failed_tests(result) or cause.tests),
            "tests": [test.to_json() for test in self.tests],
            "notes": self.notes,
            "runner": result.record.runner,
            "url": result.link,
            "last_good": good and {"run_id": good.run_id, "url": good.link},
            "differences": [asdict(difference) for difference in self.differences],
            "machine": self.machine,
            "shifts": [asdict(shift) for shift in self.shifts],
        }


def compare(
    result: JobResult, passes: Sequence[JobResult], others: Sequence[JobResult], tests: Sequence[TestHistory]
) -> JobHistory:
    """Compares a result with its cell's earlier `passes`, which are oldest first.

    `others` are results of the same workflow, among which a pattern by machine may show.
    """
    earlier = [old.record for old in passes]
    shifted = shifts(result.record, earlier)
    # What moved a metric two nights ago is no difference from last night, so a pass is set against a usual night.
    usual = (old for old in reversed(passes) if not result.passed or is_usual(old.record, shifted))
    last_good = next(usual, passes[-1] if passes else None)
    found = differences(last_good.record, result.record) if last_good else []
    has_news = found and not is_explained_by_tests(result, tests)
    return JobHistory(
        replace(result, cause=with_tests_in_order(result.cause, tests)),
        notes=[
            *filter(None, [too_few_tests(result, passes)]),
            *_notes_on_the_host(result),
            *metric_notes(result.record, earlier),
        ],
        tests=tests,
        last_good=last_good,
        changed=headline(last_good.record, result.record) if last_good and has_news else None,
        differences=found,
        machine=_failures_follow(result, others),
        shifts=shifted,
    )


def compare_latest(
    asked: Iterable[JobResult], trusted: Iterable[JobResult], read_commits: CommitReader = no_commits
) -> list[JobHistory]:
    """Compares the latest result of each cell that is asked about with the trusted ones. Both are oldest first."""
    latest = {result.cell: result for result in asked}
    by_cell: dict[str, list[JobResult]] = defaultdict(list)
    by_workflow: dict[str, list[JobResult]] = defaultdict(list)
    for known in {(each.cell, each.order): each for each in trusted}.values():
        own = latest.get(known.cell)
        result = own if own and own.order == known.order else known  # so that no night counts twice
        by_cell[result.cell].append(result)
        by_workflow[result.workflow].append(result)
    cells = {result: [old for old in by_cell[result.cell] if old.order < result.order] for result in latest.values()}
    tests = compare_tests(cells, (result for results in by_cell.values() for result in results), read_commits)
    return [
        compare(result, [old for old in earlier if old.passed], by_workflow[result.workflow], own_tests)
        for (result, earlier), own_tests in zip(cells.items(), tests, strict=True)
    ]


def _notes_on_the_host(result: JobResult) -> list[str]:
    """Returns a drift and what else preflight let through, once the job has not passed, less what its cause quotes."""
    drift = result.cause.drift
    notes = [f"the host has drifted: {drift.reason}; {drift.fix}"] if drift else []
    quoted = " ".join((result.cause.reason, *result.cause.lines, *notes))
    return notes + [
        f"preflight warned: {finding.message}" + (f"; {finding.fix}" if finding.fix else "")
        for finding in result.record.findings
        if not result.passed and finding.level is not Level.NOTE and finding.message not in quoted
    ]


def _failures_follow(failure: JobResult, others: Sequence[JobResult]) -> str | None:
    """Says so if the job keeps failing on this machine while it passes on others.

    That sends someone to the lab, so one failure is never enough.
    """
    if not failure.went_wrong or not failure.machine:
        return None
    telling = (each for each in {failure, *others} if each.machine and (each.passed or each.went_wrong))
    results = sorted(telling, key=lambda each: each.order)
    streak, passes = _streak(failure, [each for each in results if each.cell == failure.cell])
    if len(streak) >= _NIGHTS_OF_ONE_CELL and passes:
        return _sentence(failure, f"its last {len(streak)} runs there went wrong", passes)
    streak, passes = _streak(failure, [each for each in results if each.matrix_job == failure.matrix_job])
    cells = {each.cell for each in streak}
    if len(cells) >= _CELLS_OF_ONE_JOB and len(passes) >= _CELLS_OF_ONE_JOB:
        return _sentence(failure, f"{len(cells)} rows of the matrix went wrong there", passes)
    return None


def _streak(failure: JobResult, results: Sequence[JobResult]) -> tuple[list[JobResult], list[JobResult]]:
    """Returns the machine's unbroken failures around this one, and the passes elsewhere that set them apart."""
    there = [each for each in results if each.machine == failure.machine]
    place = there.index(failure)
    before = list(takewhile(lambda each: each.went_wrong, reversed(there[:place])))
    streak = [*reversed(before), *takewhile(lambda each: each.went_wrong, there[place:])]
    # A pass from before the failures counts only if it tested the same, and one from after them may be of a fix.
    tested = {_tested(each) for each in streak if each.commit}
    elsewhere = [
        each
        for each in results
        if each.machine != failure.machine
        and (streak[0].order <= each.order <= streak[-1].order or _tested(each) in tested)
    ]
    return streak, [] if any(each.went_wrong for each in elsewhere) else elsewhere


def _tested(result: JobResult) -> tuple[str | None, ...]:
    return result.commit, result.record.image, result.record.image_digest


def _sentence(failure: JobResult, what: str, passes: Sequence[JobResult]) -> str:
    runners = name_some(sorted({each.machine for each in passes}))
    return f"failures follow {failure.machine}: {what}, while {len(passes)} passed on {runners}"
