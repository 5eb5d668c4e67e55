"""Handles the three moments at which the hook sees a job: its start, its first step, and its end.

At the start, the runner has not made the job's container yet, so only the machine is checked. The job's software is
checked at the first step that the hook's shells meet, where the container can be seen from inside.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import stat
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ci_matrix.agent import docker, steps, workflow_commands
from ci_matrix.agent.hook.install import HookSettings, read_settings
from ci_matrix.agent.hook.way_in import TEMP_IN_CONTAINER, put_shells_in_reach, read_job_message
from ci_matrix.agent.job import (
    HOME_VARIABLE,
    STOP_JOB,
    WHOLE_EVIDENCE,
    JobState,
    add_program,
    current_job,
    hook_home,
    read_job,
    runner_temp,
)
from ci_matrix.agent.preflight import PreflightResult, Request, run_preflight
from ci_matrix.agent.probe import runner_name
from ci_matrix.agent.recheck import save_baseline
from ci_matrix.agent.record import now
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.vendors.model import Needs
from ci_matrix.vendors.registry import VENDORS, software_of_image

_HOOK_SECONDS = 900  # the runner puts no limit on a hook
_OWNER_TOLD = "owner-told"  # is in the job's home once the owner's command has been run
_ON_FAULT_LOG = "on-fault.log"
_ON_FAULT_SECONDS = 60.0
_STORE = "evidence"  # in the hook's folder, with a folder for each job
_STORE_BYTES, _JOB_BYTES = 200_000_000, 20_000_000
_MOST_JOBS, _MOST_FILES = 100, 2_000


def main(argv: list[str]) -> int:
    """Handles `started FOLDER` or `completed FOLDER`, and returns STOP_JOB if the job must not go on."""
    signal.alarm(_HOOK_SECONDS)
    event, folder = argv[0], Path(argv[1])
    handle = {"started": _job_started, "completed": _job_completed}[event]
    return handle(folder, read_settings(folder))


def _say(message: str) -> None:
    print(log_line(f"ci-matrix: {message}"), flush=True)


# --- The job's start ---


def _job_started(folder: Path, settings: HookSettings) -> int:
    """Checks the machine, and prepares the job's home so that its steps are guarded."""
    result = run_preflight(Request(runner_name(os.environ), image_on_host=True), settings.preflight)
    fault = _first_fault(result.findings)
    deferred = None
    if result.stopped_by and _may_hide_devices(result, folder.parent):
        deferred, result = result.stopped_by, result.as_warnings()
    workflow_commands.show_findings(_about_the_machine(result.findings))
    host = result.host
    if host and host.devices:
        _say(f"this machine has {host.devices} x {host.model or host.kind}, on driver {host.driver or 'unknown'}")
    if result.healthy_host:
        print(workflow_commands.host_line(result.healthy_host), flush=True)
    _tell_owner(settings, fault, folder)
    try:
        job = JobState(
            home=str(_make_home(folder)),
            limits=settings.limits,
            stopped_by=result.stopped_by,
            stops_unless_hidden=deferred,
            preflight=settings.preflight,
            kind=host.kind if host else None,
            kept_by_hook=str(folder / _STORE / _evidence_name()),
        )
        job.save()
        if fault:
            Path(job.home, _OWNER_TOLD).touch()
        _guard_steps(job, folder.parent)
    except Exception as error:  # preflight's decision holds all the same
        _say(f"this job is not guarded, since the runner's hook could not prepare its folder: {error}")
    return STOP_JOB if result.stopped_by else 0


def _may_hide_devices(result: PreflightResult, runner: Path) -> bool:
    """Says whether the job names a variable that can hide its devices. Only a step sees the value."""
    if not result.host:
        return False
    return not read_job_message(runner).names.isdisjoint(VENDORS[result.host.kind].rules.hidden_by)


def _about_the_machine(findings: Sequence[Finding]) -> list[Finding]:
    """Returns the findings to show at a job's start.

    What cannot be told is the owner's to mend, so it becomes a note, and is no annotation on every job.
    """
    shown = [finding for finding in findings if finding.rule not in ("unknown-software", "untracked-runner")]
    return [replace(each, level=Level.NOTE) if each.verdict is Verdict.UNKNOWN else each for each in shown]


def _evidence_name() -> str:
    """Names the folder that will keep this job's evidence, by its time, repository, run and job."""
    words = (os.environ.get(f"GITHUB_{name}", "") for name in ("REPOSITORY", "RUN_ID", "JOB"))
    return re.sub(r"[^\w.-]", "-", "-".join([f"{now():%Y%m%dT%H%M%SZ}", *words]), flags=re.ASCII)[:200]


def _make_home(folder: Path) -> Path:
    """Lays out the job's home as setup.sh does. Folders made now are the runner's, who can later empty them."""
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
    """Lists the hook's home of this job, and then the action's."""
    return [hook_home(), Path(f"{runner_temp()}-ci-matrix")]


def _remove_homes() -> None:
    """Removes both homes. What a container has left as root is moved aside, until the next container hands it back."""
    for home in _homes():
        for each in (home, *home.parent.glob(f"{home.name}.old-*")):
            shutil.rmtree(each, ignore_errors=True)
        if home.exists():
            home.rename(f"{home}.old-{os.urandom(4).hex()}")


def _guard_steps(job: JobState, runner: Path) -> None:
    """Lets the job's steps find the hook's shells, and says whether that has worked."""
    obstacle = put_shells_in_reach(Path(job.home), read_job_message(runner))
    if obstacle:
        _say(f"the runner's hook does not guard this job, since {obstacle}. The action can.")
        Path(job.home, "guards-all").unlink()
        return
    action = "stopped" if job.limits.get("on-hang") == "stop" else "reported"
    _say(f"this runner's hook guards `run:` steps in bash or sh; one that hangs is {action}")


# --- The first step ---


def first_step(argv: list[str]) -> int:
    """Checks the job's software. It prints nothing for a job that fits, whose output must be as without the hook."""
    job = current_job()
    if not job or job.stopped_by or os.environ.get(HOME_VARIABLE):  # the action has checked, as the job wants it
        return 0
    request = _request_of_this_step()
    result = run_preflight(request, job.preflight)
    findings = []
    if not (job.kind and VENDORS[job.kind].rules.hiding_variable(os.environ)):
        findings = [job.stops_unless_hidden] if job.stops_unless_hidden else []
        findings += _about_the_software(result)
    workflow_commands.show_findings(findings)
    stopped_by = PreflightResult(findings).stopped_by
    # A job that was given no devices must not be told, after a failed step, that they are missing.
    kind = result.host.kind if result.host and result.verdict is not Verdict.RUNNER_FAULT else None
    replace(job, stopped_by=stopped_by, kind=kind).save()
    save_baseline(job, request, result)
    return STOP_JOB if stopped_by else 0


def _request_of_this_step() -> Request:
    """Asks for the software of the container that this step runs in, or else for that of the host."""
    in_container = os.environ.get("RUNNER_TEMP") == str(TEMP_IN_CONTAINER)
    container_id = docker.own_container() if in_container else None
    image = docker.container_image(container_id)[0] if container_id else None
    return Request(runner_name(os.environ), Needs(software_of_image(image) if image else None), image, in_container)


def _about_the_software(result: PreflightResult) -> list[Finding]:
    """Returns the warnings and mismatches that the job's start could not know of.

    Those of the devices are left out: a job that hides them, or cannot reach them, may need none.
    """
    problems = result.reading.problems if result.reading else ()
    rules_of_devices = {"memory-held", "devices", *(problem.rule for problem in problems)}
    return [
        finding
        for finding in result.findings
        if finding.verdict in (Verdict.WARN, Verdict.MISMATCH) and finding.rule not in rules_of_devices
    ]


# --- The job's end ---


def _job_completed(folder: Path, settings: HookSettings) -> int:
    """Tells the owner of a fault, keeps the job's evidence, names its unguarded steps, and removes its homes."""
    jobs = [job for job in map(read_job, _homes()) if job]
    own = jobs[0] if jobs else None
    if not own or not own.kept_by_hook:
        _say("the hook's files for this job have gone, so steps may have run unguarded")
        return 0
    if not Path(own.home, _OWNER_TOLD).exists():
        of_steps = [finding for job in jobs for step in job.steps() for finding in step.findings]
        of_preflight = [job.stopped_by for job in jobs if job.stopped_by]
        _tell_owner(settings, _first_fault([*of_steps, *of_preflight]), folder)
    store = folder / _STORE
    place = store / Path(own.kept_by_hook).name  # a job could have changed the rest of it
    store.mkdir(mode=0o700, exist_ok=True)
    is_kept = keep_evidence(Path(own.home, WHOLE_EVIDENCE), place)
    prune_evidence(store)
    if is_kept:
        _say(f"this job's evidence is kept on the runner, in {place}")
    if own.guards_all and len(jobs) == 1:  # the action tells of these itself
        steps.show_unguarded_steps(own)
    _remove_homes()
    return 0


def keep_evidence(source: Path, place: Path) -> bool:
    """Copies a job's evidence within a bound, its smallest files first, and says whether there was any."""
    room = _JOB_BYTES
    for size, path in sorted(_plain_files(source))[:_MOST_FILES]:
        if size > room:
            break
        room -= size
        copy = place / path.relative_to(source)
        with contextlib.suppress(OSError), path.open("rb") as file:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(file.read(size))
    return place.exists()


def prune_evidence(store: Path) -> None:
    """Removes the oldest jobs' folders, whose names begin with their time, until the rest are within the bounds."""
    total = 0
    for number, folder in enumerate(sorted(store.glob("*"), reverse=True), 1):
        total += sum(size for size, _ in _plain_files(folder))
        if total > _STORE_BYTES or number > _MOST_JOBS:
            shutil.rmtree(folder, ignore_errors=True)


def _plain_files(folder: Path) -> Iterator[tuple[int, Path]]:
    """Yields each file below a folder with its size. A job could have put anything there, so no link is followed."""
    if folder.is_symlink() or folder.parent.is_symlink():
        return
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode):
                    yield status.st_size, path


# --- The owner's command for a fault ---


def _first_fault(findings: Iterable[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.verdict is Verdict.RUNNER_FAULT), None)


def _tell_owner(settings: HookSettings, fault: Finding | None, folder: Path) -> None:
    """Runs the owner's command if there is one and a fault, and says how it ended."""
    if not fault or not settings.on_fault:
        return
    try:
        outcome = run_owners_command(settings.on_fault, replace(fault, runner=runner_name(os.environ)), folder)
    except OSError as error:
        outcome = f"could not be started: {error.strerror}"
    _say(f"the owner's command for a runner's fault {outcome}; its output is in {folder / _ON_FAULT_LOG}")


def run_owners_command(command: str, fault: Finding, folder: Path) -> str:
    """Runs a command with the fault on its stdin, and returns its outcome in words.

    Its output is the owner's, and so goes to a file and not to the job's log.
    """
    # The runner ends every process that has this variable once the job is over.
    environ = {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}
    with (folder / _ON_FAULT_LOG).open("wb") as log:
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
        process.communicate(json.dumps(fault.to_json()).encode() + b"\n", _ON_FAULT_SECONDS)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()
        return f"was stopped after {_ON_FAULT_SECONDS:.0f} seconds"
    return f"exited with {process.returncode}"
