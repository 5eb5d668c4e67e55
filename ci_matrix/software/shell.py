"""Follows a shell script without running it: which commands run, with which arguments, and how surely."""

from __future__ import annotations

import re
from collections import ChainMap
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Dict, Iterator, List, Mapping, Sequence

from ci_matrix.software.shell_tests import joined, result_of_test
from ci_matrix.software.shell_words import EXPRESSION, SimpleCommand, fields, fill_variables, split_commands, unquoted

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w{0,100})(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "local", "readonly", "declare")
_KEYWORDS = ("if", "then", "elif", "else", "fi", "do", "done", "while", "until", "esac", "{", "}", "!")
_QUESTIONS = ("[", "[[", "test", "command", "which", "type", "grep")
_RUNS_ANOTHER = re.compile("retry|^time$")
_HAS_ARGUMENTS = re.compile(r"\$\{?[#1]")
_ARGUMENTS = "123456789@"
_DEEPEST_BLOCK, _MOST_EXPRESSIONS, _MOST_CALLED, _MOST_VALUES = 50, 4, 5000, 8

Functions = Dict[str, List[SimpleCommand]]


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str]  # valid until the next command is asked for
    conditions: Sequence[str]  # those that it runs under and that only the run can decide
    output: str | None
    stdin: str | None
    typed: Sequence[str]  # its words, before their variables were filled in


@dataclass
class _Block:
    """An `if`, a `case`, a loop or a pair of braces. None stands for what only the run can tell."""

    runs: bool | None = True  # the branch that is being read
    taken: bool | None = False  # any branch before it
    condition: str = ""
    subject: str | None = None  # of a `case`
    is_function: bool = False
    in_pattern: bool = False
    in_test: bool = False  # between `if` or `elif`, and `then`
    operators: list[str] = field(default_factory=list)  # the one after each test
    tests: list[bool | None] = field(default_factory=list)
    before: dict[str, str | None] = field(default_factory=dict)  # the variables that the branch set, as they were


def follow(script: str, variables: dict[str, str], functions: Functions) -> Iterator[Command]:
    """The commands that may run. `variables` and `functions` are updated as the script would update them."""
    return _Follower(variables, functions).commands(split_commands(script))


def arguments_of(words: Sequence[str]) -> dict[str, str]:
    """The variables in which a script or a function finds its arguments."""
    return dict(zip(_ARGUMENTS, [*[*words, *[""] * 9][:9], " ".join(words)]))


class _Follower:
    def __init__(self, variables: dict[str, str], functions: Functions) -> None:
        self._variables, self._functions = variables, functions
        self._blocks = [_Block()]
        self._chain: bool | None = True  # whether `&&` and `||` let the next command run
        self._calling: list[str] = []  # the functions that are being followed
        self._called = 0  # the commands that functions and loops have repeated

    def commands(self, script: Sequence[SimpleCommand]) -> Iterator[Command]:
        rest = iter(script)
        for typed in rest:
            if typed.words[:1] == ["()"]:
                self._functions[typed.words[1]] = list(_body(rest, "{", "}"))
                continue
            if typed.words[:1] == ["while"] and _HAS_ARGUMENTS.search(" ".join(typed.words)):
                yield from self._for_each_argument(list(_body(rest, "do", "done")))
                continue
            if typed.words[:1] == ["for"] and typed.words[2:3] == ["in"] and self._called < _MOST_CALLED:
                yield from self._for_each_value(typed, list(_body(rest, "do", "done")))
                continue
            words = self._after_keywords(typed)
            if len(self._blocks) > _DEEPEST_BLOCK:
                return
            chain, result = self._chain, None
            if words and chain is not False and all(block.runs is not False for block in self._blocks):
                command = self._run(words, typed)
                result = result_of_test(command.words) if "!" not in typed.words[:2] else None
                if words[0] == "shift":
                    self._shift(command)
                elif command.words:
                    yield from self._call(command)
                self._note_exit(command)
            if words and (block := self._blocks[-1]).in_test:
                block.tests.append(result)
                block.operators.append(typed.end)
                block.condition = f"{block.condition} {fill_variables(' '.join(words), self._variables)}"[:5000]
            self._chain = _chained(chain, words, result, typed.end)
            if typed.end == ";;":
                self._end_branch()
                self._blocks[-1].in_pattern = self._blocks[-1].subject is not None

    def _call(self, command: Command) -> Iterator[Command]:
        """The commands of a function, or else the command itself."""
        # A function can also be handed to a wrapper that this script does not define, such as `retry 3`.
        start = next((index for index, word in enumerate(command.words[:3]) if word in self._functions), 0)
        name, *arguments = command.words[start if _RUNS_ANOTHER.search(command.words[0]) else 0 :]
        body, blocks = self._functions.get(name), self._blocks
        self._called += len(body or ())
        is_too_much = self._called > _MOST_CALLED or len(self._calling) > _DEEPEST_BLOCK
        if body is None or name in self._calling or is_too_much:
            yield command
            return
        depth, chain, outer = len(blocks), self._chain, {key: self._variables.get(key, f"${key}") for key in _ARGUMENTS}
        blocks.append(_Block(chain, is_function=True))
        self._calling.append(name)
        self._chain = True
        self._variables.update(arguments_of(arguments))
        yield from self.commands(body)
        while len(blocks) > depth:
            self._keyword("}")
        self._calling.pop()
        self._variables.update(outer)
        self._chain = chain

    def _for_each_argument(self, body: Sequence[SimpleCommand]) -> Iterator[Command]:
        """Follows the usual loop over a script's options, until it has shifted them all or can tell no more."""
        before = None
        while (left := self._variables.get("@", "$@")) and left != before and self._called < _MOST_CALLED:
            before, self._called = left, self._called + len(body) + 1
            yield from self.commands(body)

    def _for_each_value(self, heading: SimpleCommand, body: Sequence[SimpleCommand]) -> Iterator[Command]:
        """Follows a loop once for each value, where those are known and it takes them all. Others are read once."""
        name, words = heading.words[1], [word for command in body for word in command.words]
        values = [text for word in heading.words[3:] for text in fields(word, self._variables)]
        self._called += len(body) * len(values[:_MOST_VALUES])
        is_plain = not re.search(r"[$*?{`]", "".join(values)) and not {"break", "continue"}.intersection(words)
        is_small = 0 < len(values) <= _MOST_VALUES and self._called < _MOST_CALLED
        chain = self._chain
        for value in values if is_plain and is_small and name in " ".join(words) else [f"${name}"]:
            self._variables[name], self._chain = value, chain
            yield from self.commands(body)

    def _shift(self, command: Command) -> None:
        count = "".join(command.words[1:]) or "1"
        if command.conditions or count not in tuple("123456789"):
            self._variables.update({name: f"${name}" for name in _ARGUMENTS})
        else:
            self._variables.update(arguments_of(fields("$@", self._variables)[int(count) :]))

    def _after_keywords(self, typed: SimpleCommand) -> list[str]:
        words = list(typed.words)
        while words and words[0] in _KEYWORDS:
            self._keyword(words.pop(0))
        if words[:1] == ["case"]:
            subject = unquoted("".join(words[1:2]), self._variables)
            self._blocks.append(_Block(condition=subject, subject=subject, in_pattern=True))
            words = words[3:]
        block = self._blocks[-1]
        if block.in_pattern and words:
            subject = block.subject or ""
            block.tests.append(None if "$" in subject + words[0] else fnmatchcase(subject, unquoted(words[0], {})))
            if typed.end == ")":
                self._start_branch(joined(block.tests, "||"))
                block.in_pattern = False
            return []
        if words[:1] == ["for"]:
            self._variables.update({name: f"${name}" for name in words[1:2]})
            return []
        return words

    def _keyword(self, word: str) -> None:
        block = self._blocks[-1]
        if word in ("if", "do", "{"):
            self._blocks.append(_Block(self._chain, in_test=word == "if"))
            self._blocks[-1].taken = {True: False, False: True, None: None}[self._chain]
            self._chain = True
        elif word == "then":
            is_plain = block.operators and len(operators := set(block.operators[:-1])) < 2 and operators <= {"&&", "||"}
            self._start_branch(joined(block.tests, block.operators[0]) if is_plain else None)
        elif word in ("elif", "else"):
            self._end_branch()
            self._start_branch(True, is_test=word == "elif")
        elif word in ("fi", "done", "esac", "}") and len(self._blocks) > 1:
            self._end_branch()
            self._blocks.pop()
            self._blocks[-1].before = {**block.before, **self._blocks[-1].before}

    def _start_branch(self, matches: bool | None, is_test: bool = False) -> None:
        block = self._blocks[-1]
        block.runs = False if block.taken or matches is False else matches if block.taken is False else None
        block.taken = block.taken if is_test else joined([block.taken, matches], "||")
        block.tests, block.operators, block.in_test = [], [], is_test

    def _end_branch(self) -> None:
        """What a branch that may not have run has set is unknown from here on."""
        block = self._blocks[-1]
        block.tests = []
        for name, value in block.before.items() if block.runs is None else ():
            if self._variables.get(name) != value:
                self._variables[name] = _unknown(name, block.condition)

    def _run(self, words: list[str], typed: SimpleCommand) -> Command:
        if words[0] in _DECLARATIONS:
            words = [word for word in words[1:] if _ASSIGNMENT.fullmatch(word)]
        assigned: dict[str, str] = {}
        variables = ChainMap(assigned, self._variables)
        while words and (match := _ASSIGNMENT.fullmatch(words[0])):
            name, appends, value = match.groups()
            if value.startswith("("):
                items = (word for line in split_commands(value[1:-1]) for word in line.words)
                value = " " + " ".join(items)
            assigned[name] = (variables.get(name, "")[:5000] if appends else "") + unquoted(value, variables)
            words = words[1:]
        for name, value in assigned.items() if not words else ():
            self._blocks[-1].before.setdefault(name, self._variables.get(name))
            self._variables[name] = value if self._chain else f"${name}"
        conditions = [block.condition for block in self._blocks if block.runs is None]
        return Command(
            [text for word in words for text in fields(word, self._variables)],
            variables,
            conditions if self._chain else [*conditions, ""],
            typed.output and unquoted(typed.output, variables),
            typed.stdin and fill_variables(typed.stdin, variables),
            words,
        )

    def _note_exit(self, command: Command) -> None:
        """A script that may have ended well may never reach the rest."""
        if list(command.words) in (["exit"], ["exit", "0"]):
            self._blocks[0].runs = None if command.conditions else False
        elif list(command.words) in (["return"], ["return", "0"]):
            function = next((block for block in reversed(self._blocks) if block.is_function), self._blocks[0])
            function.runs = None if command.conditions else False


def _body(commands: Iterator[SimpleCommand], opening: str, closing: str) -> Iterator[SimpleCommand]:
    """Takes the commands of a function or a loop, up to the word that closes it."""
    depth = 0
    for command in commands:
        yield command
        keywords = list(takewhile(_KEYWORDS.__contains__, command.words))
        depth += keywords.count(opening) - keywords.count(closing)
        if depth <= 0 and (closing in keywords or command.end == ")"):
            return


def _chained(ran: bool | None, words: Sequence[str], result: bool | None, operator: str) -> bool | None:
    """Whether the command after `operator` runs. A command that asks no question is expected to succeed."""
    if operator not in ("&&", "||"):
        return ran if operator == "|" else True
    if ran is not True:
        return False if ran is False and operator == "&&" else None
    if operator == "||":
        return None if result is None else not result
    return result if words and words[0] in _QUESTIONS else True


def _unknown(name: str, condition: str) -> str:
    """A variable's value that only the run can tell. It keeps the expressions on which it depends, to branch on."""
    return f"${name}" + "".join(list(dict.fromkeys(re.findall(EXPRESSION, condition[:5000])))[:_MOST_EXPRESSIONS])
