"""Defines the keys of users' files: first the kinds of value with their checks, and then a class for each map.

The JSON Schemas for editors are made from these classes, and show their descriptions and docstrings.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterable
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from ci_matrix.core.errors import InvalidValueError
from ci_matrix.core.limits import LIMITS, Limit
from ci_matrix.core.versions import Bound
from ci_matrix.project.workflow_syntax import is_computed, replace_expressions
from ci_matrix.vendors.registry import VENDORS, parse_software

CPU = "cpu"  # the kind of a runner that has no accelerator

_CRON_FIELD = re.compile(r"(?:[0-9*,/-]|[A-Za-z]{3}(?![A-Za-z]))+")
_EXACT_TEXT = re.compile(r"(==|!=) ?([A-Za-z0-9][\w.+-]*\*?)")
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.ASCII)
_REPOSITORY_ACTION = re.compile(r"[\w-]+/[\w.-]+(?:/[\w.-]+)*@[\w./-]+", re.ASCII)
_ID = re.compile(r"\w[\w.-]*", re.ASCII)
_SSH = re.compile(r"[^ -][^ ]*")  # ssh would take a leading hyphen for an option
_PATH = re.compile(r"[\w./-]+", re.ASCII)


def choose_from(word: str, choices: Iterable[str]) -> str:
    """Returns the fix for a word that is not among the choices: the closest one, or else the list."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower()[:100], choices, n=1, cutoff=0.7)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices[:30])}"


def _one_of(what: str, choices: Collection[str]) -> AfterValidator:
    def validate(text: str) -> str:
        if text.lower() not in choices:
            raise InvalidValueError(f"{text!r} is not {what}", choose_from(text, choices))
        return text.lower()

    return AfterValidator(validate)


def _such_that(test: Callable[[str], object], kind: str, fix: str) -> AfterValidator:
    """Checks that a text passes a test, and else says that it is not of this kind."""

    def validate(text: str) -> str:
        if not test(text):
            raise InvalidValueError(f"{text!r} is not {kind}", fix)
        return text

    return AfterValidator(validate)


def _unless_computed(check: Callable[[str], object]) -> AfterValidator:
    """Checks a text and keeps it as typed. An expression is checked later, for each matrix row or on the runner."""

    def validate(text: str) -> str:
        if not is_computed(text):
            check(text)
        return text

    return AfterValidator(validate)


def check_cron(text: str) -> str:
    from cronsim import CronSim, CronSimError

    fix = "write five fields (minute, hour, day, month, weekday), like '23 0 * * *'"
    # cronsim reads more than GitHub does: seconds, L, W and #.
    fields = text.split()
    if len(fields) != 5 or not all(map(_CRON_FIELD.fullmatch, fields)):
        raise InvalidValueError(f"{text!r} is not a cron that GitHub reads", fix)
    try:
        CronSim(text, datetime(2000, 1, 1))
    except CronSimError as error:
        raise InvalidValueError(f"the cron {text!r} has a {str(error).lower()}", fix) from None
    return text


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise InvalidValueError(f"{text!r} is not a number of devices", "write a whole number, 1 or more")
    return int(text)


def web_prefix(text: str) -> str:
    """Returns a web address to which a path can be added, without its last slash."""
    if not re.fullmatch(r"https?://[\w.-]+(?::\d+)?(?:/[\w./~%+=@:-]*)?", text, re.ASCII):
        fix = "write it like https://traces.acme.com/ci, with no query"
        raise InvalidValueError(f"{text!r} is not a plain web address", fix)
    return text.rstrip("/")


def _parse_bounds(value: object) -> tuple[Bound, ...]:
    """Turns a specifier such as `~=1.20` into plain bounds, which a runner can compare without `packaging`."""
    from packaging.specifiers import InvalidSpecifier, Specifier

    fix = "write it like '>=1.19.1', '==1.20.*' or '>=535,<560'"
    if not isinstance(value, str):
        raise InvalidValueError("expected a version specifier", fix)
    bounds = []
    for clause in map(str.strip, value.split(",")):
        clause = f"=={clause}" if clause[:1].isalnum() else clause
        try:
            specifier = Specifier(clause)
        except InvalidSpecifier:
            # Firmware such as 96.00.74.00.0D has no order, but can be pinned.
            if not (exact := _EXACT_TEXT.fullmatch(clause)):
                raise InvalidValueError(f"{value!r} is not a version specifier", fix) from None
            bounds.append(Bound(*exact.groups()))
            continue
        sign, version = specifier.operator[:2], specifier.version
        if sign == "~=":
            bounds += [Bound(">=", version), Bound("==", version.rpartition(".")[0] + ".*")]
        else:
            bounds.append(Bound(sign, version))
    return tuple(bounds)


def _check_plain_text(text: str) -> str:
    if is_computed(text) or not text.isprintable():
        raise InvalidValueError(f"{text!r} holds an expression or an unprintable character", "write plain text")
    return text


def _check_label(text: str) -> str:
    if "," in text:
        raise InvalidValueError(f"the label {text!r} holds a comma", "write a list, like [self-hosted, gaudi2]")
    return _check_plain_text(text)


def _is_image(text: str) -> bool:
    return bool(_IMAGE.fullmatch(replace_expressions(text, lambda _: "x")))


def _check_project_path(text: str) -> str:
    path = PurePosixPath(_check_plain_text(text))
    if path.is_absolute() or ".." in path.parts or text.startswith("~") or "\\" in text:
        raise InvalidValueError(f"{text!r} is not a path inside the project", "write it from the root, with /")
    return str(path)


def _check_action(text: str) -> str:
    if _REPOSITORY_ACTION.fullmatch(text):
        return text
    if not text.startswith(".") or not _PATH.fullmatch(text) or ".." in text.split("/"):
        raise InvalidValueError(f"{text!r} is not an action", "write owner/repo@COMMIT, or a path that starts with ./")
    return "./" + "/".join(part for part in text.split("/") if part not in ("", "."))


_ONE_OR_A_LIST = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=str | list[str]
)
_Text = Annotated[str, AfterValidator(_check_plain_text)]
_Texts = Annotated[tuple[str, ...], _ONE_OR_A_LIST]
_Labels = Annotated[tuple[Annotated[str, AfterValidator(_check_label)], ...], _ONE_OR_A_LIST]
# YAML's numbers arrive as the text that was typed; only editors need to be told that they are welcome.
_Number = Annotated[str, BeforeValidator(lambda text: text, json_schema_input_type=str | float)]
_Bounds = Annotated[tuple[Bound, ...], PlainValidator(_parse_bounds, json_schema_input_type=str | float)]
_ImageName = Annotated[str, _such_that(_is_image, "an image's name", "write it like ghcr.io/acme/ci:main")]
_Commit = Annotated[str, _such_that(_PATH.fullmatch, "a commit or tag", "write the commit's full hash")]
_TargetName = Annotated[_Number, _such_that(_ID.fullmatch, "part of a job's id", "use letters, digits, -, _ and .")]
_Ssh = Annotated[_Text, _such_that(_SSH.fullmatch, "an SSH destination", "write user@host or ssh://user@host:port")]
_Software = Annotated[_Text, _unless_computed(parse_software)]
_ProjectPath = Annotated[str, AfterValidator(_check_project_path)]
_WebPrefix = Annotated[str, AfterValidator(web_prefix)]
_PinnedAction = Annotated[str, _one_of("an action that render uses", ("actions/checkout", "actions/upload-artifact"))]


class Keys(BaseModel):
    """A map in a user's file. Its keys are the fields' names with hyphens, and any other key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        str_strip_whitespace=True,
        str_min_length=1,
        str_max_length=4096,
        alias_generator=lambda name: name.replace("_", "-"),
        defer_build=True,  # most commands need only some of the classes
    )

    @classmethod
    def key_names(cls) -> list[str]:
        return [name.replace("_", "-") for name in cls.model_fields]


class ImageKeys(Keys):
    image: _ImageName | None = Field(None, description="The image's reference.")
    software: _Software | None = Field(
        None, description="The release inside it, such as 'cuda 12.4', where the name does not tell."
    )
    dockerfile: _ProjectPath | None = Field(None, description="The Dockerfile that builds it.")

    @model_validator(mode="after")
    def _says_something(self) -> ImageKeys:
        if not (self.image or self.software or self.dockerfile):
            raise InvalidValueError("this alias names nothing", "give it image, software or dockerfile")
        return self


_Image = Annotated[
    ImageKeys,
    BeforeValidator(
        lambda value: {"image": value} if isinstance(value, str) else value, json_schema_input_type=str | ImageKeys
    ),
]


class CompatibilityKeys(Keys):
    software: _Software = Field(description="A release or a series, such as 'gaudi 1.21'.")
    host: _Bounds = Field(description="The host's driver, as a specifier such as '==1.20.*'.")
    verdict: Annotated[str, _one_of("a verdict", ("ok", "warn", "mismatch", "unknown"))] = Field(
        description="ok, warn, mismatch or unknown."
    )
    reason: str | None = Field(None, description="What the team saw.")


class WatchdogKeys(Keys):
    cron: Annotated[str, AfterValidator(check_cron)] = Field("17,47 * * * *", description="When the watchdog sweeps.")
    cancel: bool = Field(False, description="Cancel a run whose unfinished jobs are all hung.")
    enabled: bool = Field(True, description="Whether render writes the watchdog's workflow.")
    include: _Texts = Field((), description="Globs of more workflow files to watch, scheduled or not.")
    exclude: _Texts = Field((), description="Globs of workflow files not to watch; they win over include.")
    retry: bool = Field(False, description="Run a job that was lost to a runner's fault again, once.")
    quarantine: bool = Field(False, description="Take a runner with a sure fault out of service, by its labels.")
    tests: bool = Field(False, description="Keep an issue for each workflow's failing tests, and tell of new ones.")

    def includes(self, path: str) -> bool:
        return _matches_workflow(self.include, path) and not self.excludes(path)

    def excludes(self, path: str) -> bool:
        return _matches_workflow(self.exclude, path)


def _matches_workflow(globs: tuple[str, ...], path: str) -> bool:
    """Says whether a glob matches the file's name, or its path from the repository's root."""
    names = (path, f"./{path}", path.rpartition("/")[2])
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


class TracesKeys(Keys):
    url_prefix: _WebPrefix | None = Field(None, description="Where the team's storage serves the traces.")
    path_prefix: _Text | None = Field(None, description="The folder that url-prefix stands for. Default: DIR.")
    perfetto: _WebPrefix = Field("https://ui.perfetto.dev", description="The Perfetto that links open.")


class RunsOn(Keys):
    group: str | None = None
    labels: _Texts = ()


_RunsOn = Annotated[
    RunsOn,
    BeforeValidator(
        lambda value: value if isinstance(value, dict) else {"labels": value},
        json_schema_input_type=str | list[str] | RunsOn,
    ),
]


class Settings(Keys):
    """ci-matrix.yaml"""

    images: dict[_Text, _Image] = Field({}, description="Aliases for images.")
    output: _ProjectPath = Field(".github/workflows", description="Where render writes.")
    runners_dir: _Text = Field("runners", description="Where the runner files are. Repositories can share a folder.")
    action: Annotated[str, AfterValidator(_check_action)] | None = Field(
        None, description="Where workflows find ci-matrix: owner/repo@COMMIT, or a path."
    )
    control_runs_on: _RunsOn | None = Field(
        None, description="Where the watchdog and the aggregate jobs run. Default: ubuntu-latest."
    )
    compatibility: tuple[CompatibilityKeys, ...] = Field((), description="The team's own findings.")
    watchdog: WatchdogKeys = Field(default_factory=WatchdogKeys.model_construct, description="The watchdog's workflow.")
    traces: TracesKeys = Field(default_factory=TracesKeys.model_construct, description="Links to traces.")
    pins: dict[_PinnedAction, _Commit] = Field(
        {}, description="Other commits for the actions that render adds; render --pull-pins keeps them."
    )


class RunnerKeys(Keys):
    """runners/NAME.yaml"""

    kind: Annotated[str, _one_of("a kind of accelerator", [*VENDORS, CPU])] = Field(
        description=f"One of: {', '.join(VENDORS)}; or {CPU}, for labels that have no accelerator."
    )
    model: _Text | None = Field(None, description="The devices' model, such as HL-225 or H100.")
    devices: int | None = Field(None, ge=0, description="How many devices one job sees.")
    labels: _Labels = Field((), description="All of the runner's labels on GitHub.")
    group: _Text | None = Field(None, description="The runner's group on GitHub.")
    driver: _Number | None = Field(None, description="The driver's version.")
    firmware: _Number | None = Field(None, description="The firmware's version.")
    match: _Text | None = Field(None, description="A glob of runner names, for a pool of like machines.")
    ssh: _Ssh | None = Field(None, description="Where to probe, such as ci@host.")
    maintenance: str | None = Field(None, description="Why jobs should keep off it.")

    @field_validator("driver", "firmware")
    @classmethod
    def _is_a_version(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is None or text.lower() == "unknown":
            return None
        if info.data.get("kind") in VENDORS and info.field_name:
            VENDORS[info.data["kind"]].rules.check_version(info.field_name, text)
        return text

    @field_validator("maintenance")
    @classmethod
    def _is_a_reason(cls, text: str | None) -> str | None:
        return None if text is None or text.lower() in ("false", "no", "off") else text


def _limit_field(limit: Limit) -> Any:
    def validate(text: str) -> str:
        value = text if is_computed(text) else limit.parse(text)
        return value if isinstance(value, str) else text  # a word is kept in lower case, and the rest as typed

    def as_switch(value: object) -> object:
        """Takes each spelling that the other keys of true or false take."""
        if isinstance(value, str) and is_computed(value):
            return value
        return str(TypeAdapter(bool).validate_python(value)).lower()

    if not limit.metavar:
        switch = Annotated[str, BeforeValidator(as_switch, json_schema_input_type=bool | str)]
        return switch | None, Field(None, description=limit.help)
    return Annotated[str, AfterValidator(validate)] | None, Field(None, description=limit.help)


# The guard's limits, which a block, a target and a step can each set. They are read only through `limits_in`.
if TYPE_CHECKING:
    LimitKeys = Keys
else:
    _fields = {name.replace("-", "_"): _limit_field(limit) for name, limit in LIMITS.items()}
    LimitKeys = create_model("LimitKeys", __base__=Keys, **_fields)


def limits_in(keys: StepKeys | TargetKeys) -> dict[str, str]:
    """Returns the limits that are set, by their names."""
    return {name: text for name in LIMITS if (text := getattr(keys, name.replace("-", "_")))}


class StepKeys(LimitKeys):
    """What ci-matrix adds to a step."""

    guard: bool = Field(True, description="false leaves the step unguarded.")


STEP_KEYS = StepKeys.key_names()


class Requires(Keys):
    driver: _Bounds = Field((), description="A specifier such as '>=1.19.1'.")
    firmware: _Bounds = Field((), description="A specifier such as '>=1.19.1'.")


class TargetKeys(LimitKeys):
    image: _ImageName | None = Field(None, description="An alias from ci-matrix.yaml, or a reference.")
    software: Annotated[str, _unless_computed(parse_software)] | None = Field(
        None, description="The release, such as 'cuda 12.4'."
    )
    container: bool = Field(True, description="false: the steps stay on the host and start the image.")
    runs_on: _RunsOn | None = Field(None, description="Where it runs.")
    candidates: _RunsOn | None = Field(None, description="With a computed runs-on, the labels to check.")
    devices: Annotated[_Number, _unless_computed(parse_count)] | None = Field(
        None, description="How many devices the job needs."
    )
    model: str | None = Field(None, description="The model that the job needs.")
    requires: Requires | None = Field(None, description="What the driver and firmware must be.")
    env: dict[str, Any] = Field({}, description="Added to the job's environment.")
    options: str | None = Field(None, description="Container options.")
    events: _Texts = Field((), description="The triggers that it runs on. Default: all.")
    preflight: Annotated[str, _one_of("a preflight mode", ("enforce", "warn", "off"))] = Field(
        "enforce", description="enforce, warn or off."
    )
    profile: bool = Field(False, description="Collect traces and compile logs.")
    upload_output: bool = Field(False, description="Also upload the job's output, log files and command lines.")
    settings: str | None = Field(None, description="The training configuration whose settings are recorded.")
    name: _TargetName | None = Field(None, description="Default: the image's alias, else its software.")


class AcceleratorKeys(TargetKeys):
    """A job's `accelerator:` block."""

    targets: tuple[TargetKeys, ...] = Field((), description="Each becomes a job.")


def json_schemas() -> dict[str, dict[str, Any]]:
    """Returns the JSON Schemas of users' files and of the run record by file name, for scripts/write-schemas."""
    from ci_matrix.agent.record import SCHEMA, Record

    runner = RunnerKeys.model_json_schema()
    runner["properties"]["kind"]["enum"] = [
        spelling for kind in VENDORS for spelling in (kind, kind.upper(), kind.title())
    ]
    runner["anyOf"] = [{"required": ["labels"]}, {"required": ["group"]}]
    record = TypeAdapter(Record).json_schema()
    record["properties"] = {"schema": {"const": SCHEMA}, **record["properties"]}
    schemas = {
        "settings": Settings.model_json_schema(),
        "runner": runner,
        "workflow": _workflow_schema(),
        "record": {**record, "required": ["schema"]},
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.schema.json": {**dialect, **schema} for name, schema in schemas.items()}


def _workflow_schema() -> dict[str, Any]:
    """Returns a schema that checks the keys that ci-matrix owns, and lets GitHub's pass."""
    block = AcceleratorKeys.model_json_schema()
    definitions = block.pop("$defs")
    steps = {"type": "array", "items": {"$ref": "#/$defs/Step"}}
    step_keys = StepKeys.model_json_schema()["properties"]
    definitions["Step"] = {"type": "object", "properties": {**step_keys, "parallel": steps}}
    job = {
        "type": "object",
        "properties": {"accelerator": {"anyOf": [block, {"type": "null"}]}, "steps": steps},
    }
    jobs = {"type": "object", "additionalProperties": job}
    return {"title": "workflows/NAME.yml", "type": "object", "properties": {"jobs": jobs}, "$defs": definitions}
