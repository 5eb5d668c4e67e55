"""Says how a job ended: its `JobResult`, which holds its `Cause`. Every command that looks at past jobs uses these."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from ci_matrix.agent.record import JobFacts, Record, short_hash
from ci_matrix.core.escape import web_address
from ci_matrix.core.findings import Finding, Level, Verdict, level_of
from ci_matrix.core.formats import LONGEST_FACT
from ci_matrix.core.labels import pool_labels, pool_pattern
from ci_matrix.core.test_results import LONGEST_ID
from ci_matrix.core.test_summaries import Counts
from ci_matrix.diagnosis.older_findings import facts_in

if TYPE_CHECKING:  # they load pydantic, which a log does not need
    from ci_matrix.github.model import Job, Run
    from ci_matrix.github.reader import StoredRecord

# The verdicts that the watchdog marks. An ordinary failure is the team's own business.
MARKED = frozenset({Verdict.HUNG, Verdict.MISMATCH, Verdict.DRIFT, Verdict.RUNNER_FAULT, Verdict.STUCK_IN_QUEUE})
# The verdicts that come of comparing something with the host.
COMPARED = (Verdict.MISMATCH, Verdict.DRIFT)
OUT_OF_MEMORY, NO_DEVICE = "out-of-device-memory", "no-device"  # rules of a log, which a record may settle
HUNG_TEST, HUNG_PLACE = "test:", "place:"  # one of these starts the `detail` of a hang that the guard has located
TESTS_FAILED, NO_TEST_RAN = "tests-failed", "no-test-ran"
NIGHTS = 14  # with which a job's tests and metrics are compared
UNEXPLAINED = "failed"  # the rule of a failure of which nothing more is known

# One hang is noticed under any of these rules, depending on when it is looked at.
_OUT_OF_TIME = frozenset({"overdue", "job-timeout", "step-timeout", "silent-until-cancelled"})
_TESTS_NAMED = 3
_LONG_AGO = datetime(1970, 1, 1, tzinfo=timezone.utc)


@dataclass(frozen=True)
class Cause:
    """Why a job ended as it did, whether a log, a record or GitHub told it."""

    verdict: Verdict
    rule: str
    reason: str
    fix: str = ""
    lines: tuple[str, ...] = ()  # what shows it
    line: int | None = None  # where a log shows it
    detail: str = ""  # for `key`, where the rule alone would join unlike causes or split one
    facts: tuple[tuple[str, str], ...] = ()  # what ci-matrix's own finding of a mismatch or a drift compared
    sure: bool = False  # measured on the machine, or a lost runner; not read from text or judged by time
    suspected: bool = False  # by the clock alone, or by a wait for runners that cannot be seen; the reason says so
    unsettled: bool = False  # either the code or the machine can cause it, and a run record may tell which
    stalled: bool = False  # still on its runner, and hung, even where the verdict names a cause
    tests: tuple[str, ...] = ()  # the ids of those that failed
    counts: Counts | None = None  # of the tests, by the summaries in the log
    names_every_failure: bool = False  # the tests ran to their end, and all that failed are in `tests`
    drift: Cause | None = None  # of the host, beside a job's own failure or cancel
    also: tuple[Cause, ...] = ()  # what else went wrong in the log
    survived: tuple[Cause, ...] = ()  # errors in the log that the job got over

    @classmethod
    def of(cls, finding: Finding, *, sure: bool = False) -> Cause:
        """Returns the cause that one of ci-matrix's own findings names."""
        lines = tuple(finding.evidence.split("\n")) if finding.evidence else ()
        facts: tuple[tuple[str, str], ...] = ()
        if finding.verdict in COMPARED:
            facts = tuple(finding.facts.items()) or facts_in(finding.message)
        words = (finding.rule, finding.message, finding.fix, lines)
        return cls(finding.verdict, *words, detail=_where_it_hung(finding), facts=facts, sure=sure)

    @property
    def hung_in(self) -> str:
        """Returns the test or the place of a hang, or "" if neither is known."""
        return self.detail.partition(":")[2] if self.detail.startswith((HUNG_TEST, HUNG_PLACE)) else ""

    @property
    def heading(self) -> str:
        """Returns its reason, after the test or the place of a hang."""
        return self.reason if self.hung_in in self.reason else f"{self.hung_in}: {self.reason}"

    @property
    def key(self) -> str:
        """Returns a name for the cause that is the same across jobs, runners and nights."""
        # The subject is left out, since one version can be told as the driver's or as the firmware's.
        compared = ",".join(value for name, value in sorted(self.facts) if name != "subject")
        kind = "out-of-time" if self.rule in _OUT_OF_TIME else self.rule
        return f"{self.verdict}:{compared or self.detail or kind}"

    def finding(self, subject: str = "", **details: Any) -> Finding:
        """Returns it as a finding. An ordinary failure is only a warning, since it says nothing against the machine."""
        level = Level.WARNING if self.verdict is Verdict.FAILED else level_of(self.verdict)
        message = f"{subject}: {self.reason}" if subject else self.reason
        details.setdefault("evidence", "\n".join(self.lines) or None)
        return Finding(self.rule, level, self.verdict, message, self.fix, **details)


PASSED = Cause(Verdict.PASSED, "passed", "the job passed")


def _where_it_hung(finding: Finding) -> str:
    """Returns a hang's `detail`. A test is one cause whatever its parameters, and an annotation cuts a long id."""
    if finding.verdict is not Verdict.HUNG:
        return ""
    if finding.test:
        return HUNG_TEST + finding.test[:LONGEST_FACT].partition("[")[0]
    return HUNG_PLACE + finding.place[:LONGEST_FACT] if finding.place else ""


def failed_tests_cause(tests: Sequence[str], counts: Counts | None = None) -> Cause:
    """Returns the cause for these failed tests. The `counts` may tell of more."""
    count = max(counts.failed if counts else 0, len(tests))
    reason = "1 test failed" if count == 1 else f"{count} tests failed"
    named = [test[:LONGEST_ID] for test in tests[:_TESTS_NAMED]]
    if named:
        reason += f": {', '.join(named)}{f' and {count - len(named)} more' if count > _TESTS_NAMED else ''}"
    fix = f"run {named[0]} alone" if named else "start with the first failure in the log"
    return Cause(Verdict.FAILED, TESTS_FAILED, reason, fix, detail=f"{TESTS_FAILED}:{min(tests, default='')}")


def no_test_ran(counts: Counts) -> Cause:
    """Returns the cause for a job that ended well, and skipped all its tests."""
    reason = f"no test ran: all {counts.skipped:,} were skipped"
    fix = "see why they were skipped, as with `pytest -rs`; tests often skip when they find no device"
    return Cause(Verdict.UNKNOWN, NO_TEST_RAN, reason, fix, counts=counts)


def is_open_to_record(log: Cause) -> bool:
    """Says whether what preflight and the guard saw could change a log's cause, so that it is worth a download."""
    return log.unsettled or log.rule in (OUT_OF_MEMORY, NO_DEVICE)


@dataclass(frozen=True, eq=False)
class JobResult:
    """One job on one night: which it is, where and when it ran, and why it ended as it did.

    Whatever its source does not tell keeps its default. A saved log tells only the cause.
    """

    name: str  # empty for a schedule that started no job
    cause: Cause
    passed: bool = False  # a job can pass on a host that has drifted
    conclusion: str | None = None  # GitHub's
    record: Record = field(default_factory=Record)  # until its own is read, only what GitHub's lists tell

    # Which job it is
    workflow: str = ""
    workflow_id: int = 0
    cell: str = ""  # the same from night to night
    run_id: int | None = None
    attempt: int = 1
    job_id: int | None = None
    execution: str = ""  # see `Job.execution`
    event: str = "schedule"
    commit: str = ""
    url: str = ""

    # Where and when it ran
    runner: str = ""
    runner_id: int | None = None
    runner_group: str = ""
    node: str = ""  # what outlasts a short-lived runner, from its record: `node NAME`, or else `device ID`
    labels: tuple[str, ...] = ()
    attempt_began: datetime = _LONG_AGO
    started: datetime | None = None  # on a runner, or else in the queue
    has_left_queue: bool = False
    ended: datetime | None = None
    seconds: float | None = None  # on a runner
    was_run_again: bool = False

    # What was read of it
    stored_conditions: str = ""  # what `conditions` was, where an issue has kept that and not the record
    stored_records: Sequence[StoredRecord] = ()  # the final one first
    is_complete: bool = True  # False where some of the evidence was not read
    is_inferred: bool = False  # it was not read, but ended like jobs that were
    is_guarded: bool | None = None  # None where that was not asked, or cannot be told
    earlier: Sequence[float] = ()  # the seconds that it took on nights when it passed, where those were read

    @classmethod
    def of_run(cls, run: Run, name: str, cause: Cause) -> JobResult:
        """Returns the result of a job that GitHub does not list, or of a run whose jobs were not listed."""
        return cls(
            name,
            cause,
            passed=cause.verdict is Verdict.PASSED,
            record=Record(verdict=cause.verdict, job=JobFacts(commit=run.head_sha)),
            workflow=run.workflow,
            workflow_id=run.workflow_id,
            cell=f"{run.workflow_id} {name}",
            run_id=run.id,
            event=run.event,
            commit=run.head_sha,
            url=run.html_url,
            attempt_began=run.began,
            started=run.created_at,
        )

    @classmethod
    def of_job(cls, run: Run, job: Job, cause: Cause, now: datetime, records: Sequence[StoredRecord] = ()) -> JobResult:
        """Returns the result of a job in GitHub's list."""
        of_run, seconds = cls.of_run(run, job.name, cause), job.seconds(now)
        return replace(
            of_run,
            passed=job.conclusion == "success" and cause.verdict in (Verdict.PASSED, Verdict.DRIFT),
            conclusion=job.conclusion,
            record=replace(of_run.record, runner=job.runner_name or None),
            attempt=job.run_attempt,
            job_id=job.id,
            execution=job.execution,
            url=job.html_url or run.html_url,
            runner=job.runner_name,
            runner_id=job.runner_id or None,
            runner_group=job.runner_group_name,
            labels=job.labels,
            # The run tells only when its latest attempt began.
            attempt_began=min(time for time in (run.began, job.created_at, job.began) if time),
            started=job.began or job.created_at or run.created_at,
            has_left_queue=job.began is not None,
            ended=(job.completed_at or run.began) if job.finished else None,
            seconds=seconds if seconds is not None and seconds >= 0 else None,
            stored_records=records,
        )

    def with_record(self, record: Record | None) -> JobResult:
        """Returns it with the job's own record, if there is one. GitHub's word on the runner stands."""
        if not record:
            return self
        runner, commit = self.runner or record.runner, record.job.commit or self.commit
        record = replace(record, runner=runner, job=replace(record.job, commit=commit))
        own = replace(self, record=record, runner=runner or "", commit=commit, node=node_of(record, self.labels))
        return own.by_its_tests()

    def by_its_tests(self) -> JobResult:
        """Returns it with the cause that its record's tests give, where nothing else has told more."""
        cause, tests, counts = self.cause, self.record.tests, self.test_counts
        if cause.verdict is Verdict.FAILED and cause.rule in (UNEXPLAINED, TESTS_FAILED) and tests and tests.failed:
            told = failed_tests_cause(list(tests.failed))
            return replace(self, cause=replace(told, lines=cause.lines, drift=cause.drift))
        if cause.verdict is Verdict.PASSED and counts and counts.all_skipped:
            return replace(self, cause=no_test_ran(counts), passed=False)
        return self

    @property
    def test_counts(self) -> Counts | None:
        """Returns how many of its tests ended in each way, by its record or else by its log."""
        of_steps = [step.tests for step in self.record.steps if step.tests]
        if of_steps:
            return sum(of_steps, Counts())
        return self.record.tests.counts if self.record.tests else self.cause.counts

    @property
    def conditions(self) -> str:
        """Returns a value that is equal for nights that are known to have tested the same, wherever they ran.

        Without a record, a package may have changed unseen, so only the attempts of one run count as the same.
        """
        record = self.record
        software = [record.image, record.image_digest, record.software, record.python, record.packages, record.settings]
        is_known = self.commit and (record.host or record.packages)
        return self.stored_conditions or short_hash(
            [self.commit, repr(record.host), software] if is_known else self.run_id or id(self)
        )

    @property
    def verdict(self) -> Verdict:
        return self.cause.verdict

    @property
    def place(self) -> str:
        """Names where it ran in a way that lasts: its runner or, for a pod that is gone, its pool and its node."""
        pattern = pool_pattern(self.runner, self.labels)
        if not pattern and not self.node:
            return self.runner
        pool = ", ".join(sorted(pool_labels(self.labels))) or pattern
        return " on ".join(filter(None, [pool and f"pool {pool}", self.node]))

    @property
    def machine(self) -> str:
        """Returns its `place` if that is one machine, and "" for a pod whose node is not known."""
        return "" if not self.node and pool_pattern(self.runner, self.labels) else self.place

    @property
    def matrix_job(self) -> tuple[str, str]:
        """Returns a value that is equal for all the rows of one job."""
        return self.workflow, without_row(self.name)

    @property
    def day(self) -> str:
        return f"{self.started:%Y-%m-%d}" if self.started else "an unknown day"

    @property
    def went_wrong(self) -> bool:
        """Says whether it ran into something, which a job that was cancelled or has not ended did not."""
        return not self.passed and self.verdict not in (Verdict.RUNNING, Verdict.CANCELLED, Verdict.UNKNOWN)

    @property
    def order(self) -> tuple[datetime, int, int]:
        """Returns a value that is greater for a later night."""
        return self.started or _LONG_AGO, self.run_id or 0, self.attempt

    @property
    def link(self) -> str | None:
        """Returns its address, if that is safe to put on a page."""
        return web_address(self.url)


def node_of(record: Record, labels: Sequence[str]) -> str:
    """Returns the node that a record names or, for a short-lived runner, its first device. A job can write anything."""
    uuids = sorted(device.uuid for device in record.devices if device.uuid)
    device = f"device {uuids[0]}" if uuids and pool_pattern(record.runner or "", labels) else ""
    node = f"node {record.node}" if record.node else device
    return node if re.fullmatch(r"\w+ [\w.-]{1,253}", node, re.ASCII) else ""


def without_row(name: str) -> str:
    """Returns a job's name without the values of its matrix row: `tests` for `tests (3.11, fp16)`."""
    return name.partition(" (")[0]
