"""Reads how a job ended from what its own script says, where the log is not GitHub's and so has no ending. Pure.

Healthy programs print ERROR and FAIL too, so one such line is a weak sign, and needs a second.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_EXIT_CODE = re.compile(r"(?i)\bexit(?:ed with|ing with)?[ _](?:code|status)\W{0,3}(\d{1,3})\b")
_ALL_PASSED = re.compile(
    r"(?i:\ball (?:\d+ )?(?:\w+ )?(?:tests|checks) (?:have )?passed|\b([1-9]\d*)(?:/| of )\1 (?:\w+ )?passed)"
    r"|\b[Tt]ests? PASSED\b"
)
_SAYS_FAILED = re.compile(r"(?<!\b0 )\bFAIL(?:ED|URE)?\b(?![:=]? *0\b)(?![_/=])|^\W*[\w -]{0,40}\bfailed[.!]?$")
_SAYS_ERROR = re.compile(
    r"\b(?:ERROR|FATAL)\b[:\]]|^\W*(?:Error|error|fatal): "
    r"|^\S*sh: .*: (?:No such file or directory|(?:command )?not found|Permission denied)$"  # the shell's own
)
_MENTIONS_FAILURE = re.compile(
    r"(?i)(?<!\b0 )(?<!\bno )\bfail(?:ed|ure)\b(?![:=]? *0\b)|\bgiving up\b|\bunexpectedly\b"
)
_AT_THE_END, _NEAR_THE_END = 5, 40  # lines


class ScriptEnding(NamedTuple):
    """What a script has said of how it ended."""

    has_failed: bool
    line: int
    text: str


def script_ending(lines: Sequence[tuple[int, str]], last_line: int, exception_line: int | None) -> ScriptEnding | None:
    """Returns the ending that a log's last lines tell, if they do. They come with their numbers, and in order.

    `exception_line` is that of the log's last exception.
    """
    passed = next((each for each in reversed(lines) if _tells_of_a_pass(each[1])), None)
    lines = [(number, text) for number, text in lines if not passed or number > passed[0]]
    exits = [each for each in lines if _EXIT_CODE.search(each[1])]
    failed, errors = ([each for each in lines if sign.search(each[1])] for sign in (_SAYS_FAILED, _SAYS_ERROR))
    others = [each for each in lines if _MENTIONS_FAILURE.search(each[1])]
    raised = [each for each in lines if each[0] == exception_line]
    signs = sorted({*exits, *failed, *errors, *raised})
    if not signs:
        return ScriptEnding(False, *passed) if passed and last_line - passed[0] <= _NEAR_THE_END else None
    has_second_sign = len(failed) > 1 or (len({*signs, *others}) > 1 and {*signs, *others} != set(errors))
    if exits or has_second_sign or last_line - signs[-1][0] <= _AT_THE_END:
        return ScriptEnding(True, *(errors or failed or signs)[0])
    return None


def _tells_of_a_pass(text: str) -> bool:
    code = _EXIT_CODE.search(text)
    return not int(code[1]) if code else bool(_ALL_PASSED.search(text)) and "::" not in text
