"""Decides what of a hang's evidence may leave the machine. This module is pure.

GitHub masks only whole secrets, only in the log, and only the runner knows them all. So by default nothing leaves in
which a job could have put one: no output, argument, variable or file, and no name that it gave to a thread.
"""

from __future__ import annotations

import pickle
import re
from dataclasses import replace
from typing import Callable, Iterator

from ci_matrix.agent.guard.environment import CURRENT_TEST
from ci_matrix.agent.guard.evidence import HangEvidence
from ci_matrix.agent.guard.outside import OutsideEvidence, OutsideProcess
from ci_matrix.agent.guard.stacks import MAIN_THREAD, TASK, Stack

_SHORTEST_VALUE = 6  # `cuda` or `true` in a test's parameter is no sign that a variable put it there
_MOST_UNKNOWN = 11  # letters and digits of its parameters that a test's own file lacks, as in `fp16-4096`
_SHORTEST_IN_A_NAME = 12  # a shorter value, such as the repository's, may well be part of a test's name
_TESTS_NAMED = 3
_WORD = r"[A-Za-z0-9]+"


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
        outside=OutsideEvidence(processes=[OutsideProcess(p.place, p.pid, p.program) for p in outside.processes]),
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
    """Names the tests that were running. Only where nothing else tells is a name taken from the output."""
    variables = [value for each in evidence.environments for name, value in each.items() if name != CURRENT_TEST]
    values = {value for value in (*variables, *_arguments(evidence)) if len(value) >= _SHORTEST_VALUE}
    tests = evidence.running_tests[:_TESTS_NAMED]
    if tests:
        return ", ".join(_without_values(test, values, evidence.test_sources.get(test, "")) for test in tests)
    printed = None if has_summary else evidence.last_named_test
    is_filled = printed and any(len(value) >= _SHORTEST_IN_A_NAME and value in printed for value in variables)
    return None if is_filled else printed


def _without_values(test: str, values: set[str], source: str) -> str:
    """Hides a test's parameters unless they come from its own file, since a test can be given a secret in any form."""
    name, _, parameters = test.partition("[")
    known = set(re.findall(_WORD, source))
    unknown = [word for word in re.findall(_WORD, parameters) if known.isdisjoint((word, word.rstrip("0123456789")))]
    is_filled = sum(map(len, unknown)) > _MOST_UNKNOWN or any(value in parameters for value in values)
    return f"{name}[...]" if is_filled else test


def _arguments(evidence: HangEvidence) -> Iterator[str]:
    """Yields the processes' arguments, but for those that name a test."""
    for command in (*evidence.commands.values(), *(process.command for process in evidence.outside.processes)):
        yield from (word.strip("'").rpartition("=")[2] for word in command.split()[1:] if "::" not in word)


def _with_numbered_threads(stack: Stack) -> Stack:
    threads = (
        thread if thread.name in (MAIN_THREAD, TASK) else thread._replace(name=f"thread {number}")
        for number, thread in enumerate(stack.threads)
    )
    return stack._replace(threads=tuple(threads))
