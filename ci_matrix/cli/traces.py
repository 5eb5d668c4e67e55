"""`ci-matrix traces`"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option
from ci_matrix.cli.output import say, with_progress
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.history import compile_logs, traces
from ci_matrix.history.trace_server import trace_server
from ci_matrix.history.traces import ProfileFile, Storage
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
    files = traces.profile_files(folder)
    if not files:
        raise CannotTellError(
            Problem(f"{folder} holds no trace, memory snapshot or compile log", "give the folder of a profile")
        )
    linked = [file for file in files if file.kind != traces.COMPILE]
    # A link out of the folder is not one of its files.
    served = [file.path for file in linked if file.path.resolve().is_relative_to(folder.resolve())] if serve else []
    server = trace_server(folder, served, keys.perfetto) if serve else None
    address = "http://{}:{}".format(*traces.LOCAL_ADDRESS) if serve else keys.url_prefix
    root = folder if serve else keys.path_prefix or folder
    storage = Storage(Path(os.path.abspath(root)), address, keys.perfetto) if address else None  # noqa: PTH100
    reachable = set(served) if serve else {file.path for file in linked}
    for file in linked:
        say(f"{file}: {(storage and file.path in reachable and storage.link(file)) or file.path}")
    if linked and not storage:
        say("For links that open in Perfetto, add --serve, or set `traces: {url-prefix: ...}` in ci-matrix.yaml.")
    _read_compile_logs(folder, [file for file in files if file.kind == traces.COMPILE])
    if server:
        say("Serving until Ctrl-C.")
        with server, contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def _settings(**flags: str | None) -> TracesKeys:
    try:
        given = {name: text if name == "path_prefix" else web_prefix(text) for name, text in flags.items() if text}
    except ValueError as error:
        raise BadInputError(Problem.from_error(error)) from None
    return load_project(Path(), workflows=False).settings.traces.model_copy(update=given)


def _read_compile_logs(folder: Path, logs: list[ProfileFile]) -> None:
    tlparse = compile_logs.tlparse_program()
    for log in with_progress(logs, len(logs), "Reading compile logs"):
        name = "-".join(log.path.relative_to(folder).with_suffix("").parts).replace("dedicated_log_torch_trace_", "")
        say(f"{log}: {log.path}")
        passes = compile_logs.diff_passes(log.path, folder / traces.DIFFS_FOLDER / f"log-{name}")
        for changed, path in passes.diffs:
            say(f"  {changed} changed the graph: {path}")
        if passes.unchanged:
            times = Counter(passes.unchanged).items()
            say("  changed nothing: " + ", ".join(each if n == 1 else f"{each} ({n} times)" for each, n in times))
        for warning in dict.fromkeys(passes.warnings):
            say(f"  warning: {warning}")
        if tlparse:
            report = folder / traces.TLPARSE_FOLDER / f"log-{name}"
            failure = compile_logs.run_tlparse(tlparse, log.path, report)
            say(f"  warning: tlparse failed: {failure}" if failure else f"  tlparse: {report / 'index.html'}")
    if logs and not tlparse:
        say("For a report of each compile log, install tlparse: python -m pip install tlparse")
