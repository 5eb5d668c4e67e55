"""Holds what the issue of a workflow's tests stores: each red job's last nights, and how its tests stand. Pure.

A new field needs a default, and a stored name or value must not change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from pydantic import AwareDatetime

from ci_matrix.agent.record import JobFacts, Record, Step, short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.core.test_results import FAILED, FLAKY, PASSED, SKIPPED, TestResults
from ci_matrix.core.test_summaries import Counts
from ci_matrix.diagnosis.model import NIGHTS, Cause, JobResult
from ci_matrix.diagnosis.test_history.comparing import BROKEN, TestHistory, too_few_tests
from ci_matrix.diagnosis.test_history.states import State, most_run, outcomes_in
from ci_matrix.watchdog.occurrences import LONGEST_MARKER, Stored, pack_marker, quoted, unpack_marker

_KIND = "tests"  # of its marker
_MOST_TESTS, _MOST_SUSPECTS = 200, 8  # of one job, and of one test
_NOT_KEPT = Cause(Verdict.UNKNOWN, "no-ending", "the issue keeps only its tests")
_ANY_OTHER = ""  # stands for the tests that have never failed


class StoredNight(Stored):
    """One time that a job ran. Tests are named by `short_hash`, which keeps the marker small."""

    run_id: int
    attempt: int = 1
    started: AwareDatetime | None = None
    commit: str = ""
    runner: str = ""
    node: str = ""
    conditions: str = ""
    passed: bool = False
    failed: tuple[str, ...] = ()
    flaky: tuple[str, ...] = ()
    not_run: tuple[str, ...] = ()  # of the job's known tests
    ran_the_rest: bool = False  # so any other test is taken to have passed
    ran: int | None = None  # how many tests

    @classmethod
    def of(cls, result: JobResult, known: set[str], most: int, *, knows_every_failure: bool) -> StoredNight:
        """Returns the stored form. `known` are the tests that are followed, and `most` the most that the job runs."""
        outcomes = outcomes_in(result, {*known, _ANY_OTHER}, most)

        def those(*wanted: str | None) -> tuple[str, ...]:
            return tuple(sorted(short_hash(test) for test in known if outcomes.get(test) in wanted))

        is_listed = bool(result.record.tests and result.record.tests.passed and outcomes)
        own = {"failed": those(FAILED), "flaky": those(FLAKY), "not_run": those(None, SKIPPED)}
        rest = knows_every_failure and (is_listed or _ANY_OTHER in outcomes)
        return cls.model_validate(
            vars(result)
            | own
            | {
                "conditions": result.conditions,
                "ran_the_rest": rest,
                "ran": result.test_counts and result.test_counts.ran,
            }
        )

    def result(self, like: JobResult, tests: Collection[str]) -> JobResult:
        """Returns it as a night of the same cell as `like`, with the outcomes of these tests."""
        listed = (
            dict.fromkeys(self.not_run, SKIPPED) | dict.fromkeys(self.flaky, FLAKY) | dict.fromkeys(self.failed, FAILED)
        )
        outcomes = {test: listed.get(short_hash(test), PASSED if self.ran_the_rest else SKIPPED) for test in tests}
        results = TestResults.of((test, outcome, None) for test, outcome in outcomes.items() if outcome != SKIPPED)
        steps = [Step("", Verdict.UNKNOWN, tests=Counts(self.ran))] if self.ran is not None else []
        record = Record(job=JobFacts(commit=self.commit), steps=steps, tests=results)
        own = self.model_dump(include={"run_id", "attempt", "started", "commit", "runner", "node", "passed"})
        url = f"{like.url.partition('/actions/runs/')[0]}/actions/runs/{self.run_id}"
        return replace(like, cause=_NOT_KEPT, record=record, url=url, stored_conditions=self.conditions, **own)


class StoredTest(Stored):
    """One test that has failed of late, as the issue tells of it."""

    id: str
    state: State | None = None  # None once there is nothing more to say of it
    has_failed: bool = False  # when it last ran
    since: str = ""  # a day
    last_pass: str = ""  # that run's address
    pattern: str = ""
    suspects: tuple[str, ...] = ()

    @classmethod
    def of(cls, test: TestHistory, old: StoredTest | None) -> StoredTest:
        """Returns the stored form. What was found when a test broke stands for as long as it stays broken."""
        pattern = test.pattern.words if test.pattern else ""
        if old and old.is_broken and test.state in BROKEN:
            return old.changed(state=test.state, pattern=pattern)
        return cls(
            id=test.id,
            state=test.state,
            has_failed=test.has_failed,
            since=test.since.day,
            last_pass=(test.last_pass and test.last_pass.link) or "",
            pattern=pattern,
            suspects=tuple(quoted(suspect.text) for suspect in test.suspects[:_MOST_SUSPECTS]),
        )

    @property
    def is_broken(self) -> bool:
        return self.state in BROKEN


class StoredJob(Stored):
    """One job, or one row of a matrix, in which tests have failed of late."""

    key: str  # a hash of its whole name, of which `name` may hide a part
    name: str = ""
    url: str = ""  # of its latest night
    nights: tuple[StoredNight, ...] = ()  # oldest first
    tests: tuple[StoredTest, ...] = ()
    unlisted: int = 0  # failed tests for which there is no room

    @property
    def has_failures(self) -> bool:
        return bool(self.unlisted) or any(test.has_failed for test in self.tests)

    def has_read(self, run_id: int, attempt: int) -> bool:
        return any((night.run_id, night.attempt) == (run_id, attempt) for night in self.nights)

    def apart_from(self, fresh: Sequence[JobResult]) -> list[StoredNight]:
        """Returns its nights but for those that have been read again."""
        again = {(result.run_id, result.attempt) for result in fresh}
        return [night for night in self.nights if (night.run_id, night.attempt) not in again]

    def updated(
        self, fresh: Sequence[JobResult], earlier: Sequence[JobResult], tests: Sequence[TestHistory]
    ) -> StoredJob:
        """Returns it with these later nights, and with how its `tests` stand on the last, after all the `earlier`."""
        latest, old = fresh[-1], {test.id: test for test in self.tests}
        told = {test.id: test for test in tests if test.state is not State.SKIPPED or test.id in old}
        # Where there is no room for all, what is new comes first, and then what is known to fail.
        new = [test for test in told if told[test].state is State.NEW]
        failing = [test for test in told if told[test].has_failed]
        ids = list(dict.fromkeys([*new, *sorted(failing, key=lambda test: test not in old), *old, *told]))
        known, unlisted = ids[:_MOST_TESTS], len(failing) - len(set(failing).intersection(ids[:_MOST_TESTS]))
        most = most_run([*earlier, latest])
        has_run_all = latest.passed and not too_few_tests(latest, [night for night in earlier if night.test_counts])
        nights = [StoredNight.of(each, set(known), most, knows_every_failure=not unlisted) for each in fresh]
        nights = sorted([*self.apart_from(fresh), *nights], key=in_order)[-NIGHTS:]
        remembered = {key for night in nights for key in (*night.failed, *night.flaky)}
        kept = []
        for test in (test for test in known if short_hash(test) in remembered):
            if test in told:
                kept.append(StoredTest.of(told[test], old.get(test)))
            elif old[test].has_failed and not has_run_all:  # it did not get to run, which mends nothing
                kept.append(old[test].changed(state=State.FAILING) if old[test].is_broken else old[test])
            else:
                kept.append(StoredTest(id=test))
        own = {"name": quoted(latest.name), "url": latest.url, "unlisted": unlisted}
        return self.changed(nights=tuple(nights), tests=tuple(kept), **own)


class WorkflowTests(Stored):
    """All that an issue stores of a workflow's tests. As text it is the comment on the issue's first line."""

    workflow: int
    judged: tuple[int, int] | None = None  # the latest run that was read whole, and its attempt
    begun: tuple[int, int] | None = None  # likewise, one that a sweep had to leave in part
    jobs: tuple[StoredJob, ...] = ()
    untold: tuple[str, ...] = ()  # new failures of which Slack has yet to hear

    def __str__(self) -> str:
        return pack_marker(self.model_dump(mode="json", exclude_defaults=True), _KIND)

    @classmethod
    def read(cls, body: str) -> WorkflowTests | None:
        """Returns the marker with which an issue's body starts. Further down, a test's id could pose as one."""
        with contextlib.suppress(ValueError):
            return cls.model_validate(unpack_marker(body.lstrip().partition("\n")[0], _KIND))
        return None

    @property
    def has_failures(self) -> bool:
        return any(job.has_failures for job in self.jobs)

    def new_since(self, old: WorkflowTests) -> list[str]:
        """Returns the tests that have broken since, and were not broken in any job. Those are worth a notification."""
        broken = {test.id for job in old.jobs for test in job.tests if test.is_broken}
        was_cut = any(job.unlisted for job in old.jobs)  # then any other test may have been among the rest
        tests = (
            test
            for job in self.jobs
            for test in job.tests
            if test.is_broken and (not was_cut or (test.last_pass and test.state is State.NEW))
        )
        return [test for test in dict.fromkeys(test.id for test in tests) if test not in broken]

    def shortened(self) -> WorkflowTests:
        """Returns it with as much as fits into an issue. Old nights go first, and then the last tests and jobs."""
        marker, nights, tests = self, NIGHTS, _MOST_TESTS
        while len(str(marker)) > LONGEST_MARKER:
            if nights > 2:
                nights //= 2
            elif tests > 1:
                tests //= 2
            else:
                return marker.changed(jobs=marker.jobs[: len(marker.jobs) * 3 // 4]).shortened()
            marker = marker.changed(jobs=tuple(_cut(job, nights, tests) for job in marker.jobs))
        return marker


def in_order(night: StoredNight | JobResult) -> tuple[int, int]:
    """Returns a value that is greater for a later night."""
    return night.run_id or 0, night.attempt


def _cut(job: StoredJob, nights: int, tests: int) -> StoredJob:
    ordered = sorted(job.tests, key=lambda test: not test.has_failed)
    lost, keys = sum(test.has_failed for test in ordered[tests:]), {short_hash(test.id) for test in ordered[:tests]}

    def trimmed(night: StoredNight) -> StoredNight:
        lists = {
            name: tuple(filter(keys.__contains__, getattr(night, name))) for name in ("failed", "flaky", "not_run")
        }
        return night.changed(ran_the_rest=night.ran_the_rest and lists["failed"] == night.failed, **lists)

    kept = tuple(map(trimmed, job.nights[-nights:]))
    return job.changed(nights=kept, tests=tuple(ordered[:tests]), unlisted=job.unlisted + lost)
