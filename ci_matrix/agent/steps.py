"""Places a guarded step in its job: names it, knows which other steps still run or ran unguarded, and tidies after it.

The runner keeps each `run:` step's script in RUNNER_TEMP until the job ends, and launcher.sh notes in `seen/` each one
that it meets. So a script with no note belongs to a step that ran unguarded. Secrets are pasted into a script, so no
part of one is ever in a step's name.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shlex
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Collection, Iterator, NamedTuple, Sequence

from ci_matrix.agent import workflow_commands
from ci_matrix.agent.job import JobState, hook_home, is_in_a_job, runner_temp
from ci_matrix.agent.record import Step, short_hash
from ci_matrix.core.escape import log_line, markdown_text, workflow_command
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.formats import as_text

if TYPE_CHECKING:
    from ci_matrix.agent.pythons import PythonUse

STEP_NAME = "CI_MATRIX_STEP"  # from render, for a step whose script it cannot know in advance
IN_PARALLEL = "CI_MATRIX_PARALLEL"  # `true` in a step under `parallel:`, which the runner does not tell it

_LINES_SHOWN = 300  # of each file of evidence
_STATE_FILE = "save_state_"  # the runner makes one as each step begins, and no `run:` step has cause to write it
_SHORTEST_TIMEOUT = 55  # seconds; a step's timeout-minutes is at least 1
_INTERRUPT_SECONDS = 45  # for a guard to save its evidence and stop its command

_SCRIPT_NAME = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?:\.sh|\.py|\.ps1)?")
_SCRIPT_LIMIT = 512_000  # bytes, as for a whole workflow: a larger file is an action's download
_OWN_SCRIPT = re.compile(r'/agent/setup\.sh"|\$CI_MATRIX_HOME/bin/ci-matrix|\Arm -rf \.ci-matrix\s*\Z')
# In Kubernetes mode, the runner's hooks start each step, and prepare the job, with a script that is named alike.
_KUBERNETES_SCRIPT = re.compile(r"#!/bin/sh -l\n.*(?:&&[\s\\]{1,9}exec |/__w/_temp/_github_home )", re.DOTALL)
_REACH_THE_GUARD = "put `nice -n 0` before its shell, as in `shell: nice -n 0 python {0}`"

# Why a step ran unguarded, and how to cover it. launcher.sh writes all of these words but the last three.
_CAUSES = {
    "no-python": ("there was no Python 3.8 or later yet", "add python3 to the image"),
    "failed": ("ci-matrix itself had failed", "report this to ci-matrix, with the job's log"),
    "read-only": (
        "its container's user may not write to the runner's work folder",
        "run the container as root or the runner's user",
    ),
    "off": ("it sets CI_MATRIX_GUARD=off", ""),
    "own-guard": ("its script starts `ci-matrix guard`, which guards that command alone", ""),
    "not-named": ("its shell does not name the guard", "take `guard-steps: named` from the action"),
    "early": ("it came before ci-matrix's step", "make that the job's first step"),
    "missed": ("its shell is not a plain `bash` or `sh`, or an action has put another first on PATH", _REACH_THE_GUARD),
    "no-way-in": (
        "in the job's container, the guard could not reach its shell without changing the job",
        f"use a `bash` with no `-l` and no BASH_ENV of the job's; or keep /usr/sbin on its PATH and {_REACH_THE_GUARD}",
    ),
}


# --- After the command ---


def after_step(job: JobState, step: Step, uses: Collection[PythonUse] = ()) -> Step:
    """Keeps later steps guarded, prints this one's evidence, and checks the machine again.

    The guard calls it last, once it has recorded the step. It returns the step with what the check found.
    """
    with contextlib.suppress(OSError):
        _keep_shells_first(job)
    with contextlib.suppress(OSError):
        _keep_workspace()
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

    return recheck.check_again(job, step, uses)


def _keep_shells_first(job: JobState) -> None:
    """Puts our shells first again on the PATH that later steps get, where that is how they are found."""
    if not (job.guards_all and Path(job.home, "on-path").exists()):
        return
    if job.in_container:
        path = workflow_commands.variables_set().get("PATH")
        if path and "\n" not in path:  # made from the step's own, which lacks them
            workflow_commands.set_variable("PATH", f"{job.shells_folder}:{path}")
    elif workflow_commands.folders_added():  # one may hold a `bash` of its own, as a conda environment can
        workflow_commands.add_to_path(job.shells_folder)


def _keep_workspace() -> None:
    """Makes the workspace again if a step removed it. The runner starts its closing hook there, or fails the job."""
    workspace = os.environ.get("GITHUB_WORKSPACE")
    if workspace and hook_home().is_dir() and runner_temp().parent.stat().st_uid == os.geteuid():
        Path(workspace).mkdir(parents=True, exist_ok=True)


def show_evidence(job: JobState, step: Step, *, with_report: bool = False) -> None:
    """Prints a step's evidence in folded groups of the log, since only a job with a `finish` step uploads it.

    They follow the report on its stream. On the other, the runner would mix the two, and fold parts of the report away.
    """
    if not step.evidence:
        return
    names = ["stacks.txt", "processes.txt", "devices.txt"]
    for name in ["report.txt", *names] if with_report else names:
        path = job.artifact_folder / step.evidence / name
        if path.is_file():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
            if len(lines) > _LINES_SHOWN:
                lines[_LINES_SHOWN:] = [f"... and {len(lines) - _LINES_SHOWN} more lines"]
            shown = (f"  {log_line(line)}" for line in lines)
            print(f"::group::ci-matrix evidence: {name}", *shown, "::endgroup::", sep="\n", file=sys.stderr)


# --- Steps that still run when the job has gone on ---


@contextlib.contextmanager
def running(job: JobState) -> Iterator[None]:
    """Marks this guard as running, by a lock on a file that is named by its pid and says when its step began."""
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
    if not began:
        return None
    times = []
    for path in Path(os.environ.get("GITHUB_STATE", "")).parent.glob(f"{_STATE_FILE}*"):
        with contextlib.suppress(OSError):
            times.append(path.stat().st_mtime_ns)
    own = step_began()
    return min((at for at in times if at > began and at != own), default=None)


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
    """Says whether a step that still runs was cancelled, or timed out in a container, where the runner cannot end it.

    A step that timed out has failed the job, and held the next one back. One in the background has not.
    """
    own = step_began() or 0
    held_back = (min(next_step_began(began) or own, own) - began) / 1e9 if began else 0
    has_timed_out = status == "failure" and held_back >= _SHORTEST_TIMEOUT
    return status == "cancelled" or (has_timed_out and job.in_container)


def _is_locked(file: IO[bytes]) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


# --- Steps' names ---


class StepName(NamedTuple):
    """Names a step, as in `Run the tests (run step 3)`, or `run step 3` where only its place is known."""

    name: str
    number: int | None = None  # its place among the scripts that the job has run, those of composite actions too

    def __str__(self) -> str:
        if not self.number or self.name == _numbered(self.number):
            return self.name
        return f"{self.name} ({_numbered(self.number)})"


class _Script(NamedTuple):
    id: str
    step: StepName
    written_at: int


def script_key(text: str) -> str:
    """Returns the key under which render tells the name of the step that has this script."""
    return short_hash(text.strip())


def script_of(argv: Sequence[str]) -> str:
    """Returns a command's arguments, with the text of the step's script if they name it. It may hold secrets."""
    texts = list(argv)
    for path in (Path(word) for word in argv if _SCRIPT_NAME.fullmatch(word.rpartition("/")[2])):
        with contextlib.suppress(OSError):
            texts.append(path.read_text(encoding="utf-8", errors="replace"))
    return "\n".join(texts)


def name_step(argv: Sequence[str], job: JobState | None) -> StepName:
    """Names the step in which a guard runs this command. Only outside a job does the command stand for it."""
    given = os.environ.get(STEP_NAME)
    if not is_in_a_job(job):
        from ci_matrix.agent.redact import Redactor

        return StepName(given or Redactor(os.environ)(shlex.join(argv)))
    if not job:
        return StepName(given or Path(argv[0]).name)
    scripts = _scripts(job)
    if scripts:
        # A guard that a script starts is not given that script, which is then the latest.
        own = next((script for script in scripts if any(script.id in word for word in argv)), scripts[-1])
        return StepName(given or own.step.name, own.step.number)
    number = len(job.steps()) + 1
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if "/act/workflow/" in argv[-1]:  # act keeps its scripts elsewhere
            given = given or job.step_names.get(script_key(Path(argv[-1]).read_text(encoding="utf-8")))
    return StepName(given or _numbered(number), number)


def _scripts(job: JobState) -> list[_Script]:
    """Lists the job's scripts so far, in their order. The list is kept in a file, as a step may empty RUNNER_TEMP."""
    kept, rows = Path(job.home, "scripts"), {}
    with contextlib.suppress(OSError), kept.open() as file:
        rows = {line.split()[0]: line for line in file if line.count(" ") == 2 and line.endswith("\n")}
    new = {script: f"{script} {at} {key}\n" for at, script, key in sorted(_find_scripts(known=rows))}
    with contextlib.suppress(OSError), kept.open("a") as file:
        file.write("".join(new.values()))
    scripts = []
    for number, row in enumerate([*rows.values(), *new.values()], 1):
        script, written_at, key = row.split()
        scripts.append(_Script(script, StepName(job.step_names.get(key) or _numbered(number), number), int(written_at)))
    return scripts


def _find_scripts(known: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Yields the time, the id and the key of each new script. What is not text is an action's download."""
    for path in runner_temp().glob("????????-*"):
        named = _SCRIPT_NAME.fullmatch(path.name)
        with contextlib.suppress(OSError, UnicodeDecodeError):
            if named and named[1] not in known and path.is_file() and path.stat().st_size <= _SCRIPT_LIMIT:
                text = path.read_text(encoding="utf-8")
                if not (_OWN_SCRIPT.search(text) or _KUBERNETES_SCRIPT.match(text)):
                    yield path.stat().st_mtime_ns, named[1], script_key(text)


def _numbered(number: int) -> str:
    return f"run step {number}"


# --- Steps that ran unguarded ---


def unguarded_steps(job: JobState) -> dict[str, Finding]:
    """Returns a finding for each step so far that ran unguarded, in their order and by the ids of their scripts."""
    notes, findings = _launchers_notes(job), {}
    for script in _scripts(job):
        cause = notes.get(script.id)
        if cause == "":
            continue
        reason, fix = _CAUSES.get(cause or "") or _CAUSES[_why_missed(script, job)]
        message, level = f"{script.step} ran unguarded, since {reason}", Level.WARNING if fix else Level.NOTE
        findings[script.id] = Finding("unguarded-step", level, Verdict.UNKNOWN, message, fix)
    return findings


def show_unguarded_steps(job: JobState) -> None:
    """Prints each unguarded step that no earlier call has shown, and each fix once. The action adds a summary."""
    items, shown_fixes = "", set()
    for script, finding in unguarded_steps(job).items():
        try:
            Path(job.home, "seen", f"{script}.told").touch(exist_ok=False)
        except OSError:
            continue
        fix = "" if finding.fix in shown_fixes else finding.fix
        shown_fixes.add(fix)
        print(f"ci-matrix: {as_text(replace(finding, fix=fix))}", flush=True)
        items += f"- {markdown_text(f'{finding.message}; {fix}' if fix else finding.message)}\n"
    if items and not job.kept_by_hook:
        workflow_commands.add_summary(f"\n### Steps that ran unguarded\n\n{items}\n")


def _launchers_notes(job: JobState) -> dict[str, str]:
    """Returns why each script that the hook's or the action's launcher met ran unguarded, or "" if it was guarded."""
    paths = (path for home in (hook_home(), Path(job.home)) for path in home.glob("seen/*"))
    return {path.name: path.read_text().strip() for path in paths if not path.suffix}


def _why_missed(script: _Script, job: JobState) -> str:
    """Returns the key in _CAUSES for a script that no launcher met."""
    if script.written_at < job.shells_folder.stat().st_mtime_ns:
        return "early"
    if not job.guards_all:
        return "not-named"
    return "no-way-in" if job.in_container else "missed"
