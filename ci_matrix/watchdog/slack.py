"""Tells a Slack channel which issues a sweep opened and closed. The webhook's address is a secret, and never shown."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

import requests

from ci_matrix.core.escape import one_line, web_address
from ci_matrix.github.errors import RefusedError
from ci_matrix.watchdog.issues import IssueEvent
from ci_matrix.watchdog.wording import TITLE_START

WEBHOOK = "CI_MATRIX_SLACK_WEBHOOK"

_ISSUES_LISTED = 20
_TIMEOUT = 15
_PAST = {"open": "Opened", "reopen": "Reopened", "close": "Closed"}


def message(repository: str, events: Sequence[IssueEvent]) -> str:
    lines = [f"ci-matrix watchdog in {repository}:"]
    for each in events[:_ISSUES_LISTED]:
        title = _as_text(each.title.removeprefix(TITLE_START))
        link = f"<{each.url}|{title}>" if web_address(each.url) else title
        why = f": {_as_text(each.reason)}" if each.suspected and each.action != "close" else ""
        lines.append(f"{'Withdrawn as a false alarm' if each.withdrawn else _PAST[each.action]}: {link}{why}")
    return "\n".join(lines + [f"and {len(events) - _ISSUES_LISTED} more"] * (len(events) > _ISSUES_LISTED))


def post(address: str, text: str) -> None:
    """It is sent once: after a lost reply, a second try could say everything twice."""
    fix = f"check that {WEBHOOK} holds the address of an incoming webhook"
    try:
        payload = {"text": text, "unfurl_links": False, "unfurl_media": False}
        reply = requests.post(address, json=payload, timeout=_TIMEOUT, allow_redirects=False, stream=True)
    except (requests.RequestException, ValueError) as error:  # its text would show the address
        raise RefusedError(f"Slack was not reached ({type(error).__name__})", fix, 0) from None
    reply.close()
    if reply.status_code >= 300:
        raise RefusedError(f"Slack answered {reply.status_code}", fix, 0)


def _as_text(text: str) -> str:
    """Slack makes mentions and links of angle brackets, and links of bare addresses."""
    return html.escape(re.sub(r"://", ": //", one_line(text)).replace("|", "/"), quote=False)
