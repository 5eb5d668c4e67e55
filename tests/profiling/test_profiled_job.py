"""A two-rank training job on GitHub's own runner, with real torch.compile, torch.profiler and tlparse."""

import csv
import fnmatch
import platform
import re
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import pytest

from ci_matrix.agent.profiling.compile_logs import tlparse_program
from tests.support.cli import ci_matrix, write_files
from tests.support.worker import run_job

pytestmark = pytest.mark.system

# The graph needs no generated kernel, so compiling it takes seconds. The traces' names do not tell their ranks.
TRAINING = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
forward = torch.compile(lambda x, w, b: (x @ w + b).view(4, 4))
inputs = torch.ones(4, 4), torch.ones(4, 4), torch.ones(4)
forward(*inputs)
with torch.profiler.profile(on_trace_ready=torch.profiler.tensorboard_trace_handler("log")):
    loss = forward(*inputs).mean()
    dist.all_reduce(loss)
print(f"step: 1  loss: {loss.item():.3f}", flush=True)
dist.destroy_process_group()
"""
CONFIGURATION = """\
{
  // The launcher decides the number of ranks.
  "train_batch_size": "auto",
  "zero_optimization": {"stage": 2},
}
"""
PYTHON = f"/run/python/bin/python3.{sys.version_info.minor}"
WORKFLOW = f"""\
name: profiling
on: workflow_dispatch
jobs:
  train:
    runs-on: self-hosted
    env:
      GLOO_SOCKET_IFNAME: lo
      LD_LIBRARY_PATH: /run/python/lib
      TORCHINDUCTOR_FORCE_DISABLE_CACHES: "1"
      USER: runner
    steps:
      - uses: actions/checkout@v4
      - uses: acme/ci-matrix@v1
        with: {{guard-steps: all, profile: true, upload-output: true, settings: ds_config.json, preflight: "off"}}
      - run: |
          {PYTHON} -m venv --without-pip ~/env
          echo /run/packages >"$(echo ~/env/lib/*/site-packages)/tests.pth"
          cp /run/programs/tlparse ~/env/bin
          echo "TORCHINDUCTOR_CACHE_DIR=$RUNNER_TEMP/inductor" >>"$GITHUB_ENV"
      - run: ~/env/bin/python -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2 train.py
      - uses: acme/ci-matrix@v1
        if: always()
        with: {{finish: true}}
"""


def test_the_summary_has_both_ranks_and_the_record_exports(tmp_path):
    # The job trains with the tests' own Python and packages, which are not on its PATH.
    mounts = {
        "python": sys.base_prefix,
        "packages": distribution("torch").locate_file(""),
        "programs": Path(tlparse_program()).resolve().parent,
    }
    job = run_job(WORKFLOW, project={"train.py": TRAINING, "ds_config.json": CONFIGURATION}, mounts=mounts, limit=400)
    assert job.conclusion == "success" and not job.annotations, job.log
    ((name, profile),) = [(name, files) for name, files in job.artifacts.items() if ".profile." in name]

    traces = dict(re.findall(r"- trace rank (\d): `(.*)`", job.summary))
    assert list(traces) == ["0", "1"], job.summary
    assert all(f'"rank": {rank},'.encode() in profile[path] for rank, path in traces.items())
    diffs = re.findall(r"passes that changed the graph: `.*post_grad_graph.*`, with diffs in `(.*)`", job.summary)
    changes = [text for path, text in profile.items() for folder in diffs if path.startswith(folder)]
    assert len(diffs) == 2 and sum(bool(re.search(rb"(?m)^\+.*addmm", text)) for text in changes) == 2
    reports = re.findall(r"tlparse's report: `(.*)`", job.summary)
    assert len(reports) == 2 and set(reports) <= set(profile)
    (pattern,) = re.findall(r"gh run download \d+ -R \S+ -p '(\S+)'", job.summary)
    assert fnmatch.filter(job.artifacts, pattern) == [name]

    (final,) = [files for name, files in job.artifacts.items() if ".final." in name]
    assert ci_matrix(write_files(tmp_path, final), "export", "record.json", "--to", "csv").code == 0
    (row,) = csv.DictReader((tmp_path / "ci-matrix-runs.csv").read_text().splitlines())
    expected = {"data_parallel_size": "2", "zero_stage": "2", "loss": "10.0", "torch": version("torch")}
    assert {name: row[name] for name in expected} == expected and row["python"] == platform.python_version()
