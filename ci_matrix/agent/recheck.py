"""Checks the machine again after a guarded step: the wheels that it installed, and what may have made it go wrong.

`Baseline` is read back by `deserialize`, so its annotations are spelt as Python 3.8 can evaluate them.
"""

import contextlib
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Collection, Dict, Iterator, List, Mapping, Optional

from ci_matrix.agent import devices, workflow_commands
from ci_matrix.agent.job import JobState, read_state, write_state
from ci_matrix.agent.preflight import PreflightResult, Request, about_runner
from ci_matrix.agent.probe import ask_driver, installed_software, probe, probe_limit, runner_name
from ci_matrix.agent.pythons import Environment, PythonUse, Wheels, find_environments, judge_wheels, uses_the_toolkit
from ci_matrix.agent.record import Step
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host, Reading, TeamRule

_LOG = logging.getLogger(__name__)
_BASELINE_FILE = "machine.json"
_SECONDS = 20  # for the tool, and again for the driver's library
_SECONDS_AFTER_A_HANG = 10  # the driver may be stuck, and the guard has just waited for it
_TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass(frozen=True)
class Baseline:
    """Holds what preflight saw of the machine, for the checks in and after each step."""

    runner: str
    reading: Reading  # with the driver's problem among the tool's
    tool_variables: Dict[str, str] = field(default_factory=dict)  # a step's own could make the tool fail
    team_rules: List[TeamRule] = field(default_factory=list)
    python_folders: Dict[str, List[str]] = field(default_factory=dict)
    has_host_toolkit: bool = False  # the job declared none and has no image, so the one that was found may be used
    left_over: List[str] = field(default_factory=list)  # the fingerprints of the environments from before the job
    reported: List[str] = field(default_factory=list)  # and of those whose wheels the job has been told of

    def host_for(self, environ: Mapping[str, str], seconds: float) -> Host:
        """Describes the machine as a program with these variables finds it, which may be with forward compatibility."""
        answer = ask_driver(self.reading, environ, seconds)
        return replace(devices.visible_host(self.reading, environ, answer), driver_supports=answer.supports)

    def save(self, job: JobState) -> None:
        with contextlib.suppress(BadInputError):
            write_state(Path(job.home, _BASELINE_FILE), self)


def save_baseline(job: JobState, request: Request, result: PreflightResult) -> None:
    """Saves what preflight saw. Where it read no machine, nothing is saved, and so nothing is checked again."""
    seen = result.observed
    if not seen.reading:
        return
    problems = tuple(problem for problem in (*seen.reading.problems, seen.driver.problem) if problem)
    Baseline(
        runner=request.runner,
        reading=replace(seen.reading, problems=problems),
        tool_variables={name: os.environ.get(name, "") for name in _TOOL_VARIABLES},
        team_rules=list(request.team_rules),
        python_folders=dict(seen.python_folders),
        has_host_toolkit=bool(seen.toolkit) and not request.in_image,
        left_over=[each.fingerprint for each in seen.environments],
        reported=[each.fingerprint for each in seen.environments if each.is_on_path],
    ).save(job)


def load_baseline(job: JobState) -> Optional[Baseline]:
    """Returns what preflight saw, or None where it read no machine."""
    return read_state(Path(job.home, _BASELINE_FILE), Baseline)


def baseline_now() -> Optional[Baseline]:
    """Asks the vendor's tool how the machine is, for a guard outside a job, where no preflight has."""
    reading = probe(None, _SECONDS_AFTER_A_HANG)
    return Baseline(runner_name(os.environ), reading) if reading and reading.devices else None


def check_again(job: JobState, step: Step, uses: Collection[PythonUse] = ()) -> Step:
    """Checks the machine, and returns the step with what was found, which it also records and prints.

    `uses` are the Pythons that the step was seen to run.
    """
    baseline = load_baseline(job)
    has_hung = step.verdict in (Verdict.HUNG, Verdict.RUNNER_FAULT)  # the second, if its stop left something behind
    if not baseline or job.stopped_by or not (has_hung or step.verdict in (Verdict.PASSED, Verdict.FAILED)):
        return step
    seconds = min(probe_limit(), _SECONDS_AFTER_A_HANG if has_hung else _SECONDS)
    of_devices, of_wheels = [], []
    if step.verdict is not Verdict.PASSED:
        of_devices = device_problems(baseline, seconds)
        of_wheels = wheels_to_blame(job, baseline, uses, seconds)
    found = [*of_devices, *(of_wheels or _judge_new_wheels(job, baseline, seconds))]
    if not found:
        return step
    verdict = worst([step.verdict, *(finding.verdict for finding in found if finding.level is Level.ERROR)])
    if job.preflight != "enforce":
        found = [finding.as_warning() for finding in found]
    step = replace(step, verdict=verdict, findings=[*step.findings, *found])
    job.add_step(step)
    workflow_commands.show_step_findings(found)
    return step


def device_problems(baseline: Baseline, seconds: float) -> List[Finding]:
    """Runs the vendor's tool as preflight did, and returns what has gone wrong since then."""
    if devices.is_without_devices(baseline.reading, os.environ):
        return []
    reading = probe(baseline.reading.host.kind, seconds, environ={**os.environ, **baseline.tool_variables})
    problems = devices.check_devices(baseline.reading, reading, seconds)
    return [about_runner(problem, baseline.runner) for problem in problems]


def wheels_to_blame(
    job: JobState, baseline: Baseline, uses: Collection[PythonUse] = (), seconds: float = _SECONDS
) -> List[Finding]:
    """Returns the wheels that cannot run, as warnings, unless the step that went wrong seems to have used others."""
    if job.image_on_host:
        return []
    folders = dict(baseline.python_folders)
    used = [(use.wheels(folders), use) for use in uses]
    judged = [
        judge_wheels_in_use(baseline, wheels, use.environ, seconds)
        for wheels, use in used
        if wheels or use.is_tests_or_training
    ]
    if not judged:  # a Python that ends at once is not seen, so it may have been any of the job's
        found = [each for each in find_environments(os.environ, folders) if _is_the_jobs(each, baseline)]
        judged = [judge_wheels_in_use(baseline, each.wheels, os.environ, seconds) for each in found]
        if not all(judged):
            return []
    mismatches = dict.fromkeys(finding for findings in judged for finding in findings)
    return [finding.as_warning() for finding in mismatches]


def judge_wheels_in_use(
    baseline: Baseline, wheels: Wheels, environ: Mapping[str, str], seconds: float
) -> List[Finding]:
    """Returns the mismatches among the wheels of a program with these variables, and of the toolkit under them."""
    if not wheels or devices.is_without_devices(baseline.reading, environ):
        return []
    host = baseline.host_for(environ, seconds)
    judged = [finding for _, finding in judge_wheels(wheels, host, baseline.team_rules, is_in_use=True)]
    if baseline.has_host_toolkit and uses_the_toolkit(wheels, host):
        judged.append(judge_software(installed_software(host.kind, environ=environ), host, baseline.team_rules))
    return [about_runner(finding, baseline.runner) for finding in judged if finding.verdict is Verdict.MISMATCH]


def _judge_new_wheels(job: JobState, baseline: Baseline, seconds: float) -> Iterator[Finding]:
    """Yields the findings on each environment that the job has not been told of, and notes that it now has.

    It starts no process unless an environment's wheels have changed, or there is a new Python on PATH.
    """
    environ, folders = workflow_commands.next_steps_environment(), dict(baseline.python_folders)
    if job.image_on_host or devices.is_without_devices(baseline.reading, environ):
        return
    found = [each for each in find_environments(environ, folders) if each.is_on_path or _is_the_jobs(each, baseline)]
    new = [each for each in found if each.fingerprint not in baseline.reported]
    if new or folders != baseline.python_folders:
        reported = [*baseline.reported, *(each.fingerprint for each in new)]
        replace(baseline, python_folders=folders, reported=reported).save(job)
    if not new:
        return
    _LOG.debug("the environments with wheels that have not been judged are %s", new)
    host = baseline.host_for(environ, seconds)
    for each in new:
        for _, finding in judge_wheels(each.wheels, host, baseline.team_rules, is_in_use=False):
            yield about_runner(finding, baseline.runner)


def _is_the_jobs(environment: Environment, baseline: Baseline) -> bool:
    """Says whether the job chose or made an environment, which is then not just one that an earlier job left."""
    return environment.is_chosen or environment.fingerprint not in baseline.left_over
