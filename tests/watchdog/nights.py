"""Ways for a night to go wrong, and short views of what the watchdog made of it."""

from dataclasses import replace
from pathlib import Path

import pytest

from ci_matrix.agent.record import read_record
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.vendors.fit import find_drift, judge_software
from ci_matrix.vendors.model import Host, Software
from tests.support import job_logs
from tests.support.records import MISMATCH, night

RELEASED = Path(__file__).parents[1] / "released"
OVER_HTTP = pytest.mark.parametrize("over_http", [True])
TIMEOUT = "The job has exceeded the maximum execution time of 5h0m0s"
LOST = "The self-hosted runner lost communication with the server."
TEST_FAILURE = job_logs.red("FAILED tests/test_a.py::test_b - assert 1 == 2\n=== 1 failed in 2s ===")
OFF_THE_BUS = job_logs.red("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.")
NO_DEVICE = Finding("device-count", Level.ERROR, Verdict.RUNNER_FAULT, "7 of 8 devices answer", "reseat the card")
CHORE = 'on:\n  schedule: [{cron: "0 0 30 2 *"}]\njobs:\n  tests: {runs-on: ubuntu-latest, steps: [{run: make}]}\n'


def timed_out(workflow, hours_ago=3, name="tests"):
    return workflow.run(hours_ago=hours_ago).job(name, "cancelled", annotations=[TIMEOUT])


def lost_a_device(run, name="tests", runner="runner-x", **more):
    job = run.job(name, "failure", minutes=1, runner=runner, **more)
    job.record(night(1, "runner-fault", preflight=Verdict.RUNNER_FAULT, findings=[NO_DEVICE], runner=runner))
    return job


def mismatched(run, name="tests", release="1.20.0", runner="runner-x"):
    finding = replace(MISMATCH, message=f"gaudi {release} does not fit driver 1.18.0", software=f"gaudi {release}")
    job = run.job(name, "failure", minutes=1, runner=runner)
    job.record(night(1, "mismatch", release=release, findings=[finding], runner=runner))
    return job


def verdicts(report):
    return [job["verdict"] for job in report["jobs"]]


def rules(report):
    return [finding["rule"] for finding in report["findings"]]


def states(hub):
    return [issue["state"] for issue in hub.issues]


def asked_for(hub, ending):
    return [request for request in hub.requests if request.path.endswith(ending)]


def night_of_the_first_release(hub):
    """What release 0.1 swept to write its `issues.json`. Things get their ids in this order, so it must stay."""
    workflows = {name: hub.workflow(name) for name in ("unit", "models", "slow", "docs", "cancelled")}
    for name in ("unit", "models"):
        run = workflows[name].run(hours_ago=5)
        run.job("tests (1)", "failure", annotations=[LOST])
        run.job("tests (2)", "failure", annotations=[LOST])
    timed_out(workflows["slow"], 5)
    timed_out(workflows["docs"], 5).update(labels=["ubuntu-latest"], runner_name="GitHub Actions 4")
    hub.files[workflows["docs"]["path"]] = CHORE
    workflows["cancelled"].nights(40, 40, 40)
    workflows["cancelled"].run(hours_ago=5).job("tests", "in_progress", runner="runner-z")
    workflows["silent"] = hub.workflow("silent")
    workflows["silent"].run(hours_ago=75).job()
    return workflows


def night_of_the_second_release(hub):
    """What b518029 swept to write its `issues.json`. Things get their ids in this order, so it must stay."""
    workflows = {name: hub.workflow(name) for name in ("guarded", "slow")}
    hung = read_record((RELEASED / "b518029/records/hung.json").read_bytes())
    workflows["guarded"].run(hours_ago=5).job("tests", "failure").record(hung)
    timed_out(workflows["slow"], 5)
    return workflows


def with_preflight(run, finding, runner, *, has_facts=True, name="tests", **more):
    """Adds a job whose preflight found this. Without `has_facts`, its record is an older action's."""
    if not has_facts:
        finding = Finding(finding.rule, finding.level, finding.verdict, finding.message, finding.fix, finding.evidence)
    finding = replace(finding, message=f"{runner}: {finding.message}", runner=runner)
    job = run.job(name, "success" if finding.verdict is Verdict.DRIFT else "failure", minutes=1, runner=runner, **more)
    job.record(night(1, finding.verdict, preflight=finding.verdict, findings=[finding], runner=runner))
    return job


def gaudi_mismatch(release="1.20.0"):
    return judge_software(Software("gaudi", release), Host("gaudi", driver="1.18.0", firmware="1.18.0"))


def ascend_drift(driver="24.1.rc3"):
    return find_drift(Host("ascend", driver="24.1.rc2"), Host("ascend", driver=driver))[0]


def add_four_causes(workflows, hours_ago, *, has_facts):
    runs = {name: workflow.run(hours_ago=hours_ago) for name, workflow in workflows.items()}
    with_preflight(runs["mismatch"], gaudi_mismatch(), "gaudi-1", has_facts=has_facts)
    with_preflight(runs["drift"], ascend_drift(), "npu-1", has_facts=has_facts, labels=["self-hosted", "ascend"])
    runs["hung"].job("tests", "cancelled", annotations=[TIMEOUT], runner="gaudi-2")
    lost_a_device(runs["runner-fault"], runner="gaudi-3")


def night_of_the_third_release(hub):
    """What c30ec3d swept to write its `issues.json`. Things get their ids in this order, so it must stay."""
    workflows = {name: hub.workflow(name) for name in ("mismatch", "drift", "hung", "runner-fault")}
    add_four_causes(workflows, 5, has_facts=False)
    return workflows
