"""Splits a shell script into simple commands, and fills in the variables that are known.

`shlex` will not do: it knows neither `${{ }}`, `$(...)` nor here-documents, and it stops at an open quote.
Whatever cannot be filled in stays as typed, so a `$` in a word means that only the run can tell its value.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Mapping

EXPRESSION = r"\$\{\{.{0,1000}?\}\}"

_SUBSTITUTION = r"[$<]\((?:[^()]|\([^()]{0,200}\)){0,500}\)|`[^`]{0,500}`"
_QUOTED = rf""""(?:{EXPRESSION}|{_SUBSTITUTION}|\\[\s\S]|[^"\\])*"?|'(?:{EXPRESSION}|[^'])*'?"""
_TOKEN = re.compile(
    rf"""(?P<comment>(?<!\S)\#.*)
    |(?P<function>(?:function\ +)?[\w:-]{{1,100}}\ ?\(\)|function\ +[\w:-]{{1,100}})
    |(?P<array>\w{{1,100}}\+?=\((?:{EXPRESSION}|{_SUBSTITUTION}|[^()]){{0,3000}}\))
    |(?<!<)<<-?\ ?["'\\]?(?P<heredoc>\w{{1,40}})["']?
    |(?P<duplicate>\d?>&[\d-])|(?P<redirect>[\d&]?>>?)
    |(?P<end>&&|\|\||;;|[\n;&|()])
    |(?:{EXPRESSION}|{_SUBSTITUTION}|\$\{{[^{{}}\n]{{0,500}}\}}|{_QUOTED}|\\.|[^\s;&|()>"'\\])+""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    rf"{EXPRESSION}|\\\$|\$(?P<bare>[A-Za-z_]\w{{0,100}}|[0-9@])"
    r"|\$\{(?P<name>\w{1,100})(?:\[[@*]\])?(?:(?P<sign>:?[-=+?]|//?)(?P<operand>(?:[^{}]|\{[^{}]{0,99}\}){0,500}))?\}"
)
_PART = re.compile(rf"{_QUOTED}|(?:{EXPRESSION}|{_SUBSTITUTION}|\$\{{[^{{}}\n]{{0,500}}\}}|\\.|[^\"'])+")
_FIELD = re.compile(rf"(?:{EXPRESSION}|{_SUBSTITUTION}|\S)+")
_PLAIN_WORD = re.compile(r"[\w./:=+-]{1,500}")
_ESCAPE = re.compile(r"\\([\"$\\`])")
# The usual ways from 12.8.1 to the 128 of an index: `cut -d. -f1,2`, then `tr -d .` or `sed 's/\.//'`.
_VERSION_FILTER = re.compile(
    r"""\$\(echo ["']?(?P<version>[\d.]{1,20})["']?(?P<cut> ?\| ?cut -d ?["']?\.["']? -f ?1[,-]2)?"""
    r"""(?: ?\| ?(?:(?P<all>tr -d ["']?\.["']?|sed ["']s/\\\.//g["'])|(?P<first>sed ["']s/\\\.//["'])))? ?\)"""
)
_LONGEST_VALUE = 20_000


@dataclass
class SimpleCommand:
    """A command as typed. A function's heading is the word `()` and its name."""

    words: list[str] = field(default_factory=list)
    end: str = "\n"  # the operator that follows it
    output: str | None = None  # the file that it is redirected to
    stdin: str | None = None  # its here-document


@lru_cache(maxsize=256)  # each row of a matrix has the same scripts
def split_commands(script: str) -> list[SimpleCommand]:
    script = re.sub(r"(?m)^[ \t]*#.*", "", script).replace("\\\n", " ") + "\n"
    commands, position, redirect = [SimpleCommand()], 0, None
    heredocs: list[tuple[SimpleCommand, str]] = []
    while token := _TOKEN.search(script, position):
        position, command = token.end(), commands[-1]
        if token["function"]:
            commands += [SimpleCommand(["()", token[0].rstrip("() ").split()[-1]]), SimpleCommand()]
        elif token["end"] in ("&&", "||", "(", ")") and "[[" in command.words[:3] and command.words[-1] != "]]":
            command.words.append(token[0])
        elif token["end"]:
            command.end = token["end"]
            commands.append(SimpleCommand())
            while heredocs and token["end"] == "\n":
                position = _read_heredoc(*heredocs.pop(0), script, position)
        elif token["heredoc"]:
            heredocs.append((command, token["heredoc"]))
        elif redirect:
            command.output = command.output if redirect[0] == "2" else token[0]
        elif not (token["comment"] or token["duplicate"] or token["redirect"]):
            command.words.append(token[0])
        redirect = token["redirect"]
    commands = [command for command in commands if command.words or command.end == ";;"]
    _redirect_groups(commands)
    return commands


def fields(word: str, variables: Mapping[str, str]) -> list[str]:
    """The arguments that a word becomes: none for an empty variable, and several for one that holds spaces."""
    if _PLAIN_WORD.fullmatch(word):
        return [word]
    text = unquoted(word, variables)
    is_quoted = ('"' in word or "'" in word) and "@" not in re.sub(r"[^$[@]", "", word)[1:]
    return [text] if is_quoted or "\\ " in word else _FIELD.findall(text)


def unquoted(word: str, variables: Mapping[str, str]) -> str:
    parts = []
    for part in _PART.findall(word[:_LONGEST_VALUE]):
        quote = part[0] if part[0] in "\"'" else ""
        inner = part[1 : -1 if part.endswith(quote) else None] if quote else part
        parts.append(inner if quote == "'" else _ESCAPE.sub(r"\1", _filtered(fill_variables(inner, variables))))
    return "".join(parts)[:_LONGEST_VALUE]


def fill_variables(text: str, variables: Mapping[str, str]) -> str:
    """A variable that nothing here sets takes its default, where it is given one."""
    room = _LONGEST_VALUE

    def fill(match: re.Match[str]) -> str:
        nonlocal room
        value = _value(match, variables) if room > 0 else match[0]
        room -= len(value)
        return value

    return _VARIABLE.sub(fill, text) if "$" in text else text


def _filtered(text: str) -> str:
    def result(match: re.Match[str]) -> str:
        version = ".".join(match["version"].split(".")[: 2 if match["cut"] else None])
        return version.replace(".", "", -1 if match["all"] else 1 if match["first"] else 0)

    return _VERSION_FILTER.sub(result, text) if "$(echo" in text else text


def _value(match: re.Match[str], variables: Mapping[str, str]) -> str:
    value, sign = variables.get(match["bare"] or match["name"]), (match["sign"] or "").lstrip(":")
    if sign in ("-", "=") and not value:
        return fill_variables(match["operand"], variables).strip("\"'")
    if sign == "+" and "$" not in (value or ""):
        return fill_variables(match["operand"], variables) if value else ""
    if value is None or sign == "+":
        return match[0]
    if sign.startswith("/") and "$" not in value:
        old, _, new = match["operand"].replace("\\", "").partition("/")
        is_plain = old and not re.search(r"[*?[#%]", old) and len(new) <= len(old)
        return value.replace(old, new, -1 if sign == "//" else 1) if is_plain else match[0]
    return value


def _read_heredoc(command: SimpleCommand, mark: str, script: str, start: int) -> int:
    """Gives the command its text, and returns where the script goes on."""
    closing = re.compile(rf"(?m)^[ \t]{{0,40}}{mark}$").search(script, start)
    command.stdin = script[start : closing.start() if closing else None]
    return closing.end() if closing else len(script)


def _redirect_groups(commands: list[SimpleCommand]) -> None:
    """In `{ a; b; } >> FILE`, both commands write to the file."""
    outputs: list[str | None] = [None]
    for command in reversed(commands):
        command.output = command.output or outputs[-1]
        if command.words[:1] == ["}"]:
            outputs.append(command.output)
        elif "{" in command.words[:2] and len(outputs) > 1:
            outputs.pop()
