"""Asks a machine, here or over SSH, what it has. Vendors' tools hang too, so every wait has a limit."""

from __future__ import annotations

import contextlib
import logging
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template
from typing import Any, Mapping, Sequence

from ci_matrix.core.durations import format_duration, parse_duration
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import DriverAnswer, Host, Reading, Software, Usage
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.tool_output import MAX_OUTPUT, tool_output
from ci_matrix.vendors.vendor import Rules, Vendor

LIMIT_VARIABLE = "CI_MATRIX_PROBE_TIMEOUT"

_LOG = logging.getLogger(__name__)
_MOST_LOGGED = 4000
_DEFAULT_LIMIT = "3m"  # on a loaded machine, a driver that does not keep its devices awake can take two to wake them
_SSH_CONNECT_LIMIT = 10
_NOT_FOUND = 127
_NODE_VARIABLES = ("NODE_NAME", "K8S_NODE_NAME", "KUBE_NODE_NAME", "KUBERNETES_NODE_NAME", "MY_NODE_NAME")
_CONNECTED = "ci-matrix: connected\n"


@dataclass(frozen=True)
class ChildResult:
    """Holds how a command ended, and what it printed on both streams."""

    code: int | None  # None if it ran out of time
    output: str


def run_bounded(command: Sequence[str], seconds: float, environ: Mapping[str, str] | None = None) -> ChildResult:
    """Runs a command, and kills it after `seconds`. It does not wait then: a process stuck in a driver never ends."""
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
        return ChildResult(_NOT_FOUND, "")
    try:
        output, code = process.communicate(timeout=min(max(seconds, 0), 86400))[0], process.returncode
    except subprocess.TimeoutExpired as expired:
        output, code = expired.output or b"", process.poll()  # it may have ended, and left a child its pipe
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    return ChildResult(code, output[:MAX_OUTPUT].decode(errors="replace"))


def probe(
    kind: str | None = None, limit: float | None = None, ssh: str | None = None, environ: Mapping[str, str] = os.environ
) -> Reading | None:
    """Returns what the vendor's tool says of a machine, or None where no vendor's tool is there.

    The vendor `kind` is asked first, and another then counts only if it is healthy.
    A vendor's commands share a `limit` that is given. Without one, each has the whole of the usual limit.
    """
    if kind and not VENDORS[kind].rules.tool:
        return Reading(Host(kind))
    readings = []
    for vendor in _vendors(first=kind):
        session = _Session(vendor.rules, limit or probe_limit(), ssh, environ, is_limit_shared=bool(limit))
        found = _probe_vendor(vendor, session, is_expected=vendor.rules.kind == kind)
        if found and (found.host.kind == kind or (found.devices and not found.is_faulty)):
            return found
        if found and not kind:
            readings.append(found)
    return readings[0] if readings else None


def read_usage(kind: str | None, limit: float) -> tuple[str, list[Usage]] | None:
    """Returns a vendor and its devices' usage, which is empty if its tool fails. None where there is no tool."""
    failed = None
    for vendor in _vendors(first=kind):
        session = _Session(vendor.rules, limit, None, os.environ)
        usages = vendor.read_usage(session.run)
        if usages or (session.ran and vendor.rules.kind == kind):
            return vendor.rules.kind, usages
        if session.ran and not failed:
            failed = vendor.rules.kind, usages
    return failed


def _vendors(first: str | None) -> list[Vendor]:
    return sorted(VENDORS.values(), key=lambda vendor: vendor.rules.kind != first)


def ask_driver(reading: Reading, environ: Mapping[str, str], limit: float | None = None) -> DriverAnswer:
    """Asks the driver's own library, loaded with the library path that a step with these variables would have."""

    def run_program(path: Path) -> tuple[str, bool]:
        command = [sys.executable, "-IS", str(path)]
        # Some images pick their libraries in this start-up file. The first bash on PATH may be the guard's own.
        bash = environ.get("BASH_ENV") and (shutil.which("bash", path=os.defpath) or shutil.which("bash"))
        if bash:
            command = [bash, "-c", 'exec "$@"', "bash", *command]
        ended = run_bounded(command, limit or probe_limit(), environ)
        return ended.output, ended.code is None

    return VENDORS[reading.host.kind].ask_driver(run_program, reading)


def installed_software(
    kind: str | None = None, root: Path = Path("/"), environ: Mapping[str, str] = os.environ
) -> Software | None:
    """Returns the toolkit that a program with these variables finds where this runs."""
    for vendor in [VENDORS[kind]] if kind else VENDORS.values():
        for source in vendor.rules.installed:
            match = re.search(source["pattern"], _source_text(source, root, environ))
            release = match and vendor.rules.comparable("software", match[1])
            if release:
                return Software(vendor.rules.kind, release)
    return None


def _source_text(source: Mapping[str, Any], root: Path, environ: Mapping[str, str]) -> str:
    if "variable" in source:
        return environ.get(source["variable"], "")
    if "command" in source:
        return run_bounded(source["command"], 10).output
    with contextlib.suppress(OSError):
        for path in root.glob(Template(source["file"]).safe_substitute(environ).lstrip("/")):
            return path.read_text(encoding="utf-8", errors="replace")
    return ""


def runner_name(environ: Mapping[str, str]) -> str:
    """Returns this machine's name on GitHub, or its host name outside a job."""
    return environ.get("RUNNER_NAME") or platform.node()


def node_name(environ: Mapping[str, str]) -> str | None:
    """Returns the name of the Kubernetes node that this runs on. A pod knows it only if its template passes it in."""
    names = (environ.get(variable, "") for variable in _NODE_VARIABLES)
    return next((name for name in names if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}", name)), None)


def probe_limit() -> float:
    """Returns the seconds for which a vendor's command may run."""
    try:
        return parse_duration(os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT)
    except ValueError as error:
        raise BadInputError(Problem.from_error(error, LIMIT_VARIABLE)) from None


@dataclass
class _Session:
    """Runs one vendor's commands on one machine, and remembers how each ended."""

    rules: Rules
    limit: float
    ssh: str | None
    environ: Mapping[str, str]
    is_limit_shared: bool = True
    started: float = field(default_factory=time.monotonic)
    ran: list[tuple[str, ChildResult]] = field(default_factory=list)

    @property
    def hung_tool(self) -> str | None:
        return next((tool for tool, ended in self.ran if ended.code is None), None)

    def run(self, *command: str) -> str:
        """Returns a command's output, which is "" only where the tool is missing or an earlier command has hung."""
        if self.hung_tool:
            return ""
        seconds = self.started + self.limit - time.monotonic() if self.is_limit_shared else self.limit
        if self.ssh:
            ended = _run_over_ssh(self.ssh, self.rules, command, seconds)
        else:
            ended = _run_here(self.rules, command, seconds, self.environ)
        _LOG.debug("%s ended with %s, and printed: %s", shlex.join(command), ended.code, ended.output[:_MOST_LOGGED])
        if ended.code == _NOT_FOUND:
            return ""
        self.ran.append((command[0], ended))
        return tool_output(ended.output) or " "


def _run_here(rules: Rules, command: Sequence[str], seconds: float, environ: Mapping[str, str]) -> ChildResult:
    program = shutil.which(command[0], path=":".join([*os.get_exec_path(environ), *rules.tool_folders]))
    if not program:
        return ChildResult(_NOT_FOUND, "")
    return run_bounded([program, *command[1:]], seconds, {**environ, **rules.tool_variables})


def _run_over_ssh(destination: str, rules: Rules, command: Sequence[str], seconds: float) -> ChildResult:
    """Runs a vendor's command on another machine, and raises CannotTellError if that cannot be reached."""
    # `timeout` there, where it exists, so that a hung tool is not left behind when ssh is killed here.
    limit = int(min(seconds, 86400)) + 5
    variables = {**rules.tool_variables, "PATH": ":".join(["$PATH", *rules.tool_folders])}
    exports = " ".join(f'{name}="{value}"' for name, value in variables.items())
    script = (
        f"printf {shlex.quote(_CONNECTED)}; export {exports}; "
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
    return ChildResult(ended.code, output)


def _probe_vendor(vendor: Vendor, session: _Session, is_expected: bool) -> Reading | None:
    """Returns what one vendor's tool says, or None if it is missing. `is_expected` says that it should be there."""
    text = vendor.probe(session.run)
    if not session.ran:
        return _read_driver_file(vendor, session) if is_expected else None
    found = vendor.parse(text) or Reading(Host(vendor.rules.kind))
    problem = _tool_problem(vendor, session, found)
    return replace(found, problems=(problem, *found.problems), timed_out=bool(session.hung_tool)) if problem else found


def _read_driver_file(vendor: Vendor, session: _Session) -> Reading | None:
    """Reads the driver's version from the kernel module's own file, which a container without the tool still has."""
    for path, words in vendor.rules.driver_files.items():
        version = session.run("cat", path)
        if session.ran and session.ran[-1][1].code == 0:
            return vendor.parse(words + version)
    return None


def _tool_problem(vendor: Vendor, session: _Session, found: Reading) -> Finding | None:
    """Returns a finding if the tool hung, exited with a fault's code, or printed nothing that can be read."""
    if session.hung_tool:
        reason = f"{session.hung_tool} did not answer within {format_duration(session.limit)}"
        fix = f"read dmesg on the host, whose driver may be stuck; if it is only slow, raise {LIMIT_VARIABLE}"
        return Finding.of("driver-not-answering", Verdict.RUNNER_FAULT, reason, fix=fix)
    tool, ended = session.ran[-1]
    is_fault = ended.code in vendor.rules.fault_exit_codes
    if found.is_faulty or (not is_fault and (found.devices or found.host.driver)):
        return None
    said = f"the tool said: {ended.output.strip().splitlines()[-1][:300]}" if ended.output.strip() else None
    fix = f"run {tool} there to see what is wrong"
    if is_fault:
        return Finding.of("device-error", Verdict.RUNNER_FAULT, f"{tool} exited with {ended.code}", fix, evidence=said)
    reason = f"{tool} exited with {ended.code}, and its output could not be read"
    return Finding.of("unreadable-output", Verdict.UNKNOWN, reason, evidence=said, fix=fix)
