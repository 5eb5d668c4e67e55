"""Telling a message that a tool printed from the same words in a script, in code or in a test's name."""

from __future__ import annotations

import re

from ci_matrix.diagnosis.log_windows import ECHO_COLOUR, MARGIN, Window, unstamped
from ci_matrix.diagnosis.messages import vendor_patterns

# A rank, a worker, a build stage or a service, as launchers put them before each line.
_PREFIX = rb"(?:\[[^\]]{1,40}\](?:<std...>)?:? ?|\([^)]{1,60}\) |#\d+ [\d.]+ |[\w.-]{1,40} +\| ){0,3}"
_STATEMENT = (
    rb"(?:(?:raise|assert|if|elif|with|return|echo|printf) |(?:self\.assert\w+|print|pytest\.\w+)\(|\w+ = |@)"
    rb"[^\"']*[\"']|(?:\w+=)?[rfb]?[\"'][^\"']*$"
)
# What may stand on the line before the words.
_MENTION = re.compile(
    b"|".join(
        [
            rb"^" + re.escape(ECHO_COLOUR),
            rb"^(?:##\[group\]Run |(?:##)?\[command\]|##\[debug\]|HEAD is now at )",
            rb"^%s(?:\+{1,9} [^+]|\$ |[>E]? *(?:#|//) )" % _PREFIX,  # `set -x`, a prompt, a comment
            rb"^%s(?:>? {3,}|\xe2\x94\x82[^\xe2]{0,9}(?:\xe2\x9d\xb1)? *\d+ (?:\xe2\x94\x82| )*)(?:%s)"
            % (_PREFIX, _STATEMENT),  # source code in a traceback
            rb"^%s(?:echo|printf|if|raise|assert) [^\"']*[\"']" % _PREFIX,
            rb"^\w+ += b?[\"']",  # an argument's value in pytest's traceback
            rb"^%s *\d+ \| |:\d+(?::\d+)?: (?:warning|note): |\(\d+\): warning" % _PREFIX,  # a compiler quotes code
            rb"(?:[=!]=|\bcase|\breturn|\bexcept|#define) +[\w.:]*$",  # an error's name in code
            *vendor_patterns("quotes"),
            rb"\b[Tt]est(?:_\w{0,200})?$",
            rb"\b[ef]?grep +[-\"']",
            rb"\bassert (?:not )?b?[\"'][^\"']*$",
            rb"\b(?:match=|[Rr]egex: |[Pp]attern )r?[\"'][^\"']*$",
            rb"(?:::|\b)[Tt]est\w{0,200}\[(?:[^\[\]]|\[[^\[\]]*\])*$",  # a parameter in a test's name
            rb"^ *(?:\xe2\x9c[\x93\x94]|ok \d+ |=== RUN |--- PASS: |\[ +(?:RUN|OK) +\] )",
        ]
    )
)
_CODE_OR_TEST = re.compile(rb'^%s *(?:File "|at |raise |assert )|\.py::|^ {4}' % _PREFIX)
_PASSED_ON_THE_LINE = re.compile(rb"\.\.\. (?:ok|skipped.*|  Passed +[\d.]+ sec)$")
_WARNING = re.compile(rb"[a-z]Warning: ")
# The next of these after a message says whose it is. xdist and -rA put PASSED before a name instead.
_TEST_EDGE = re.compile(
    rb"(?P<passed>(?:PASSED|XFAIL)\b(?! \S+::)|\[       OK \]|--- PASS: |(?:\n|Z )ok\r?\n)"
    rb"|\.py::|FAIL|SKIPPED|(?:\n|Z )ERROR\r?\n|\[ RUN  |=== | \.\.\. |##\[group\]"
)
_TEST_START = re.compile(rb"\.py::|\[ RUN  |=== RUN | \.\.\. ")
_TEST_REACH = 1 << 13
_ECHO_PARTS = re.compile(rb"%s|(?:\n|Z )(?:shell: |with:\r?\n|env:\r?\n)" % re.escape(ECHO_COLOUR))


def is_mention(window: Window, start: int, end: int) -> bool:
    """Whether the words stand in a command, in source code or in a test's name."""
    return bool(_MENTION.search(window.before(start)) or _PASSED_ON_THE_LINE.search(window.after(end)))


def is_quoted(line: bytes) -> bool:
    """Whether a whole line is a command, source code or a test's name."""
    return bool(_MENTION.search(line) or _CODE_OR_TEST.search(line))


def is_harmless(window: Window, start: int, pattern: str) -> bool:
    """Whether their line holds what a message lists as `harmless`."""
    return bool(pattern and re.search(pattern.encode(), window.before(start) + window.after(start)))


def is_from_passing_test(window: Window, start: int, end: int) -> bool:
    """Whether a test printed it between its name and its PASSED."""
    edge = _TEST_EDGE.search(window.text, end, end + _TEST_REACH)
    return bool(edge and edge["passed"] and _TEST_START.search(window.text, max(start - _TEST_REACH, 0), start))


def is_warning(window: Window, start: int) -> bool:
    """Whether it is the text of one of Python's warnings."""
    return bool(_WARNING.search(window.before(start)))


def echo_length(window: Window, group: int) -> int:
    """How far the runner's echo of a step goes from its `##[group]Run`; 0 for a script's own group."""
    end = window.text.find(b"##[", group + 1, group + MARGIN)
    if end < 0 or not window.text.startswith(b"##[endgroup]", end):
        return 0
    title = window.after(group).removeprefix(b"##[group]Run ")
    second_line = window.after(window.text.find(b"\n", group) + 1)
    is_echo = unstamped(second_line) == title or _ECHO_PARTS.search(window.text, group, end)
    return end - group if is_echo else 0
