"""What a guarded step owes the rest of its job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import time
from pathlib import Path
from typing import IO, Iterator

from ci_matrix.agent import file_commands
from ci_matrix.agent.job import JobState, hook_home, runner_temp
from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.records.record import Step

_INTERRUPT_SECONDS = 45  # for a guard to save its evidence and stop its command
_LINES_SHOWN = 300  # of each file of evidence


@contextlib.contextmanager
def running(job: JobState) -> Iterator[None]:
    """Holds a lock on a file that is named after this process. The lock ends with it, however it dies."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = Path(job.home, "running", str(os.getpid()))
            path.parent.mkdir(exist_ok=True)
            fcntl.lockf(stack.enter_context(path.open("wb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def interrupt_running(job: JobState) -> None:
    """Sends the guards that still run the signal of a cancel, and waits for them to end."""
    deadline = time.monotonic() + _INTERRUPT_SECONDS
    for path in Path(job.home).glob("running/*"):
        with contextlib.suppress(OSError), path.open("ab") as file:
            if _is_locked(file):
                os.kill(int(path.name), signal.SIGINT)
            while _is_locked(file) and time.monotonic() < deadline:
                time.sleep(0.05)


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


def after_step(job: JobState, step: Step) -> Step:
    """Is called by the guard last, once it has recorded the step. The guard exits with the returned step's code."""
    with contextlib.suppress(OSError):
        _keep_shells_first(job)
    with contextlib.suppress(OSError):
        _keep_workspace(job)
    if not Path(__file__).exists():
        if not job.kept_by_hook:  # which says so once the job is over
            cause = "This step removed ci-matrix's files, so later steps run unguarded."
            print(workflow_command("warning", cause, title="ci-matrix"), file=sys.stderr)
        return step
    with contextlib.suppress(OSError):
        show_evidence(job, step)
    if not job.kind:  # a job with no accelerator does not pay for the import
        return step
    from ci_matrix.agent import recheck

    return recheck.after_step(job, step)


def _keep_shells_first(job: JobState) -> None:
    """Puts our shells first again on the PATH that later steps get, where that is how they are found."""
    if not (job.guards_all and Path(job.home, "on-path").exists()):
        return
    if Path(job.home, "in-container").exists():
        path = file_commands.variables_set().get("PATH")
        if path and "\n" not in path:  # made from the step's own, which lacks them
            file_commands.set_variable("PATH", f"{job.shells_folder}:{path}")
    elif file_commands.folders_added():  # one may hold a `bash` of its own, as a conda environment can
        file_commands.add_folder(job.shells_folder)


def _keep_workspace(job: JobState) -> None:
    """The runner starts its closing hook in the workspace, and fails the job if a step has removed that."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    if workspace and hook_home().is_dir() and runner_temp().parent.stat().st_uid == os.geteuid():
        Path(workspace).mkdir(parents=True, exist_ok=True)


def show_evidence(job: JobState, step: Step, *, with_report: bool = False) -> None:
    """Prints the files in folded groups of the log, since only a job with a `finish` step uploads them.

    They follow the report on its stream. On the other, the runner would mix the two, and fold parts of the report away.
    """
    if not step.evidence:
        return
    for name in ("report.txt",) * with_report + ("stacks.txt", "processes.txt", "devices.txt"):
        path = job.artifact_folder / step.evidence / name
        if path.is_file():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
            rest = [f"... and {len(lines) - _LINES_SHOWN} more lines"] if len(lines) > _LINES_SHOWN else []
            shown = (f"  {log_line(line)}" for line in (*lines[:_LINES_SHOWN], *rest))
            print(f"::group::ci-matrix evidence: {name}", *shown, "::endgroup::", sep="\n", file=sys.stderr)
