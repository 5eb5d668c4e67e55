"""Builds links to a profile's files, but only where a browser could follow them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ci_matrix.agent.profiling.files import TRACE

PERFETTO = "https://ui.perfetto.dev"
# Perfetto's own site may fetch from this one local address, and else only over HTTPS.
LOCAL_ADDRESS = ("127.0.0.1", 9001)
LOCAL_URL = "http://{}:{}".format(*LOCAL_ADDRESS)


@dataclass(frozen=True)
class Storage:
    """A folder, and the address at which it is served."""

    folder: Path
    address: str
    perfetto: str

    def link(self, path: Path, kind: str) -> str | None:
        """Returns a link that opens a trace in Perfetto or downloads another file; None outside the folder."""
        path, folder = absolute(path), absolute(self.folder)
        if folder not in path.parents:
            return None
        url = f"{self.address}/{quote(os.fsencode(path.relative_to(folder)))}"
        can_fetch = url.startswith(("https://", f"{LOCAL_URL}/")) or self.perfetto.startswith("http://")
        return f"{self.perfetto}/#!/?url={quote(url, safe=':/')}" if kind == TRACE and can_fetch else url


def absolute(path: Path | str) -> Path:
    """Removes `..` but follows no symbolic link, since storage is often mounted behind one."""
    return Path("/", os.path.abspath(path).lstrip("/"))  # noqa: PTH100 (POSIX keeps a leading `//` apart from `/`)
