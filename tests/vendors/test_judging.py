import pytest

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound, numbers
from ci_matrix.vendors import gaudi
from ci_matrix.vendors.cuda.compatibility import evaluate, judge_requirements, newest_release_for
from ci_matrix.vendors.fit import find_drift, judge_fit, judge_software
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import VENDORS, parse_software, software_of_image
from ci_matrix.vendors.wheels import software_of_wheel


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
        ("1.15.1", "1.15.0", "1.16.0", "ok"),
        ("1.20.0", "1.20.0", "1.19.1", "ok"),
        ("1.20.0", "1.22.0", "1.19.1", "warn"),
        ("1.22.0", "1.20.0", "1.19.0", "mismatch"),
        ("1.18.0", "1.18.0", None, "ok"),
        ("1.30.0", "1.30.0", None, "warn"),
        ("2.0.0", "1.24.0", None, "unknown"),
        ("1.20.0", None, None, "unknown"),
    ],
)
def test_gaudi(release, driver, firmware, verdict):
    assert judged(f"gaudi {release}", driver=driver, firmware=firmware).verdict == verdict


@pytest.mark.parametrize(
    ("release", "driver", "firmware", "named", "fix"),
    [
        ("1.20.0", "1.17.0", "1.18.0", "its driver 1.17.0", "install driver and firmware 1.19.1,"),
        ("1.21.0", "1.20.1", "1.19.0", "its driver 1.20.1", "install driver and firmware 1.21.0 or"),
        ("1.22.0", None, "1.20.0", "its firmware 1.20.0", "install driver and firmware 1.22.0 or"),
        ("1.19.0", "1.22.0", "1.22.0", "its driver and firmware 1.22.0", "use a 1.22 image"),
    ],
)
def test_gaudi_names_the_part_that_is_off_and_what_to_change(release, driver, firmware, named, fix):
    judgement = judged(f"gaudi {release}", driver=driver, firmware=firmware)
    assert named in judgement.message and judgement.fix.startswith(fix) and "lags" not in judgement.message


def test_a_gaudi_pair_that_works_may_hold_for_its_whole_release(monkeypatch):
    monkeypatch.setattr(gaudi, "_PAIRS", [{"software": "1.23", "host": "1.21", "verdict": "ok", "evidence": "a run"}])
    assert judged("gaudi 1.23.0", driver="1.21.0").verdict == "ok"
    assert "1.21.0, the lowest version known to work" in judged("gaudi 1.23.0", driver="1.20.1").fix


def test_the_gaudi_drivers_that_are_offered_end_where_the_data_does():
    drivers = VENDORS["gaudi"].known_drivers
    assert max(map(numbers, drivers))[:2] == numbers(VENDORS["gaudi"].rules.compatibility["newest_release"])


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
        ("13.0", "470.256.02", "A100", "mismatch"),
        ("13.1", "525.147.05", None, "mismatch"),
        ("13.0", "535.183.01", "A100", "warn"),
        ("12.4", "470.256.02", "A100", "warn"),
        ("12.4.1", "550.54.14", "H100", "ok"),
        ("12.7", "560.35.03", "H100", "warn"),
        ("10.2", "440.33.01", "T4", "unknown"),
        ("14", "700.10", "H100", "unknown"),
    ],
)
def test_cuda(release, driver, model, verdict):
    assert judged(f"cuda {release}", driver=driver, model=model).verdict == verdict


@pytest.mark.parametrize(
    ("release", "driver", "verdict"),
    [
        ("7.0.2", "6.14.14", "ok"),
        ("6.4", "6.3.6", "warn"),  # the module of release 6.0, not ROCm 6.3
        ("6.4", "6.3", "ok"),
        ("7.2", "6.10.5", "warn"),
        ("6.1", "30.10.1", "warn"),
        ("7.14", "7.1.1.31500000", "ok"),
        ("10.0.0", "6.4", "warn"),
        ("7.2", "6.19.14.31400100", "ok"),
        ("6.4", "6.19.14.31400100", "warn"),
        ("7", "30.10", "ok"),
        ("7", "6.4", "unknown"),
        ("7", "6.0", "warn"),
        ("11.0", "31.50", "unknown"),
        ("7.0", "6.99.1", "unknown"),
        ("7.0", "39.10", "unknown"),
        ("7.0", None, "unknown"),
    ],
)
def test_rocm(release, driver, verdict):
    assert judged(f"rocm {release}", driver=driver).verdict == verdict


@pytest.mark.parametrize(
    ("release", "supports", "verdict"),
    [
        ("13.0", "13.0", "ok"),
        ("12.8.1", "13.0", "ok"),
        ("13", "13.0", "ok"),
        ("13.0.2", "13.0", "ok"),
        ("13.2", "13.0", "warn"),
        ("13.0", "12.2", "mismatch"),
    ],
)
def test_the_answer_of_libcuda_settles_forward_compatibility(release, supports, verdict):
    assert judged(f"cuda {release}", driver="535.183.01", model="H100", driver_supports=supports).verdict == verdict


@pytest.mark.parametrize(
    ("software", "host", "said", "fix"),
    [
        ("cuda 13.0", {"driver": "550.54", "model": "RTX 4090"}, "has no forward", "install driver 580.65.06 or"),
        ("cuda 13.0", {"driver": "470.82", "model": "A100"}, "starts at branch 535", "install driver 580.65.06 or"),
        ("cuda 13.0", {"driver": "550.54"}, "not known whether its GPU", "or record `model`"),
        ("cuda 14.0", {"driver_supports": "13.0"}, "does not fit", "the driver that NVIDIA names"),
        ("rocm 7.2", {"driver": "6.10.5"}, "module 6.10.5 (driver release 6.3)", "install driver release 6.4 to"),
        ("rocm 7.2", {"driver": "6.3"}, "its driver 6.3:", "use ROCm 6.1 to 7.0"),
    ],
    ids=range(6),
)
def test_a_finding_gives_its_own_cause_and_fix(software, host, said, fix):
    judgement = judged(software, **host)
    assert said in judgement.message and fix in judgement.fix


@pytest.mark.parametrize(
    ("driver", "release"),
    [("550.40", "12.4"), ("565.57.01", "12.6"), ("620.10", "13.5"), ("999.1", None), ("390.1", None)],
)
def test_the_newest_cuda_of_a_driver(driver, release):
    assert newest_release_for(driver) == release


@pytest.mark.parametrize(
    ("recorded", "live", "is_same"),
    [("6.12.12", "6.12.13", False), ("6.4", "6.12.12", True), ("6.3", "6.12.12", False), ("6.4", "6.99.1", None)],
)
def test_a_rocm_drivers_release_and_its_module(recorded, live, is_same):
    assert VENDORS["rocm"].same_driver(recorded, live) is is_same


def test_only_torchs_own_build_is_known_to_lack_a_newer_amd_gpu():
    host = Host("rocm", "MI355X", driver="30.10")
    builds = (parse_software("rocm 6.3"), software_of_wheel("torch", "2.7.0+rocm6.3"))
    assert [judge_software(software, host).verdict for software in builds] == ["warn", "mismatch"]


def test_xpu_has_only_exact_pins():
    host = Host("xpu", driver="I915_23.10.72")

    def verdicts(bound):
        return [j.verdict for j in judge_fit(Needs(parse_software("xpu 2025.0"), driver=(Bound.parse(bound),)), host)]

    assert verdicts("==I915_23.10.72") == ["unknown"]
    assert verdicts("==I915_24.1") == ["unknown", "mismatch"]
    assert verdicts(">=1.0") == ["unknown", "unknown"]


def test_another_vendors_image_is_a_mismatch():
    assert judge_software(parse_software("cuda"), Host("rocm")).verdict == "mismatch"


@pytest.mark.parametrize(
    ("kind", "verdict"),
    [("rocm", "mismatch"), ("xpu", "mismatch"), ("gaudi", "unknown"), ("ascend", "unknown"), ("other", "unknown")],
)
def test_a_cuda_wheel_of_torch_is_harmless_where_a_plug_in_drives_the_device(kind, verdict):
    assert judge_software(software_of_wheel("torch", "2.7.1"), Host(kind)).verdict == verdict
    assert (
        judge_software(software_of_image("pytorch/pytorch:2.7.1-cuda12.6-cudnn9-devel"), Host(kind)).verdict
        == "mismatch"
    )


def test_the_kind_other_has_no_rules_but_the_teams_own():
    host = Host("other", "TPU v6e", 4, driver="2.1")
    unjudged = judge_software(None, host)
    assert (unjudged.rule, unjudged.verdict, unjudged.level) == ("no-rules", "unknown", "note")
    assert [found.verdict for found in judge_fit(Needs(devices=8, model="v6e"), host)] == ["unknown", "mismatch"]
    rule = TeamRule(parse_software("other 0.4"), (Bound(">=", "2"),), Verdict.OK, "seen", "ci-matrix.yaml:3")
    assert judge_software(parse_software("other 0.4.1"), host, [rule]).verdict == "ok"


def test_the_teams_line_wins():
    rule = TeamRule(parse_software("gaudi 1.20"), (Bound("==", "1.18.*"),), Verdict.OK, "patched", "ci-matrix.yaml:3")
    judgement = judge_software(parse_software("gaudi 1.20.1"), Host("gaudi", driver="1.18.0-ee698fb"), [rule])
    assert judgement.verdict == "ok" and "ci-matrix.yaml:3: patched" in judgement.evidence
    assert judge_software(parse_software("gaudi 1.21"), Host("gaudi", driver="1.18.0"), [rule]).verdict == "mismatch"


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
    rules = VENDORS[kind].rules
    assert len(rules.updated) == len("2026-01-01")
    for field in ("driver", "firmware"):
        rules.check_version(field, rules.versions[field]["example"].split(",")[0])
    assert parse_software(rules.versions["software"]["example"].split(",")[0]).kind == kind
