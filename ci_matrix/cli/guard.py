"""`ci-matrix guard`"""

from __future__ import annotations

import sys

import click

from ci_matrix.agent.guard import FLAGS
from ci_matrix.cli.options import directory_option, text_option
from ci_matrix.core.errors import BadInputError, Problem


@click.command(
    "guard",
    context_settings={"allow_interspersed_args": False},
    params=[text_option(name, metavar, text) for name, (metavar, text) in FLAGS.items()],
)
@directory_option
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(argv: tuple[str, ...], **flags: str | None) -> None:
    """Run a command, and stop it with evidence if it hangs.

    The exit code is the command's own, or 124 if the guard stopped it.
    """
    if sys.platform != "linux":
        raise BadInputError(Problem("the guard reads processes from Linux's /proc", "run it on Linux"))
    from ci_matrix.agent.guard.run import guard

    sys.exit(guard(argv, {name.replace("_", "-"): text for name, text in flags.items()}))
