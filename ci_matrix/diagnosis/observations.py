"""Learns which driver and firmware a runner has now: from a probe, a saved output or its last preflight."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from ci_matrix.agent.probe import probe, runner_name
from ci_matrix.agent.record import Record, runner_key
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.files import read_bytes, read_stream
from ci_matrix.core.findings import Finding
from ci_matrix.fleet.runner_check import Observation, how_to_get_versions
from ci_matrix.github.errors import RefusedError, UnreachableError
from ci_matrix.github.model import Run
from ci_matrix.github.reader import RunReader, StoredRecord, newest_first
from ci_matrix.project.model import Runner
from ci_matrix.vendors.model import Reading
from ci_matrix.vendors.registry import VENDORS, parse_output
from ci_matrix.vendors.tool_output import MAX_OUTPUT

Progress = Callable[[Iterable[Observation], int, str], Iterable[Observation]]

_PROBES_AT_ONCE = 32
_ARTIFACT_PAGES = 10
_RECORDS_TRIED = 30  # for one runner


def probed(runners: Sequence[Runner], progress: Progress) -> list[Observation]:
    """Runs the vendor's tool on each runner, here or over SSH."""
    local = [runner for runner in runners if not runner.ssh]
    if len(local) > 1:  # this machine can be only one of them
        local = [runner for runner in local if runner.answers_to(runner_name(os.environ))]

    def observe(runner: Runner) -> Observation:
        where = f"{runner.ssh}, over SSH" if runner.ssh else "this machine"
        fix = f"add `ssh: USER@HOST` to {runner.file}, or run this on the runner, for it alone"
        if not runner.ssh and runner not in local:
            return Observation(runner, failure=Problem("its runner file does not say how to reach it", fix))
        try:
            reading = probe(runner.host.kind, ssh=runner.ssh)
        except CannotTellError as error:
            return Observation(runner, failure=error.problems[0])
        if not reading:
            cause = f"{VENDORS[runner.host.kind].rules.tool} was not found on {where}"
            return Observation(runner, failure=Problem(cause, "put it on PATH there" if runner.ssh else fix))
        return Observation(runner, f"a probe of {where}", reading.host, reading.problems)

    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        return list(progress(pool.map(observe, runners), len(runners), "Probing"))


def from_output(runner: Runner, path: str) -> Observation:
    """Reads the saved output of the vendor's tool, from a file or with `-` from standard input."""
    name, reading = _read_output(path, runner.host.kind)
    if reading:
        return Observation(runner, name, reading.host, reading.problems, is_pasted=True)
    tool = VENDORS[runner.host.kind].rules.tool
    cause = f"{name} holds no output of {tool} that can be read"
    return Observation(runner, failure=Problem(cause, f"{how_to_get_versions(runner.host.kind)}, as UTF-8 text"))


def _read_output(path: str, expected: str) -> tuple[str, Reading | None]:
    name = "standard input" if path == "-" else path
    data = read_stream(sys.stdin.buffer, MAX_OUTPUT, name) if path == "-" else read_bytes(Path(path), MAX_OUTPUT)
    return name, parse_output(data.decode("utf-8-sig", "replace"), expected)


def of_new_runner(path: str | None) -> tuple[str, Reading]:
    """Reads a machine that has no runner file: from saved output, or else this one. Returns the source's name too."""
    source, reading = _read_output(path, "") if path else ("a probe of this machine", probe())
    if not reading or not reading.host.has_versions:
        cause, fix = f"{source} gives no driver or firmware version", "give --from the output of the vendor's tool"
    elif reading.is_faulty:
        cause, fix = f"{source} shows a fault: {reading.problems[0].message}", reading.problems[0].fix
    else:
        return source, reading
    raise CannotTellError(Problem(f"no runner file was made, since {cause}", fix))


def from_github(runners: Sequence[Runner], repository: str | None, progress: Progress) -> list[Observation]:
    """Reads what each runner's last trusted preflight recorded."""
    from ci_matrix.github.client import connect  # it loads PyGithub, which a probe does not need

    preflights = _Preflights(RunReader(connect(repository)))
    return list(progress(map(preflights.observe, runners), len(runners), "Reading GitHub"))


class _Preflights:
    """Finds each runner's last preflight among the repository's records, which are listed once for all of them."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._read = cache(self._download)

    def observe(self, runner: Runner) -> Observation:
        try:
            found = self._last(runner)
        except UnreachableError as error:  # another runner's record may still be read
            return Observation(runner, failure=error.problems[0])
        run, record = found or (None, Record())
        host = record.host
        if not run or not host or host.kind not in VENDORS:
            cause = "GitHub has no preflight of it from a schedule, push or dispatch on the default branch"
            fix = "run a rendered workflow on it, or use --probe or --from"
            return Observation(runner, failure=Problem(cause, fix))
        rules = VENDORS[host.kind].rules  # a record is untrusted, and --update writes these down
        driver, firmware = rules.comparable("driver", host.driver), rules.comparable("firmware", host.firmware)
        may_be_a_share = record.image and (host.devices or 0) < (runner.host.devices or 0)
        host = replace(host, driver=driver, firmware=firmware, devices=None if may_be_a_share else host.devices)
        faults = tuple(
            Finding.of(finding.rule, finding.verdict, finding.without_runner().message, finding.fix)
            for finding in record.faults
        )
        return Observation(runner, f"the preflight of run {run.id}, on {run.began:%Y-%m-%d}", host, faults)

    def _last(self, runner: Runner) -> tuple[Run, Record] | None:
        """Returns the latest record with versions, of the runner or of any in its pool."""
        own_key = runner_key(runner.name)
        strangers: set[str] = set()
        candidates = (
            (run_id, stored)
            for run_id, stored in self._newest_first()
            if stored.name.runner_key == own_key or (runner.match and stored.name.runner_key not in strangers)
        )
        for run_id, stored in islice(candidates, _RECORDS_TRIED):
            found = self._read(run_id, stored)
            if not found:
                continue
            _, record = found
            name = (record.runner or "").lower()
            is_in_pool = runner.match and fnmatchcase(name, runner.match.lower())
            if name != runner.name.lower() and not is_in_pool:
                strangers.add(stored.name.runner_key)
            elif record.host and record.host.has_versions:
                return found
        return None

    def _newest_first(self) -> Iterator[tuple[int, StoredRecord]]:
        """Yields records with their runs' ids: from the repository's list, and where that is cut off, from runs'."""
        listed, is_whole = self._of_repository
        yield from ((stored.artifact.run_id or 0, stored) for stored in listed)
        if not is_whole:
            for run in self._reader.trusted_runs():
                yield from ((run.id, stored) for stored in newest_first(self._reader.records(run)))

    @cached_property
    def _of_repository(self) -> tuple[list[StoredRecord], bool]:
        branch, is_whole = self._reader.default_branch, False
        with contextlib.suppress(UnreachableError):  # the runs' own lists hold the same
            is_whole = self._reader.list_records(pages=_ARTIFACT_PAGES)
        return [each for each in self._reader.known_records() if each.artifact.head_branch in (None, branch)], is_whole

    def _download(self, run_id: int, stored: StoredRecord) -> tuple[Run, Record] | None:
        try:
            run = self._reader.run(run_id)
            return (run, self._reader.download(stored)) if self._reader.trusts(run) else None
        except BadInputError:
            return None
        except RefusedError as error:
            if error.status in (401, 403):
                raise
            return None
