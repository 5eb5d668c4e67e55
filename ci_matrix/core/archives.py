"""Reads a zip that someone else made, in bounded memory and time. Nothing is written to disk."""

from __future__ import annotations

import contextlib
import os
import zipfile
import zlib
from typing import IO, Any, Iterator, Sequence, cast

_CHUNK = 1 << 20
_INDEX_LIMIT = 8 << 20  # bytes of a zip's list of files: about 50,000 of them
_UNPACKED_LIMIT = 4 << 30
# Stamped logs pack 10 to 40 times, and zeros 1,000 times. Whatever is small is read, however it packs.
_RATIO_LIMIT = 200
_SMALL = 64 << 20


class BadArchiveError(Exception):
    """The zip is damaged, lacks the file, or is over a limit. The message says which."""


class Archive:
    """A zip in an open file that can seek. Whatever is wrong with it is raised as BadArchiveError."""

    def __init__(self, file: IO[bytes]) -> None:
        with _as_bad_archive():
            self._size = file.seek(0, os.SEEK_END)
            self._zip = zipfile.ZipFile(cast(IO[bytes], _ShortReads(file)))
        self.members = self._zip.infolist()

    def read(self, name: str, limit: int) -> bytes:
        """Returns the content of the named file, cut off after `limit` bytes."""
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise BadArchiveError(f"it holds no {name}") from None
        data = bytearray()
        for chunk in self._chunks(member):
            data += chunk
            if len(data) > limit:
                break
        return bytes(data[:limit])

    def stream(self, members: Sequence[zipfile.ZipInfo]) -> dict[zipfile.ZipInfo, Iterator[bytes]]:
        """Returns each member's content as chunks that are unpacked on demand, unless together they are too large."""
        size = sum(member.file_size for member in members)  # zipfile unpacks no more than a member claims
        if size > _UNPACKED_LIMIT:
            raise BadArchiveError(f"it unpacks to {size:,} bytes, over the limit of {_UNPACKED_LIMIT:,}")
        packed = min(self._size, sum(member.compress_size for member in members))  # members can overlap
        if size > max(_SMALL, _RATIO_LIMIT * packed):
            raise BadArchiveError(f"it unpacks to {size:,} bytes, over the limit of {_RATIO_LIMIT} times its size")
        return {member: self._chunks(member) for member in members}

    def _chunks(self, member: zipfile.ZipInfo) -> Iterator[bytes]:
        # zipfile bounds its memory for no other method.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadArchiveError("it is packed by a method that GitHub does not use")
        with _as_bad_archive(), self._zip.open(member) as file:
            yield from iter(lambda: file.read(_CHUNK), b"")


class _ShortReads:
    """Refuses a large read of a file, since zipfile takes in a zip's whole index at once, whatever size it claims."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, size: int = -1) -> bytes:
        if size > _INDEX_LIMIT:
            raise BadArchiveError(f"its list of files is over the limit of {_INDEX_LIMIT:,} bytes")
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


@contextlib.contextmanager
def _as_bad_archive() -> Iterator[None]:
    """Turns the many errors with which zipfile meets damage into one."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError) as error:
        raise BadArchiveError(str(error) or "it ends too early") from None
