"""Takes a session up in a fresh process: replays what the journal holds, fails the lost test, and runs the rest."""

from __future__ import annotations

import io
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, Generator, Iterable, Sequence

import pytest

from .journal import POISON, Journal, TestLoss
from .recorder import Recorder, is_of_a_subtest


class Replay:
    """Gives pytest's other plug-ins the reports of the earlier processes, so that they report one whole session."""

    def __init__(self, config: pytest.Config, journal: Journal, recorder: Recorder) -> None:
        self._config, self._journal, self._recorder = config, journal, recorder
        self._earlier = journal.session
        self._screen: Any = None  # the terminal's file, while nothing is shown

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self) -> None:
        self._config.option.log_file_mode = "a"
        self._config.option.continue_on_collection_errors = True  # the first collection has decided that

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        """Hides the header and the collection, which have been shown, and keeps the earlier tests' files and time."""
        terminal = self._terminal
        if terminal:
            self._screen, terminal._tw._file = terminal._tw._file, io.StringIO()
        folders = getattr(self._config, "_tmp_path_factory", None)
        if folders and folders._given_basetemp and Path(folders._given_basetemp).is_dir():
            folders._basetemp = Path(folders._given_basetemp).resolve()  # or else pytest would empty it
        yield
        _start_clocks_earlier(self._config, time.monotonic() - self._earlier.began)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        left = self._replay(session)
        given_up = self._earlier.given_up
        matched = [None] * len(left) if given_up else find_again(left, self._earlier.tests, session.items)
        session.testscollected = len(self._earlier.tests)
        session.items[:] = [] if session.shouldfail or session.shouldstop else filter(None, matched)
        outcome = yield
        if not (outcome.excinfo or session.shouldfail or session.shouldstop):
            for (_, test), item in zip(left, matched):
                if not item:
                    report_not_run(self._config, test, given_up or "it was not collected again after a test was lost")

    def pytest_configure(self) -> None:
        self._config.pluginmanager.register(_Stop())

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        self._show_again()
        yield

    def pytest_internalerror(self) -> None:
        self._show_again()

    @property
    def _terminal(self) -> Any:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    def _show_again(self) -> None:
        if self._screen:
            self._terminal.ensure_newline()
            self._terminal._tw._file, self._screen = self._screen, None

    def _replay(self, session: pytest.Session) -> list[tuple[int, str]]:
        """Logs each earlier report again, and each loss. Returns the place and id of each test that has not begun."""
        hook, items = self._config.hook, {item.nodeid: item for item in session.items}
        begun: Counter[str] = Counter()
        reports: list[pytest.TestReport] = []  # of the test that began last
        entries = self._journal.entries()
        captured = {entry.fields["pid"]: entry.attached for entry in entries if entry.kind == "died"}
        self._recorder.is_paused = True
        for entry in entries:
            kind, fields = entry.kind, entry.fields
            for data in entry.reports:
                reports.append(report_from(self._config, data))
                log(self._config, reports[-1:])
            if kind == "start":
                begun[fields["id"]] += 1
                reports = []
            elif kind == "warning":
                hook.pytest_warning_recorded.call_historic(kwargs=_warning_from(*entry.attached))
            elif kind == "loss" and fields["cause"] != POISON:
                loss = TestLoss(**fields)
                missing = closing_reports(loss, reports, captured.get(loss.pid, ()), items.get(loss.test))
                if loss == self._earlier.losses[-1]:
                    self._show_again()
                    hook.pytest_runtest_logstart(nodeid=loss.test, location=missing[0].location)
                log(self._config, missing)
        self._recorder.is_paused = False
        self._show_again()
        return tests_left(self._earlier.tests, begun)


class _Stop:
    """Ends a session in which a lost test has reached `--maxfail`. pytest looks only after a test that it has run."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)


def tests_left(collected: Sequence[str], begun: Counter[str]) -> list[tuple[int, str]]:
    """Returns the place and the id of each test that has not begun. `--keep-duplicates` gives one id several places."""
    seen: Counter[str] = Counter()
    left = []
    for place, test in enumerate(collected):
        seen[test] += 1
        if seen[test] > begun[test]:
            left.append((place, test))
    return left


def find_again(
    left: Sequence[tuple[int, str]], first: Sequence[str], items: Sequence[pytest.Item]
) -> list[pytest.Item | None]:
    """Returns the item of each test that is left, in the first collection's order, or None where there is none.

    An id may differ from one collection to the next, by a random parameter. It is then the new id at the same place.
    """
    by_id: dict[str, list[pytest.Item]] = {}
    for item in items:
        by_id.setdefault(item.nodeid, []).append(item)
    known = set(first)

    def find(place: int, test: str) -> pytest.Item | None:
        if by_id.get(test):
            return by_id[test].pop()
        other = items[place].nodeid if len(items) == len(first) else test
        is_renamed = other not in known and other.partition("[")[0] == test.partition("[")[0]
        return items[place] if is_renamed else None

    return [find(place, test) for place, test in left]


# Reports


def report_from(config: pytest.Config, data: Any) -> pytest.TestReport:
    """Returns the report that the recorder saved, whose tuples may have become lists."""
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(config=config, data=data)
    report.location = tuple(report.location)  # type: ignore[assignment]
    report.sections = [(title, text) for title, text in report.sections]
    report.user_properties = [(name, value) for name, value in report.user_properties]
    if isinstance(report.longrepr, list):
        report.longrepr = tuple(report.longrepr)
    return report


def closing_reports(
    loss: TestLoss, logged: Sequence[pytest.TestReport], captured: Iterable[tuple[str, str]], item: pytest.Item | None
) -> list[pytest.TestReport]:
    """Returns the reports that a lost test still lacks. One whose result was known gets an error at its teardown."""
    location = item.location if item else _location_of(loss.test)
    keywords: dict[str, Any] = dict.fromkeys(item.keywords if item else (), 1)
    sections = [*(logged[-1].sections if logged else ()), *((title, text) for title, text in captured)]

    def report(when: Any, failure: str | None = None) -> pytest.TestReport:
        outcome: Any = "failed" if failure else "passed"
        seconds = loss.seconds if failure else 0
        return pytest.TestReport(loss.test, location, keywords, outcome, failure, when, sections, seconds)

    if has_result(logged):
        return [report("teardown", loss.text)]
    return [*([] if logged else [report("setup")]), report("call", loss.text), report("teardown")]


def has_result(logged: Iterable[pytest.TestReport]) -> bool:
    """Says whether a test's reports so far hold its result."""
    own = (each for each in logged if str(each.outcome) != "rerun" and not is_of_a_subtest(each))
    return any(each.when == "call" or not each.passed for each in own)


def report_not_run(config: pytest.Config, test: str, why: str) -> None:
    """Reports a test as skipped, so that the summary counts it and the JUnit file names it."""
    location = _location_of(test)
    skipped = pytest.TestReport(test, location, {}, "skipped", (location[0], 0, f"Skipped: not run: {why}"), "setup")
    log(config, [skipped, pytest.TestReport(test, location, {}, "passed", None, "teardown")])


def log(config: pytest.Config, reports: Iterable[pytest.TestReport]) -> None:
    """Calls the hooks by which pytest tells of a test's reports."""
    for report in reports:
        if report.when == "setup":
            config.hook.pytest_runtest_logstart(nodeid=report.nodeid, location=report.location)
        config.hook.pytest_runtest_logreport(report=report)
        if report.when == "teardown":
            config.hook.pytest_runtest_logfinish(nodeid=report.nodeid, location=report.location)


def _location_of(test: str) -> tuple[str, int | None, str]:
    file, _, name = test.partition("::")
    return file, 0, name.replace("::", ".")


def _warning_from(test: str, category: str, message: str, file: str, line: int) -> dict[str, object]:
    kind = type(category, (Warning,), {})
    warning = warnings.WarningMessage(kind(message), kind, file, line)
    return {"warning_message": warning, "when": "runtest", "nodeid": test, "location": None}


def _start_clocks_earlier(config: pytest.Config, seconds: float) -> None:
    """Adds the earlier processes' time to the summary and the JUnit file. pytest 8.4 renamed where it keeps that."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ not in ("TerminalReporter", "LogXML"):
            continue
        for name, start in list(vars(plugin).items()):
            if name in ("_sessionstarttime", "suite_start_time"):
                setattr(plugin, name, start - seconds)
            elif name in ("_session_start", "suite_start"):
                vars(start).update(time=start.time - seconds, perf_count=start.perf_count - seconds)
