"""Words the issue of a workflow's tests, its comments and its news for Slack. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ci_matrix.core.escape import markdown_code, markdown_link, markdown_text
from ci_matrix.core.words import count, name_some
from ci_matrix.diagnosis.test_history.states import State
from ci_matrix.watchdog.failing_tests.stored import StoredJob, StoredTest, WorkflowTests
from ci_matrix.watchdog.occurrences import quoted
from ci_matrix.watchdog.wording import plain

_SECTIONS = {
    State.NEW: "New",
    State.FAILING: "Still failing",
    State.FLAKY: "Flaky",
    State.SKIPPED: "Now skipped",
    State.FIXED: "Fixed",
}
_TEXT_LIMIT = 25_000  # characters, beside the marker
_TESTS_LISTED, _JOBS_LISTED = 20, 4  # in one entry
_ENDING = (
    "This issue is edited after each run, and closes when all its tests pass. Only a new failure adds a comment. "
    "If you close it, it stays closed until then."
)


def title(workflow: str) -> str:
    return f"ci-matrix: failing tests in {plain(workflow)[:150]}"


def body(marker: WorkflowTests, workflow: str) -> str:
    """Returns the issue's marker and its text."""
    lead = "Tests fail in" if marker.has_failures else "**Over**: no test is known to fail in"
    paragraphs, room = [f"{lead} the workflow {markdown_code(workflow)}."], _TEXT_LIMIT
    for paragraph in _sections(marker.jobs):
        room -= len(paragraph)
        if room < 0:
            paragraphs.append("There is no room for the rest. `ci-matrix explain RUN` lists them all.")
            break
        paragraphs.append(paragraph)
    if unlisted := sum(job.unlisted for job in marker.jobs):
        paragraphs.append(f"{unlisted:,} more failures are not followed here. `ci-matrix explain RUN` lists them.")
    if marker.begun:
        paragraphs.append("Some jobs of the latest run have not been read yet. The next sweep goes on.")
    return f"{marker}\n" + "\n\n".join([*paragraphs, _ENDING])


def news(tests: Sequence[str]) -> str:
    """Returns one line on new failures, as plain text."""
    return f"{count(len(tests), 'new failing test')}: {quoted(name_some(tests))}"


def comment(tests: Sequence[str]) -> str:
    listed = [f"- {_code(test)}" for test in tests[:_TESTS_LISTED]]
    more = [f"- and {len(tests) - len(listed):,} more"] if len(tests) > len(listed) else []
    return "\n".join(["These tests have begun to fail. The issue's text has their suspects.", "", *listed, *more])


def _sections(jobs: Sequence[StoredJob]) -> Iterator[str]:
    """Yields each state's heading and entries. A test stands once under a state, with all its jobs."""
    for state, heading in _SECTIONS.items():
        places: dict[str, list[tuple[StoredJob, StoredTest]]] = defaultdict(list)
        for job in jobs:
            for test in (test for test in job.tests if test.state is state):
                places[test.id].append((job, test))
        entries: dict[tuple[StoredTest, tuple[str, ...]], list[str]] = defaultdict(list)
        for test_id, own in places.items():
            told = min((test for _, test in own), key=lambda test: (test.since, not test.pattern))
            entries[told.changed(id=""), tuple(markdown_link(job.name, job.url) for job, _ in own)].append(test_id)
        if entries:
            yield f"### {heading}"
        yield from (_entry(ids, test, links) for (test, links), ids in entries.items())


def _entry(ids: Sequence[str], test: StoredTest, jobs: Sequence[str]) -> str:
    since = "" if test.state is State.FIXED else f", since {markdown_text(test.since)}"
    lines = [f"- {name_some(list(map(_code, ids)), _TESTS_LISTED)}", f"  - In {name_some(jobs, _JOBS_LISTED)}{since}."]
    if test.pattern:
        lines.append(f"  - **Pattern**: {markdown_text(test.pattern)}.")
    if test.suspects:
        since_pass = f" since {markdown_link('its last pass', test.last_pass)}" if test.last_pass else ""
        lines.append(f"  - **Suspects**{since_pass}, none shown to be the cause:")
        lines += [f"    {number}. {markdown_text(suspect)}" for number, suspect in enumerate(test.suspects, 1)]
    return "\n".join(lines)


def _code(test: str) -> str:
    return markdown_code(quoted(test))
