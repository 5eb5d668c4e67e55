"""The journal of one pytest session, through which its processes and the guard tell each other what has happened.

Everyone appends entries, and a `Session` is what they add up to. An entry is a line of `marshal` in base64, since JSON
would add a twentieth to the time of a suite of quick tests. This module does not import pytest: the guard uses it too.
"""

from __future__ import annotations

import binascii
import contextlib
import fcntl
import json
import marshal
import os
import time
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple

SETTINGS_VARIABLE = "CI_MATRIX_PYTEST"  # names the file that holds the `PluginSettings`
JOURNAL_VARIABLE = "CI_MATRIX_PYTEST_JOURNAL"  # leads xdist's workers to their session's journal
GIVEN_UP = ".given-up"  # ends the name of a file beside the journal, which tells xdist's workers why to run no more

# Why a test was lost.
HANG, CRASH, POISON = "hang", "crash", "poisoned-device"

_ANSWER_POLL_SECONDS = 0.02
_LAST_ENTRY_BYTES = 4096
_MARSHAL_VERSION = 4  # which every Python since 3.4 reads, as the guard's may not be the job's
_WHOLE = b".\n"


class Entry(NamedTuple):
    """Holds one thing that a process has written."""

    kind: str
    pid: int
    at: float  # by time.monotonic()
    fields: dict[str, Any]
    for_replay: bytes  # packed apart, so that the guard need not unpack it

    @property
    def attached(self) -> Any:
        return marshal.loads(self.for_replay)[0]

    @property
    def reports(self) -> list[Any]:
        """Returns the reports that were held since the entry before, and its own."""
        attached, held = marshal.loads(self.for_replay)
        return [*held, attached] if self.kind == "report" else list(held)


class PluginSettings(NamedTuple):
    """Holds what the guard tells the plug-in."""

    guard: int  # its pid
    pid_namespace: str
    journals: str  # the folder for them
    site_folder: str  # which it has put on PYTHONPATH
    had_python_path: bool
    sticky_errors: list[str]  # patterns for the errors after which a process cannot use its device again
    rank_variables: list[str]
    size_variables: list[str]


class RunningTest(NamedTuple):
    """Names a test that has begun, and its process."""

    id: str
    pid: int
    at: float  # by time.monotonic(), which all processes share
    worker: str | None = None  # under xdist, such as `gw0`
    poison: str | None = None  # the words of the error that has left its device unusable


class Result(NamedTuple):
    """Holds how one test ended, in JUnit's terms."""

    outcome: str  # passed, failure, error or skipped
    seconds: float = 0.0
    message: str = ""
    text: str = ""

    @property
    def is_failed(self) -> bool:
        return self.outcome in ("failure", "error")


class TestLoss(NamedTuple):
    """Holds the guard's answer on a test whose process has gone."""

    test: str
    pid: int
    cause: str
    seconds: float
    text: str  # for the test's failure
    given_up: str | None = None  # why no more tests are to run


@dataclass
class Session:
    """Holds what a journal says of its session so far."""

    pid: int = 0  # of the process that was started as pytest
    helpers: list[int] = field(default_factory=list)  # the keeper and its witness, which run no tests
    tester: int = 0  # the pid that runs the tests now, or xdist's controller
    obstacle: str | None = None  # why it cannot be resumed
    is_program: bool = False  # nothing follows the session but Python's exit
    began: float = 0.0  # by time.monotonic()
    root: str = ""
    junit: dict[str, str] = field(default_factory=dict)  # the file's `path`, and the `prefix` and `suite` of its names
    tests: list[str] = field(default_factory=list)  # as first collected
    workers: dict[str, int] = field(default_factory=dict)  # the pids of xdist's, by their names
    begun: set[str] = field(default_factory=set)
    running: dict[int, RunningTest] = field(default_factory=dict)  # by pid
    lost: dict[int, RunningTest] = field(default_factory=dict)  # likewise, those that the guard has answered on
    exit_codes: dict[int, int] = field(default_factory=dict)  # of the processes that the keeper saw die in a test
    results: dict[str, Result] = field(default_factory=dict)
    run_again: set[str] = field(default_factory=set)  # the tests that a plug-in has retried
    losses: list[TestLoss] = field(default_factory=list)
    hangs_in_a_row: int = 0
    start_up_seconds: float = 0.0  # until the first test
    changed_at: float = 0.0
    was_interrupted: bool = False  # by SIGINT
    is_finishing: bool = False  # pytest is writing its reports, or has
    summary: str | None = None  # once it has ended

    @property
    def given_up(self) -> str | None:
        return next((loss.given_up for loss in self.losses if loss.given_up), None)

    def test_of(self, pid: int) -> RunningTest | None:
        """Returns the test in which a process has died. The guard may have answered on it already."""
        return self.running.get(pid) or self.lost.get(pid)

    def add(self, entry: Entry) -> None:
        """Brings the session up to date with one more entry."""
        kind, fields, self.changed_at = entry.kind, entry.fields, entry.at
        if kind == "session":
            vars(self).update(fields)
        elif kind == "collected":
            self.tests = self.tests or fields["tests"]
        elif kind == "start":
            self.start_up_seconds = self.start_up_seconds or entry.at - self.began
            self.running[entry.pid] = RunningTest(pid=entry.pid, at=entry.at, **fields)
            self.begun.add(fields["id"])
            if "worker" in fields:
                self.workers[fields["worker"]] = entry.pid
        elif kind == "idle":
            self.running.pop(entry.pid, None)
        elif kind == "poisoned" and entry.pid in self.running:
            self.running[entry.pid] = self.running[entry.pid]._replace(**fields)
        elif kind == "died":
            self.exit_codes[fields["pid"]] = fields["code"]
        elif kind in ("report", "collection"):  # a collection's comes again by itself, and is not replayed
            self._add_report(**fields)
        elif kind == "loss":
            self._add_loss(TestLoss(**fields))

    def _add_report(self, test: str, when: str, outcome: str, seconds: float, message: str, text: str) -> None:
        earlier = self.results.get(test)
        if when == "call" and outcome != "skipped" and not earlier:  # a lost test has its result already
            self.hangs_in_a_row = 0
        if outcome not in ("passed", "failed", "skipped"):  # as `rerun`, after which the test starts again
            self.results.pop(test, None)
            self.run_again.add(test)
        elif outcome == "failed" and not (earlier and earlier.is_failed):
            self.results[test] = Result("failure" if when == "call" else "error", seconds, message, text)
        elif not earlier and (when == "call" or outcome == "skipped"):
            self.results[test] = Result(outcome, seconds, message)

    def _add_loss(self, loss: TestLoss) -> None:
        if loss.pid in self.running:
            self.lost[loss.pid] = self.running.pop(loss.pid)
        self.losses.append(loss)
        self.hangs_in_a_row = self.hangs_in_a_row + 1 if loss.cause == HANG else 0
        if loss.cause != POISON:  # which pytest has reported itself
            self.results[loss.test] = Result("failure", loss.seconds, loss.text.partition("\n")[0], loss.text)


class Journal:
    """Appends to a session's journal, and reads what is new in it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.session = Session()
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._offset = 0
        self._held: list[Any] = []
        # A test may replace any of these in its module, as freezegun and pyfakefs do.
        self._to_json, self._from_json = json.JSONEncoder(skipkeys=True, default=str).encode, json.loads
        self._now, self._pid = time.monotonic, os.getpid

    def write(self, kind: str, attached: object = None, **fields: object) -> None:
        """Appends an entry. If that fails, as on a full disk, it voids the journal, which can no longer be trusted."""
        held, self._held = self._held, []
        try:
            entry: Any = (kind, self._pid(), self._now(), fields, self._pack((attached, held)))
            packed = marshal.dumps(entry, _MARSHAL_VERSION)
            # A process that is killed may leave half an entry. So each starts a line, and is marked as whole.
            line = b"\n" + binascii.b2a_base64(packed, newline=False) + _WHOLE
            if self._file.write(line) != len(line):
                raise OSError
        except Exception:
            self.void()

    def hold(self, report: object) -> None:
        """Keeps a report that only a replay needs, to be written with the next entry. Most reports are such."""
        self._held.append(report)

    def _pack(self, value: Any) -> bytes:
        try:
            return marshal.dumps(value, _MARSHAL_VERSION)
        except ValueError:  # a test has put an object of its own into a report, which becomes text
            return marshal.dumps(self._from_json(self._to_json(value)), _MARSHAL_VERSION)

    def void(self) -> None:
        """Empties the journal. With no start, it describes no session, and nothing is resumed."""
        with contextlib.suppress(OSError):
            self._file.truncate(0)

    def update(self) -> Session:
        """Reads the new entries, and returns the session."""
        if os.fstat(self._file.fileno()).st_size < self._offset:
            self.session, self._offset = Session(), 0
        for entry, end in self._read(self._offset):
            self._offset = end
            if self.session.pid or (entry.kind == "session" and "pid" in entry.fields):
                self.session.add(entry)
        return self.session

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._read(0)]

    def has_ended(self) -> bool:
        """Says whether the session has ended, without reading all of it."""
        start = max(os.fstat(self._file.fileno()).st_size - _LAST_ENTRY_BYTES, 0)
        return any("summary" in entry.fields for entry, _ in self._read(start))

    def await_loss(self, test: RunningTest, guard: int) -> TestLoss:
        """Waits for the guard's answer on a test whose process has died. By then its device is free again."""
        while os.path.exists(f"/proc/{guard}") and self.update().pid:  # noqa: PTH110
            for loss in self.session.losses:
                if loss.pid == test.pid:
                    return loss
            time.sleep(_ANSWER_POLL_SECONDS)
        cause = POISON if test.poison else CRASH
        loss = TestLoss(
            test.id, test.pid, cause, 0, "the test's process died", "the guard no longer follows the session"
        )
        self.write("loss", **loss._asdict())
        return loss

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the lock that keeps the guard from writing the JUnit file once pytest has begun to."""
        with contextlib.suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()

    def _read(self, offset: int) -> Iterator[tuple[Entry, int]]:
        """Yields each whole entry that starts after the offset, with its end."""
        # Opened anew, for a position of its own. This works even if a test has removed the folder.
        with open(f"/proc/self/fd/{self._file.fileno()}", "rb") as file:  # noqa: PTH123
            file.seek(offset)
            offset += len(file.readline())  # the newline that starts an entry, or the rest of an earlier one
            for line in file:
                offset += len(line)
                if line.endswith(_WHOLE):
                    yield Entry(*marshal.loads(binascii.a2b_base64(line))), offset
