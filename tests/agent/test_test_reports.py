"""The tests and the numbers that a job's record holds. Runs on Python 3.8."""

import subprocess
import sys

import pytest

from ci_matrix.agent.record import Record, dump_record, read_record
from ci_matrix.core.test_results import TestResults, combined
from ci_matrix.core.test_summaries import Counts
from tests.support.action import Job

PYTEST = f"{sys.executable} -m pytest -p no:cacheprovider"
SECRET = "hunter2-x9Qv"
SUITE = """\
import os, pytest
from zoo import MODELS

@pytest.mark.parametrize("key", [os.environ["KEY"], "fp16"])
def test_login(key):
    assert key == "fp16", "the server said: PRIVATE WORDS"

@pytest.mark.parametrize("word", [os.environ["KEY"][::-1] * 2])
def test_derived(word): pass

class TestZoo:
    @pytest.mark.parametrize("model", MODELS)
    def test_load(self, model): pass

@pytest.mark.skip(reason="PRIVATE WORDS")
def test_later(): pass
"""


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    job.preflight()
    return job


def outcomes(record):
    return {test: outcome for test, outcome, _ in record.tests}


def junit(*cases):
    return f"<testsuites><testsuite name='unit'>{''.join(cases)}</testsuite></testsuites>"


def case(name, inside="", scope="Math"):
    return f"<testcase classname='{scope}' name='{name}' time='0.25'>{inside}</testcase>"


def writing(xml, name="junit.xml"):
    return f"cat > {name} <<'END'\n{xml}\nEND\n"


@pytest.mark.parametrize("source", ["--junitxml=../out/junit.xml", "plug-in", "--junitxml=both.xml"])
def test_ids_outcomes_and_times_are_kept_and_no_message_or_value(job, source):
    (job.folder / "project/tests").mkdir(parents=True)
    (job.folder / "project/tests/test_a.py").write_text(SUITE)
    (job.folder / "project/tests/zoo.py").write_text("MODELS = ['Qwen/Qwen2.5-7B-Instruct']")
    flag, resumes = source.replace("plug-in", ""), str("out" not in source).lower()
    job.plain_step(f"cd project; {PYTEST} {flag}", KEY=SECRET, CI_MATRIX_RESUME_TESTS=resumes)
    record = job.finish("failure")
    assert outcomes(record) == {
        "tests/test_a.py::test_login[...]": "failed",
        "tests/test_a.py::test_login[fp16]": "passed",
        "tests/test_a.py::test_derived[...]": "passed",
        "tests/test_a.py::TestZoo::test_load[Qwen/Qwen2.5-7B-Instruct]": "passed",
        "tests/test_a.py::test_later": "skipped",
    }
    assert all(0 <= seconds < 30 for _, _, seconds in record.tests) and record.steps[0].tests == Counts(3, 1, 1)
    summary = job.read("GITHUB_STEP_SUMMARY")
    assert "Tests: 1 failed, 3 passed, 1 skipped" in summary and "- `tests/test_a.py::test_login[...]`" in summary
    assert not any(text in job.uploaded() + summary for text in (SECRET, SECRET[::-1], "PRIVATE WORDS"))


def test_any_frameworks_report_is_read(job):
    cases = [
        case("adds"),
        case("divides", "<failure message='PRIVATE'>PRIVATE</failure><system-out>PRIVATE</system-out>"),
        case("races", "<flakyFailure/>"),
        "<testcase classname='Math' name='DISABLED_sqrt' status='notrun' time='x'/>",
        case("gemm_fp8", "<error/>", scope="gemm_fp8"),
        case(f"TestLogin/{SECRET}", scope="example.com/auth"),
        case("logs in [pasted-into-the-script]"),
    ]
    (job.folder / "cases").write_text(junit(*cases))
    job.plain_step(
        ": --token pasted-into-the-script; mkdir -p a/b; cp cases a/b/r.xml; echo '<a/>' > pom.xml", KEY=SECRET
    )
    assert outcomes(job.finish()) == {
        "Math.adds": "passed",
        "Math.divides": "failed",
        "Math.races": "flaky",
        "Math.DISABLED_sqrt": "skipped",
        "gemm_fp8": "failed",
        "example.com/auth.TestLogin/***": "passed",
        "Math.logs in [...]": "passed",
    }
    assert "PRIVATE" not in job.uploaded()


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("TestG/ghp_" + "a1B2" * 9, "a1B2a1B2"),
        ("TestG/tok_en/AbCdEf123456", "AbCdEf"),
        ("TestG/hunter2hunter2", "hunter2"),
        ("TestG/argSecret98765", "argSecret"),
        ("test[Zq81mmTr]", "Zq81mmTr"),
    ],
)
def test_a_secret_is_hidden_as_a_runner_respells_it(job, name, secret):
    (job.folder / "cases").write_text(junit(case(name, "<failure/>")))
    variables = {"A": "tok en/AbCdEf123456", "B": "Hunter2Hunter2", "API_TOKEN": "bob:Zq81mmTr"}
    job.plain_step(": --token argSecret98765\ncp cases junit.xml", **variables)
    assert job.finish().tests.failed and secret not in job.uploaded() + job.read("GITHUB_STEP_SUMMARY")


def test_parameters_from_committed_data_are_kept_and_those_from_a_steps_file_are_not(job):
    folder = job.folder / "suite/v1.2"
    folder.mkdir(parents=True)
    (folder / "models.txt").write_text("meta-llama/Llama-3.1-8B")
    (folder / "test_a.py").write_text(
        "import glob, pytest\n@pytest.mark.parametrize('x', [open(f).read() for f in glob.glob('*/*.txt')])\n"
        "def test_a(x, tmp_path): (tmp_path / 'in.xml').write_text(open('../cases').read())"
    )
    (job.folder / "cases").write_text(junit(case("of_an_inner_run", "<failure/>")))
    commit = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(commit, shell=True, cwd=folder.parent, check=True)
    (folder / "key.txt").write_text("correct-horse-battery")
    job.plain_step(f"cd suite; {PYTEST} --junitxml=j.xml --junit-prefix=gpu --basetemp=$RUNNER_TEMP/t")
    assert set(outcomes(job.finish())) == {f"v1.2/test_a.py::test_a[{x}]" for x in ("meta-llama/Llama-3.1-8B", "...")}


def test_a_report_that_a_later_command_replaced_hides_no_failure(job):
    (job.folder / "test_a.py").write_text("def test_a(): assert 0\ndef test_b(): pass")
    job.plain_step(f"{PYTEST} -k test_a.py --junitxml=j.xml || {PYTEST} -k test_b --junitxml=j.xml; exit 1")
    assert job.finish("failure").steps[0].tests.failed == 1 and "no JUnit file lists" in job.read("GITHUB_STEP_SUMMARY")


def test_only_reports_that_the_job_has_made_count_and_each_once(job, tmp_path_factory):
    other, outside = tmp_path_factory.mktemp("other"), tmp_path_factory.mktemp("outside")
    for folder in (job.folder, other):
        (folder / "old.xml").write_text(junit(case("old", "<failure/>", scope=folder.name)))
    subprocess.run("git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a", shell=True, cwd=other)
    job.plain_step(f"git clone -q {other} other")
    job.plain_step(writing(junit(case("new")), "other/new.xml") + writing(junit(case("named")), f"{outside}/r.xml"))
    job.plain_step("cp other/new.xml copy.xml; rm other/new.xml")
    record = job.finish()
    assert outcomes(record) == {"Math.new": "passed", "Math.named": "passed"}
    assert [step.tests for step in record.steps] == [None, Counts(2), None]


def test_a_report_that_is_cut_short_is_named_and_fails_nothing(job):
    assert job.plain_step(writing(junit(case("a"), case("b"))[:-40])).returncode == 0
    assert job.finish().tests is None and "cut short or damaged" in job.read("GITHUB_STEP_SUMMARY")


def test_with_no_report_the_counts_are_kept_and_the_summary_says_how_to_get_more(job):
    (job.folder / "test_a.py").write_text("import pytest\n@pytest.mark.skip\ndef test_a(): pass")
    job.plain_step(PYTEST)
    assert job.finish().steps[0].tests == Counts(skipped=1)
    assert "1 skipped, so none ran" in job.read("GITHUB_STEP_SUMMARY") and "--junitxml" in job.read(
        "GITHUB_STEP_SUMMARY"
    )


@pytest.mark.slow
def test_200000_tests_fit(job):
    names = [f"test_attention[{number}-{'x' * 120}]" for number in range(200_000)]
    cases = (case(name, "<failure/>" * (name is names[-1])) for name in names)
    (job.folder / "cases").write_text(junit(*cases))
    job.plain_step("cp cases junit.xml; exit 1")
    record = job.finish("failure")
    assert record.tests.counts == Counts(199_999, 1) and list(record.tests.failed) == [f"Math.{names[-1]}"]
    assert record.packages and record.steps


def test_past_the_records_limit_the_failures_stay():
    tests = TestResults({f"{number}{'x' * 490}": 1.0 for number in range(100_000)}, {"bad": 2.0})
    assert read_record(dump_record(Record(tests=tests))).tests == TestResults(failed={"bad": 2.0})


def run(**tests):
    return TestResults.of((test, outcome, 1.0) for test, outcome in tests.items())


@pytest.mark.parametrize(
    ("later", "has_passed", "outcome"),
    [
        (run(a="passed"), False, "flaky"),
        (run(a="passed", b="passed"), True, "flaky"),
        (run(a="passed", b="passed"), False, "failed"),  # the same tests, with other settings
        (run(a="skipped"), True, "failed"),
    ],
)
def test_a_failure_is_flaky_only_if_a_retry_passed(later, has_passed, outcome):
    assert combined([run(a="failed", b="passed"), later], has_passed).outcomes_of({"a"}) == {"a": outcome}


def test_a_suite_that_fails_whole_and_passes_with_other_settings_has_failed():
    assert list(combined([run(a="failed"), run(a="passed")], has_passed=False).failed) == ["a"]


def test_a_jobs_own_numbers_are_recorded_from_every_step(job):
    job.plain_step("""echo '{"latency_ms": 40, "gsm8k": {"accuracy": 0.9}}' > "$CI_MATRIX_METRICS_FILE" """)
    job.plain_step("""echo '{"latency_ms": 41.5, "ppl": NaN}' >> "$CI_MATRIX_METRICS_FILE" """)
    record = job.finish()
    assert (record.metrics, record.non_finite_metrics) == ({"latency_ms": 41.5, "gsm8k.accuracy": 0.9}, {"ppl": "nan"})
    assert "warning" not in job.finished.stdout


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"a": 1, "note": "PRIVATE", "ok": true}', "2 of its values are not numbers"),
        ('{"a": 1, "ghp_PRIVATE0123456789abcdef": 2}', "their names are not plain"),
        ('\n{"PRIVATE": 2,\n{"a": 1}', "CI_MATRIX_METRICS_FILE:2: it is not JSON"),
        ('{"a": 1}\n["PRIVATE"]', "not a JSON object"),
    ],
)
def test_a_bad_metrics_file_is_named_and_never_quoted(job, text, said):
    job.plain_step('printf %s "$TEXT" > "$CI_MATRIX_METRICS_FILE"', TEXT=text)
    assert job.finish().metrics == {"a": 1} and said in job.finished.stdout
    assert "PRIVATE" not in job.finished.stdout + job.uploaded()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "test", "place"),
    [
        (f"{PYTEST} test_a.py", "test_a.py::test_a", "test_a.py in connect"),
        (f"{sys.executable} -c 'import test_a; test_a.connect()'", None, "test_a.py in connect"),
    ],
)
def test_a_hang_is_recorded_with_its_test_and_its_place(job, command, test, place):
    (job.folder / "test_a.py").write_text("import time\ndef connect(): time.sleep(999)\ndef test_a(): connect()")
    job.preflight(stall_timeout="3s")
    job.plain_step(command)
    hang = job.finish("failure").steps[0].findings[0]
    assert (hang.verdict, hang.test, hang.place) == ("hung", test, place)
