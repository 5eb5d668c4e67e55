"""Preflight's judgement, which is pure. test_recheck.py runs it on a machine."""

import json
from dataclasses import replace

import pytest

from ci_matrix.agent.preflight import Observed, Request, TrackedHost, declared_software, judge
from ci_matrix.agent.pythons import Environment
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import DriverAnswer, Host, Needs, Reading
from ci_matrix.vendors.registry import parse_output, parse_software
from ci_matrix.vendors.wheels import Wheel, software_of_wheel
from tests.support.machines import amd_static, hl_table, npu_table, nvidia_csv

H100, GEFORCE = "NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090"
CUDA_12, CUDA_13 = parse_software("cuda 12.4"), parse_software("cuda 13.0")
CANN_9_1 = parse_software("ascend 9.1.0")
RESET_ON_1 = nvidia_csv("550.120", [H100] * 2).rpartition("None")[0] + "Reset\n"
LOST = "Unable to determine the device handle for GPU{}: Unknown Error\n" + nvidia_csv("550.120", [H100] * 2)
CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def xpus(*states, model="Max 1100"):
    return json.dumps(
        {"device_list": [{"device_id": n, "device_name": model, "device_state": s} for n, s in enumerate(states)]}
    )


def wheel(name, version, **details):
    return Wheel(name, version, software_of_wheel(name, version), **details)


def judged(output, environ=None, *, wheels=(), steps_follow=False, toolkit=None, driver=None, **request):
    environments = [Environment(tuple(wheels))]
    observed = Observed(parse_output(output, "cuda"), driver or DriverAnswer(), toolkit, environments)
    return judge(Request("runner-x", steps_follow=steps_follow, **request), observed, environ or {})


def problems(result):
    return [(f.rule, f.verdict) for f in result.findings if f.verdict not in (Verdict.OK, Verdict.UNKNOWN)]


@pytest.mark.parametrize(
    ("output", "environ", "count"),
    [
        (nvidia_csv("550.120"), {}, 8),
        (nvidia_csv("550.120"), {CUDA: "0, 3"}, 2),
        (nvidia_csv("550.120"), {CUDA: "0,1,-1,2"}, 2),
        (nvidia_csv("550.120"), {CUDA: "7,8,0"}, 1),
        (nvidia_csv("550.120"), {CUDA: "0,1,0"}, 0),
        (nvidia_csv("550.120"), {CUDA: ""}, 0),
        (nvidia_csv("550.120"), {CUDA: "all"}, 8),
        (nvidia_csv("550.120"), {"NVIDIA_VISIBLE_DEVICES": "0"}, 8),
        ("uuid, name, vbios_version\nGPU-aa11, H100, 96\nGPU-bb22, H100, 96\n", {CUDA: "GPU-bb"}, 1),
        (amd_static("6.14.14", 8), {ROCR: "4,5", HIP: "0,1,2,3"}, 2),
        (amd_static("6.14.14", 8), {HIP: "0,1,2", CUDA: "0"}, 3),
        (amd_static("6.14.14", 8), {HIP: "", CUDA: "0"}, 1),
        (amd_static("6.14.14", 8), {HIP: ""}, 8),
        (amd_static("6.14.14", 8), {ROCR: ""}, 0),
        (hl_table("1.20.0"), {"HABANA_VISIBLE_MODULES": "0,1"}, 2),
        (hl_table("1.20.0"), {CUDA: ""}, 8),
        (npu_table("25.5.1"), {"ASCEND_RT_VISIBLE_DEVICES": "1,2"}, 2),
        (xpus("normal", "normal"), {"ZE_AFFINITY_MASK": "1"}, 1),
    ],
)
def test_a_job_has_only_the_devices_that_its_variables_leave_it(output, environ, count):
    assert not judged(output, environ, needs=Needs(devices=count)).stopped_by
    stop = judged(output, environ, needs=Needs(devices=count + 1)).stopped_by
    assert (stop.rule, stop.verdict) == ("devices", "mismatch")
    assert any(name in stop.message for name in environ) == (count != len(parse_output(output, "cuda").devices))


def test_the_drivers_count_wins_and_a_count_that_cannot_be_told_stops_nothing():
    output, needs = nvidia_csv("550.120"), Needs(devices=4)
    assert judged(output, needs=needs, driver=DriverAnswer(devices=3)).stopped_by
    assert not judged(output, {CUDA: "MIG-1,MIG-2"}, needs=needs).stopped_by
    assert not judged(output, {CUDA: "GPU-1"}, needs=needs).stopped_by
    assert not judged(output, {CUDA: "0"}, needs=needs, image_on_host=True).stopped_by


def test_a_job_that_sees_no_device_is_warned():
    assert problems(judged(nvidia_csv("550.120"), {CUDA: ""})) == [("devices", "warn")]


@pytest.mark.parametrize(
    ("output", "environ", "verdict"),
    [
        (RESET_ON_1, {}, "runner-fault"),
        (RESET_ON_1, {CUDA: "1"}, "runner-fault"),
        (RESET_ON_1, {CUDA: "0"}, "warn"),
        (RESET_ON_1.replace("Reset", "[GPU requires reset]"), {CUDA: "0"}, "warn"),
        (RESET_ON_1.replace("Reset", "[GPU requires reset]"), {CUDA: "0,1"}, "runner-fault"),
        (RESET_ON_1.replace(H100, GEFORCE, 1), {CUDA: "1"}, "warn"),  # CUDA may number these two the other way round
        (RESET_ON_1.replace(H100, GEFORCE, 1), {CUDA: "1,0"}, "runner-fault"),
        (RESET_ON_1.replace(H100, GEFORCE, 1), {CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "runner-fault"),
        (LOST.format("2: 0000:3B:00.0"), {CUDA: "0"}, "warn"),
        (LOST.format("2: 0000:3B:00.0"), {CUDA: "0,2"}, "runner-fault"),
        (LOST.format(" 0000:3B:00.0"), {CUDA: "0,1"}, "warn"),
        (LOST.format(" 0000:3B:00.0"), {CUDA: "0,2"}, "runner-fault"),
        ("Driver/library version mismatch\n" + nvidia_csv("550.120"), {CUDA: "0"}, "runner-fault"),
        (npu_table("25.5.1", ["OK", "Critical"], first_card=4), {"ASCEND_RT_VISIBLE_DEVICES": "0"}, "warn"),
        (npu_table("25.5.1", ["OK", "Critical"], first_card=4), {"ASCEND_RT_VISIBLE_DEVICES": "1"}, "runner-fault"),
        (xpus("normal", "survivability mode"), {"ZE_AFFINITY_MASK": "0"}, "warn"),
        (xpus("normal", "survivability mode"), {"ZE_AFFINITY_MASK": "1"}, "runner-fault"),
        (xpus("normal", "survivability mode", model="Max 1550"), {"ZE_AFFINITY_MASK": "1"}, "warn"),
    ],
)
def test_a_bad_device_stops_only_a_job_that_sees_it(output, environ, verdict):
    assert problems(judged(output, environ))[0][1] == verdict


def test_the_model_and_architecture_are_those_of_the_jobs_own_gpus():
    output, needs = nvidia_csv("580.95.05", ["Tesla V100", "Tesla V100", H100]), Needs(CUDA_13, model="H100")
    assert judged(output, needs=needs).stopped_by
    assert not judged(output, {CUDA: "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, needs=needs).stopped_by
    assert not judged(output, needs=Needs(CUDA_13), driver=DriverAnswer(capability="9.0")).stopped_by


@pytest.mark.parametrize(
    ("supports", "request_", "verdict"),
    [
        (None, {}, "warn"),
        ("12.4", {}, "mismatch"),
        ("13.0", {}, "ok"),
        ("12.4", {"image": "acme/ci", "in_image": True}, "mismatch"),
        ("12.4", {"image": "acme/ci"}, "warn"),  # this host's library is not the image's
        ("12.4", {"image_on_host": True}, "warn"),
    ],
)
def test_the_drivers_answer_settles_forward_compatibility_where_the_job_runs(supports, request_, verdict):
    result = judged(nvidia_csv("550.120"), needs=Needs(CUDA_13), driver=DriverAnswer(supports=supports), **request_)
    assert result.verdict == verdict


def test_a_fault_that_only_the_driver_shows_stops_the_job():
    fault = Finding.of("cuda-init", Verdict.RUNNER_FAULT, "802")
    assert judged(nvidia_csv("550.120"), driver=DriverAnswer(fault)).stopped_by.rule == "cuda-init"


@pytest.mark.parametrize(("verdict", "is_stopped"), [(Verdict.RUNNER_FAULT, True), (Verdict.MISMATCH, False)])
def test_the_hosts_own_library_is_nothing_to_an_image_unless_the_machine_is_broken(verdict, is_stopped):
    driver = DriverAnswer(Finding.of("cuda-init", verdict, "803"))
    assert judged(nvidia_csv("550.120"), driver=driver).stopped_by
    assert bool(judged(nvidia_csv("550.120"), driver=driver, image_on_host=True).stopped_by) == is_stopped


NEW_TORCH, OLD_TORCH = wheel("torch", "2.11.0+cu130"), wheel("torch", "2.6.0+cu124")
NEW_CUPY, OLD_CUPY = wheel("cupy-cuda13x", "14.0.0"), wheel("cupy-cuda12x", "14.0.0")


@pytest.mark.parametrize(
    ("details", "verdict", "software"),
    [
        ({"wheels": [OLD_TORCH]}, "ok", "cuda 12.4"),
        ({"wheels": [NEW_TORCH]}, "mismatch", "cuda 13.0"),
        ({"wheels": [NEW_TORCH], "steps_follow": True}, "warn", "cuda 13.0"),
        ({"wheels": [NEW_TORCH], "steps_follow": False}, "mismatch", "cuda 13.0"),
        ({"wheels": [NEW_TORCH], "steps_follow": True, "in_image": True, "toolkit": CUDA_12}, "mismatch", "cuda 12.4"),
        ({"wheels": [NEW_TORCH], "needs": Needs(CUDA_12)}, "mismatch", "cuda 12.4"),
        ({"wheels": [NEW_TORCH, OLD_CUPY]}, "mismatch", "cuda 13.0"),
        ({"wheels": [OLD_TORCH, NEW_CUPY]}, "warn", "cuda 12.4"),
        ({"wheels": [NEW_CUPY]}, "mismatch", "cuda 13"),
        ({"wheels": [wheel("nvidia-cuda-runtime", "13.0.96", is_runtime=True)]}, "warn", "cuda 13.0"),
        ({"wheels": [wheel("torch", "2.9.0+rocm6.4")]}, "mismatch", "None"),
        ({"wheels": [wheel("torch", "2.9.0+rocm6.4"), OLD_CUPY]}, "ok", "cuda 12"),
        ({"wheels": [OLD_TORCH], "toolkit": CUDA_13}, "ok", "cuda 12.4"),
        ({"wheels": [OLD_TORCH], "toolkit": CUDA_13, "in_image": True}, "warn", "cuda 13.0"),
        ({"wheels": [OLD_TORCH], "needs": Needs(CUDA_13)}, "mismatch", "cuda 13.0"),
        ({"wheels": [OLD_TORCH], "needs": Needs(parse_software("rocm"))}, "mismatch", "rocm"),
        ({"wheels": [OLD_TORCH], "needs": Needs(parse_software("cuda")), "in_image": True}, "ok", "cuda 12.4"),
        ({"wheels": [NEW_TORCH], "needs": Needs(CUDA_13), "steps_follow": True}, "mismatch", "cuda 13.0"),
        ({"toolkit": CUDA_13}, "warn", "cuda 13.0"),
        ({"toolkit": CUDA_13, "needs": Needs(parse_software("cuda"))}, "warn", "cuda 13.0"),
        ({"toolkit": CUDA_13, "in_image": True}, "mismatch", "cuda 13.0"),
    ],
)
def test_wheels_and_toolkits_on_a_driver_for_cuda_12(details, verdict, software):
    result = judged(nvidia_csv("575.57.08", [GEFORCE]), **details)
    assert (result.verdict, str(result.software)) == (verdict, software)


def test_an_image_and_its_own_torch_are_one_finding():
    result = judged(nvidia_csv("550.120", [GEFORCE]), wheels=[NEW_TORCH], toolkit=CUDA_13, in_image=True)
    assert problems(result) == [("cuda-driver", "mismatch")] and "torch 2.11.0+cu130" in result.stopped_by.message


@pytest.mark.parametrize(
    ("output", "wheels", "found"),
    [
        (amd_static("6.14.14"), [NEW_TORCH], [("other-vendor", "mismatch")]),
        (amd_static("6.14.14"), [replace(NEW_TORCH, is_default_build=True)], [("other-vendor", "warn")]),
        (amd_static("6.14.14"), [NEW_CUPY], [("other-vendor", "warn")]),
        (npu_table("25.5.1"), [NEW_TORCH], []),
        (hl_table("1.18.0"), [NEW_TORCH, wheel("habana-torch-plugin", "1.20.0.543")], [("gaudi-release", "mismatch")]),
    ],
)
def test_a_cuda_wheel_on_another_vendors_machine(output, wheels, found):
    assert problems(judged(output, wheels=wheels)) == found


def test_a_wheel_that_tells_no_release_leaves_the_judging_to_the_toolkit():
    npu = judged(npu_table("25.0.rc1"), wheels=[NEW_TORCH, wheel("torch-npu", "2.11.0")], toolkit=CANN_9_1)
    assert (npu.stopped_by.rule, len(npu.findings)) == ("ascend-driver", 2)
    assert not any("torch" in finding.message for finding in judged(npu_table("25.5.1"), wheels=[NEW_TORCH]).findings)


def test_another_vendors_torch_stops_the_job_whatever_its_release():
    stop = judged(nvidia_csv("550.120"), wheels=[wheel("torch", "2.9.0+xpu")]).stopped_by
    assert stop.fix == "install a build of torch for cuda"
    assert "driver" in judged(nvidia_csv("550.120", [GEFORCE]), wheels=[NEW_TORCH]).stopped_by.fix


def test_in_a_terminal_a_gaudi_hosts_own_software_is_what_runs():
    assert judged(hl_table("1.18.0"), toolkit=parse_software("gaudi 1.20.0")).stopped_by


@pytest.mark.parametrize(
    ("output", "toolkit"), [(hl_table("1.18.0"), parse_software("gaudi 1.20.0")), (npu_table("25.0.rc1"), CANN_9_1)]
)
def test_a_toolkit_stops_a_job_at_once_in_its_image_but_not_on_the_host(output, toolkit):
    assert judged(output, toolkit=toolkit, steps_follow=True, in_image=True).stopped_by
    on_host = judged(output, toolkit=toolkit, steps_follow=True)
    assert (on_host.stopped_by, on_host.verdict) == (None, "warn")


@pytest.mark.parametrize(
    ("fleet", "levels"),
    [
        ((), ["note"]),
        ((TrackedHost(Host("cuda"), ("runner-y",)),), ["warning"]),
        ((TrackedHost(Host("cuda"), ("Runner-X",)),), []),
        ((TrackedHost(Host("cuda"), ("pool",), ("runner-*",)),), []),
        ((TrackedHost(Host("cuda")),), []),
    ],
)
def test_a_machine_that_matches_no_runner_file_is_told_so(fleet, levels):
    findings = judged(nvidia_csv("550.120"), fleet=fleet).findings
    assert [finding.level for finding in findings if finding.rule == "untracked-runner"] == levels


@pytest.mark.parametrize(("needed", "is_stopped"), [(4, False), (8, True)])
def test_a_machine_of_the_kind_other_is_taken_at_its_runner_files_word(needed, is_stopped):
    request = Request("tpu-1", Needs(devices=needed), fleet=(TrackedHost(Host("other", devices=4), ("tpu-1",)),))
    result = judge(request, Observed(Reading(Host("other"))), {})
    assert [finding.level for finding in result.findings] == ["error"] * is_stopped + ["note"]


@pytest.mark.parametrize(
    ("environ", "needed", "is_told"),
    [({}, None, True), ({}, 1, False), ({}, 2, True), ({CUDA: "1"}, None, False), ({CUDA: "0"}, 1, True)],
)
def test_memory_in_use_is_told_only_to_a_job_that_needs_that_device(environ, needed, is_told):
    output = nvidia_csv("550.120", [H100] * 2).replace(" 0 MiB", " 9000 MiB", 1)
    assert problems(judged(output, environ, needs=Needs(devices=needed))) == [("memory-held", "warn")] * is_told


def tracked(devices=8, names=(), globs=(), maintenance=None, driver="550.120"):
    return TrackedHost(Host("cuda", devices=devices, driver=driver), names, globs, maintenance)


NAMED, POOL = {"names": ("runner-x",)}, {"globs": ("spare-*", "Runner-*")}


@pytest.mark.parametrize(
    ("fleet", "environ", "rule"),
    [
        ([tracked(9, **NAMED)], {}, "device-missing"),
        ([tracked(9, **POOL)], {}, "device-missing"),
        ([tracked(9, **NAMED)], {"NVIDIA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, None),
        ([tracked(9)], {}, None),  # it may be a smaller machine that nobody has recorded
        ([tracked(9, **POOL), tracked(8, **POOL)], {}, None),
        ([tracked(9, **POOL), tracked(8, **NAMED)], {}, None),
        ([tracked(8, **POOL), tracked(9, **NAMED)], {}, "device-missing"),
        ([tracked(9, globs=("spare-*",)), tracked(9, names=("runner-y",))], {}, None),
        ([tracked(driver="535.183.01", **NAMED)], {}, None),
        ([tracked(maintenance="fans", **NAMED)], {}, "maintenance"),
        ([tracked(maintenance="fans", **POOL), tracked(**POOL)], {}, None),
        ([tracked(maintenance="fans")], {}, None),
    ],
)
def test_only_its_own_runner_file_can_stop_a_machine(fleet, environ, rule):
    stop = judged(nvidia_csv("550.120"), environ, fleet=tuple(fleet)).stopped_by
    assert (stop and stop.rule) == rule


def test_fewer_devices_than_a_file_for_any_machine_has_are_a_drift_with_both_numbers():
    (drift,) = (f for f in judged(nvidia_csv("550.120"), fleet=(tracked(9),)).findings if f.verdict is Verdict.DRIFT)
    assert drift.facts == {"subject": "devices", "expected": "9", "actual": "8"}


@pytest.mark.parametrize(
    ("environ", "details", "found"),
    [
        ({}, {}, "runner-fault"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, {"in_image": True}, "runner-fault"),
        ({}, {"needs": Needs(devices=1)}, "runner-fault"),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, {"needs": Needs(devices=8)}, None),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, {}, "warn"),
        ({}, {"in_image": True}, "warn"),
        ({"SLURM_JOB_ID": "7"}, {}, "warn"),
    ],
)
def test_fewer_devices_than_the_host_has_are_a_fault_only_for_a_job_that_was_given_all(environ, details, found):
    result = judged(nvidia_csv("550.120"), environ, fleet=(tracked(16, **NAMED),), **details)
    assert problems(result) == [("device-missing", found)] * bool(found)


@pytest.mark.parametrize("output", [RESET_ON_1, "Failed to initialize NVML: Driver/library version mismatch\n"])
@pytest.mark.parametrize(
    ("visible", "details", "is_stopped"),
    [
        ("", {}, False),
        ("-1", {"needs": Needs(CUDA_13), "in_image": True, "wheels": [NEW_TORCH]}, False),
        ("1", {}, True),
        ("", {"needs": Needs(devices=1)}, True),
        ("", {"fleet": (tracked(maintenance="fans", **NAMED),)}, True),
    ],
)
def test_a_job_that_hides_every_device_is_stopped_for_nothing_about_them(output, visible, details, is_stopped):
    assert bool(judged(output, {CUDA: visible}, **details).stopped_by) == is_stopped


def test_the_gravest_finding_is_the_one_that_stops_the_job():
    result = judged(RESET_ON_1, needs=Needs(devices=4), fleet=(tracked(2, driver="535.183.01", **NAMED),))
    assert [finding.verdict for finding in result.findings[:3]] == ["runner-fault", "mismatch", "drift"]


def test_a_machine_with_no_tool_is_unknown_and_stops_nothing():
    result = judge(Request("runner-x", Needs(CUDA_13, devices=8)), Observed(), {})
    assert (result.verdict, result.stopped_by, result.host) == ("unknown", None, None)


@pytest.mark.parametrize(
    ("declared", "installed", "checked", "is_told"),
    [
        ("cuda 13.0", "cuda 12.4", "cuda 12.4", True),
        ("rocm 12.4", "cuda 12.4", "cuda 12.4", True),
        ("cuda 12.4", "cuda 12.4.1", "cuda 12.4.1", False),
        ("cuda", "cuda 12.4", "cuda 12.4", False),
        ("cuda 12.4", "cuda", "cuda 12.4", False),
    ],
)
def test_what_an_image_holds_wins_over_what_it_is_said_to_hold(declared, installed, checked, is_told):
    needs, toolkit = Needs(parse_software(declared)), parse_software(installed)
    result = judged(nvidia_csv("550.120"), needs=needs, toolkit=toolkit, in_image=True)
    assert (str(result.software), problems(result)) == (checked, [("software-differs", "warn")] * is_told)


@pytest.mark.parametrize(
    ("stated", "named", "declared"),
    [
        ("cuda", "cuda 12.4", "cuda 12.4"),
        ("cuda 13.0", "cuda 12.4", "cuda 13.0"),
        ("rocm", "cuda 12.4", "rocm"),
        ("cuda", None, "cuda"),
        (None, "cuda 12.4", "cuda 12.4"),
    ],
)
def test_what_the_user_states_wins_over_an_images_name(stated, named, declared):
    assert str(declared_software(*(text and parse_software(text) for text in (stated, named)))) == declared


def test_the_needs_are_judged_beside_the_software_unless_that_is_another_vendors():
    output = nvidia_csv("550.120")
    assert problems(judged(output, needs=Needs(CUDA_12, devices=9))) == [("devices", "mismatch")]
    assert problems(judged(output, needs=Needs(CANN_9_1, devices=9))) == [("other-vendor", "mismatch")]


def test_a_runner_file_is_believed_only_where_it_is_the_only_one_and_nothing_can_be_probed():
    assert not judged(nvidia_csv("550.120"), needs=Needs(devices=8), fleet=(tracked(4, **NAMED),)).stopped_by
    fleet = tuple(TrackedHost(Host("other", devices=count), **POOL) for count in (4, 8))
    assert not judge(
        Request("runner-x", Needs(devices=8), fleet=fleet), Observed(Reading(Host("other"))), {}
    ).stopped_by
