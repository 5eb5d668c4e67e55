"""The action's inputs, which reach the agent as variables."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, TypeVar

from ci_matrix.agent.guard.options import ON_HANG
from ci_matrix.agent.job import LIMIT_NAMES
from ci_matrix.agent.preflight import Request, TrackedHost, declared_software
from ci_matrix.core.durations import parse_duration
from ci_matrix.core.errors import BadInputError, InvalidValueError, Problem
from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound
from ci_matrix.records.serialization import deserialize
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import parse_software, software_of_image

T = TypeVar("T")

ENFORCE, WARN, OFF = "enforce", "warn", "off"


@dataclass(frozen=True)
class Inputs:
    request: Request
    mode: str
    guards_all: bool
    limits: dict[str, str]
    job_minutes: float | None
    target: str | None
    profile: bool
    settings: str | None
    traces: dict[str, str]
    upload_output: bool
    step_names: dict[str, str]
    uploads_with_v3: bool


@dataclass(frozen=True)
class _Plan:
    image_on_host: bool = False
    driver: tuple[Bound, ...] = ()
    firmware: tuple[Bound, ...] = ()
    team_rules: tuple[TeamRule, ...] = ()
    fleet: tuple[TrackedHost, ...] = ()
    traces: dict[str, str] = field(default_factory=dict)
    step_names: dict[str, str] = field(default_factory=dict)
    uploads_with_v3: bool = False


def read_inputs(environ: Mapping[str, str], runner: str, container_image: str | None = None) -> Inputs:
    """Reports all bad inputs at once. To go on with a default limit instead could kill a healthy run."""
    problems = []

    def read(name: str, parse: Callable[[str], T]) -> T | None:
        text = environ.get(f"CI_MATRIX_INPUT_{name.upper().replace('-', '_')}", "")
        try:
            return parse(text if name == "progress" else text.strip()) if text.strip() else None
        except ValueError as error:
            problems.append(Problem.from_error(error, f"the action's input {name}"))
            return None

    read("finish", _one_of("false", "true"))  # action.yml acts on it; a misspelling ends up here
    plan = read("plan", _plan) or _Plan()
    image = read("image", str) or (None if plan.image_on_host else container_image)
    software = declared_software(read("software", parse_software), software_of_image(image) if image else None)
    needs = Needs(software, read("devices", _count), read("model", str), plan.driver, plan.firmware)
    in_image = bool(environ.get("CI_MATRIX_IN_CONTAINER")) and not plan.image_on_host
    parsers = {**dict.fromkeys(LIMIT_NAMES, _duration), "progress": _pattern, "on-hang": _one_of(*ON_HANG)}
    limits = {name: read(name, parse) for name, parse in parsers.items()}
    inputs = Inputs(
        request=Request(runner, needs, image, in_image, plan.image_on_host, plan.team_rules, plan.fleet),
        mode=read("preflight", _one_of(ENFORCE, WARN, OFF)) or ENFORCE,
        guards_all=read("guard-steps", _one_of("all", "named")) != "named",
        limits={name: text for name, text in limits.items() if text},
        job_minutes=read("job-timeout-minutes", _minutes),
        target=read("target", str) or environ.get("CI_MATRIX_TARGET") or None,
        profile=read("profile", _one_of("true", "false")) == "true",
        settings=read("settings", str),
        traces=plan.traces,
        upload_output=read("upload-output", _one_of("true", "false")) == "true",
        step_names=plan.step_names,
        uploads_with_v3=plan.uploads_with_v3,
    )
    if problems:
        raise BadInputError(*problems)
    return inputs


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise InvalidValueError(f"{text!r} is not a number of devices", "write a whole number from 1, such as 8")
    return int(text)


def _minutes(text: str) -> float | None:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", text):
        raise InvalidValueError(f"{text!r} is not a number of minutes", "repeat the job's timeout-minutes, such as 300")
    return float(text) or None


def _duration(text: str) -> str:
    parse_duration(text)
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise InvalidValueError(f"it is not a regular expression ({error})", "escape what is meant literally") from None
    return text


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise InvalidValueError(f"{text!r} is not known", f"write one of {', '.join(choices)}")
        return text.lower()

    return parse


def _plan(text: str) -> _Plan:
    try:
        plan = json.loads(text)
        requires = plan.get("requires", {})
        return _Plan(
            image_on_host=plan.get("container") is False,
            driver=_bounds(requires.get("driver", ())),
            firmware=_bounds(requires.get("firmware", ())),
            team_rules=tuple(map(_team_rule, plan.get("compatibility", ()))),
            fleet=tuple(map(_tracked, plan.get("runners", ()))),
            traces={key: str(text) for key, text in plan.get("traces", {}).items()},
            step_names={key: str(name) for key, name in plan.get("steps", {}).items()},
            uploads_with_v3=plan.get("upload-v3") is True,
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InvalidValueError("it is not as render writes it", "run `ci-matrix render`, or leave it out") from None


def _bounds(texts: Any) -> tuple[Bound, ...]:
    return tuple(map(Bound.parse, texts))


def _team_rule(line: Any) -> TeamRule:
    software, host = parse_software(line["software"]), _bounds(line.get("host", ()))
    return TeamRule(software, host, Verdict(line["verdict"]), line["reason"], line["source"])


def _tracked(entry: Any) -> TrackedHost:
    names, globs = (tuple(map(str, entry.get(key, ()))) for key in ("names", "match"))
    return TrackedHost(deserialize(Host, entry), names, globs, entry.get("maintenance"))
