"""`ci-matrix guard` inside a job."""

from __future__ import annotations

import contextlib

from ci_matrix.agent import announce, step_scripts, steps
from ci_matrix.agent.guard import main as guard
from ci_matrix.agent.job import current_job


def main(argv: list[str]) -> int:
    job = current_job()
    if not job:
        return guard.main(argv)
    # They are told now, since the job may have no `finish` step. The hook tells of them once the job is over.
    with contextlib.suppress(Exception):  # news of another step must not cost this one
        if not job.kept_by_hook:
            announce.show_unguarded(step_scripts.newly_unguarded(job))
    with steps.running(job):
        return guard.main(argv)
