"""What a job's record, annotations and summary say of lost tests, and what they must not."""

import shlex

import pytest

from tests.support.action import Job
from tests.support.machines import gaudi
from tests.support.pytests import CRASH, HANG, POISON, PYTEST, outcomes_in, write_suite

pytestmark = pytest.mark.slow

TEST = shlex.join(PYTEST)
SECRET = "k3y-0f-the-realm-77"


def started(folder, **inputs):
    job = Job(folder, gaudi("1.19.1"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    job.preflight(stall_timeout="2s", **inputs)
    return job


def test_the_record_lists_the_lost_tests_and_nothing_that_they_were_given_or_said(tmp_path):
    before = f"""
        @pytest.mark.parametrize("token", [os.environ["TOKEN"]])
        def test_given(token): print(token); {CRASH}
        def test_said(): raise RuntimeError(os.environ["TOKEN"] + ILLEGAL + os.environ["TOKEN"])
    """
    write_suite(tmp_path, HANG, "assert False", POISON, "pass", before=before)
    job = started(tmp_path, resume_tests="true")
    done = job.plain_step(TEST, TOKEN=SECRET)
    record = job.finish("failure")
    (step,) = record.steps
    assert [(lost.id.partition("::")[2], lost.cause) for lost in step.lost_tests] == [
        ("test_given[...]", "crash"),
        ("test_said", "poisoned-device"),
        ("test_0", "hang"),
        ("test_2", "poisoned-device"),
    ]
    assert (done.returncode, step.exit_code, step.verdict, record.verdict) == (1, 1, "hung", "hung")
    assert "Test: test_it.py::test_0" in step.lines
    assert 'facts: {"test": "test_it.py::test_0"}' in done.stdout and "test_said" in job.read("GITHUB_STEP_SUMMARY")
    kept = [path for path in [*tmp_path.glob("temp*/**/*"), tmp_path / "GITHUB_STEP_SUMMARY"] if path.is_file()]
    assert kept and not [path for path in kept if not path.is_symlink() and SECRET.encode() in path.read_bytes()]


def test_a_crash_alone_is_an_ordinary_failure_and_a_step_can_turn_it_on_or_off(tmp_path):
    write_suite(tmp_path, CRASH, "pass")
    job = started(tmp_path)
    job.plain_step(TEST, CI_MATRIX_RESUME_TESTS="true")
    job.run("ci-matrix", "guard", "--resume-tests", "--", *PYTEST)
    job.run("ci-matrix", "guard", "--resume-tests", "--", "touch", "unguarded", CI_MATRIX_GUARD="off")
    job.plain_step(TEST)
    record = job.finish("failure")
    assert [(step.verdict, len(step.lost_tests)) for step in record.steps] == [("failed", 1)] * 2 + [("failed", 0)]
    assert record.verdict == "failed" and (tmp_path / "unguarded").exists()


def test_a_pythonpath_that_a_step_passes_on_keeps_its_meaning(tmp_path):
    (tmp_path / "in_the_working_folder.py").touch()
    (tmp_path / "tests").mkdir()
    write_suite(tmp_path / "tests", "import in_the_working_folder", CRASH, "pass")
    (tmp_path / "tests/run.py").write_text("import pytest; pytest.main(['--junitxml=junit.xml'])")
    job = started(tmp_path, resume_tests="true")
    job.plain_step('echo "PYTHONPATH=$PYTHONPATH:lib" >> "$GITHUB_ENV"')
    job.plain_step(f"{PYTEST[0]} tests/run.py")
    assert [outcome for _, outcome in outcomes_in(tmp_path / "junit.xml")] == ["passed", "failure", "passed"]


def test_a_bad_input_is_refused(tmp_path):
    done = Job(tmp_path).preflight(resume_tests="always")
    assert done.returncode == 1 and "resume-tests" in done.stdout and "neither true nor false" in done.stdout
