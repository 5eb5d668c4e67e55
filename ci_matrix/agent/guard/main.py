"""Reads the guard's flags and the job's state, and runs the command under them."""

from __future__ import annotations

import logging
import os
import time
from typing import Mapping, Sequence

from ci_matrix.agent.guard import FLAGS
from ci_matrix.agent.guard.command import become
from ci_matrix.agent.guard.run import GuardedRun
from ci_matrix.agent.job import CLEAN_UP_SECONDS, current_job
from ci_matrix.agent.step_scripts import name_step
from ci_matrix.core.durations import OFF
from ci_matrix.core.errors import CiMatrixError
from ci_matrix.core.limits import resolve_limits

_log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    import argparse

    parser = argparse.ArgumentParser("ci-matrix guard", allow_abbrev=False)
    for name, (metavar, explanation) in FLAGS.items():
        parser.add_argument(f"--{name}", dest=name, metavar=metavar, help=explanation)
    parser.add_argument("--verbose", action="store_true", help="Say on stderr what the guard sees.")  # see __main__
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    flags = vars(parser.parse_args(argv))
    command = flags.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("give the command to run, after --")
    return guard(command, flags)


def guard(argv: Sequence[str], flags: Mapping[str, str | None]) -> int:
    """`flags` are by the names in FLAGS. If the guard fails before the command has started, that runs unguarded."""
    run = None
    try:
        run = _prepare(argv, flags)
        return run.run()
    except Exception as error:
        if isinstance(error, CiMatrixError) or (run and run.has_started):
            raise
        from ci_matrix.agent.debugging import report_crash

        what = "ci-matrix guard: guard-error: the command runs unguarded, after an unexpected error"
        report_crash(error, what, may_quote=False)
    return become(argv)


def _prepare(argv: Sequence[str], flags: Mapping[str, str | None]) -> GuardedRun:
    job = current_job()
    seconds_left = job.deadline - time.time() if job and job.deadline else OFF
    limits = resolve_limits(flags, os.environ, job.limits if job else {}, seconds_left)
    name = name_step(argv, job)
    if job and job.stopped_by:
        limits = limits.for_clean_up(CLEAN_UP_SECONDS)
    _log.debug("guarding %s under %s", name, limits)
    return GuardedRun(argv, name, limits, job, flags)
