"""The result of a shell's `[`, `[[` or `test`. None stands for what only the run can tell."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Optional, Sequence

Answer = Optional[bool]

_MOST_WORDS = 100


def result_of_test(words: Sequence[str]) -> Answer:
    if not words or words[0] not in ("[", "[[", "test") or len(words) > _MOST_WORDS:
        return None
    return _result([word for word in words[1:] if word not in ("]", "]]")], has_patterns=words[0] == "[[")


def joined(answers: Sequence[Answer], operator: str) -> Answer:
    """By `&&` or by `||`."""
    deciding = operator == "||"
    return deciding if deciding in answers else None if None in answers else not deciding


def _result(words: Sequence[str], has_patterns: bool) -> Answer:
    for operator in ("||", "&&"):
        if len(parts := _split(words, operator)) > 1:
            return joined([_result(part, has_patterns) for part in parts], operator)
    if len(words) > 2 and (words[0], words[-1]) == ("(", ")"):
        return _result(words[1:-1], has_patterns)
    if any("$" in word or "`" in word for word in words):
        return None
    if len(words) == 2 and words[0] in ("-n", "-z"):
        return bool(words[1]) == (words[0] == "-n")
    if len(words) == 3 and words[1] in ("=", "==", "!="):
        left, sign, right = words
        return (fnmatchcase(left, right) if has_patterns else left == right) != (sign == "!=")
    return None


def _split(words: Sequence[str], operator: str) -> list[list[str]]:
    """Outside brackets."""
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if word == operator and not depth:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts
