"""Writes each test's start and each report to the session's journal, and notices a poisoned device."""

from __future__ import annotations

import contextlib
import os
import posix
import re
import sys
import warnings
from pathlib import Path
from typing import Any, Generator, Iterator, NoReturn, Sequence

import pytest

from .journal import Journal, PluginSettings
from .keeper import Keeper

_LONGEST_TEXT = 20_000  # characters of a failure, for the JUnit file of a session that is cut short
_OUTCOMES = ("failed", "passed", "skipped", "deselected", "xfailed", "xpassed", "error")


class _InThisProcess:
    """Writes to the journal only in the process that made it. A test's forks inherit the hooks."""

    def __init__(self, config: pytest.Config, journal: Journal) -> None:
        self.config, self.journal = config, journal
        self._pid, self._getpid = os.getpid(), os.getpid

    @property
    def is_in_a_fork(self) -> bool:
        return self._getpid() != self._pid

    def write(self, kind: str, attached: object = None, **fields: object) -> None:
        if not self.is_in_a_fork:
            self.journal.write(kind, attached, **fields)

    def as_data(self, report: pytest.TestReport) -> Any:
        """Returns a report as plain data. If a plug-in has made that impossible, the session is not resumed."""
        try:
            if type(report) is pytest.TestReport and report.longrepr is None:  # the same as the hook gives, sooner
                data = {**vars(report), "nodeid": report.nodeid, "$report_type": "TestReport"}
                data.pop("_id", None)
            else:
                data = dict(self.config.hook.pytest_report_to_serializable(config=self.config, report=report))
            data.pop("node", None)  # which is xdist's worker
            return data
        except Exception:
            self.journal.void()
            return None


class Recorder(_InThisProcess):
    """Records all that the session's summary and JUnit file are made of."""

    is_paused = False  # while earlier reports are replayed

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        junit, option = {}, self.config.option
        if getattr(option, "xmlpath", None):
            path = str(Path(os.path.expandvars(option.xmlpath)).expanduser().absolute())  # as pytest does
            junit = {"path": path, "prefix": option.junitprefix or "", "suite": self.config.getini("junit_suite_name")}
        self.write("session", root=str(self.config.rootpath), junit=junit)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.write("collected", tests=[item.nodeid for item in session.items])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write("collection", when="collect", outcome=report.outcome, seconds=0, **_words_of(report))

    @pytest.hookimpl(trylast=True)  # by now, a test whose subtest has failed has been marked as failed
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.is_paused or self.is_in_a_fork:
            return
        if report.outcome == "passed" and report.when != "call":
            self.journal.hold(self.as_data(report))
            return
        fields: dict[str, object] = {"when": report.when, "outcome": report.outcome, "seconds": report.duration}
        if is_of_a_subtest(report) and not report.failed:  # which says nothing of the test's result
            fields.update(when="subtest", outcome="passed")
        self.write("report", self.as_data(report), **_words_of(report), **fields)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str, nodeid: str) -> None:
        if when == "runtest" and not self.is_paused:  # the others come again with the collection
            warning = warning_message
            self.write(
                "warning", [nodeid, warning.category.__name__, str(warning.message), warning.filename, warning.lineno]
            )

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:  # and not the subclass by which pytest stops itself
            self.write("session", was_interrupted=True)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        with self.journal.locked():
            self.write("session", is_finishing=True, running={})
        yield
        stats = getattr(self.config.pluginmanager.get_plugin("terminalreporter"), "stats", {})
        counts = [f"{len(stats[outcome])} {outcome}" for outcome in _OUTCOMES if stats.get(outcome)]
        self.write("session", summary=", ".join(counts) or "no tests ran")


class Tester(_InThisProcess):
    """Records which test runs, and ends the process after one that has left its device unusable."""

    def __init__(
        self, config: pytest.Config, journal: Journal, settings: PluginSettings, keeper: Keeper | None
    ) -> None:
        super().__init__(config, journal)
        self._sticky_errors, self._keeper = settings.sticky_errors, keeper
        self.can_be_replaced = bool(keeper)
        self.poison: str | None = None  # the words of the running test's error, if it is one of the sticky ones

    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        if self._keeper and getattr(early_config.known_args_namespace, "capture", None) == "fd":
            self._keeper.share_captured_output()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, None, None]:
        yield
        self.write("idle")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, None]:
        """A test runs until the next begins, since a kernel's fault can end the process a moment after its test."""
        self.poison = None
        self.write("start", id=item.nodeid)
        outcome = yield
        is_the_last = not nextitem or item.session.shouldfail or item.session.shouldstop or outcome.excinfo
        if self.poison and not is_the_last:
            self.leave(item.session)

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and self.can_be_replaced and not self.poison and not self.is_in_a_fork:
            self.poison = sticky_error_in(call.excinfo.value, self._sticky_errors)

    def leave(self, session: pytest.Session, attached: object = None) -> NoReturn:
        """Tears down the fixtures that are left, and ends the process. Their errors only follow from the poison."""
        self.write("poisoned", attached, poison=self.poison)
        with contextlib.suppress(BaseException):
            session._setupstate.teardown_exact(None)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        posix._exit(1)


def _words_of(report: pytest.TestReport | pytest.CollectReport) -> dict[str, str]:
    """Returns a report's id, and the message and the text of its failure or skip."""
    message, text = "", ""
    if report.failed:
        text = str(report.longrepr)[-_LONGEST_TEXT:]
        message = getattr(getattr(report.longrepr, "reprcrash", None), "message", text)[:_LONGEST_TEXT]
    elif isinstance(report.longrepr, tuple):
        message = report.longrepr[2]
    return {"test": report.nodeid, "message": message, "text": text}


def is_of_a_subtest(report: pytest.TestReport) -> bool:
    return hasattr(report, "context")


def sticky_error_in(error: BaseException, patterns: Sequence[str]) -> str | None:
    """Returns the words by which an exception, or one that led to it, is known to leave the device unusable."""
    for each in _chain(error):
        if not isinstance(each, (pytest.skip.Exception, pytest.xfail.Exception)):  # a reason may quote the error
            with contextlib.suppress(Exception):  # its __str__ may fail
                found = re.search("|".join(patterns), f"{type(each).__name__}: {each}", re.IGNORECASE)
                if found:
                    return found[0]
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields an exception, those that led to it, and the members of any group among them."""
    waiting, seen = [error], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            members = getattr(each, "exceptions", None)
            related = (each.__cause__, each.__context__, *(members if isinstance(members, tuple) else ()))
            waiting += [other for other in related if isinstance(other, BaseException)]
