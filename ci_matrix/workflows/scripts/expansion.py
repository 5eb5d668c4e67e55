"""Works out the values in a script: its words, its arithmetic and its tests. What cannot be told stays as typed."""

from __future__ import annotations

import ast
import contextlib
import glob
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol

from ci_matrix.core.versions import COMPARISONS
from ci_matrix.project.workflow_syntax import split_expressions
from ci_matrix.workflows.scripts.calls import UNSEEN_VARIABLES
from ci_matrix.workflows.scripts.syntax import Command, Substitution, Text, Variable, Word

Value = str | tuple[str, ...]  # a tuple is an array; the script's arguments are the array `@`

LONGEST_VALUE = 20_000
_LONGEST_MATCHED = 300  # trimming a value by a pattern takes quadratic time
_MOST_EXPRESSIONS = 4

_BREAK, _KEEP = "\0", "\1"  # while a word is expanded: the end of a field, and a field that may be empty
_UNKNOWN_OR_SPACE = re.compile(r"(\$\{\{[^{}]{0,500}\}\}|\$\((?:[^()]|\([^()]{0,200}\)){0,500}\))|\s+")
_NAME = re.compile(r"[A-Za-z_]\w*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")
_NUMERIC_TESTS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_OPERATIONS: dict[type[ast.AST], Callable[[int, int], int | None]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: lambda left, right: left << right if 0 <= right < 64 else None,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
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
    if isinstance(part.body, Command):
        number = calculate(" ".join(expand_text(word, shell) for word in part.body.words[1:]), shell)
        return [part.typed if number is None else str(number)]
    return [shell.substitute(part)]


def _variable(part: Variable, shell: Expander) -> Sequence[str]:
    """Returns a variable's value, or an array's. One that nothing here sets takes its default, if it is given one."""
    values = _looked_up(part, shell)
    if values is None and shell.get(UNSEEN_VARIABLES):
        return [part.typed]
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
    operands = [expand_pattern(operand, shell) for operand in part.operands]
    if part.operator == ":":
        return _sliced(part, values, [calculate(operand, shell) for operand in operands])
    return [_edited(part, text, operands)] if len(values) == 1 else [part.typed]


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


def _sliced(part: Variable, values: Sequence[str], bounds: Sequence[int | None]) -> Sequence[str]:
    """Returns the value of `${@:2}`, `${V:0:2}` and their like."""
    match bounds, values:
        case [int(start)], _ if _is_whole_array(part) and start > 0:
            return values[start - 1 :] if part.name == "@" else values[start:]
        case [int(start), *length], [text] if not (_is_whole_array(part) or is_unknown(text) or None in length):
            return [text[start:][: length[0] if length else None]]
    return [unknown_value(part.typed, " ".join(values))]


def _edited(part: Variable, text: str, operands: Sequence[str]) -> str:
    """Returns the value of `${V%.*}`, `${V//./}` and their like."""
    if is_unknown(text) or len(text) > _LONGEST_MATCHED:
        return unknown_value(part.typed, text)
    sign = part.operator
    pattern, *rest = operands or [""]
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


def calculate(text: str, shell: Expander) -> int | None:
    """Returns the value of a sum, a product or a comparison, which Python writes as bash does.

    All else is unknown, and so is each variable in a text that assigns.
    """
    if re.search(r"\+\+|--|(?<![=!<>])=(?!=)|<<=|>>=", text):
        for name in _NAME.findall(text):
            shell.assign(name, f"${name}")
    filled = _NAME.sub(lambda name: f"({shell.get(name[0]) or '?'})", text).strip()
    if re.fullmatch(r"[-+*<>=!() 0-9]{1,100}", filled):
        with contextlib.suppress(SyntaxError):
            return _value_of(ast.parse(filled, mode="eval").body)
    return None


def _value_of(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATIONS:
            first, second = _value_of(left), _value_of(right)
            result = None if first is None or second is None else _OPERATIONS[type(sign)](first, second)
            return None if result is None else int(result)
    return None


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
