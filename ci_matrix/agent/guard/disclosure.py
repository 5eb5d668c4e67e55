"""Decides what of a hang's evidence may leave the machine. This module is pure.

GitHub masks only whole secrets, only in the log, and only the runner knows them all. So by default nothing leaves in
which a job could have put one: no output, argument, variable or file, and no name that it gave to a thread.
"""

from __future__ import annotations

import pickle
from dataclasses import replace
from typing import Callable, Iterator

from ci_matrix.agent.guard.environment import CURRENT_TEST
from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.outside import OutsideEvidence, OutsideProcess
from ci_matrix.agent.guard.stacks import MAIN_THREAD, TASK, Stack

_SHORTEST_VALUE = 6  # `cuda` or `true` in a test's parameter is no sign that a variable put it there
_SHORTEST_PIECE = 12  # of a longer value
_LONGEST_PARAMETERS = 300
_TESTS_NAMED = 3


def typed_facts(evidence: HangEvidence) -> HangEvidence:
    """Returns what may go anywhere. A field that is not named here is left out."""
    outside = evidence.outside
    return HangEvidence(
        at=evidence.at,
        processes=evidence.processes,
        kernel_waits=evidence.kernel_waits,
        pythons=evidence.pythons,
        stacks=list(map(_with_numbered_threads, evidence.stacks)),
        absences=evidence.absences,
        devices=evidence.devices,
        flight={name: data for name, data in evidence.flight.items() if data.startswith(pickle.PROTO)},  # and no log
        outside=OutsideEvidence(processes=[OutsideProcess(p.place, p.pid, p.name) for p in outside.processes]),
    )


def redacted(evidence: HangEvidence, redact: Callable[[str], str]) -> HangEvidence:
    """Returns all of the evidence, less the secrets that can be recognised."""
    outside = [process._replace(command=redact(process.command)) for process in evidence.outside.processes]
    return replace(
        evidence,
        output=redact(evidence.output or ""),
        commands={pid: redact(command) for pid, command in evidence.commands.items()},
        files={redact(path): redact(text) for path, text in evidence.files.items()},
        stacks=[s._replace(threads=tuple(t._replace(name=redact(t.name)) for t in s.threads)) for s in evidence.stacks],
        outside=evidence.outside._replace(processes=outside),
    )


def test_names(evidence: HangEvidence, has_summary: bool) -> str | None:
    """Names the tests that were running, without the parameters of one that a variable or an argument has filled."""
    tests = evidence.running_tests or ([] if has_summary else filter(None, [evidence.last_named_test]))
    values = {value for value in _values(evidence) if len(value) >= _SHORTEST_VALUE}
    return ", ".join(_without_values(test, values) for test in list(tests)[:_TESTS_NAMED]) or None


def _without_values(test: str, values: set[str]) -> str:
    name, _, parameters = test.partition("[")
    if len(parameters) > _LONGEST_PARAMETERS:
        return f"{name}[...]"
    pieces = [parameters[start : start + _SHORTEST_PIECE] for start in range(len(parameters) - _SHORTEST_PIECE + 1)]
    text = "\0".join(values)
    is_filled = any(value in parameters for value in values) or any(piece in text for piece in pieces)
    return f"{name}[...]" if is_filled else test


def _values(evidence: HangEvidence) -> Iterator[str]:
    """Yields the processes' variables and arguments, but for those that name a test."""
    for variables in evidence.environments:
        yield from (value for name, value in variables.items() if name != CURRENT_TEST)
    for command in (*evidence.commands.values(), *(process.command for process in evidence.outside.processes)):
        yield from (word.strip("'").rpartition("=")[2] or word for word in command.split()[1:] if "::" not in word)


def _with_numbered_threads(stack: Stack) -> Stack:
    threads = (
        thread if thread.name in (MAIN_THREAD, TASK) else thread._replace(name=f"thread {number}")
        for number, thread in enumerate(stack.threads)
    )
    return stack._replace(threads=tuple(threads))
