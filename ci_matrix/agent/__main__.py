"""The `ci-matrix` that the action puts on a job's PATH. A command is imported only when asked for."""

from __future__ import annotations

import importlib
import io
import sys

from ci_matrix.core.errors import BadInputError, CiMatrixError, Problem
from ci_matrix.core.escape import log_line

# Each module has `main(argv) -> int`. `start` is the action's own step.
_MODULES = {"guard": "guard.main", "start": "start", "finish": "finish"}


def main(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not argv or argv[0] not in _MODULES:
            cause = "the ci-matrix that the action provides has only `guard` and `finish`"
            fix = "for other commands, install the package and run `python -m ci_matrix`"
            raise BadInputError(Problem(cause, fix))
        code: int = importlib.import_module(f"ci_matrix.agent.{_MODULES[argv[0]]}").main(argv[1:])
    except CiMatrixError as error:
        for problem in error.problems:
            print(log_line(str(problem)), file=sys.stderr)
        return error.exit_code
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
