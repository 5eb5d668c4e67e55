"""Checks the machine again after a guarded step: the wheels that it changed, and what may have made it go wrong."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import Collection, Iterator, Mapping

from ci_matrix.agent import announce, devices, file_commands
from ci_matrix.agent.baseline import Baseline, load_baseline
from ci_matrix.agent.job import JobState
from ci_matrix.agent.preflight import PreflightResult, Request, about_runner
from ci_matrix.agent.probe import installed_software, probe, probe_limit
from ci_matrix.agent.pythons import Environment, PythonUse, Wheels, find_environments
from ci_matrix.agent.wheel_fit import judge_wheels, runs_on_the_toolkit
from ci_matrix.core.findings import Finding, Level, Verdict, worst
from ci_matrix.records.record import Step
from ci_matrix.vendors.fit import judge_software

_LOG = logging.getLogger(__name__)
_SECONDS = 20  # for the tool, and again for the driver's library
_SECONDS_AFTER_A_HANG = 5  # the driver may be stuck, and the guard has just waited for it
_TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")


def remember(job: JobState, request: Request, result: PreflightResult) -> None:
    """Saves what preflight saw. Where it read no machine, nothing is checked again."""
    seen = result.observed
    if not seen.reading:
        return
    Baseline(
        runner=request.runner,
        host=seen.reading.host,
        devices=list(seen.reading.devices),
        problems=[problem for problem in (*seen.reading.problems, seen.driver.problem) if problem],
        tool_variables={name: os.environ.get(name, "") for name in _TOOL_VARIABLES},
        team_rules=list(request.team_rules),
        python_folders=dict(seen.python_folders),
        has_host_toolkit=bool(seen.toolkit) and not request.in_image,
        left_over=[each.fingerprint for each in seen.environments],
        told=[each.fingerprint for each in seen.environments if each.is_on_path],
    ).save(job)


def after_step(job: JobState, step: Step, uses: Collection[PythonUse] = ()) -> Step:
    """Returns the step with what was found, and records it. `uses` are the Pythons that it was seen to run."""
    baseline = load_baseline(job)
    if not baseline or job.stopped_by or step.verdict not in (Verdict.PASSED, Verdict.FAILED, Verdict.HUNG):
        return step
    seconds = min(probe_limit(), _SECONDS_AFTER_A_HANG if step.verdict is Verdict.HUNG else _SECONDS)
    has_gone_wrong = step.verdict is not Verdict.PASSED
    of_devices = _device_problems(baseline, seconds) if has_gone_wrong else []
    blamed = wheels_to_blame(job, baseline, uses, seconds) if has_gone_wrong else []
    of_wheels = blamed or list(_new_wheels(job, baseline, seconds))
    said = {finding.rule for finding in step.findings}  # the guard asks the tool too, for a hang's evidence
    found = [finding for finding in (*of_devices, *of_wheels) if finding.rule not in said]
    if not found:
        return step
    verdict = worst([step.verdict, *(finding.verdict for finding in found if finding.level is Level.ERROR)])
    found = found if job.preflight == "enforce" else [finding.as_warning() for finding in found]
    step = replace(step, verdict=verdict, findings=[*step.findings, *found])
    job.add_step(step)
    announce.show_after_step(found)
    return step


def judge_wheels_in_use(
    baseline: Baseline, wheels: Wheels, environ: Mapping[str, str], seconds: float
) -> list[Finding]:
    """Returns the mismatches among the wheels of a program with these variables, and of the toolkit under them."""
    if not wheels or devices.is_without_devices(baseline.reading, environ):
        return []
    host = baseline.host_for(environ, seconds)
    judged = [finding for _, finding in judge_wheels(wheels, host, baseline.team_rules, is_in_use=True)]
    if baseline.has_host_toolkit and runs_on_the_toolkit(wheels, host):
        judged.append(judge_software(installed_software(host.kind, environ=environ), host, baseline.team_rules))
    return [about_runner(finding, baseline.runner) for finding in judged if finding.verdict is Verdict.MISMATCH]


def wheels_to_blame(
    job: JobState, baseline: Baseline, uses: Collection[PythonUse] = (), seconds: float = _SECONDS
) -> list[Finding]:
    """Returns the wheels that cannot run, as warnings, unless the step that went wrong seems to have used others."""
    if job.image_on_host:
        return []
    folders = dict(baseline.python_folders)
    used = [(use.wheels(folders), use) for use in uses]
    known = [(wheels, use.environ) for wheels, use in used if wheels or use.is_tests_or_training]
    if known:
        mismatches = [f for wheels, environ in known for f in judge_wheels_in_use(baseline, wheels, environ, seconds)]
    else:  # a Python that ends at once is not seen
        found = [each for each in find_environments(os.environ, folders) if _is_the_jobs(each, baseline)]
        of_each = [judge_wheels_in_use(baseline, each.wheels, os.environ, seconds) for each in found]
        mismatches = [finding for findings in of_each for finding in findings] if all(of_each) else []
    return [finding.as_warning() for finding in dict.fromkeys(mismatches)]


def _is_the_jobs(environment: Environment, baseline: Baseline) -> bool:
    return environment.is_chosen or environment.fingerprint not in baseline.left_over


def _new_wheels(job: JobState, baseline: Baseline, seconds: float) -> Iterator[Finding]:
    """Starts no process unless an environment's wheels have changed, or there is a new Python on PATH."""
    environ, folders = _next_steps_environment(), dict(baseline.python_folders)
    if job.image_on_host or devices.is_without_devices(baseline.reading, environ):
        return
    found = [each for each in find_environments(environ, folders) if each.is_on_path or _is_the_jobs(each, baseline)]
    new = [each for each in found if each.fingerprint not in baseline.told]
    if new or folders != baseline.python_folders:
        replace(baseline, python_folders=folders, told=[*baseline.told, *(each.fingerprint for each in new)]).save(job)
    if not new:
        return
    _LOG.debug("the environments with wheels that have not been judged are %s", new)
    host = baseline.host_for(environ, seconds)
    for each in new:
        for _, finding in judge_wheels(each.wheels, host, baseline.team_rules, is_in_use=False):
            yield about_runner(finding, baseline.runner)


def _device_problems(baseline: Baseline, seconds: float) -> list[Finding]:
    """Runs the vendor's tool as preflight did, and returns what has gone wrong since then."""
    if devices.is_without_devices(baseline.reading, os.environ):
        return []
    reading = probe(baseline.host.kind, seconds, environ={**os.environ, **baseline.tool_variables})
    problems = devices.check_devices(reading, seconds, at_preflight=baseline.reading)
    return [about_runner(problem, baseline.runner) for problem in problems]


def _next_steps_environment() -> dict[str, str]:
    """The runner applies what a step wrote to GITHUB_ENV and GITHUB_PATH only once the guard has ended."""
    environ = {**os.environ, **file_commands.variables_set()}
    return {**environ, "PATH": ":".join([*file_commands.folders_added(), environ.get("PATH", "")])}
