"""Which of a log's errors is the cause, and what a green log's errors mean."""

from datetime import timedelta

import pytest

from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.logs.reader import NEAR
from tests.support.job_logs import CANCEL, CLEAN_UP, FAILURE, green, red, stamped, step

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 7.25 GiB."
TIMEOUT = "[rank0]:[E311 ProcessGroupNCCL.cpp:683] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL"
LOST = "NVRM: Xid (PCI:0000:1a:00): 79, pid=9"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
FULL = "OSError: [Errno 28] No space left on device"
EITHER = "RuntimeError: CUDA error: unspecified launch failure"
DOWNLOAD = "requests.exceptions.HTTPError: 429 Client Error: Too Many Requests"
PEER = "[rank1]: RuntimeError: [pair.cc:534] Connection closed by peer"
NO_DEVICE = "E cuda_driver.cc:266] failed call to cuInit: CUDA_ERROR_NO_DEVICE"
WRONG_GPU = "UserWarning: CUDA capability sm_120 is not compatible with the current PyTorch installation."
NOT_READY = "UserWarning: CUDA initialization: Error 802: system not yet initialized"
LINK_DOWN = "n1:7:7 [0] net_ib.cc:9 NCCL WARN NET/IB : Got async event : port error"
GAVE_UP = "RuntimeError: timeout in the shmem dispatch"
CRASH = "Segmentation fault (core dumped)"
TESTS_FAIL = "FAILED tests/test_a.py::test_sum - assert 1 == 2\n=== 1 failed, 8 passed in 3.10s ==="
MUCH_OUTPUT = "\n".join(f"step {number}" for number in range(NEAR + 1))


def judge(log, failed=None):
    return judge_log([log.encode() if isinstance(log, str) else log], failed)


@pytest.mark.parametrize(
    ("lines", "verdict", "rule"),
    [
        ([f"[rank6]: {OOM}", MUCH_OUTPUT, TIMEOUT], "failed", "out-of-device-memory"),
        ([TIMEOUT, f"[rank6]: {OOM}"], "hung", "collective-timeout"),
        (["[rank2]: KeyError: 'lr'", MUCH_OUTPUT, TIMEOUT], "failed", "exception"),
        (["[rank2]: KeyError: 'lr'", "[rank3]: KeyError: 'lr'", PEER, TIMEOUT], "failed", "exception"),
        (["KeyError: 'lr'", TIMEOUT], "failed", "exception"),
        ([CRASH, TIMEOUT], "failed", "crash"),
        (["KeyError: 'caught'", MUCH_OUTPUT, TIMEOUT], "hung", "collective-timeout"),
        (["[rank0]: KeyError: 'its own'", TIMEOUT], "hung", "collective-timeout"),
        (["[rank2]: RuntimeError: the peer timed out", TIMEOUT], "hung", "collective-timeout"),
        (["[rank2]: RuntimeError: no answer in time", TIMEOUT], "hung", "collective-timeout"),
        (["[rank2]: ValueError: no such runtime", TIMEOUT], "failed", "exception"),
        (["[rank2]: RuntimeError: Trying to backward through the graph a second time", TIMEOUT], "failed", "exception"),
        (["[rank2]: KeyError: 'timestep'", TIMEOUT], "failed", "exception"),
        ([TIMEOUT, "[rank2]: KeyError: 'lr'"], "hung", "collective-timeout"),
        (["cuDNN failed with CUDNN_STATUS_NOT_SUPPORTED", TIMEOUT], "hung", "collective-timeout"),
        ([GAVE_UP, *["step"] * (NEAR - 1), OOM], "hung", "collective-timeout"),
        ([GAVE_UP, *["step"] * NEAR, OOM], "failed", "out-of-device-memory"),
        ([f"[rank2]: {GAVE_UP}", MUCH_OUTPUT, OOM], "hung", "collective-timeout"),
        ([GAVE_UP, OOM, LOST], "runner-fault", "device-lost"),
        ([GAVE_UP, FULL], "runner-fault", "disk-full"),
        ([OOM, GAVE_UP], "failed", "out-of-device-memory"),
        (["KeyError: 'caught'", OOM], "failed", "out-of-device-memory"),
        ([PEER, TIMEOUT], "hung", "collective-timeout"),
        ([PEER, f"[rank6]: {OOM}"], "failed", "out-of-device-memory"),
        ([PEER], "failed", "peer-lost"),
        ([DOWNLOAD, MUCH_OUTPUT, TIMEOUT], "hung", "collective-timeout"),
        ([DOWNLOAD, TIMEOUT], "failed", "download-rate-limited"),
        ([f"[rank2]: {DOWNLOAD}", MUCH_OUTPUT, TIMEOUT], "failed", "download-rate-limited"),
        ([DOWNLOAD, MUCH_OUTPUT, "OSError: Address already in use"], "failed", "download-rate-limited"),
        (["RuntimeError: No CUDA GPUs are available", MUCH_OUTPUT, TIMEOUT], "runner-fault", "no-device"),
        ([OOM, MUCH_OUTPUT, TIMEOUT], "failed", "out-of-device-memory"),
        # The driver's word explains an error that leaves room for it, and no other.
        ([EITHER, LOST], "runner-fault", "device-lost"),
        ([EITHER, TESTS_FAIL, LOST], "runner-fault", "device-lost"),
        (["RuntimeError: CUDA error: invalid device ordinal", LOST], "runner-fault", "device-lost"),
        ([OOM, LOST], "failed", "out-of-device-memory"),
        ([OOM, ECC], "runner-fault", "device-memory-error"),
        ([TESTS_FAIL, LOST], "failed", "tests-failed"),
        ([TESTS_FAIL, FULL], "failed", "tests-failed"),
        # A notice decides only if nothing else went wrong after it.
        ([NO_DEVICE], "runner-fault", "no-device"),
        ([NO_DEVICE, MUCH_OUTPUT, NO_DEVICE], "runner-fault", "no-device"),
        ([NO_DEVICE, CRASH], "runner-fault", "no-device"),
        ([NO_DEVICE, MUCH_OUTPUT], "failed", "failed"),
        ([NO_DEVICE, "KeyError: 'lr'"], "failed", "exception"),
        ([NO_DEVICE, TESTS_FAIL], "failed", "tests-failed"),
        ([NO_DEVICE, "=== 9 failed in 3.10s ==="], "runner-fault", "no-device"),
        (["WARNING: 429 Client Error", "=== 9 failed in 3.10s ==="], "failed", "tests-failed"),
        ([WRONG_GPU, MUCH_OUTPUT], "mismatch", "wrong-architecture"),
        ([WRONG_GPU, EITHER, TESTS_FAIL], "mismatch", "wrong-architecture"),
        ([WRONG_GPU, "RuntimeError: CUDA error: invalid argument"], "failed", "device-call-failed"),
        ([WRONG_GPU, TESTS_FAIL], "failed", "tests-failed"),
        ([f"WARNING: {FULL}", "KeyError: 'lr'"], "failed", "exception"),
        ([f"{FULL}, retrying", "KeyError: 'lr'"], "failed", "exception"),
        ([EITHER, TESTS_FAIL], "failed", "device-or-code"),
        ([EITHER, MUCH_OUTPUT], "failed", "device-or-code"),
        (["probe gave CUDNN_STATUS_NOT_SUPPORTED", MUCH_OUTPUT, TESTS_FAIL], "failed", "tests-failed"),
        ([CRASH], "failed", "crash"),
        ([LOST, ECC], "runner-fault", "device-lost"),
        (["NVRM: Xid (PCI:0000:1a:00): 31, pid=9", "1 failed in 1s"], "failed", "kernel-fault"),
        (["KeyError: 'lr'", TESTS_FAIL], "failed", "tests-failed"),
        ([NO_DEVICE, EITHER], "failed", "device-or-code"),
        (["1 failed in 1s", LOST], "failed", "tests-failed"),
        ([NO_DEVICE, "=== 9 failed, 1 passed in 3.10s ==="], "failed", "tests-failed"),
        (["WARNING: The NVIDIA Driver was not detected."], "failed", "failed"),
        ([CRASH, "error: the run ended"], "failed", "crash"),
        ([TESTS_FAIL, CRASH], "failed", "tests-failed"),
        (["[rank1]: probe gave CUDNN_STATUS_NOT_SUPPORTED", TIMEOUT], "hung", "collective-timeout"),
        (["fit: timeout in the shmem dispatch: Segmentation fault", OOM], "failed", "out-of-device-memory"),
        # What is near is counted back from the end of the work, wherever in the log that is.
        ([MUCH_OUTPUT, DOWNLOAD, TIMEOUT], "failed", "download-rate-limited"),
        ([MUCH_OUTPUT, "KeyError: 'lr'", *["step"] * (NEAR - 1), TIMEOUT], "failed", "exception"),
        ([MUCH_OUTPUT, CRASH, *["step"] * (NEAR - 1)], "failed", "crash"),
        ([MUCH_OUTPUT, NO_DEVICE, *["step"] * (NEAR - 1)], "runner-fault", "no-device"),
    ],
)
def test_the_first_cause_wins(lines, verdict, rule):
    cause = judge(red("\n".join(lines)))
    assert (cause.verdict, cause.rule) == (verdict, rule)


@pytest.mark.parametrize("prefix", ["[rank6]: ", "[default6]:", "[1,6]<stderr>:", "(Worker_TP6 pid=9) "])
def test_the_rank_that_failed_is_named_and_one_that_waited_is_not(prefix):
    assert judge(red(f"{prefix}{OOM}\n{TIMEOUT}")).reason == "on rank 6, the device ran out of memory"
    for waited in (TIMEOUT, PEER, f"[rank2]: {GAVE_UP}"):
        assert not judge(red(waited)).reason.startswith("on rank")


def test_of_exceptions_without_a_rank_the_last_is_the_one_that_was_not_caught():
    assert judge(red("KeyError: 'a'\nValueError: b")).reason == "ValueError: b"
    assert judge(red("[rank1]: KeyError: 'a'\n[rank2]: ValueError: b")).reason == "on rank 1, KeyError: 'a'"


@pytest.mark.parametrize(
    ("later", "output", "verdict"),
    [
        ("docker rm -f tests", FULL, "failed"),
        ("cat server.log", FULL, "runner-fault"),
        ("nvidia-smi", LOST, "runner-fault"),
        ("true", f"{CLEAN_UP}\n{LOST}", "failed"),
    ],
)
def test_a_later_step_tells_only_what_the_failed_step_left_open(later, output, verdict):
    assert judge(stamped(step("./serve"), FAILURE, step(later, output), FAILURE)).verdict == verdict
    for own, rule in (
        (OOM, "out-of-device-memory"),
        ("KeyError: 'lr'", "exception"),
        ("FAILED a.py::x", "tests-failed"),
    ):
        assert judge(stamped(step("./serve", own), FAILURE, step(later, output), FAILURE)).rule == rule


@pytest.mark.parametrize("error", [f"[rank6]: {OOM}", "[rank6]: KeyError: 'lr'", "[rank6]: CUDA out of memory"])
def test_a_job_that_hung_after_an_error_is_hung_and_says_after_what(error):
    cause = judge(stamped(step("./fit", error), timedelta(hours=2), CANCEL))
    assert cause.verdict == "hung" and "; before that, on rank 6, " in cause.reason and error in cause.lines


@pytest.mark.parametrize(
    ("lines", "is_told"),
    [
        ([LINK_DOWN], True),
        ([LINK_DOWN, *["step"] * (NEAR - 1)], True),
        ([LINK_DOWN, *["step"] * NEAR], False),
        ([f"WARNING: {NO_DEVICE}"], False),
        (["KeyError: 'caught'"], False),
        (["[rank1]: probe gave CUDNN_STATUS_NOT_SUPPORTED"], False),
        ([TIMEOUT], False),
        ([f"{TIMEOUT}\nci-matrix guard: hung: no progress"], False),
    ],
)
def test_a_hang_tells_of_a_lesser_error_only_if_that_could_be_behind_it(lines, is_told):
    cause = judge(stamped(step("./fit", "\n".join(lines)), timedelta(hours=2), CANCEL))
    assert (cause.verdict, "; before that, " in cause.reason) == ("hung", is_told)


def test_clean_up_neither_hides_the_steps_last_error_nor_adds_one():
    assert judge(stamped(step("./fit", CRASH), FAILURE, step("./tidy", MUCH_OUTPUT))).rule == "crash"
    assert judge(stamped(step("./fit"), FAILURE, step("cat server.log", NO_DEVICE))).rule == "failed"
    assert "before that" not in judge(stamped(step("./fit"), timedelta(hours=2), CANCEL, f"[rank1]: {OOM}")).reason


def test_the_next_step_comes_from_the_line_of_the_same_cause_that_knows_most():
    no_kernel = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    assert "cu128" in judge(red(f"WARNING: Unknown GPU architecture\nERROR {no_kernel}\n{WRONG_GPU}")).fix
    assert "cu128" not in judge(red(f"{WRONG_GPU}\n{OOM}")).fix


def test_the_worst_of_a_message_and_an_ending_is_the_verdict():
    assert judge(red(f"{ECC}\nci-matrix guard: hung: no progress for 15m")).rule == "device-memory-error"


def test_a_cancel_hides_no_fault_and_makes_no_failure():
    assert judge(stamped(step("./fit", ECC), CANCEL)).verdict == "runner-fault"
    assert "before that" not in judge(stamped(step("./fit", OOM), CANCEL)).reason
    assert judge(stamped(step("./fit", OOM), CANCEL)).verdict == "cancelled"


def test_the_guards_word_is_more_exact_than_a_message_of_the_same_verdict():
    cause = judge(red(f"{TIMEOUT}\nci-matrix guard: hung: no progress for 15m\nwhy: rank 1 differs\nfix: look there"))
    assert (cause.rule, cause.fix, cause.lines[-1]) == ("guard-hung", "look there", "why: rank 1 differs")


@pytest.mark.parametrize(
    ("output", "tests"),
    [
        ("tests/a.py::test_x[1 - 2] FAILED\nFAILED tests/a.py::test_x[1 - 2] - no", ["tests/a.py::test_x[1 - 2]"]),
        ("[gw0] [ 50%] FAILED a.py::T::test_x\nERROR a.py::test_y - no", ["a.py::T::test_x", "a.py::test_y"]),
        ("FAIL: test_x (suite.T.test_x)\nRan 2 tests in 0.1s\n\nFAILED (failures=1)", ["suite.T.test_x"]),
        ("[  FAILED  ] Scan.Long (3 ms)\n[  FAILED  ] 1 test, listed below:", ["Scan.Long"]),
        ("2/9 Test #2: halo ......***Failed 0.1 sec\n89% tests passed, 1 tests failed out of 9", ["halo"]),
        ("test ops::sum ... FAILED\ntest result: FAILED. 1 passed; 1 failed; 0 ignored; 0 measured", ["ops::sum"]),
        ("--- FAIL: TestSum (0.00s)", ["TestSum"]),
    ],
)
def test_the_failing_tests_are_named(output, tests):
    cause = judge(red(output))
    assert (cause.rule, list(cause.tests)) == ("tests-failed", tests)
    assert cause.reason == f"{len(tests)} test{'s' * (len(tests) > 1)} failed: {', '.join(tests)}"


def test_many_failing_tests_are_counted():
    output = "".join(f"FAILED a.py::test_{number}\n" for number in range(5)) + "7 failed in 1s"
    assert judge(red(output)).reason == "7 tests failed: a.py::test_0, a.py::test_1, a.py::test_2 and 4 more"


def test_failed_tests_point_to_their_summary():
    cause = judge(red("1 failed in 1s"))
    assert (cause.line, cause.lines[-1], cause.reason) == (5, "1 failed in 1s", "1 test failed")
    assert judge(red(TESTS_FAIL)).fix == "run tests/test_a.py::test_sum alone"


def test_a_test_that_passes_when_run_again_is_not_named():
    assert judge(red("a.py::test_x FAILED\n1 passed, 1 rerun in 1s")).tests == ()


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        (f"{NOT_READY}\n9 passed in 1s", "runner-fault"),
        ("RuntimeError: Device acquire failed.\ncarrying on without it", "runner-fault"),
        ("RuntimeError: Device acquire failed.\n9 passed in 1s", "passed"),  # a test of that error
        ("+ nvidia-smi\nFailed to initialize NVML: Unknown Error\n9 passed in 1s", "runner-fault"),
        ("+ nvidia-smi\nNo devices were found\n9 passed in 1s", "unknown"),
        ("+ nvidia-smi\nNo devices were found\n1 passed, 9 skipped in 1s", "runner-fault"),
        (f"{NO_DEVICE}\n1 passed, 9 skipped in 1s", "unknown"),
        (f"1 passed, 9 skipped in 1s\n{FULL}", "passed"),
        ('CUDA_VISIBLE_DEVICES=""\nRuntimeError: No CUDA GPUs are available\n1 passed, 9 skipped in 1s', "unknown"),
        (f"{NO_DEVICE}\n9 passed, 1 skipped in 1s", "passed"),
        (f"+ nvidia-smi\n{NO_DEVICE}\n9 passed in 1s", "passed"),
        (f"{WRONG_GPU}\n1 passed, 9 skipped in 1s", "passed"),
        (f"{NOT_READY}\nDriver/library version mismatch\n9 passed in 1s", "runner-fault"),
        ("ci-matrix preflight: mismatch: cuda 13 does not fit driver 535", "mismatch"),
        ("ci-matrix preflight: drift: its driver is 570", "passed"),
    ],
)
def test_a_green_log_passes_only_if_nothing_shows_that_the_device_never_started(output, verdict):
    assert judge(green(output)).verdict == verdict


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("solver: no CUDA-capable device is detected", "runner-fault"),
        ("solver: no CUDA-capable device is detected" + "\nstep" * 9, "unknown"),
        (f"{MUCH_OUTPUT}\nsolver: no CUDA-capable device is detected" + "\nstep" * 5, "runner-fault"),
        ("a.py::test_x FAILED", "unknown"),
        ("WARNING: no CUDA-capable device is detected", "unknown"),
        (EITHER, "failed"),
        (f"{EITHER}\n{MUCH_OUTPUT}", "unknown"),
        ("9 passed in 1s", "passed"),
        (f"9 passed in 1s\n{MUCH_OUTPUT}", "unknown"),
        ("1 failed in 1s\n9 passed in 1s", "failed"),
    ],
)
def test_a_log_with_no_ending_is_judged_by_its_last_lines(log, verdict):
    assert judge(log).verdict == verdict
