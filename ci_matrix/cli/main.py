"""The `ci-matrix` command: finds the subcommand's module, and turns errors into exit codes."""

from __future__ import annotations

import gc
import importlib
import io
import sys
from typing import Any

import click

from ci_matrix import __version__
from ci_matrix.cli.options import directory_option, verbose_option
from ci_matrix.cli.output import show_error
from ci_matrix.core.errors import CiMatrixError

# Each module has a `command`, and is imported only when it is asked for.
_MODULES = {
    "sync": "sync",
    "audit": "audit",
    "runners": "runners",
    "init": "init",
    "import": "import_",
    "check-firmware": "check_firmware",
    "matrix": "matrix",
    "render": "render",
    "preflight": "preflight",
    "guard": "guard",
    "hook": "hook",
    "watchdog": "watchdog",
    "quarantine": "quarantine",
    "explain": "explain",
    "report": "report",
    "traces": "traces",
    "export": "export",
}


def _add_verbose_option(command: click.Command) -> None:
    if not any(param.name == "verbose" for param in command.params):
        verbose_option(command)
    for subcommand in getattr(command, "commands", {}).values():
        _add_verbose_option(subcommand)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = importlib.import_module(f"ci_matrix.cli.{_MODULES[cmd_name]}").command
        _add_verbose_option(command)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CiMatrixError as error:
            show_error(error, ctx.meta.get("format", "text"))
            ctx.exit(error.exit_code)


@click.group("ci-matrix", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@directory_option
@verbose_option
@click.version_option(__version__, prog_name="ci-matrix")
def cli() -> None:
    """Nightly tests on your own accelerators: refuse mismatches, stop hangs, say what went wrong."""


def main() -> None:
    gc.set_threshold(50_000)  # a project is many small objects that stay, and searching them for garbage took a fifth
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="ci-matrix")
    except Exception as error:
        from ci_matrix.agent.debugging import report_crash

        sys.exit(report_crash(error))
    finally:
        gc.freeze()  # or else Python searches them once more on its way out
