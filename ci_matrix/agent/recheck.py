"""Checks the machine again after a guarded step: the wheels that the step changed, and the devices if it went wrong.

Annotations are spelt as Python 3.8 can evaluate them, for `deserialize`.
"""

import contextlib
import json
import logging
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Dict, Iterator, List, Mapping, Optional

from ci_matrix.agent import announce, devices, file_commands
from ci_matrix.agent.job import JobState
from ci_matrix.agent.preflight import PreflightResult, Request, about_runner
from ci_matrix.agent.probe import ask_driver, probe, probe_limit
from ci_matrix.agent.pythons import Environment, find_environments
from ci_matrix.agent.wheel_fit import judge_wheels
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.records.record import Step
from ci_matrix.records.serialization import deserialize, serialize
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.reading import Device, Reading

_LOG = logging.getLogger(__name__)
_FILE = "machine.json"
_SECONDS = 20  # for the tool, and again for the driver's library
_SECONDS_AFTER_A_HANG = 5  # the guard may have stopped the step just before GitHub's own limit
_TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass(frozen=True)
class Baseline:
    """What preflight saw of the machine, and which wheels have been judged since."""

    runner: str
    host: Host
    taken_at: float = 0
    devices: List[Device] = field(default_factory=list)
    problems: List[str] = field(default_factory=list)  # their messages
    tool_variables: Dict[str, str] = field(default_factory=dict)  # a step's own could make the tool fail
    team_rules: List[TeamRule] = field(default_factory=list)
    in_image: bool = False
    python_folders: Dict[str, List[str]] = field(default_factory=dict)
    judged: List[str] = field(default_factory=list)

    @property
    def reading(self) -> Reading:
        return Reading(self.host, tuple(self.devices))

    def predates(self, environment: Environment) -> bool:
        """Says whether this job installed one of the environment's wheels."""
        return any(wheel.installed_at >= self.taken_at for wheel in environment.wheels)


def remember(job: JobState, request: Request, result: PreflightResult) -> None:
    """Is called once preflight has ended. Where that read no machine, nothing is checked again."""
    seen = result.observed
    if not seen.reading:
        return
    baseline = Baseline(
        runner=request.runner,
        host=seen.reading.host,
        taken_at=Path(job.home).stat().st_mtime,  # by the clock that dates files, which lags behind time.time()
        devices=list(seen.reading.devices),
        problems=[problem.message for problem in (*seen.reading.problems, seen.driver.problem) if problem],
        tool_variables={name: os.environ.get(name, "") for name in _TOOL_VARIABLES},
        team_rules=list(request.team_rules),
        in_image=request.in_image,
        python_folders=dict(seen.python_folders),
        judged=[_fingerprint(environment) for environment in seen.environments],
    )
    _save(job, baseline)


def after_step(job: JobState, step: Step) -> Step:
    """Gives the step with what was found, and records it. A passed step that has stopped the job gets exit code 1."""
    baseline = _load(job)
    if not baseline or job.stopped_by or step.verdict not in (Verdict.PASSED, Verdict.FAILED, Verdict.HUNG):
        return step
    seconds = min(probe_limit(), _SECONDS_AFTER_A_HANG if step.verdict is Verdict.HUNG else _SECONDS)
    of_wheels = [] if job.image_on_host else list(_check_wheels(job, baseline, seconds))
    of_devices = [] if step.verdict is Verdict.PASSED else list(_check_devices(baseline, seconds))
    said = {finding.rule for finding in step.findings}  # the guard asks the tool too, for a hang's evidence
    found = [
        about_runner(finding, baseline.runner) for finding in (*of_devices, *of_wheels) if finding.rule not in said
    ]
    if not found:
        return step
    errors = [finding for finding in found if finding.level is Level.ERROR]
    if job.preflight != "enforce":
        found = [replace(finding, level=Level.WARNING) if finding in errors else finding for finding in found]
    elif any(finding.level is Level.ERROR for finding in of_wheels):
        job.stop(errors[0])
        step = replace(step, exit_code=step.exit_code or 1)
    # A step that passed and did not stop the job has passed, whatever was found.
    verdict = worst([step.verdict, *(error.verdict for error in errors if step.exit_code)])
    step = replace(step, verdict=verdict, findings=[*step.findings, *found])
    job.add_step(step)
    _announce([finding for finding in found if finding.level is not Level.NOTE])
    return step


def _check_wheels(job: JobState, baseline: Baseline, seconds: float) -> Iterator[Finding]:
    """Starts no process unless an environment's wheels have changed, or there is a new Python on PATH."""
    environ, folders = _next_steps_environment(), dict(baseline.python_folders)
    changed = [
        each
        for each in find_environments(environ, folders)
        if _fingerprint(each) not in baseline.judged and (each.is_on_path or baseline.predates(each))
    ]
    if changed or folders != baseline.python_folders:
        _save(job, replace(baseline, python_folders=folders, judged=[*baseline.judged, *map(_fingerprint, changed)]))
    if not changed:
        return
    _LOG.debug("the environments with wheels that have not been judged are %s", changed)
    host = _host_for_wheels(baseline, environ, seconds)
    for each in changed:
        is_the_jobs = baseline.predates(each) or baseline.in_image or each.is_chosen
        yield from (finding for _, finding in judge_wheels(each.wheels, host, baseline.team_rules, is_the_jobs))


def _host_for_wheels(baseline: Baseline, environ: Mapping[str, str], seconds: float) -> Host:
    """The driver is asked afresh, since the step may have installed forward compatibility beside the wheel."""
    answer = ask_driver(baseline.reading, environ, seconds)
    return replace(devices.visible_host(baseline.reading, environ, answer), driver_supports=answer.supports)


def _check_devices(baseline: Baseline, seconds: float) -> Iterator[Finding]:
    """Gives only what has gone wrong since preflight."""
    reading = probe(baseline.host.kind, seconds, environ={**os.environ, **baseline.tool_variables})
    if not reading or reading.host.kind != baseline.host.kind:
        return
    if reading.timed_out:  # this limit is shorter than preflight's, so it proves nothing
        yield reading.problems[0].with_verdict(Verdict.WARN, fix="read dmesg on the host, whose driver may be stuck")
        return
    answer = ask_driver(reading, os.environ, seconds)
    environ = {**os.environ, **(answer.variables or {})}
    new = replace(reading, problems=tuple(p for p in reading.problems if p.message not in baseline.problems))
    problems = [*devices.visible_problems(new, environ, answer), *_gone(baseline, reading, environ)]
    if answer.problem and answer.problem.message not in baseline.problems:
        problems.append(answer.problem.with_verdict(Verdict.WARN) if answer.timed_out else answer.problem)
    for problem in problems:
        if problem.verdict not in (Verdict.OK, Verdict.UNKNOWN):
            yield replace(problem, message=f"since preflight, {problem.message}")


def _gone(baseline: Baseline, reading: Reading, environ: Mapping[str, str]) -> Iterator[Finding]:
    if not 0 < len(reading.devices) < len(baseline.devices):  # with none listed, the tool's own problem says why
        return
    present = {device.uuid or device.index for device in reading.devices}
    gone = [device.index for device in baseline.devices if (device.uuid or device.index) not in present]
    message = f"device {', '.join(gone)} has gone: {len(reading.devices)} of {len(baseline.devices)} are left"
    fix = "take the runner out of service, and read dmesg on the host"
    fault = Finding.of("device-missing", Verdict.RUNNER_FAULT, message, fix)
    selection = devices.selection_of(baseline.reading, environ)
    is_seen = any(devices.is_visible(index, baseline.reading, environ) for index in gone)
    yield devices.spared(fault, selection) if selection and not is_seen else fault


def _next_steps_environment() -> Dict[str, str]:
    """The runner applies what a step wrote to GITHUB_ENV and GITHUB_PATH only once the guard has ended."""
    environ = {**os.environ, **file_commands.variables_set()}
    return {**environ, "PATH": ":".join([*file_commands.folders_added(), environ.get("PATH", "")])}


def _fingerprint(environment: Environment) -> str:
    wheels = (f"{wheel} {wheel.software} {wheel.folder} {wheel.installed_at}" for wheel in environment.wheels)
    return ", ".join(wheels)


def _announce(findings: List[Finding]) -> None:
    """The command's standard output may be going to a file or a pipe, so this goes to the other stream."""
    if not findings:
        return
    announce.add_summary("\n".join(["### Checked after a step", "", *announce.summary_lines(findings), ""]))
    with contextlib.suppress(OSError), contextlib.redirect_stdout(sys.stderr):
        print()  # the step may have ended within a line
        announce.show_findings(findings)


def _save(job: JobState, baseline: Baseline) -> None:
    with contextlib.suppress(BadInputError):
        write_all({Path(job.home, _FILE): json.dumps(serialize(baseline)).encode()})


def _load(job: JobState) -> Optional[Baseline]:
    with contextlib.suppress(OSError, ValueError):
        return deserialize(Baseline, json.loads(Path(job.home, _FILE).read_bytes()))
    return None
