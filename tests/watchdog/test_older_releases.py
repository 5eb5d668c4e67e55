"""Issues and statuses that earlier releases wrote are taken over, and never doubled."""

import json
from datetime import datetime, timedelta

import pytest

from ci_matrix.agent.record import short_hash
from ci_matrix.cli import watchdog
from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound
from ci_matrix.diagnosis.older_findings import facts_in
from ci_matrix.github.model import Issue
from ci_matrix.vendors.fit import find_drift, judge_fit, judge_image_settings
from ci_matrix.vendors.model import Host, Needs, Software, TeamRule
from ci_matrix.watchdog.occurrences import read_marker
from ci_matrix.watchdog.older_releases import converted
from tests.support import github_state
from tests.watchdog.nights import (
    RELEASED,
    add_four_causes,
    ascend_drift,
    asked_for,
    gaudi_mismatch,
    night_of_the_first_release,
    night_of_the_third_release,
    states,
    timed_out,
    with_preflight,
)


def take_over(hub, monkeypatch, release):
    left = json.loads((RELEASED / release / "issues.json").read_text())
    swept_at = datetime.fromisoformat(left["swept_at"])
    monkeypatch.setattr(github_state, "ago", lambda **span: swept_at - timedelta(**span))
    monkeypatch.setattr(watchdog, "now", lambda: swept_at + timedelta(minutes=30))
    hub.issues, hub.statuses = left["issues"], left["statuses"]


@pytest.fixture
def workflows(hub, monkeypatch):
    take_over(hub, monkeypatch, "7a4290c")
    return night_of_the_first_release(hub)


@pytest.fixture
def four_causes(hub, monkeypatch):
    take_over(hub, monkeypatch, "c30ec3d")
    return night_of_the_third_release(hub)


def issue(hub, number):
    return hub.issues[number - 1]


def numbers(hub):
    return {each["title"].rpartition(": ")[2].partition(" /")[0]: each["number"] for each in hub.issues}


def test_each_cause_keeps_one_of_its_issues_and_the_others_point_to_it(hub, workflows):
    number, statuses = numbers(hub), len(hub.statuses)
    hub.sweep()
    assert len(hub.issues) == len(number) == 6 and len(hub.statuses) == statuses + 1
    assert hub.statuses[-1]["description"].startswith("hung, suspected: ")
    still_open = {name for name in number if issue(hub, number[name])["state"] == "open"}
    assert still_open == {"unit", "slow", "cancelled", "silent"}
    assert issue(hub, number["unit"])["title"] == "ci-matrix: runner-fault: runner-x"
    assert "models / tests (2)" in issue(hub, number["unit"])["body"]
    assert f"**Continued in** #{number['unit']}" in issue(hub, number["models"])["body"]
    assert "no longer watched" in issue(hub, number["docs"])["body"]
    hub.sweep()
    assert hub.writes == []


def test_an_issue_is_taken_over_from_behind_a_newer_night(hub, workflows):
    number = numbers(hub)
    workflows["unit"].run(hours_ago=1).job("tests (1)", "failure", annotations=["exit code 1"])
    hub.fail("GET .*/actions/runs/[0-9]+/artifacts", 404)
    hub.sweep()
    assert len(hub.issues) == 6 and "unit / tests (1)" in issue(hub, number["unit"])["body"]


def test_a_recovery_closes_it(hub, workflows):
    number = numbers(hub)
    workflows["slow"].run(hours_ago=1).job()
    workflows["silent"].run(hours_ago=1).job()
    hub.sweep()
    assert [issue(hub, number[name])["state"] for name in ("slow", "silent")] == ["closed", "closed"]
    assert "it has passed since" in issue(hub, number["slow"])["body"] and len(hub.issues) == 6


def test_one_that_a_person_closed_stays_closed_until_it_happens_again(hub, workflows):
    slow = issue(hub, numbers(hub)["slow"])
    slow["state"] = "closed"
    hub.sweep()
    assert (slow["state"], len(hub.issues)) == ("closed", 6)
    timed_out(workflows["slow"], 1)
    hub.sweep()
    assert (slow["state"], len(hub.issues)) == ("open", 6)


def test_a_cancel_that_it_asked_for_is_forced(hub, workflows):
    hub.sweep("--cancel")
    assert (len(asked_for(hub, "/cancel")), len(asked_for(hub, "/force-cancel"))) == (0, 1)


def test_an_issue_whose_run_is_gone_keeps_its_words_and_collects_its_cause(hub, workflows):
    number = numbers(hub)
    hub.runs.clear()
    timed_out(workflows["slow"], 1)
    hub.sweep(code=None)
    assert issue(hub, number["slow"])["body"].count("[`slow / tests`]") == 2
    unit = issue(hub, number["unit"])["body"]
    assert "stopped answering GitHub" in unit and "lost communication" in unit and "models / tests (2)" in unit
    assert not [each for each in hub.issues[6:] if "missed" not in each["title"]]


def test_rows_that_the_first_release_did_not_list_stay_with_those_that_it_did():
    rows = [f"tests ({row})" for row in range(3)]
    stored = {"key": "a", "workflow": 1, "verdict": "stuck-in-queue", "at": 1, "jobs": list(map(short_hash, rows))}
    body = (
        f"<!-- ci-matrix {json.dumps(stored)} -->\r\n"
        "**stuck-in-queue**: no runner with the labels a\\_b, c took the job: it has waited 3h in the queue\r\n"
        "- [`tests (0)`](https://github.example/a/b/actions/runs/7/job/8) on no runner, 1970-01-01 00:00 UTC\r\n"
    )
    found = read_marker(converted(Issue(number=1, body=body), None).body).occurrences
    assert [(each.job, each.job_id) for each in found] == [("tests (0)", 8), *[("tests (...)", None)] * 2]
    assert all(each.labels == ("a_b", "c") and each.may_be_withdrawn for each in found)


def test_an_issue_that_stored_no_facts_is_not_written_until_it_has_news(hub, four_causes):
    assert len(hub.sweep()["jobs"]) == 4 and hub.writes == []


@pytest.mark.parametrize("has_facts", [True, False], ids=["this action", "an older action"])
def test_it_goes_on_collecting_its_cause_and_closes(hub, four_causes, has_facts):
    titles = [each["title"] for each in hub.issues]
    for hours_ago, has_facts_now in ((4, has_facts), (3, True)):
        add_four_causes(four_causes, hours_ago, has_facts=has_facts_now)
        hub.sweep()
        assert [each["title"] for each in hub.issues] == titles and states(hub) == ["open"] * 4
        assert all(f"{github_state.ago(hours=hours_ago):%H:%M} UTC" in each["body"] for each in hub.issues)
    for workflow in four_causes.values():
        workflow.run(hours_ago=1).job(runner="gaudi-3")
    hub.sweep()
    assert states(hub) == ["closed"] * 4


@pytest.mark.parametrize("has_facts", [True, False], ids=["this action", "an older action"])
def test_once_it_is_closed_it_reopens_when_its_cause_returns(hub, four_causes, has_facts):
    for each in hub.issues:
        each["state"] = "closed"
    hub.sweep()
    assert states(hub) == ["closed"] * 4
    add_four_causes(four_causes, 3, has_facts=has_facts)
    hub.sweep()
    assert states(hub) == ["open"] * 4


@pytest.mark.parametrize("has_facts", [True, False], ids=["this action", "an older action"])
def test_it_does_not_collect_other_facts(hub, four_causes, has_facts):
    run = hub.workflow("other").run()
    with_preflight(run, gaudi_mismatch("1.21.0"), "gaudi-1", name="a", has_facts=has_facts)
    with_preflight(
        run, ascend_drift("25.0.rc1"), "npu-1", name="b", has_facts=has_facts, labels=["self-hosted", "ascend"]
    )
    hub.sweep()
    assert states(hub) == ["open"] * 6


def mismatch(host, software=None, team_rules=(), **needs):
    found = judge_fit(Needs(software, **needs), host, team_rules)
    return next(finding for finding in found if finding.verdict is Verdict.MISMATCH)


GAUDI, CUDA_13 = Software("gaudi", "1.20.0"), Software("cuda", "13.0")
A100 = Host("cuda", "A100", 4, "550.90.07")
TEAM_RULE = TeamRule(GAUDI, (Bound("<", "1.19"),), Verdict.MISMATCH, "", "")
REASONS = {  # as c30ec3d worded each finding
    "gaudi 1.20.0 does not fit its driver and firmware 1.18.0": gaudi_mismatch(),
    "gaudi 1.20.0 does not fit its firmware 1.18.0": mismatch(Host("gaudi", firmware="1.18.0"), GAUDI),
    "gaudi 1.20.0 does not fit its version 1.18.0": mismatch(Host("gaudi", driver="1.18.0"), GAUDI, [TEAM_RULE]),
    "it is a cuda machine, and the job's software is gaudi 1.20.0": mismatch(A100, GAUDI),
    "cuda 13.0 needs driver 580 or later, and does not fit its driver 550.90.07; RTX 4090 has no ...": mismatch(
        Host("cuda", "RTX 4090", driver="550.90.07"), CUDA_13
    ),
    "cuda 13.0 needs compute capability 7.5, and its V100 has compute capability 7.0": mismatch(
        Host("cuda", "V100", driver="580.65.06"), CUDA_13
    ),
    "PyTorch's build for rocm 6.2 has no code for its GPU (gfx950)": mismatch(
        Host("rocm", driver="6.2", capability="gfx950"), Software("rocm", "6.2", torch="")
    ),
    "the job needs 8 devices, and it has 4": mismatch(A100, devices=8),
    "the job needs the model H100, and its own is A100": mismatch(A100, model="H100"),
    "the job requires driver >=560, and its own is 550.90.07": mismatch(A100, driver=(Bound(">=", "560"),)),
    "its driver 550.90.07 does not meet the image's NVIDIA_REQUIRE_CUDA (cuda>=12.8, or what else it lists)": (
        judge_image_settings({"NVIDIA_REQUIRE_CUDA": "cuda>=12.8"}, A100)[0]
    ),
    "its driver is 24.1.rc3, and its runner file says 24.1.rc2": ascend_drift(),
    "its number of devices is 4, and its runner file says 2": find_drift(Host("cuda", devices=2), A100)[0],
}


@pytest.mark.parametrize("reason", REASONS)
def test_an_old_reason_gives_the_facts_of_todays_finding(reason):
    finding = REASONS[reason]
    told = [f"gaudi 7: {reason}", f"gaudi 7: {reason} [{finding.rule}]"]
    if finding.verdict is Verdict.MISMATCH:
        told.append(f"by runners/2.yaml, {reason} (the image a/1.20.0/b:2)")
    assert {facts_in(each) for each in told} == {tuple(finding.facts.items())}
    assert facts_in("the driver is too old for the program's CUDA 12.4") == ()
