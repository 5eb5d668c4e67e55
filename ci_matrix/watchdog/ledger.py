"""Remembers which runs earlier sweeps have dealt with, so that they are not read again.

A marked job is remembered by its issue, but an ordinary failure has none. So where reading everything again would
be costly, a sweep leaves one commit status whose address ends in a short hash of each thing that it has settled.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from ci_matrix.github.model import Run, Status
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.statuses import Statuses

CONTEXT = "ci-matrix / watchdog"

_WORTH_A_STATUS = 20  # requests that each later sweep is spared
_COMMITS_SEARCHED = 3
_TOKEN_LENGTH, _MOST_TOKENS = 6, 250
_DESCRIPTION = "Not a test result: it notes which runs the watchdog need not read again"


class _Stored(NamedTuple):
    commit: str | None
    tokens: frozenset[str]


class Ledger:
    def __init__(self, statuses: Statuses, settings: object) -> None:
        """What was settled under other `settings` is read again."""
        self._statuses, self._settings = statuses, settings
        self._commits: list[str] = []
        self._page = ""
        self._kept: dict[str, int] = {}  # with the requests that it would take to read each again

    def look_at(self, runs: Iterable[Run]) -> None:
        """The status is on the commit of the newest of these runs, or was when it was written."""
        runs = sorted(runs, key=lambda run: (run.created_at, run.id), reverse=True)
        self._commits = list(dict.fromkeys(run.head_sha for run in runs))[:_COMMITS_SEARCHED]
        self._page = runs[0].html_url if runs else ""

    def has_settled(self, run: Run, *, and_earlier: bool = False) -> bool:
        """With `and_earlier`, the run stands for all those of its workflow that ended before it, too."""
        token = self._token(run, and_earlier)
        if token in self._stored.tokens:
            self._kept[token] = 0
        return token in self._kept

    def settle(self, run: Run, requests: int, *, and_earlier: bool = False) -> None:
        self._kept.setdefault(self._token(run, and_earlier), requests)

    def save(self) -> None:
        """It must be the sweep's last write, since it says that all the others were made."""
        is_moving = any(not cost for cost in self._kept.values()) and self._stored.commit != self._commits[0]
        if self._commits and (sum(self._kept.values()) >= _WORTH_A_STATUS or is_moving):
            tokens = sorted(self._kept, key=lambda token: token not in self._stored.tokens)[:_MOST_TOKENS]
            if is_moving or not self._stored.tokens.issuperset(tokens):
                address = f"{self._page}#{''.join(tokens)}"
                status = Status(context=CONTEXT, state="success", description=_DESCRIPTION, target_url=address)
                self._statuses.set(self._commits[0], status)

    @cached_property
    def _stored(self) -> _Stored:
        for sha in self._commits:
            if status := (self._statuses.of_commit(sha) or {}).get(CONTEXT):
                return _Stored(sha, frozenset(re.findall("." * _TOKEN_LENGTH, status.target_url.partition("#")[2])))
        return _Stored(None, frozenset())

    def _token(self, run: Run, and_earlier: bool) -> str:
        state = (run.id, run.run_attempt, run.status, run.conclusion, str(run.updated_at))
        return short_hash([self._settings, state, and_earlier])[:_TOKEN_LENGTH]
