import pytest

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound
from ci_matrix.vendors.cuda_require import evaluate, judge_requirements
from ci_matrix.vendors.fit import find_drift, judge_fit, judge_software, same_model
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import VENDORS, parse_software


def judged(software, **host):
    return judge_software(parse_software(software), Host(software.split()[0], **host))


@pytest.mark.parametrize(
    ("release", "driver", "firmware", "verdict"),
    [
        ("1.20.0", "1.18.0", "1.18.0", "mismatch"),
        ("1.20.0", "1.19.1-6f47ddd", "1.19.1", "ok"),
        ("1.20.1", "1.19.2", None, "ok"),
        ("1.20.0", "1.19.0", None, "warn"),
        ("1.18.0", "1.17.1", None, "mismatch"),
        ("1.16.0", None, "1.15.0", "mismatch"),
        ("1.15.1", "1.16.0", None, "mismatch"),
        ("1.21.0", "1.20.1", None, "warn"),
        ("1.22.0", "1.20.1", None, "mismatch"),
        ("1.19.1", "1.22.0", None, "warn"),
        ("1.21.5", "1.21.0", "1.21.0", "ok"),
        ("1.20.0", "1.20.0", "1.18.0-fw-53.1.1-sec-9", "mismatch"),
        ("1.24.1", "1.24.1", "1.21.2", "warn"),
        ("1.24.1", "1.24.1", "1.24.0", "ok"),
        ("1.30.0", "1.30.0", None, "warn"),
        ("2.0.0", "1.24.0", None, "unknown"),
        ("1.20.0", None, None, "unknown"),
    ],
)
def test_gaudi(release, driver, firmware, verdict):
    assert judged(f"gaudi {release}", driver=driver, firmware=firmware).verdict == verdict


def test_gaudi_names_its_evidence_and_the_lowest_version_known_to_work():
    judgement = judged("gaudi 1.20.0", driver="1.18.0")
    assert "field report" in judgement.evidence and "7093" in judgement.evidence
    assert "1.19.1, the lowest version known to work" in judgement.fix


@pytest.mark.parametrize(
    ("release", "driver", "model", "verdict"),
    [
        ("12.4", "550.54.14", "H100", "ok"),
        ("11.8", "610.57.04", "H100", "ok"),
        ("10.2", "550.120", "T4", "ok"),
        ("12.4", "550", "H100", "ok"),
        ("12.8", "550.120", "RTX 4090", "warn"),
        ("13.0", "570.86.15", "NVIDIA H100 80GB HBM3", "warn"),
        ("13.0", "570.86.15", "NVIDIA GeForce RTX 4090", "mismatch"),
        ("12.1", "470.82.01", "RTX 3090", "mismatch"),
        ("13.0", "570.86.15", None, "unknown"),
        ("13.0", "580.95.05", "Tesla V100-SXM2-32GB", "mismatch"),
        ("12.9", "580.95.05", "Tesla V100-SXM2-32GB", "ok"),
        ("12.0", "530.30.02", "Tesla K80", "mismatch"),
        ("13.0", "580.95.05", "Tesla T4", "ok"),
        ("13.9", "640.10", "H100", "unknown"),
        ("14.0", "700.10", "H100", "unknown"),
        ("12", "580.95.05", "H100", "ok"),
        ("12", "535.54.03", "H100", "unknown"),
        ("12.4", None, "H100", "unknown"),
    ],
)
def test_cuda(release, driver, model, verdict):
    assert judged(f"cuda {release}", driver=driver, model=model).verdict == verdict


@pytest.mark.parametrize(
    ("release", "driver", "verdict"),
    [
        ("7.0.2", "6.14.14", "ok"),
        ("6.4", "6.3.6", "mismatch"),  # the module of release 6.0, not ROCm 6.3
        ("6.4", "6.3", "ok"),
        ("7.2", "6.10.5", "mismatch"),
        ("6.1", "30.10.1", "mismatch"),
        ("7.14", "7.1.1.31500000", "ok"),
        ("10.0.0", "6.4", "mismatch"),
        ("11.0", "31.50", "unknown"),
        ("7.0", "6.99.1", "unknown"),
        ("7.0", None, "unknown"),
    ],
)
def test_rocm(release, driver, verdict):
    assert judged(f"rocm {release}", driver=driver).verdict == verdict


def test_xpu_has_only_exact_pins():
    host = Host("xpu", driver="I915_23.10.72")

    def verdicts(bound):
        return [j.verdict for j in judge_fit(Needs(parse_software("xpu 2025.0"), driver=(Bound.parse(bound),)), host)]

    assert verdicts("==I915_23.10.72") == ["unknown"]
    assert verdicts("==I915_24.1") == ["unknown", "mismatch"]
    assert verdicts(">=1.0") == ["unknown", "unknown"]


def test_another_vendors_image_is_a_mismatch():
    assert judge_software(parse_software("cuda"), Host("rocm")).verdict == "mismatch"


def test_the_teams_line_wins():
    rule = TeamRule(parse_software("gaudi 1.20"), (Bound("==", "1.18.*"),), Verdict.OK, "patched", "ci-matrix.yaml:3")
    judgement = judge_software(parse_software("gaudi 1.20.1"), Host("gaudi", driver="1.18.0-ee698fb"), [rule])
    assert judgement.verdict == "ok" and "ci-matrix.yaml:3: patched" in judgement.evidence
    assert judge_software(parse_software("gaudi 1.21"), Host("gaudi", driver="1.18.0"), [rule]).verdict == "mismatch"


@pytest.mark.parametrize(
    ("kind", "wanted", "actual", "answer"),
    [
        ("cuda", "h100", "NVIDIA H100 80GB HBM3", True),
        ("cuda", "NVIDIA H100 80GB HBM3", "H100", True),
        ("cuda", "A100-80GB", "NVIDIA A100-SXM4-80GB", True),
        ("cuda", "RTX4090", "NVIDIA GeForce RTX 4090", True),
        ("cuda", "H20", "NVIDIA H200", False),
        ("cuda", "A10", "NVIDIA A10G", False),
        ("cuda", "RTX 4090", "NVIDIA GeForce ...", None),
        ("gaudi", "Gaudi2", "HL-225", True),
        ("gaudi", "gaudi3", "HL-225", False),
        ("rocm", "MI100", "Arcturus GL-XL [Instinct MI100]", True),
    ],
)
def test_models(kind, wanted, actual, answer):
    assert same_model(kind, wanted, actual) is answer


@pytest.mark.parametrize(
    ("recorded", "live", "verdicts"),
    [
        (Host("gaudi", driver="1.18.0-ee698fb"), Host("gaudi", driver="1.18.0", firmware="1.18.0"), []),
        (Host("gaudi", driver="1.18.0"), Host("gaudi", driver="1.19.1"), ["drift"]),
        (Host("cuda", devices=8), Host("cuda", devices=7), ["runner-fault"]),
        (Host("cuda", devices=4), Host("cuda", devices=8), ["drift"]),
        (Host("rocm", driver="30.10"), Host("rocm", driver="6.14.14"), []),
        (Host("rocm", driver="6.3"), Host("rocm", driver="6.3.6"), ["drift"]),
        (Host("xpu", driver="9FF4"), Host("xpu", driver="9FF5"), ["drift"]),
    ],
)
def test_drift(recorded, live, verdicts):
    assert [judgement.verdict for judgement in find_drift(recorded, live)] == verdicts


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("cuda>=12.4 brand=tesla,driver>=535,driver<536", True),
        ("cuda>=12.4 brand=geforce,driver>=535", False),
        ("driver=535", False),
        ("  CUDA>=12.0,, ", True),
        ("cuda>=12.0 nonsense", True),
        ("cuda>=13,nonsense", False),
        ("arch>=8.0", None),
    ],
)
def test_nvidia_require(text, answer):
    assert evaluate(text, {"cuda": "12.2", "driver": "535.54.03", "arch": None}, ("tesla",)) is answer


def test_the_nvidia_gate_can_be_stricter_than_minor_version_compatibility(samples):
    environment = {"NVIDIA_REQUIRE_CUDA": (samples / "probes/nvidia/env_require_cuda_12.4.txt").read_text()}

    def verdicts(driver, **more):
        return [j.verdict for j in judge_requirements({**environment, **more}, Host("cuda", "H100", driver=driver))]

    assert (verdicts("535.54.03"), verdicts("545.23.08"), verdicts("550.54.14")) == ([], ["mismatch"], [])
    assert verdicts("545.23.08", NVIDIA_DISABLE_REQUIRE="true") == []


@pytest.mark.parametrize("kind", VENDORS)
def test_every_rules_file_is_dated_and_its_examples_are_valid(kind):
    rules = VENDORS[kind].RULES
    assert len(rules.updated) == len("2026-01-01")
    for field in ("driver", "firmware"):
        rules.check_version(field, rules.versions[field]["example"].split(",")[0])
    assert parse_software(rules.versions["software"]["example"].split(",")[0]).kind == kind
