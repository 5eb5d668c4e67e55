"""Tells a Slack channel which issues a sweep opened and closed. The webhook's address is a secret, and never shown."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Sequence
from functools import partial

import requests
from urllib3.exceptions import MaxRetryError

from ci_matrix.core.escape import one_line, web_address
from ci_matrix.github.errors import RefusedError
from ci_matrix.watchdog.issues import IssueEvent, Issues
from ci_matrix.watchdog.wording import heading
from ci_matrix.watchdog.writer import Writer

WEBHOOK = "CI_MATRIX_SLACK_WEBHOOK"

_ISSUES_LISTED = 20
_TIMEOUT = 15
_NEXT_SWEEP = "the next sweep sends this news"
_PAST = {"open": "Opened", "reopen": "Reopened", "close": "Closed"}


def announce(address: str, repository: str, issues: Issues, writer: Writer) -> None:
    """Sends this sweep's news, with any that Slack refused before. What it refuses is kept for the next sweep."""
    events = [*issues.take_untold(), *issues.events]
    if events:
        send(address, message(repository, events), writer, partial(issues.keep_untold, events))


def send(address: str, text: str, writer: Writer, keep: Callable[[], None]) -> None:
    """Sends a message. Where it surely did not arrive, it calls `keep` to save the news for the next sweep."""

    def post_or_keep() -> None:
        try:
            post(address, text)
        except RefusedError as error:
            if not isinstance(error, UnconfirmedError):
                keep()
            raise

    writer.write("send a message to Slack", post_or_keep, reread_on_failure=False)


def message(repository: str, events: Sequence[IssueEvent]) -> str:
    lines = []
    for each in events:
        link = _link(heading(each.marker), each.issue.html_url)
        why = f": {_as_text(each.reason)}" if each.marker.is_suspected and each.action != "close" else ""
        lines.append(f"{'Withdrawn as a false alarm' if each.is_withdrawal else _PAST[each.action]}: {link}{why}")
    return _listing(repository, lines)


def tests_message(repository: str, news: Sequence[tuple[str, str, str]]) -> str:
    """Returns the message on new failing tests, from each issue's title, address and news."""
    return _listing(repository, [f"{_link(title, url)}: {_as_text(words)}" for title, url, words in news])


def _listing(repository: str, lines: Sequence[str]) -> str:
    more = [f"and {len(lines) - _ISSUES_LISTED} more"] if len(lines) > _ISSUES_LISTED else []
    return "\n".join([f"ci-matrix watchdog in {repository}:", *lines[:_ISSUES_LISTED], *more])


def _link(title: str, url: str) -> str:
    return f"<{url}|{_as_text(title)}>" if web_address(url) else _as_text(title)


class UnconfirmedError(RefusedError):
    """The message went out and no reply came, so it may have arrived."""


def post(address: str, text: str) -> None:
    """Sends the text, once. Raises UnconfirmedError, or RefusedError where it surely did not arrive."""
    fix = f"check that {WEBHOOK} holds the address of an incoming webhook"
    try:
        payload = {"text": text, "unfurl_links": False, "unfurl_media": False}
        reply = requests.post(address, json=payload, timeout=_TIMEOUT, allow_redirects=False, stream=True)
    except (requests.RequestException, ValueError) as error:  # its text would show the address
        kind = type(error).__name__
        # requests raises a ValueError for a bad address, and wraps a MaxRetryError where it could not connect.
        if isinstance(error, ValueError) or any(isinstance(cause, MaxRetryError) for cause in error.args):
            raise RefusedError(f"Slack was not reached: {kind}", f"{fix}; {_NEXT_SWEEP}", 0) from None
        cause = f"Slack did not answer: {kind}"
        raise UnconfirmedError(cause, f"{fix}; the message may have arrived, so it is not sent again", 0) from None
    reply.close()
    if reply.status_code >= 300:
        raise RefusedError(f"Slack answered {reply.status_code}", f"{fix}; {_NEXT_SWEEP}", 0)


def _as_text(text: str) -> str:
    """Escapes text, since Slack makes mentions and links of angle brackets, and links of bare addresses."""
    return html.escape(re.sub(r"://", ": //", one_line(text)).replace("|", "/"), quote=False)
