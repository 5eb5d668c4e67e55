"""Run records of a Gaudi nightly, for tests of what reads them."""

import dataclasses
from datetime import datetime, timedelta, timezone

from ci_matrix.agent.record import JobFacts, Record, Step, dump_record
from ci_matrix.core.findings import Finding, Level, Verdict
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
        steps=[
            Step("pytest", verdict, start, minutes * 60, int(verdict is not Verdict.PASSED), 60, 900, 3600)
        ],
    )
    return dataclasses.replace(usual, **facts)


def save(folder, *records):
    """As `gh run download` leaves them, a folder for each artifact. Returns the files."""
    paths = [
        folder / f"artifact-{len(list(folder.glob('*'))) + n}" / "record.json" for n in range(len(records))
    ]
    for path, record in zip(paths, records, strict=True):
        path.parent.mkdir(parents=True)
        path.write_bytes(dump_record(record))
    return paths
