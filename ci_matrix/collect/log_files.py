"""A saved log, or GitHub's zip of a run's logs, as a stream of bytes for each job."""

from __future__ import annotations

import io
import re
import sys
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.diagnosis.logs import judge_log
from ci_matrix.diagnosis.model import Cause

STDIN = "-"

_CHUNK = 1 << 20
_INDEX_LIMIT = 8 << 20  # bytes of a zip's list of files: about 50,000 of them
_UNPACKED_LIMIT = 4 << 30
# Stamped logs pack 10 to 40 times, and zeros 1,000 times. Whatever is small is read, however it packs.
_RATIO_LIMIT = 200
_SMALL = 64 << 20
# `0_JOB.txt` is a whole job, and `JOB/3_STEP.txt` one of its steps. A zip has either kind, or both.
_NUMBERED = re.compile(r"(-?[0-9]{1,20})_(.*)\.txt", re.DOTALL)
_NO_TEXT = {
    (b"\x1f\x8b",): ("it is packed with gzip", "unpack it, or pipe `zcat FILE` to `--log -`"),
    (b"\xff\xfe", b"\xfe\xff"): ("this is UTF-16, not UTF-8 text", "save the file as UTF-8"),
    (b"PK\x03\x04",): ("a zip cannot be read from a pipe", "save it, and give its name"),
}
_GET_IT_AGAIN = "download the run's logs again, or unpack it and give one job's log"


def judge_log_file(name: str) -> list[tuple[str | None, Cause]]:
    """Each job's name and diagnosis. A lone log has no job's name."""
    try:
        if name == STDIN:
            return [(None, _judge_text(sys.stdin.buffer, name))]
        with _ShortReads(io.FileIO(Path(name))) as file:
            if file.seekable() and file.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06")):
                return _judge_zip(file, name)
            return [(None, _judge_text(file, name))]
    except OSError as error:
        fix = "give a log file or GitHub's zip of logs"
        raise BadInputError(Problem(f"cannot read it: {error.strerror}", fix, name)) from None


class _ShortReads(io.BufferedReader):
    """zipfile takes in a zip's whole index with one read, however large that claims to be."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > _INDEX_LIMIT:
            raise zipfile.BadZipFile(f"its list of files is over the limit of {_INDEX_LIMIT:,} bytes")
        return super().read(size)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK), b"")


def _judge_text(file: IO[bytes], name: str) -> Cause:
    first = file.read(_CHUNK)
    for starts, (cause, fix) in _NO_TEXT.items():
        if first.startswith(starts):
            raise BadInputError(Problem(cause, fix, name))
    return judge_log(chain([first], _chunks(file)))


def _judge_zip(file: IO[bytes], name: str) -> list[tuple[str | None, Cause]]:
    try:
        with zipfile.ZipFile(file) as archive:
            jobs = _jobs(archive.infolist())
            if not jobs:
                raise BadInputError(Problem("the zip holds no .txt or .log file", _GET_IT_AGAIN, name))
            _check_sizes([part for _, parts in jobs for part in parts], Path(name).stat().st_size)
            return [(job, judge_log(_unpacked(archive, parts))) for job, parts in jobs]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise BadInputError(Problem(f"cannot read the zip: {error}", _GET_IT_AGAIN, name)) from None


def _jobs(members: Sequence[zipfile.ZipInfo]) -> list[tuple[str, list[zipfile.ZipInfo]]]:
    logs = [m for m in members if m.filename.endswith((".txt", ".log")) and "__MACOSX/" not in m.filename]
    logs = [member for member in logs if not member.filename.endswith("/system.txt")]  # the scheduler's
    top = min((member.filename.count("/") for member in logs), default=0)
    whole: list[tuple[str, list[zipfile.ZipInfo]]] = []
    steps: dict[str, list[tuple[int, zipfile.ZipInfo]]] = defaultdict(list)
    # A zip that was packed again has everything in one more folder.
    is_wrapped = top > 0 and any(member.filename.count("/") > top for member in logs)
    for member in logs:
        *folders, base = member.filename.split("/")
        numbered = _NUMBERED.fullmatch(base)
        if numbered and len(folders) > (top if is_wrapped else 0):
            steps[folders[-1]].append((int(numbered[1]), member))
        else:
            whole.append((numbered[2] if numbered else member.filename, [member]))
    named = {job for job, _ in whole}
    return whole + [
        (job, [member for _, member in sorted(parts, key=lambda part: part[0])])
        for job, parts in steps.items()
        if job not in named
    ]


def _check_sizes(members: Sequence[zipfile.ZipInfo], packed: int) -> None:
    """zipfile unpacks no more than a member claims, but bounds its memory only for these two methods."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise zipfile.BadZipFile("it is packed by a method that GitHub does not use")
    size = sum(member.file_size for member in members)
    if size > _UNPACKED_LIMIT:
        raise zipfile.BadZipFile(f"it unpacks to {size:,} bytes, over the limit of {_UNPACKED_LIMIT:,}")
    packed = min(packed, sum(member.compress_size for member in members))  # members can overlap
    if size > max(_SMALL, _RATIO_LIMIT * packed):
        raise zipfile.BadZipFile(f"it unpacks to {size:,} bytes, over the limit of {_RATIO_LIMIT} times its size")


def _unpacked(archive: zipfile.ZipFile, parts: Sequence[zipfile.ZipInfo]) -> Iterator[bytes]:
    for part in parts:
        last = b"\n"
        with archive.open(part) as file:
            for last in _chunks(file):
                yield last
        if not last.endswith(b"\n"):
            yield b"\n"
