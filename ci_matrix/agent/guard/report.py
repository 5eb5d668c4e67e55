"""Puts a hang into words and files, and decides what of its evidence may leave the machine. This module is pure.

GitHub masks only whole secrets, only in the log, and only the runner knows them all. So by default nothing leaves in
which a job could have put one: no output, argument, variable or file, and no name that it gave to a thread.
"""

from __future__ import annotations

import pickle
import re
from dataclasses import replace
from typing import Callable, Iterator, Sequence

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.evidence import ContainerProcess, HangEvidence
from ci_matrix.agent.guard.progress import shorten
from ci_matrix.agent.guard.ranks import group_stacks, name_group
from ci_matrix.agent.guard.stacks import CURRENT_TEST, MAIN_THREAD, TASK, Stack, Thread
from ci_matrix.agent.test_reports.safe_ids import SHORTEST_VALUE, without_values, words_of
from ci_matrix.core.escape import log_line, markdown_block, markdown_code, markdown_text
from ci_matrix.core.findings import Finding, Verdict

FIXES = {
    "stall-timeout": "look at where it waits; if it is healthy to be idle that long, raise stall-timeout",
    "busy-timeout": "look at where it runs; if it is healthy to poll or spin that long, raise busy-timeout",
    "exit-timeout": "end the thread or child that keeps it alive; if clean-up takes that long, raise exit-timeout",
    "timeout": "if it was making progress or working, raise timeout",
}
SUGGESTION = "With `resume-tests: true`, or `--resume-tests`, a hang fails only its test, and the others still run"

_LASTING_SECONDS = 1.5
_STATES = {"R": "running", "S": "sleeping", "D": "uninterruptible", "T": "stopped", "t": "traced", "Z": "zombie"}
_GROUPS_SHOWN, _THREADS_SHOWN, _FRAMES_SHOWN, _LINES_SAVED = 4, 2, 12, 500

_SHORTEST_IN_A_NAME = 12  # a shorter value, such as the repository's, may well be part of a test's name
_TESTS_NAMED = 3


# What may leave the machine


def typed_facts(evidence: HangEvidence) -> HangEvidence:
    """Returns the part of the evidence that may go anywhere. A field that is not named here is left out."""
    return HangEvidence(
        at=evidence.at,
        processes=evidence.processes,
        kernel_waits=evidence.kernel_waits,
        pythons=evidence.pythons,
        stacks=list(map(_with_numbered_threads, evidence.stacks)),
        absences=evidence.absences,
        devices=evidence.devices,
        flight={name: data for name, data in evidence.flight.items() if data.startswith(pickle.PROTO)},  # and no log
        in_containers=[ContainerProcess(p.place, p.pid, p.program) for p in evidence.in_containers],
    )


def redacted(evidence: HangEvidence, redact: Callable[[str], str]) -> HangEvidence:
    """Returns all of the evidence, less the secrets that can be recognised."""
    return replace(
        evidence,
        output=redact(evidence.output or ""),
        commands={pid: redact(command) for pid, command in evidence.commands.items()},
        files={redact(path): redact(text) for path, text in evidence.files.items()},
        stacks=[s._replace(threads=tuple(t._replace(name=redact(t.name)) for t in s.threads)) for s in evidence.stacks],
        in_containers=[process._replace(command=redact(process.command)) for process in evidence.in_containers],
    )


def name_tests(evidence: HangEvidence, has_summary: bool) -> str | None:
    """Returns the names of the tests that were running. Only where nothing else tells is one taken from the output."""
    variables = [value for each in evidence.environments for name, value in each.items() if name != CURRENT_TEST]
    values = {value for value in (*variables, *_arguments(evidence)) if len(value) >= SHORTEST_VALUE}
    tests = evidence.running_tests[:_TESTS_NAMED]
    if tests:
        return ", ".join(without_values(test, values, words_of(evidence.test_sources.get(test, ""))) for test in tests)
    printed = None if has_summary else evidence.last_named_test
    is_filled = printed and any(len(value) >= _SHORTEST_IN_A_NAME and value in printed for value in variables)
    return None if is_filled else printed


def name_place(evidence: HangEvidence, workspace: str) -> str | None:
    """Returns where the likeliest culprit stands in the user's own code, in words that stay from night to night."""
    culprits = [members[0] for members in group_stacks(evidence.stacks)[:1]]
    frames = (thread.own_frame for stack in culprits for thread in (stack.thread, *stack.threads))
    frame = next((frame for frame in frames if frame and not frame.file.startswith("<")), None)
    if not frame:
        return None
    inside = frame.file.partition(f"{workspace}/")[2]
    return f"{inside or frame.file.rpartition('/')[2]} in {frame.name}"


def _arguments(evidence: HangEvidence) -> Iterator[str]:
    """Yields the processes' arguments, but for those that name a test."""
    for command in (*evidence.commands.values(), *(process.command for process in evidence.in_containers)):
        yield from (word.strip("'").rpartition("=")[2] for word in command.split()[1:] if "::" not in word)


def _with_numbered_threads(stack: Stack) -> Stack:
    threads = (
        thread if thread.name in (MAIN_THREAD, TASK) else thread._replace(name=f"thread {number}")
        for number, thread in enumerate(stack.threads)
    )
    return stack._replace(threads=tuple(threads))


# The words and the files


class Report:
    """Words a hang, a cancel or a note. It shows as much as the evidence that it is made of."""

    def __init__(
        self, findings: Sequence[Finding], step: str, tests_result: str | None, test: str | None, evidence: HangEvidence
    ) -> None:
        """Takes as its `findings` the hang, the cancel or the note, and then any fault."""
        self.findings, self.step = findings, step[:400]
        groups = group_stacks(evidence.stacks)
        is_over = not test or findings[0].rule == "exit-timeout"  # a forked child still has the test that left it
        named = [("The tests' own result", tests_result if is_over else None), ("Test", test)]
        named += [("Missing", absence) for absence in evidence.absences[:_GROUPS_SHOWN]]
        named += [*_held_by_the_kernel(evidence), *_places(groups), *_awaited_program(evidence)]
        problems = evidence.devices.problems if evidence.devices else ()
        faults = [problem.message for problem in problems if problem.verdict is Verdict.RUNNER_FAULT]
        named.append(("The vendor's tool", "; ".join(faults)))
        self.facts = [(label, text[:400]) for label, text in named if text]
        self.fact_lines = [f"{label}: {text}" for label, text in self.facts]
        self.lines = [f"Step: {self.step}", *self.fact_lines]
        self.culprit_stack = "\n".join(_stack_lines(groups[0], _FRAMES_SHOWN, threads=3)) if groups else ""
        self.stacks = [line for members in groups[:_GROUPS_SHOWN] for line in _stack_lines(members, 60, threads=8)]
        self.files = {"report.txt": self.as_text(".").encode(errors="replace"), **_files(evidence, groups)}

    def as_text(self, where: str | None) -> str:
        """Returns the report for the log. A note has nothing to fix."""
        first, *faults = self.findings
        is_note = first.verdict is Verdict.OK
        fix = [] if is_note else [f"Fix: {first.fix}"]
        details = (*self.lines, *self.culprit_stack.splitlines(), *fix, f"Evidence: {where or 'could not be saved'}")
        lines = [f"ci-matrix guard: {'note' if is_note else first.verdict}: {first.message}"]
        lines += [f"  {line}" for line in details]
        for fault in faults:
            lines += [f"ci-matrix guard: {fault.verdict}: {fault.message}", f"  Fix: {fault.fix}"]
        return "".join(f"{log_line(line)}\n" for line in lines)

    def as_summary(self, where: str | None) -> str:
        """Returns the report as Markdown, for the job's summary."""
        hang, *faults = self.findings
        lines = [f"### {hang.verdict.value.capitalize()}: {markdown_text(hang.message)}", ""]
        facts = (("Step", self.step), *self.facts)
        lines += [f"- **{markdown_text(label)}**: {markdown_code(text)}" for label, text in facts]
        lines += [f"- **{f.verdict}**: {markdown_text(f.message)}; {markdown_text(f.fix)}" for f in faults]
        lines += [f"- **Next**: {hang.fix}", f"- **Evidence**: {markdown_text(where or 'could not be saved')}"]
        lines += ["", "Stack:", "", markdown_block(self.culprit_stack)] if self.culprit_stack else []
        return "\n".join([*lines, ""])


def _files(evidence: HangEvidence, groups: Sequence[Sequence[Stack]]) -> dict[str, bytes]:
    stacks = [line for members in groups for line in (*_stack_lines(members, 200, threads=100), "")]
    lacking = sorted(set(evidence.pythons) - {stack.pid for stack in evidence.stacks})
    stacks += [
        f"No stack could be had of process {pid}; py-spy, with leave to trace, would give one." for pid in lacking
    ]
    texts = {
        "processes.txt": list(_process_lines(evidence)),
        "stacks.txt": stacks or ["No Python process was running."],
        "devices.txt": list(_device_lines(evidence)),
    }
    if evidence.output is not None:
        texts["output.txt"] = _last_lines(evidence.output)
    if evidence.in_containers:
        texts["containers.txt"] = [f"{p.place}: {p.pid} {p.command or p.program}" for p in evidence.in_containers]
    for path, text in evidence.files.items():
        texts.setdefault("logs.txt", []).extend([f"==> {path}", *_last_lines(text)])
    files = {name: "".join(f"{line}\n" for line in lines).encode(errors="replace") for name, lines in texts.items()}
    return {**files, **{f"flight-recorder/{name}": data for name, data in evidence.flight.items()}}


def _last_lines(text: str) -> list[str]:
    """Returns the last lines of a text, as a terminal would have left them."""
    lines = (shorten(line.rpartition("\r")[2]) for line in text.replace("\r\n", "\n").split("\n"))
    return [line for line in lines if line.strip()][-_LINES_SAVED:]


def _held_by_the_kernel(evidence: HangEvidence) -> Iterator[tuple[str, str]]:
    """Yields a fact on each process that is suspended or stuck in a driver, which no stack shows."""
    for process in [process for process in evidence.processes if process.state in "TD"][:_GROUPS_SHOWN]:
        wait = evidence.kernel_waits.get(process.pid, "").strip("0") or "the kernel"
        doing = "is stopped by a signal" if process.state == "T" else f"waits for a disk or a driver, in {wait}"
        yield "Blocked", f"process {process.pid} ({process.program}) {doing}"


def _places(groups: Sequence[Sequence[Stack]]) -> Iterator[tuple[str, str]]:
    """Yields a fact on where each group stands. Beside ranks or the user's own code, launchers are left to the file."""
    ranks = [members for members in groups if members[0].rank is not None]
    shown = (ranks or [members for members in groups if members[0].thread.own_frame] or groups)[:_GROUPS_SHOWN]
    for members in shown:
        first = members[0]
        others = [thread for thread in first.threads if thread is not first.thread]
        if first.is_exiting:
            awaited = next((thread for thread in others if thread.own_frame), others[0] if others else None)
            what = f"{awaited.name} at {_place(awaited)}" if awaited else "a child"
            yield name_group(members), f"exiting, and waiting for {what}"
            continue
        if first.thread.name == TASK:
            yield name_group(members), f"an asyncio task waits at {_place(first.thread)}"
            continue
        yield name_group(members), _place(first.thread)
        if members is shown[0]:
            places = {_place(thread): thread.name for thread in reversed(others) if thread.own_frame}
            for place, name in list(places.items())[-_THREADS_SHOWN:]:
                yield f"{name_group(members)}, {name}", place


def _awaited_program(evidence: HangEvidence) -> Iterator[tuple[str, str]]:
    """Yields a fact on the youngest process that has no stack, for which its parents wait. A poll's are too young."""
    lasting = [p for p in evidence.processes if evidence.at - p.started >= _LASTING_SECONDS] or evidence.processes
    explained = {*(process.parent for process in lasting), *(stack.pid for stack in evidence.stacks)}
    leaves = [process for process in lasting if process.pid not in explained]
    sources = [process for process in leaves if process.name not in patterns.PIPELINE_TOOLS]
    candidates = sources if sources or evidence.stacks else leaves
    if candidates:
        process = candidates[-1]
        yield f"process {process.pid}", evidence.commands.get(process.pid) or process.program


def _place(thread: Thread) -> str:
    """Returns where a thread stands: in the user's own code if it can, and within which call."""
    frame, innermost = thread.own_frame or thread.frames[0], thread.frames[0]
    place = str(frame) if frame == innermost else f"{frame}, within {innermost.function}"
    native = next((call for call in thread.native if not re.search(patterns.RUNTIME_CALLS, call)), None)
    return f"{place}, in native {native}" if native else place


def _stack_lines(members: Sequence[Stack], frames: int, threads: int) -> Iterator[str]:
    first = members[0]
    pids = "" if first.rank is None else f" (pid {', '.join(str(stack.pid) for stack in members[:8])})"
    yield f"Stack of {name_group(members)}{pids}, innermost first:"
    for thread in first.threads[:threads]:
        if len(first.threads) > 1:
            yield f"  {thread.name}:"
        yield from (f"    native {call[:200]}" for call in thread.native[: frames // 3])
        yield from (f"    {frame}" for frame in thread.frames[:frames])


def _process_lines(evidence: HangEvidence) -> Iterator[str]:
    """Yields the table of processes, with each child indented below its parent."""
    yield f"{'PID':>8} {'STATE':<18} {'CPU s':>8} {'WAITS IN':<24} COMMAND"
    paths: dict[int, tuple[int, ...]] = {}
    for process in evidence.processes:
        paths[process.pid] = (*paths.get(process.parent, ())[:20], process.pid)
    for process in sorted(evidence.processes, key=lambda process: paths[process.pid]):
        state = f"{process.state} {_STATES.get(process.state, '')}"
        command = log_line(evidence.commands.get(process.pid) or process.program)[:500]
        wait = evidence.kernel_waits.get(process.pid, "").strip("0")
        indent = "  " * (len(paths[process.pid]) - 1)
        yield f"{process.pid:>8} {state:<18} {process.cpu:>8.1f} {wait:<24} {indent}{command}"


def _device_lines(evidence: HangEvidence) -> Iterator[str]:
    reading = evidence.devices
    if not reading:
        yield "No vendor's tool answered."
        return
    host = reading.host
    yield f"{host.kind}: driver {host.driver or 'unknown'}, firmware {host.firmware or 'unknown'}"
    for device in reading.devices:
        memory = "unknown" if device.memory_used is None else f"{device.memory_used} of {device.memory_total} MiB"
        yield f"device {device.index}: {device.model or 'unknown model'}, memory in use: {memory}"
    yield from (f"{problem.verdict}: {problem.message}" for problem in reading.problems)
