"""Each test against its own past and against the other jobs of its commit, as `explain` and the page tell it."""

import pytest

from ci_matrix.agent.record import Step
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.test_summaries import Counts
from tests.support import job_logs
from tests.support.cli import ci_matrix
from tests.support.github_server import GitHubServer
from tests.support.records import night, save, with_tests

TEST = "tests/test_a.py::test_a"
OUTCOMES = {"p": "passed", "F": "failed", "s": "skipped", "r": "flaky"}
SAME = {"commit": "a" * 40}
DRIFT = Finding.of("driver-drift", Verdict.DRIFT, "its driver is 1.19.1, and its file says 1.18.0", "update it")


def nights_of(letters, **more):
    """A night for each letter. On a `-` the test is not there, and on an `X` the runner was broken."""
    for number, letter in enumerate(letters):
        own = {TEST: OUTCOMES.get(letter, "failed")} if letter != "-" else {}
        broken = {"verdict": "runner-fault"} if letter == "X" else {}
        yield with_tests(number, {"tests/test_b.py::test_b": "passed", **own}, **more, **broken)


def explained(folder, *records):
    save(folder, *records)
    return {job["name"]: job for job in ci_matrix(folder, "explain", ".", "--format", "json").json["jobs"]}


def only_job(folder, *records):
    (job,) = explained(folder, *records).values()
    return job


def page_of(folder, *records):
    save(folder / "records", *records)
    assert ci_matrix(folder, "report", "--records", "records", "--out", ".").code == 0
    return (folder / "index.html").read_text()


@pytest.mark.parametrize(
    ("letters", "state", "since"),
    [
        ("ppp", None, None),
        ("F", "new", 0),
        ("ppF", "new", 2),
        ("p-F", "new", 2),
        ("pFF", "failing", 1),
        ("pF-sF", "failing", 1),
        ("p" + "F" * 20, "failing", 1),
        ("pFpF", "flaky", 1),
        ("FpFp", "flaky", 0),
        ("pr", "flaky", 1),
        ("prpF", "flaky", 1),
        ("pFpFF", "failing", 3),  # what failed once before may have been broken then too
        ("FpFpFF", "flaky", 0),
        ("FpFpFFF", "failing", 4),  # a flaky test can break too
        ("FFFpF", "new", 4),  # a break that was mended is no flake
        ("F" + "p" * 15 + "F", "new", 16),
        ("pFp", "fixed", 2),
        ("FpFFFp", "fixed", 5),
        ("pFpp", None, None),
        ("pF-", None, None),  # it was removed, which is no fix
        ("pps", "skipped", 2),
        ("pFss", "skipped", 2),
        ("sss", None, None),
        ("p" + "s" * 16, None, None),
        ("pXpF", "new", 3),
        ("ppX", None, None),
    ],
)
def test_a_tests_state(tmp_path, letters, state, since):
    told = [(test["id"], test["state"], test["since"]) for test in only_job(tmp_path, *nights_of(letters))["tests"]]
    assert told == ([(TEST, state, 1000 + since)] if state else [])


@pytest.mark.parametrize(("letters", "state"), [("pF", "flaky"), ("Fp", "flaky"), ("pFFF", "failing")])
def test_both_outcomes_on_one_commit_are_flaky(tmp_path, letters, state):
    job = only_job(tmp_path, *nights_of(letters, job=SAME))
    assert job["tests"][0]["state"] == state
    assert ("only flaky tests failed" in job["fix"]) == (letters == "pF")


def test_no_commit_is_set_beside_a_flaky_failure(tmp_path):
    page = page_of(tmp_path, *nights_of("pFpF"))
    assert "the commit went" not in page + ci_matrix(tmp_path, "explain", "records").out and " alone" not in page


def test_but_not_where_a_package_has_changed(tmp_path):
    old, new = {"torch": "2.5.1", "attrs": "1"}, {"torch": "2.6.0", "attrs": "2"}
    nights = [with_tests(n, {TEST: ("passed", "failed")[n]}, job=SAME, packages=(old, new)[n]) for n in (0, 1)]
    (test,) = only_job(tmp_path, *nights)["tests"]
    assert test["state"] == "new" and [each["text"].split()[0] for each in test["suspects"]] == ["torch", "attrs"]


def test_a_file_that_cannot_be_imported_or_is_skipped_whole_counts_as_its_tests(tmp_path):
    file, other = "tests/test_a.py", {"b.py::b": "passed"}
    nights = [
        with_tests(n, each | other) for n, each in enumerate([{file: "failed"}, {TEST: "passed"}, {file: "skipped"}])
    ]
    assert only_job(tmp_path / "a", *nights[:2])["tests"][0]["state"] == "fixed"
    assert only_job(tmp_path / "b", *nights)["tests"][0]["state"] == "skipped"


def test_a_pods_name_is_no_change(tmp_path):
    pods = ["gpu-7fk2x-runner-q9zl4", "gpu-7fk2x-runner-b8wz2"]
    job = only_job(tmp_path, *(with_tests(n, {TEST: ("passed", "failed")[n]}, runner=pods[n]) for n in (0, 1)))
    assert (
        [each["kind"] for each in job["differences"]]
        == [each["kind"] for each in job["tests"][0]["suspects"]]
        == ["commit"]
    )


def row(number, name, outcome, **more):
    return with_tests(number, {TEST: outcome}, job={"matrix": {"row": name}}, **{"runner": f"box-{name}"} | more)


@pytest.mark.parametrize(
    ("records", "kind", "words"),
    [
        ([row(0, "a", "failed", release="1.20.0"), row(0, "b", "passed")], "software", "only with gaudi 1.20.0;"),
        ([row(0, "a", "failed", driver="1.19.1"), row(0, "b", "passed")], "driver", "passes with driver 1.18.0"),
        ([row(0, "a", "failed"), row(0, "b", "passed")], None, ""),  # one failure blames no machine
        ([row(0, "a", "failed"), row(0, "c", "failed", runner="box-a"), row(0, "b", "passed")], "machine", "box-a"),
        ([row(0, "a", "failed"), row(1, "a", "failed"), row(1, "b", "passed")], "job", "ran on box-a each time"),
        ([row(0, "a", "failed"), row(0, "c", "failed"), row(0, "b", "passed")], None, ""),
        ([row(1, "a", "failed", release="1.20.0"), row(0, "b", "passed")], None, ""),  # another commit
        ([row(0, "a", "failed", release="1.20.0"), row(0, "b", "skipped")], None, ""),
        (
            [row(0, "a", "failed", release="1.20.0"), row(0, "c", "passed", release="1.20.0"), row(0, "b", "passed")],
            None,
            "",
        ),
        (  # it is flaky, and has passed with that release
            [*(row(n, "a", ("failed", "passed")[n % 2], release="1.20.0") for n in range(3)), row(2, "b", "passed")],
            None,
            "",
        ),
    ],
)
def test_what_a_failure_follows(tmp_path, records, kind, words):
    follows = explained(tmp_path, *records)["unit-tests (a)"]["tests"][0]["follows"] or {"kind": None, "text": ""}
    assert follows["kind"] == kind and words in follows["text"]


def test_a_test_that_fails_whenever_it_lands_on_one_machine_is_not_flaky(tmp_path):
    nights = [with_tests(n, {TEST: ("failed", "passed")[n % 2]}, job=SAME, runner="ab"[n % 2]) for n in range(3)]
    (test,) = only_job(tmp_path, *nights)["tests"]
    assert (test["state"], test["follows"]["kind"]) == ("failing", "machine")


@pytest.mark.parametrize(("runners", "state"), [("abab" + "a", "failing"), ("aba", "flaky"), ("abaaa", "flaky")])
def test_on_other_commits_a_machine_takes_three_failures_and_no_pass(tmp_path, runners, state):
    nights = [with_tests(n, {TEST: ("failed", "passed")[n % 2]}, runner=runner) for n, runner in enumerate(runners)]
    assert only_job(tmp_path, *nights)["tests"][0]["state"] == state


def test_a_row_that_lands_on_any_driver_blames_none_by_another_rows_pass(tmp_path):
    drivers = ["1.19.1", "1.18.0", "1.19.1"]
    nights = [
        row(n, "a", "failed" if n == 2 else "passed", driver=driver, runner=driver) for n, driver in enumerate(drivers)
    ]
    assert explained(tmp_path, *nights, row(2, "b", "passed"))["unit-tests (a)"]["tests"][0]["follows"] is None


def counted(number, passed, skipped=0):
    return night(number, steps=[Step("pytest", Verdict.PASSED, tests=Counts(passed, 0, skipped))])


@pytest.mark.parametrize(
    ("last", "verdict", "words"),
    [
        (counted(2, 20, 10), "passed", None),
        (counted(2, 4, 26), "passed", "it ran 4, and skipped 26, and usually runs 30"),
        (night(2), "passed", "it ran 0, and usually runs 30"),
        (counted(2, 0, 30), "unknown", "o test ran: all 30 were skipped"),
    ],
)
def test_a_green_job_that_ran_few_tests_gets_a_word(tmp_path, last, verdict, words):
    nights = [counted(0, 30), counted(1, 30), last]
    job, page = only_job(tmp_path / "a", *nights), page_of(tmp_path, *nights)
    assert job["verdict"] == verdict and ('id="warned"' in page) == bool(words)
    assert (words in page and words in job["reason"] + "".join(job["notes"])) if words else not job["notes"]


@pytest.mark.parametrize(("code", "rule"), [(1, "failed"), (139, "crash"), (-11, "crash")])
def test_a_drift_hides_no_failure(tmp_path, code, rule):
    step = Step("pytest", Verdict.FAILED, exit_code=code)
    record = night(0, "failed", preflight=Verdict.DRIFT, findings=[DRIFT], steps=[step])
    job = only_job(tmp_path / "a", record)
    assert (job["verdict"], job["rule"]) == ("failed", rule)
    assert job["notes"] == [f"the host has drifted: {DRIFT.message}; update it"]
    assert "The host has drifted" in page_of(tmp_path, record)


def hung(name, **where):
    hang = Finding.of("stall-timeout", Verdict.HUNG, "no progress for 15m", **where)
    return night(0, "hung", job={"matrix": {"row": name}}, steps=[Step("pytest", Verdict.HUNG, findings=[hang])])


def test_the_page_groups_hangs_by_their_test_or_place_and_names_it(tmp_path):
    rows = [hung("a", test=f"{TEST}[1]"), hung("b", test=f"{TEST}[2]"), hung("c", place="train.py in save"), hung("d")]
    page = page_of(tmp_path, *rows)
    assert "4 broken, by 3 causes" in page
    assert (
        f">{TEST}: no progress for 15m</a></h3>" in page and ">train.py in save: no progress for 15m</a></h3>" in page
    )


def test_shards_that_all_hang_share_one_cause(tmp_path):
    assert "by 1 cause<" in page_of(tmp_path, *(hung(str(shard), test=f"{TEST}_{shard}") for shard in range(5)))


def test_a_jobs_own_numbers_are_compared_and_plotted(tmp_path):
    nights = [night(n, metrics={"latency_ms": 60 if n == 5 else 40 + n / 10, "accuracy": 0.9}) for n in range(6)]
    (shift,) = only_job(tmp_path / "a", *nights)["shifts"]
    assert (shift["metric"], shift["value"]) == ("latency_ms", 60)
    assert "<figcaption>latency_ms</figcaption>" in page_of(tmp_path, *nights)


def test_an_id_stays_text_on_the_page(tmp_path):
    assert "<img" not in page_of(tmp_path, with_tests(0, {"a.py::b[<img src=x>]": "failed"}))


def failing(*tests, passed=20, end=""):
    lines = [f"FAILED tests/test_a.py::{test} - assert 1 == 2" for test in tests]
    return job_logs.red("\n".join([*lines, end, f"=== {len(tests)} failed, {passed} passed in 2s ==="]))


@pytest.mark.parametrize(
    ("logs", "states"),
    [
        ([None, failing("a"), None, failing("b"), failing("a", "b", "c")], {"a": "flaky", "b": "failing", "c": "new"}),
        ([failing("a"), failing("b")], {"a": "fixed", "b": "new"}),
        ([failing("a"), failing("b", end="!!!!! stopping after 1 failures !!!!!")], {"b": "new"}),
        ([failing("a"), failing("b", passed=3)], {"b": "new"}),  # a later step was not reached
        ([failing("a"), None], {"a": "fixed"}),
    ],
)
def test_jobs_with_no_record_fall_back_on_their_logs(tmp_path, logs, states):
    with GitHubServer(over_http=False) as hub:
        workflow = hub.workflow()
        for number, log in enumerate(logs):
            run = workflow.run(hours_ago=24 * (len(logs) - number))  # all on one commit, with packages unknown
            run.job("tests", "failure" if log else "success", log=log or job_logs.green("=== 21 passed in 2s ==="))
        (job,) = ci_matrix(tmp_path, "explain", run["id"], "--format", "json", env=hub.env).json["jobs"]
    assert {test["id"].rpartition(":")[2]: test["state"] for test in job["tests"]} == states
