"""What tools and GitHub print when a job goes wrong. The wordings are in `messages.json`.

A phrase ignores case, and may be wrapped at any space. In it, `...` is any short text and `<time>` is
a time such as 0:25:00. Among the endings, the first that matches wins.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci_matrix.core.findings import Verdict

# After a wrap comes whatever starts each line: GitHub's stamp, a rank, a worker's name, a box's edge.
_SPACE = rb"(?:[ \t]{1,80}|(?:[ \t\r|]|\xe2\x94\x82){0,200}(?:\n|\\n)[^\n]{0,200}?)"
_WILDCARDS = {b" ... ": rb"(?s:.{1,300}?)", b"...": rb"[^\n]{0,300}?", b"<time>": rb"[0-9:.]{7,20}", b" ": _SPACE}
_WILDCARD = re.compile(b"(%s)" % b"|".join(map(re.escape, _WILDCARDS)))


@dataclass(frozen=True)
class Phrase:
    """One wording, to be looked for in lower-case text."""

    pattern: re.Pattern[bytes]
    words: tuple[bytes, ...]  # longest first; text that lacks one of them need not be searched

    @classmethod
    def parse(cls, text: str) -> Phrase:
        parts = _WILDCARD.split(text.lower().encode())
        pattern = b"".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
        pattern += rb"(?![0-9])" if text[-1].isdigit() else b""
        return cls(re.compile(pattern), tuple(sorted(parts[::2], key=len, reverse=True)))


@dataclass(frozen=True)
class Message:
    rule: str
    verdict: Verdict
    reason: str
    fix: str = ""
    phrases: tuple[Phrase, ...] = ()
    device_absent: bool = False  # a job can go on after it, without the device


def _message(entry: dict[str, Any]) -> Message:
    parsed = {"verdict": Verdict(entry["verdict"]), "phrases": tuple(map(Phrase.parse, entry["phrases"]))}
    return Message(**{**entry, **parsed})


_DATA = json.loads(Path(__file__).with_suffix(".json").read_bytes())
TOOL_MESSAGES = tuple(map(_message, _DATA["tools"]))
ENDINGS = tuple(map(_message, _DATA["endings"]))
# Lines that are no progress. One with a `repeated` group is such a line only while that part stays the same.
WAITING = re.compile("|".join(_DATA["waiting"]).encode())


def ending_of(text: str) -> Message | None:
    """The ending that an annotation, or an error line of the runner, tells of."""
    lowered = text.lower().encode(errors="replace")
    return next((end for end in ENDINGS if any(each.pattern.search(lowered) for each in end.phrases)), None)
