"""What a job needs of a host, whatever the vendor, and how a host drifts from its runner file."""

from dataclasses import replace

import pytest

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound
from ci_matrix.vendors.fit import find_drift, judge_fit, judge_needs, judge_software, same_model
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import parse_software
from ci_matrix.vendors.wheels import software_of_wheel

H100 = Host("cuda", "NVIDIA H100 80GB HBM3", 8, "550.120", "96.00.11.00.0A")
GAUDI, UNRECORDED = Host("gaudi", driver="1.20.0"), Host("cuda")
TORCH, CUDA_12 = software_of_wheel("torch", "2.6.0+cu124"), parse_software("cuda 12.4")


def found(findings):
    return [(finding.rule, finding.verdict) for finding in findings]


@pytest.mark.parametrize(
    ("software", "host", "rule", "verdict"),
    [
        (CUDA_12, GAUDI, "other-vendor", "mismatch"),
        (TORCH, Host("rocm"), "other-vendor", "mismatch"),
        (TORCH, GAUDI, "unknown-software", "unknown"),
        (TORCH, H100, "cuda-driver", "ok"),
        (None, H100, "unknown-software", "unknown"),
        (parse_software("cuda"), H100, "unknown-software", "unknown"),
        (None, Host("other"), "no-rules", "unknown"),
        (parse_software("other"), Host("other"), "no-rules", "unknown"),
        (TORCH, Host("cuda", "NVIDIA B200", driver="580.95.05"), "cuda-architecture", "mismatch"),
    ],
)
def test_software(software, host, rule, verdict):
    assert found([judge_software(software, host)]) == [(rule, verdict)]


def test_the_other_needs_are_judged_unless_the_vendor_is_wrong():
    assert [f.rule for f in judge_fit(Needs(CUDA_12, 9), H100)] == ["cuda-driver", "devices"]
    assert [f.rule for f in judge_fit(Needs(CUDA_12, 9), GAUDI)] == ["other-vendor"]


@pytest.mark.parametrize(
    ("needs", "host", "findings"),
    [
        (Needs(), H100, []),
        (Needs(), UNRECORDED, []),
        (Needs(devices=8, model="H100", driver=(Bound(">=", "550"),)), H100, []),
        (Needs(devices=9), H100, [("devices", "mismatch")]),
        (Needs(devices=1), UNRECORDED, [("devices", "unknown")]),
        (Needs(model="A100"), H100, [("model", "mismatch")]),
        (Needs(model="A100"), UNRECORDED, [("model", "unknown")]),
        (Needs(driver=(Bound(">=", "560"),)), H100, [("requires", "mismatch")]),
        (Needs(driver=(Bound(">=", "560"),)), UNRECORDED, [("requires", "unknown")]),
        (Needs(firmware=(Bound("==", "96.00.74.00.0D"),)), H100, [("requires", "mismatch")]),
        (Needs(driver=(Bound("==", "1.20.0-abc1234"),)), GAUDI, []),
        (Needs(driver=(Bound(">=", "1"),)), GAUDI, []),
    ],
)
def test_needs(needs, host, findings):
    assert found(judge_needs(needs, host)) == findings


@pytest.mark.parametrize(
    ("kind", "wanted", "actual", "is_same"),
    [
        ("cuda", "RTX 3080 Ti", "NVIDIA GeForce RTX 3080", False),
        ("cuda", "RTX 3080 Ti", "NVIDIA GeForce RTX 3080 ...", None),
        ("cuda", "RTX 3080 Ti", "NVIDIA GeForce RTX 3080 Ti", True),
        ("cuda", "RTX3080Ti", "NVIDIA GeForce RTX 3080 Ti", True),
        ("cuda", "RTX4090", "NVIDIA GeForce RTX 4090 D", True),
        ("cuda", "A100 80GB", "NVIDIA A100-SXM4-80GB", True),
        ("cuda", "a100_80 gb", "NVIDIA A100-SXM4-80GB", True),
        ("cuda", "A100 80G", "NVIDIA A100-SXM4-40GB", False),
        ("cuda", "A100 80GB", "A100", None),
        ("cuda", "A100 80GB", "NVIDIA H100 PCIe", False),
        ("cuda", "H100 80GB", "NVIDIA H100 PCIe", None),
        ("cuda", "80GB", "NVIDIA A100 80GB PCIe", True),
        ("cuda", "NVIDIA", "NVIDIA A100 80GB PCIe", False),
        ("cuda", "H100 SXM", "NVIDIA H100 80GB HBM3", True),
        ("cuda", "H100 SXM5", "NVIDIA H100 PCIe", False),
        ("cuda", "H200 NVL", "NVIDIA H200", None),
        ("cuda", "RTX 4090", "4090", True),
        ("cuda", "RTX 4090", "RTX4090", True),
        ("cuda", "L 40", "NVIDIA L40 48C", True),
        ("cuda", "RTX Ada", "NVIDIA RTX 6000 Ada Generation", True),
        ("rocm", "MI300X", "MI300", None),
        ("rocm", "MI300", "AMD Instinct MI300X", True),
        ("rocm", "MI250X", "MI300", False),
        ("gaudi", "HL-225", "Gaudi 2", True),
        ("cuda", "NVIDIA V100", "Tesla V100-SXM2-16GB", True),
        ("cuda", "A10", "NVIDIA A10G", False),
        ("cuda", "A10", "NVIDIA", False),
        ("cuda", "NVIDIA GeForce ...", "NVIDIA L4", None),
        ("rocm", "MI300X", "AMD Radeon Graphics", None),
        ("xpu", "B580", "Intel(R) Graphics [0xe20b]", None),
        ("gaudi", "gaudi2", "HL-225", True),
        ("cuda", "h100", "NVIDIA H100 80GB HBM3", True),
        ("cuda", "NVIDIA H100 80GB HBM3", "H100", None),
        ("cuda", "A100-80GB", "NVIDIA A100-SXM4-80GB", True),
        ("cuda", "RTX4090", "NVIDIA GeForce RTX 4090", True),
        ("cuda", "H20", "NVIDIA H200", False),
        ("cuda", "RTX 4090", "NVIDIA GeForce ...", None),
        ("cuda", "rtx3080ti", "NVIDIA GeForce RTX 3080 Ti", True),
        ("cuda", "RTX 4070 Ti SUPER", "NVIDIA GeForce RTX 4070 Ti", False),
        ("cuda", "RTX 3080 10GB", "NVIDIA GeForce RTX 3080", None),
        ("rocm", "RX 9070 XT", "AMD Radeon RX 9070", False),
        ("gaudi", "Gaudi2", "HL-225", True),
        ("gaudi", "gaudi3", "HL-225", False),
        ("rocm", "MI100", "Arcturus GL-XL [Instinct MI100]", True),
    ],
)
def test_models(kind, wanted, actual, is_same):
    assert same_model(kind, wanted, actual) is is_same


@pytest.mark.parametrize(
    ("recorded", "live", "verdicts"),
    [
        (H100, H100, []),
        (H100, UNRECORDED, []),
        (UNRECORDED, H100, []),
        (replace(H100, driver="newest"), H100, []),
        (H100, replace(H100, driver="newest"), []),
        (H100, replace(H100, model="NVIDIA Gra..."), []),
        (H100, replace(GAUDI, devices=1), ["drift"]),
        (H100, replace(H100, driver="580.95.05", model="NVIDIA B200"), ["drift", "drift"]),
        (H100, replace(H100, devices=9), ["drift"]),
        (H100, replace(H100, devices=7), ["runner-fault"]),
        (Host("rocm", firmware="30.10"), Host("rocm", firmware="6.14.14"), ["drift"]),
    ],
)
def test_drift(recorded, live, verdicts):
    assert [finding.verdict for finding in find_drift(recorded, live)] == verdicts


@pytest.mark.parametrize(
    ("line", "bound", "software", "host", "applies"),
    [
        ("gaudi 1.21", "1.20", "gaudi 1.21.3", GAUDI, True),
        ("gaudi", "1.20", "gaudi 1.21.3", GAUDI, True),
        ("gaudi 1.21.0", "1.20", "gaudi 1.21", GAUDI, True),
        ("gaudi 1.21", "1.20", "gaudi 1.21.3", Host("gaudi", firmware="1.20.0"), True),
        ("other", "1", "other 1.2", Host("other", driver="2"), True),
        ("ascend 8.1", "24", "ascend 8.1.rc1", Host("ascend", driver="25.2.0"), True),
        ("gaudi 1.21", "1.20", "gaudi 1.21.3", Host("gaudi"), False),
        ("gaudi 1.21", "1.21", "gaudi 1.21.3", GAUDI, False),
        ("gaudi 1.22", "1.20", "gaudi 1.21.3", GAUDI, False),
        ("cuda", "1.20", "gaudi 1.21.3", GAUDI, False),
    ],
)
def test_a_teams_line_applies_only_to_its_software_and_hosts(line, bound, software, host, applies):
    rule = TeamRule(parse_software(line), (Bound(">=", bound),), Verdict.MISMATCH, "seen", "ci-matrix.yaml:3")
    assert (judge_software(parse_software(software), host, [rule]).rule == "team-rule") == applies
