import pytest

from ci_matrix.vendors.cuda.compatibility import capability_of
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import parse_software, software_of_image
from ci_matrix.vendors.wheels import software_of_wheel
from tests.support.samples import read_table

MODELS = {
    "3.5": ["Tesla K40m", "GeForce GTX TITAN", "GeForce GTX TITAN Black"],
    "5.0": ["GeForce GTX 750 Ti", "Quadro K2200", "Tesla M10"],
    "5.2": ["NVIDIA GeForce GTX TITAN X", "Quadro M6000 24GB", "GRID M60-8Q", "GTX 980 Ti"],
    "6.0": ["Tesla P100-PCIE-16GB", "Quadro GP100"],
    "6.1": ["TITAN X (Pascal)", "NVIDIA TITAN Xp", "Quadro P620", "GeForce GT 1030", "GTX 1080 Ti", "GRID P40-24Q"],
    "7.0": ["GRID V100D-32A", "GRID V100DX-16C", "Tesla V100S-PCIE-32GB", "Tesla PG503-216", "NVIDIA TITAN V"],
    "7.5": ["NVIDIA TITAN RTX", "Quadro RTX 5000", "Quadro RTX 4000", "Tesla T4", "GTX 1660 SUPER", "RTX 2080 Ti"],
    "8.0": ["NVIDIA A100-SXM4-80GB", "NVIDIA A30", "GRID A100D-80C"],
    "8.6": ["NVIDIA A10G", "NVIDIA A40", "NVIDIA RTX A6000", "NVIDIA RTX A4500", "RTX3090"],
    "8.9": ["NVIDIA L4", "NVIDIA L40S", "NVIDIA RTX 5000 Ada Generation", "RTX 4090"],
    "9.0": ["NVIDIA H100 80GB HBM3", "NVIDIA GH200 480GB", "NVIDIA H20"],
    "10.0": ["NVIDIA B200", "NVIDIA GB200"],
    "10.3": ["NVIDIA B300 SXM6 AC"],
    "12.0": ["NVIDIA GeForce RTX 5070 Ti", "NVIDIA RTX PRO 6000 Blackwell Server Edition"],
    "12.1": ["NVIDIA GB10"],
    None: ["NVIDIA Graphics Device"],
}


@pytest.mark.parametrize("capability", MODELS)
def test_a_models_compute_capability(capability):
    assert {model: capability_of(Host("cuda", model)) for model in MODELS[capability]} == dict.fromkeys(
        MODELS[capability], capability
    )


@pytest.mark.parametrize(
    ("release", "capability", "verdict"),
    [
        ("12.4", "12.0", "warn"),
        ("12.8", "12.0", "ok"),
        ("12.8", "12.1", "ok"),
        ("12.8.1", "10.3", "ok"),
        ("11.7", "9.0", "warn"),
        ("11.7", "8.9", "ok"),
        ("10.2", "8.0", "warn"),
        ("10.2", "7.5", "ok"),
        ("12", "12.0", "ok"),
        ("11", "12.0", "warn"),
        ("13.0", "15.0", "unknown"),
        ("13.0", "7.0", "mismatch"),
        ("13.0", "7.5", "ok"),
    ],
)
def test_a_toolkit_on_a_gpu(release, capability, verdict):
    host = Host("cuda", "a name that deceives: V100", driver="580.95.05", capability=capability)
    assert judge_software(parse_software(f"cuda {release}"), host).verdict == verdict


@pytest.mark.parametrize(
    ("version", "model", "verdict", "advice"),
    [
        ("2.5.1+cu124", "RTX 5090", "mismatch", "cuda 12.8"),
        ("2.7.1", "B200", "mismatch", "cuda 12.8"),
        ("2.7.1+cu128", "B200", "ok", ""),
        ("2.6.0", "L4", "ok", ""),
        ("2.10.0+cu128", "V100", "ok", ""),
        ("2.11.0+cu128", "V100", "mismatch", "cuda 12.6"),
        ("+cu128", "V100", "warn", "cuda 12.6"),
        ("2.9.0+cu128", "GTX 1080", "mismatch", "cuda 12.6"),
        ("1.13.1", "H100", "warn", "cuda 11.8"),
    ],
)
def test_a_build_of_pytorch_on_a_gpu(version, model, verdict, advice):
    finding = judge_software(software_of_wheel("torch", version), Host("cuda", model, driver="580.95.05"))
    assert finding.verdict == verdict and advice in finding.fix


def test_a_build_that_may_hold_ptx_is_only_doubted_on_a_later_gpu():
    host = Host("cuda", driver="620.10", capability="15.0")
    assert judge_software(software_of_wheel("torch", "2.14.1"), host).verdict == "warn"


def test_only_pytorchs_own_image_is_known_to_hold_its_build():
    host = Host("cuda", "RTX 5090", driver="580.95.05")
    names = ("docker.io/pytorch/pytorch:2.6.0-cuda12.6-cudnn9-devel", "acme/pytorch:2.6.0-cuda12.6")
    assert [judge_software(software_of_image(name), host).verdict for name in names] == ["mismatch", "warn"]


@pytest.mark.parametrize(
    ("software", "facts", "verdict"),
    [
        (parse_software("rocm 6.4"), {"model": "AMD Instinct MI355X"}, "warn"),
        (parse_software("rocm 6.4"), {"model": "AMD Radeon Graphics", "capability": "gfx950"}, "warn"),
        (parse_software("rocm 7.0"), {"model": "MI350X"}, "ok"),
        (parse_software("rocm 6.2"), {"model": "MI325X"}, "ok"),
        (parse_software("rocm 6.4"), {"model": "RX 9070 XT"}, "ok"),
        (parse_software("rocm 6.4.0"), {"model": "RX 9070 XT"}, "warn"),
        (software_of_wheel("torch", "2.5.1+rocm6.2"), {"model": "RX 9070 XT"}, "mismatch"),
        (software_of_wheel("torch", "2.6.0+rocm6.2.4"), {"model": "RX 9070 XT"}, "warn"),
    ],
)
def test_rocm_on_a_gpu(software, facts, verdict):
    assert judge_software(software, Host("rocm", driver="30.10", **facts)).verdict == verdict


def test_every_labelled_pair_of_versions(samples):
    for row in read_table(samples.parent / "cases/versions.tsv"):
        software = (software_of_image if row["flag"] == "--image" else parse_software)(row["value"])
        host = Host(row["kind"], row["model"], driver=row["driver"], firmware=row["firmware"] or None)
        assert judge_software(software, host).verdict in row["right"].split("|"), row
