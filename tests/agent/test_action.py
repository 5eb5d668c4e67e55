import json

import pytest

from tests.support.action import Job
from tests.support.machines import GAUDI_IMAGE, gaudi, nvidia_csv, script

NEXT = GAUDI_IMAGE.format("1.20.0")


def plan(**runner):
    return json.dumps({"runners": [{"names": ["runner-x"], "kind": "gaudi", **runner}]})


@pytest.mark.parametrize(
    ("tools", "inputs", "verdict", "code"),
    [
        (gaudi("1.19.1"), {}, "ok", 0),
        (gaudi("1.18.0"), {}, "mismatch", 1),
        (gaudi("1.18.0"), {"preflight": "warn"}, "mismatch", 0),
        (gaudi("1.18.0"), {"preflight": "off"}, "unknown", 0),
        (gaudi("1.19.1", devices=2), {"devices": "4"}, "mismatch", 1),
        (gaudi("1.19.1"), {"model": "gaudi3"}, "mismatch", 1),
        (gaudi("1.19.1", used=90000), {}, "warn", 0),
        (gaudi("1.20.0"), {"plan": plan(driver="1.19.1")}, "drift", 0),
        (gaudi("1.19.1", devices=7), {"plan": plan(devices=8)}, "runner-fault", 1),
        (gaudi("1.19.1"), {"plan": plan(maintenance="new fans")}, "runner-fault", 1),
        ({"hl-smi": script("habanalabs driver is not loaded or no AIPs available\n", 1)}, {}, "runner-fault", 1),
        ({}, {}, "unknown", 0),
    ],
)
def test_preflight_stops_a_job_only_on_a_mismatch_or_a_fault(tmp_path, tools, inputs, verdict, code):
    job = Job(tmp_path, tools)
    done = job.preflight(image=NEXT, **inputs)
    assert (done.returncode, job.record().verdict) == (code, verdict), done.stdout
    assert f"verdict={verdict}\n" in job.read("GITHUB_OUTPUT") and verdict in job.read("GITHUB_STEP_SUMMARY")
    step = job.step("echo cleaned up")  # after a stop, GitHub starts only steps such as `if: always()` ones
    assert (step.returncode, step.stdout) == (0, "cleaned up\n")


def test_what_is_installed_wins_over_the_images_name(tmp_path):
    tools = {"nvidia-smi": script(nvidia_csv("570.86.15", ["NVIDIA GeForce RTX 4090"]))}
    job = Job(tmp_path, tools, CI_MATRIX_CONTAINER_ID="1", CUDA_VERSION="13.0.1")
    assert job.preflight(image="acme/ci:cuda12.4").returncode == 1
    assert job.record().software == "cuda 13.0.1"


def test_the_log_tells_the_host_and_the_record_names_the_node_and_the_devices(tmp_path):
    listing = "index, uuid, name, driver_version\n0, GPU-1f2e, NVIDIA L4, 550.90.07\n"
    job = Job(tmp_path, {"nvidia-smi": script(listing)}, NODE_NAME="worker-3")
    told = 'ci-matrix host: {"kind": "cuda", "model": "NVIDIA L4", "devices": 1, "driver": "550.90.07"'
    assert told in job.preflight().stdout
    assert (job.record().node, job.record().devices[0].uuid) == ("worker-3", "GPU-1f2e")


def test_bad_inputs_are_all_named(tmp_path):
    done = Job(tmp_path).preflight(devices="many", stall_timeout="15")
    assert done.returncode == 1 and "input devices" in done.stdout and "has no unit" in done.stdout


def test_the_jobs_own_modules_do_not_shadow_the_agents(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    job = Job(tmp_path, gaudi("1.19.1"), PYTHONPATH=str(tmp_path))
    assert job.preflight(image=NEXT).returncode == 0 and job.record().verdict == "ok"


def test_the_final_record_has_named_facts_and_no_environment(tmp_path):
    job = Job(tmp_path, gaudi("1.19.1"), GITHUB_SHA="c0ffee", UNRELATED="not-a-fact")
    job.preflight(image=NEXT)
    job.step("sleep 0.6; exit 3", CI_MATRIX_STEP="pytest")
    record = job.finish("failure")
    (step,) = record.steps
    assert (record.verdict, record.host.firmware, record.job.commit, record.image) == (
        "failed",
        "1.19.1",
        "c0ffee",
        NEXT,
    )
    assert (step.name, step.exit_code, step.verdict) == ("pytest", 3, "failed") and step.longest_gap_seconds >= 0.5
    assert record.kernel and record.python and "not-a-fact" not in job.uploaded()


def test_upload_output_adds_the_jobs_words_to_the_evidence_without_the_secrets_that_are_known(tmp_path):
    job = Job(tmp_path, gaudi("1.19.1"), CI_MATRIX_SECRETS="LICENCE", LICENCE="first-hidden")
    job.preflight(image=NEXT, stall_timeout="1s", upload_output="true")
    job.step("echo ::add-mask::second-hidden", CI_MATRIX_STEP="log in")
    said = "echo $LICENCE second-hidden third-hidden ghp_hiddenhiddenhiddenhidden visible; sleep 1000"
    done = job.step(said, CI_MATRIX_SECRET_1="third-hidden")
    record = job.finish("failure")
    assert (done.returncode, record.verdict, record.steps[1].evidence) == (124, "hung", "evidence/step-2")
    assert done.stdout.count("::error") == 1 and "### Hung" in job.read("GITHUB_STEP_SUMMARY")
    assert "visible" in job.uploaded() and "HL-225" in job.uploaded()
    assert "hidden" not in job.uploaded() and "sleep 1000" in job.uploaded()
    assert "visible" not in job.read("GITHUB_STEP_SUMMARY") + str(record)  # which the watchdog and the page show


def test_a_step_gets_a_last_look_before_githubs_limit_and_runs_on(tmp_path):
    job = Job(tmp_path, gaudi("1.19.1"))
    job.preflight(image=NEXT)
    done = job.step("for i in $(seq 40); do echo step $i; sleep 0.1; done", CI_MATRIX_STEP_MINUTES="0.04")
    assert done.returncode == 0 and "timeout-minutes will end this step" in done.stdout and "::" not in done.stdout
    assert job.finish().verdict == "passed" and "near-timeout/processes.txt" in job.uploaded()
