"""Escapes other people's text, so that it stays text in a log, a workflow command and Markdown."""

from __future__ import annotations

import re

_ANSI = re.compile(r"\x1b\[[0-?]{0,64}[ -/]{0,8}[@-~]")
# Controls, line separators, bidirectional overrides, and surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN_PUNCTUATION = re.compile(r"[\\`*_\[\]<>|~&!$]|^[-+=#]")
# GitHub links mentions, references and addresses after it has undone backslashes; only code stops it.
_AUTOLINKED = re.compile(r"@|#\d|://|www\.|GH-\d", re.IGNORECASE)
_WEB_ADDRESS = re.compile(r"https?://[A-Za-z0-9.-]+(?::[0-9]+)?(?:/[A-Za-z0-9._-]+)*")
_ANNOTATION_LIMIT = 4096


def strip_ansi(text: str) -> str:
    return _ANSI.sub("", text)


def one_line(text: str) -> str:
    """Returns the text on one line, with spaces in place of whatever cannot be printed."""
    return _UNPRINTABLE.sub(" ", strip_ansi(text))


def log_line(text: str) -> str:
    """Returns one printable line that neither a terminal nor GitHub's runner takes for a command."""
    line = one_line(text).replace("##[", "## [")
    return line.replace("::", ": :", 1) if line.lstrip().startswith("::") else line


def workflow_command(name: str, message: str, **properties: object) -> str:
    """Returns a command for GitHub's runner, such as `::error file=x::message`."""

    def data(text: str) -> str:
        lines = (one_line(line).replace("%", "%25").replace("##[", "## [") for line in text.split("\n"))
        return "%0A".join(lines)

    settings = ",".join(
        f"{key}={data(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
        if value is not None
    )
    return f"::{name}{' ' if settings else ''}{settings}::{data(message[:_ANNOTATION_LIMIT])}"


def markdown_text(text: str) -> str:
    """Returns prose that makes no markup, link or mention. It is safe in a table's cell too."""
    words = one_line(text).split()
    return " ".join(
        markdown_code(word) if _AUTOLINKED.search(word) else _MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", word)
        for word in words
    )


def markdown_code(text: str) -> str:
    """Returns the text as a code span. It is safe in a table's cell too."""
    line = one_line(text).replace("|", "\u2223").strip() or " "  # a real bar would end the cell
    fence = _fence(line, 1)
    padding = " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}"


def markdown_link(text: str, address: str) -> str:
    """Returns a link, or only its text if the address is not a plain web page."""
    return f"[{markdown_code(text)}]({address})" if web_address(address) else markdown_code(text)


def web_address(text: str) -> str | None:
    """Returns the address if it is plainly a web page, and None for anything else, such as `javascript:`."""
    return text if _WEB_ADDRESS.fullmatch(text) else None


def markdown_block(text: str) -> str:
    """Returns the text as a fenced block that it cannot break out of."""
    body = "\n".join(map(one_line, text.split("\n")))
    fence = _fence(body, 3)
    return f"{fence}text\n{body}\n{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
