"""Runs the owner's own command on a runner's fault."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Iterable

from ci_matrix.core.findings import Finding, Verdict

LOG_FILE = "on-fault.log"
TIME_LIMIT = 60.0  # seconds


def first_fault(findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.verdict is Verdict.RUNNER_FAULT), None)


def run_command(command: str, fault: Finding, folder: Path) -> str:
    """Gives its outcome in words. Its output is the owner's, and so goes to a file and not to the job's log."""
    # The runner ends every process that has this variable once the job is over.
    environ = {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}
    with (folder / LOG_FILE).open("wb") as log:
        process = subprocess.Popen(
            ["/bin/sh", "-c", command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder.parent,
            env=environ,
            start_new_session=True,
        )
    try:
        process.communicate(json.dumps(fault.to_json()).encode() + b"\n", TIME_LIMIT)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()
        return f"was stopped after {TIME_LIMIT:.0f} seconds"
    return f"exited with {process.returncode}"
