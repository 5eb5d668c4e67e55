"""The kinds of value in users' files. Each check raises an InvalidValueError."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from ci_matrix.core.durations import parse_duration
from ci_matrix.core.errors import InvalidValueError, Problem
from ci_matrix.core.versions import Bound
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.registry import VENDORS, parse_software

_MAX_STEP_MINUTES = 360  # GitHub's limit, also on self-hosted runners

_CRON_FIELD = re.compile(r"(?:[0-9*,/-]|[A-Za-z]{3}(?![A-Za-z]))+")
_CRON_FIX = "write five fields (minute, hour, day, month, weekday), like '23 0 * * *'"
_EXACT_TEXT = re.compile(r"(==|!=) ?([A-Za-z0-9][\w.+-]*\*?)")
_IMAGE = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.ASCII)
_EXPRESSION = re.compile(r"\$\{\{.{0,1000}?\}\}")


def is_computed(text: str) -> bool:
    return "${{" in text


def choose_from(word: str, choices: Iterable[str]) -> str:
    """The fix for a word that is not among the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower()[:100], choices, n=1, cutoff=0.7)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices[:30])}"


def one_of(what: str, choices: Iterable[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text.lower() not in choices:
            raise InvalidValueError(f"{text!r} is not {what}", choose_from(text, choices))
        return text.lower()

    return check


def unless_computed(check: Callable[[str], object]) -> AfterValidator:
    """An expression is checked later, for each row of the matrix or on the runner."""

    def validate(text: str) -> str:
        if not is_computed(text):
            check(text)
        return text

    return AfterValidator(validate)


def check_cron(text: str) -> str:
    from cronsim import CronSim, CronSimError

    # cronsim reads more than GitHub does: seconds, L, W and #.
    fields = text.split()
    if len(fields) != 5 or not all(map(_CRON_FIELD.fullmatch, fields)):
        raise InvalidValueError(f"{text!r} is not a cron that GitHub reads", _CRON_FIX)
    try:
        CronSim(text, datetime(2000, 1, 1))
    except CronSimError as error:
        raise InvalidValueError(f"the cron {text!r} has a {str(error).lower()}", _CRON_FIX) from None
    return text


def parse_count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise InvalidValueError(f"{text!r} is not a number of devices", "write a whole number, 1 or more")
    return int(text)


def step_minutes_problem(step: Node) -> Problem | None:
    node = step.get("timeout-minutes")
    text = (node.text if node else None) or ""
    if not node or is_computed(text) or (re.fullmatch(r"[0-9]{1,9}", text) and 0 < int(text) <= _MAX_STEP_MINUTES):
        return None
    cause = f"a step's timeout-minutes is a whole number from 1 to {_MAX_STEP_MINUTES} on GitHub, not {text!r}"
    return node.problem(cause, "correct it, or remove it and set the job's, which can be longer")


def _bounds(value: object) -> tuple[Bound, ...]:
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


def _literal(text: str) -> str:
    if is_computed(text) or not text.isprintable():
        raise InvalidValueError(f"{text!r} holds an expression or an unprintable character", "write plain text")
    return text


def _label(text: str) -> str:
    if "," in text:
        raise InvalidValueError(f"the label {text!r} holds a comma", "write a list, like [self-hosted, gaudi2]")
    return _literal(text)


def _image(text: str) -> str:
    if not _IMAGE.fullmatch(_EXPRESSION.sub("x", text)):
        raise InvalidValueError(f"{text!r} is not an image's name", "write it like ghcr.io/acme/ci:main")
    return text


def _project_path(text: str) -> str:
    path = PurePosixPath(_literal(text))
    if path.is_absolute() or ".." in path.parts or text.startswith("~") or "\\" in text:
        raise InvalidValueError(f"{text!r} is not a path inside the project", "write it from the root, with /")
    return str(path)


def _pattern(text: str) -> None:
    try:
        re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise InvalidValueError(f"{text!r} is not a regular expression ({error})", "use Python's syntax") from None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_literal)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
Labels = Annotated[
    tuple[Annotated[str, AfterValidator(_label)], ...],
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]
Kind = Annotated[str, AfterValidator(one_of("a kind of accelerator", VENDORS))]
Bounds = Annotated[tuple[Bound, ...], PlainValidator(_bounds, json_schema_input_type=str | float)]
Cron = Annotated[str, AfterValidator(check_cron)]
ImageName = Annotated[str, AfterValidator(_image)]
ProjectPath = Annotated[str, AfterValidator(_project_path)]
Duration = Annotated[str, unless_computed(parse_duration)]
Pattern = Annotated[str, unless_computed(_pattern)]
SoftwareName = Annotated[str, unless_computed(parse_software)]
# YAML's numbers arrive as the text that was typed; only editors need to be told that they are welcome.
Number = Annotated[str, BeforeValidator(lambda text: text, json_schema_input_type=str | float)]
Count = Annotated[Number, unless_computed(parse_count)]
