"""Whether guarding a job could cost it a PATH of its own.

The hook reaches steps through GITHUB_PATH. Once anything is there, the runner gives each step in a job container the
image's PATH in place of the job's. The runner tells of a job's workflow only its own diagnostic log.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

_SIZE_LIMIT = 20_000_000  # characters
_EXPRESSION = 3  # the type of a `${{ }}` in the job's message

_PATH_KEY = re.compile(r"""(?<![\w$.-])(?<!\$\{)PATH["']?:\s""")
_WRITES_PATH = re.compile(r"(?<!\w)(?<!export )PATH(?:=|<<)|(?<![\w.$-])(?:print)?env *[|>]")
_EXPORTS_PATH = re.compile(r"""exportVariable\)?\(\s*["'`]PATH["'`]""")
_USES = re.compile(r"""(?m)^[^#\n]*\buses: *["']?([\w.-]+/[\w./@+-]*)""")
_ENTRY_POINT = re.compile(r"""\b(?:pre|main): *["']?([\w./-]+\.[cm]?js)\b""")


class PathRisk(NamedTuple):
    cause: str  # completes "since ..."
    is_sure: bool = False  # no step would get that PATH; otherwise the guarded shells may well restore it


def path_risks(runner: Path, actions: Path) -> list[PathRisk]:
    """`actions` is where the runner has put those of the job. There are none for a job on the host."""
    logs = sorted(runner.glob("_diag/Worker_*.log"))
    text = _text(logs[-1]).partition("Job message:")[2].lstrip() if logs else ""
    if not re.search(r'"jobContainer": *(?!null)\S', text):
        return []
    try:
        return list(_of_job(json.JSONDecoder().raw_decode(text)[0], actions))
    except (ValueError, AttributeError, TypeError, KeyError):  # masking a secret can break the JSON
        return [PathRisk("the hook cannot read whether it sets PATH")]


def _of_job(message: dict[str, Any], actions: Path) -> Iterator[PathRisk]:
    steps = message["steps"]
    for env in filter(None, [*(message.get("environmentVariables") or ()), *(s.get("environment") for s in steps)]):
        if '"PATH"' in json.dumps(env):
            yield PathRisk("it sets PATH in an `env:`", is_sure=True)
        elif env.get("type") == _EXPRESSION:
            yield PathRisk("an `env:` that is an expression may set PATH")
    if any(_hands_on_path(text) for step in steps for text in _strings(step.get("inputs"))):
        yield PathRisk("a step sets PATH through GITHUB_ENV")
    references = (step["reference"] for step in steps)
    names = (
        f"{each['name']}/{each.get('path') or ''}@{each['ref']}" if each.get("name") else each["path"]
        for each in references
        if each["type"] == "repository"
    )
    yield from _of_actions(names, actions, set())


def _of_actions(names: Iterable[str], actions: Path, seen: set[str]) -> Iterator[PathRisk]:
    for name in (name for name in names if name not in seen):
        seen.add(name)
        parts = re.fullmatch(r"([\w-]+/[\w.-]+)/?([^@]*)@(.+)", name)
        if not parts:
            yield PathRisk(f"its action {name} may set PATH, and has not been checked out yet")
            continue
        repository, path, ref = parts.groups()
        folder = actions / repository / ref / path
        manifest = _text(folder / "action.yml") or _text(folder / "action.yaml")
        programs = (_text(folder / file) for file in _ENTRY_POINT.findall(manifest))
        if _PATH_KEY.search(manifest):
            yield PathRisk(f"its action {repository} sets PATH in an `env:`", is_sure=True)
        elif _hands_on_path(manifest) or any(map(_EXPORTS_PATH.search, programs)):
            yield PathRisk(f"its action {repository} sets PATH through GITHUB_ENV")
        yield from _of_actions(_USES.findall(manifest), actions, seen)


def _hands_on_path(script: str) -> bool:
    return bool(("GITHUB_ENV" in script and _WRITES_PATH.search(script)) or _EXPORTS_PATH.search(script))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return file.read(_SIZE_LIMIT)
    return ""
