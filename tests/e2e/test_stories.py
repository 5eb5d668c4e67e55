"""Several parts together, as a team would meet them."""

import json
import sys

import jsonschema
import pytest

from tests.support.act import REPOSITORY, run_workflow
from tests.support.cli import CHECKOUT, ci_matrix, write_files
from tests.support.github_server import TOKEN, GitHubServer
from tests.support.github_state import zipped
from tests.support.machines import GAUDI_IMAGE, gaudi, nvidia_csv, script
from tests.support.programs import guarded
from tests.support.projects import project, rendered_jobs, simple_job, workflow

pytestmark = pytest.mark.system

NIGHTLY, WATCHDOG = ".github/workflows/nightly.yml", ".github/workflows/ci-matrix-watchdog.yml"
ANOTHER_CHANNEL = """\
      - run: 'echo "news: $ISSUE"'
        env:
          ISSUE: ${{ fromJSON(steps.sweep.outputs.json).issues[0].url }}
"""
TRAINING = """
import os, torch
model = torch.compile(lambda x: x.sin().clone().cos().sum())  # a pass removes the clone
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    print(f"step: 1  loss: {model(torch.ones(8)).item():.4f}  memory: 0.10GiB(1%)  tps: 1,000  mfu: N/A")
os.makedirs("outputs/traces/iteration_1")
profiler.export_chrome_trace("outputs/traces/iteration_1/rank0_trace.json")
"""


def night_under_act(folder, release, driver):
    text = workflow(simple_job("{image: gaudi, container: false}"), "{schedule: [{cron: '23 0 * * *'}]}")
    rendered_jobs(project(folder, runners={}, text=text, settings=f"images:\n  gaudi: {GAUDI_IMAGE.format(release)}"))
    return run_workflow(folder, NIGHTLY, event="schedule", tools=gaudi(driver))


def serve(run, hub_workflow, hours_ago):
    job = hub_workflow.run(hours_ago=hours_ago).job("tests", run.jobs["tests"])
    for name, files in run.artifacts.items():
        job.run.artifact(name, zipped(files))


def test_the_deepspeed_night_is_explained_marked_once_and_closed(tmp_path):
    folder = tmp_path / "project"
    good, bad, upgraded = (
        night_under_act(folder, *pair) for pair in (("1.19.0", "1.18.0"), ("1.20.0", "1.18.0"), ("1.20.0", "1.19.1"))
    )

    records = {
        f"{number}/{name}/record.json": files["record.json"]
        for number, run in enumerate((good, bad))
        for name, files in run.artifacts.items()
    }
    schema = json.loads((CHECKOUT / "ci_matrix/schemas/record.schema.json").read_text())
    for data in records.values():
        jsonschema.validate(json.loads(data), schema)
    story = "\n".join(ci_matrix(write_files(tmp_path / "records", records), "explain", ".").out.splitlines()[:3])
    for words in (
        "mismatch",
        "from gaudi 1.19.0 to gaudi 1.20.0",
        "the host stayed on driver 1.18.0",
        "1.19.1, the lowest",
    ):
        assert words in story

    with GitHubServer(REPOSITORY) as hub:
        nightly = hub.workflow()
        serve(good, nightly, 9)
        serve(bad, nightly, 3)
        sweep = (folder / WATCHDOG).read_text().replace("- name: Mark ", "- id: sweep\n        name: Mark ")
        write_files(folder, {WATCHDOG: sweep + ANOTHER_CHANNEL})
        run = run_workflow(folder, WATCHDOG, env={"GITHUB_API_URL": hub.url}, secrets={"GITHUB_TOKEN": TOKEN})
        assert run.code == 0 and "mismatch" in run.summary, run.log
        assert f"news: {hub.issues[0]['html_url']}" in run.log
        assert "from gaudi 1.19.0 to gaudi 1.20.0" in hub.issues[0]["body"] and hub.statuses[0]["state"] == "failure"
        hub.requests.clear()
        assert ci_matrix(folder, "watchdog", env=hub.env).code == 0 and hub.writes == []
        serve(upgraded, nightly, 1)
        ci_matrix(folder, "watchdog", env=hub.env)
        assert [issue["state"] for issue in hub.issues] == ["closed"]


def test_a_job_from_a_toml_list_runs_and_leaves_its_artifacts(tmp_path):
    job_list = f"""
        [[jobs]]
        name = "bench"
        gpus = 4
        gpu_model = "H20"
        hosts = ["host0"]
        command = 'timeout 60 mkdir -p "$ROOT" && printenv TOKENS >"$ROOT/result"'
        artifacts = ["artifacts/bench"]
        env = {{TOKENS = "01 2: #4 $HOME", ROOT = "{tmp_path}/shared/artifacts/bench"}}
    """
    folder = write_files(tmp_path / "project", {"jobs.toml": job_list})
    assert ci_matrix(folder, "import", "jobs.toml").code == ci_matrix(folder, "render").code == 0
    run = run_workflow(
        folder, ".github/workflows/jobs.yml", tools={"nvidia-smi": script(nvidia_csv("570.86.15", ["NVIDIA H20"] * 8))}
    )
    assert run.code == 0 and run.artifacts["bench-1"] == {"result": b"01 2: #4 $HOME\n"}, run.log
    assert {step.verdict for step in run.record().steps} == {"passed"}


def test_a_real_compile_and_profile_go_through_the_guard_traces_and_tlparse(tmp_path):
    write_files(tmp_path, {"train.py": TRAINING})
    flags = ("--profile", "profile", "--stall-timeout", "2m", "--busy-timeout", "off")
    run = guarded(
        tmp_path, [sys.executable, "train.py"], *flags, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / ".cache")}
    )
    assert run.code == 0 and json.loads((tmp_path / "profile/metrics.json").read_text())["tokens_per_second"] == 1000, (
        run.err
    )
    out = ci_matrix(tmp_path, "traces", "profile").out
    assert (
        out.startswith("trace iteration 1 rank 0: profile/outputs/")
        and "changed nothing: " in out
        and "cut off" not in out
    ), out
    assert list(tmp_path.glob("profile/tlparse/*/index.html")) and list(
        tmp_path.glob("profile/graph-diffs/*/*.diff")
    ), out
