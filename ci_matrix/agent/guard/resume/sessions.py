"""Follows the pytest sessions of one step, by their journals."""

from __future__ import annotations

import shutil
import tempfile
import time
from pathlib import Path
from typing import Collection, Iterator, Mapping, NamedTuple, Sequence

from ci_matrix.agent import recheck
from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.resume import junit, way_in
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import JobState
from ci_matrix.agent.pytest_plugin.journal import Journal, RunningTest, Session
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.test_summaries import is_pytests_summary

_WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
_SAVE_SECONDS, _SAVE_REST = 5, 100  # between two saves of what is known: at least, and as a multiple of their cost

_NOT_LOADED = (
    "it ran without the plug-in",
    "add to PYTHONPATH, as in `PYTHONPATH=lib${PYTHONPATH:+:$PYTHONPATH}`, or set it in the step's `env`; "
    "and use pytest 7 or later, on the step's own machine, without `python -I`",
)
_STAYED_OUT = (
    "a script of the step acts on whether PYTHONPATH is set, so the plug-in was not put on it",
    "set PYTHONPATH in the step's `env`",
)


class SessionTest(NamedTuple):
    """Names a running test, with the journal of its session."""

    journal: Journal
    test: RunningTest

    @property
    def session(self) -> Session:
        return self.journal.session


class Sessions:
    """Lets the plug-in into a step, and says what its pytest sessions are doing."""

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], job: JobState | None) -> None:
        parent = job.temp_folder if job else None
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="ci-matrix-pytest-", dir=parent)).absolute()
        self.variables = way_in.plugin_variables(argv, environ, self._folder)
        # How the machine was before the tests. Without that, no device is called broken.
        self.baseline = recheck.load_baseline(job) if job else recheck.baseline_now()
        self.ended_pids: set[int] = set()  # of lost tests, and of what they had started
        self._journals: dict[str, Journal] = {}
        self._open: dict[str, Journal] = {}  # those whose process still lives
        self._printed_summaries: set[str] = set()
        self._strays: dict[int, set[int]] = {}  # each pytest without the plug-in, with its ancestors
        self._save_at = 0.0

    @property
    def journals(self) -> list[Journal]:
        return [journal for journal in self._journals.values() if journal.session.pid]

    @property
    def living(self) -> list[Session]:
        return [journal.session for journal in self._open.values() if journal.session.pid]

    @property
    def are_testing(self) -> bool:
        return any(session.summary is None for session in self.living)

    @property
    def helpers(self) -> set[int]:
        """Returns the pids that the plug-in has added, which only wait."""
        return {pid for session in self.living for pid in session.helpers}

    def running(self) -> list[SessionTest]:
        """Returns the running tests, in the order in which they began."""
        tests = (SessionTest(each, test) for each in self._open.values() for test in each.session.running.values())
        return sorted(tests, key=lambda each: each.test.at)

    def resumable(self) -> list[SessionTest]:
        """Returns those of the running tests whose sessions could go on without them."""
        return [each for each in self.running() if not each.session.obstacle]

    def look(self) -> list[Session]:
        """Reads what is new in the journals, and returns the sessions that have changed."""
        for path in map(str, self._folder.glob("*.journal")):
            if path not in self._journals:
                self._journals[path] = self._open[path] = Journal(path)
        changed = []
        for path, journal in list(self._open.items()):
            before = journal.session
            has_ended, changed_at = bool(before.pid) and not _is_alive(before.pid), before.changed_at
            if journal.update().changed_at != changed_at:
                changed.append(journal.session)
            if has_ended:  # which was so before its last entries were read
                del self._open[path]
                journal.close()
        return changed

    def explains(self, sign: Sign) -> bool:
        """Says whether a sign is only that of xdist's controller, which polls its workers for as long as they hang."""
        is_a_wake = sign.activity in (Activity.WAKE, Activity.SIDE_WAKE)
        return is_a_wake and any(each.test.worker and each.session.tester == sign.pid for each in self.running())

    def dead(self) -> SessionTest | None:
        """Returns a test whose process has died, in a session that can go on."""
        for each in self.resumable():
            pid, session = each.test.pid, each.session
            if each.test.worker and not _is_alive(pid) and _is_alive(session.tester):
                if pid in each.journal.update().running:  # it did not finish the test at the last moment
                    return each
            elif pid in session.exit_codes:
                return each
        return None

    def processes_of(self, lost: SessionTest, members: Sequence[Process]) -> list[Process]:
        """Returns a test's process and all that it has started. The orphans among them have come to the keeper."""
        session, test = lost.session, lost.test
        orphans = [p.pid for p in members if p.parent == session.pid and p.pid not in session.helpers]
        if test.worker:
            orphans = [pid for pid in orphans if pid != session.tester and _worker_of(pid) == test.worker]
        pids = procfs.with_descendants({test.pid, *orphans}, members)
        return [process for process in members if process.pid in pids]

    # A pytest that cannot be resumed

    def saw_summary(self, text: str) -> None:
        """Notes a summary that was printed while no session was testing."""
        if is_pytests_summary(text):
            self._printed_summaries.add(text)

    def saw_processes(self, processes: Collection[Process]) -> None:
        """Notes each pytest that has been started without the plug-in."""
        parents = {process.pid: process.parent for process in processes}
        for process in processes:
            may_be_one = process.script in ("pytest", "py.test", "-m") and process.has_readable_memory
            if may_be_one and process.pid not in self._strays and _is_pytest_without_plugin(process):
                self._strays[process.pid] = {process.pid, *procfs.ancestors(process.pid, parents)}

    def not_resumed(self) -> Iterator[Finding]:
        """Yields a finding on each reason for which one of the step's sessions could not have been resumed."""
        sessions = [journal.session for journal in self.journals]
        known = {session.pid for session in sessions}
        if len(self._printed_summaries) > len(sessions) or any(
            known.isdisjoint(each) for each in self._strays.values()
        ):
            yield _not_resumed(*(_NOT_LOADED if self.variables else _STAYED_OUT), Level.WARNING)
        for obstacle in dict.fromkeys(session.obstacle for session in sessions if session.obstacle):
            yield _not_resumed(obstacle, "run one `pytest` as a command, whose tests start what they need", Level.NOTE)

    # The JUnit files

    def save_known_results(self, is_urgent: bool = True) -> None:
        """Writes the JUnit file of each session that still tests, in case nobody lives to. pytest will replace it."""
        began = time.monotonic()
        if not is_urgent and began < self._save_at:
            return
        for journal in _one_for_each_file(self._open.values()):
            with journal.locked():
                if not journal.update().is_finishing:
                    junit.write(journal.session, "the step ended first")
        self._save_at = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - began) * _SAVE_REST)

    def finish(self, was_cut_short: bool) -> None:
        """Writes the JUnit files that pytest has not, and completes those of a step that was cancelled or stopped."""
        self.look()
        over = [journal for journal in self.journals if was_cut_short or not _is_alive(journal.session.pid)]
        for journal in _one_for_each_file(over):
            if was_cut_short or journal.session.summary is None:
                junit.write(journal.session, "the step was cut short" if was_cut_short else "pytest ended first")

    def remove(self) -> None:
        """Removes the journals, which hold what the tests printed."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_alive(pid: int) -> bool:
    process = procfs.stat(pid)
    return process is not None and process.exit_status is None


def _worker_of(pid: int) -> str | None:
    from ci_matrix.agent.guard.stacks import current_variables  # a fork has it only in its memory

    return current_variables(pid).get(_WORKER_VARIABLE)


def _is_pytest_without_plugin(process: Process) -> bool:
    is_pytest = process.script != "-m" or procfs.arguments(process.pid)[2:3] == ["pytest"]
    variables = procfs.initial_variables(process.pid) if is_pytest else {}
    return bool(variables) and not way_in.has_plugin(variables)


def _not_resumed(reason: str, fix: str, level: Level) -> Finding:
    return Finding("not-resumed", level, Verdict.UNKNOWN, f"pytest could not be resumed, since {reason}", fix)


def _one_for_each_file(journals: Collection[Journal]) -> list[Journal]:
    """Returns the session that each JUnit file is to show: the last, or of ranks side by side, the worst."""

    def weight(journal: Journal) -> tuple[float, ...]:
        return (sum(result.is_failed for result in journal.session.results.values()), -journal.session.began)

    by_path: dict[str, list[Journal]] = {}
    for journal in sorted(journals, key=lambda journal: journal.session.began):
        path = journal.session.junit.get("path")
        if path:
            beside = [each for each in by_path.get(path, ()) if each.session.changed_at > journal.session.began]
            by_path[path] = [*beside, journal]
    return [max(side_by_side, key=weight) for side_by_side in by_path.values()]
