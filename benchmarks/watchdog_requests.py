"""Requests in a sweep of 50 scheduled workflows, each with ten nights behind it. Downloads are counted too."""

import tempfile
from pathlib import Path

from measuring import figure, finish

from tests.support import job_logs
from tests.support.cli import ci_matrix, write_files
from tests.support.github_server import GitHubServer
from tests.support.records import night

TIMEOUT = "The job has exceeded the maximum execution time of 5h0m0s"
WRONG = [
    lambda run: run.job("tests", "failure").record(night(1, "mismatch", release="1.20.0")),
    lambda run: run.job("tests", "cancelled", annotations=[TIMEOUT], log=job_logs.red("")),
    lambda run: run.job("tests", "in_progress"),
    lambda run: run.job("tests", "queued", labels=["nobody"]),
    lambda run: run.job("tests", "failure", log=job_logs.red("GPU has fallen off the bus")),
]


def requests(wrong, with_checkout):
    with GitHubServer() as hub, tempfile.TemporaryDirectory() as folder:
        for number in range(50):
            workflow = hub.workflow(f"nightly-{number}")
            for job in workflow.nights(*[40] * 10):
                job.record(night(0))
            run = workflow.run(sha=f"{number:040}")
            WRONG[number % len(WRONG)](run) if number < wrong else run.job().record(night(1))
        result = ci_matrix(write_files(Path(folder), hub.files if with_checkout else {}), "watchdog", env=hub.env)
        assert result.code == 0 and len(hub.issues) == wrong, result.out + result.err
        return len(hub.requests) + len(hub.downloads)


for with_checkout in (True, False):
    where = "in a checkout" if with_checkout else "with no checkout"
    figure(f"a quiet sweep, {where}", requests(0, with_checkout), 30)
    figure(f"ten gone wrong, {where}", requests(10, with_checkout), 150)
finish()
