import json
from dataclasses import replace

import pytest

from ci_matrix.vendors.model import Host
from tests.support import job_logs
from tests.support.cli import ci_matrix, write_files
from tests.support.github_server import GitHubServer
from tests.support.github_state import zipped
from tests.support.records import night, save


def explained(folder, *args, **options):
    return ci_matrix(folder, "explain", *args, "--format", "json", **options).json["jobs"]


def test_a_record_is_compared_with_the_last_good_one_beside_it(tmp_path):
    bad = night(
        2,
        "failed",
        packages={"pytest": "8.4.0", "torch": "2.6.0"},
        settings={"zero_stage": 3},
        job={"commit": "b" * 40},
    )
    paths = save(tmp_path, night(0, driver="1.17.0"), night(1, settings={"zero_stage": 2}), bad, night(3))
    (job,) = explained(tmp_path, paths[2])
    assert [each["subject"] for each in job["differences"]] == [
        "the setting zero_stage",
        "torch",
        "the commit",
        "pytest",
    ]
    assert ci_matrix(tmp_path, "explain", paths[2]).code == 0


def test_a_pull_requests_record_is_no_last_good_run(tmp_path):
    save(tmp_path, night(0, job={"event": "pull_request"}), night(1, "mismatch"))
    assert explained(tmp_path, ".")[0]["last_good"] is None


@pytest.mark.parametrize(("elsewhere", "follows"), [("passed", True), ("failed", False)])
def test_failures_that_follow_one_machine(tmp_path, elsewhere, follows):
    save(tmp_path, night(0, "failed"), night(1, elsewhere, runner="runner-y"), night(2, "failed"))
    assert ("failures follow runner-x" in ci_matrix(tmp_path, "explain", ".").out) is follows


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b'{"schema": 2}', "upgrade ci-matrix"),
        (b"[" * 50_000, "nested too deeply"),
        (b'{"schema": 1, "a": "' + b"x" * 3_000_000 + b'"}', "larger than"),
        (b"not json", "not JSON"),
    ],
    ids=range(4),
)
def test_a_bad_record_is_refused_by_name(tmp_path, data, said):
    result = ci_matrix(write_files(tmp_path, {"r.json": data}), "explain", "r.json")
    assert result.code == 2 and result.err.startswith("r.json: ") and said in result.err


def test_unknown_keys_are_ignored(tmp_path):
    write_files(tmp_path, {"r.json": json.dumps({"schema": 1, "verdict": "passed", "later": [1], "host": 7})})
    assert explained(tmp_path, "r.json")[0]["verdict"] == "passed"


def test_a_run_by_id_url_and_job_url(tmp_path):
    with GitHubServer() as hub:
        workflow = hub.workflow()
        workflow.nights(40)[0].record(night(0))
        run = workflow.run()
        run.job("lint")
        job = run.job("tests", "failure")
        job.record(replace(night(1, "mismatch", release="1.20.0"), host=Host("gaudi", "HL-225", 8, "1.18.0", "1.18.0")))
        for name, count in ((run["id"], 2), (run["html_url"], 2), (job["html_url"] + "?pr=1", 1)):
            jobs = explained(tmp_path, name, env=hub.env)
            assert (len(jobs), jobs[0]["verdict"], jobs[0]["differences"][0]["after"]) == (
                count,
                "mismatch",
                "gaudi 1.20.0",
            )
        assert ci_matrix(tmp_path, "explain", "7", env=hub.env).code == 3 and hub.writes == []


def test_a_run_with_no_records_is_compared_by_what_github_knows(tmp_path):
    with GitHubServer() as hub:
        workflow = hub.workflow()
        workflow.nights(40)
        job = workflow.run(sha="b" * 40).job(
            "tests", "failure", runner="runner-y", log=job_logs.red("GPU has fallen off the bus")
        )
        (found,) = explained(tmp_path, job.run["id"], env=hub.env)
    assert (found["verdict"], [each["kind"] for each in found["differences"]]) == ("runner-fault", ["runner", "commit"])


def test_githubs_zip_of_logs(tmp_path):
    logs = {
        "0_tests.txt": job_logs.red("CUDA driver version is insufficient"),
        "tests/1_Run.txt": b"",
        "1_lint.txt": job_logs.green("fine"),
    }
    write_files(tmp_path, {"logs.zip": zipped(logs)})
    assert [(job["name"], job["verdict"]) for job in explained(tmp_path, "--log", "logs.zip")] == [
        ("tests", "mismatch"),
        ("lint", "passed"),
    ]


def test_a_log_from_stdin_names_its_line(tmp_path):
    result = ci_matrix(
        tmp_path, "explain", "--log", "-", stdin="a\n 40%|## | Watchdog caught collective operation timeout\n"
    )
    assert result.code == 1 and result.out.startswith("-:2: hung: ")
