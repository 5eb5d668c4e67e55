import subprocess
import sys
import tracemalloc
from datetime import timedelta
from itertools import chain, repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.formats import as_text
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.logs.messages import ending_of
from ci_matrix.diagnosis.logs.windows import BLOCK, MARGIN
from tests.support.job_logs import CANCEL, CLEAN_UP, FAILURE, green, red, stamped, step

TOO_OLD = (
    "/venv/torch/cuda/__init__.py:129: UserWarning: CUDA initialization: The NVIDIA driver on your system is "
    "too old (found version 11080)."
)
FULL = "OSError: [Errno 28] No space left on device: '/scratch/model.bin'"
LOST = "Unable to determine the device handle for GPU0000:1A:00.0: Unknown Error"
COLLECTIVE = "[rank1]:[E304 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL"
MESSAGES = {
    "mismatch": [
        TOO_OLD,
        "RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version",
        "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8, please update: unknown.",
        "fabric manager NVIDIA GPU driver interface version 570.1 don't match with driver version 570.2.",
        "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination",
        "RuntimeError: Error 804: forward compatibility was attempted on non supported HW",
        "cuInit failed with CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "probe: CUDA error 803",
        "probe: CUDA error: 804",
        "ERROR: This container was built for NVIDIA Driver Release 590.1 or later, but\n"
        "       version 570.2 was detected and compatibility mode is UNAVAILABLE.",
    ],
    "hung": [
        COLLECTIVE,
        "[Rank 0] Heartbeat monitor timed out! Process will be terminated after dumping debug info.",
        "[PG 0 Rank 3] ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress",
        "7/9 Test #7: halo_exchange ....................***Timeout 1500.02 sec",
        "Timeout (0:25:00)!",
        "RuntimeError: Process 1 terminated or timed out after 300.04 seconds",
        "E   Failed: Timeout (>60.0s) from pytest-timeout.",
        "RuntimeError: [Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM No progress error",
    ],
    "runner-fault": [
        "Failed to initialize NVML: Driver/library version mismatch",
        "[ 9021.4] NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.",
        LOST,
        "E       RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "HW Exception by GPU node-4 (Agent handle: 0x5600) reason :GPU Hang",
        "No devices were found",
        "Failed to initialize NVML: Unknown Error",
        'daemon: error gathering device information while adding custom device "/dev/kfd": no',
        "failed to register layer: write /usr/lib/libbig.so: no space left on device",
        FULL,
        "habanalabs driver is not loaded or no AIPs available, aborting...",
    ],
}
EVERY_MESSAGE = [(verdict, text) for verdict, texts in MESSAGES.items() for text in texts]
WAITING = [
    "INFO [shm_broadcast.py:466] No available shared memory broadcast block found in 60 seconds.",
    "Waiting in store based barrier to initialize process group for rank: 0, key: store_based_barrier_key:1",
    "[12:16:44Z] Mem: 2.4/30.7GB (8%) | CPU: 4%",
    'INFO:     127.0.0.1:50412 - "GET /health HTTP/1.1" 200 OK',
]
HARMLESS = [
    "E   Mismatched elements: 3 / 1024 (0.3%)",
    "UserWarning: optimum-habana v1.15 has been validated for SynapseAI v1.19.0 but the driver is v1.18.0",
    "E0000 cuda_dnn.cc:8310] Unable to register cuDNN factory: Attempting to register factory",
    "[W304] Warning: WARNING: destroy_process_group() was not called before program exit",
    "UserWarning: resource_tracker: There appear to be 2 leaked semaphore objects to clean up at shutdown",
    "ImportError: tokenizers>=0.21,<0.22 is required, but found tokenizers==0.20.3: version mismatch",
    "tests/test_timeout.py::test_collective_timeout FAILED",
    "tests/test_watchdog.py::test_hang_timeout[Timeout] PASSED",
    "3/9 Test #3: timeout_handling .................   Passed    0.02 sec",
    "plugins: timeout-2.3.1\ntimeout: 300.0s",
    "probe: CUDA error 8030",
    "urllib3: HTTP Error 803",
    *WAITING,
]


def judge(log, failed=None):
    return judge_log([log.encode() if isinstance(log, str) else log], failed)


@pytest.mark.parametrize(("verdict", "text"), EVERY_MESSAGE)
def test_a_message_is_found_however_it_reaches_the_log(verdict, text):
    ranked = "\n".join(f"[rank3]: \x1b[31;1m{line}\x1b[0m" for line in text.split("\n"))
    after_a_bar = f" 10%|█         | 1/10\r 20%|██        | 2/10 [00:04<00:16]{text}"
    for log in (text, red(text), red(ranked), red(after_a_bar), red(text).replace(b"\n", b"\r\n")):
        assert judge(log).verdict == verdict


@pytest.mark.parametrize(("verdict", "text"), EVERY_MESSAGE)
@pytest.mark.parametrize("prefix", ["", "\x1b[1;36m(Worker pid=77)\x1b[0;0m [rank0]:   ", "E       "])
def test_a_message_may_be_wrapped_at_any_space(verdict, text, prefix):
    for space in (place for place, letter in enumerate(text) if letter == " "):
        wrapped = f"{text[:space]}\n{prefix}{text[space + 1 :]}"
        assert judge(red(wrapped)).verdict == verdict, wrapped


@pytest.mark.parametrize(("verdict", "text"), EVERY_MESSAGE)
def test_no_break_spaces_change_nothing(verdict, text):
    log = red(text)
    assert judge_log([log.replace(b" ", "\xa0".encode())]) == judge_log([log])


def test_a_no_break_space_may_lie_across_two_blocks():
    before, after = (part.encode() for part in ["Failed to initialize NVML: Driver/library", "version mismatch"])
    log = b"\n" * (BLOCK - len(before) - 1) + before + "\xa0".encode() + after + b"\n" + FAILURE.encode()
    assert judge_log([log]).verdict == "runner-fault"


def test_an_action_that_the_job_may_not_use_is_named():
    log = stamped("Getting action download info", "##[error]Unable to resolve action `acme/ci-matrix`, not found")
    assert judge_log([log]).rule == "action-not-found"


def test_the_sign_has_the_line_without_stamp_or_colours():
    cause = judge(red(f"collecting\n\x1b[31m{FULL}\x1b[0m"))
    assert (cause.rule, cause.line, cause.lines) == ("disk-full", 6, (FULL,))


@pytest.mark.parametrize("text", HARMLESS)
def test_a_look_alike_changes_nothing(text):
    assert judge(red(text)).verdict == "failed"
    assert judge(green(text)).verdict == "passed"
    assert judge(text).verdict == ("failed" if text.startswith("ImportError") else "unknown")


@pytest.mark.parametrize("words", ["No devices were found", "Driver/library version mismatch", "***Timeout"])
@pytest.mark.parametrize(
    "form",
    [
        step("nvidia-smi > out\ncase $(cat out) in\n*{}*) exit 1;;\nesac".replace("{}", "WORDS")),
        "##[group]Run acme/retry@v1\nwith:\n  retry-on: WORDS\n##[endgroup]",
        "##[group]Run cat <<END\ncat <<END\nWORDS\nEND\n##[endgroup]",
        "+ grep -c 'WORDS' dmesg.txt",
        "[rank0]: ++ test x = 'WORDS'",
        'dmesg | grep -i "WORDS" || true',
        "HEAD is now at 0a1b2c3 Retry on WORDS",
        "tests/test_probe.py::test_parse[WORDS] FAILED",
        "FAILED tests/test_probe.py::test_parse[a[0]-WORDS] - KeyError: 1",
        "________ test_parse[WORDS] ________",
        "Reports WORDS as a fault ... ok",
        '    raise RuntimeError("WORDS")',
        '[rank0]:     if "WORDS" in output:',
        '>       assert "WORDS" in output',
        "E       AssertionError: assert 'WORDS' in ''",
        '        with pytest.raises(OSError, match="WORDS"):',
        "        # WORDS is handled above",
        "text = 'WORDS'",
        "tests/test_probe.py::test_fault ERROR:root:WORDS\nretrying\nPASSED",
        "[ RUN      ] Probe.Fault\nWORDS\n[       OK ] Probe.Fault (0 ms)",
        "test_fault (tests.Probe.test_fault) ... WORDS\nok",
        "====== PASSES ======\n___ test_fault ___\n--- Captured stdout call ---\nWORDS",
    ],
)
def test_words_that_no_tool_meant_raise_no_alarm(form, words):
    assert judge(red(form.replace("WORDS", words))).verdict == "failed"


@pytest.mark.parametrize(
    "output",
    [
        f"::group::Run tests\n##[group]Run tests\n{FULL}\n##[endgroup]",
        f"tests/test_a.py::test_save {FULL}\nFAILED\ntests/test_a.py::test_next PASSED",
        f"{FULL}\ntests/test_a.py::test_next PASSED",
        f"tests/test_a.py::test_save\n{FULL}\n[gw0] [ 50%] PASSED tests/test_a.py::test_other",
        f"FAILED tests/test_a.py::test_save[fp16] - {FULL}",
        f"worker died: OSError(28, 'No space left on device')\n+ grep '{FULL}' out",
        f"tests/test_a.py::test_x[{FULL}] PASSED\n{FULL}",
        '{"level": "error", "message": "write /x: no space left on device"}',
        "#14 52.1 ERROR: Could not install packages due to an OSError: No space left on device",
    ],
)
def test_a_real_message_is_not_taken_for_a_look_alike(output):
    assert judge(red(output)).verdict == "runner-fault"


@pytest.mark.parametrize("options", ["-vs", "-qs", "-v -rP", "-v -rA --color=yes"])
def test_real_pytest_whose_passing_tests_print_messages(tmp_path, options):
    (tmp_path / "test_probe.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('text', ['No devices were found', 'Timeout (0:25:00)!'])\n"
        "def test_reports(text): print(text)\n"
        + ("" if options == "-qs" else "def test_fails():\n    text = 'fallen off the bus'\n    assert text in ''\n")
    )
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options.split()]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert b"No devices were found" in run.stdout
    assert judge(run.stdout).verdict == ("passed" if options == "-qs" else "failed")


@pytest.mark.parametrize("output", [TOO_OLD, f"tests/test_a.py::test_first {TOO_OLD}\nPASSED"])
def test_a_green_log_in_which_the_device_never_started_is_a_mismatch(output):
    log = green(f"{output}\n==== 31 passed, 2 skipped in 4.20s ====")
    assert judge(log).verdict == judge(log, failed=False).verdict == "mismatch"


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        (green(f"{FULL}\n9 passed in 1.00s"), "passed"),
        (green(COLLECTIVE), "passed"),
        (stamped(step("nvidia-smi || true", LOST), step("pytest", "9 passed in 1s"), CLEAN_UP), "passed"),
        (stamped(step("./warm-cache || true", FULL), step("pytest", "1 failed in 1s"), FAILURE), "failed"),
        (stamped(step("pytest", "Timeout (0:05:00)!\n9 passed in 400s"), step("ruff check"), FAILURE), "failed"),
        ("Test #1: a ***Timeout 9 sec\n100% tests passed, 0 tests failed out of 1", "passed"),
        (f"{FULL}\nRan 3 tests in 0.1s\n\nOK", "passed"),
    ],
)
def test_a_message_that_the_job_got_over_is_kept_but_decides_nothing(log, verdict):
    judged = judge(log)
    assert (judged.verdict, len(judged.survived)) == (verdict, 1)


@pytest.mark.parametrize(
    "log",
    [
        stamped(step("nvidia-smi || true", LOST), step("pytest", "9 failed in 1s"), FAILURE, CLEAN_UP),
        stamped(step("nvidia-smi || true", LOST), step("pytest", "1 passed, 90 skipped in 1s"), CLEAN_UP),
        stamped(step("pytest"), FAILURE, step("cat server.log", FULL), step("true"), CLEAN_UP),
        f"9 passed in 1.0s\n{FULL}",
    ],
)
def test_a_fault_counts_from_another_step(log):
    assert judge(log).verdict == "runner-fault"


@pytest.mark.parametrize("software", ["cuda 13.0", "a long name " * 16], ids=["short", "long"])
def test_preflights_own_lines_give_back_its_finding(software):
    facts = {"software": software, "subject": "driver", "expected": software, "actual": "535.54"}
    finding = Finding.of("too-old", Verdict.MISMATCH, "it does not fit", "upgrade", evidence="a table", **facts)
    cause = judge(red(f"ci-matrix preflight: {as_text(finding, with_facts=True)}"))
    assert dict(cause.facts) == facts
    assert (cause.fix, cause.lines[1:]) == ("upgrade", ("why: a table",))


def test_preflights_lines_from_a_release_that_wrote_no_facts():
    cause = judge(red("ci-matrix preflight: mismatch: it does not fit [too-old]\n  why: a table\n  fix: upgrade"))
    assert (cause.rule, cause.fix, cause.facts) == ("preflight-mismatch", "upgrade", ())


def test_githubs_word_wins_over_the_logs_ending():
    assert judge(red(FULL), failed=False).verdict == "passed"  # continue-on-error
    assert judge(green("all well"), failed=True).verdict == "failed"


def test_a_cause_comes_before_its_symptom():
    judged = judge(red(f"{COLLECTIVE}\n{LOST}"))
    assert [each.rule for each in (judged, *judged.also)] == ["device-lost", "collective-timeout"]


def test_an_ordinary_failure_shows_the_failed_tests():
    lines = ("FAILED tests/test_a.py::test_sum - assert 1 == 2", "=== 1 failed, 8 passed in 3.10s ===")
    assert judge(red("\n".join(["=== short test summary info ===", *lines]))).lines == lines


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("The job has exceeded the maximum execution time of 1h15m0s", "job-timeout"),
        ("The job running on runner x has exceeded the maximum execution time of 360 minutes.", "job-timeout"),
        ("The action 'Unit tests' has timed out after 45 minutes.", "step-timeout"),
        ("The action has timed out.", "step-timeout"),
        ("The job has exceeded the maximum execution time while awaiting a runner for 24h0m0s", "queue-expired"),
        ("The job was not acquired by Runner of type self-hosted even after multiple attempts", "queue-expired"),
        ("The self-hosted runner: x lost communication with the server.", "runner-lost"),
        ("The runner has received a shutdown signal.", "runner-stopped"),
        ("Canceling since a higher priority waiting request for nightly exists", "superseded"),
        ("The operation was canceled.", "cancelled"),
    ],
)
def test_githubs_endings(text, rule):
    assert ending_of(text).rule == rule
    assert judge(stamped(step("pytest"), f"##[error]{text}", CANCEL, CLEAN_UP)).rule == rule
    assert judge(red(text)).verdict == "failed"  # only the runner's own line counts


@pytest.mark.parametrize(("minutes", "verdict"), [(0, "cancelled"), (29, "cancelled"), (170, "hung")])
def test_a_cancel_is_a_hang_only_after_a_long_silence(minutes, verdict):
    log = stamped(step("pytest", "test_pipe.py::test_run"), timedelta(minutes=minutes), "KeyboardInterrupt", CANCEL)
    assert judge(log).verdict == verdict


@pytest.mark.parametrize("notice", WAITING)
def test_notices_of_waiting_are_silence(notice):
    waits = chain.from_iterable(repeat((timedelta(seconds=59), notice), 170))
    cause = judge(stamped(step("pytest", "loading the model"), *waits, CANCEL))
    assert (cause.verdict, cause.lines[0]) == ("hung", "loading the model")
    assert "2h49m" in cause.reason  # as in the guard, the first notice is news


def test_a_silence_is_measured_across_windows():
    log = stamped(step("pytest", "loading the model"), "\n".join([WAITING[0]] * 40_000), CANCEL)
    assert len(log) > 2 * BLOCK
    assert judge(log).lines[0] == "loading the model"


def test_requests_for_different_things_are_progress():
    requests = [(timedelta(minutes=1), f'"GET /shard/{n} HTTP/1.1" 200 OK') for n in range(170)]
    assert judge(stamped(step("pytest"), *chain.from_iterable(requests), CANCEL)).verdict == "cancelled"


@pytest.mark.parametrize("edge", [BLOCK, BLOCK - MARGIN, 2 * BLOCK - MARGIN])
@pytest.mark.parametrize("shift", [3, 12, 40])
def test_a_message_across_the_edge_of_a_window(edge, shift):
    filler = (b"x" * 63 + b"\n") * (edge // 64)
    log = filler[: edge - shift] + b"\x1b[31mno space\x1b[0m left\non device\n" + filler
    cause = judge(log)
    assert (cause.rule, cause.line) == ("disk-full", (edge - shift) // 64 + 1)


def test_an_echoed_script_across_the_edge_of_a_window():
    script = stamped("##[group]Run acme/retry@v1\nwith:\n" + "  a: b\n" * 50 + f"  on: {FULL}\n##[endgroup]")
    filler = b"x\n" * ((BLOCK - MARGIN - 100) // 2)
    assert judge(filler + script + filler).verdict == "unknown"


def test_one_endless_line_takes_little_memory():
    tracemalloc.start()
    cause = judge_log(chain(repeat(b"." * 65536, 1000), [FULL.encode()], repeat(b"." * 65536, 10)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause.line == 1 and "No space left on device" in cause.lines[0] and len(cause.lines[0]) < 400
    assert peak < 20_000_000


PIECES = [text.encode() for _, text in EVERY_MESSAGE] + [
    *(b"\n", b"\r", b"\x1b[", b"\x1b[36;1m", b"\xff", b"##[group]Run ", b"##[endgroup]", CANCEL.encode()),
    *(b"2026-13-45T00:00:00.0Z ", b"2026-03-04T00:00:00.0Z ", b"3 passed in 1s", b"ci-matrix guard: hung: "),
]


@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=9), max_size=30), st.integers(1, 50))
def test_any_bytes_in_any_chunks_give_one_printable_verdict(pieces, size):
    log = b"".join(pieces)
    judged = judge_log(log[place : place + size] for place in range(0, len(log), size))
    assert judged == judge(log)
    assert not any(set(line) & set("\x1b\r\n") for each in (judged, *judged.also) for line in each.lines)
