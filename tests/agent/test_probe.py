import json
import os
import signal
import sys

import pytest

from ci_matrix.agent.probe import installed_software, probe, run_bounded
from tests.support.machines import amd_static, gaudi, nvidia_csv, path_with, script


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return lambda tools: monkeypatch.setenv("PATH", path_with(tmp_path, tools))


def test_gaudi(machine):
    machine(gaudi("1.19.1", "1.18.0"))
    host = probe().host
    assert (host.kind, host.model, host.devices, host.driver, host.firmware) == (
        "gaudi",
        "HL-225",
        8,
        "1.19.1",
        "1.18.0",
    )


def test_an_nvidia_smi_that_refuses_the_query_in_unknown_words_is_run_with_no_arguments(machine):
    refusal = 'case "$1" in --query*) echo No such thing.; exit 2 ;; esac\n'
    machine({"nvidia-smi": script(nvidia_csv("470.82.01")).replace("\n", f"\n{refusal}", 1)})
    reading = probe("cuda")
    assert (reading.host.driver, reading.problems) == ("470.82.01", ())


def test_rocm_reads_memory_from_a_second_command(machine):
    metric = json.dumps({"gpu_data": [{"gpu": 1, "mem_usage": {"used_vram": {"value": 283, "unit": "MB"}}}]})
    machine({"amd-smi": script(amd_static("6.14.14"), metric=metric)})
    assert [(device.driver, device.memory_used) for device in probe("rocm").devices] == [
        ("6.14.14", None),
        ("6.14.14", 283),
    ]


def test_xpu_asks_for_each_device(machine):
    listing = json.dumps({"device_list": [{"device_id": n, "device_name": "Max 1100"} for n in (0, 1)]})
    one = '{"device_id": %s, "device_name": "Max 1100", "driver_version": "I915_1"}'
    machine({"xpu-smi": f"#!/bin/sh\nif [ $2 = -d ]; then printf '{one}' $3; else echo '{listing}'; fi\n"})
    assert (probe("xpu").host.devices, probe("xpu").host.driver) == (2, "I915_1")


@pytest.mark.parametrize(
    ("tool", "verdict"),
    [
        ("#!/bin/sh\ntrap '' TERM; sleep 1000 & sleep 1000\n", "runner-fault"),
        (script("", code=15), "runner-fault"),
        (script("ImportError: no module\n", code=1), "unknown"),
    ],
)
def test_a_tool_that_hangs_or_fails(machine, tool, verdict):
    machine({"nvidia-smi": tool})
    assert [problem.verdict for problem in probe("cuda", limit=2).problems] == [verdict]


def test_a_tool_has_a_process_group_of_its_own_so_that_its_children_are_killed_too():
    assert run_bounded([sys.executable, "-Sc", "import os; print(os.getpgrp() == os.getpid())"], 600).output == "True\n"


def test_a_tool_that_runs_out_of_time_is_killed(monkeypatch):
    signals, kill = [], os.killpg
    monkeypatch.setattr(os, "killpg", lambda group, number: (signals.append(number), kill(group, number)))
    assert (run_bounded(["sleep", "1000"], 0).code, signals) == (None, [signal.SIGKILL])


def test_another_vendors_machine_is_found_and_its_broken_tool_is_not(machine):
    machine({"nvidia-smi": script("No devices were found\n", code=6)})
    assert probe("gaudi") is None
    machine({"nvidia-smi": script(nvidia_csv("550.120"))})
    assert probe("gaudi").host.kind == "cuda"


def test_installed_software(tmp_path):
    (tmp_path / "var/lib/dpkg").mkdir(parents=True)
    status = (
        "Package: a\nVersion: 9.9.9\n\nPackage: habanalabs-graph\nStatus: install ok installed\nVersion: 1.20.0-543\n"
    )
    (tmp_path / "var/lib/dpkg/status").write_text(status)
    assert str(installed_software("gaudi", tmp_path)) == "gaudi 1.20.0"
    assert installed_software("rocm", tmp_path) is None


@pytest.mark.parametrize(("kernel", "driver"), [("6.12.12", None), ("6.8.0", "6.12.12")])
def test_a_kernel_whose_release_is_only_numbers_is_not_taken_for_amdgpu(machine, kernel, driver):
    said = json.dumps({"card0": {"VBIOS version": "113-A1"}, "system": {"Driver version": "6.12.12"}})
    machine({"rocm-smi": script(said), "uname": script(f"{kernel}\n")})
    assert probe("rocm").host.driver == driver
