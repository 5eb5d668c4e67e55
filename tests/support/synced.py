"""Workflows and logs for tests of `sync`, and of what uses its files."""

import json

import yaml

from tests.support.job_logs import CLEAN_UP, stamped, step
from tests.support.machines import nvidia_table
from tests.support.projects import workflow

NIGHTLY = "{schedule: [cron: 0 0 * * *]}"
# Nothing in it tells where it runs, or with what.
OPAQUE = workflow("runs-on: ${{ vars.RUNNER }}\nsteps: [run: make test]", NIGHTLY)
H100 = ("self-hosted", "h100")
OBSERVED = "ci-matrix.observed.json"


def make_log(driver="550.90.07", installed="torch-2.5.1", model="NVIDIA H100 80GB HBM3", devices=2, before=""):
    """The log of a `make test` that shows its GPUs and installs its packages."""
    table = nvidia_table(driver, model, devices) if driver else ""
    pip = f"Successfully installed numpy-2.1.0 {installed}" if installed else ""
    return stamped(before, step("make test", f"nvidia-smi\n{table}pip install -r requirements.txt\n{pip}"), CLEAN_UP)


def night(flow, days_ago=0, *, name="tests", state="success", runner="gpu-1", labels=H100, log=None, **run):
    """Adds a run with one job, and returns the job."""
    return flow.run(hours_ago=3 + 24 * days_ago, **run).job(
        name, state, runner=runner, labels=labels, log=log or make_log()
    )


def observed(folder, job="tests", path=".github/workflows/nightly.yml"):
    return json.loads((folder / OBSERVED).read_text())["workflows"].get(path, {}).get(job)


def runner_files(folder):
    return {path.stem: yaml.load(path.read_text(), yaml.BaseLoader) for path in sorted(folder.glob("runners/*"))}


def observed_file(*runs, job="tests"):
    """ci-matrix.observed.json with these runs of one job. A run's `software` is {name: release}."""

    def entry(run):
        software = [
            {"origin": "wheel" if "==" in name else "container", "name": name, "release": release}
            for name, release in run.get("software", {}).items()
        ]
        return {"date": "2026-03-04", "labels": H100, **run, "software": software}

    workflows = {".github/workflows/nightly.yml": {job: list(map(entry, runs))}}
    return {OBSERVED: json.dumps({"schema": 1, "workflows": workflows})}
