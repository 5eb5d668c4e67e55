"""Reads Hjson, as DeepSpeed reads its configuration: JSON in which comments, quotes and commas are optional."""

from __future__ import annotations

import json
import re
from typing import Any

_DEEPEST = 64
_GAP = re.compile(r"\s+|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s,:\[\]{}]+")
_STRING = re.compile(r"""'''(.*?)'''|"((?:[^"\\\n]|\\.)*)"|'(?!'')((?:[^'\\\n]|\\.)*)'""", re.DOTALL)
# A literal counts only where nothing else follows it; `3 times` is a string, which runs to the end of its line.
_LITERAL = re.compile(
    r"(true|false|null|-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)[ \t]*(?=[\n,\]}#]|/[/*]|\Z)"
)
_BARE_STRING = re.compile(r"""[^\s,:\[\]{}"'][^\n]*""")


def parse_hjson(text: str) -> dict[str, Any]:
    """Returns the object at the top, whose braces are optional. Raises json.JSONDecodeError, which has the line."""
    reader = _Reader(text)
    document = reader.members("}" if reader.take("{") else "", 0)
    if reader.peek():
        raise reader.error("there is more text after the closing }")
    return document


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def peek(self) -> str:
        """Returns the next character that is no space or comment, or nothing at the end."""
        while self._match(_GAP):
            pass
        return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        is_there = self.peek() == character
        self._position += len(character) if is_there else 0
        return is_there

    def members(self, closing: str, depth: int) -> dict[str, Any]:
        members = {}
        while not self.take(closing):
            key = self._match(_STRING) or self._match(_BARE_KEY)
            if not key or not self.take(":"):
                raise self.error("a key and a colon were expected" if self.peek() or key else "a } is missing")
            members[_unquoted(key) if key.re is _STRING else key[0]] = self._value(depth + 1)
            self.take(",")
        return members

    def error(self, cause: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(cause, self._text, self._position)

    def _value(self, depth: int) -> Any:
        if depth > _DEEPEST:
            raise self.error(f"it is nested more than {_DEEPEST} levels deep")
        if self.take("{"):
            return self.members("}", depth)
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self._value(depth + 1))
                self.take(",")
            return items
        found = self._match(_STRING) or self._match(_LITERAL) or self._match(_BARE_STRING)
        if not found:
            raise self.error("a value was expected")
        if found.re is _LITERAL:
            return json.loads(found[1])
        return _unquoted(found) if found.re is _STRING else found[0].strip()

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._position)
        self._position = found.end() if found else self._position
        return found


def _unquoted(string: re.Match[str]) -> str:
    """Escapes are left as they are, since no key or word that is recorded has one."""
    return "".join(filter(None, string.groups()))
