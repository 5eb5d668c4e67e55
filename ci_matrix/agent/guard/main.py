"""One guarded command, from its flags to its exit code."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Mapping, Sequence

from ci_matrix.agent.guard.command import Command, command_environment, end_like, release_signals
from ci_matrix.agent.guard.limits import Limits, resolve_limits
from ci_matrix.agent.guard.options import OPTIONS
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.supervisor import Supervisor
from ci_matrix.agent.job import Job, current_job
from ci_matrix.agent.probe import probe
from ci_matrix.agent.profile import Profile
from ci_matrix.agent.record import Step, now
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.durations import OFF
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Verdict, worst

STOPPED = 124  # as timeout(1)
_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell
_BASELINE_SECONDS = 2
_DRAIN_SECONDS = 2


def main(argv: list[str]) -> int:
    import argparse

    parser = argparse.ArgumentParser("ci-matrix guard", allow_abbrev=False)
    for name, (metavar, explanation) in OPTIONS.items():
        parser.add_argument(f"--{name}", dest=name, metavar=metavar, help=explanation)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")
    flags = vars(parser.parse_args(argv))
    command = flags.pop("command")
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("give the command to run, after --")
    return guard(command, flags)


def guard(argv: Sequence[str], flags: Mapping[str, str | None]) -> int:
    """`flags` are by the names in OPTIONS."""
    job = current_job()
    seconds_left = job.deadline - time.time() if job and job.deadline else OFF
    limits = resolve_limits(flags, os.environ, job.limits if job else {}, seconds_left)
    name = os.environ.get("CI_MATRIX_STEP") or _name_of(argv)
    if job and job.stopped_by:
        _say(f"this step did not run, since preflight stopped the job: {job.stopped_by.message}")
        job.add_step(Step(Redactor(os.environ)(name), job.stopped_by.verdict))
        return 1
    kind = job.kind if job else None
    at_start = None
    with contextlib.suppress(Exception):  # only to tell, after a hang, whose memory is still held
        at_start = probe(kind, _BASELINE_SECONDS) if kind or not job else None
    profile_folder = flags.get("profile") or (job.profile_folder if job and job.profile else None)
    profile = Profile(Path(profile_folder)) if profile_folder else None
    started, output = now(), Output(profile.keep_output if profile else None)
    environ = {**command_environment(), **(profile.variables if profile else {})}
    try:
        command = Command(argv, environ, output.streams[0].inlet, output.streams[-1].inlet)
    except OSError as error:
        _say(f"cannot run {argv[0]}: {error.strerror}; check its name, PATH and permissions")
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
    output.start()
    supervisor = Supervisor(command, output, limits)
    stop = supervisor.watch()
    step = _step(name, supervisor, limits)
    if stop:
        from ci_matrix.agent.guard import hang

        stopped = hang.stop_with_evidence(supervisor, stop, kind, at_start)
        output.close(_DRAIN_SECONDS)
        folder = flags.get("evidence")
        report, inside = hang.publish(
            stopped, supervisor, name, _redactor(output, job), Path(folder) if folder else None, job
        )
        verdict, lines = worst(f.verdict for f in report.findings), [*report.lines, *report.last_lines]
        step = replace(
            step, verdict=verdict, exit_code=STOPPED, findings=stopped.findings, lines=lines, evidence=inside
        )
    else:
        release_signals()
        output.close()
        output.hand_over()
    with contextlib.suppress(Exception):  # neither a full disk nor our own fault changes the command's result
        _leave_records(replace(step, started_at=started), output, job, profile)
    return STOPPED if stop else end_like(command.code or 0)


def _step(name: str, supervisor: Supervisor, limits: Limits) -> Step:
    command, ended = supervisor.command, time.monotonic()
    return Step(
        name,
        Verdict.PASSED if command.code == 0 else Verdict.CANCELLED if command.was_interrupted else Verdict.FAILED,
        seconds=round(ended - supervisor.started, 2),
        exit_code=command.code,
        longest_gap_seconds=round(supervisor.judge.longest_gap(ended), 2),
        stall_timeout_seconds=limits.stall,
        busy_timeout_seconds=limits.busy,
    )


def _leave_records(step: Step, output: Output, job: Job | None, profile: Profile | None) -> None:
    if not job and not profile:
        return
    redact = _redactor(output, job)
    if job:
        job.add_step(replace(step, name=redact(step.name)))
        job.add_masks(output.masks)
    if profile:
        profile.collect(redact)


def _redactor(output: Output, job: Job | None) -> Redactor:
    masks = (mask.decode(errors="replace") for mask in (*output.masks, *(job.masks() if job else ())))
    # The runner undoes these escapes before it masks.
    forms = ((mask, mask.replace("%0A", "\n").replace("%0D", "\r").replace("%25", "%")) for mask in masks)
    return Redactor(os.environ, (form for pair in forms for form in pair))


def _name_of(argv: Sequence[str]) -> str:
    """A hand-written workflow's step has no name that the guard can see: its script's first line stands in."""
    if os.environ.get("GITHUB_ACTIONS") and Path(argv[-1]).parent.name in ("_temp", "workflow"):  # GitHub's, act's
        with contextlib.suppress(OSError), Path(argv[-1]).open(errors="replace") as script:
            lines = (line.strip() for line in script.read(4096).splitlines())
            # Secrets are pasted into the script, so only its first words are safe to keep.
            return " ".join(next((line for line in lines if line[:1] not in "#"), "run").split()[:2]).partition("=")[0]
    return shlex.join(argv)


def _say(message: str) -> None:
    print(log_line(f"ci-matrix guard: {message}"), file=sys.stderr)
