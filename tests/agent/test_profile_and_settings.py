import json
import os

import pytest

from ci_matrix.agent.profile import last_step
from ci_matrix.agent.run_settings import read_settings, settings_of
from tests.support.action import Job
from tests.support.programs import CHECKOUT

STEP = (
    "[rank0]:[titan] - INFO - \x1b[31mstep: {}  \x1b[32mloss:  7.53410  \x1b[38;2;180;60;0mgrad_norm: 10.6447  "
    "\x1b[36mmemory: 51.20GiB(64.7%)  tps: 7,282  tflops: 98.10  mfu: {}\x1b[39m\n"
)


def test_the_last_training_step():
    text = STEP.format(20, "10.02%") + STEP.format(19, "9%") + "validate step: 21  loss: 1.0\n"
    expected = {
        "step": 20,
        "loss": 7.5341,
        "grad_norm": 10.6447,
        "memory_gib": 51.2,
        "tokens_per_second": 7282,
        "tflops": 98.1,
    }
    assert last_step(text) == {**expected, "mfu_percent": 10.02}
    assert last_step(STEP.format(20, "N/A")) == expected


@pytest.mark.parametrize(
    ("configuration", "settings"),
    [
        (
            {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4},
            {"train_batch_size": 64, "micro_batch_size": 2, "gradient_accumulation_steps": 4, "data_parallel_size": 8},
        ),
        (
            {
                "train_batch_size": "auto",
                "bf16": {"enabled": "auto"},
                "fp16": {"enabled": False},
                "pipeline": {"stages": "auto"},
            },
            {},
        ),
        (
            {
                "zero_optimization": {"stage": 0, "cpu_offload": True, "offload_param": {"device": "nvme"}},
                "bfloat16": {"enabled": True},
            },
            {"zero_stage": 0, "offload_optimizer": "cpu", "offload_param": "nvme", "precision": "bf16"},
        ),
        ({"comet": {"api_key": "secret"}, "zero_optimization": {"offload_param": {"device": "secret"}}}, {}),
    ],
)
def test_deepspeed_settings(configuration, settings):
    assert settings_of(configuration) == settings


def test_torchtitan_settings(tmp_path):
    settings, problems = read_settings(str(CHECKOUT / "workflows/deepseek-v3.toml"), None)
    assert (
        not problems
        and {"data_parallel_size": 8, "expert_parallel_size": 4, "precision": "bf16"}.items() <= settings.items()
    )
    (tmp_path / "a.toml").write_text(
        '[job]\nnote = """\n[parallelism]\ntensor_parallel_degree = 9\n"""\n'
        "[parallelism]\ndata_parallel_shard_degree = -1 # rest"
    )
    assert read_settings(str(tmp_path / "a.toml"), None) == ({}, [])


def test_a_profile_and_settings_reach_the_record_even_after_a_hang(tmp_path):
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 3}, "comet": {"api_key": "in-hiding"}})
    )
    (tmp_path / "step").write_text(STEP.format(20, "10.02%"))
    (tmp_path / "old_trace.json").touch()
    os.utime(tmp_path / "old_trace.json", (0, 0))
    job = Job(tmp_path, HF_TOKEN="also-in-hiding")
    job.preflight(profile="true", settings="ds.json", stall_timeout="1s")
    job.step(
        'mkdir -p out/iteration_5 "$TORCH_TRACE"; touch out/iteration_5/rank0_trace.json.gz; cat step; '
        'echo $HF_TOKEN | tee "$TORCH_TRACE/dedicated_log_torch_trace_x.log"; '
        """echo '{"tp": 2, "token": "in-hiding"}' >"$CI_MATRIX_SETTINGS_FILE"; sleep 1000"""
    )
    record, profile = job.finish("failure"), tmp_path / "temp/ci-matrix/profile"
    assert (record.verdict, record.metrics["loss"], record.settings) == (
        "hung",
        7.5341,
        {"zero_stage": 3, "tensor_parallel_size": 2},
    )
    kept = sorted(path.name for path in profile.rglob("*") if path.is_file())
    assert kept == ["dedicated_log_torch_trace_x.log", "metrics.json", "output.log", "rank0_trace.json.gz"]
    assert "7,282" in job.read("GITHUB_STEP_SUMMARY") and "profile-artifact=" in job.read("GITHUB_OUTPUT")
    assert "hiding" not in job.uploaded() + job.finished.stdout
