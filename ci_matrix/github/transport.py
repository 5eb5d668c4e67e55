"""Requests through PyGithub, with our own retries and limits on waiting.

PyGithub's objects fetch every absent attribute behind the caller's back, and its retry repeats POSTs and
sleeps until the quota resets. So only its requester is used, with that retry off.
"""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin

import github
import requests
from requests.utils import parse_header_links

from ci_matrix import __version__
from ci_matrix.github.errors import GitHubError, QuotaError, RefusedError, UnreachableError

_log = logging.getLogger(__name__)

_TIMEOUT = 15  # seconds without a byte
_DOWNLOAD_SECONDS = 180
_RETRY_PAUSES = (0.5, 2.0)  # before a read's second and third try
_RATE_LIMIT_PATIENCE = 90  # seconds, over all requests
_FAILURES_IN_A_ROW = 4  # requests, after which GitHub is taken to be down
_WRITE_BURST = 20  # then one a second: GitHub allows 80 a minute
_TRY_LATER = "check GITHUB_API_URL and GitHub's status, and try again"


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    text: str

    def json(self) -> Any:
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
    def __init__(self, api_url: str, token: str, token_variable: str) -> None:
        self.requests = 0
        self.remaining = math.inf  # of the hourly quota, as GitHub last said
        self.reserve = 0  # requests that reads must leave, for writes to come
        self.allowance = math.inf  # requests in all, of which the reserve is a part
        self.deadline = math.inf  # for reads, on the monotonic clock
        self._api_url, self._token_variable = api_url, token_variable
        self._writes = self._failures = 0
        self._waited = 0.0
        self._limited: QuotaError | None = None
        self._requester = github.Github(
            auth=github.Auth.Token(token),
            base_url=api_url,
            user_agent=f"ci-matrix/{__version__}",
            timeout=_TIMEOUT,
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=None,
        ).requester

    def read(self, url: str, permission: str, query: Mapping[str, Any] | None = None) -> Response:
        """`permission` is what a 403 means that the token lacks."""
        if self.remaining <= self.reserve and self.reserve:
            raise QuotaError("the token's hourly requests are nearly spent", "wait for the quota to reset")
        if self.requests + self.reserve >= self.allowance and self.reserve:
            raise QuotaError("one sweep's share of the hourly requests is spent", "the next sweep goes on")
        if time.monotonic() > self.deadline:
            raise QuotaError("the time for reading GitHub is up", "try again")
        return self._request("GET", url, permission, _RETRY_PAUSES, parameters=dict(query or {}))

    def write(self, verb: str, url: str, permission: str, body: Mapping[str, Any] | None = None) -> Response:
        """A write is never repeated after a 5xx or a lost connection, since it may have taken effect."""
        self._writes += 1
        if self._writes > _WRITE_BURST:
            time.sleep(1)
        return self._request(verb, url, permission, (), input=body)

    def download(self, url: str, permission: str, limit: int) -> Iterator[bytes]:
        """Streams what an endpoint redirects to. The address is signed, and is sent no token."""
        response = self.read(url, permission)
        if "location" not in response.headers:
            yield response.text.encode(errors="replace")[:limit]  # a proxy has followed the redirect
            return
        address = urljoin(self._api_url + url, response.headers["location"])
        deadline = min(self.deadline, time.monotonic() + _DOWNLOAD_SECONDS)
        try:
            with closing(requests.get(address, stream=True, timeout=_TIMEOUT)) as blob:
                cause = f"the download of {url} answered {blob.status_code}"
                if blob.status_code in (404, 410):
                    raise RefusedError(cause, "it has expired, or was never stored", blob.status_code)
                if blob.status_code != 200:
                    raise UnreachableError(cause, _TRY_LATER)
                for chunk in blob.iter_content(1 << 16):
                    limit -= len(chunk)
                    if limit < 0 or time.monotonic() > deadline:
                        raise RefusedError(f"{url} is too large to read", "open it on GitHub", 413)
                    yield chunk
        except requests.RequestException as error:  # its text would show the signed address
            raise UnreachableError(f"the download of {url} failed ({_kind(error)})", _TRY_LATER) from None

    def _request(self, verb: str, url: str, permission: str, pauses: tuple[float, ...], **arguments: Any) -> Response:
        what = f"{verb} {url.removeprefix(self._api_url).partition('?')[0]}"
        if self._limited:
            raise self._limited
        if self._failures >= _FAILURES_IN_A_ROW:
            raise UnreachableError("GitHub has stopped answering", _TRY_LATER)
        while True:
            try:
                response = self._send(verb, url, what, arguments)
            except UnreachableError:
                if not pauses:
                    self._failures += 1
                    raise
                time.sleep(pauses[0])
                pauses = pauses[1:]
                continue
            self._failures = 0
            if _is_rate_limit(response):
                self._wait_out(response)  # it was refused outright, so even a write can be sent again
            elif response.status >= 400 or (response.status >= 300 and verb != "GET"):
                raise _refusal(response, what, permission, self._token_variable)
            else:
                return response

    def _send(self, verb: str, url: str, what: str, arguments: dict[str, Any]) -> Response:
        self.requests += 1
        try:
            response = Response(*self._requester.requestJson(verb, url, **arguments))
        # PyGithub raises the last two for a link or a redirect that would take the token to another host.
        except (requests.RequestException, ValueError, AssertionError, RuntimeError) as error:
            cause = f"cannot reach GitHub at {self._api_url} ({_kind(error)})"
            raise UnreachableError(cause, _TRY_LATER) from None
        self.remaining = _number(response, "x-ratelimit-remaining", self.remaining - 1)
        _log.debug("%s: %d, with %.0f requests left this hour", what, response.status, self.remaining)
        if response.status >= 500:
            raise UnreachableError(f"GitHub answered {response.status} to {what}", _TRY_LATER)
        return response

    def _wait_out(self, response: Response) -> None:
        reset = _number(response, "x-ratelimit-reset", math.inf) if self.remaining <= 0 else math.inf
        pause = max(_number(response, "retry-after", reset - time.time() + 1), 1)
        self._waited += pause
        if self._waited > _RATE_LIMIT_PATIENCE:
            cause = f"GitHub's rate limit was reached ({response.status})"
            self._limited = QuotaError(cause, "wait for the quota to reset")
            raise self._limited
        time.sleep(pause)


def _is_rate_limit(response: Response) -> bool:
    return response.status == 429 or (
        response.status == 403 and ("retry-after" in response.headers or "rate limit" in response.message.lower())
    )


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
