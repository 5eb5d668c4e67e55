"""Requests in sweeps of 50 scheduled workflows with ten good nights behind them. One is a matrix of 250 rows.

It counts what GitHub's quota counts: every request to the API, and no download from storage. Each figure is the
worst of four cases: in a checkout with every run on a commit of its own, or with no checkout and one commit; and with
`watchdog.tests` on or off.
"""

import itertools
import tempfile
from pathlib import Path

from measuring import figure, finish

from tests.support import job_logs
from tests.support.cli import ci_matrix, write_files
from tests.support.github_clock import skipping_waits
from tests.support.github_server import GitHubServer
from tests.support.records import night
from tests.watchdog.nights import OFF_THE_BUS, TEST_FAILURE, TIMEOUT, mismatched

WORKFLOWS, ROWS = 50, 250
MOST_SWEEPS = 48  # a day's
MIXED = [
    lambda run, name, runner: run.job(name, "failure", runner=runner, log=TEST_FAILURE),
    lambda run, name, runner: mismatched(run, name, runner=runner),
    lambda run, name, runner: run.job(name, "cancelled", runner=runner, annotations=[TIMEOUT], log=job_logs.red("")),
    lambda run, name, runner: run.job(name, "failure", runner=runner, log=OFF_THE_BUS),
    lambda run, name, runner: run.job(name, "in_progress", runner=runner),
    lambda run, name, runner: run.job(name, "queued", labels=["self-hosted", "offline"]),
]
FAILED, MISMATCHED, TIMED_OUT, FAULTY, HUNG, QUEUED = MIXED


def passed(run, name, runner):
    run.job(name, runner=runner).record(night(1))


def failed_fast(run, name, runner):
    run.job(name, "cancelled" if run.jobs else "failure", runner=runner, log=TEST_FAILURE)


def sweeps(jobs, row, with_checkout, with_tests):
    """`jobs` take turns among the small workflows. Gives the first sweep's requests, the most of any later one, the
    issues, and the sweeps that it takes to read every row.
    """
    with GitHubServer() as hub, skipping_waits(), tempfile.TemporaryDirectory() as folder:
        hub.check_replies = False
        for number in range(WORKFLOWS):
            workflow = hub.workflow(f"nightly-{number}")
            for job in workflow.nights(*[40] * 10):
                job.record(night(0))
            run = workflow.run(sha=f"{number if with_checkout else 0:040}")
            if number:
                jobs[number % len(jobs)](run, "tests", f"runner-{number}")
            for each in range(0 if number else ROWS):
                row(run, f"tests ({each})", f"runner-{each % 40}")
        project, counts = write_files(Path(folder), hub.files if with_checkout else {}), []
        write_files(project, {"ci-matrix.yaml": f"watchdog: {{tests: {str(with_tests).lower()}}}"})
        has_rows_left, sweeps_to_read = True, 1
        while len(counts) < 2 or (has_rows_left and len(counts) < MOST_SWEEPS):
            hub.requests.clear()
            hub.quota = 1000
            result = ci_matrix(project, "watchdog", "--format", "json", env=hub.env)
            assert result.code == 0, result.out + result.err
            assert len({job["workflow"] for job in result.json["jobs"]}) == WORKFLOWS
            counts.append(len(hub.requests))
            has_rows_left = any(
                finding["rule"] in ("too-many-logs", "tests-wait") for finding in result.json["findings"]
            )
            sweeps_to_read += has_rows_left
            if len(counts) == 2 and not with_tests:
                assert not [write for write in hub.writes if "/issues" in write.path]
        return counts[0], max(counts[1:]), len(hub.issues), sweeps_to_read


NIGHTS = {
    "all is well": ([passed], passed, 30),
    "six causes, and fail-fast": (MIXED, failed_fast, 300),
    "six causes, and every row fails": (MIXED, FAILED, 300),
    "every test fails": ([FAILED], FAILED, 300),
    "every job is a mismatch": ([MISMATCHED], MISMATCHED, 300),
    "every job timed out": ([TIMED_OUT], TIMED_OUT, 300),
    "every runner has a fault": ([FAULTY], FAULTY, 300),
    "every job still hangs": ([HUNG], HUNG, 300),
    "a pool's outage": ([QUEUED], QUEUED, 300),
}
for what, (jobs, row, target) in NIGHTS.items():
    cases = itertools.product((True, False), repeat=2)
    first, later, issues, to_read = map(max, *(sweeps(jobs, row, *case) for case in cases))
    figure(f"{what}: the first sweep", first, target)
    figure(f"{what}: each later one", later, 60)
    figure(f"{what}: sweeps to read every row", to_read, MOST_SWEEPS)
    figure(f"{what}: issues", issues, 1 if row is QUEUED else None)
finish()
