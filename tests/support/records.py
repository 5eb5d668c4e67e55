"""Run records of a Gaudi nightly, for tests of what reads them."""

import dataclasses
from datetime import datetime, timedelta, timezone

from ci_matrix.agent.record import JobFacts, Record, Step, dump_record
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.test_results import TestResults
from ci_matrix.vendors.model import Host

FIRST_NIGHT = datetime(2026, 3, 1, 0, 23, tzinfo=timezone.utc)
IMAGE = "vault.habana.ai/gaudi-docker/{}/ubuntu22.04/habanalabs/pytorch-installer:latest"
MISMATCH = Finding(
    "gaudi-known-pair",
    Level.ERROR,
    Verdict.MISMATCH,
    "gaudi 1.20.0 does not fit driver 1.18.0",
    "install 1.19.1 on the host",
    "a field report",
    software="gaudi 1.20.0",
    subject="driver",
    actual="1.18.0",
)


def night(number, verdict="passed", *, release="1.19.0", driver="1.18.0", minutes=40, job=None, **facts):
    """The final record of one night. `job` and `facts` replace fields of JobFacts and of Record."""
    start, verdict = FIRST_NIGHT + timedelta(days=number), Verdict(verdict)
    usual_job = JobFacts(
        repository="acme/trainer",
        server_url="https://github.com",
        workflow="nightly",
        workflow_file=".github/workflows/nightly.yml",
        id="unit-tests",
        run_id=1000 + number,
        attempt=1,
        event="schedule",
        branch="main",
        commit="a" * 40,
    )
    usual = Record(
        verdict=verdict,
        preflight=verdict if verdict is Verdict.MISMATCH else Verdict.OK,
        started_at=start,
        recorded_at=start + timedelta(minutes=minutes),
        job=dataclasses.replace(usual_job, **(job or {})),
        runner="runner-x",
        kernel="5.15.0",
        host=Host("gaudi", "HL-225", 8, driver, driver),
        image=IMAGE.format(release),
        software=f"gaudi {release}",
        packages={"pytest": "8.3.4", "torch": "2.5.1"},
        findings=[MISMATCH] if verdict is Verdict.MISMATCH else [],
        steps=[Step("pytest", verdict, start, minutes * 60, int(verdict is not Verdict.PASSED), 60, 900, 3600)],
    )
    return dataclasses.replace(usual, **facts)


def with_tests(number, outcomes, **more):
    """The record of a night on a commit of its own. `outcomes` gives each test's, by its id."""
    tests = TestResults.of((test, outcome, 0.5) for test, outcome in outcomes.items())
    job = {"commit": f"{number + 1:07}".ljust(40, "c"), **more.pop("job", {})}
    return night(number, more.pop("verdict", "failed" if tests.failed else "passed"), job=job, tests=tests, **more)


def save(folder, *records):
    """As `gh run download` leaves them, a folder for each artifact. Returns the files."""
    paths = [folder / f"artifact-{len(list(folder.glob('*'))) + n}" / "record.json" for n in range(len(records))]
    for path, record in zip(paths, records, strict=True):
        path.parent.mkdir(parents=True)
        path.write_bytes(dump_record(record))
    return paths


def example_month():
    """Thirty made-up nights of three cells, for the README's picture and the page's tests."""
    hang = Finding(
        "stall-timeout",
        Level.ERROR,
        Verdict.HUNG,
        "no progress for 15m, and the stacks stay in a known wait",
        "look at where it waits",
    )
    h100 = {"runner": "h100-1", "image": "pytorch/pytorch:2.6.0-cuda12.4-cudnn9-devel", "software": "cuda 12.4"}
    for number in range(30):
        wobble = number * 7 % 5
        is_bumped = number >= 28
        yield night(
            number,
            "mismatch" if is_bumped else "failed" if number == 9 else "passed",
            release="1.20.0" if is_bumped else "1.18.0",
            minutes=1 if is_bumped else 39 + wobble,
        )
        host = Host("cuda", "NVIDIA H100 80GB HBM3", 8, "550.90.07" if number < 17 else "570.124.06")
        metrics = {"loss": 7.5 + wobble / 100, "tokens_per_second": (7280 if number < 17 else 7710) + 9 * wobble}
        steps = (
            [Step("Train", Verdict.HUNG, findings=[hang])]
            if number == 12
            else [Step("Train", Verdict.PASSED, None, 1500, 0, 500, 600, 2400)]
        )
        job = {"workflow": "profiling", "id": "deepseek-v3"}
        yield night(
            number,
            steps[0].verdict,
            minutes=26 + wobble,
            job=job,
            host=host,
            steps=steps,
            metrics={} if number == 12 else metrics,
            **h100,
        )
        if number != 21:
            yield night(
                number,
                release="1.20.0",
                driver="1.19.1",
                minutes=41 + wobble,
                job={"id": "unit-tests--gaudi-next"},
                runner="runner-y",
            )


def busy_month(hub, nights=30):
    """Fills the stand-in for GitHub with 8 workflows of 25 cells. For two nights, four things have been wrong."""
    lost = ["The self-hosted runner: gaudi-7 lost communication with the server."]
    late = ["The job has exceeded the maximum execution time of 5h0m0s"]
    names = ("unit", "inference", "training", "kernels", "zero", "compile", "pipeline", "models")
    for place, workflow in enumerate(map(hub.workflow, names)):
        for day in range(nights):
            run, is_bad = workflow.run(hours_ago=24 * day), day < 2
            for row in range(25):
                name, runner = f"tests (py3.{9 + row % 5}, shard {row // 5})", f"gaudi-{row % 6}"
                if is_bad and place == 0:
                    record = night(0, "mismatch", release="1.20.0", runner=runner)
                    run.job(name, "failure", minutes=1, runner=runner).record(record)
                elif is_bad and place in (1, 2, 3) and row < 4:
                    run.job(name, "failure", runner="gaudi-7", annotations=lost)
                elif is_bad and place == 4 and row < 3:
                    run.job(name, "cancelled", minutes=300, runner=runner, annotations=late)
                elif (is_bad and (place, row) == (5, 0)) or (day > 2 and (day * 7 + row * 3 + place) % 97 == 0):
                    run.job(
                        name, "failure", runner=runner, log="FAILED tests/test_graph.py::test_break - assert 2 == 1"
                    )
                else:
                    job = run.job(name, minutes=35 + (row + day) % 9, runner=runner)
                    if day < 3 and (place == 0 or row < 6):
                        job.record(night(0, release="1.18.0", runner=runner))
