"""What the guard learns from the variables of real processes."""

import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest

from ci_matrix.agent.guard import evidence, procfs, stacks
from ci_matrix.agent.guard.errors import Errors

TEST = {"PYTEST_CURRENT_TEST": "test_a.py::test_a (call)"}
BEGIN_A_TEST = f"os.environ.update({TEST})"


@pytest.fixture
def start():
    started = []

    def start(body="pass", **variables):
        """Gives the process that reaches the end of the body."""
        code = f"import os\n{body}\nprint(os.getpid(), flush=True); os.read(0, 1)"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        outer = {name: value for name, value in os.environ.items() if name not in TEST}
        started.append(subprocess.Popen([sys.executable, "-S", "-c", code], env={**outer, **variables}, **pipes))
        return procfs.parse_stat(procfs.read(int(started[-1].stdout.readline()), "stat"))

    yield start
    for process in started:
        process.communicate(timeout=30)


@pytest.mark.parametrize(
    ("body", "variables", "goes_on"),
    [
        (BEGIN_A_TEST, {}, True),
        ("pass", {}, False),
        ("os.environ['MORE'] = '1'", TEST, False),
        (f"{BEGIN_A_TEST}\nif os.fork(): os.wait(); os._exit(0)", {}, False),
    ],
    ids=["shard", "server", "started by a test", "forked by a test"],
)
def test_after_a_summary_the_tests_go_on_only_in_a_process_that_began_one(start, body, variables, goes_on):
    assert stacks.sample_stacks((), 1, [start(body, **variables)]).is_in_a_test == goes_on


@pytest.mark.parametrize("late_read", [lambda pid: {}, lambda pid: 1 / 0], ids=["after its end", "never"])
def test_a_rank_whose_memory_is_not_read_in_time_is_not_missing_and_its_secrets_are_known(
    start, monkeypatch, late_read
):
    ranks = [start(RANK=rank, WORLD_SIZE="3", DB_PASS="otter") for rank in "01"]
    supervisor = MagicMock(errors=Errors(), sampler=None, started_on_the_clock=0)
    supervisor.output.tail.return_value, supervisor.tree.members.return_value = "", ranks
    supervisor.containers.return_value = None
    monkeypatch.setattr(evidence, "current_variables", late_read)
    monkeypatch.setattr(evidence, "probe", lambda *_: None)
    monkeypatch.setattr(evidence, "flight_dumps", lambda *_, may_ask: {})
    monkeypatch.setattr(evidence, "read_with_py_spy", lambda *_: {})
    found = evidence.gather(supervisor, None, 60, may_harm=False)
    assert [absence.partition(" never")[0] for absence in found.absences] == ["rank 2"]
    assert [found.variables[rank.pid]["DB_PASS"] for rank in ranks] == ["otter", "otter"]
