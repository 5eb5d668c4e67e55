"""Sends requests through PyGithub, with our own retries, pauses and limits on waiting.

PyGithub's objects fetch every absent attribute behind the caller's back, and its retry repeats POSTs and
sleeps until the quota resets. So only its requester is used, with that retry off.
"""

from __future__ import annotations

import json
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

import github
import requests
from requests.utils import parse_header_links

from ci_matrix import __version__
from ci_matrix.github.budget import Budget
from ci_matrix.github.errors import GitHubError, QuotaError, RefusedError, UnreachableError

_log = logging.getLogger(__name__)

_TIMEOUT = 15  # seconds without a byte
_DOWNLOAD_SECONDS = 180
_RETRY_PAUSES = (0.5, 2.0)  # before a read's second and third try
_FAILURES_BEFORE_ONE_TRY = 9  # of one endpoint in a row; after them a second try would only spend the quota
_RATE_LIMIT_PAUSES = (60, 120)  # seconds before a second and third try, where GitHub names no time
_BETWEEN_WRITES = 1  # seconds, as GitHub's docs ask
_RATE_LIMIT_PATIENCE = 300  # seconds, over all requests
_ENDPOINT_PATIENCE = 240  # seconds lost on one endpoint's failures in a row
_ID = re.compile(r"/(?:[0-9]+|[0-9a-f]{40})(?=/|$)")
_STORAGE = "the storage of logs and artifacts"
_TRY_LATER = "check GITHUB_API_URL and GitHub's status, and try again"


@dataclass(frozen=True)
class Response:
    """What GitHub answered."""

    status: int
    headers: Mapping[str, str]
    text: str

    def json(self) -> Any:
        """Returns the body as plain data, or None if it is not JSON."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return None

    @property
    def message(self) -> str:
        body = self.json()
        return str(body.get("message", ""))[:200] if isinstance(body, dict) else ""

    @property
    def next_page(self) -> str | None:
        links = parse_header_links(self.headers.get("link", ""))
        return next((link["url"] for link in links if link.get("rel") == "next"), None)


class Transport:
    """Sends one token's requests, and counts them in its budget."""

    def __init__(self, api_url: str, token: str, token_variable: str) -> None:
        self.budget = Budget()
        self.pace = Pace()
        self._health = _EndpointHealth()
        self._api_url, self._token_variable = api_url, token_variable
        self._requester = github.Github(
            auth=github.Auth.Token(token),
            base_url=api_url,
            user_agent=f"ci-matrix/{__version__}",
            timeout=_TIMEOUT,
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=None,
        ).requester

    def read(
        self, url: str, permission: str, query: Mapping[str, Any] | None = None, *, retry: bool = True
    ) -> Response:
        """Sends a GET, and with `retry` again if no answer comes. A 403 means that the token lacks `permission`."""
        self.budget.check_read()
        arguments = {"parameters": dict(query or {})}
        for pause in _RETRY_PAUSES if retry else ():
            try:
                return self._request("GET", url, permission, arguments)
            except UnreachableError:
                if self._health.failures_in_a_row[self._endpoint("GET", url)] >= _FAILURES_BEFORE_ONE_TRY:
                    raise
                time.sleep(pause)
        return self._request("GET", url, permission, arguments)

    def write(self, verb: str, url: str, permission: str, body: Mapping[str, Any] | None = None) -> Response:
        """Sends a write. It is never repeated after a 5xx or a lost connection, since it may have taken effect."""
        return self._request(verb, url, permission, {"input": body})

    def download(self, url: str, permission: str, limit: int) -> Iterator[bytes]:
        """Streams what an endpoint redirects to. The address is signed, and is sent no token."""
        self._health.check(_STORAGE)
        response = self.read(url, permission)
        if "location" not in response.headers:
            yield response.text.encode(errors="replace")[:limit]  # a proxy has followed the redirect
            return
        with self._health.timing(_STORAGE):
            yield from self._stream(urljoin(self._api_url + url, response.headers["location"]), url, limit)

    def _stream(self, address: str, url: str, limit: int) -> Iterator[bytes]:
        too_late = time.monotonic() + _DOWNLOAD_SECONDS
        try:
            with closing(requests.get(address, stream=True, timeout=_TIMEOUT)) as blob:
                cause = f"the download of {url} answered {blob.status_code}"
                if blob.status_code in (404, 410):
                    raise RefusedError(cause, "it has expired, or was never stored", blob.status_code)
                if blob.status_code != 200:
                    raise UnreachableError(cause, _TRY_LATER)
                for chunk in blob.iter_content(1 << 16):
                    self.pace.check_deadline()
                    limit -= len(chunk)
                    if limit < 0 or time.monotonic() > too_late:
                        raise RefusedError(f"{url} is too large to read", "open it on GitHub", 413)
                    yield chunk
        except requests.RequestException as error:  # its text would show the signed address
            raise UnreachableError(f"the download of {url} failed ({_kind(error)})", _TRY_LATER) from None

    def _request(self, verb: str, url: str, permission: str, arguments: dict[str, Any]) -> Response:
        """Sends a request, and again after a rate limit. That is a refusal outright, so even a write may follow it."""
        what, endpoint = f"{verb} {self._path(url)}", self._endpoint(verb, url)
        self._health.check(endpoint)
        # The last pause is for the requests that follow, to other endpoints.
        for pause in (*_RATE_LIMIT_PAUSES, _RATE_LIMIT_PAUSES[0]):
            with self.pace.turn(is_write=verb != "GET"), self._health.timing(endpoint):
                response = self._send(verb, url, what, arguments)
            if _is_rate_limit(response):
                self.pace.hold_back(_seconds_asked_for(response, pause))
            elif response.status >= 400 or (response.status >= 300 and verb != "GET"):
                raise _refusal(response, what, permission, self._token_variable)
            else:
                return response
        error = QuotaError(f"GitHub's rate limit for {what} outlasted two waits", "try again later")
        self._health.give_up(endpoint, error)
        raise error

    def _path(self, url: str) -> str:
        return url.removeprefix(self._api_url).partition("?")[0]

    def _endpoint(self, verb: str, url: str) -> str:
        """Returns a name that requests for different runs, jobs or commits share, like `GET .../runs/ID/jobs`."""
        return f"{verb} {_ID.sub('/ID', self._path(url))}"

    def _send(self, verb: str, url: str, what: str, arguments: dict[str, Any]) -> Response:
        self.budget.spent += 1
        try:
            response = Response(*self._requester.requestJson(verb, url, **arguments))
        # PyGithub raises the last two for a link or a redirect that would take the token to another host.
        except (requests.RequestException, ValueError, AssertionError, RuntimeError) as error:
            cause = f"cannot reach GitHub at {self._api_url} ({_kind(error)})"
            raise UnreachableError(cause, _TRY_LATER) from None
        self.budget.remaining = _number(response, "x-ratelimit-remaining", self.budget.remaining - 1)
        _log.debug("%s: %d, with %.0f requests left this hour", what, response.status, self.budget.remaining)
        if response.status >= 500:
            raise UnreachableError(f"GitHub answered {response.status} to {what}", _TRY_LATER)
        return response


def _is_rate_limit(response: Response) -> bool:
    """Tells a rate limit from a missing permission, which is a 403 too. Older servers call one "abuse"."""
    is_said = re.search("rate limit|abuse detection", response.message, re.IGNORECASE)
    return response.status == 429 or (response.status == 403 and ("retry-after" in response.headers or bool(is_said)))


def _seconds_asked_for(response: Response, default: float) -> float:
    """Returns the wait that GitHub names: its `Retry-After`, or else the time until a spent quota is reset."""
    now = time.time()
    if response.headers.get("x-ratelimit-remaining") == "0":
        default = _number(response, "x-ratelimit-reset", now + default) - now + 1
    return max(_number(response, "retry-after", default), 1)


def _refusal(response: Response, what: str, permission: str, token_variable: str) -> GitHubError:
    fixes = {
        307: "the repository has moved; use its new name",
        401: f"check that {token_variable} is valid and has not expired",
        403: f"give {token_variable} the permission `{permission}`",
        404: f"check the name, and that {token_variable} has the permission `{permission}`",
        410: "it has expired, or the feature is turned off",
    }
    cause = f"GitHub answered {response.status} to {what}: {response.message}".removesuffix(": ")
    return RefusedError(cause, fixes.get(response.status, "try again later"), response.status)


def _number(response: Response, header: str, default: float) -> float:
    text = response.headers.get(header, "")
    return float(text) if text.isdecimal() else default


def _kind(error: Exception) -> str:
    return type(error).__name__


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


class _EndpointHealth:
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
