"""Decides when a request may be sent: GitHub's rate limits, the pause between writes, and the time that is left."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ci_matrix.github.errors import GitHubError, QuotaError, UnreachableError

_log = logging.getLogger(__name__)

# All are seconds.
_BETWEEN_WRITES = 1  # as GitHub's docs ask
_RATE_LIMIT_PATIENCE = 300  # over all requests
_ENDPOINT_PATIENCE = 240  # lost on one endpoint's failures in a row


class Pace:
    """Keeps the waits that GitHub asks for, and never sleeps past the deadline."""

    def __init__(self) -> None:
        self.deadline = math.inf  # on the monotonic clock
        self._patience: float = _RATE_LIMIT_PATIENCE
        self._limited_until: float | None = None
        self._next_write = -math.inf

    def allow_until(self, deadline: float) -> None:
        """Starts a new stretch of work, which may wait for rate limits however long the last one did."""
        self.deadline, self._patience = deadline, _RATE_LIMIT_PATIENCE

    def hold_back(self, seconds: float) -> None:
        """Notes that GitHub wants no request for so long."""
        self._limited_until = time.monotonic() + seconds

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise QuotaError("the time for asking GitHub is up", "try again")

    @contextmanager
    def turn(self, *, is_write: bool) -> Iterator[None]:
        """Waits until the request that it covers may be sent. Raises QuotaError where that would take too long."""
        self.check_deadline()
        self._wait_out_rate_limit()
        if is_write and (pause := self._next_write - time.monotonic()) > 0:
            time.sleep(pause)
        try:
            yield
        finally:
            if is_write:
                self._next_write = time.monotonic() + _BETWEEN_WRITES

    def _wait_out_rate_limit(self) -> None:
        if self._limited_until is None:
            return
        pause = max(self._limited_until - time.monotonic(), 0)
        if pause > self._patience or self._limited_until > self.deadline:
            raise QuotaError("GitHub's rate limit was reached", "wait for the quota to reset")
        _log.warning("GitHub's rate limit was reached; waiting %.0f s", pause)
        time.sleep(pause)
        self._patience -= pause
        self._limited_until = None


class EndpointHealth:
    """Gives up an endpoint that keeps failing slowly, so that it cannot use up the time of those that work."""

    def __init__(self) -> None:
        self.failures_in_a_row: Counter[str] = Counter()
        self._seconds_lost: dict[str, float] = {}
        self._given_up: dict[str, GitHubError] = {}

    def give_up(self, endpoint: str, error: GitHubError) -> None:
        self._given_up[endpoint] = error

    def check(self, endpoint: str) -> None:
        """Raises the error for which the endpoint was given up, if it was."""
        if endpoint in self._given_up:
            raise self._given_up[endpoint].with_traceback(None)

    @contextmanager
    def timing(self, endpoint: str) -> Iterator[None]:
        """Covers one exchange with the endpoint, and counts it if no answer comes."""
        began, lost = time.monotonic(), self._seconds_lost.pop(endpoint, 0)
        failures = self.failures_in_a_row.pop(endpoint, 0)
        try:
            yield
        except UnreachableError as error:
            self.failures_in_a_row[endpoint] = failures + 1
            self._seconds_lost[endpoint] = lost + time.monotonic() - began
            if self._seconds_lost[endpoint] >= _ENDPOINT_PATIENCE:
                self.give_up(endpoint, error)
            raise
