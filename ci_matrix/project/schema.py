"""The keys of users' files. The JSON Schemas for editors are made from these classes."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ci_matrix.core.errors import InvalidValueError
from ci_matrix.project import fields
from ci_matrix.vendors.registry import VENDORS, parse_software

_REPOSITORY_ACTION = re.compile(r"[\w-]+/[\w.-]+(?:/[\w.-]+)*@[\w./-]+", re.ASCII)
_PATH_ACTION = re.compile(r"[\w./-]+", re.ASCII)


class Keys(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
        str_min_length=1,
        str_max_length=4096,
        alias_generator=lambda name: name.replace("_", "-"),
        defer_build=True,  # most commands need only some of the classes
    )


class ImageKeys(Keys):
    image: fields.ImageName | None = Field(None, description="The image's reference.")
    software: Annotated[fields.Text, fields.unless_computed(parse_software)] | None = Field(
        None, description="The release inside it, such as 'cuda 12.4', where the name does not tell."
    )
    dockerfile: fields.ProjectPath | None = Field(None, description="The Dockerfile that builds it.")

    @model_validator(mode="after")
    def _says_something(self) -> ImageKeys:
        if not (self.image or self.software or self.dockerfile):
            raise InvalidValueError("this alias names nothing", "give it image, software or dockerfile")
        return self


class CompatibilityKeys(Keys):
    software: Annotated[fields.Text, fields.unless_computed(parse_software)] = Field(
        description="A release or a series, such as 'gaudi 1.21'."
    )
    host: fields.Bounds = Field(description="The host's driver, as a specifier such as '==1.20.*'.")
    verdict: Annotated[str, AfterValidator(fields.one_of("a verdict", ("ok", "warn", "mismatch", "unknown")))] = Field(
        description="ok, warn, mismatch or unknown."
    )
    reason: str | None = Field(None, description="What the team saw.")


class WatchdogKeys(Keys):
    cron: fields.Cron = Field("17,47 * * * *", description="When the watchdog sweeps.")
    cancel: bool = Field(False, description="Cancel a run whose unfinished jobs are all hung.")
    enabled: bool = Field(True, description="Whether render writes the watchdog's workflow.")
    include: fields.Texts = Field((), description="Globs of more workflow files to watch, scheduled or not.")
    exclude: fields.Texts = Field((), description="Globs of workflow files not to watch; they win over include.")
    retry: bool = Field(False, description="Run a job that was lost to a runner's fault again, once.")
    quarantine: bool = Field(False, description="Take a runner with a sure fault out of service, by its labels.")

    def includes(self, path: str) -> bool:
        return matches_workflow(self.include, path) and not self.excludes(path)

    def excludes(self, path: str) -> bool:
        return matches_workflow(self.exclude, path)


def matches_workflow(globs: tuple[str, ...], path: str) -> bool:
    """A glob may stand for the file's name, or for its path from the repository's root."""
    names = (path, f"./{path}", path.rpartition("/")[2])
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


def _action(text: str) -> str:
    if _REPOSITORY_ACTION.fullmatch(text):
        return text
    if not text.startswith(".") or not _PATH_ACTION.fullmatch(text) or ".." in text.split("/"):
        raise InvalidValueError(f"{text!r} is not an action", "write owner/repo@COMMIT, or a path that starts with ./")
    return "./" + "/".join(part for part in text.split("/") if part not in ("", "."))


def _pin(text: str) -> str:
    if not re.fullmatch(r"[\w./-]+", text, re.ASCII):
        raise InvalidValueError(f"{text!r} is not a commit or tag", "write the commit's full hash")
    return text


_Image = Annotated[
    ImageKeys,
    BeforeValidator(
        lambda value: {"image": value} if isinstance(value, str) else value, json_schema_input_type=str | ImageKeys
    ),
]
_PinnedAction = Annotated[
    str, AfterValidator(fields.one_of("an action that render uses", ("actions/checkout", "actions/upload-artifact")))
]


def web_prefix(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.-]+(?::\d+)?(?:/[\w./~%+=@:-]*)?", text, re.ASCII):
        raise InvalidValueError(
            f"{text!r} is not a plain web address", "write it like https://traces.acme.com/ci, with no query"
        )
    return text.rstrip("/")


class TracesKeys(Keys):
    url_prefix: Annotated[str, AfterValidator(web_prefix)] | None = Field(
        None, description="Where the team's storage serves the traces."
    )
    path_prefix: fields.Text | None = Field(None, description="The folder that url-prefix stands for. Default: DIR.")
    perfetto: Annotated[str, AfterValidator(web_prefix)] = Field(
        "https://ui.perfetto.dev", description="The Perfetto that links open."
    )


class RunsOn(Keys):
    group: str | None = None
    labels: fields.Texts = ()


_RunsOn = Annotated[
    RunsOn,
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else {"labels": value},
        json_schema_input_type=str | list[str] | RunsOn,
    ),
]


class Settings(Keys):
    """ci-matrix.yaml"""

    images: dict[fields.Text, _Image] = Field({}, description="Aliases for images.")
    output: fields.ProjectPath = Field(".github/workflows", description="Where render writes.")
    action: Annotated[str, AfterValidator(_action)] | None = Field(
        None, description="Where workflows find ci-matrix: owner/repo@COMMIT, or a path."
    )
    control_runs_on: _RunsOn | None = Field(
        None, description="Where the watchdog and the aggregate jobs run. Default: ubuntu-latest."
    )
    compatibility: tuple[CompatibilityKeys, ...] = Field((), description="The team's own findings.")
    watchdog: WatchdogKeys = Field(default_factory=WatchdogKeys.model_construct, description="The watchdog's workflow.")
    traces: TracesKeys = Field(default_factory=TracesKeys.model_construct, description="Links to traces.")
    pins: dict[_PinnedAction, Annotated[str, AfterValidator(_pin)]] = Field(
        {}, description="Other commits for the actions that render adds; render --pull-pins keeps them."
    )


class RunnerKeys(Keys):
    """runners/NAME.yaml"""

    kind: fields.Kind = Field(description=f"One of: {', '.join(VENDORS)}.")
    model: fields.Text | None = Field(None, description="The devices' model, such as HL-225 or H100.")
    devices: int | None = Field(None, ge=0, description="How many devices one job sees.")
    labels: fields.Labels = Field((), description="All of the runner's labels on GitHub.")
    group: fields.Text | None = Field(None, description="The runner's group on GitHub.")
    driver: fields.Number | None = Field(None, description="The driver's version.")
    firmware: fields.Number | None = Field(None, description="The firmware's version.")
    match: fields.Text | None = Field(None, description="A glob of runner names, for a pool of like machines.")
    ssh: fields.Text | None = Field(None, description="Where to probe, such as ci@host.")
    maintenance: str | None = Field(None, description="Why jobs should keep off it.")

    @field_validator("driver", "firmware")
    @classmethod
    def _is_a_version(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None or text.lower() == "unknown":
            return None
        if "kind" in info.data and info.field_name:
            VENDORS[info.data["kind"]].rules.check_version(info.field_name, text)
        return text

    @field_validator("ssh")
    @classmethod
    def _is_a_destination(cls, text: str | None) -> str | None:
        if text and (text.startswith("-") or " " in text):
            raise InvalidValueError(f"{text!r} is not an SSH destination", "write user@host or ssh://user@host:port")
        return text

    @field_validator("maintenance")
    @classmethod
    def _is_a_reason(cls, text: str | None) -> str | None:
        return None if text is None or text.lower() in ("false", "no", "off") else text


_OnHang = Annotated[str, AfterValidator(fields.one_of("a way to treat a hang", ("stop", "warn")))]


class LimitKeys(Keys):
    stall_timeout: fields.Duration | None = Field(None, description="No progress while idle. Default 15m.")
    busy_timeout: fields.Duration | None = Field(None, description="No progress while busy. Default 4 x stall.")
    exit_timeout: fields.Duration | None = Field(None, description="No exit after a test summary. Default 2m.")
    timeout: fields.Duration | None = Field(None, description="The overall limit of a step.")
    progress: fields.Pattern | None = Field(None, description="Only output that matches this is progress.")
    on_hang: _OnHang | None = Field(None, description="stop (the default), or warn to report a hang and go on.")


class StepKeys(LimitKeys):
    """What ci-matrix adds to a step."""

    guard: bool = Field(True, description="false leaves the step unguarded.")


class Requires(Keys):
    driver: fields.Bounds = Field((), description="A specifier such as '>=1.19.1'.")
    firmware: fields.Bounds = Field((), description="A specifier such as '>=1.19.1'.")


def _target_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text, re.ASCII):
        raise InvalidValueError(f"{text!r} cannot be part of a job's id", "use letters, digits, '-', '_' and '.'")
    return text


_Preflight = Annotated[str, AfterValidator(fields.one_of("a preflight mode", ("enforce", "warn", "off")))]


class SharedKeys(LimitKeys):
    """What a target and the block around it can both say."""

    image: fields.ImageName | None = Field(None, description="An alias from ci-matrix.yaml, or a reference.")
    software: fields.SoftwareName | None = Field(None, description="The release, such as 'cuda 12.4'.")
    container: bool = Field(True, description="false: the steps stay on the host and start the image.")
    runs_on: _RunsOn | None = Field(None, description="Where it runs.")
    candidates: _RunsOn | None = Field(None, description="With a computed runs-on, the labels to check.")
    devices: fields.Count | None = Field(None, description="How many devices the job needs.")
    model: str | None = Field(None, description="The model that the job needs.")
    requires: Requires | None = Field(None, description="What the driver and firmware must be.")
    env: dict[str, Any] = Field({}, description="Added to the job's environment.")
    options: str | None = Field(None, description="Container options.")
    events: fields.Texts = Field((), description="The triggers that it runs on. Default: all.")
    preflight: _Preflight = Field("enforce", description="enforce, warn or off.")
    profile: bool = Field(False, description="Collect traces and compile logs.")
    upload_output: bool = Field(False, description="Also upload the job's output, log files and command lines.")
    settings: str | None = Field(None, description="The training configuration whose settings are recorded.")


class TargetKeys(SharedKeys):
    name: Annotated[fields.Number, AfterValidator(_target_name)] | None = Field(
        None, description="Default: the image's alias, else its software."
    )


class AcceleratorKeys(TargetKeys):
    """A job's `accelerator:` block."""

    targets: tuple[TargetKeys, ...] = Field((), description="Each becomes a job.")
