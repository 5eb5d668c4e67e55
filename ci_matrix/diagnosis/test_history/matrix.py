"""Tells whether a test's failure follows a release, a driver or a machine, since its commit passes elsewhere. Pure."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ci_matrix.core.labels import pool_labels
from ci_matrix.core.test_results import FAILED, SKIPPED
from ci_matrix.core.words import name_some
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.diagnosis.test_history.states import outcomes_in
from ci_matrix.vendors.model import Host

_NIGHTS_OF_A_CELL = 3  # on one commit
_FAILURES_OF_A_MACHINE = 2  # that sends someone to the lab, so one is never enough
_VERSIONS_NAMED = 2
_OF_THE_HOST = ("driver", "firmware", "model")
_FAILURES_AMONG_PASSES = 3  # on other commits, by which a machine shows too

_Results = tuple[JobResult, ...]


class Pattern(NamedTuple):
    """What sets the jobs in which a test fails apart from those in which it passes."""

    kind: str  # software, driver, firmware, model, python, torch or machine; `job` where the job's row may be why
    words: str


class Matrix:
    """Knows where some tests failed and passed, on each of some commits."""

    def __init__(self, results: Iterable[JobResult], wanted: Mapping[str, set[str]]) -> None:
        """`wanted` are the tests that will be asked about, by commit."""
        by_cell: dict[tuple[str, str], list[JobResult]] = defaultdict(list)
        for result in sorted(dict.fromkeys(results), key=lambda result: result.order):
            if result.commit and wanted.get(result.commit):
                by_cell[result.commit, result.cell].append(result)
        self._failed: dict[tuple[str, str], list[JobResult]] = defaultdict(list)  # both by commit and test
        self._passed: dict[tuple[str, str], list[JobResult]] = defaultdict(list)
        for (commit, _), nights in by_cell.items():
            for result in nights[-_NIGHTS_OF_A_CELL:]:
                for test, outcome in outcomes_in(result, wanted[commit]).items():
                    if outcome != SKIPPED:
                        (self._failed if outcome == FAILED else self._passed)[commit, sys.intern(test)].append(result)
        self._versions, self._pattern = cache(_versions), cache(self._find_pattern)

    def has_passed(self, test: str, commit: str) -> bool:
        """Says whether the test has passed anywhere on this commit."""
        return (commit, test) in self._passed

    def pattern(
        self, test: str, failures: Sequence[JobResult], passes: Sequence[JobResult], recent: _Results
    ) -> Pattern | None:
        """Returns what a test's failure follows. It takes a cell's `failures`, `passes` between and `recent` nights."""
        own = failures[-1]
        key = own.commit, test
        # A job with no list of its tests may not have had this one, unless it is a row of the same job.
        elsewhere = (
            each for each in self._passed.get(key, ()) if each.record.tests or each.matrix_job == own.matrix_job
        )
        return self._pattern(own, (*failures, *self._failed.get(key, ())), tuple(elsewhere), tuple(passes), recent)

    def _find_pattern(
        self, own: JobResult, failed: _Results, elsewhere: _Results, between: _Results, recent: _Results
    ) -> Pattern | None:
        passed, apart = (*elsewhere, *between), {}
        is_one_row = {each.cell for each in failed} == {own.cell} and all(each.cell != own.cell for each in passed)
        for kind in self._versions(own):
            # Where a row lands on any host of a pool, it is as likely that the row is broken on all of them.
            lands_anywhere = len({each.runner for each in recent}) > 1 and len(self._values(kind, recent)) > 1
            if is_one_row and kind in _OF_THE_HOST and lands_anywhere:
                continue
            bad, good, told = (self._values(kind, results) for results in (failed, passed, elsewhere))
            if told and set(bad).isdisjoint(good):
                apart[kind] = name_some(bad), name_some(told)
        if not apart:
            return _of_machine(own, failed, elsewhere, between)
        named = list(apart.values())[:_VERSIONS_NAMED]
        with_bad, with_good = (" and ".join(side) for side in zip(*named, strict=True))
        return Pattern(next(iter(apart)), f"it fails only with {with_bad}; the same commit passes with {with_good}")

    def _values(self, kind: str, results: _Results) -> list[str]:
        return sorted({versions[kind] for versions in map(self._versions, results) if kind in versions})


def _versions(result: JobResult) -> dict[str, str]:
    """Returns what a job is known to have run with, in words, and the likeliest to matter first."""
    record, host = result.record, result.record.host or Host("unknown")
    versions = {
        "software": ("", record.software),
        "driver": ("driver ", host.driver),
        "firmware": ("firmware ", host.firmware if host.firmware != host.driver else None),
        "model": ("", host.model),
        "torch": ("torch ", record.packages.get("torch")),
        "python": ("Python ", record.python and ".".join(record.python.split(".")[:2])),
    }
    return {kind: label + value for kind, (label, value) in versions.items() if value}


def _of_machine(own: JobResult, failed: _Results, elsewhere: _Results, between: _Results) -> Pattern | None:
    """Names the machine on which all the failures were, if the test has not passed there since they began."""
    others = sorted({each.machine for each in elsewhere if each.machine})
    runs = {(each.cell, each.order) for each in failed}
    is_apart = all(each.machine != own.machine for each in (*elsewhere, *between))
    if not own.machine or not is_apart or {each.machine for each in failed} != {own.machine}:
        return None
    only_there = f"it fails only on the machine {own.machine}, {len(runs)} times so far"
    meanwhile = [each.machine for each in between if each.machine]
    if not others and len(runs) >= _FAILURES_AMONG_PASSES and len(meanwhile) >= len(runs) - 1:
        return Pattern("machine", f"{only_there}; in between it passed on {name_some(sorted(set(meanwhile)))}")
    if not others or len(runs) < _FAILURES_OF_A_MACHINE:
        return None
    passes = f"the same commit passes on {name_some(others)}"
    cells = {cell for cell, _ in runs}
    is_sent_there = any(name.lower() in own.name.lower() for name in (own.runner, *pool_labels(own.labels)) if name)
    if len(cells) > 1 or is_sent_there or any(each.cell == own.cell for each in elsewhere):
        return Pattern("machine", f"{only_there}; {passes}")
    return Pattern("job", f"it fails only in this job, which ran on {own.machine} each time; {passes}, in other jobs")
