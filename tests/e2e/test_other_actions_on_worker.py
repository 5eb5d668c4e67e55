"""What upload-artifact's own checks refuse, and actions that a runner cannot start, on GitHub's own runner."""

import json

import pytest

from ci_matrix.diagnosis.logs.first_cause import judge_log
from tests.e2e.test_action_on_worker import CHECKOUT, FINISH, PROJECT, action, workflow
from tests.support.cli import write_files
from tests.support.worker import run_job

pytestmark = pytest.mark.system

ENTERPRISE = {"github": {"server_url": "https://github.acme.test"}}
TRACE = json.dumps({"traceEvents": []})


def errors(run):
    return [line for line in run.log.splitlines() if line.startswith("##[error]")]


def test_a_trace_with_a_time_in_its_name_is_uploaded_and_the_upload_would_have_refused_it():
    train = {"run": f"mkdir 'run 10:30'; echo '{TRACE}' > 'run 10:30/rank0_trace_10:31.json'"}
    own = {
        "name": "own",
        "uses": "actions/upload-artifact@v7",
        "with": {"name": "own", "path": "${{ github.workspace }}"},
    }
    run = run_job(workflow(None, action(profile=True), train, own, FINISH))
    assert run.steps["own"] == "failure" and ["Colon" in error for error in errors(run)][:1] == [True]
    (profile,) = (files for name, files in run.artifacts.items() if name.startswith("ci-matrix.profile."))
    assert list(profile) == ["run-1-run-step-1/run 10-30/rank0_trace_10-31.json"]


def test_on_enterprise_server_the_upload_is_skipped_with_one_note():
    job = workflow(None, action(stall_timeout="2s"), CHECKOUT, {"run": "python3 hang.py"}, FINISH)
    run = run_job(job, project=PROJECT, contexts=ENTERPRISE)
    assert (run.artifacts, run.log.count("Enterprise Server"), "upload-artifact@" in "".join(errors(run))) == (
        {},
        1,
        False,
    )
    assert "Evidence: the folded groups of the job's log" in run.log and "ci-matrix evidence: stacks.txt" in run.log
    assert judge_log([run.log.encode()]).verdict == "hung"


def test_an_upload_of_ours_that_fails_is_not_the_jobs_cause(tmp_path):
    manifest = "inputs: {name: {}, path: {}}\nruns: {using: node20, main: index.js}"
    script = "console.log('::error::Failed to CreateArtifact: Artifact storage quota has been hit.'); process.exit(1)"
    actions = {"actions/upload-artifact": write_files(tmp_path, {"action.yml": manifest, "index.js": script})}
    green, red = (
        run_job(workflow(None, action(), {"run": script}, FINISH), actions=actions)
        for script in ("true", "echo 'the sum is wrong'; exit 3")
    )
    assert (len(errors(green)), judge_log([green.log.encode()]).verdict) == (2, "passed")
    cause = judge_log([red.log.encode()])
    assert cause.verdict == "failed" and "the sum is wrong" in cause.lines and "quota" not in "".join(cause.lines)


def test_an_error_just_after_an_upload_that_worked_still_counts():
    run = run_job(workflow(None, action(), {"uses": "./no-such-action"}))
    assert (run.conclusion, judge_log([run.log.encode()]).verdict) == ("failure", "failed")


def test_a_runner_that_is_too_old_for_the_pinned_upload_is_explained(tmp_path):
    files = {"action.yml": "runs: {using: node24, main: index.js}", "index.js": ""}
    run = run_job(workflow(None, action()), actions={"actions/upload-artifact": write_files(tmp_path, files)})
    assert (run.steps, judge_log([run.log.encode()]).rule) == ({"Set up job": "failure"}, "runner-too-old")
