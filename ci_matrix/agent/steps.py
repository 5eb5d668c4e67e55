"""What a guarded step owes the rest of its job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Collection, Iterator

from ci_matrix.agent import file_commands
from ci_matrix.agent.job import JobState, hook_home, runner_temp
from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.records.record import Step

if TYPE_CHECKING:
    from ci_matrix.agent.pythons import PythonUse

IN_PARALLEL = "CI_MATRIX_PARALLEL"  # `true` in a step under `parallel:`, which the runner does not tell it

_STATE_FILE = "save_state_"  # the runner makes one as each step begins, and no `run:` step has cause to write it
_SHORTEST_TIMEOUT = 55  # seconds; a step's timeout-minutes is at least 1
_INTERRUPT_SECONDS = 45  # for a guard to save its evidence and stop its command
_LINES_SHOWN = 300  # of each file of evidence


@contextlib.contextmanager
def running(job: JobState) -> Iterator[None]:
    """Holds a lock, which ends with this process, on a file that is named by its pid and says when its step began."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path = Path(job.home, "running", str(os.getpid()))
            path.parent.mkdir(exist_ok=True)
            file = stack.enter_context(path.open("wb", buffering=0))
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.write(b"%d" % (step_began() or 0))
        yield


def step_began() -> int | None:
    """Returns when the runner began this step, in nanoseconds by the clock of its files."""
    with contextlib.suppress(OSError, KeyError):
        return Path(os.environ["GITHUB_STATE"]).stat().st_mtime_ns
    return None


def next_step_began(began: int | None) -> int | None:
    """Returns when the runner went on to a later step. One that still runs then is in the background, or timed out."""
    later = []
    for path in Path(os.environ.get("GITHUB_STATE", "")).parent.glob(f"{_STATE_FILE}*") if began else ():
        with contextlib.suppress(OSError):
            later.append(path.stat().st_mtime_ns)
    own = step_began()
    return min((at for at in later if began and at > began and at != own), default=None)


def is_in_background(began: int | None) -> bool:
    """Says whether the job has gone on without this step. It does not while it waits for a `parallel:` group."""
    return os.environ.get(IN_PARALLEL) != "true" and bool(next_step_began(began))


def interrupt_abandoned(job: JobState, status: str | None) -> int:
    """Cancels the guards that the runner has given up on, and waits for them. Returns how many others still run."""
    deadline, others = time.monotonic() + _INTERRUPT_SECONDS, 0
    for path in Path(job.home).glob("running/*"):
        with contextlib.suppress(OSError, ValueError), path.open("r+b") as file:
            if not _is_locked(file):
                continue
            if not _is_abandoned(job, status, int(file.read() or 0)):
                others += 1
                continue
            os.kill(int(path.name), signal.SIGINT)
            while _is_locked(file) and time.monotonic() < deadline:
                time.sleep(0.05)
    return others


def _is_abandoned(job: JobState, status: str | None, began: int) -> bool:
    """A step that timed out has failed the job, and held the next one back. One in the background has not."""
    own = step_began() or 0
    held_back = (min(next_step_began(began) or own, own) - began) / 1e9 if began else 0
    has_timed_out = status == "failure" and held_back >= _SHORTEST_TIMEOUT
    return status == "cancelled" or (has_timed_out and Path(job.home, "in-container").exists())


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


def after_step(job: JobState, step: Step, uses: Collection[PythonUse] = ()) -> Step:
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

    return recheck.after_step(job, step, uses)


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
