"""The vendors' own programs and libraries, with stand-ins only for the hardware beneath them."""

import json
import os
import platform
import subprocess
import sys

import pytest

from ci_matrix.agent.probe import ask_driver, probe, read_usage
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import VENDORS, parse_output
from tests.support import amdgpu
from tests.support.cli import ci_matrix, ci_matrix_process, write_files
from tests.support.software import libcuda
from tests.support.tools import CHECKOUT, TOOLS, run

pytestmark = pytest.mark.system

NVIDIA_SMI = {
    "470.256.02": TOOLS / "debian/nvidia-470/usr/lib/nvidia/tesla-470",
    "535.261.03": TOOLS / "debian/nvidia-535/usr/lib/nvidia/current",
    "550.163.01": TOOLS / "debian/nvidia-550/usr/lib/nvidia/current",
}
LIBCUDA = {
    "the driver's": TOOLS / "debian/nvidia-535/usr/lib/x86_64-linux-gnu/nvidia/current/libcuda.so.1",
    "cuda-compat": TOOLS / "vendors/cuda-compat/libcuda.so.1",
    "the stub": TOOLS / "vendors/targets/x86_64-linux/lib/stubs/libcuda.so",
}
ROCM_SMI = {"5.2": TOOLS / "debian/rocm-5/usr/bin", "7.0": TOOLS / "vendors/bin"}
A100, VBIOS = "NVIDIA A100-SXM4-80GB", "92.00.45.00.03"
# Of NVML's nvmlReturn_t.
NOT_SUPPORTED, NO_PERMISSION, NO_POWER, NOT_LOADED, TIMEOUT, IRQ_ISSUE, NO_FUNCTION = 3, 4, 8, 9, 10, 11, 13
LOST, NEEDS_RESET, BLOCKED, MISMATCH, NOT_READY, UNKNOWN = 15, 16, 17, 18, 27, 999


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    run("gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", CHECKOUT / "tests/support/nvml.c")
    return folder


@pytest.fixture(params=NVIDIA_SMI)
def gpus(request, nvml):
    """The variables of a machine with two healthy GPUs, and one branch's nvidia-smi."""
    path = f"{NVIDIA_SMI[request.param]}:{os.defpath}"
    return {"PATH": path, "LD_LIBRARY_PATH": str(nvml), "DRIVER": request.param, "GPUS": "2"}


def probed(machine, **variables):
    return probe("cuda", environ={**machine, **{name: str(text) for name, text in variables.items()}})


def problems(reading):
    return [(problem.verdict, problem.rule) for problem in reading.problems]


def preflight(folder, machine, *options, **variables):
    result = ci_matrix_process(folder, "preflight", *options, "--format", "json", env={**machine, **variables})
    return result.code, {finding["rule"]: finding for finding in result.json["findings"]}


def test_each_nvidia_smi_gives_all_that_it_knows(gpus):
    reading = probed(gpus)
    capability = None if gpus["DRIVER"].startswith("470") else "8.0"
    assert (reading.host, reading.problems) == (Host("cuda", A100, 2, gpus["DRIVER"], VBIOS, capability), ())
    assert [(device.memory_used, device.memory_total) for device in reading.devices] == [(5, 81559)] * 2


def test_uncorrected_memory_errors_are_seen_on_every_branch(gpus):
    reading = probed(gpus, ECC_ERRORS=3)
    assert [(problem.devices, problem.verdict) for problem in reading.problems] == [(("1",), "warn")]
    assert "uncorrected memory errors" in reading.problems[0].message


@pytest.mark.parametrize("failing", ["every", "memory temperature"])
@pytest.mark.parametrize("error", [UNKNOWN, TIMEOUT, IRQ_ISSUE, NO_POWER, BLOCKED, LOST, NEEDS_RESET, NOT_READY])
def test_a_gpu_that_answers_only_with_errors_is_a_fault(gpus, error, failing):
    reading = probed(gpus, FAILING=failing, ERROR=error)
    assert [(problem.devices, problem.verdict) for problem in reading.problems] == [(("1",), "runner-fault")]
    assert (len(reading.problems), reading.host.model, reading.host.driver) == (1, A100, gpus["DRIVER"])


@pytest.mark.parametrize(
    ("failing", "error", "expected"),
    [
        ("temperature", UNKNOWN, [("warn", "device-warning")]),
        ("memory", TIMEOUT, [("warn", "device-warning")]),
        ("memory temperature ecc mig", NOT_SUPPORTED, []),
        ("memory temperature", NO_PERMISSION, []),  # as in a container that has a slice
        ("every", NO_PERMISSION, [("unknown", "unreadable-output")]),
    ],
)
def test_a_call_that_fails_stops_no_job_by_itself(gpus, failing, error, expected):
    assert problems(probed(gpus, FAILING=failing, ERROR=error)) == expected


@pytest.mark.parametrize(
    ("failing", "error"),
    [
        *(("init", error) for error in (NO_PERMISSION, IRQ_ISSUE, BLOCKED, TIMEOUT, UNKNOWN, NOT_LOADED, MISMATCH)),
        ("init", NO_FUNCTION),
        ("count", UNKNOWN),
        ("handle", UNKNOWN),
    ],
)
def test_a_tool_that_cannot_reach_the_gpus_is_one_fault_probed_or_pasted(gpus, failing, error):
    broken = {**gpus, "FAILING": failing, "ERROR": str(error)}
    said = subprocess.run(
        ["nvidia-smi", "--query-gpu=name", "--format=csv"], env=broken, capture_output=True, text=True
    )
    for reading in (probed(broken), parse_output(said.stdout, "cuda")):
        assert [problem.verdict for problem in reading.problems] == ["runner-fault"], said.stdout


@pytest.mark.parametrize("options", ["-L", "--query-gpu=index,name,driver_version --format=csv,noheader"])
def test_a_dead_gpu_is_a_fault_in_other_output_too(gpus, options):
    broken = {**gpus, "FAILING": "every", "ERROR": str(UNKNOWN)}
    said = subprocess.run(["nvidia-smi", *options.split()], env=broken, capture_output=True, text=True).stdout
    assert [problem.verdict for problem in parse_output(said, "cuda").problems] == ["runner-fault"], said


def test_a_tool_with_no_library_stops_a_job_unless_the_driver_answers(tmp_path, gpus):
    code, found = preflight(tmp_path, gpus, LD_LIBRARY_PATH="")
    assert (code, found["tool-not-starting"]["verdict"]) == (1, "runner-fault")
    code, found = preflight(tmp_path, gpus, LD_LIBRARY_PATH=libcuda(tmp_path / "lib"))
    assert (code, found["tool-not-starting"]["verdict"]) == (0, "warn")


@pytest.mark.parametrize(("visible", "expected"), [("0", (0, "warn")), ("1", (1, "runner-fault"))])
def test_a_broken_gpu_stops_only_the_job_that_sees_it(tmp_path, gpus, visible, expected):
    code, found = preflight(tmp_path, gpus, FAILING="every", ERROR=str(UNKNOWN), CUDA_VISIBLE_DEVICES=visible)
    assert (code, found["device-error"]["verdict"]) == expected


def test_mig(tmp_path, gpus):
    sliced = probed(gpus, GPUS=1, SLICES=2)
    assert (sliced.host.slices, sliced.host.devices, sliced.problems) == (("1g.10gb",) * 2, 1, ())
    assert "2 x 1g.10gb" in preflight(tmp_path, gpus, GPUS="1", SLICES="2")[1]["sliced-devices"]["message"]
    empty = probed(gpus, GPUS=1, SLICES=0)
    assert problems(empty) == [("warn", "device-warning")] and "no instance" in empty.problems[0].message


def test_nvidia_smis_usage(gpus, monkeypatch):
    for name, text in gpus.items():
        monkeypatch.setenv(name, text)
    kind, usages = read_usage(None, 60)
    assert (kind, [(each.utilization, each.power, each.device.memory_used) for each in usages]) == (
        "cuda",
        [(42, 61.5, 5)] * 2,
    )


def test_the_command_that_check_firmware_names_gives_the_versions(tmp_path, gpus):
    write_files(tmp_path, {"runners/a.yaml": "kind: cuda\nlabels: [a100]\n"})
    lacking = ci_matrix(tmp_path, "check-firmware", "a", "--from", "-", stdin=run("nvidia-smi", "-L", env=gpus))
    (command,) = VENDORS["cuda"].rules.version_commands
    assert (lacking.code, f"`{command}`" in " ".join(lacking.out.split())) == (3, True)
    ci_matrix(tmp_path, "check-firmware", "a", "--from", "-", "--update", stdin=run(*command.split(), env=gpus))
    assert f"driver: {gpus['DRIVER']}\nfirmware: {VBIOS}" in (tmp_path / "runners/a.yaml").read_text()


@pytest.mark.parametrize(
    ("library", "visible", "expected"),
    [
        ("the driver's", None, ("runner-fault", "error 100")),
        ("cuda-compat", None, ("runner-fault", "error 100")),
        ("the stub", None, ("warn", "error 34")),
        ("the driver's", "", None),
    ],
)
def test_the_real_libcuda_with_no_device(tmp_path, library, visible, expected):
    (tmp_path / "libcuda.so.1").symlink_to(LIBCUDA[library])
    environ = {"LD_LIBRARY_PATH": str(tmp_path), **({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})}
    answer = ask_driver(parse_output(f"GPU 0: {A100} (UUID: GPU-0)", "cuda"), environ)
    if expected:
        assert answer.problem.verdict == expected[0] and expected[1] in answer.problem.message
        assert str(LIBCUDA[library].resolve()) in answer.problem.evidence
    else:
        assert (answer.problem, answer.devices) == (None, 0)


@pytest.fixture(params=ROCM_SMI)
def on_amd(request, tmp_path):
    """Runs a command on a machine that has one release's rocm-smi, and returns its output."""

    def run_there(*command, module="6.7.0", gpus=2):
        sysfs = amdgpu.write_sysfs(tmp_path / os.urandom(4).hex(), module, gpus)
        environ = {"PATH": f"{ROCM_SMI[request.param]}:{os.defpath}"}
        words = [*amdgpu.over_sysfs(sysfs), *command]
        return subprocess.run(words, env=environ, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout

    return run_there


PREFLIGHT = (sys.executable, "-m", "ci_matrix", "preflight", "--software", "rocm 6.1", "--format", "json")
(_, ROCM_VERSIONS) = VENDORS["rocm"].rules.version_commands


def test_each_rocm_smi_reads_the_same_probed_or_pasted(on_amd):
    report = json.loads(on_amd(*PREFLIGHT))
    assert report["verdict"] == "ok"
    assert [report["host"][name] for name in ("devices", "driver", "firmware")] == [2, "6.7.0", amdgpu.VBIOS]
    for options in ([], ["--json"]):
        assert parse_output(on_amd(*ROCM_VERSIONS.split(), *options), "rocm").host == Host(**report["host"])


def test_the_kernels_release_is_no_drivers_version(on_amd):
    assert platform.release() in on_amd(*ROCM_VERSIONS.split(), module=None)
    report = json.loads(on_amd(*PREFLIGHT, module=None))
    assert (report["verdict"], report["host"].get("driver"), report["host"]["devices"]) == ("unknown", None, 2)


def test_a_module_with_no_gpu_is_a_fault(on_amd):
    report = json.loads(on_amd(*PREFLIGHT, gpus=0))
    assert (report["verdict"], report["findings"][0]["rule"]) == ("runner-fault", "device-missing")


def test_rocm_smis_usage(on_amd):
    program = (
        "from ci_matrix.agent.probe import read_usage\n"
        "for usage in read_usage('rocm', 60)[1]: print(usage.utilization, usage.power, usage.device.memory_used)"
    )
    assert on_amd(sys.executable, "-c", program).splitlines() == [f"42.0 140.0 {amdgpu.USED_MIB}"] * 2
