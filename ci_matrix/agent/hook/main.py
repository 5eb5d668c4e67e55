"""What the hook does on the host, as a job starts and once it has ended.

The runner has not started the job's container by then, so only the machine is checked here. The job's software is
checked by first_step.py, at the first step that the hook's shells meet.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from ci_matrix.agent import announce, facts, step_scripts
from ci_matrix.agent.hook import evidence, on_fault
from ci_matrix.agent.hook.job_message import path_risks
from ci_matrix.agent.hook.settings import FOLDER, LAUNCHER, HookSettings, read_settings
from ci_matrix.agent.inputs import ENFORCE
from ci_matrix.agent.job import STOP_JOB, JobState, read_job
from ci_matrix.agent.preflight import Request
from ci_matrix.agent.start import run_preflight
from ci_matrix.core.escape import log_line
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.core.formats import as_text
from ci_matrix.records.record import now

_TIME_LIMIT = 300  # seconds; the runner puts none on a hook
_TEMP_IN_CONTAINER = Path("/__w/_temp")


def main(argv: list[str]) -> int:
    signal.alarm(_TIME_LIMIT)
    event, folder = argv[0], Path(argv[1])
    handle = {"started": _job_started, "completed": _job_completed}[event]
    return handle(folder, read_settings(folder), Path(os.environ["RUNNER_TEMP"]))


def _job_started(folder: Path, settings: HookSettings, temp: Path) -> int:
    request = Request(facts.runner_name(os.environ), image_on_host=True)
    outcome = run_preflight(request, settings.preflight)
    announce.show_findings(_of_the_machine(outcome.findings))
    if outcome.host and outcome.host.devices:
        host = outcome.host
        _say(f"this machine has {host.devices} x {host.model or host.kind}, on driver {host.driver or 'unknown'}")
    _tell_owner(settings, on_fault.first_fault(outcome.findings), folder)
    try:
        job = JobState(
            home=str(_make_home(folder, temp)),
            limits=settings.limits,
            stopped_by=outcome.stopped_by,
            preflight=settings.preflight,
            kind=outcome.host.kind if outcome.host else None,
            kept_by_hook=str(folder / evidence.STORE / _name_of_job()),
        )
        job.save()
        if on_fault.first_fault(outcome.findings):
            Path(job.home, "owner-told").touch()
        _guard_steps(job, folder.parent)
    except Exception as error:  # preflight's decision holds all the same
        _say(f"this job is not guarded, since the runner's hook could not prepare RUNNER_TEMP: {error}")
    return STOP_JOB if outcome.stopped_by else 0


def _of_the_machine(findings: Sequence[Finding]) -> list[Finding]:
    """What cannot be told is the owner's to mend, so it stays in the log and is no annotation on every job."""
    known = [finding for finding in findings if finding.rule not in ("unknown-software", "untracked-runner")]
    return [replace(f, level=Level.NOTE) if f.verdict is Verdict.UNKNOWN else f for f in known]


def _name_of_job() -> str:
    words = (os.environ.get(f"GITHUB_{name}", "") for name in ("REPOSITORY", "RUN_ID", "JOB"))
    return re.sub(r"[^\w.-]", "-", "-".join([f"{now():%Y%m%dT%H%M%SZ}", *words]), flags=re.ASCII)[:200]


def _make_home(folder: Path, temp: Path) -> Path:
    """Lays out the job's folder as setup.sh does. Folders made now are the runner's, who can later empty them."""
    home = temp / FOLDER
    shutil.rmtree(home, ignore_errors=True)
    if home.exists():  # with what an earlier job's container wrote as root
        home = Path(tempfile.mkdtemp(prefix=f"{FOLDER}-", dir=temp))
        home.chmod(0o755)
    shutil.copytree(folder / "lib", home / "lib", symlinks=True)
    for name in ("guarded-shells", "inputs", "seen", "running", "steps"):
        (home / name).mkdir()
    (home / "seen").chmod(0o1777)  # so that a container's user who can write nothing else can say that
    (home / "guards-all").touch()
    # On the host, the runner takes any `bash` on PATH for its default shell.
    for shell in filter(shutil.which, ("sh", "bash")):
        shutil.copyfile(folder / LAUNCHER, home / "guarded-shells" / shell)
        (home / "guarded-shells" / shell).chmod(0o755)
    return home


def _guard_steps(job: JobState, runner: Path) -> None:
    stops_hangs = job.limits.get("on-hang") == "stop"
    only_warns = not stops_hangs and job.preflight != ENFORCE  # and so has promised to change no job
    risks = path_risks(runner, Path(job.home).parents[1] / "_actions")
    risk = next((risk for risk in risks if risk.is_sure or only_warns), None)
    if risk:
        _say(
            f"this job is not guarded, since {risk.cause}. In a container, the runner would drop that PATH if the "
            "hook added to it. The action, with `guard-steps: all`, can guard the job."
        )
        Path(job.home, "guards-all").unlink()
        return
    subprocess.run([job.shells_folder / "sh", "-c", ":"], check=True)  # else every step would fail, as on `noexec`
    in_container = _TEMP_IN_CONTAINER / job.shells_folder.relative_to(Path(job.home).parent)
    with Path(os.environ["GITHUB_PATH"]).open("ab") as additions:
        additions.write(os.fsencode(f"\n{job.shells_folder}\n{in_container}\n"))
    action = "stopped" if stops_hangs else "reported"
    _say(f"this runner's hook guards `run:` steps in bash or sh; one that hangs is {action}")


def _job_completed(folder: Path, settings: HookSettings, temp: Path) -> int:
    jobs = _jobs_since_start(temp)
    own, store = jobs[0] if jobs else None, folder / evidence.STORE
    if not own or not own.kept_by_hook:
        _say("the hook's files are not in RUNNER_TEMP, so steps may have run unguarded")
        return 0
    findings = [finding for job in jobs for step in job.steps() for finding in step.findings]
    if not Path(own.home, "owner-told").exists():
        _tell_owner(settings, on_fault.first_fault([*findings, *filter(None, (j.stopped_by for j in jobs))]), folder)
    place = store / Path(own.kept_by_hook).name  # a job could have changed the rest of it
    store.mkdir(mode=0o700, exist_ok=True)
    kept = [evidence.keep(job.artifact_folder / "evidence", place if job is own else place / "action") for job in jobs]
    evidence.prune(store)
    if any(kept):
        _say(f"this job's evidence is kept on the runner, in {place}")
    if own.guards_all and len(jobs) == 1:  # the action tells of these itself
        for finding in step_scripts.unguarded(own):
            print(f"ci-matrix: {as_text(replace(finding, fix=''))}")
    return 0


def _jobs_since_start(temp: Path) -> list[JobState]:
    """Gives the hook's own state, and then the action's if the job used it. Older folders are an earlier job's."""
    homes = sorted((path.parent for path in temp.glob("ci-matrix*/guarded-shells")), key=_made_at)
    while any(home.name.startswith(FOLDER) for home in homes[1:]):
        del homes[0]
    return [job for job in map(read_job, homes) if job]


def _made_at(home: Path) -> int:
    return (home / "guarded-shells").stat().st_mtime_ns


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
