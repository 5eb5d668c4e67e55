"""Which devices are the job's, on plain data. test_preflight.py has each vendor's variables."""

from dataclasses import replace

import pytest

from ci_matrix.agent.devices import check_devices, held_devices, sees_a_part, visible_host, visible_problems
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import Device, DriverAnswer, Host, Reading
from ci_matrix.vendors.registry import parse_output

CUDA, SILENT = "CUDA_VISIBLE_DEVICES", DriverAnswer()
HOST = Host("cuda", "A", 3, capability="7.0")
DEVICES = (Device("0", "A", capability="7.0"), Device("1", "A", capability="7.0"), Device("2", "B", capability="9.0"))
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def fault(message, verdict=Verdict.RUNNER_FAULT, devices=None):
    return Finding.of("device-error", verdict, message, devices=devices)


def verdicts(visible, problems, answer=SILENT):
    reading = Reading(HOST, DEVICES, tuple(problems))
    return [problem.verdict for problem in visible_problems(reading, {CUDA: visible, **BY_BUS}, answer)]


@pytest.mark.parametrize(
    ("environ", "facts"), [({}, ("A", "7.0")), ({CUDA: "2", **BY_BUS}, ("B", "9.0")), ({CUDA: "2"}, ("A", "7.0"))]
)
def test_the_model_and_capability_are_the_machines_unless_the_jobs_devices_are_known(environ, facts):
    host = visible_host(Reading(HOST, DEVICES), environ, SILENT)
    assert (host.model, host.capability) == facts


def test_a_display_card_does_not_decide_the_model_or_which_code_can_run():
    reading = parse_output(
        "name, compute_cap, memory.total\nTesla P4, 6.1, 7680 MiB\nNVIDIA H100, 9.0, 81559 MiB", "cuda"
    )
    hosts = [visible_host(reading, environ, SILENT) for environ in ({}, {CUDA: "0,1", **BY_BUS}, {CUDA: "0", **BY_BUS})]
    assert [(host.model, host.capability) for host in hosts] == [
        ("NVIDIA H100", "9.0"),
        ("NVIDIA H100", "9.0"),
        ("Tesla P4", "6.1"),
    ]
    assert reading.host.model == "NVIDIA H100"  # which is what a runner file records


def test_each_fault_is_weighed_by_its_own_devices():
    hot, dead = fault("hot", devices=("0", "1")), fault("dead", devices=("2",))
    assert verdicts("0", [hot, dead]) == ["runner-fault", "warn"]


def test_only_a_fault_is_spared():
    wrong = fault("wrong", Verdict.MISMATCH, devices=("1",))
    assert verdicts("0", [wrong]) == ["mismatch"]


@pytest.mark.parametrize(("counted", "verdict"), [(None, "warn"), (2, "warn"), (1, "runner-fault")])
def test_a_fault_of_an_unnamed_device_is_spared_only_if_the_driver_finds_all_of_the_jobs(counted, verdict):
    assert verdicts("0,1", [fault("lost")], answer=DriverAnswer(devices=counted)) == [verdict]


def test_a_fault_of_an_unnamed_device_stops_a_job_that_sees_them_all():
    assert verdicts("all", [fault("lost")]) == ["runner-fault"]


@pytest.mark.parametrize(("text", "is_a_part"), [("0,1", True), ("all", False), ("", False)])
def test_a_container_can_be_given_a_part_of_the_machine(text, is_a_part):
    assert sees_a_part({"NVIDIA_VISIBLE_DEVICES": text}) == is_a_part


@pytest.mark.parametrize(("total", "most"), [(None, 1024), (8000, 1024), (80_000, 4000)])
def test_memory_is_held_only_well_above_an_idle_devices(total, most):
    def using(amount):
        return Reading(HOST, (Device("0", memory_used=amount, memory_total=total),))

    assert not held_devices(using(most), {}) and held_devices(using(most + 1), {})


@pytest.mark.parametrize(
    ("change", "is_new"),
    [({"evidence": "at 91C"}, False), ({"devices": ("1",)}, False), ({"devices": ("0", "1", "2")}, True)],
)
def test_a_fault_that_preflight_saw_is_new_only_on_another_device(change, is_new):
    known = replace(fault("hot", devices=("0", "1")), evidence="at 90C")
    before, now = (Reading(Host("gaudi"), DEVICES, (problem,)) for problem in (known, replace(known, **change)))
    assert bool(check_devices(before, now, 1)) == is_new
