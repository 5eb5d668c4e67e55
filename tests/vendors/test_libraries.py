"""What an installed library says of itself. The libraries are real ELF files, built here by gcc."""

import struct
import subprocess

import pytest

from ci_matrix.agent.pythons import judge_wheels
from ci_matrix.vendors.cuda.libraries import read_library
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.wheels import installed_wheels

pytestmark = pytest.mark.system


def container(*names):
    entries = b""
    for name in names:
        form, _, number = name.partition("_")
        flags = 0x100000 if number.endswith("a") else 0
        entries += (
            struct.pack("<H2xIQ12xI8xQ16x", 2 if form == "sm" else 1, 64, 4, int(number.rstrip("a")), flags) + b"code"
        )
    whole = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entries)) + entries
    return whole + bytes(-len(whole) % 8)


def build(path, fatbin, needs="libcudart.so.13"):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = f'__attribute__((section(".nv_fatbin"))) const char code[] = {{{",".join(map(str, fatbin))}}};'
    gcc, runtime = ["gcc", "-shared", "-xc", "-", "-xnone"], path.with_name("runtime")
    subprocess.run([*gcc, f"-Wl,-soname,{needs}", "-o", runtime], input=b"int a;", check=True)
    subprocess.run([*gcc, "-Wl,--no-as-needed", runtime, "-o", path], input=source.encode(), check=True)
    return path


def verdicts(site, capability, supports="13.0"):
    host = Host("cuda", "a GPU", driver="580.65.06", capability=capability, driver_supports=supports)
    return {
        wheel.name: str(found.verdict) for wheel, found in judge_wheels(installed_wheels([str(site)]), host, (), True)
    }


def test_a_library_names_its_cuda_and_the_code_of_all_its_source_files(tmp_path):
    path = build(tmp_path / "a.so", container("sm_80") + container("sm_90a", "compute_80"), "libcudart-1a2b.so.12")
    assert (read_library(path).release, read_library(path).code) == ("12", ("compute_80", "sm_80", "sm_90a"))
    assert read_library(path, containers=1).code == ("sm_80",)


@pytest.mark.parametrize(
    ("code", "capability", "verdict"),
    [
        ("sm_70", "7.0", "ok"),  # which the tables deny for CUDA 13
        ("sm_80", "8.9", "ok"),
        ("sm_86", "8.0", "mismatch"),
        ("sm_90", "10.0", "mismatch"),
        ("compute_90", "10.0", "ok"),
        ("compute_90a", "10.0", "mismatch"),
        ("sm_100a", "10.3", "mismatch"),
    ],
)
def test_torch_is_judged_by_its_own_code_in_place_of_the_tables(tmp_path, code, capability, verdict):
    (tmp_path / "torch-2.14.1.dist-info").mkdir()
    build(tmp_path / "torch/lib/libtorch_cuda.so", container(code))
    (tmp_path / "torch/version.py").write_text("__version__ = '2.14.1+cu130'\n")
    assert verdicts(tmp_path, capability) == {"torch": verdict}


def test_a_package_whose_name_tells_nothing_is_judged_by_what_it_links_to(tmp_path):
    (tmp_path / "onnxruntime_gpu-9.0.dist-info").mkdir()
    build(tmp_path / "onnxruntime/capi/libonnxruntime_providers_cuda.so", container("sm_90"))
    assert verdicts(tmp_path, "9.0") == {"onnxruntime-gpu": "ok"}
    assert verdicts(tmp_path, "9.0", supports="12.4") == {"onnxruntime-gpu": "mismatch"}


def test_a_library_that_is_damaged_or_has_an_unknown_part_claims_no_list_of_code(tmp_path):
    path = build(tmp_path / "a.so", container("sm_80") + b"something else, which may hold more")
    assert (read_library(path).release, read_library(path).code) == ("13", None)
    whole = path.read_bytes()
    for damaged in (b"", b"text", whole[:100], whole[:-100], whole[:40] + b"\xff" * 8 + whole[48:]):
        path.write_bytes(damaged)
        assert read_library(path) is None
