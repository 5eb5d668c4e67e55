"""What a probe makes of its children's answers, which are given here. test_probe.py starts real ones."""

import re

import pytest

from ci_matrix.agent import probe as probing
from ci_matrix.agent.probe import ChildResult, installed_software, probe
from ci_matrix.core.errors import CannotTellError
from ci_matrix.vendors.registry import VENDORS
from tests.support.machines import hl_table, nvidia_csv

CONNECTED = "a banner\nci-matrix: connected\n"
HEALTHY, NO_DEVICES = (0, nvidia_csv("550.120")), (6, "No devices were found\n")


@pytest.fixture
def remote(monkeypatch):
    """Stands in for ssh. Each program gives its exit code and output, and the list has those that were started."""

    def with_programs(programs):
        started = []

        def run_bounded(command, seconds):
            name = re.search(r"command -v (\S+)", command[-1])[1]
            started.extend([name] if name in programs else [])
            code, output = programs.get(name, (127, ""))
            return ChildResult(code, CONNECTED + output)

        monkeypatch.setattr(probing, "run_bounded", run_bounded)
        return started

    return with_programs


def outcome(reading):
    return reading and (reading.host.kind, reading.host.driver, [problem.rule for problem in reading.problems][:1])


@pytest.mark.parametrize(
    ("kind", "programs", "expected"),
    [
        (None, {}, None),
        ("other", {"nvidia-smi": HEALTHY}, ("other", None, [])),
        ("cuda", {"nvidia-smi": HEALTHY, "hl-smi": (0, hl_table("1.20.0"))}, ("cuda", "550.120", [])),
        (None, {"hl-smi": (1, "what"), "nvidia-smi": HEALTHY}, ("cuda", "550.120", [])),
        (None, {"hl-smi": (1, "what"), "nvidia-smi": NO_DEVICES}, ("gaudi", None, ["unreadable-output"])),
        (None, {"nvidia-smi": (15, HEALTHY[1])}, ("cuda", "550.120", ["device-error"])),
        ("gaudi", {"nvidia-smi": (15, HEALTHY[1])}, None),
        ("cuda", {"nvidia-smi": (15, HEALTHY[1])}, ("cuda", "550.120", ["device-error"])),
        ("cuda", {"nvidia-smi": (14, HEALTHY[1])}, ("cuda", "550.120", [])),
        ("cuda", {"nvidia-smi": (0, "")}, ("cuda", None, ["unreadable-output"])),
        ("cuda", {"nvidia-smi": (0, "name\nNVIDIA L4")}, ("cuda", None, [])),
        ("gaudi", {"hl-smi": (0, "habanalabs\nDriver Version: 1.20.0")}, ("gaudi", "1.20.0", [])),
        ("rocm", {"cat": (0, "6.12.12\n")}, ("rocm", "6.12.12", [])),
        ("rocm", {"cat": (1, "6.12.12: No such file\n")}, None),
        (None, {"cat": (0, "6.12.12\n")}, None),
    ],
    ids=range(15),
)
def test_which_answer_counts(remote, kind, programs, expected):
    remote(programs)
    assert outcome(probe(kind, ssh="me@machine")) == expected


def test_a_fault_that_the_tool_names_is_not_said_again_for_its_exit_code(remote):
    remote({"nvidia-smi": NO_DEVICES})
    reading = probe("cuda", ssh="me@machine")
    assert (len(reading.problems), reading.is_faulty, reading.timed_out) == (1, True, False)


def test_the_last_line_of_an_unreadable_answer_is_shown(remote):
    remote({"hl-smi": (1, "Traceback\nfirst\nImportError\n")})
    assert probe("gaudi", ssh="me@machine").problems[0].evidence == "the tool said: ImportError"


def test_nothing_more_is_asked_of_a_tool_that_hung(remote):
    started = remote({"hl-smi": (None, hl_table("1.20.0"))})
    reading = probe("gaudi", limit=7, ssh="me@machine")
    assert (started, reading.timed_out, outcome(reading)) == (
        ["hl-smi"],
        True,
        ("gaudi", "1.20.0", ["driver-not-answering"]),
    )
    assert "within 7s" in reading.problems[0].message


@pytest.mark.parametrize(
    ("code", "output", "said"),
    [
        (255, "one\ntwo\nPermission denied\n", "Permission denied"),
        (None, "", "no answer"),
        (127, "", "could not be run"),
    ],
)
def test_a_machine_out_of_reach_is_no_fault(monkeypatch, code, output, said):
    monkeypatch.setattr(probing, "run_bounded", lambda *_: ChildResult(code, output))
    with pytest.raises(CannotTellError, match=said):
        probe("cuda", ssh="me@machine")


def test_a_remote_tool_is_killed_there_a_little_after_the_limit(monkeypatch):
    asked = []
    monkeypatch.setattr(probing.time, "monotonic", lambda: 1020)
    monkeypatch.setattr(probing, "run_bounded", lambda *given: asked.append(given) or ChildResult(0, CONNECTED))
    probing._Session(VENDORS["cuda"].rules, 45, "me@machine", {}, started=1000).run("nvidia-smi")
    ((command, seconds),) = asked
    assert seconds == 25 and "timeout -s KILL 30)" in command[-1]


def test_software_is_also_told_by_a_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "run_bounded", lambda *_: ChildResult(127, ""))
    environ = {"CUDA_VERSION": "12.8.1"}
    assert [str(installed_software(kind, tmp_path, environ)) for kind in (None, "gaudi")] == ["cuda 12.8.1", "None"]
