"""Serves a profile's files, and no others, to Perfetto in the user's browser."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ci_matrix.agent.profiling.links import LOCAL_ADDRESS
from ci_matrix.core.errors import BadInputError, Problem


def trace_server(folder: Path, files: Iterable[Path], perfetto: str) -> ThreadingHTTPServer:
    """Returns a server that is listening, and answers once `serve_forever` is called."""
    served = {f"/{path.relative_to(folder).as_posix()}": path for path in files}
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
            """The links stay on screen."""

    try:
        return ThreadingHTTPServer(LOCAL_ADDRESS, Handler)
    except OSError as error:
        cause = f"cannot listen on port {LOCAL_ADDRESS[1]}, the only one that Perfetto reads from: {error.strerror}"
        raise BadInputError(Problem(cause, "stop what uses it, such as another `traces --serve`")) from None
