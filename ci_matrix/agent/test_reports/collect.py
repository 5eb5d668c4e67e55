"""Records the tests of a step that has ended, from the pytest plug-in and from the JUnit files that it wrote."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

from ci_matrix.agent.job import JobState
from ci_matrix.agent.record import Step
from ci_matrix.agent.test_reports import junit
from ci_matrix.agent.test_reports.junit import ReportedTest
from ci_matrix.agent.test_reports.safe_ids import safe_ids
from ci_matrix.agent.test_reports.search import XmlSearch, checked_out
from ci_matrix.agent.test_reports.sources import Sources
from ci_matrix.agent.workflow_commands import add_summary
from ci_matrix.core.escape import markdown_code
from ci_matrix.core.findings import Verdict
from ci_matrix.core.test_results import FAILED, FLAKY, PASSED, SKIPPED, TestResults, combined
from ci_matrix.core.test_summaries import Counts

if TYPE_CHECKING:
    from ci_matrix.agent.pytest_plugin.journal import Session

_LISTED = 50  # tests of each outcome, in the summary
_FAILURES_READ = 1000  # of one report, for the packages in their frames
_ONLY_COUNTED = (
    "Only these counts are recorded. To follow each test from night to night, have the step write a JUnit file in the "
    "workspace, as with `pytest --junitxml=junit.xml`, or set `resume-tests: true`."
)


def record_tests(
    job: JobState,
    step: Step,
    sessions: Sequence[Session],
    written: XmlSearch,
    printed: Counts | None,
    script: str,
    redact: Callable[[str], str],
) -> Counts | None:
    """Saves the step's tests and adds them to its summary. Returns their counts, or else those that it `printed`."""
    roots = [*(session.root for session in sessions if session.root), *written.folders[:2]]
    sources, notes = Sources(roots, written.folders), []
    runs = [
        (session.changed_at + time.time() - time.monotonic(), _results(_of_session(session, step), sources))
        for session in sessions
    ]
    for path in _new_reports(job, written.files, {session.junit.get("path") for session in sessions}):
        try:
            runs.append((path.stat().st_mtime, _results(junit.read_report(path, sources), sources)))
        except junit.UNREADABLE:
            notes.append("A JUnit file of this step is cut short or damaged, so its tests are not recorded.")
    if not written.is_whole:
        notes.append("Not every folder was searched for JUnit files. Name the file in the step's script.")
    tests = combined([run for _, run in sorted(runs, key=lambda run: run[0])], step.verdict is Verdict.PASSED)
    counts = tests.counts if any(tests) else printed
    lists_no_failure = counts and not (counts.failed or tests.flaky)
    if lists_no_failure and printed and printed.failed and step.verdict is not Verdict.PASSED:
        counts = printed
        notes.append("Tests failed that no JUnit file lists. Give each test command a file of its own.")
    if any(tests):
        safe = safe_ids([test for test, _, _ in tests], os.environ, script, sources.text_around, redact)
        packages = {safe[test]: names for test, names in tests.packages.items()}
        tests = replace(TestResults.of((safe[test], outcome, took) for test, outcome, took in tests), packages=packages)
        job.add_tests(tests)
    elif printed:
        notes.append(_ONLY_COUNTED)
    if counts or notes:
        add_summary("\n".join(["", *_summary(counts, tests), *dict.fromkeys(notes), ""]))
    return counts


def _of_session(session: Session, step: Step) -> Iterator[ReportedTest]:
    """Yields what the plug-in has reported. A test that never ended has failed, unless the step was cancelled."""
    for test, result in session.results.items():
        if result.is_failed:
            yield ReportedTest(test, FAILED, result.seconds, result.text)
        elif result.outcome == "skipped":
            yield ReportedTest(test, SKIPPED, result.seconds)
        else:
            yield ReportedTest(test, FLAKY if test in session.run_again else PASSED, result.seconds)
    if step.verdict not in (Verdict.CANCELLED, Verdict.PASSED) and session.summary is None:
        yield from (ReportedTest(test, FAILED, None) for test in sorted(session.begun - session.results.keys()))


def _new_reports(job: JobState, files: Sequence[Path], of_sessions: set[str | None]) -> list[Path]:
    """Returns the JUnit reports that tell something new: no copy of another, and none of a session's own."""
    reports = [path for path in files if junit.is_report(path)]
    known = {Path(path).resolve() for path in of_sessions if path} | checked_out(reports)
    new = []
    for path in sorted(reports, key=lambda path: path not in known):
        with contextlib.suppress(OSError):
            if job.is_new_report(_digest(path)) and path not in known:
                new.append(path)
    return new


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _results(reported: Iterator[ReportedTest], sources: Sources) -> TestResults:
    """Returns one run's results. Of a failure's text, only names that may be of packages are kept."""
    tests = []
    packages: dict[str, list[str]] = {}
    for each in reported:
        tests.append((each.id, each.outcome, each.seconds and round(each.seconds, 3)))
        if each.text and len(packages) < _FAILURES_READ:
            packages[each.id] = sources.modules_in(each.id.partition("::")[0], each.text)
    return replace(TestResults.of(tests), packages=packages)


def _summary(counts: Counts | None, tests: TestResults) -> Iterator[str]:
    if counts:
        yield from (f"### Tests: {counts}{'' if counts.ran else ', so none ran'}", "")
    for title, ids in (("Failed", tests.failed), ("Passed only when run again", tests.flaky)):
        if ids:
            yield from (f"{title}:", "", *(f"- {markdown_code(test)}" for test in list(ids)[:_LISTED]))
            yield from [f"- and {len(ids) - _LISTED:,} more", ""] if len(ids) > _LISTED else [""]
