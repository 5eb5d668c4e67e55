"""Defines `ci-matrix traces`."""

from __future__ import annotations

import contextlib
from pathlib import Path

import click

from ci_matrix.agent.profiling import compile_logs
from ci_matrix.agent.profiling.profile import COMPILE, profile_files
from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say, with_progress
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.profiling.traces import file_lines, pass_lines, trace_server
from ci_matrix.project.load import load_project
from ci_matrix.project.schema import TracesKeys, web_prefix


@click.command("traces")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--serve", is_flag=True, help="Serve the traces to Perfetto from this machine, until Ctrl-C.")
@click.option(
    "--url-prefix", metavar="URL", help="Where the team's storage serves them. Default: `traces:` in ci-matrix.yaml."
)
@click.option("--path-prefix", metavar="PATH", help="The folder that --url-prefix stands for. Default: DIR.")
@click.option("--perfetto", metavar="URL", help="The Perfetto that links open.")
@directory_option
def command(folder: Path, serve: bool, url_prefix: str | None, path_prefix: str | None, perfetto: str | None) -> None:
    """List a profile's traces with links, and read its compile logs."""
    keys = _settings(url_prefix=url_prefix, path_prefix=path_prefix, perfetto=perfetto)
    files = profile_files(folder)
    if not files:
        raise CannotTellError(
            Problem(f"{folder} holds no trace, memory snapshot or compile log", "give the folder of a profile")
        )
    linked, logs = [file for file in files if file.kind != COMPILE], [file for file in files if file.kind == COMPILE]
    server = trace_server(folder, linked, keys.perfetto) if serve else None
    for line in file_lines(folder, linked, keys, serve):
        say(line)
    tlparse = compile_logs.tlparse_program()
    for log in with_progress(logs, len(logs), "Reading compile logs"):
        for line in pass_lines(log, compile_logs.read_compile_log(log.path, folder, tlparse)):
            say(line)
    if logs and not tlparse:
        say("For a report of each compile log, install tlparse: python -m pip install tlparse")
    if server:
        say("Serving until Ctrl-C.")
        with server, contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def _settings(**flags: str | None) -> TracesKeys:
    """Returns the project's `traces:`, with the flags that were given in place of its keys."""
    try:
        given = {name: text if name == "path_prefix" else web_prefix(text) for name, text in flags.items() if text}
    except ValueError as error:
        raise BadInputError(Problem.from_error(error)) from None
    return load_project(Path(), workflows=False).settings.traces.model_copy(update=given)
