"""Causes that no list holds are known by their kind of words, but only where they ended the job."""

import pytest

from ci_matrix.diagnosis.logs.error_lines import LAST_LINES
from ci_matrix.diagnosis.logs.first_cause import judge_log
from tests.support.job_logs import FAILURE, green, red, stamped, step

WRONG_GPU = "RuntimeError: the fused kernel requires SM100 or newer"
KINDS = [
    (WRONG_GPU, "mismatch", "wrong-architecture"),
    ("scan: this build is not compatible with your GPU", "mismatch", "wrong-architecture"),
    ("ValueError: gfx906 is not supported", "mismatch", "wrong-architecture"),
    ("RuntimeError: rocWMMA on ROCm met an unsupported architecture", "mismatch", "wrong-architecture"),
    ("solver: CUDA kernels compiled for sm_70 cannot run on this card", "mismatch", "wrong-architecture"),
    ("solver: the kernel is for sm90, but was built for sm70", "mismatch", "wrong-architecture"),
    ("OSError: /usr/local/Ascend/lib/libops.so: undefined symbol: _ZN3ops3AddEv", "mismatch", "library-mismatch"),
    ("ImportError: /usr/lib/habanalabs/libhcl.so: undefined symbol: hlthunk_open", "mismatch", "library-mismatch"),
    ("ImportError: the extension was built with CUDA 11.8, but 12.4 is loaded", "mismatch", "library-mismatch"),
    ("solver: the Gaudi firmware is too old for this release", "mismatch", "driver-too-old"),
    ("[rank3]: RuntimeError: shmem barrier timed out", "hung", "collective-timeout"),
    ("dispatch timeout on rank 3, channel 2", "hung", "collective-timeout"),
    ("fatal: NPU task hang", "hung", "device-timeout"),
    ("solver: cuInit failed (999)", "runner-fault", "device-start-failed"),
    ("i915 0000:3a:00.0: firmware i915/guc.bin: fetch failed -ENOENT", "runner-fault", "device-start-failed"),
    ("RuntimeError: no usable GPUs were found", "failed", "device-not-found"),
    ("solver: not enough device memory for the grid", "failed", "out-of-device-memory"),
    ("##[error]Error downloading the tool: read ECONNRESET", "failed", "download-failed"),
]


@pytest.mark.parametrize(("text", "verdict", "rule"), KINDS)
def test_a_kind_of_sentence_names_the_cause_of_a_red_log_only(text, verdict, rule):
    for log in (red(f"starting\n{text}"), f"starting\n{text}\n".encode()):
        cause = judge_log([log])
        assert (cause.verdict, cause.rule, cause.lines) == (verdict, rule, (text.removeprefix("##[error]"),))
        assert cause.lines[0] in log.decode().split("\n")[cause.line - 1]
    assert judge_log([green(text.removeprefix("##[error]"))]).verdict == "passed"


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: [gfx950] unsupported layout: the output needs contiguous rows",
        "ValueError: unsupported model architecture for CUDA graphs",
        "ImportError: the vllm-ascend adapter requires a vLLM version with this model",
        "ImportError: /opt/cuda/libops.so: version `GLIBCXX_3.4.32' not found",
        "TypeError: barrier() got an unexpected keyword argument 'timeout'",
        "AssertionError: expected a timeout on rank 1",
        "amdgpu 0000:03:00.0: Direct firmware load for amdgpu/optional.bin failed with error -2",
        "RuntimeError: the GPU firmware query failed",
        "TimeoutError: the server did not answer",
        "calling init_process_group with timeout=600",
        "UserWarning: the fused kernel requires SM100",
        "the fused kernel requires SM100, falling back to the plain one",
        "INFO the fused kernel requires SM100",
        "tests/test_a.py::test_fused SKIPPED (requires SM100)",
        '    raise RuntimeError("the fused kernel requires SM100")',
        "+ echo the fused kernel requires SM100",
        f"{WRONG_GPU}\nKeyError: 'lr'",
        "the fused kernel requires SM100" + "\nstep" * LAST_LINES,
    ],
)
def test_the_same_words_in_another_sense_or_place_blame_nothing(text):
    assert judge_log([red(text)]).verdict == "failed"


def test_an_earlier_step_and_the_script_are_no_last_words():
    log = stamped(step("./probe", "the fused kernel requires SM100"), step("./fit  # requires SM100"), FAILURE)
    assert judge_log([log]).rule == "failed"


def test_last_words_say_more_than_a_crash_and_a_rank_is_named_unless_it_waited():
    assert judge_log([red("dispatch timeout on rank 3\nAborted (core dumped)")]).verdict == "hung"
    assert judge_log([red(f"[rank2]: {WRONG_GPU}")]).reason.startswith("on rank 2, ")
    assert judge_log([red("[rank2]: RuntimeError: shmem barrier timed out")]).reason.startswith("ranks waited")


def test_a_stack_does_not_push_the_last_words_out_of_reach():
    stack = "".join(f"\n[node:9] [{depth}] libc.so.6(abort+0x148)[0x2aaab3fe98f8]" for depth in range(3 * LAST_LINES))
    assert judge_log([red(f"the fused kernel requires SM100{stack}")]).verdict == "mismatch"
    assert judge_log([red("the fused kernel requires SM100" + "\nstep" * (LAST_LINES - 1))]).verdict == "mismatch"


def test_failed_tests_are_named_by_their_errors_only_if_these_agree():
    def summary(second):
        return red(f"FAILED a.py::test_x - {WRONG_GPU}\nFAILED a.py::test_y - {second}\n2 failed in 1s")

    cause = judge_log([summary(WRONG_GPU)])
    assert cause.verdict == "mismatch" and cause.reason.endswith("2 tests failed: a.py::test_x, a.py::test_y")
    assert judge_log([summary("assert 1 == 2")]).rule == "tests-failed"
    assert judge_log([red(f"FAILED a.py::test_x - {WRONG_GPU}\n1 failed in 1s")]).verdict == "mismatch"
    for listed in ("", "FAILED a.py::test_x - assert 1 == 2"):
        assert judge_log([red(f"{listed}\n1 failed in 1s")]).rule == "tests-failed"


def test_an_extension_for_another_torch_is_a_mismatch_and_says_how_to_rebuild_it():
    cause = judge_log([red("ImportError: /site/flash_cuda.so: undefined symbol: _ZN3c105ErrorC2Ev")])
    assert cause.verdict == "mismatch" and "--no-build-isolation" in cause.fix


def test_a_tools_own_error_line_is_the_reason_where_nothing_else_is_known():
    output = "starting\nerror: the lock is held\nmake: error: exit status 2"
    assert judge_log([red(output)]).reason == "error: the lock is held"
    assert judge_log([red("make: error: exit status 2")]).reason.startswith("a step failed")


@pytest.mark.parametrize("rank", ["", "[rank2]: "])
@pytest.mark.parametrize(("exception", "verdict"), [("RuntimeError", "mismatch"), ("KeyError", "failed")])
def test_the_lines_below_an_exception_explain_it_unless_it_is_a_bug(rank, exception, verdict):
    assert judge_log([red(f"{rank}{exception}: no scan\nthe fused kernel requires SM100")]).verdict == verdict
