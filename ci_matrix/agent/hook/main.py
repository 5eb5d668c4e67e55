"""What the hook does on the host, as a job starts and once it has ended.

The runner has not started the job's container by then, so only the machine is checked here. The job's software is
checked by first_step.py, at the first step that the hook's shells meet.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import announce, facts, step_scripts
from ci_matrix.agent.hook import evidence, on_fault
from ci_matrix.agent.hook.job_message import read_job_message
from ci_matrix.agent.hook.settings import HookSettings, read_settings
from ci_matrix.agent.hook.way_in import get_in
from ci_matrix.agent.job import STOP_JOB, WHOLE_EVIDENCE, JobState, hook_home, read_job, runner_temp
from ci_matrix.agent.preflight import PreflightResult, Request
from ci_matrix.agent.programs import add_program
from ci_matrix.agent.start import run_preflight
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.formats import as_text
from ci_matrix.records.record import now
from ci_matrix.vendors.registry import VENDORS

_TIME_LIMIT = 900  # seconds; the runner puts none on a hook


def main(argv: list[str]) -> int:
    signal.alarm(_TIME_LIMIT)
    event, folder = argv[0], Path(argv[1])
    handle = {"started": _job_started, "completed": _job_completed}[event]
    return handle(folder, read_settings(folder))


def _job_started(folder: Path, settings: HookSettings) -> int:
    request = Request(facts.runner_name(os.environ), image_on_host=True)
    outcome = run_preflight(request, settings.preflight)
    fault = on_fault.first_fault(outcome.findings)
    deferred = outcome.stopped_by if _may_hide_devices(outcome, folder.parent) else None
    if deferred:
        outcome = replace(outcome, findings=[finding.as_warning() for finding in outcome.findings])
    announce.show_findings(_of_the_machine(outcome.findings))
    if outcome.host and outcome.host.devices:
        host = outcome.host
        _say(f"this machine has {host.devices} x {host.model or host.kind}, on driver {host.driver or 'unknown'}")
    _tell_owner(settings, fault, folder)
    try:
        job = JobState(
            home=str(_make_home(folder)),
            limits=settings.limits,
            stopped_by=outcome.stopped_by,
            stops_unless_hidden=deferred,
            preflight=settings.preflight,
            kind=outcome.host.kind if outcome.host else None,
            kept_by_hook=str(folder / evidence.STORE / _name_of_job()),
        )
        job.save()
        if fault:
            Path(job.home, "owner-told").touch()
        _guard_steps(job, folder.parent)
    except Exception as error:  # preflight's decision holds all the same
        _say(f"this job is not guarded, since the runner's hook could not prepare its folder: {error}")
    return STOP_JOB if outcome.stopped_by else 0


def _may_hide_devices(outcome: PreflightResult, runner: Path) -> bool:
    """Says whether a job to be stopped names a variable that can hide its devices. Only a step sees the value."""
    if not outcome.stopped_by or not outcome.host:
        return False
    return not read_job_message(runner).names.isdisjoint(VENDORS[outcome.host.kind].rules.hidden_by)


def _of_the_machine(findings: Sequence[Finding]) -> list[Finding]:
    """What cannot be told is the owner's to mend, so it stays in the log and is no annotation on every job."""
    known = [finding for finding in findings if finding.rule not in ("unknown-software", "untracked-runner")]
    return [replace(f, level=Level.NOTE) if f.verdict is Verdict.UNKNOWN else f for f in known]


def _name_of_job() -> str:
    words = (os.environ.get(f"GITHUB_{name}", "") for name in ("REPOSITORY", "RUN_ID", "JOB"))
    return re.sub(r"[^\w.-]", "-", "-".join([f"{now():%Y%m%dT%H%M%SZ}", *words]), flags=re.ASCII)[:200]


def _make_home(folder: Path) -> Path:
    """Lays out the job's folder as setup.sh does. Folders made now are the runner's, who can later empty them."""
    _remove_homes()
    home = hook_home()
    shutil.copytree(folder / "lib", home / "lib", symlinks=True)
    add_program(home / "lib/launcher")
    for name in ("bin", "guarded-shells", "inputs", "seen", "running", "steps"):
        (home / name).mkdir()
    (home / "seen").chmod(0o1777)  # so that a container's user who can write nothing else can say that
    (home / "guards-all").touch()
    return home


def _homes() -> list[Path]:
    """Lists the hook's folder of this job, and then the action's."""
    return [hook_home(), Path(f"{runner_temp()}-ci-matrix")]


def _remove_homes() -> None:
    """What a container has left as root is moved aside. The next container hands it back."""
    for home in _homes():
        for each in (home, *home.parent.glob(f"{home.name}.old-*")):
            shutil.rmtree(each, ignore_errors=True)
        if home.exists():
            home.rename(f"{home}.old-{os.urandom(4).hex()}")


def _guard_steps(job: JobState, runner: Path) -> None:
    obstacle = get_in(Path(job.home), read_job_message(runner))
    if obstacle:
        _say(f"the runner's hook does not guard this job, since {obstacle}. The action can.")
        Path(job.home, "guards-all").unlink()
        return
    action = "stopped" if job.limits.get("on-hang") == "stop" else "reported"
    _say(f"this runner's hook guards `run:` steps in bash or sh; one that hangs is {action}")


def _job_completed(folder: Path, settings: HookSettings) -> int:
    jobs = [job for job in map(read_job, _homes()) if job]
    own, store = jobs[0] if jobs else None, folder / evidence.STORE
    if not own or not own.kept_by_hook:
        _say("the hook's files for this job have gone, so steps may have run unguarded")
        return 0
    findings = [finding for job in jobs for step in job.steps() for finding in step.findings]
    if not Path(own.home, "owner-told").exists():
        _tell_owner(settings, on_fault.first_fault([*findings, *filter(None, (j.stopped_by for j in jobs))]), folder)
    place = store / Path(own.kept_by_hook).name  # a job could have changed the rest of it
    store.mkdir(mode=0o700, exist_ok=True)
    is_kept = evidence.keep(Path(own.home, WHOLE_EVIDENCE), place)
    evidence.prune(store)
    if is_kept:
        _say(f"this job's evidence is kept on the runner, in {place}")
    if own.guards_all and len(jobs) == 1:  # the action tells of these itself
        told = set()
        for finding in step_scripts.unguarded(own):
            print(f"ci-matrix: {as_text(replace(finding, fix='') if finding.fix in told else finding)}")
            told.add(finding.fix)
    _remove_homes()
    return 0


def _tell_owner(settings: HookSettings, fault: Finding | None, folder: Path) -> None:
    if fault and settings.on_fault:
        try:
            outcome = on_fault.run_command(
                settings.on_fault, replace(fault, runner=facts.runner_name(os.environ)), folder
            )
        except OSError as error:
            outcome = f"could not be started: {error.strerror}"
        _say(f"the owner's command for a runner's fault {outcome}; its output is in {folder / on_fault.LOG_FILE}")


def _say(message: str) -> None:
    print(log_line(f"ci-matrix: {message}"), flush=True)
