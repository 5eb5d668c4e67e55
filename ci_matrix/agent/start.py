"""Starts a job that uses the action: reads its inputs, runs preflight, and saves the job's state and first record.

launcher.sh calls this from the action's step or, in an image without Python, from the first step that has one.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Callable, Mapping, TypeVar
from urllib.parse import urlsplit

from ci_matrix import __version__
from ci_matrix.agent import docker, workflow_commands
from ci_matrix.agent.job import (
    STOP_JOB,
    JobState,
    add_bash_env,
    job_facts,
    job_home,
    read_job,
    runner_temp,
    save_own_bash_env,
)
from ci_matrix.agent.preflight import (
    ENFORCE,
    OFF,
    WARN,
    PreflightResult,
    Request,
    TrackedHost,
    declared_software,
    run_preflight,
)
from ci_matrix.agent.probe import node_name, runner_name
from ci_matrix.agent.pythons import python_facts
from ci_matrix.agent.recheck import save_baseline
from ci_matrix.agent.record import PREFLIGHT, DeviceFacts, JobFacts, Record, artifact_name, now
from ci_matrix.core.errors import BadInputError, InvalidValueError, Problem
from ci_matrix.core.escape import markdown_code, workflow_command
from ci_matrix.core.findings import Verdict
from ci_matrix.core.limits import LIMITS
from ci_matrix.core.serialization import deserialize
from ci_matrix.core.versions import Bound
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import parse_software, software_of_image

T = TypeVar("T")

_NOT_ENTERPRISE = re.compile(r"github\.com|.+\.ghe\.com|(?:.+\.)?localhost|127\.0\.0\.1")
_NO_UPLOADS = (
    "upload-artifact refuses GitHub Enterprise Server, so no run record, evidence or profile is uploaded; "
    "a hang's stacks are in this log"
)


def main(argv: list[str]) -> int:
    """Starts the job, and returns STOP_JOB if it must not go on.

    The argument says which step this is: `action`, a later `step`, or `finish`.
    """
    started, home, (caller,) = now(), job_home(), argv
    assert home

    def set_outputs(**outputs: object) -> None:
        if caller == "action":  # else they would be another step's
            workflow_commands.set_outputs(outputs)

    environ = {**os.environ, **{path.name: os.fsdecode(path.read_bytes()) for path in (home / "inputs").iterdir()}}
    container_id = environ.get("CI_MATRIX_CONTAINER_ID")
    image, digest = docker.container_image(container_id) if container_id else (None, None)
    try:
        request, job, facts = _read_inputs(environ, home, image)
    except BadInputError as error:
        for problem in error.problems:
            print(workflow_command("error", str(problem), title="ci-matrix: bad input"))
        set_outputs(verdict=Verdict.UNKNOWN)
        return STOP_JOB
    if caller == "finish" and job.preflight == ENFORCE:  # there is nothing left to stop
        job = replace(job, preflight=WARN)

    result = run_preflight(request, job.preflight)
    workflow_commands.show_findings(result.findings)
    if result.healthy_host:
        print(workflow_commands.host_line(result.healthy_host, result.software))
    set_outputs(verdict=result.verdict)

    earlier = read_job(home)  # the job may have used the action before
    job = replace(
        job,
        stopped_by=result.stopped_by,
        kind=result.host.kind if result.host else None,
        deadline=_deadline(facts.timeout_minutes, started.timestamp()),
        temp_name=earlier.temp_name if earlier else _unused_temp_name(job.nonce),
    )
    record = _first_record(request, result, job, facts, started, digest)
    workflow_commands.add_summary(_preflight_summary(record, is_stopped=bool(job.stopped_by)))
    if not job.stopped_by and caller != "finish":
        workflow_commands.add_summary(_guarding_summary(job))
    if not job.can_upload and not earlier:
        print(f"ci-matrix: {_NO_UPLOADS}")

    try:
        job.save()
        job.save_record(record)
        save_baseline(job, request, result)
        _reach_bash_steps(job)
    except BadInputError as error:
        workflow_commands.warn(f"There will be no run record: {error}")
    else:
        if not is_enterprise_server(os.environ):  # this upload is the action's own, whatever the job has pinned
            set_outputs(artifact=artifact_name(record, job.nonce), path=job.artifact_folder)
    return STOP_JOB if job.stopped_by else 0


# --- The action's inputs ---


def _read_inputs(
    environ: Mapping[str, str], home: Path, container_image: str | None
) -> tuple[Request, JobState, JobFacts]:
    """Returns what the inputs ask of preflight, of later steps and of the record.

    It raises for all bad inputs at once. To go on with a default limit instead could kill a healthy run.
    """
    problems = []

    def read(name: str, parse: Callable[[str], T]) -> T | None:
        text = environ.get(f"CI_MATRIX_INPUT_{name.upper().replace('-', '_')}", "")
        if not text.strip():
            return None
        try:
            return parse(text if name == "progress" else text.strip())
        except ValueError as error:
            problems.append(Problem.from_error(error, f"the action's input {name}"))
            return None

    # action.yml and setup.sh act on these two, and cannot tell of a misspelling.
    read("finish", _one_of("false", "true"))
    read("guard-steps", _one_of("all", "named"))
    unplanned = Request(runner_name(environ)), JobState(str(home), can_upload=not is_enterprise_server(environ))
    request, job = read("plan", functools.partial(_with_plan, *unplanned)) or unplanned
    image = read("image", str) or (None if job.image_on_host else container_image)
    software = declared_software(read("software", parse_software), software_of_image(image) if image else None)
    needs = replace(request.needs, software=software, devices=read("devices", _parse_count), model=read("model", str))
    request = replace(request, needs=needs, image=image, in_image=job.in_container and not job.image_on_host)
    limits = {name: read(name, functools.partial(_checked_limit, name)) for name in LIMITS}
    job = replace(
        job,
        limits={name: text for name, text in limits.items() if text},
        preflight=read("preflight", _one_of(ENFORCE, WARN, OFF)) or ENFORCE,
        profile=read("profile", _one_of("true", "false")) == "true",
        settings=read("settings", str),
        upload_output=read("upload-output", _one_of("true", "false")) == "true",
        nonce=os.urandom(4).hex(),
    )
    target = read("target", str) or environ.get("CI_MATRIX_TARGET") or None
    facts = job_facts(environ, target, read("job-timeout-minutes", _parse_minutes))
    if problems:
        raise BadInputError(*problems)
    return request, job, facts


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise InvalidValueError(f"{text!r} is not a number of devices", "write a whole number from 1, such as 8")
    return int(text)


def _parse_minutes(text: str) -> float | None:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", text):
        raise InvalidValueError(f"{text!r} is not a number of minutes", "repeat the job's timeout-minutes, such as 300")
    return float(text) or None


def _checked_limit(name: str, text: str) -> str:
    """Returns the text of a valid limit, which each step's guard parses again. A word is given in lower case."""
    value = LIMITS[name].parse(text)
    return value if isinstance(value, str) else text


def _one_of(*choices: str) -> Callable[[str], str]:
    """Returns a parser that takes one of these words, in any case."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise InvalidValueError(f"{text!r} is not known", f"write one of {', '.join(choices)}")
        return text.lower()

    return parse


def _with_plan(request: Request, job: JobState, text: str) -> tuple[Request, JobState]:
    """Adds the input `plan`, the JSON in which render passes on what the project's files say."""
    try:
        plan = json.loads(text)
        requires = plan.get("requires", {})
        job = replace(
            job,
            image_on_host=plan.get("container") is False,
            traces={key: str(text) for key, text in plan.get("traces", {}).items()},
            step_names={key: str(name) for key, name in plan.get("steps", {}).items()},
            can_upload=job.can_upload or plan.get("upload-v3") is True,
        )
        request = replace(
            request,
            needs=Needs(driver=_bounds(requires.get("driver", ())), firmware=_bounds(requires.get("firmware", ()))),
            image_on_host=job.image_on_host,
            team_rules=tuple(map(_team_rule, plan.get("compatibility", ()))),
            fleet=tuple(map(_tracked_host, plan.get("runners", ()))),
        )
        return request, job
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InvalidValueError("it is not as render writes it", "run `ci-matrix render`, or leave it out") from None


def _bounds(texts: Any) -> tuple[Bound, ...]:
    return tuple(map(Bound.parse, texts))


def _team_rule(line: Any) -> TeamRule:
    software, host = parse_software(line["software"]), _bounds(line.get("host", ()))
    return TeamRule(software, host, Verdict(line["verdict"]), line["reason"], line["source"])


def _tracked_host(entry: Any) -> TrackedHost:
    names, globs = (tuple(map(str, entry.get(key, ()))) for key in ("names", "match"))
    return TrackedHost(deserialize(Host, entry), names, globs, entry.get("maintenance"))


# --- The job's state ---


def is_enterprise_server(environ: Mapping[str, str]) -> bool:
    """Says whether the job is of a server on which upload-artifact 4 and later only print an error."""
    return not _NOT_ENTERPRISE.fullmatch(urlsplit(environ.get("GITHUB_SERVER_URL", "")).hostname or "github.com")


def _deadline(timeout_minutes: float | None, at: float) -> float | None:
    """Returns when GitHub will end the job. Its clock started before the image was pulled, which can be long ago.

    The runner deletes `_actions`, beside its `_temp`, as a job starts, and fills it before the pull.
    So its oldest `owner/repository` is about as old as the job. Other layouts, such as act's, tell nothing.
    """
    if not timeout_minutes:
        return None
    seconds, times = timeout_minutes * 60, [at]
    if runner_temp().name == "_temp":
        with contextlib.suppress(OSError):
            times += [entry.lstat().st_mtime for entry in runner_temp().with_name("_actions").glob("*/*")]
    deadline = min(times) + seconds
    # If the job would be over by now, those times come from another clock, or from a copy.
    return deadline if deadline > at else at + seconds


def _unused_temp_name(nonce: str) -> str:
    """Names the job's folder in RUNNER_TEMP.

    The runner cannot clear what an earlier job's container wrote there as root, which this job must not upload.
    """
    return f"ci-matrix-{nonce}" if (runner_temp() / "ci-matrix").exists() else "ci-matrix"


def _reach_bash_steps(job: JobState) -> None:
    """Sets BASH_ENV in a job container, where no link stands in for bash."""
    if job.guards_all and job.in_container:
        save_own_bash_env(Path(job.home), os.environ.get("BASH_ENV"))
        bash_env = add_bash_env(Path(job.home))
        with contextlib.suppress(OSError):  # the steps that it would have reached are then named as unguarded
            workflow_commands.set_variable("BASH_ENV", bash_env)


# --- The first record, and the summary ---


def _first_record(
    request: Request, result: PreflightResult, job: JobState, facts: JobFacts, started: datetime, digest: str | None
) -> Record:
    """Returns the run record as preflight knows it. `digest` is that of the job container's image."""
    reading = result.reading
    python, packages = (None, {}) if request.image_on_host else python_facts()
    return Record(
        stage=PREFLIGHT,
        verdict=result.verdict,
        preflight=result.verdict,
        started_at=started,
        recorded_at=now(),
        job=facts,
        runner=request.runner,
        node=node_name(os.environ),
        kernel=platform.release(),
        host=result.host,
        devices=[
            DeviceFacts(
                device.index, device.model, device.firmware, device.memory_used, device.memory_total, device.uuid
            )
            for device in (reading.devices if reading else ())
        ],
        image=request.image,
        image_digest=docker.pinned_digest(request.image or "") or (digest if request.in_image else None),
        software=str(result.software) if result.software else None,
        python=python,
        packages=packages,
        findings=result.findings,
        guarded=job.guards_all and job.limits.get("on-hang", "stop") == "stop",
        agent_version=__version__,
    )


def _preflight_summary(record: Record, is_stopped: bool) -> str:
    """Returns the Markdown that shows preflight's findings and the machine."""
    lines = [f"### Preflight: {record.preflight}{', so the tests did not run' if is_stopped else ''}", ""]
    lines += workflow_commands.summary_lines(record.findings)
    host = record.host or Host("")
    facts = {
        "Runner": record.runner,
        "Devices": f"{host.devices} x {host.model or host.kind}" if host.devices else None,
        "Driver": host.driver,
        "Firmware": host.firmware,
        "Software": record.software,
    }
    cells = {title: markdown_code(fact) if fact else "unknown" for title, fact in facts.items()}
    lines += ["", *workflow_commands.table_lines(cells)]
    if record.image:
        lines += ["", f"Image: {markdown_code(record.image)}"]
    return "\n".join([*lines, ""])


def _guarding_summary(job: JobState) -> str:
    guarded = "`run:` steps in bash or sh" if job.guards_all else "steps with `shell: ci-matrix guard`"
    return f"\nFrom here on, {guarded} are guarded. JavaScript and Docker actions are not.\n"
