"""A mismatch or a drift says in fields what it compared, since issues are keyed on that."""

import pytest

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.formats import as_annotation, as_text, read_annotation, read_finding
from ci_matrix.core.versions import Bound
from ci_matrix.vendors.fit import find_drift, judge_fit, judge_image_settings
from ci_matrix.vendors.model import Host, Needs, Software, TeamRule

GAUDI = Software("gaudi", "1.20.0")


def mismatch(needs, host, team_rules=()):
    (found,) = (finding for finding in judge_fit(needs, host, team_rules) if finding.verdict is Verdict.MISMATCH)
    return found


@pytest.mark.parametrize(
    ("software", "host", "subject", "actual"),
    [
        (GAUDI, Host("gaudi", driver="1.18.0-ee698fb", firmware="1.18.0"), "driver", "1.18.0"),
        (GAUDI, Host("gaudi", firmware="1.18.0"), "firmware", "1.18.0"),
        (GAUDI, Host("gaudi", driver="1.20.0", firmware="1.18.0"), "firmware", "1.18.0"),
        (GAUDI, Host("cuda", driver="550.90.07"), "kind", "cuda"),
        (Software("cuda", "13.0"), Host("cuda", "RTX 4090", driver="550.90.07"), "driver", "550.90.07"),
        (Software("cuda", "13.0"), Host("cuda", "V100", driver="580.65.06"), "capability", "7.0"),
        (Software("rocm", "6.2", torch=""), Host("rocm", driver="6.2", capability="gfx950"), "capability", "gfx950"),
    ],
)
def test_software_that_does_not_fit(software, host, subject, actual):
    assert mismatch(Needs(software), host).facts == {"software": str(software), "subject": subject, "actual": actual}


@pytest.mark.parametrize(
    ("needs", "facts"),
    [
        (Needs(devices=8), ("devices", "8", "4")),
        (Needs(model="H100"), ("model", "H100", "A100")),
        (Needs(driver=(Bound(">=", "560"),)), ("driver", ">=560", "550.90.07")),
    ],
)
def test_a_need_that_is_not_met(needs, facts):
    found = mismatch(needs, Host("cuda", "A100", 4, "550.90.07"))
    assert (found.subject, found.expected, found.actual) == facts


def test_a_teams_rule_and_the_vendors_tell_of_the_same_facts():
    host, rule = Host("gaudi", driver="1.18.0"), TeamRule(GAUDI, (Bound("<", "1.19"),), Verdict.MISMATCH, "", "")
    assert mismatch(Needs(GAUDI), host, [rule]).facts == mismatch(Needs(GAUDI), host).facts


def test_an_image_that_the_container_runtime_refuses():
    (found,) = judge_image_settings({"NVIDIA_REQUIRE_CUDA": "cuda>=12.8"}, Host("cuda", driver="550.90.07"))
    assert found.facts == {"subject": "driver", "expected": "cuda>=12.8", "actual": "550.90.07"}


def test_drifts_between_versions_that_are_not_numbers_differ():
    recorded = Host("ascend", driver="24.1.rc2")
    (one,), (other,) = (find_drift(recorded, Host("ascend", driver=driver)) for driver in ("24.1.rc3", "25.0.rc1.1"))
    assert one.facts == {"subject": "driver", "expected": "24.1.rc2", "actual": "24.1.rc3"} != other.facts


def test_the_facts_come_back_from_an_annotation_and_from_a_log():
    found = mismatch(Needs(GAUDI), Host("gaudi", driver="1.18.0")).on_runner("hpu: 7")
    text = as_annotation(found, with_facts=True).split("::", 2)[2].replace("%0A", "\n")
    annotated = read_annotation("ci-matrix: mismatch (gaudi-release)", text)
    lines = [line.strip() for line in as_text(found, with_facts=True).split("\n")]
    logged = read_finding("preflight-mismatch", Verdict.MISMATCH, lines)
    assert annotated.facts == logged.facts == found.facts
    assert (annotated.rule, annotated.message, annotated.fix) == (found.rule, found.message, found.fix)
    assert "facts" not in as_text(found) + as_annotation(found)


@pytest.mark.parametrize("text", ["", "[1]", "{", "[" * 5000, '{"actual": 7, "rule": "x"}'])
def test_facts_that_a_job_made_up_are_dropped(text):
    assert read_finding("r", Verdict.DRIFT, ["m", f"facts: {text}"]) == Finding.of("r", Verdict.DRIFT, "m")
