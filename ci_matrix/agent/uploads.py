"""What `actions/upload-artifact` refuses: Enterprise Server, and some characters in the names of files."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Mapping
from urllib.parse import urlsplit

_NOT_ENTERPRISE = re.compile(r"github\.com|.+\.ghe\.com|(?:.+\.)?localhost|127\.0\.0\.1")
# Those that NTFS lacks, and bytes that are not UTF-8, by which Node cannot name a file.
_REFUSED = re.compile('[":<>|*?\r\n\udc80-\udcff]')


def is_enterprise_server(environ: Mapping[str, str]) -> bool:
    """Says whether the job is of a server on which upload-artifact 4 and later only print an error."""
    return not _NOT_ENTERPRISE.fullmatch(urlsplit(environ.get("GITHUB_SERVER_URL", "")).hostname or "github.com")


def rename_for_upload(top: Path) -> None:
    """Puts `-` for each refused character in the names below a folder, since one such name fails the whole upload."""
    for folder, subfolders, files in os.walk(top, topdown=False):
        for name in filter(_REFUSED.search, sorted([*subfolders, *files])):
            _rename(Path(folder, name), _REFUSED.sub("-", name))


def _rename(path: Path, name: str) -> None:
    """A name that is taken gets a number, before the endings that tell its kind."""
    stem, dot, endings = name.partition(".")
    names = itertools.chain([name], (f"{stem}~{number}{dot}{endings}" for number in itertools.count(2)))
    path.rename(next(place for place in map(path.with_name, names) if not os.path.lexists(place)))
