"""When the guard may harm a command, and what it holds against the runner afterwards. Nothing real is signalled."""

from unittest.mock import MagicMock

import pytest

from ci_matrix.agent.guard import hang
from ci_matrix.agent.guard.errors import Errors
from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.stacks import Frame, Stack, Thread
from ci_matrix.agent.record import Step
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.limits import Limits

STALLED = Finding.of("stall-timeout", Verdict.HUNG, "no progress")
STACK = Stack(1, (Thread("MainThread", (Frame("train.py", 1, "main"),)),))


@pytest.fixture
def act(monkeypatch, tmp_path):
    def acts(action, on_hang="stop", stacks=(), survivors=(), outside=()):
        """Gives what was done to the command, in order, and the verdict of a step that had passed otherwise."""
        done = []
        supervisor = MagicMock(limits=Limits(on_hang=on_hang), errors=Errors())
        supervisor.observer.tests_result, supervisor.command.code = None, None
        supervisor.judge.quiet_for.return_value, supervisor.output.tail.return_value = 1, ""
        supervisor.containers().stop = lambda grace: done.append("stop containers") or outside

        def gather(supervisor, kind, seconds, may_harm, only):
            done.append("dump" if may_harm else "look")
            return HangEvidence(stacks=list(stacks))

        monkeypatch.setattr(hang, "gather", gather)
        monkeypatch.setattr(hang, "stop_all", lambda *_: done.append("stop") or survivors)
        monkeypatch.setattr(hang, "_CANCEL_PATIENCE", 0)
        reporter = hang.Reporter(supervisor, "tests", None, str(tmp_path), lambda: Redactor({}))
        action(reporter)
        assert not supervisor.errors.text() and list(tmp_path.rglob("report.txt"))
        return done, reporter.added_to(Step("tests", Verdict.PASSED)).verdict

    return acts


@pytest.mark.parametrize(("survivors", "verdict"), [((), "hung"), ([Process(1, state="D")], "runner-fault")])
def test_a_hang_is_stopped_after_its_evidence_is_taken(act, survivors, verdict):
    done = ["dump", "stop containers", "stop"]
    assert act(lambda reporter: reporter.stop(STALLED), survivors=survivors) == (done, verdict)


def test_what_would_not_end_in_a_container_is_the_runners_fault_too(act):
    stuck = hang.survivor_findings([Process(1, state="D")])
    assert act(lambda reporter: reporter.stop(STALLED), outside=stuck)[1] == "runner-fault"


def test_a_warning_only_looks(act):
    assert act(lambda reporter: reporter.warn(STALLED), "warn") == (["look"], "passed")


def test_a_note_only_looks(act):
    assert act(lambda reporter: reporter.note(Finding.of("near-timeout", Verdict.OK, "soon"))) == (["look"], "passed")


@pytest.mark.parametrize(
    ("will_be_killed", "on_hang", "stacks", "done"),
    [
        (True, "stop", (), ["look", "dump", "stop containers", "stop"]),
        (True, "stop", [STACK], ["look", "stop containers", "stop"]),
        (True, "warn", (), ["look"]),
        (False, "stop", (), ["look"]),
    ],
)
def test_a_cancel_harms_only_what_the_runner_is_about_to_kill(act, will_be_killed, on_hang, stacks, done):
    assert act(lambda reporter: reporter.cancelled(will_be_killed, lambda: None), on_hang, stacks)[0] == done
