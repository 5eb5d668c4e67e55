"""Lists a profile's files with their links, and serves them to Perfetto, for `ci-matrix traces`."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ci_matrix.agent.profiling.compile_logs import Passes, tally
from ci_matrix.agent.profiling.profile import EARLIER_FOLDER, LOCAL_ADDRESS, LOCAL_URL, ProfileFile, Storage
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.project.schema import TracesKeys


def file_lines(folder: Path, files: Sequence[ProfileFile], keys: TracesKeys, serve: bool) -> Iterator[str]:
    """Yields a line for each file, with its link where it has one, and else its path."""
    address, root = (LOCAL_URL, folder) if serve else (keys.url_prefix, Path(keys.path_prefix or folder))
    storage = Storage(root, address, keys.perfetto) if address else None
    reachable = set(_servable(folder, files)) if serve else {file.path for file in files}
    has_several_runs = len({file.run for file in files}) > 1
    for file in files:
        link = storage.link(file.path, file.kind) if storage and file.path in reachable else None
        run = f"run {file.run}, " if has_several_runs and file.run else ""
        yield f"{run}{file}: {link or file.path}"
    if files and not storage:
        yield "For links that open in Perfetto, add --serve, or set `traces: {url-prefix: ...}` in ci-matrix.yaml."
    if (folder / EARLIER_FOLDER).is_dir():
        yield f"Earlier runs are not listed. Each has a folder in {folder / EARLIER_FOLDER}."


def pass_lines(log: ProfileFile, passes: Passes) -> Iterator[str]:
    """Yields the lines that say what a compile log's passes changed."""
    yield f"{log}: {log.path}"
    yield from (f"  {name} changed the graph: {path}" for name, path in passes.diffs)
    if passes.unchanged:
        yield f"  changed nothing: {tally(passes.unchanged)}"
    yield from (f"  warning: {warning}" for warning in dict.fromkeys(passes.warnings))
    if passes.report:
        yield f"  tlparse: {passes.report}"


def trace_server(folder: Path, files: Sequence[ProfileFile], perfetto: str) -> ThreadingHTTPServer:
    """Returns a server for these files and no others. It is listening, and answers once `serve_forever` is called."""
    served = {f"/{path.relative_to(folder).as_posix()}": path for path in _servable(folder, files)}
    origin = "{0.scheme}://{0.netloc}".format(urlsplit(perfetto))

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            path = served.get(unquote(self.path.partition("?")[0], errors="surrogateescape"))
            # Another name for this address is some web page's attempt to read it.
            if not path or self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            with contextlib.suppress(OSError), path.open("rb") as file:
                self._begin(os.fstat(file.fileno()).st_size)
                if self.command == "GET":
                    shutil.copyfileobj(file, self.wfile)

        def do_HEAD(self) -> None:
            self.do_GET()

        def do_OPTIONS(self) -> None:
            self._begin(0)

        def _begin(self, size: int) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Access-Control-Allow-Origin", origin)
            self.send_header("Access-Control-Allow-Private-Network", "true")
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def log_message(self, format: str, *args: Any) -> None:
            """Logs nothing, so that the links stay on screen."""

    try:
        return ThreadingHTTPServer(LOCAL_ADDRESS, Handler)
    except OSError as error:
        cause = f"cannot listen on port {LOCAL_ADDRESS[1]}, the only one that Perfetto reads from: {error.strerror}"
        raise BadInputError(Problem(cause, "stop what uses it, such as another `traces --serve`")) from None


def _servable(folder: Path, files: Sequence[ProfileFile]) -> list[Path]:
    """Returns the files' paths, but for symbolic links that lead out of the folder."""
    return [file.path for file in files if file.path.resolve().is_relative_to(folder.resolve())]
