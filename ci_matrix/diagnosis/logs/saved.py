"""Judges a saved log, or each job in a run's logs: GitHub's zip, or what `gh run view --log` prints."""

from __future__ import annotations

import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import IO
from zipfile import ZipInfo

from ci_matrix.core.archives import Archive, BadArchiveError
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.model import Cause

_CHUNK = 1 << 20
# `0_JOB.txt` is a whole job, and `JOB/3_STEP.txt` one of its steps. A zip has either kind, or both.
_NUMBERED = re.compile(r"(-?[0-9]{1,20})_(.*)\.txt", re.DOTALL)
_OF_A_JOB = re.compile(rb"([^\t\n]{1,200})\t[^\t\n]{0,200}\t(?:\xef\xbb\xbf)?\d{4}-\d\d-\d\dT")
_NOT_TEXT = {
    (b"\x1f\x8b",): ("it is packed with gzip", "unpack it, or pipe `zcat FILE` to `--log -`"),
    (b"\xff\xfe", b"\xfe\xff"): ("this is UTF-16, not UTF-8 text", "save the file as UTF-8"),
    (b"PK\x03\x04",): ("a zip cannot be read from a pipe", "save it, and give its name"),
}
_GET_IT_AGAIN = "download the run's logs again, or unpack it and give one job's log"


def judge_log_file(name: str, exit_code: int | None = None) -> list[tuple[str | None, Cause]]:
    """Returns each job's name and cause. A lone log has no job's name, and `-` is standard input."""
    try:
        if name == "-":
            return _judge_text(sys.stdin.buffer, name, exit_code)
        with Path(name).open("rb") as file:
            if file.seekable() and file.peek(4).startswith((b"PK\x03\x04", b"PK\x05\x06")):
                if exit_code is not None:
                    raise BadInputError(
                        Problem("a zip has many jobs, and each its own ending", "leave --exit-code out", name)
                    )
                return _judge_zip(Archive(file), name)
            return _judge_text(file, name, exit_code)
    except BadArchiveError as error:
        raise BadInputError(Problem(f"cannot read the zip: {error}", _GET_IT_AGAIN, name)) from None
    except OSError as error:
        fix = "give a log file or GitHub's zip of logs"
        raise BadInputError(Problem(f"cannot read it: {error.strerror}", fix, name)) from None


def _judge_text(file: IO[bytes], name: str, exit_code: int | None) -> list[tuple[str | None, Cause]]:
    first = file.read(_CHUNK)
    for starts, (cause, fix) in _NOT_TEXT.items():
        if first.startswith(starts):
            raise BadInputError(Problem(cause, fix, name))
    if exit_code is None and _OF_A_JOB.match(first):
        jobs = [(job, judge_log(lines)) for job, lines in _lines_by_job(first, file)]
        return jobs if jobs[1:] else [(None, jobs[0][1])]
    return [(None, judge_log(chain([first], iter(partial(file.read, _CHUNK), b"")), exit_code=exit_code))]


def _lines_by_job(first: bytes, file: IO[bytes]) -> Iterator[tuple[str | None, Iterator[bytes]]]:
    """Splits what `gh run view --log` prints, in which each line starts with its job's name."""
    job = b""

    def job_of(line: bytes) -> str:
        nonlocal job
        job = named[1] if (named := _OF_A_JOB.match(line)) else job
        return job.decode("utf-8-sig", "replace")

    rest = iter(partial(file.readline, _CHUNK), b"")
    return groupby(chain(io.BytesIO(first + next(rest, b"")), rest), job_of)


def _judge_zip(archive: Archive, name: str) -> list[tuple[str | None, Cause]]:
    jobs = _jobs(archive.members)
    if not jobs:
        raise BadInputError(Problem("the zip holds no .txt or .log file", _GET_IT_AGAIN, name))
    contents = archive.stream([part for _, parts in jobs for part in parts])
    return [(job, judge_log(_joined(contents[part] for part in parts))) for job, parts in jobs]


def _jobs(members: Sequence[ZipInfo]) -> list[tuple[str, list[ZipInfo]]]:
    """Returns each job's name with the file of its whole log, or else with those of its steps in order."""
    logs = [member for member in members if _is_log(member.filename)]
    depths = {member.filename.count("/") for member in logs}
    # A zip that was packed again has everything in one more folder.
    top = min(depths) if len(depths) > 1 else 0
    jobs: list[tuple[str, list[ZipInfo]]] = []
    steps: dict[str, list[tuple[int, ZipInfo]]] = defaultdict(list)
    for member in logs:
        *folders, base = member.filename.split("/")
        numbered = _NUMBERED.fullmatch(base)
        if numbered and len(folders) > top:
            steps[folders[-1]].append((int(numbered[1]), member))
        else:
            jobs.append((numbered[2] if numbered else member.filename, [member]))
    whole = {job for job, _ in jobs}
    for job, parts in steps.items():
        if job not in whole:
            jobs.append((job, [member for _, member in sorted(parts, key=lambda part: part[0])]))
    return jobs


def _is_log(path: str) -> bool:
    is_schedulers = path.endswith("/system.txt")
    return path.endswith((".txt", ".log")) and "__MACOSX/" not in path and not is_schedulers


def _joined(files: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    """Yields the chunks of several files, so that each file starts on a new line."""
    for chunks in files:
        last = b"\n"
        for last in chunks:
            yield last
        if not last.endswith(b"\n"):
            yield b"\n"
