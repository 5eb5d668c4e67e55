"""Runs the `ci-matrix` that the action and the hook give a job. A command is imported only when it is asked for."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import itertools
import os
import sys
from typing import ContextManager

from ci_matrix.core.errors import BadInputError, CiMatrixError, Problem
from ci_matrix.core.escape import log_line

# Each command's module, and its function that takes the arguments and returns the exit code. Users call `guard` and
# `finish`, and our own scripts the rest. The names must stay: a job's action and hook may be of different releases.
_COMMANDS = {
    "start": ("start", "main"),
    "finish": ("finish", "main"),
    "hook": ("hook.main", "main"),
    "hook-step": ("hook.main", "first_step"),
}


def run() -> None:
    """Runs the command in `sys.argv`, and exits with its code. launcher.sh calls this."""
    code = main(sys.argv[1:])
    gc.freeze()  # or else every step waits while Python looks for garbage on its way out
    sys.exit(code)


def main(argv: list[str]) -> int:
    """Runs a command, prints any error that ends it, and returns the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _debug_log(argv):
            return _run_command(argv[0] if argv else "", argv[1:])
    except CiMatrixError as error:
        for problem in error.problems:
            print(log_line(str(problem)), file=sys.stderr)
        return error.exit_code
    except Exception as error:
        from ci_matrix.agent.debugging import report_crash

        return report_crash(error, may_quote=False)


def _run_command(name: str, argv: list[str]) -> int:
    if name == "guard":
        return _guard(argv)
    if name not in _COMMANDS:
        cause = "the ci-matrix that the action provides has only `guard` and `finish`"
        raise BadInputError(Problem(cause, "for other commands, install the package and run `python -m ci_matrix`"))
    module, function = _COMMANDS[name]
    code: int = getattr(importlib.import_module(f"ci_matrix.agent.{module}"), function)(argv)
    return code


def _guard(argv: list[str]) -> int:
    """Runs the guard. In a job, it first tells of steps that ran unguarded, as the job may have no `finish` step."""
    gc.disable()  # loading code leaves no garbage, and looking for it costs every step 3 ms
    from ci_matrix.agent import steps
    from ci_matrix.agent.guard.run import main as guard
    from ci_matrix.agent.job import current_job

    gc.freeze()
    gc.enable()
    job = current_job()
    if not job:
        return guard(argv)
    if not job.kept_by_hook:  # which tells of them once the job is over
        with contextlib.suppress(Exception):  # news of another step must not cost this one
            steps.show_unguarded_steps(job)
    with steps.running(job):
        return guard(argv)


def _debug_log(argv: list[str]) -> ContextManager[None]:
    """Turns debug messages on under `--verbose`, or in a job that GitHub runs again with debug logging."""
    own_flags = itertools.takewhile(lambda word: word != "--", argv)
    if "--verbose" not in own_flags and os.environ.get("RUNNER_DEBUG") != "1":
        return contextlib.nullcontext()
    from ci_matrix.agent.debugging import verbose_log

    return verbose_log()


if __name__ == "__main__":
    run()
