"""Follows a script as bash would run it, and hands each program to the machine, with its arguments and variables.

Where only the run can decide a condition, every branch is followed from a copy of the shell's state. The copies are
then merged, and a variable on which they differ is unknown. The working folder is the variable PWD.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from ci_matrix.workflows.scripts import syntax
from ci_matrix.workflows.scripts.calls import UNSEEN_VARIABLES, Call, absolute_path
from ci_matrix.workflows.scripts.expansion import (
    LONGEST_VALUE,
    Value,
    calculate,
    expand_arguments,
    expand_pattern,
    expand_test,
    expand_text,
    is_unknown,
    matches,
    result_of_test,
    unknown_value,
)

NOT_UNDERSTOOD = "its script was not understood"  # the condition under which all of such a script stands

_MOST_EFFORT = 50_000  # for one step, counted in statements
_MOST_PASSES = 30  # of a loop
_MOST_ITEMS = 1000  # of an array
_QUESTIONS = ("command", "which", "type", "hash", "grep", "egrep", "cmp", "diff", "read", "getopts")
_SETS_VARIABLES = ("read", "getopts", "mapfile", "readarray", "let")
_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_FOLDER_STACK = "DIRSTACK"
_NEVER_FORGOTTEN = re.compile(r"[@0]|(?:OLD)?PWD|DIRSTACK|BASH_SOURCE|(?:GITHUB|RUNNER)_\w+")
# What `conda shell.bash hook` and their like print sets up that tool alone.
_TOOL_SETUP = re.compile(r"\b(?:hook|init|activate|shellenv|ssh-agent)\b")


class ExitStatus(Enum):
    """How a command ends, as far as can be told without running it."""

    SUCCESS = auto()
    FAILURE = auto()
    LIKELY = auto()  # a command that asks no question is expected to succeed, so what follows its `&&` runs
    UNKNOWN = auto()

    @classmethod
    def of(cls, result: bool | None) -> ExitStatus:
        return cls.UNKNOWN if result is None else cls.SUCCESS if result else cls.FAILURE

    @property
    def result(self) -> bool | None:
        """Says whether the command succeeds. None is what only the run can tell."""
        is_sure = self in (ExitStatus.SUCCESS, ExitStatus.FAILURE)
        return self is ExitStatus.SUCCESS if is_sure else None


class Printed(NamedTuple):
    """What one command wrote to its output."""

    text: str | None  # None is what only the run can tell
    conditions: tuple[str, ...]


def whole_text(output: Sequence[Printed], conditions: tuple[str, ...]) -> str | None:
    """Returns all that was printed, if it is known and stands under no other conditions than these."""
    if any(each.text is None or each.conditions != conditions for each in output):
        return None
    return "".join(each.text or "" for each in output)


class Machine(Protocol):
    """Where a shell runs: all that is not bash itself."""

    def run(self, call: Call, shell: Shell) -> ExitStatus: ...

    def text(self, path: str, conditions: tuple[str, ...]) -> str | None: ...

    def write(self, path: str, output: Sequence[Printed], conditions: tuple[str, ...], *, appends: bool) -> None: ...

    def note_not_understood(self, script: str) -> None: ...


class TooLongError(Exception):
    """A step would take too long to follow to its end."""


@dataclass
class Effort:
    """What is left of a step's allowance, which all of its shells share."""

    left: int = _MOST_EFFORT

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise TooLongError


class _Function(NamedTuple):
    body: syntax.Statement
    file: str | None


@dataclass
class _State:
    """What a subshell or a branch gets a copy of."""

    variables: dict[str, Value]
    exported: set[str]
    functions: dict[str, tuple[_Function, ...]] = field(default_factory=dict)  # branches may each define their own
    exports_all: bool = False  # `set -a`
    status: ExitStatus = ExitStatus.SUCCESS
    is_reached: bool = True  # False after `exit`, `return`, `break` or `continue`

    def copy(self) -> _State:
        return replace(self, variables={**self.variables}, exported={*self.exported}, functions={**self.functions})

    def merge(self, other: _State, condition: str) -> None:
        """Keeps what is true whichever of the two came about."""
        differing = {name for name, _ in self.variables.items() ^ other.variables.items()}
        for name in differing | (self.exported ^ other.exported):
            self.variables[name] = unknown_value(f"${name}", condition)
        self.exported |= other.exported
        for name, theirs in other.functions.items() - self.functions.items():
            self.functions[name] = tuple(dict.fromkeys((*self.functions.get(name, ()), *theirs)))
        statuses = {self.status, other.status}
        if len(statuses) > 1:
            self.status = (
                ExitStatus.LIKELY if statuses == {ExitStatus.SUCCESS, ExitStatus.LIKELY} else ExitStatus.UNKNOWN
            )


class Shell:
    """One bash process. `variables` are those that it inherits."""

    def __init__(
        self, machine: Machine, variables: Mapping[str, str], conditions: Sequence[str], effort: Effort
    ) -> None:
        self.file: str | None = None  # the repository's file that is being followed, if not the step's own script
        self.stdin: str | None = None
        self.effort, self.depth = effort, 0
        self._machine = machine
        self._state = _State(dict(variables), {"PWD", *variables})
        self._conditions = tuple(conditions)
        self._output: list[Printed] = []
        self._jumps: list[tuple[str, _State]] = []  # each `exit`, `return` or `break` that has yet to land
        self._nesting = 0  # the conditions and loops that it is in
        self._forks = 0  # the undecided branches among them
        self._is_tested = False  # a failure here is looked at, and does not fail the step
        self._is_exit_tested = False  # the same, of this process or subshell as a whole
        self._locals: list[dict[str, Value | None]] = []  # for each running function, the values to put back
        self._running: dict[str, tuple[str, ...]] = {}  # their names, with the conditions that each was called under
        self._history: list[Sequence[str]] = []  # the words of each command

    @property
    def conditions(self) -> tuple[str, ...]:
        """Returns those that the present command stands under, and that only the run can decide."""
        return (*self._conditions, "it may have been left") if self._jumps else self._conditions

    def follow(self, script: str, arguments: Sequence[str] | None = None) -> ExitStatus:
        """Follows a script to its end. Without `arguments`, they are unknown."""
        if arguments is not None:
            self.assign("@", tuple(arguments))
        with self._landing("exit", "return", "break", "continue"):
            self._evaluate(script)
        return self._state.status if self._state.is_reached else ExitStatus.FAILURE

    def child(self, machine: Machine, variables: Mapping[str, str], conditions: Sequence[str]) -> Shell:
        """Returns a process that this one starts, here or in a container."""
        child = Shell(machine, variables, conditions, self.effort)
        child.file, child.stdin, child.depth = self.file, self.stdin, self.depth + 1
        child._is_tested = child._is_exit_tested = self._is_tested
        if machine is self._machine:
            child._output, child._state.functions = self._output, dict(self._state.functions)
        return child

    def source(self, script: str, path: str, file: str | None, arguments: Sequence[str]) -> ExitStatus:
        """Follows the script at `path` in this shell, as `source` does."""
        own: dict[str, Value] = {"BASH_SOURCE": path, "@": tuple(arguments)} if arguments else {"BASH_SOURCE": path}
        self.depth += 1
        with self._setting(own), self._in_file(file), self._landing("return"):
            self._evaluate(script)
        self.depth -= 1
        return self._state.status

    def print(self, text: str | None) -> None:
        self.effort.spend(len(text or "") // 1000)
        self._output.append(Printed(text, self.conditions))

    # Variables

    def get(self, name: str) -> Value | None:
        value = self._state.variables.get(name)
        self.effort.spend(len(value or "") // 100)
        return value

    def assign(self, name: str, value: Value) -> None:
        is_too_long = len(value) > (LONGEST_VALUE if isinstance(value, str) else _MOST_ITEMS)
        self._state.variables[name] = f"${name}" if is_too_long else value
        if self._state.exports_all:
            self._state.exported.add(name)

    def export(self, name: str, value: str) -> None:
        self.assign(name, value)
        self._state.exported.add(name)

    def forget_variables(self) -> None:
        """Makes all variables unknown, even those not yet set, since commands that cannot be read may have set them."""
        for name in list(self._state.variables):
            if not _NEVER_FORGOTTEN.fullmatch(name):
                self.assign(name, f"${name}")
        self.export(UNSEEN_VARIABLES, "$")

    def substitute(self, part: syntax.Substitution) -> str:
        """Returns the value of a `$(...)`, whose commands run in a subshell."""
        start = len(self._history)
        text = whole_text(self._captured(partial(self._subshell, part.body)), self.conditions)
        return unknown_value(part.typed, self._words_since(start)) if text is None else text.rstrip("\n")

    def _value_of(self, assignment: syntax.Assignment) -> Value:
        before = (self.get(assignment.name) if assignment.appends else None) or ()
        items = (before,) if isinstance(before, str) else before
        if assignment.items is not None:
            return (*items, *expand_arguments(assignment.items, self))
        return " ".join(items) + expand_text(assignment.value, self)

    def _declare(self, keyword: str, words: Sequence[str], assignments: Sequence[syntax.Assignment]) -> None:
        flags = "".join(word for word in words if word.startswith("-"))
        if any(is_unknown(word[:1]) for word in words):  # as in `export $(cat .env)`
            self.forget_variables()
        given = [word.partition("=") for word in words if word.partition("=")[0].isidentifier()]
        values: dict[str, Value | None] = {name: value if has_value else None for name, has_value, value in given}
        values |= {assignment.name: self._value_of(assignment) for assignment in assignments}
        is_local = self._locals and keyword in ("local", "declare", "typeset") and "g" not in flags
        for name, value in values.items():
            if is_local:  # where it may not be reached, the function may change the outer variable after all
                is_sure = self.conditions == [*self._running.values()][-1]
                self._locals[-1].setdefault(name, self.get(name) if is_sure else f"${name}")
            if flags.strip("-agrx"):  # it is not plain text, or is only another name for the variable in its value
                self.assign(name, f"${name}")
                if "n" in flags and isinstance(value, str):
                    self.assign(value, f"${value}")
            elif is_local or value is not None:
                self.assign(name, "" if value is None else value)
        if keyword == "export" or "x" in flags:
            self._state.exported |= values.keys()
        self._state.status = ExitStatus.SUCCESS

    @contextlib.contextmanager
    def _setting(self, values: Mapping[str, Value]) -> Iterator[dict[str, Value | None]]:
        """Sets variables for a while. It gives the values that it will put back, to which `local` adds."""
        before = {name: self.get(name) for name in values}
        self._state.variables.update(values)
        yield before
        for name, value in before.items():
            if value is None:
                self._state.variables.pop(name, None)
            else:
                self._state.variables[name] = value

    @contextlib.contextmanager
    def _in_file(self, file: str | None) -> Iterator[None]:
        outer, self.file = self.file, file
        yield
        self.file = outer

    # Statements

    def _evaluate(self, text: str) -> None:
        self.effort.spend(len(text) // 1000)
        body, is_understood = syntax.parse_script(text)
        if is_understood:
            self._run(body)
        else:
            self._machine.note_not_understood(text)
            self._either(NOT_UNDERSTOOD, partial(self._run, body), None)

    def _run(self, node: syntax.Statement) -> None:
        if not self._state.is_reached:
            return
        self.effort.spend(1 + (len(self._state.variables) + len(self._state.functions) + len(self._jumps)) // 200)
        match node:
            case syntax.Block():
                for statement in node.statements:
                    self._run(statement)
            case syntax.Command():
                self._command(node)
            case syntax.Function():
                self._state.functions[node.name] = (_Function(node.body, self.file),)
            case syntax.Redirected():
                self._redirected(node)
            case syntax.Subshells():
                self._pipeline(node)
            case _:
                self._nesting += 1
                self._control(node)
                self._nesting -= 1

    def _control(self, node: syntax.Statement) -> None:
        match node:
            case syntax.Chain():
                self._chain(node)
            case syntax.If():
                result, condition = self._test(node.test)
                self._branch(result, condition, partial(self._run, node.then), partial(self._run, node.otherwise))
            case syntax.Case():
                self._case(expand_text(node.subject, self), node.arms)
            case syntax.For():
                self._for(node)
            case syntax.While():
                self._while(node)

    def _subshell(self, body: syntax.Statement) -> None:
        outer, was_tested, own_locals = self._state, self._is_exit_tested, self._locals
        self._state, self._is_exit_tested, self._locals = outer.copy(), self._is_tested, []
        with self._landing("exit", "return", "break", "continue"):
            self._run(body)
        outer.status = self._state.status if self._state.is_reached else ExitStatus.FAILURE
        self._state, self._is_exit_tested, self._locals = outer, was_tested, own_locals

    def _pipeline(self, node: syntax.Subshells) -> None:
        outer = self.stdin
        for part in node.parts[:-1]:
            self.stdin = whole_text(self._captured(partial(self._subshell, part)), self.conditions)
        self._subshell(node.parts[-1] if node.parts else syntax.NOTHING)
        self.stdin = outer

    def _redirected(self, node: syntax.Redirected) -> None:
        outer, conditions = self.stdin, self.conditions
        if node.input_text is not None:
            self.stdin = expand_text(node.input_text, self)
        elif node.input_file is not None:
            self.stdin = self._machine.text(self._absolute(expand_text(node.input_file, self)), conditions)
        if node.output_file is None:
            self._run(node.body)
        else:
            path = self._absolute(expand_text(node.output_file, self))
            self._machine.write(path, self._captured(partial(self._run, node.body)), conditions, appends=node.appends)
        self.stdin = outer

    def _captured(self, run: Callable[[], None]) -> list[Printed]:
        outer, self._output = self._output, []
        run()
        output, self._output = self._output, outer
        return output

    def _absolute(self, path: str) -> str:
        return absolute_path(str(self.get("PWD") or "$PWD"), path)

    # Conditions

    def _test(self, node: syntax.Statement) -> tuple[bool | None, str]:
        """Runs a statement whose status is looked at. Returns whether it succeeds, and its words."""
        start, was_tested, self._is_tested = len(self._history), self._is_tested, True
        self._run(node)
        self._is_tested = was_tested
        return self._state.status.result, self._words_since(start)

    def _words_since(self, start: int) -> str:
        return " ".join(" ".join(words) for words in self._history[start : start + 20])[:5000]

    def _branch(
        self, result: bool | None, condition: str, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        self._state.status = ExitStatus.SUCCESS
        if result is None:
            self._either(condition, then, otherwise)
        elif result:
            then()
        else:
            otherwise()

    def _either(self, condition: str, *branches: Callable[[], None] | None) -> None:
        """Follows branches of which the run will take one, and merges what they leave. None does nothing."""
        start, outer, earlier_jumps = self._state, self._conditions, self._jumps
        ends, jumps = [], []
        self._forks += 1
        for number, branch in enumerate(branches):
            self._state, self._jumps = start.copy(), list(earlier_jumps)
            self._conditions = (*outer, f"{condition} #{number}" if number else condition)
            if branch:
                branch()
            ends.append(self._state)
            jumps += self._jumps[len(earlier_jumps) :]
        self._forks -= 1
        self._conditions, self._jumps = outer, earlier_jumps + jumps
        self._merge(ends, condition)

    def _merge(self, states: Sequence[_State], condition: str) -> None:
        self._state, *others = [state for state in states if state.is_reached] or states[:1]
        for other in others:
            self._state.merge(other, condition)

    def _chain(self, node: syntax.Chain) -> None:
        _, condition = self._test(node.first)
        for position, (operator, statement) in enumerate(node.rest, 1):
            start, status = len(self._history), self._state.status
            run = partial(self._link, statement, operator, is_last=position == len(node.rest))
            if status is (ExitStatus.FAILURE if operator == "&&" else ExitStatus.SUCCESS):
                continue
            if status.result is not None:
                run()
            elif status is ExitStatus.LIKELY and operator == "&&":
                self._after_likely(run)
            else:
                skipped = ExitStatus.FAILURE if operator == "&&" else ExitStatus.SUCCESS
                self._either(condition, run, partial(self._end_with, skipped))
            condition = f"{condition} {self._words_since(start)}"[:5000]

    def _link(self, statement: syntax.Statement, operator: str, *, is_last: bool) -> None:
        self._state.status = ExitStatus.of(operator == "&&")
        if is_last:
            self._run(statement)
        else:
            self._test(statement)

    def _after_likely(self, run: Callable[[], None]) -> None:
        """Runs what follows the `&&` of a command that is expected to succeed, and yet may fail."""
        before = self._state.copy()
        run()
        if not self._state.is_reached:  # as in `import torch && exit`, where the command was a question after all
            self._state = replace(before, status=ExitStatus.UNKNOWN)
        elif self._state.status is ExitStatus.SUCCESS:
            self._state.status = ExitStatus.LIKELY

    def _end_with(self, status: ExitStatus) -> None:
        self._state.status = status

    def _case(self, subject: str, arms: Sequence[tuple[Sequence[syntax.Word], syntax.Statement]]) -> None:
        self._state.status = ExitStatus.SUCCESS
        possible: list[Callable[[], None] | None] = []
        for patterns, body in arms:
            self.effort.spend(len(patterns))
            results = [matches(subject, expand_pattern(pattern, self)) for pattern in patterns]
            if True in results and not possible:
                self._run(body)
                return
            if True in results or None in results:
                possible.append(partial(self._run, body))
            if True in results:
                break
        else:
            possible.append(None)
        if any(possible):
            self._either(subject, *possible)

    # Loops and jumps

    def _for(self, node: syntax.For) -> None:
        values = expand_arguments(node.values, self)
        is_listed = len(values) <= _MOST_PASSES and not re.search(r"[$`*?{]", "".join(values))
        with self._landing("break"):
            if is_listed and not any(map(_breaks_on_success, node.body.statements)):
                for value in values:
                    self.assign(node.name, value)
                    self._pass(node.body)
            else:  # the body is taken to run, but how often is unknown, and so is all that it sets
                before = self._state.copy()
                self.assign(node.name, f"${node.name}")
                self._pass(node.body)
                self._merge([self._state, before], "")

    def _while(self, node: syntax.While) -> None:
        """Follows the passes that surely run, and then one that may, which stands for all the rest."""
        with self._landing("break"):
            jumps = len(self._jumps)
            for passes_left in range(_MOST_PASSES, -1, -1):
                result, condition = self._test(node.test)
                if result is False or not self._state.is_reached:
                    break
                if result is None or not passes_left or len(self._jumps) > jumps:
                    self._either(condition, partial(self._pass, node.body), None)
                    break
                self._pass(node.body)
        self._state.status = ExitStatus.LIKELY

    def _pass(self, body: syntax.Statement) -> None:
        with self._landing("continue"):
            self._run(body)

    def _jump(self, kind: str, argument: str) -> None:
        """Follows `exit`, `return`, `break` or `continue`.

        A failure that nothing tests fails the step. The run that matters is then one that does not come this way.
        That goes even for a condition that seemed sure, as `[ -z "${TOKEN:-}" ]` does where the runner sets the token.
        """
        state = self._state
        if kind in ("break", "continue") and argument not in ("", "1"):  # which loop it leaves is not worked out
            self._jumps += [("break", state.copy()), ("return", state.copy())]
        if kind in ("exit", "return") and argument not in ("", "$?"):
            state.status = ExitStatus.of(None if is_unknown(argument) else argument == "0")
        is_tested = {"exit": self._is_exit_tested, "return": self._is_tested}.get(kind, True)
        is_failure = state.status is ExitStatus.FAILURE or (state.status is ExitStatus.UNKNOWN and bool(argument))
        if is_tested or not is_failure or (kind == "return" and not self._forks):
            self._jumps.append((kind, state.copy()))
            state.is_reached = False
        elif self._forks or not self._nesting:
            state.is_reached = False

    @contextlib.contextmanager
    def _landing(self, *kinds: str) -> Iterator[None]:
        """Marks where these jumps go on. Until then, whatever follows one that may be taken is in doubt."""
        start = len(self._jumps)
        yield
        own = self._jumps[start:]
        self._jumps[start:] = [(kind, state) for kind, state in own if kind not in kinds]
        self._merge([self._state, *(state for kind, state in own if kind in kinds)], "")

    # Commands

    def _command(self, node: syntax.Command) -> None:
        is_test = bool(node.words) and node.words[0] == (syntax.Text("[["),)
        words = expand_test(node.words, self) if is_test else expand_arguments(node.words, self)
        self.effort.spend(len(words) // 20)
        self._history.append(words)
        if not words:
            self._state.status = ExitStatus.SUCCESS
            for assignment in node.assignments:
                self.assign(assignment.name, self._value_of(assignment))
            return
        if words[0] in _DECLARATIONS:
            self._declare(words[0], words[1:], node.assignments)
            return
        if not node.assignments:
            self.run_words(words, node.words)
            return
        own = {assignment.name: self._value_of(assignment) for assignment in node.assignments}
        newly_exported = own.keys() - self._state.exported
        with self._setting(own):
            self._state.exported |= newly_exported
            self.run_words(words, node.words)
            self._state.exported -= newly_exported

    def run_words(self, words: Sequence[str], typed: Sequence[syntax.Word] = ()) -> ExitStatus:
        """Runs a command whose words are expanded: a function, one of bash's own commands, or a program."""
        state = self._state
        # A function can be handed to a wrapper that this script does not define, such as `retry 3`.
        if words[0] == "time" or ("retry" in words[0] and words[0] not in state.functions):
            words = next((words[index:] for index, word in enumerate(words[:3]) if word in state.functions), words)
        name, *arguments = words
        if name in state.functions and name not in self._running:
            calls = [partial(self._call, name, function, arguments) for function in state.functions[name]]
            if len(calls) == 1:
                calls[0]()
            else:
                self._either(name, *calls)
            return self._state.status
        if name in ("builtin", "command", "time") and arguments and not arguments[0].startswith("-"):
            name, *arguments = arguments
        status = self._builtin(name, arguments)
        if status is None:
            exported = ((each, state.variables.get(each)) for each in state.exported)
            variables = {each: value for each, value in exported if isinstance(value, str)}
            unset = [each for each in _defaulted(typed) if each not in state.variables]
            status = self._machine.run(Call([name, *arguments], variables, self.conditions, unset), self)
            if name == "exec" and arguments:  # the program takes the shell's place
                self._state.status = status
                self._jump("exit", "")
        self._state.status = ExitStatus.UNKNOWN if name in _QUESTIONS else status
        return self._state.status

    def _call(self, name: str, function: _Function, arguments: Sequence[str]) -> None:
        self._running[name] = self.conditions
        with self._setting({"@": tuple(arguments)}) as before, self._in_file(function.file), self._landing("return"):
            self._locals.append(before)
            self._run(function.body)
            self._locals.pop()
        del self._running[name]

    def _builtin(self, name: str, arguments: Sequence[str]) -> ExitStatus | None:
        """Runs one of bash's own commands. Returns None for any other."""
        if name in ("true", ":", "false"):
            return ExitStatus.of(name != "false")
        if name in ("[", "[[", "test"):
            inside = arguments if name == "test" else arguments[:-1]
            return ExitStatus.of(result_of_test(inside, has_patterns=name == "[["))
        if name == "((":
            number = calculate(" ".join(arguments), self)
            return ExitStatus.of(None if number is None else number != 0)
        if name in ("exit", "return", "break", "continue"):
            self._jump(name, "".join(arguments[:1]))
            return self._state.status
        if name == "eval":
            script = " ".join(arguments)
            self._evaluate(script)
            if is_unknown(script[:1]) and not _TOOL_SETUP.search(script):
                self.forget_variables()
            return self._state.status
        if name in ("cd", "pushd", "popd"):
            self._change_folder(name, [word for word in arguments if word == "-" or not word.startswith("-")])
            return ExitStatus.LIKELY
        if name in ("shift", "set", "unset", *_SETS_VARIABLES) or (name == "printf" and arguments[:1] == ["-v"]):
            self._change_variables(name, arguments)
            return ExitStatus.LIKELY
        return None

    def _change_folder(self, name: str, arguments: Sequence[str]) -> None:
        here, stack = self._absolute("."), self.get(_FOLDER_STACK) or ()
        stack = (stack,) if isinstance(stack, str) else stack
        if name == "popd":
            target = stack[-1] if stack else here
            self.assign(_FOLDER_STACK, stack[:-1])
        else:
            target = str(self.get("OLDPWD") or here) if arguments == ["-"] else "".join(arguments[:1]) or "~"
            self.assign(_FOLDER_STACK, (*stack, here) if name == "pushd" else stack)
        self.assign("OLDPWD", here)
        self.assign("PWD", self._absolute(target))

    def _change_variables(self, name: str, arguments: Sequence[str]) -> None:
        if name == "shift":
            given, count = self.get("@"), "".join(arguments) or "1"
            self.assign("@", given[int(count) :] if isinstance(given, tuple) and re.fullmatch("[0-9]", count) else "$@")
        elif name == "set":
            self._set(arguments)
        elif name == "unset":
            for word in arguments:
                if "-f" in arguments:
                    self._state.functions.pop(word, None)
                else:
                    self.assign(word, "")
                    self._state.exported.discard(word)
        else:
            for word in re.findall(r"[A-Za-z_]\w*", " ".join(arguments[:2] if name == "printf" else arguments)):
                self.assign(word, f"${word}")

    def _set(self, arguments: Sequence[str]) -> None:
        for index, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
            is_option_name = before[:1] in ("-", "+") and before.endswith("o")
            if word == "--" or not (is_option_name or word.startswith(("-", "+"))):
                self.assign("@", tuple(arguments[index + 1 :] if word == "--" else arguments[index:]))
                return
            if word == "allexport" or (not is_option_name and "a" in word):
                self._state.exports_all = (before if is_option_name else word).startswith("-")


def _breaks_on_success(statement: syntax.Statement) -> bool:
    """Says whether this is `COMMAND && break`, with which a loop tries its values until one works."""
    match statement:
        case syntax.Chain(syntax.Command([[syntax.Text("[" | "[[" | "test")], *_])):
            return False
        case syntax.Chain(_, [*_, ("&&", syntax.Command([[syntax.Text("break")]]))]):
            return True
    return False


def _defaulted(words: Sequence[syntax.Word]) -> list[str]:
    """Returns the names of the variables that open a word, and have a value for where they are not set."""
    firsts = (word[0] for word in words if word)
    return [part.name for part in firsts if isinstance(part, syntax.Variable) and part.operator.endswith(("-", "+"))]
