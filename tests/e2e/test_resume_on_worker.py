"""`resume-tests` on GitHub's own runner, from the job to the watchdog's cause."""

import sysconfig
from pathlib import Path

import pytest

from ci_matrix.core.formats import read_annotation
from ci_matrix.diagnosis.grouping import group_by_cause
from ci_matrix.diagnosis.judge import judge_record
from ci_matrix.diagnosis.model import Cause, JobResult
from tests.support.machines import GAUDI_IMAGE, gaudi
from tests.support.pytests import CRASH, HANG, POISON, outcomes_in, write_suite
from tests.support.worker import run_job

pytestmark = pytest.mark.system

ACTION = "acme/ci-matrix@v1"
TEST = "python3 -m pytest -p no:cacheprovider --junitxml=out/junit.xml"
UPLOAD = {"if": "always()", "uses": "actions/upload-artifact@v4", "with": {"name": "results", "path": "out"}}


def run_tests(folder, script=TEST, container=None, stall="3s", **options):
    job = {
        **({"container": {"image": container, "volumes": ["/run/packages:/packages:ro"]}} if container else {}),
        "env": {"PYTHONPATH": "/packages" if container else "/run/packages", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        "steps": [
            {"uses": ACTION, "with": {"resume-tests": True, "stall-timeout": stall}},
            {"uses": "actions/checkout@v4"},
            {"name": "tests", "run": script},
            UPLOAD,
            {"if": "always()", "uses": ACTION, "with": {"finish": True}},
        ],
    }
    mounts = {"packages": Path(sysconfig.get_path("purelib"))}
    run = run_job({"jobs": {"test": job}}, project=folder, tools=gaudi("1.19.1"), mounts=mounts, **options)
    assert "results" in run.artifacts, run.log
    (folder / "junit.xml").write_bytes(run.artifacts["results"]["junit.xml"])
    return run, [outcome for _, outcome in outcomes_in(folder / "junit.xml")]


def test_in_a_container_each_trouble_costs_one_test_and_the_hang_is_that_tests(tmp_path):
    write_suite(tmp_path, "pass", CRASH, HANG, POISON, "pass")
    run, outcomes = run_tests(tmp_path, container=GAUDI_IMAGE.format("1.20.0"))
    assert (run.steps["tests"], outcomes) == ("failure", ["passed", *["failure"] * 3, "passed"]), run.log
    assert "3 failed, 2 passed" in run.log and (run.left_running, run.left_in_temp) == ([], [])
    assert [lost.cause for lost in run.record().steps[0].lost_tests] == ["crash", "hang", "poisoned-device"]
    (note,) = (note for note in run.annotations if "hung" in note.get("title", ""))
    causes = [judge_record(run.record()), Cause.of(read_annotation(note["title"], note["message"]))]
    results = [JobResult(name, cause) for name, cause in zip("ab", causes, strict=True)]
    (group,) = set(group_by_cause(results))
    assert group.title == "hung: test_it.py::test_2"


def test_in_a_container_which_hears_no_cancel_the_next_step_finds_the_results(tmp_path):
    write_suite(
        tmp_path, "assert False", "time.sleep(7)", "time.sleep(7); open('waiting', 'w'); time.sleep(99)", "pass"
    )
    run, outcomes = run_tests(tmp_path, container=GAUDI_IMAGE.format("1.20.0"), stall="99s", cancel_at="waiting")
    assert (run.conclusion, outcomes) == ("cancelled", ["failure", "passed", "error", "skipped"]), run.log


def test_a_container_that_a_lost_test_is_attached_to_is_ended_and_no_other(tmp_path):
    image = "example.test/ci:1"
    running = "subprocess.check_output(['docker', 'ps', '--format', '{{.Names}}']).split()"
    hang = f"subprocess.run('docker run --rm --name lost {image} sleep 999'.split())"
    write_suite(tmp_path, hang, f"assert {running} == [b'server']")
    script = f"docker run -d --rm --name server {image} sleep 999; {TEST} || true; docker kill server"
    run, outcomes = run_tests(tmp_path, script, images=[image])
    assert (run.steps["tests"], outcomes) == ("failure", ["failure", "passed"]), run.log
