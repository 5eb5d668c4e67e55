"""Evaluates GitHub's `${{ }}` expressions as far as can be told before a run, and branches on the rest.

One assumption holds for the whole job, so a `runs-on` and an image that test the same input are never crossed.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from ci_matrix.core.versions import COMPARISONS
from ci_matrix.project.workflow_syntax import is_computed, replace_expressions, split_expressions
from ci_matrix.project.yaml_nodes import Node

Contexts = Mapping[str, Any]
Assumptions = Mapping[str, Any]
T = TypeVar("T", bound=Hashable)

UNKNOWN: Any = object()
# No expression can name these two contexts: what a branch assumes, and the values that each subject can have.
ASSUMED, CHOICES = "?assumed", "?choices"

_MOST_READINGS = 100  # of one job's row; what is still open then stays unresolved
_TOLD_BY_THE_RUNNER = re.compile(r"\b(?:steps|runner|env)\.(?!.*cache-hit)")
_STATUS = {"always": "true", "success": "true", "failure": "false", "cancelled": "false"}  # while all is well
_MAX_DEPTH = 50  # GitHub's own limit
_NUMBER = r"[-+]?(?:0x[0-9a-fA-F]{1,16}|0o[0-7]{1,20}|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
_TOKEN = re.compile(rf"'(?:[^']|'')*'|[A-Za-z_][\w-]*|{_NUMBER}|&&|\|\||[=!<>]=|\S")
_KEYWORDS = {"true": True, "false": False, "null": None}
_PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "<": 4, "<=": 4, ">": 4, ">=": 4}


class Partial(dict[str, Any]):
    """A context of which only some keys are known: a missing one is UNKNOWN, not null."""


@dataclass(frozen=True)
class Open:
    """A value that only the run can tell, such as `vars.RUNNER`."""

    subject: str
    excluded: tuple[str, ...] = ()  # what it is assumed not to be
    text: str | None = None  # for a variable that holds an unfilled expression, its text


class Question(NamedTuple):
    """What must be assumed for an expression to come nearer to a value."""

    subject: str
    answers: Sequence[Any]


def sole_expression(text: str) -> str | None:
    """Returns the inside of a text that is one `${{ }}` and nothing else."""
    parts = list(split_expressions(text.strip()))
    return parts[0][1] if len(parts) == 2 and not parts[0][0] and not parts[1][0] else None


def substitute(text: str, contexts: Contexts) -> str:
    """Fills in each expression that can be told, and leaves the others as typed."""

    def filled(expression: str) -> str:
        value = _Parser(expression, contexts).result()
        return value.text or "${{" + expression + "}}" if isinstance(value, Open) else to_text(value)

    return replace_expressions(text, filled)


def value_of(node: Node, contexts: Contexts) -> Any:
    """Returns a node's value as GitHub reads it, where `12.10` is the number 12.1. What is open is UNKNOWN."""
    if node.shape == "list":
        values: list[Any] = []
        for item in node.items:
            value = value_of(item, contexts)
            is_spliced = isinstance(value, list) and item.text  # an expression that gives a list
            values += value if is_spliced else [value]
        return values
    if node.shape == "map":
        return {name: value_of(value, contexts) for name, (_, value) in node.entries.items()}
    text = node.text
    if text is None or not is_computed(text):
        return text if text is None or node.style else _typed(text)
    if (expression := sole_expression(text)) is not None:
        return evaluate(expression, contexts)
    text = substitute(text, contexts)
    return UNKNOWN if is_computed(text) else text


def evaluate(expression: str, contexts: Contexts) -> Any:
    """Returns the value of an expression without its braces, or UNKNOWN."""
    value = _Parser(expression, contexts).result()
    return UNKNOWN if isinstance(value, Open) else value


def questions(text: str, contexts: Contexts) -> Iterator[Question]:
    """Yields what keeps a text's expressions from having values, in the order in which a run would meet it."""
    for _, expression in split_expressions(text):
        parser = _Parser(expression or "", contexts)
        if expression and isinstance(parser.result(), Open):
            yield from parser.questions


def is_known(value: Any) -> bool:
    """Says whether a value is known, with all that is in it."""
    if isinstance(value, dict):
        return not isinstance(value, Partial) and all(map(is_known, value.values()))
    return all(map(is_known, value)) if isinstance(value, list) else not _is_open(value)


def _is_open(value: Any) -> bool:
    return value is UNKNOWN or isinstance(value, Open)


def to_text(value: Any) -> str:
    """Returns a value as GitHub writes it into a text."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:.15g}"
    if isinstance(value, list | dict):
        return "Array" if isinstance(value, list) else "Object"
    return value or ""


def literal(value: str | float | None) -> str:
    """Returns the expression for a value."""
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "null" if value is None else to_text(value)


# Branches: every way in which a job's expressions can come out


def branches(read: Callable[[Contexts], tuple[T, Iterable[str]]], contexts: Contexts) -> dict[T, Assumptions]:
    """Returns each result that `read` can give, with the assumptions that it depends on.

    `read` also returns the texts that matter to it and that it could not fill in.
    """
    budget = _MOST_READINGS

    def explore(assumed: Assumptions) -> dict[T, Assumptions]:
        nonlocal budget
        scope = _assuming(contexts, assumed)
        result, unresolved = read(scope)
        question = next((each for text in unresolved if "${{" in text for each in questions(text, scope)), None)
        if not question or len(question.answers) > budget:
            return {result: {}}
        budget -= len(question.answers)
        outcomes = [explore({**assumed, question.subject: answer}) for answer in question.answers]
        found: dict[T, Assumptions] = {}
        for answer, outcome in zip(question.answers, outcomes, strict=True):
            for each, needed in outcome.items():
                depends = any(each not in other for other in outcomes)
                found.setdefault(each, {question.subject: answer, **needed} if depends else needed)
        return found

    return explore({})


def text_branches(texts: Iterable[str], contexts: Contexts) -> list[Contexts]:
    """Returns the contexts, with their assumptions, for each way in which these texts can be filled in."""
    undecided = [text for text in texts if any(questions(text, contexts))]

    def read(scope: Contexts) -> tuple[tuple[str, ...], list[str]]:
        filled = tuple(substitute(text, scope) for text in undecided)
        return filled, [text for text, result in zip(undecided, filled, strict=True) if is_computed(result)]

    return [_assuming(contexts, assumed) for assumed in branches(read, contexts).values()]


def _assuming(contexts: Contexts, assumed: Assumptions) -> Contexts:
    return {**contexts, ASSUMED: {**contexts.get(ASSUMED, {}), **assumed}}


def doubt_of(assumptions: Assumptions, contexts: Contexts) -> str | None:
    """Returns why a branch may not be taken. Two assumptions may exclude each other, unless both are defaults."""
    every, choices = {**contexts.get(ASSUMED, {}), **assumptions}, contexts.get(CHOICES, {})
    if on_runner := next(filter(_TOLD_BY_THE_RUNNER.search, assumptions), None):
        return f"it depends on {on_runner}, which may differ from one runner to the next"
    if len(every) < 2 or all(name in choices and value == choices[name][0] for name, value in every.items()):
        return None
    return f"it takes values of {' and '.join(list(every)[:4])} that may never come together"


def condition_of(owner: Node) -> str | None:
    """Returns the `if:` of a job or step, as an expression that gives true or false."""
    text = (owner.text_at("if") or "").strip()
    bare = re.sub(rf"\b({'|'.join(_STATUS)})\(\)", lambda call: _STATUS[call[1]], sole_expression(text) or text)
    return f"${{{{ !!({bare}) }}}}" if text else None


def holds(condition: str | None, contexts: Contexts) -> bool | None:
    """Says whether an `if:` holds. None is what only the run can tell."""
    if condition is None:
        return True
    if (value := evaluate(condition[3:-2], contexts)) is not UNKNOWN:
        return bool(value)
    results = list(branches(lambda scope: (evaluate(condition[3:-2], scope), [condition]), contexts))
    return results[0] if len(results) == 1 and results[0] is not UNKNOWN else None


# Values and functions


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
    "join": lambda items, sign=",": (
        to_text(sign)[:20].join(map(to_text, items)) if isinstance(items, list) else to_text(items)
    ),
    "tojson": lambda value: json.dumps(value)[:100_000],
    "fromjson": lambda text: json.loads(to_text(text)),
}


def _member(owner: Any, key: Any) -> Any:
    if _is_open(owner) or _is_open(key):
        return UNKNOWN
    if isinstance(owner, list):
        return owner[key] if type(key) is int and 0 <= key < len(owner) else None
    if not isinstance(owner, dict):
        return None
    if (wanted := to_text(key)) in owner:
        return owner[wanted]
    missing, wanted = UNKNOWN if isinstance(owner, Partial) else None, wanted.lower()
    return next((value for name, value in owner.items() if name.lower() == wanted), missing)


@lru_cache(maxsize=4096)  # each row and branch evaluates the same expressions
def _tokens(expression: str) -> tuple[str, ...]:
    return tuple(reversed(_TOKEN.findall(expression)))


class _Parser:
    """Evaluates one expression while it parses it. `tokens` is a stack."""

    def __init__(self, expression: str, contexts: Contexts) -> None:
        self._typed = _tokens(expression)
        self.tokens = list(self._typed)
        self.contexts = contexts
        self.questions: list[Question] = []

    def result(self) -> Any:
        try:
            value = self.expression(0, 0)
        except (ValueError, IndexError, TypeError, RecursionError):  # GitHub will say what is wrong with it
            return Open("")
        return Open("") if self.tokens else value

    def expression(self, floor: int, depth: int) -> Any:
        start, left = len(self.tokens), self._operand(depth + 1)
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], 0) > floor:
            sign = self.tokens.pop()
            truth = None if sign in COMPARISONS else self._truth(left)
            asked, right = len(self.questions), self.expression(_PRECEDENCE[sign], depth + 1)
            if sign in COMPARISONS:
                left = self._named(self._compared(sign, left, right), start)
            elif truth is None:
                left = self._named(UNKNOWN, start)
            elif truth == (sign == "&&"):
                left = right
            else:
                del self.questions[asked:]
        return left

    def _operand(self, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError("nested too deeply")
        start = len(self.tokens)
        if self._take("!"):
            truth = self._truth(self._operand(depth + 1))
            return self._named(UNKNOWN, start) if truth is None else not truth
        value = self._atom(depth)
        while self.tokens and self.tokens[-1] in ".[":
            if self.tokens.pop() == "[":
                value = _member(value, self._closed_by("]", depth))
            else:
                name = self.tokens.pop()
                value = UNKNOWN if name == "*" else _member(value, name)
        return self._named(value, start)

    def _named(self, value: Any, start: int) -> Any:
        """Names an unknown value by its own text, so that one assumption holds wherever that text stands."""
        is_unfilled = isinstance(value, str) and "${{" in value and self._typed[start - 1][0] != "'"
        if value is not UNKNOWN and not is_unfilled:
            return value
        typed = "".join(self._typed[len(self.tokens) : start][:100][::-1]).lower()
        subject = typed.replace("github.event.inputs.", "inputs.")
        assumed = self.contexts.get(ASSUMED, {}).get(subject, Open(subject, text=value if is_unfilled else None))
        if isinstance(assumed, Open) and subject in self.contexts.get(CHOICES, {}):
            self.questions.append(Question(subject, self.contexts[CHOICES][subject]))
        return to_text(assumed) if typed != subject and isinstance(assumed, bool) else assumed

    def _truth(self, value: Any) -> bool | None:
        if not isinstance(value, Open):
            return _truthy(value)
        return True if self._compared("!=", value, "") is True else None

    def _compared(self, sign: str, left: Any, right: Any) -> Any:
        if not isinstance(left, Open) and not isinstance(right, Open):
            return _compare(sign, left, right)
        unknown, other = (left, right) if isinstance(left, Open) else (right, left)
        if sign not in ("==", "!=") or not is_known(other):
            return UNKNOWN
        if (text := to_text(other).lower()) in unknown.excluded:
            return sign == "!="
        self.questions.append(Question(unknown.subject, (other, replace(unknown, excluded=(*unknown.excluded, text)))))
        return UNKNOWN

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
