"""GitHub's `${{ }}` expressions, evaluated as far as what is known before a run allows."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ci_matrix.core.versions import COMPARISONS
from ci_matrix.project.yaml_nodes import Node

UNKNOWN: Any = object()

_MAX_DEPTH = 50  # GitHub's own limit
_NUMBER = r"[-+]?(?:0x[0-9a-fA-F]{1,16}|0o[0-7]{1,20}|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
_TOKEN = re.compile(rf"'(?:[^']|'')*'|[A-Za-z_][\w-]*|{_NUMBER}|&&|\|\||[=!<>]=|\S")
_BODY = re.compile(r"(?:[^'}]|'[^']*'|\}(?!\}))*")
_KEYWORDS = {"true": True, "false": False, "null": None}
_PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "<": 4, "<=": 4, ">": 4, ">=": 4}


class Partial(dict[str, Any]):
    """A context of which only some keys are known: a missing one is UNKNOWN, not null."""


def split(text: str) -> Iterator[tuple[str, str | None]]:
    """Pairs of plain text and the expression that follows it, without its braces."""
    position = 0
    while (start := text.find("${{", position)) >= 0:
        body = _BODY.match(text, start + 3)
        if not body or not text.startswith("}}", body.end()):
            break
        yield text[position:start], body[0]
        position = body.end() + 2
    yield text[position:], None


def sole_expression(text: str) -> str | None:
    """The inside of a text that is one `${{ }}` and nothing else."""
    parts = list(split(text.strip()))
    return parts[0][1] if len(parts) == 2 and not parts[0][0] and not parts[1][0] else None


def substitute(text: str, contexts: Mapping[str, Any]) -> str:
    """Fills in each expression that can be told, and leaves the others as typed."""
    pieces = []
    for plain, expression in split(text):
        pieces.append(plain)
        if expression is not None:
            value = evaluate(expression, contexts)
            pieces.append("${{" + expression + "}}" if value is UNKNOWN else to_text(value))
    return "".join(pieces)


def value_of(node: Node, contexts: Mapping[str, Any]) -> Any:
    """A node's value as GitHub reads it, where `12.10` is the number 12.1. What cannot be told is UNKNOWN."""
    if node.shape == "list":
        values = [(item, value_of(item, contexts)) for item in node.items]
        # An expression that gives a list is spliced into the list around it.
        return [x for item, v in values for x in (v if isinstance(v, list) and item.text else [v])]
    if node.shape == "map":
        return {name: value_of(value, contexts) for name, (_, value) in node.entries.items()}
    text = node.text
    if text is None or "${{" not in text:
        return text if text is None or node.style else _typed(text)
    if (expression := sole_expression(text)) is not None:
        return evaluate(expression, contexts)
    text = substitute(text, contexts)
    return UNKNOWN if "${{" in text else text


def evaluate(expression: str, contexts: Mapping[str, Any]) -> Any:
    parser = _Parser(_TOKEN.findall(expression)[::-1], contexts)
    try:
        value = parser.expression(0, 0)
    except (ValueError, IndexError, TypeError, RecursionError):  # GitHub will say what is wrong with it
        return UNKNOWN
    return UNKNOWN if parser.tokens else value


def is_known(value: Any) -> bool:
    if isinstance(value, dict):
        return not isinstance(value, Partial) and all(map(is_known, value.values()))
    return all(map(is_known, value)) if isinstance(value, list) else value is not UNKNOWN


def to_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.15g}"
    if isinstance(value, list | dict):
        return "Array" if isinstance(value, list) else "Object"
    return value or ""


def literal(value: str | float | None) -> str:
    """The expression for a value."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "null" if value is None else to_text(value)


def _typed(text: str) -> Any:
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return text.lower() == "true"
    if len(text) > 40 or not re.fullmatch(_NUMBER, text):
        return text
    number = int(text, 0) if "x" in text or "o" in text else float(text)
    return int(number) if math.isfinite(number) and number == int(number) else number


def _compare(sign: str, left: Any, right: Any) -> bool:
    if isinstance(left, str) and isinstance(right, str):
        return bool(COMPARISONS[sign](left.lower(), right.lower()))
    return bool(COMPARISONS[sign](_number(left), _number(right)))


def _number(value: Any) -> float:
    if isinstance(value, str):
        value = _typed(value.strip() or "0")
        return math.nan if isinstance(value, str | bool) else value
    return math.nan if isinstance(value, list | dict) else float(value or 0)


def _truthy(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(value)


def _contains(whole: Any, part: Any) -> bool:
    if isinstance(whole, list):
        return any(_compare("==", item, part) for item in whole)
    return to_text(part).lower() in to_text(whole).lower()


def _format(template: Any, *values: Any) -> str:
    def fill(match: re.Match[str]) -> str:
        return to_text(values[int(match[1])]) if match[1] else match[0][0]

    template = to_text(template)
    if template.count("{") * max((len(to_text(value)) for value in values), default=0) > 100_000:
        raise ValueError("formats within formats can grow without bound")
    return re.sub(r"\{\{|\}\}|\{([0-9]{1,3})\}", fill, template)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "contains": _contains,
    "startswith": lambda text, start: to_text(text).lower().startswith(to_text(start).lower()),
    "endswith": lambda text, end: to_text(text).lower().endswith(to_text(end).lower()),
    "format": _format,
    "fromjson": lambda text: json.loads(to_text(text)),
}


def _member(owner: Any, key: Any) -> Any:
    if owner is UNKNOWN or key is UNKNOWN:
        return UNKNOWN
    if isinstance(owner, list):
        return owner[key] if type(key) is int and 0 <= key < len(owner) else None
    if not isinstance(owner, dict):
        return None
    missing = UNKNOWN if isinstance(owner, Partial) else None
    return next((value for name, value in owner.items() if name.lower() == to_text(key).lower()), missing)


class _Parser:
    """Evaluates while it parses. `tokens` is a stack."""

    def __init__(self, tokens: list[str], contexts: Mapping[str, Any]) -> None:
        self.tokens = tokens
        self.contexts = contexts

    def expression(self, floor: int, depth: int) -> Any:
        left = self._operand(depth + 1)
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], 0) > floor:
            sign = self.tokens.pop()
            right = self.expression(_PRECEDENCE[sign], depth + 1)
            if left is UNKNOWN:
                continue
            if sign in COMPARISONS:
                left = UNKNOWN if right is UNKNOWN else _compare(sign, left, right)
            elif _truthy(left) == (sign == "&&"):
                left = right
        return left

    def _operand(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._take("!"):
            value = self._operand(depth + 1)
            return UNKNOWN if value is UNKNOWN else not _truthy(value)
        value = self._atom(depth)
        while self.tokens and self.tokens[-1] in ".[":
            if self.tokens.pop() == "[":
                value = _member(value, self._closed_by("]", depth))
            else:
                name = self.tokens.pop()
                value = UNKNOWN if name == "*" else _member(value, name)
        return value

    def _atom(self, depth: int) -> Any:
        token = self.tokens.pop()
        if token == "(":
            return self._closed_by(")", depth)
        if token[0] == "'" and len(token) > 1:
            return token[1:-1].replace("''", "'")
        if not token[0].isalpha():
            return float(token) if isinstance(number := _typed(token), str) else number
        if not self._take("("):
            return _KEYWORDS.get(token, self.contexts.get(token.lower(), UNKNOWN))
        arguments = []
        while not self._take(")"):
            arguments.append(self.expression(0, depth))
            self._take(",")
        function = _FUNCTIONS.get(token.lower())
        return function(*arguments) if function and is_known(arguments) else UNKNOWN

    def _closed_by(self, bracket: str, depth: int) -> Any:
        value = self.expression(0, depth)
        if not self._take(bracket):
            raise ValueError(f"expected {bracket}")
        return value

    def _take(self, token: str) -> bool:
        found = self.tokens[-1:] == [token]
        if found:
            self.tokens.pop()
        return found
