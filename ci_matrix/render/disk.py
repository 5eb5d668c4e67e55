"""Reads the files that render compares its output with."""

from __future__ import annotations

from pathlib import Path

from ci_matrix.core.files import read_bytes

_LARGEST_FILE = 64_000_000


def bytes_on_disk(root: Path, name: str) -> bytes | None:
    return read_bytes(root / name, _LARGEST_FILE, name) if (root / name).is_file() else None


def text_on_disk(root: Path, name: str) -> str | None:
    """Gives the text as git would compare it, since a checkout may have changed its line ends."""
    data = bytes_on_disk(root, name)
    return None if data is None else data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
