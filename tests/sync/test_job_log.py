"""What is read from a job's log."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.agent.workflow_commands import host_line
from ci_matrix.sync.job_log import read_log
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import VENDORS, parse_output
from tests.support.job_logs import job_container, stamped, step
from tests.support.machines import amd_static, amd_table, hl_list, hl_table, npu_table, nvidia_csv, nvidia_table

NOISE = "collecting ...\n" * 400
CUDA = "nvidia/cuda:12.4.1-base"


def software(*parts):
    return [(each.origin.value, each.name, each.release) for each in read_log([stamped(*parts)]).software]


@pytest.mark.parametrize(
    ("output", "versions"),
    [
        (nvidia_table("550.90.07"), ("cuda", 2, "550.90.07", None)),
        (nvidia_csv("550.90.07") + nvidia_table("550.90.07", devices=1), ("cuda", 8, "550.90.07", "96.00.11.00.0A")),
        (hl_table("1.19.1") + NOISE + hl_list("1.19.1", ["1.18.0"] * 8), ("gaudi", 8, "1.19.1", "1.18.0")),
        (amd_static("6.14.14"), ("rocm", 2, "6.14.14", "113-A1")),
        (amd_table("6.14.14"), ("rocm", 2, "6.14.14", "00123456")),
        (npu_table("25.5.1"), ("ascend", 4, "25.5.1", None)),
    ],
    ids=range(6),
)
def test_a_vendors_tool_is_found_in_the_middle_of_a_step(output, versions):
    log = stamped(step("make", NOISE + output + NOISE))
    host = read_log(log[start : start + 7] for start in range(0, len(log), 7)).host
    assert (host.kind, host.devices, host.driver, host.firmware) == versions


def test_other_peoples_tool_output_gives_the_same_driver_from_a_log(samples):
    compared = 0
    for path in samples.glob("probes/*/*"):
        text = path.read_text(errors="replace")
        reading = parse_output(text, "")
        if reading and reading.host.driver and not reading.is_faulty:
            log = stamped(step(VENDORS[reading.host.kind].rules.tool, text))
            assert read_log([log]).host.driver == reading.host.driver, path
            compared += 1
    assert compared > 30


def test_what_the_runner_echoes_does_not_count_and_a_steps_own_group_does():
    quoted = f"{nvidia_table('525.89.02')}Successfully installed torch-2.11.0"
    inputs = f"##[group]Run acme/retry@v3\nwith:\n  command: x\n{quoted}\n##[endgroup]"
    own_group = f"##[group]Run the tests\n{nvidia_table('550.90.07')}##[endgroup]"
    seen = read_log([stamped(inputs, step(quoted, own_group))])
    assert (seen.host.driver, seen.software, seen.doubts) == ("550.90.07", (), ())


@pytest.mark.parametrize(("script", "driver"), [("git log -1", None), ("nvidia-smi -q | grep Driver", "535.104.05")])
def test_a_version_with_no_device_counts_only_beside_the_vendors_name(script, driver):
    host = read_log([stamped(step(script, "    Driver Version: 535.104.05"))]).host
    assert (host and host.driver) == driver


def test_a_faulty_machine_is_not_recorded():
    seen = read_log([stamped(nvidia_csv("550.90.07", action="Reboot"))])
    assert (seen.host, seen.doubts) == (None, ("the vendor's tool shows a fault",))


def test_preflights_line_gives_the_host_and_what_is_in_the_container():
    host = Host("gaudi", "HL-225", 8, "1.19.1", "1.18.0")
    line = host_line(host, Software("gaudi", "1.20.0"))
    assert read_log([stamped(line)]).host == host
    assert software(line) == [("toolkit", "", "gaudi 1.20.0")]
    assert software(job_container("acme/ci:main"), line) == [("container", "acme/ci:main", "gaudi 1.20.0")]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (job_container(CUDA, "redis", "nvcr.io/nvidia/tritonserver:25.10-py3"), [("container", CUDA, "cuda 12.4.1")]),
        (f"docker run --rm --gpus all \\\n\t-v /a:/b {CUDA} pytest", [("image", CUDA, "cuda 12.4.1")]),
        ("++ docker run --gpus all acme/ci:main\n+ docker run redis", [("image", "acme/ci:main", None)]),
        ("docker run acme/ci:cuda12.4-52b65ca8de1", [("image", "acme/ci:cuda12.4-*", "cuda 12.4")]),
        (f"Unable to find image '{CUDA}' locally", [("image", CUDA, "cuda 12.4.1")]),
        (f"Status: Image is up to date for {CUDA}", [("pulled-image", CUDA, "cuda 12.4.1")]),
        (f"try: docker run {CUDA}\ndocker run --gpus all 'unclosed", []),
    ],
    ids=range(7),
)
def test_images(output, expected):
    assert software(output) == expected


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (
            "\x1b[0mSuccessfully installed a-1.0 torch-2.6.0+rocm6.2.4 torchvision-0.21.0",
            {"torch==2.6.0+rocm6.2.4": "rocm 6.2.4"},
        ),
        ("Successfully installed cuda-python-13.0.0 torch-2.8.0 vllm-0.10.2", {"torch==2.8.0": "cuda 12.8"}),
        ("Successfully installed nvidia-cuda-runtime-14.1.3 torch-9.0.0", {"torch==9.0.0": "cuda 14.1"}),
        ("Successfully installed onnxruntime_gpu-1.27.0 torch-2.8.0+cpu", {"onnxruntime-gpu==1.27.0": "cuda 13"}),
        (
            "Successfully installed tensorflow-2.18.0 nvidia-cuda-runtime-cu12-12.5.82",
            {"nvidia-cuda-runtime-cu12==12.5.82": "cuda 12.5"},
        ),
        ("Successfully installed torch-2.11.0\nSuccessfully installed torch-2.11.0+cpu", {}),
        ("Successfully installed torch-2.11.0\n  Successfully uninstalled torch-2.11.0", {}),
        ("    Successfully installed torch-2.11.0\nWould install torch-2.11.0\ntorch==2.11.0", {}),
        ("Requirement already satisfied: torch>=2 in ./v (from a) (2.7.1+cu118)", {"torch==2.7.1+cu118": "cuda 11.8"}),
        (" - torch==2.11.0\n + torch==2.6.0+cu126 (from file:///t.whl)", {"torch==2.6.0+cu126": "cuda 12.6"}),
        ("Package Version\n------- -------\nnumpy   2.1.0\ntorch   2.5.1+cu121", {"torch==2.5.1+cu121": "cuda 12.1"}),
        ("torch 2.11.0", {}),
        ("  cuda-version       conda-forge/noarch::cuda-version-12.6-h7_3 ", {"cuda-version==12.6": "cuda 12.6"}),
        ("  cuda-version          12.6-h7_3 --> 13.0-hc_3 ", {"cuda-version==13.0": "cuda 13.0"}),
        ("  + cuda-version     12.6  h7_3  conda-forge     21kB", {"cuda-version==12.6": "cuda 12.6"}),
        (
            "# Name  Version  Build  Channel\npytorch  2.5.1  py3.11_cuda11.8_cudnn9_0  pytorch\n\n"
            "Requirement already satisfied: torch in /opt/conda (2.5.1)",
            {"pytorch==2.5.1": "cuda 11.8"},
        ),
        ("#9 41.2 Successfully installed torch-2.11.0", {}),
        (nvidia_table("550.90.07") + "#9 41.2 Successfully installed torch-2.11.0", {}),
        ("#9 41.2 Successfully installed torch-2.11.0\n" + nvidia_table("550.90.07"), {"torch==2.11.0": "cuda 13.0"}),
        ("[pip3] torch==2.12.0.dev20260304+cu130", {"torch==2.12.0.dev+cu130": "cuda 13.0"}),
    ],
    ids=range(20),
)
def test_wheels(output, expected):
    assert {name: release for _, name, release in software(step("make", output))} == expected


PIECES = [
    "Successfully installed ",
    "torch-",
    "2.",
    "9" * 30,
    "+cu1",
    " ",
    "\n",
    "docker run ",
    "--gpus all ",
    "\\",
    "'",
]
PIECES += [
    "ci-matrix host: ",
    '{"kind": "cuda", "driver": ',
    "[",
    "}",
    "\0",
    "##[group]Run ",
    "Driver Version: ",
    " + a==",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=25))
def test_any_text_is_read(pieces):
    assert read_log(["".join(pieces).encode(errors="replace")]).doubts is not None


def test_memory_does_not_grow_with_a_log_or_a_line():
    tracemalloc.start()
    read_log(b"driver " * 10_000 for _ in range(500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
