"""Asks a machine, here or over SSH, what it has. Vendors' tools hang too, so every wait has a limit."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Sequence

from ci_matrix.core.durations import format_duration, parse_duration
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Verdict
from ci_matrix.vendors.base import Vendor
from ci_matrix.vendors.model import Host, Judgement, Software
from ci_matrix.vendors.reading import MAX_OUTPUT, Reading, tool_output
from ci_matrix.vendors.registry import VENDORS

LIMIT_VARIABLE = "CI_MATRIX_PROBE_TIMEOUT"

_DEFAULT_LIMIT = "45s"  # without persistence mode, nvidia-smi can take half a minute to wake eight GPUs
_SSH_CONNECT_LIMIT = 10
_EXTRA_PATH = "/opt/rocm/bin:/usr/local/nvidia/bin"
_NOT_FOUND = 127
_CONNECTED = "ci-matrix: connected\n"


@dataclass(frozen=True)
class Ended:
    code: int | None  # None if it ran out of time
    output: str


def run_bounded(command: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None) -> Ended:
    """Both streams together. After the kill it does not wait: a process stuck in a driver never ends."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environ,
            start_new_session=True,
        )
    except OSError:
        return Ended(_NOT_FOUND, "")
    try:
        output, code = process.communicate(timeout=min(max(seconds, 0), 86400))[0], process.returncode
    except subprocess.TimeoutExpired as expired:
        output, code = expired.output or b"", process.poll()  # it may have ended, and left a child its pipe
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    return Ended(code, output[:MAX_OUTPUT].decode(errors="replace"))


def probe(kind: str | None = None, limit: float | None = None, ssh: str | None = None) -> Reading | None:
    """None where no vendor's tool is there. `kind` is asked first; another vendor counts only if it is healthy."""
    limit = limit or _limit()
    readings = []
    for vendor in sorted(VENDORS.values(), key=lambda vendor: vendor.RULES.kind != kind):
        found = _probe_vendor(vendor, _Session(limit, ssh), is_expected=vendor.RULES.kind == kind)
        if found and (found.host.kind == kind or (found.devices and not found.is_faulty)):
            return found
        readings += [found] if found and not kind else []
    return readings[0] if readings else None


def installed_software(kind: str | None = None, root: Path = Path("/")) -> Software | None:
    """What is really installed where this runs."""
    for vendor in [VENDORS[kind]] if kind else VENDORS.values():
        for source in vendor.RULES.installed:
            match = re.search(source["pattern"], _source_text(source, root))
            release = match and vendor.RULES.comparable("software", match[1])
            if release:
                return Software(vendor.RULES.kind, release)
    return None


def _source_text(source: Mapping[str, Any], root: Path) -> str:
    if "variable" in source:
        return os.environ.get(source["variable"], "")
    if "command" in source:
        return run_bounded(source["command"], 10).output
    try:
        return Path(root, source["file"].lstrip("/")).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _limit() -> float:
    try:
        return parse_duration(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except ValueError as error:
        raise BadInputError(Problem.from_error(error, LIMIT_VARIABLE)) from None


@dataclass
class _Session:
    """One vendor's commands on one machine, which share a time limit."""

    limit: float
    ssh: str | None
    started: float = field(default_factory=time.monotonic)
    ran: list[tuple[str, Ended]] = field(default_factory=list)

    @property
    def hung_tool(self) -> str | None:
        return next((tool for tool, ended in self.ran if ended.code is None), None)

    def run(self, *command: str) -> str:
        if self.hung_tool:
            return ""
        seconds = self.started + self.limit - time.monotonic()
        ended = _run_over_ssh(self.ssh, command, seconds) if self.ssh else _run_here(command, seconds)
        if ended.code == _NOT_FOUND:
            return ""
        self.ran.append((command[0], ended))
        return tool_output(ended.output) or " "


def _run_here(command: Sequence[str], seconds: float) -> Ended:
    program = shutil.which(command[0], path=f"{os.environ.get('PATH', os.defpath)}:{_EXTRA_PATH}")
    if not program:
        return Ended(_NOT_FOUND, "")
    # hl-smi prints nothing where a job has turned its console off.
    return run_bounded([program, *command[1:]], seconds, {**os.environ, "ENABLE_CONSOLE": "true"})


def _run_over_ssh(destination: str, command: Sequence[str], seconds: float) -> Ended:
    # `timeout` there, where it exists, so that a hung tool is not left behind when ssh is killed here.
    limit = int(min(seconds, 86400)) + 5
    script = (
        f"printf {shlex.quote(_CONNECTED)}; export ENABLE_CONSOLE=true PATH=$PATH:{_EXTRA_PATH}; "
        f"command -v {command[0]} >/dev/null || exit {_NOT_FOUND}; "
        f"exec $(command -v timeout >/dev/null && echo timeout -s KILL {limit}) {shlex.join(command)} 2>&1"
    )
    options = ["-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_SSH_CONNECT_LIMIT}", "-o", "LogLevel=ERROR"]
    ended = run_bounded(["ssh", *options, "--", destination, f"sh -c {shlex.quote(script)}"], seconds)
    before, connected, output = ended.output.partition(_CONNECTED)
    if not connected:
        said = (before.strip().splitlines() or ["no answer" if ended.code is None else "ssh could not be run"])[-1]
        fix = f"make `ssh {destination} true` work without a prompt, or use --from or --github"
        raise CannotTellError(Problem(f"could not reach {destination} over SSH: {said[:300]}", fix))
    return Ended(ended.code, output)


def _probe_vendor(vendor: Vendor, session: _Session, is_expected: bool) -> Reading | None:
    rules = vendor.RULES
    text = vendor.probe(session.run)
    if not session.ran:
        # The module's own file still gives the driver, in a container that lacks the tool.
        for path, words in rules.driver_files.items() if is_expected else ():
            version = session.run("cat", path)
            if session.ran and session.ran[-1][1].code == 0:
                return vendor.parse(words + version)
        return None
    found = vendor.parse(text) or Reading(Host(rules.kind))
    problem = _tool_problem(vendor, session, found)
    return Reading(found.host, found.devices, (problem, *found.problems)) if problem else found


def _tool_problem(vendor: Vendor, session: _Session, found: Reading) -> Judgement | None:
    if session.hung_tool:
        reason = f"{session.hung_tool} did not answer within {format_duration(session.limit)}"
        fix = f"read dmesg on the host, whose driver may be stuck; if it is only slow, raise {LIMIT_VARIABLE}"
        return Judgement("driver-not-answering", Verdict.RUNNER_FAULT, reason, fix=fix)
    tool, ended = session.ran[-1]
    is_fault = ended.code in vendor.RULES.fault_exit_codes
    if found.is_faulty or (not is_fault and (found.devices or found.host.driver)):
        return None
    said = f"the tool said: {ended.output.strip().splitlines()[-1][:300]}" if ended.output.strip() else None
    fix = f"run {tool} there to see what is wrong"
    if is_fault:
        return Judgement("device-error", Verdict.RUNNER_FAULT, f"{tool} exited with {ended.code}", said, fix)
    reason = f"{tool} exited with {ended.code}, and its output could not be read"
    return Judgement("unreadable-output", Verdict.UNKNOWN, reason, said, fix)
