"""Works out the values in a script: its words, its arithmetic and its tests. What cannot be told stays as typed."""

from __future__ import annotations

import glob
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from ci_matrix.core.versions import COMPARISONS
from ci_matrix.project.workflow_syntax import split_expressions
from ci_matrix.workflows.scripts.syntax import Arithmetic, Substitution, Text, Variable, Word

Value = str | tuple[str, ...]  # a tuple is an array; the script's arguments are the array `@`

LONGEST_VALUE = 20_000
_LONGEST_MATCHED = 300  # trimming a value by a pattern takes quadratic time
_MOST_EXPRESSIONS = 4

_BREAK, _KEEP = "\0", "\1"  # while a word is expanded: the end of a field, and a field that may be empty
_UNKNOWN_OR_SPACE = re.compile(r"(\$\{\{[^{}]{0,500}\}\}|\$\((?:[^()]|\([^()]{0,200}\)){0,500}\))|\s+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")
_NUMERIC_TESTS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_OPERATIONS: dict[str, Callable[[int, int], int | None]] = {
    **COMPARISONS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left // right if left >= 0 < right else None,
    "%": lambda left, right: left % right if left >= 0 < right else None,
    "<<": lambda left, right: left << right if 0 <= right < 64 else None,
    ">>": lambda left, right: left >> right if right >= 0 else None,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}


class Expander(Protocol):
    """What expansion needs of a shell."""

    def get(self, name: str) -> Value | None: ...

    def assign(self, name: str, value: Value) -> None: ...

    def substitute(self, part: Substitution) -> str: ...


def is_unknown(text: str) -> bool:
    return "$" in text or "`" in text


def unknown_value(typed: str, depends_on: str) -> str:
    """Returns a value that only the run can tell. It keeps the `${{ }}` on which it depends, for audit to branch on."""
    expressions = dict.fromkeys("${{" + inside + "}}" for _, inside in split_expressions(depends_on) if inside)
    return typed + "".join([each for each in expressions if each not in typed][:_MOST_EXPRESSIONS])


# Words


def expand_arguments(words: Iterable[Word], shell: Expander) -> list[str]:
    """Returns the arguments that words become. An unquoted variable gives one for each word in its value."""
    arguments = []
    for word in words:
        if len(word) == 1 and isinstance(word[0], Text) and word[0].text:  # most words, and so worth a short cut
            arguments.append(word[0].text[:LONGEST_VALUE])
            continue
        marked = ""
        for part in word:
            values = _values(part, shell)
            if part.is_quoted:
                marked += _BREAK.join(_KEEP + value for value in values)
            elif isinstance(part, Text):
                marked += part.text
            else:
                marked += _UNKNOWN_OR_SPACE.sub(lambda match: match[1] or _BREAK, " ".join(values))
        arguments += [field.replace(_KEEP, "") for field in marked[:LONGEST_VALUE].split(_BREAK) if field]
    return arguments


def expand_text(word: Word, shell: Expander) -> str:
    """Returns a word as one text, as in an assignment."""
    return "".join(" ".join(_values(part, shell)) for part in word)[:LONGEST_VALUE]


def expand_pattern(word: Word, shell: Expander) -> str:
    """Returns a word as a pattern, in which what was quoted stands for itself."""
    texts = ((" ".join(_values(part, shell)), part.is_quoted) for part in word)
    return "".join(glob.escape(text) if is_quoted else text for text, is_quoted in texts)


def matches(text: str, pattern: str) -> bool | None:
    """Says whether a text matches a pattern of `case` or `[[`. None is what only the run can tell."""
    if pattern == "*":
        return True
    if is_unknown(text) or not _is_plain_pattern(pattern):
        return None
    return fnmatchcase(text, pattern.replace("[^", "[!"))


def _is_plain_pattern(pattern: str) -> bool:
    return len(pattern) < _LONGEST_MATCHED and not re.search(r"""[$`'"(]|\[:""", pattern)


def _values(part: Text | Variable | Substitution, shell: Expander) -> Sequence[str]:
    if isinstance(part, Text):
        return [part.text]
    if isinstance(part, Variable):
        return _variable(part, shell)
    if isinstance(part.body, Arithmetic):
        number = calculate(part.body, shell)
        return [part.typed if number is None else str(number)]
    return [shell.substitute(part)]


def _variable(part: Variable, shell: Expander) -> Sequence[str]:
    """Returns a variable's value, or an array's. One that nothing here sets takes its default, if it is given one."""
    values = _looked_up(part, shell)
    text = " ".join(values or ())
    is_set = bool(text) if part.operator.startswith(":") else values is not None
    sign = part.operator.removeprefix(":")
    if sign in ("-", "=") and not is_set:
        default = expand_text(part.operands[0], shell)
        if sign == "=":
            shell.assign(part.name, default)
        return [default]
    if sign == "+":
        if is_unknown(text):
            return [unknown_value(part.typed, text)]
        return [expand_text(part.operands[0], shell) if is_set else ""]
    if values is None:
        return [part.typed]
    if part.operator in ("", ":-", "-", ":=", "=", ":?", "?"):
        return values
    if part.operator == "length" and _is_whole_array(part) and not is_unknown(text):
        return [str(len(values))]
    return [_edited(part, values, shell)] if len(values) == 1 else _sliced(part, values, shell)


def _is_whole_array(part: Variable) -> bool:
    return part.name in ("@", "*") or part.index in ("@", "*")


def _looked_up(part: Variable, shell: Expander) -> Sequence[str] | None:
    is_argument = part.name in ("@", "*", "#") or (_NUMBER.fullmatch(part.name) and part.name != "0")
    value = shell.get("@" if is_argument else part.name)
    if value is None:
        return None
    if isinstance(value, str):
        is_one_of_unknown = is_argument or part.index not in ("", "0", "@", "*")
        return [part.typed if is_one_of_unknown else value]
    if part.name == "#":
        return [str(len(value))]
    if _is_whole_array(part):
        return [" ".join(value)] if "*" in (part.name, part.index) else value
    if not is_argument and not _NUMBER.fullmatch(part.index or "0"):
        return [part.typed]
    index = int(part.name) - 1 if is_argument else int(part.index or 0)
    return value[index:][:1] or [""]


def _sliced(part: Variable, values: Sequence[str], shell: Expander) -> Sequence[str]:
    """Returns the value of `${@:2}` and its like."""
    start = _number(part.operands[0], shell) if part.operator == ":" and len(part.operands) == 1 else None
    if start is None or start < 1:
        return [part.typed]
    return values[start - 1 :] if part.name == "@" else values[start:]


def _edited(part: Variable, values: Sequence[str], shell: Expander) -> str:
    """Returns the value of `${V%.*}`, `${V//./}`, `${V:0:2}` and their like."""
    text, sign = values[0], part.operator
    if sign == ":" and _is_whole_array(part):
        return " ".join(_sliced(part, values, shell))
    if is_unknown(text) or len(text) > _LONGEST_MATCHED:
        return unknown_value(part.typed, text)
    if sign == ":":
        bounds = [_number(operand, shell) for operand in part.operands]
        return part.typed if None in bounds else text[bounds[0] :][: bounds[1] if bounds[1:] else None]
    pattern, *rest = [expand_pattern(operand, shell) for operand in part.operands] or [""]
    if sign in ("/", "//") and pattern and not re.search(r"""[$`'"*?[#%]""", pattern):
        return text.replace(pattern, "".join(rest)[:_LONGEST_MATCHED], -1 if sign == "//" else 1)
    if sign in ("#", "##", "%", "%%") and _is_plain_pattern(pattern):
        return _trimmed(text, sign, pattern)
    return {",,": text.lower(), "^^": text.upper(), "length": str(len(text))}.get(sign, part.typed)


def _trimmed(text: str, sign: str, pattern: str) -> str:
    """Removes the start (`#`) or the end (`%`) that matches: the shortest, or with a doubled sign the longest."""
    cuts = range(len(text) + 1)
    if sign.startswith("#"):
        kept = [text[cut:] for cut in cuts if matches(text[:cut], pattern)]
    else:
        kept = [text[:cut] for cut in cuts if matches(text[cut:], pattern)]
    return min(kept, key=len, default=text) if len(sign) == 2 else max(kept, key=len, default=text)


# Arithmetic


def calculate(node: Arithmetic | Word, shell: Expander) -> int | None:
    """Returns the value of `(( ))`, and makes its assignments. None is what only the run can tell."""
    if not isinstance(node, Arithmetic):
        return _number(node, shell)
    sign, values = node.operator, [calculate(operand, shell) for operand in node.operands]
    if sign[:2] in ("++", "--") and values:
        result = _operation(sign[0], [values[0], 1])
    elif sign.endswith("=") and sign not in COMPARISONS and values:
        result = values[-1] if sign == "=" else _operation(sign[:-1], values)
    else:
        return _operation(sign, values)
    if not isinstance(target := node.operands[0], Arithmetic):
        name = expand_text(target, shell).partition("[")[0]
        shell.assign(name, f"${name}" if result is None else str(result))
    return values[0] if sign.endswith("after") else result


def _operation(sign: str, values: Sequence[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    if sign in (",", "()"):
        return known[-1]
    if len(known) == 1:
        return {"-": -known[0], "!": int(not known[0])}.get(sign)
    result = _OPERATIONS[sign](known[0], known[1]) if sign in _OPERATIONS else None
    return None if result is None else int(result)


def _number(word: Word, shell: Expander) -> int | None:
    text = expand_text(word, shell).strip()
    value = shell.get(text) if text.isidentifier() else text
    return int(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else None


# Tests


def expand_test(words: Sequence[Word], shell: Expander) -> list[str]:
    """Returns the words of a `[[`. None is split, and what follows `==` or `!=` is a pattern."""
    texts: list[str] = []
    for word in words:
        is_pattern = texts and texts[-1] in ("=", "==", "!=")
        texts.append(expand_pattern(word, shell) if is_pattern else expand_text(word, shell))
    return texts


def result_of_test(words: Sequence[str], *, has_patterns: bool) -> bool | None:
    """Returns the result of a `[`, a `[[` or a `test`, from the words inside. None is what only the run can tell."""
    for signs, deciding in ((("||", "-o"), True), (("&&", "-a"), False)):
        parts = _split_outside_brackets(words, signs) if len(words) > 3 else []
        if len(parts) > 1 and all(parts):
            results = [result_of_test(part, has_patterns=has_patterns) for part in parts]
            return deciding if deciding in results else None if None in results else not deciding
    match words:
        case ["(", *inside, ")"]:
            return result_of_test(inside, has_patterns=has_patterns)
        case ["!", *inside]:
            result = result_of_test(inside, has_patterns=has_patterns)
            return None if result is None else not result
    return None if any(map(is_unknown, words)) else _compared(words, has_patterns)


def _compared(words: Sequence[str], has_patterns: bool) -> bool | None:
    match words:
        case [] | ["-z", ""] | ["-z"]:
            return bool(words)
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", _]:
            return False
        case [left, "=" | "==" | "!=" as sign, right]:
            is_same = matches(left, right) if has_patterns else left == right
            return is_same if sign != "!=" or is_same is None else not is_same
        case [left, sign, right] if sign in _NUMERIC_TESTS and _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right):
            return bool(COMPARISONS[_NUMERIC_TESTS[sign]](int(left), int(right)))
    return None


def _split_outside_brackets(words: Sequence[str], signs: Sequence[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if word in signs and not depth:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts
