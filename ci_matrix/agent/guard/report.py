"""A hang in words: a few lines for the log and the summary, and the files of its evidence. Pure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

from ci_matrix.agent.guard.evidence import Evidence
from ci_matrix.agent.guard.lines import shorten
from ci_matrix.agent.guard.stacks import Stack, group, name_group
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.escape import log_line, markdown_block, markdown_code, markdown_text
from ci_matrix.core.findings import Finding

FIXES = {
    "stall-timeout": "look at where it waits; if it is healthy to be idle that long, raise stall-timeout",
    "busy-timeout": "look at where it runs; if it is healthy to be silent that long, raise busy-timeout",
    "exit-timeout": "end the thread or child that keeps it alive; if clean-up takes that long, raise exit-timeout",
    "timeout": "if it was making progress, raise timeout, or the step's or the job's timeout-minutes",
}

_STATES = {"R": "running", "S": "sleeping", "D": "uninterruptible", "T": "stopped", "t": "traced", "Z": "zombie"}
_GROUPS_SHOWN, _LINES_SHOWN, _FRAMES_SHOWN, _LINES_SAVED = 4, 5, 12, 500


@dataclass(frozen=True)
class Report:
    """Nothing in it is a secret."""

    findings: Sequence[Finding]  # the hang, and then any fault
    facts: Sequence[tuple[str, str]]
    odd_stack: str
    last_lines: Sequence[str]
    files: dict[str, bytes]

    @property
    def lines(self) -> list[str]:
        return [f"{label}: {text}" for label, text in self.facts]

    def as_text(self, where: str | None) -> str:
        hang, *faults = self.findings
        lines = [f"ci-matrix guard: {hang.verdict}: {hang.message}", *(f"  {line}" for line in self.lines)]
        lines += [f"  {line}" for line in self.odd_stack.splitlines()]
        lines += [f"  Fix: {hang.fix}", f"  Evidence: {where or 'could not be saved'}"]
        for fault in faults:
            lines += [f"ci-matrix guard: {fault.verdict}: {fault.message}", f"  Fix: {fault.fix}"]
        return "".join(f"{log_line(line)}\n" for line in lines)

    def as_summary(self, where: str | None) -> str:
        hang, *faults = self.findings
        lines = [f"### Hung: {markdown_text(hang.message)}", ""]
        lines += [f"- **{markdown_text(label)}**: {markdown_code(text)}" for label, text in self.facts]
        lines += [f"- **{f.verdict}**: {markdown_text(f.message)}; {markdown_text(f.fix)}" for f in faults]
        lines += [f"- **Next**: {hang.fix}", f"- **Evidence**: {markdown_text(where or 'could not be saved')}"]
        for title, text in (("Stack", self.odd_stack), ("Last output", "\n".join(self.last_lines))):
            lines += ["", f"{title}:", "", markdown_block(text)] if text else []
        return "\n".join([*lines, ""])


def make_report(
    findings: Sequence[Finding], step: str, tests_result: str | None, evidence: Evidence, redact: Redactor
) -> Report:
    groups = group(evidence.stacks)
    output = [shorten(line.rpartition("\r")[2]) for line in redact(evidence.output).replace("\r\n", "\n").split("\n")]
    output = [line for line in output if line.strip()]
    named = [("Step", step), ("The tests' own result", tests_result), ("Test", None if tests_result else evidence.test)]
    named += [(name_group(members), _place(members[0])) for members in _telling(groups)]
    if not groups and evidence.processes:
        youngest = evidence.processes[-1]
        named.append((f"process {youngest.pid}", evidence.commands.get(youngest.pid) or youngest.name))
    facts = [(label, redact(text)[:400]) for label, text in named if text]
    odd_stack = redact("\n".join(_stack_lines(groups[0], _FRAMES_SHOWN, threads=3))) if groups else ""
    stacks = [line for members in groups for line in (*_stack_lines(members, 200, threads=100), "")]
    lacking = sorted(set(evidence.pythons) - {stack.pid for stack in evidence.stacks})
    stacks += [
        f"No stack could be had of process {pid}; py-spy, with leave to trace, would give one." for pid in lacking
    ]
    texts = {
        "output.txt": output[-_LINES_SAVED:],
        "processes.txt": list(_process_lines(evidence, redact)),
        "stacks.txt": redact("\n".join(stacks)).split("\n") if stacks else ["No Python process was running."],
        "devices.txt": list(_device_lines(evidence)),
    }
    files = {name: "".join(f"{line}\n" for line in lines).encode(errors="replace") for name, lines in texts.items()}
    files.update((f"flight-recorder/{name}", data) for name, data in evidence.flight.items())
    return Report(findings, facts, odd_stack, [line[-300:] for line in output[-_LINES_SHOWN:]], files)


def _telling(groups: Sequence[Sequence[Stack]]) -> Sequence[Sequence[Stack]]:
    """Launchers and helpers are in the file; beside ranks or the user's own code, they are noise."""
    ranks = [members for members in groups if members[0].rank is not None]
    return (ranks or [members for members in groups if members[0].own_frame] or groups)[:_GROUPS_SHOWN]


def _place(stack: Stack) -> str:
    frame, innermost = stack.own_frame or stack.frames[0], stack.frames[0]
    if stack.is_exiting:
        others = [thread.frames[0] for thread in stack.threads[1:]]
        return f"exiting, and waiting for {f'a thread at {others[0]}' if others else 'a child'}"
    return str(frame) if frame == innermost else f"{frame}, within {innermost.function}"


def _stack_lines(members: Sequence[Stack], frames: int, threads: int) -> Iterator[str]:
    first = members[0]
    pids = "" if first.rank is None else f" (pid {', '.join(str(stack.pid) for stack in members[:8])})"
    yield f"Stack of {name_group(members)}{pids}, innermost first:"
    for thread in first.threads[:threads]:
        if len(first.threads) > 1:
            yield f"  {thread.name}:"
        yield from (f"    {frame}" for frame in thread.frames[:frames])


def _process_lines(evidence: Evidence, redact: Redactor) -> Iterator[str]:
    yield f"{'PID':>8} {'STATE':<18} {'CPU s':>8} {'WAITS IN':<24} COMMAND"
    paths: dict[int, tuple[int, ...]] = {}
    for process in evidence.processes:
        paths[process.pid] = (*paths.get(process.parent, ())[:20], process.pid)
    for process in sorted(evidence.processes, key=lambda process: paths[process.pid]):
        state = f"{process.state} {_STATES.get(process.state, '')}"
        command = log_line(redact(evidence.commands.get(process.pid) or process.name))[:500]
        wait = evidence.kernel_waits.get(process.pid, "").strip("0")
        indent = "  " * (len(paths[process.pid]) - 1)
        yield f"{process.pid:>8} {state:<18} {process.cpu:>8.1f} {wait:<24} {indent}{command}"


def _device_lines(evidence: Evidence) -> Iterator[str]:
    reading = evidence.devices
    if not reading:
        yield "No vendor's tool answered."
        return
    host = reading.host
    yield f"{host.kind}: driver {host.driver or 'unknown'}, firmware {host.firmware or 'unknown'}"
    for device in reading.devices:
        memory = "unknown" if device.memory_used is None else f"{device.memory_used} of {device.memory_total} MiB"
        yield f"device {device.index}: {device.model or 'unknown model'}, memory in use: {memory}"
    yield from (f"{problem.verdict}: {problem.reason}" for problem in reading.problems)
