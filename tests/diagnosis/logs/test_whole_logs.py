"""Logs with several steps, with no ending, or with only weak signs."""

from datetime import datetime, timedelta, timezone

import pytest

from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.tool_output import known_faults
from tests.support.cli import ci_matrix, write_files
from tests.support.job_logs import CANCEL, CLEAN_UP, FAILURE, green, red, stamped, step

BUG = "Traceback (most recent call last):\n  File \"train.py\", line 9, in <module>\nKeyError: 'lr'"
TESTS = "FAILED tests/test_a.py::test_b - assert 1 == 2\n=== 1 failed, 9 passed in 2s ==="
NO_GPU = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
NO_FILE = "mv: cannot stat 'hints.json': No such file or directory"
KILLED = "./nightly.sh: line 21:  4410 Killed                  python3 -m server"
LONG = timedelta(minutes=10)


def action(name, error):
    return f"##[group]Run {name}@v4\nwith:\n  path: out\n##[endgroup]\n##[error]{error}"


def failed(script, output):
    return f"{step(script, output)}\n{FAILURE}"


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([action("actions/cache", "Failed to restore"), failed("python train.py", BUG)], "KeyError"),
        ([failed("mv hints.json a", NO_FILE), failed("python train.py", BUG)], "KeyError"),
        ([failed("mv hints.json a", NO_FILE), failed("mv a b", NO_FILE), failed("pytest", TESTS)], "test_b"),
        ([failed("nvidia-smi", NO_GPU), failed("pytest", TESTS)], "test_b"),
        ([step("lint", "##[error]line too long"), failed("make", "error: no rule for docs")], "no rule for docs"),
        ([failed("python warm.py", "OSError: no cache"), step("python train.py"), LONG, BUG, FAILURE], "KeyError"),
        # Here the first failure ended the job, and the later steps ran all the same.
        ([failed("pytest", TESTS), failed("python more.py", BUG)], "test_b"),
        ([failed("python train.py", BUG), action("actions/upload-artifact", "No files were found")], "KeyError"),
        ([failed("python train.py", BUG), failed("python eval.py", "ValueError: no weights")], "KeyError"),
        ([failed("nvidia-smi", NO_GPU), failed("python train.py", BUG)], "no working device"),
        ([failed("mv hints.json a", NO_FILE), failed("python report.py", BUG)], "cannot stat"),
        ([failed("mv hints.json a", NO_FILE), failed("python plot.py", "FileNotFoundError: a")], "cannot stat"),
        ([action("actions/checkout", "No such ref"), failed("python train.py", BUG)], "No such ref"),
        ([failed("mv hints.json a", NO_FILE), step("pytest", "=== 9 passed in 2s ===")], "cannot stat"),
    ],
)
def test_the_cause_is_taken_from_the_step_that_ended_the_job(parts, words):
    cause = judge_log([stamped(*parts, CLEAN_UP)])
    assert words in cause.reason and (cause.verdict == "runner-fault") == (words == "no working device")


def test_githubs_list_of_steps_settles_which_one_failed():
    log = stamped(failed("python train.py", BUG), LONG, failed("python eval.py", "ValueError: no weights"))
    last = datetime.fromisoformat(log.splitlines()[-1][:19].decode()).replace(tzinfo=timezone.utc)
    assert "KeyError" in judge_log([log], True).reason and "ValueError" in judge_log([log], True, last).reason


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (f"moving\n{NO_FILE}\nmake: *** [Makefile:4: all] Error 1", NO_FILE),
        ("checking 26 files\n6 files would be reformatted", "a step failed after: 6 files would be reformatted"),
        ("Could not resolve host: a\nretrying\nok\naccuracy is 0.5", "a step failed after: accuracy is 0.5"),
        ("compiled errors.py, 0 errors\nbye", "a step failed after: bye"),
        ("", "a step failed, and printed nothing that shows why"),
    ],
)
def test_with_no_known_cause_the_error_is_quoted(output, reason):
    assert judge_log([red(output)]).reason == reason


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
@pytest.mark.parametrize("exception", ["AssertionError", "torch._dynamo.exc.Unsupported: graph break"])
def test_a_tracebacks_last_line_is_its_exception_whatever_its_name(prefix, exception):
    traceback = "\n".join(prefix + line for line in BUG.replace("KeyError: 'lr'", exception).split("\n"))
    cause = judge_log([red(traceback + "\nstatus: done" * 50)])
    assert cause.reason.endswith(exception) and cause.line == 7


TIDYING = "\n".join(f"sending notice {number}" for number in range(30))


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        (f"{BUG}\n{TIDYING}", "failed", "KeyError"),
        (f"{BUG}\n" + TIDYING * 9, "unknown", "its likeliest error: KeyError"),
        (f"Exception ignored in: <function f>\n{BUG}", "unknown", "no known message"),
        (f"ERROR: no such model\n=== job FAILED (exit code: 1) ===\n{TIDYING}", "failed", "no such model"),
        (f"the suite ended with exit code 2\n{TIDYING}", "failed", "exit code 2"),
        (f"ERROR: pip's resolver does not know all packages\n{TIDYING}", "unknown", ""),  # one weak sign
        (f"ERROR: a\nERROR: b\n{TIDYING}", "unknown", ""),
        (f"FAIL: 0\n0 FAILED\n{TIDYING}", "unknown", ""),
        ("attempt 1 FAILED with exit code 1\nAll tests passed\nbye", "passed", ""),
        (f"{KILLED}\nresults written", "unknown", ""),
        ("trial 1: FAIL\ntrial 2: FAIL\nOverall: 5/5 models passed\nbye", "passed", ""),
        ("bash: nightly.sh: No such file or directory", "failed", "nightly.sh"),
        (f"FAILED tests/test_a.py::test_b - assert 1 == 2\n{TIDYING}", "failed", "test_b"),
        (
            "step 9\nslurmstepd: error: *** JOB 7 ON a CANCELLED AT 2026-03-02T03:00:00 DUE TO TIME LIMIT ***",
            "failed",
            "Slurm",
        ),
        ("=== 30 skipped in 1s ===", "unknown", "all 30 were skipped"),
        ("[  PASSED  ] 3 tests.", "passed", ""),
        ("[  PASSED  ] 3 tests.\n[  FAILED  ] 1 test, listed below:\n[  FAILED  ] A.b", "failed", "1 test failed: A.b"),
    ],
)
def test_a_log_with_no_ending(text, verdict, words):
    cause = judge_log([text.encode()])
    assert cause.verdict == verdict and words in cause.reason


@pytest.mark.parametrize(
    ("text", "code", "verdict", "rule"),
    [
        (BUG, 0, "passed", "passed"),
        (f"{BUG}\n" + TIDYING * 9, 1, "failed", "exception"),
        ("step 9", 1, "failed", "failed"),
        ("step 9", 124, "hung", "test-timeout"),
        ("JOB 7 CANCELLED AT 03:00 DUE TO TIME LIMIT", 143, "failed", "scheduler-time-limit"),
        ("step 9", 130, "cancelled", "cancelled"),
        (f"{KILLED}\nbye", 137, "failed", "killed"),
        ("step 9", 139, "failed", "crash"),
    ],
)
def test_an_exit_code_supplies_the_ending(tmp_path, text, code, verdict, rule):
    result = ci_matrix(tmp_path, "explain", "--log", "-", "--exit-code", code, "--format", "json", stdin=text)
    assert [(job["verdict"], job["rule"]) for job in result.json["jobs"]] == [(verdict, rule)]


def test_an_exit_codes_cause_is_at_a_line_of_the_log():
    assert judge_log([b"step 9\n"], exit_code=124).line == 1


def test_an_exit_code_is_of_one_log(tmp_path):
    write_files(tmp_path, {"logs.zip": b"PK\x05\x06" + bytes(18)})
    assert "leave --exit-code out" in ci_matrix(tmp_path, "explain", "--log", "logs.zip", "--exit-code", 1).err
    assert "goes with --log" in ci_matrix(tmp_path, "explain", "7", "--exit-code", 1).err


def test_what_gh_prints_of_a_run_is_split_into_its_jobs(tmp_path):
    jobs = {"tests (3.11)": stamped(step("pytest"), CANCEL), "tests (3.12)": red(TESTS), "lint": green("")}
    text = b"".join(f"{job}\tStep\t".encode() + line for job, log in jobs.items() for line in log.splitlines(True))
    told = ci_matrix(tmp_path, "explain", "--log", "-", "--format", "json", stdin=text).json["jobs"]
    assert {job["name"]: job["verdict"] for job in told} == dict(
        zip(jobs, ["cancelled", "failed", "passed"], strict=True)
    )


PORT_ERROR = "a:1:2 [0] transport/net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error"
NO_DRIVER = "RuntimeError: Found no NVIDIA driver on your system."


@pytest.mark.parametrize(
    ("weak", "second", "rule"),
    [
        (f"{KILLED}\nstopped the server\nerror: 3 results are missing", "Out of memory", "killed"),
        (f"{PORT_ERROR}\n{TIDYING}\n{TIDYING}", "NCCL WARN NET/IB : Got completion with error 12", "device-link-error"),
        (NO_DRIVER, "+ docker run --device /dev/kfd app", "other-vendors-build"),
    ],
)
def test_a_weak_sign_needs_a_second(weak, second, rule):
    assert judge_log([red(weak)]).rule != rule and judge_log([red(f"{second}\n{weak}")]).rule == rule


@pytest.mark.parametrize(
    ("before", "last_words", "silent", "verdict"),
    [
        (1, "test_b PASSED", 19, "hung"),
        (1, "test_b PASSED", 9, "cancelled"),
        (120, "test_b PASSED", 50, "cancelled"),
        (1, "Building wheel for flash-attn", 29, "cancelled"),
    ],
)
def test_silence_is_judged_against_the_jobs_own_length(before, last_words, silent, verdict):
    parts = [step("make"), timedelta(minutes=before), f"test_a PASSED\n{last_words}", timedelta(minutes=silent)]
    assert judge_log([stamped(*parts, CANCEL)]).verdict == verdict


@pytest.mark.parametrize(
    "line",
    [
        "Failed to initialize NVML: Driver/library version mismatch",
        "Failed to initialize NVML: Insufficient Permissions",
        "Failed to initialize NVML: Function Not Found",
        "Failed to initialize NVML: Timeout",
        "Unable to determine the product name for GPU 0",
        "fabric manager's version 570.1 don't match with driver version 570.2",
        "ROCk module is NOT loaded, possibly no GPU devices",
        "No AMD GPUs specified",
        "dcmi module initialize failed. ret is -8020",
        "habanalabs driver is not loaded or no AIPs available",
        "No device discovered",
    ],
)
def test_preflight_and_explain_agree_on_who_must_act(line):
    (fault,) = [fault for vendor in VENDORS.values() for _, fault in known_faults(vendor.rules, line)]
    assert judge_log([red(line)]).verdict == fault.verdict


def test_a_green_job_whose_tests_were_all_skipped_has_not_passed():
    assert judge_log([green("=== 30 skipped in 1s ===")], False).rule == "no-test-ran"
    assert judge_log([green("=== 9 passed in 1s ===\n=== 30 skipped in 1s ===")], False).verdict == "passed"
