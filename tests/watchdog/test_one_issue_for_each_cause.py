import pytest

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.formats import as_annotation
from tests.support.cli import write_files
from tests.support.github_state import ago
from tests.watchdog.nights import (
    LOST,
    OFF_THE_BUS,
    TIMEOUT,
    ascend_drift,
    gaudi_mismatch,
    lost_a_device,
    mismatched,
    rules,
    states,
    timed_out,
    with_preflight,
)


def runs(hub, count):
    return [hub.workflow(f"w{number}").run() for number in range(count)]


def titles(hub):
    return sorted(issue["title"].removeprefix("ci-matrix: ") for issue in hub.issues)


def test_a_dead_runner_is_one_issue_whatever_it_broke(hub):
    first, second, third = runs(hub, 3)
    lost_a_device(first)
    second.job("train", "failure", log=OFF_THE_BUS)
    third.job("lint", "failure", annotations=[LOST])
    hub.sweep()
    assert titles(hub) == ["runner-fault: runner-x"]
    assert all(job in hub.issues[0]["body"] for job in ("w0 / tests", "w1 / train", "w2 / lint"))


def test_two_broken_runners_are_two_issues_until_a_third_shows_that_it_is_the_pool(hub):
    for number, run in enumerate(runs(hub, 2)):
        lost_a_device(run, runner=f"runner-{number}")
    hub.sweep()
    assert titles(hub) == ["runner-fault: runner-0", "runner-fault: runner-1"]
    lost_a_device(hub.workflow("third").run(), runner="runner-2")
    hub.sweep()
    assert states(hub) == ["open", "closed"] and "several runners of [gaudi2]" in hub.issues[0]["title"]
    assert "**Continued in** #1" in hub.issues[1]["body"]


def test_a_hang_whose_test_pytest_has_named_is_that_tests_issue(hub):
    def hung(run, name, test):
        finding = Finding.of("stall-timeout", Verdict.HUNG, f"{test}: no progress", test=test)
        with_preflight(run, finding, "runner-x", name=name)

    first, second = runs(hub, 2)
    hung(first, "tests (1)", "test_a.py::test_ring[fp16]")
    hung(first, "tests (2)", "test_b.py::test_load")
    hung(second, "other", "test_a.py::test_ring[bf16]")
    for _ in range(2):
        hub.sweep()
        assert titles(hub) == ["hung: test_a.py::test_ring", "hung: test_b.py::test_load"]


def test_a_pools_outage_is_one_issue(hub):
    first, second, *others = runs(hub, 12)
    first.job("tests", "failure", minutes=1, annotations=[LOST])
    second.job("tests", "queued", labels=["self-hosted", "Linux", "GAUDI2", "large"])
    for run in others:
        run.job("tests", "queued")
    hub.sweep()
    assert len(hub.issues) == 1 and "the runners of [gaudi2]" in hub.issues[0]["title"]
    assert hub.issues[0]["body"].count(" / tests`]") == 12


def test_an_outage_ends_when_its_jobs_have_started(hub):
    jobs = [run.job("tests", "queued") for run in runs(hub, 2)]
    hub.sweep()
    jobs[0].become("in_progress")
    hub.sweep()
    assert states(hub) == ["open"]
    jobs[1].become("failure")
    hub.sweep()
    assert states(hub) == ["closed"]


def test_two_pools_are_two_issues(hub):
    (run,) = runs(hub, 1)
    run.job("tests (a)", "queued", labels=["self-hosted", "a100"])
    run.job("tests (b)", "queued", labels=["self-hosted", "h100"])
    hub.sweep()
    assert titles(hub) == [f"stuck-in-queue: the runners of [{pool}] (suspected)" for pool in ("a100", "h100")]


def test_one_image_against_one_host_version_is_one_issue(hub):
    *same, other = runs(hub, 4)
    for number, run in enumerate(same):
        mismatched(run, f"job-{number}", runner=f"runner-{number}")
    mismatched(other, release="1.21.0")
    hub.sweep()
    assert titles(hub) == [f"mismatch: gaudi {release} does not fit driver 1.18.0" for release in ("1.20.0", "1.21.0")]


def test_two_unlike_drifts_of_one_pool_are_two_issues_though_their_versions_are_not_numbers(hub):
    for run, driver in zip(runs(hub, 3), ("24.1.rc3", "25.0.rc1", "24.1.rc3"), strict=True):
        with_preflight(run, ascend_drift(driver), f"npu-{run['id']}")
    hub.sweep()
    assert sorted(issue["body"].count(" / tests`]") for issue in hub.issues) == [1, 2]


def test_a_mismatch_is_one_issue_whether_a_record_an_annotation_or_a_runner_file_tells(hub, tmp_path):
    recorded, annotated = runs(hub, 2)
    with_preflight(recorded, gaudi_mismatch(), "gaudi-1")
    text = as_annotation(gaudi_mismatch().on_runner("gaudi-2"), with_facts=True).split("::", 2)[2].replace("%0A", "\n")
    note = {"annotation_level": "failure", "title": "ci-matrix: mismatch (gaudi-release)", "message": text}
    annotated.job("tests", "failure", runner="gaudi-2", labels=["self-hosted", "hooked"], annotations=[note])
    plain = hub.workflow("plain")
    hub.files[plain["path"]] += "    container: vault.habana.ai/gaudi-docker/1.20.0/ubuntu22.04/habanalabs/pytorch:1\n"
    write_files(tmp_path, {"runners/gaudi-3.yaml": "kind: gaudi\nlabels: [gaudi2]\nfirmware: 1.18.0\n"})
    plain.run().job("tests", "failure", runner="gaudi-3")
    hub.sweep()
    assert [issue["body"].count(" / tests`]") for issue in hub.issues] == [3]


@pytest.mark.parametrize(("release", "pool", "issues"), [("1.20.0", "other", 1), ("1.21.0", "gaudi2", 2)])
def test_mismatches_of_an_older_action_are_grouped_by_their_facts_too(hub, release, pool, issues):
    first, second = runs(hub, 2)
    with_preflight(first, gaudi_mismatch(), "gaudi-1", has_facts=False)
    with_preflight(second, gaudi_mismatch(release), "gaudi-2", has_facts=False, labels=["self-hosted", pool])
    hub.sweep()
    assert len(hub.issues) == issues
    with_preflight(hub.workflow("updated").run(), gaudi_mismatch(), "gaudi-1")
    hub.sweep()
    assert states(hub) == ["open"] * issues


def test_unlike_causes_in_one_matrix_get_an_issue_each(hub):
    (run,) = runs(hub, 1)
    mismatched(run, "tests (1)")
    mismatched(run, "tests (2)", release="1.21.0")
    lost_a_device(run, "tests (3)", runner="runner-y")
    run.job("tests (4)", "cancelled", minutes=170, annotations=[TIMEOUT])
    run.job("tests (5)", "cancelled", minutes=170, annotations=[TIMEOUT])
    hub.sweep()
    assert [title.partition(":")[0] for title in titles(hub)] == ["hung", "mismatch", "mismatch", "runner-fault"]


def test_an_issue_shows_its_nights(hub):
    workflow = hub.workflow(cron="0 0 30 2 *", updated_at=ago(days=1).isoformat())
    for hours in (75, 51, 3):
        timed_out(workflow, hours)
        hub.sweep()
    assert f"{ago(hours=75):%F}, {ago(hours=51):%F}, {ago(hours=3):%F}" in hub.issues[0]["body"]
    assert len(hub.issues) == 1


def test_schedules_that_stop_together_are_one_issue(hub):
    for number in range(3):
        hub.workflow(f"w{number}").run(hours_ago=75).job()
    hub.sweep()
    assert titles(hub) == ["missed: several workflows"]
    hub.sweep()
    assert hub.writes == []


def test_causes_beyond_twenty_share_the_last_issue(hub):
    hub.check_replies = False
    for number in range(23):
        timed_out(hub.workflow(f"w{number}"))
    assert "too-many-issues" in rules(hub.sweep())
    assert len(hub.issues) == 20 and hub.issues[-1]["body"].count(" / tests`]") == 4
    hub.sweep()
    assert hub.writes == []


def test_a_title_that_a_person_gave_stays(hub):
    workflow = hub.workflow()
    timed_out(workflow, 5)
    hub.sweep()
    hub.issues[0].update(title="NCCL again", labels=[], body=hub.issues[0]["body"].replace("\n", "\r\n"))
    timed_out(workflow, 2)
    hub.sweep()
    assert [issue["title"] for issue in hub.issues] == ["NCCL again"]


def test_an_issue_is_not_closed_before_its_jobs_have_arrived_in_the_other(hub):
    hub.workflow("large").run().job("tests", "queued", labels=["self-hosted", "a100", "large"])
    hub.sweep()
    narrow = hub.issues.pop()
    small = hub.workflow("small").run().job("tests", "queued", labels=["self-hosted", "a100"])
    hub.settings("exclude: [large.yml]")
    hub.sweep()
    hub.issues.append(narrow | {"number": 2})
    hub.settings("")
    hub.fail("PATCH .*/issues/1", 502, times=1)
    hub.sweep(code=3)
    assert states(hub) == ["open", "open"]
    hub.sweep()
    assert states(hub) == ["open", "closed"] and small["html_url"] in hub.issues[0]["body"]
