"""Follows the pytest sessions of one step, by their journals."""

from __future__ import annotations

import shutil
import tempfile
import time
from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from ci_matrix.agent import recheck
from ci_matrix.agent.guard import procfs
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.resume import junit, way_in
from ci_matrix.agent.guard.resume.unresumed import Unresumed
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import JobState
from ci_matrix.agent.pytest_plugin.journal import Journal, RunningTest, Session

_WORKER_VARIABLE = "PYTEST_XDIST_WORKER"
_SAVE_SECONDS, _SAVE_REST = 5, 100  # between two saves of what is known: at least, and as a multiple of their cost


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
        self.unresumed = Unresumed(self._folder, has_stayed_out=not self.variables)
        # How the machine was before the tests. Without that, no device is called broken.
        self.baseline = recheck.load_baseline(job) if job else recheck.baseline_now()
        self.ended_pids: set[int] = set()  # of lost tests, and of what they had started
        self._journals: dict[str, Journal] = {}
        self._open: dict[str, Journal] = {}  # those whose process still lives
        self._saves_often = bool(job and job.in_container)  # where a cancel does not reach the guard
        self._saved_at, self._save_pause = 0.0, 0.0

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
        """Reads what is new in the journals, keeps the JUnit files, and returns the sessions that have changed."""
        for path in map(str, self._folder.glob("*.journal")):
            if path not in self._journals:
                self._journals[path] = self._open[path] = Journal(path)
        changed = []
        for path, journal in list(self._open.items()):
            changed_at = journal.session.changed_at
            pid = journal.session.pid or journal.update().pid
            has_ended = bool(pid) and not _is_alive(pid)
            if journal.update().changed_at != changed_at:
                changed.append(journal.session)
            if has_ended:  # which was so before its last entries were read
                del self._open[path]
                journal.close()
                self._complete_junit_file(journal.session)
        has_news = any(session.changed_at > self._saved_at for session in self.living)
        if self._saves_often and has_news and time.monotonic() >= self._saved_at + self._save_pause:
            self.save_known_results()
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
                test = each.journal.update().running.get(pid)  # with its last words
                if test:
                    return SessionTest(each.journal, test)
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

    def save_known_results(self) -> None:
        """Writes the JUnit file of each session that still tests, in case nobody lives to. pytest will replace it."""
        began = time.monotonic()
        for journal in junit.one_for_each_file(self._open.values()):
            with journal.locked():
                if not journal.update().is_finishing:
                    junit.write(journal.session)
        self._saved_at, self._save_pause = began, max(_SAVE_SECONDS, (time.monotonic() - began) * _SAVE_REST)

    def finish(self, was_cut_short: bool) -> None:
        """Takes a last look. In a step that was cancelled or stopped, a pytest that lives on is about to be killed."""
        self.look()
        if was_cut_short:
            self.save_known_results()

    def _complete_junit_file(self, ended: Session) -> None:
        """Writes or completes the JUnit file of a session that was cut short, once no other is to write that file."""
        alike = [each for each in self.journals if each.session.junit.get("path") == ended.junit.get("path")]
        if all(each.path not in self._open for each in alike):
            for journal in junit.one_for_each_file(alike):
                if journal.session.summary is None or journal.session.was_interrupted:
                    junit.write(journal.session)

    def remove(self) -> None:
        """Removes the journals, which hold what the tests printed."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _is_alive(pid: int) -> bool:
    process = procfs.stat(pid)
    return process is not None and process.exit_status is None


def _worker_of(pid: int) -> str | None:
    from ci_matrix.agent.guard.stacks import current_variables  # a fork has it only in its memory

    return current_variables(pid).get(_WORKER_VARIABLE)
