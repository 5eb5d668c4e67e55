"""How a job's record, annotations and log together give one diagnosis."""

from dataclasses import replace
from datetime import timedelta

import pytest

from ci_matrix.agent.record import Record, Step
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.formats import as_annotation, as_text
from ci_matrix.diagnosis.judge import Evidence, judge_job
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.github import model
from tests.support.job_logs import green, red
from tests.support.records import FIRST_NIGHT, MISMATCH, night

NOW = FIRST_NIGHT + timedelta(hours=5)
OOM = "[rank6]: torch.OutOfMemoryError: CUDA out of memory."
TIMEOUT = "[rank0]: Watchdog caught collective operation timeout"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
TAKEN = "ValueError: Free memory on device (3/79 GiB) on startup is less than desired"
BUSY = "RuntimeError: Device acquire failed."
EITHER = "RuntimeError: CUDA error: unspecified launch failure"
NO_DEVICE = "RuntimeError: No CUDA GPUs are available"
RED = Step("fit", Verdict.FAILED)
SOUND = Record(preflight=Verdict.OK)
HELD = Record(preflight=Verdict.WARN, findings=[Finding.of("memory-held", Verdict.WARN, "GPU 0 is in use", "end it")])
GONE = Record(preflight=Verdict.OK, steps=[Step("fit", Verdict.RUNNER_FAULT)])


def judge(conclusion="failure", output=None, **evidence):
    job = model.Job(
        id=1,
        status="completed" if conclusion else "in_progress",
        conclusion=conclusion,
        runner_name="runner-x",
        started_at=FIRST_NIGHT,
        completed_at=NOW if conclusion else None,
        steps=(model.JobStep(name="lint", conclusion="success"), model.JobStep(name="fit", conclusion="failure")),
    )
    log = output and judge_log([(green if conclusion == "success" else red)(output)])
    return judge_job(Evidence(job, log=log, **evidence), NOW)


def note(message, title="", level="failure"):
    return model.Annotation(message=message, title=title, annotation_level=level)


def test_what_followed_the_first_cause_marks_nothing():
    assert judge(output=f"{OOM}\n{TIMEOUT}").rule == "out-of-device-memory"


@pytest.mark.parametrize(
    ("output", "record", "verdict", "said"),
    [
        (OOM, None, "failed", "ran out of memory"),
        (OOM, SOUND, "failed", "ran out of memory"),
        (OOM, HELD, "runner-fault", "before the job began, GPU 0 is in use"),
        (OOM, replace(HELD, findings=[Finding.of("hot", Verdict.WARN, "hot", "cool it")]), "failed", "ran out of"),
        ("KeyError: 'lr'", HELD, "failed", "KeyError"),
        (TAKEN, None, "failed", "already in use"),
        (BUSY, Record(), "runner-fault", "no Gaudi card"),
        (BUSY, SOUND, "failed", "preflight had found it free"),
        (TAKEN, SOUND, "failed", "preflight had found it free"),
        (TAKEN, HELD, "runner-fault", "started; before the job began"),
        (EITHER, SOUND, "failed", "points to the code"),
        (EITHER, GONE, "runner-fault", "the guard says"),
        (NO_DEVICE, SOUND, "runner-fault", "no working device"),
        (NO_DEVICE, replace(SOUND, steps=[Step("fit", Verdict.PASSED)]), "runner-fault", "no working device"),
        (NO_DEVICE, replace(SOUND, steps=[replace(RED, findings=HELD.findings)]), "runner-fault", "no working device"),
        (NO_DEVICE, replace(SOUND, steps=[RED]), "failed", "the devices were in order"),
        (ECC, replace(SOUND, steps=[RED]), "runner-fault", "uncorrectable"),
        (ECC, SOUND, "runner-fault", "uncorrectable"),
    ],
)
def test_the_record_settles_what_the_log_cannot(output, record, verdict, said):
    diagnosis = judge(output=output, record=record)
    assert diagnosis.verdict == verdict and said in diagnosis.reason
    assert ("points to the code" in diagnosis.reason) is (said == "points to the code")


def test_the_record_is_asked_for_wherever_it_could_settle_the_blame():
    outputs = (OOM, NO_DEVICE, TAKEN, EITHER, ECC, "KeyError: 'lr'")
    assert [output for output in outputs if not judge_log([red(output)]).unsettled] == [ECC, "KeyError: 'lr'"]


def test_a_hang_is_not_said_to_point_to_the_code():
    assert "the code" not in judge(output="RuntimeError: UR_RESULT_ERROR_DEVICE_LOST", record=SOUND).reason


@pytest.mark.parametrize(
    ("evidence", "verdict", "sure"),
    [
        ({"record": GONE}, "runner-fault", True),
        ({"record": Record(verdict=Verdict.HUNG)}, "hung", True),
        ({"record": night(0, "mismatch")}, "mismatch", True),
        ({"annotations": [note("gone", "ci-matrix: runner-fault (device-missing)")]}, "runner-fault", True),
        ({"annotations": [note("it is 570", "ci-matrix: drift", "warning")], "conclusion": "success"}, "drift", True),
        ({"annotations": [note("it is 570", "ci-matrix: drift", "warning")]}, "failed", False),
        ({"annotations": [note("slow", "ci-matrix: hung", "warning")]}, "failed", False),
        ({"annotations": [note("The runner lost communication with the server.")]}, "runner-fault", True),
        ({"annotations": [note("lost communication with the server", level="notice")]}, "failed", False),
        ({"annotations": [note("The runner has received a shutdown signal.")]}, "runner-fault", False),
        ({"annotations": [note("The operation was canceled.")]}, "failed", False),
        ({"output": ECC}, "runner-fault", False),
        ({"output": OOM, "record": HELD}, "runner-fault", False),
        ({"misfit": MISMATCH}, "mismatch", False),
        ({"misfit": MISMATCH, "record": SOUND}, "failed", False),
        ({"misfit": MISMATCH, "conclusion": "success"}, "passed", False),
        ({"conclusion": "timed_out"}, "hung", False),
        ({"conclusion": None, "earlier": [600] * 3}, "hung", False),
        ({"conclusion": None}, "running", False),
        ({"conclusion": "cancelled"}, "cancelled", False),
        ({"conclusion": "skipped"}, "cancelled", False),
        ({"conclusion": "success", "output": "+ nvidia-smi\nNo devices were found"}, "unknown", False),
        ({"conclusion": "success", "output": "fine"}, "passed", False),
        # What was measured outranks a worse guess from a message.
        ({"record": night(0, "mismatch"), "output": ECC}, "mismatch", True),
        ({"record": Record(verdict=Verdict.HUNG), "output": ECC}, "runner-fault", False),
    ],
)
def test_only_what_was_measured_is_sure(evidence, verdict, sure):
    diagnosis = judge(**evidence)
    assert (diagnosis.verdict, diagnosis.sure) == (verdict, sure)


def test_only_a_job_that_is_overdue_and_still_on_its_runner_is_stalled():
    assert judge(None, earlier=[600] * 3, misfit=MISMATCH).stalled
    assert not judge(None, misfit=MISMATCH).stalled
    assert not judge("cancelled", earlier=[600] * 3).stalled


def test_the_other_evidence_is_told_once_beside_the_cause():
    lines = judge("timed_out", f"{ECC}\n{TIMEOUT}").lines
    assert [line[:18] for line in lines[1:]] == ["also: GitHub ended", "also: ranks waited"]
    assert judge(record=night(0, "mismatch")).lines == ("a field report",)


@pytest.mark.parametrize("verdict", ["runner-fault", "mismatch"])
def test_what_preflight_only_warned_of_counts_once_the_job_has_gone_wrong(verdict):
    warned = [note("GPU 3 is gone", f"ci-matrix: {verdict} (device-missing)", "warning")]
    assert (judge(annotations=warned).verdict, judge(annotations=warned).rule) == (verdict, "device-missing")
    assert [judge(ending, annotations=warned).verdict for ending in ("success", None)] == ["passed", "running"]


def test_a_hang_that_the_guard_only_warned_of_explains_a_time_limit_and_nothing_else():
    warned = note("no progress for 15m\nrank 1 waits in barrier", "ci-matrix: warn (stall-timeout)", "warning")
    limit = note("The job has exceeded the maximum execution time of 5h0m0s")
    for cause in (judge("cancelled", annotations=[limit, warned]), judge("timed_out", annotations=[warned])):
        assert (cause.verdict, cause.reason) == ("hung", "no progress for 15m")
        assert cause.lines[0] == "rank 1 waits in barrier"
    endings = ("success", "failure", "cancelled")
    assert [judge(ending, annotations=[warned]).verdict for ending in endings] == ["passed", "failed", "cancelled"]
    other = note("GPU 0 is in use", "ci-matrix: warn (memory-held)", "warning")
    assert judge("timed_out", annotations=[other]).rule == "job-timeout"


def test_a_failure_without_a_log_names_its_step():
    assert judge().reason == "the step 'fit' failed"


def test_one_release_against_one_host_version_has_one_key_whoever_tells():
    on_runner = MISMATCH.on_runner("gaudi 7")
    annotation = as_annotation(on_runner, with_facts=True).split("::", 2)[2].replace("%0A", "\n")
    told = [
        judge(record=night(0, "mismatch", findings=[on_runner])),
        judge(annotations=[note(annotation, f"ci-matrix: mismatch ({MISMATCH.rule})")]),
        judge(misfit=replace(MISMATCH, message=f"by runners/2.yaml, {MISMATCH.message}", subject="firmware")),
        judge(output=f"ci-matrix preflight: {as_text(on_runner, with_facts=True)}"),
    ]
    assert {each.key for each in told} == {"mismatch:1.18.0,gaudi 1.20.0"}
    assert judge(misfit=replace(MISMATCH, software="gaudi 1.21.0")).key != told[0].key


def test_a_key_joins_one_cause_and_parts_unlike_ones():
    assert judge("timed_out").key == judge(None, earlier=[600] * 3).key
    assert judge(output=OOM).key == judge(output=OOM.replace("6", "2")).key
    assert judge(output="KeyError: 1").key == judge(output="KeyError: 2").key
    unlike = [OOM, ECC, EITHER, "KeyError: 1", "OSError: 1", "FAILED a.py::test_a", "FAILED a.py::test_b"]
    unlike += ["CUDA error: invalid argument", "CUDA error: invalid pitch argument"]
    assert len({judge(output=output).key for output in unlike}) == len(unlike)


def test_a_record_is_quoted_by_all_its_findings_of_that_verdict_and_no_other():
    gone = [Finding.of("device-missing", Verdict.RUNNER_FAULT, f"GPU {n} is gone", "reboot") for n in (1, 2)]
    cause = judge(record=Record(preflight=Verdict.RUNNER_FAULT, findings=[*HELD.findings, *gone]))
    assert (cause.reason, cause.lines) == ("GPU 1 is gone", ("GPU 2 is gone",))


def test_an_annotation_gives_its_reason_lines_and_next_step_even_while_the_job_runs():
    cause = judge(None, annotations=[note("no progress\nrank 1 waits\nfix: look there", "ci-matrix: hung")])
    assert (cause.rule, cause.lines, cause.fix) == ("guard-hung", ("rank 1 waits",), "look there")
    assert judge("success", annotations=[note("it is 570", "ci-matrix: drift", "warning")]).verdict == "drift"


def test_a_hang_that_the_guard_ended_is_sure_and_one_that_it_warned_of_is_not():
    ended = note("no progress", "ci-matrix: hung (stall-timeout)")
    warned = note("no progress", "ci-matrix: warn (stall-timeout)", "warning")
    assert [judge("timed_out", annotations=[each]).sure for each in (ended, warned)] == [True, False]


def test_a_record_without_a_preflight_does_not_overrule_the_runner_file():
    assert judge(misfit=MISMATCH, record=Record()).verdict == "mismatch"


def test_a_log_that_marks_nothing_does_not_overrule_githubs_conclusion():
    for conclusion, log, verdict in [("success", red(OOM), "passed"), ("failure", green("fine"), "failed")]:
        job = model.Job(id=1, status="completed", conclusion=conclusion, started_at=FIRST_NIGHT, runner_name="runner-x")
        assert judge_job(Evidence(job, log=judge_log([log])), NOW).verdict == verdict


def test_a_job_that_no_runner_took_is_stuck_unless_a_newer_run_took_its_place():
    job = model.Job(
        id=1, status="completed", conclusion="cancelled", created_at=NOW - timedelta(days=1), completed_at=NOW
    )

    def judged(*messages):
        return judge_job(Evidence(job, annotations=[note(message) for message in messages]), NOW)

    assert judged().verdict == judged("The operation was canceled.").verdict == "stuck-in-queue"
    assert (
        judged("The operation was canceled.", "Canceling since a higher priority waiting request").verdict
        == "cancelled"
    )
    assert "GitHub gave up waiting" in judged("The job was not acquired by Runner").reason
