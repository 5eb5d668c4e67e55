"""The `ci-matrix` that the action puts on a job's PATH. A command is imported only when asked for."""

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

# Each module has `main(argv) -> int`. Users call `guard` and `finish`; our own scripts call the rest.
_MODULES = {"guard": "step", "finish": "finish", "start": "start", "hook": "hook.main", "hook-step": "hook.first_step"}


def main(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not argv or argv[0] not in _MODULES:
            cause = "the ci-matrix that the action provides has only `guard` and `finish`"
            fix = "for other commands, install the package and run `python -m ci_matrix`"
            raise BadInputError(Problem(cause, fix))
        with _log_for(argv):
            code: int = importlib.import_module(f"ci_matrix.agent.{_MODULES[argv[0]]}").main(argv[1:])
    except CiMatrixError as error:
        for problem in error.problems:
            print(log_line(str(problem)), file=sys.stderr)
        return error.exit_code
    except Exception as error:
        from ci_matrix.agent.debugging import report_crash

        return report_crash(error, may_quote=False)
    return code


def _log_for(argv: list[str]) -> ContextManager[None]:
    """GitHub sets RUNNER_DEBUG in a job that is run again with debug logging, which stands for `--verbose` here."""
    own_flags = itertools.takewhile(lambda word: word != "--", argv)
    if "--verbose" not in own_flags and os.environ.get("RUNNER_DEBUG") != "1":
        return contextlib.nullcontext()
    from ci_matrix.agent.debugging import verbose_log

    return verbose_log()


def run() -> None:
    """Is what launcher.sh calls."""
    code = main(sys.argv[1:])
    gc.freeze()  # or else every step waits while Python looks for garbage on its way out
    sys.exit(code)


if __name__ == "__main__":
    run()
