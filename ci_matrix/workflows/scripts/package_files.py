"""Reads what installers read: requirements, pip's and uv's settings, pyproject.toml, uv.lock and conda's files."""

from __future__ import annotations

import configparser
import contextlib
import io
import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from packaging.markers import InvalidMarker, Marker, default_environment
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.vendors.wheels import TORCH, normalise_name
from ci_matrix.workflows.scripts.calls import ReadFile

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

UNKNOWN_TEXT = "$"  # stands for a file that a script has changed in a way that cannot be told
USER_PIP_CONFIG = "~/.config/pip/pip.conf"

Settings = dict[str, list[str]]  # by an option's long name without its dashes, such as `index-url`

_LINUX = {"sys_platform": "linux", "platform_system": "Linux"}
_OPEN_MARKERS = ("extra", *(name for name in default_environment() if name not in _LINUX))
_LONGEST_LINE, _LONGEST_CONFIG = 2000, 100_000
_DEEP_TOML_KEY = re.compile(r"(?:\.[^.=,\n]{1,100}){100}")  # tomllib takes quadratic time and memory for one


class UnreadableError(Exception):
    """A file that may choose an install's build cannot be read. The message is its path."""


# Requirements


@dataclass(frozen=True)
class NamedPackage:
    """One requirement, such as `torch[opt]==2.8.0; python_version < "3.13"`."""

    typed: str  # without its marker
    name: str
    extras: tuple[str, ...] = ()
    version: str | None = None  # its pin, or the newest series that it allows, such as `2.8.*`
    has_unknown_version: bool = False
    location: str | None = None  # of the wheel or the source that it names
    condition: str = ""  # what is left of its marker on Linux
    is_for_linux: bool = True


@lru_cache(maxsize=4096)
def parse_requirement(text: str) -> NamedPackage | None:
    """Returns the package that a requirement or a wheel's path names. Returns None for a folder or a repository."""
    typed, _, marker = (part.strip() for part in text[:_LONGEST_LINE].partition(";"))
    condition = _open_condition(marker)
    scope: dict[str, Any] = {"condition": condition or "", "is_for_linux": condition is not None}
    known, has_unknown, _ = typed.partition("$")
    try:
        parsed = Requirement(typed)
    except InvalidRequirement:
        parsed = None
    if ".whl" in typed and not (parsed and parsed.url):
        name = re.split(r"-[\d*$]|\*", typed.rpartition("/")[2])[0]
        return NamedPackage(typed, normalise_name(name), location=typed.split()[-1], **scope)
    if parsed:
        version = _pinned_version(parsed.specifier)
        return NamedPackage(
            typed, normalise_name(parsed.name), tuple(parsed.extras), version, False, parsed.url, **scope
        )
    # Of `torch==$VERSION`, all that is known is the name.
    name, *rest = re.split(r"[<>=!~@(]", known, maxsplit=1)
    named = parse_requirement(name) if has_unknown and rest else None
    return named and NamedPackage(typed, named.name, named.extras, has_unknown_version=True, **scope)


def _pinned_version(specifiers: SpecifierSet) -> str | None:
    """Returns the version that specifiers fix, or else the newest series that their upper bound allows."""
    exact = [each.version for each in specifiers if each.operator in ("==", "===")]
    if exact:
        return max(exact, key=len).removeprefix("v")
    bounds = [each for each in specifiers if each.operator in ("<", "<=", "~=")]
    releases = [
        Version(each.version).release for each in bounds if each.operator != "~=" or each.version.count(".") > 1
    ]
    if not releases:
        return None
    major, minor, *_ = (*min(releases), 0)
    for series in (f"{major}.{each}" for each in range(minor, max(minor - 10, -1), -1)):
        if any(specifiers.contains(f"{series}.{patch}", prereleases=True) for patch in range(20)):
            return f"{series}.*"
    return None


def _open_condition(marker: str) -> str | None:
    """Returns what is left of a marker on Linux: "" where it surely holds, and None where it surely does not."""
    try:
        whole = str(Marker(marker)) if marker else ""
        left = []
        for clause in [whole] if " or " in whole else [part.strip("()") for part in whole.split(" and ")]:
            if not clause or any(name in clause for name in _OPEN_MARKERS):
                left.append(clause)
            elif not Marker(clause).evaluate(_LINUX):
                return None
    except (InvalidMarker, ValueError, KeyError, RecursionError):
        return marker
    return " and ".join(left)


@lru_cache(maxsize=256)
def requirement_lines(text: str) -> list[str]:
    """Returns the lines of a requirements file as pip joins them, without comments and a line's own options."""
    lines = re.sub(r"(?m)(?:^|[ \t])#.*", "", text).replace("\\\n", "").splitlines()
    stripped = (line[:_LONGEST_LINE].strip() for line in lines)
    return [line if line.startswith("-") else re.split(r"\s--\w", line)[0] for line in stripped if line]


# Settings


def pip_settings(variables: Mapping[str, str], environment: str, read_file: ReadFile) -> Settings:
    """Returns what pip's configuration files say of an install, where the job writes or names one."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == "/dev/null":
        return {}
    paths = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", USER_PIP_CONFIG]
    paths += [f"{environment}/pip.conf"] if environment.startswith("/") else []
    configs = [_ini(path, text) for path in paths if (text := read_file(path))]
    configs += [_ini(named, read_file(named))] if named else []
    return {
        name.replace("_", "-").removeprefix("--"): value.split()
        for section in ("global", "install")
        for config in configs
        if section in config
        for name, value in config.items(section)
    }


def with_pip_setting(text: str | None, key: str, value: str | None) -> str:
    """Returns pip's configuration after a `pip config set`, or with no value after an `unset`."""
    section, _, name = key.partition(".")
    try:
        config = _ini(USER_PIP_CONFIG, text or "")
    except UnreadableError:
        return UNKNOWN_TEXT
    config.read_dict({section: {name: value or ""}})
    if value is None:
        config.remove_option(section, name)
    with io.StringIO() as file:
        config.write(file)
        return file.getvalue()


def _ini(path: str, text: str | None) -> configparser.RawConfigParser:
    config = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        if text is not None and len(text) < _LONGEST_CONFIG:
            config.read_string(text)
            return config
    raise UnreadableError(path)


def uv_settings(named: str | None, project: str, read_file: ReadFile) -> Settings:
    """Returns what uv's settings say: those of the `named` file, or else the system's, the user's and the project's."""
    if named:
        tables = [_toml(named, read_file(named))]
    else:
        tables = [_toml(path, read_file(path) or "") for path in ("/etc/uv/uv.toml", "~/.config/uv/uv.toml")]
        tables.append(_uv_project_table(project, read_file))
    settings: Settings = {}
    for table in (each for whole in tables for each in (whole, _table(whole, "pip"))):
        for name, value in table.items():
            if name != "index":
                settings[name] = _texts(value) + settings.get(name, []) * isinstance(value, list)
        own: Settings = {}
        for index in _tables(table.get("index")):
            if not index.get("explicit"):
                name = "default-index" if index.get("default") else "index"
                own.setdefault(name, []).extend(_texts(index.get("url")))
        settings |= {name: urls + settings.get(name, []) for name, urls in own.items()}
    return settings


def _uv_project_table(project: str, read_file: ReadFile) -> Mapping[str, Any]:
    """Returns the nearest uv.toml, or the nearest `[tool.uv]` of a pyproject.toml, from the project's folder up."""
    for folder in (posixpath.join(project, "../" * depth) for depth in range(5)):
        if own := read_file(f"{folder}uv.toml"):
            return _toml(f"{folder}uv.toml", own)
        if table := _table(_pyproject(f"{folder}pyproject.toml", read_file), "tool", "uv"):
            return table
    return {}


# Projects


def pinned_requirements(path: str, extras: Sequence[str], read_file: ReadFile) -> list[str]:
    """Returns the pins of a pyproject.toml and its extras. What is not pinned is usually met by what is installed."""
    project = _table(_pyproject(path, read_file), "project")
    optional = {normalise_name(name): texts for name, texts in _table(project, "optional-dependencies").items()}
    texts = _texts(project.get("dependencies"))
    texts += [text for extra in extras for text in _texts(optional.get(normalise_name(extra)))]
    return [text for text in texts if "==" in text.partition(";")[0]]


def has_torch_source(path: str, read_file: ReadFile) -> bool:
    """Says whether a pyproject.toml tells uv to take torch from a source of the project's choice."""
    return any(TORCH in name for name in _table(_pyproject(path, read_file), "tool", "uv", "sources"))


def locked_torches(path: str, read_file: ReadFile) -> Iterator[tuple[str, str]]:
    """Yields the version and the index of each build of torch in a uv.lock."""
    text = read_file(path) or ""
    for package in _tables(_toml(path, text).get("package")) if TORCH in text else ():
        version, index = package.get("version"), _table(package, "source").get("registry")
        if package.get("name") == TORCH and isinstance(version, str) and isinstance(index, str):
            yield version, index


def conda_requirements(path: str, text: str) -> tuple[list[str], list[str]]:
    """Returns conda's and pip's requirements from an environment file, or from a plain list of conda's."""
    document = plain_yaml(text) if path.endswith((".yml", ".yaml")) else None
    if not isinstance(document, dict):
        return requirement_lines(text), []
    listed = document.get("dependencies")
    return _texts(listed), [each for table in _tables(listed) for each in _texts(table.get("pip"))]


@lru_cache(maxsize=64)
def plain_yaml(text: str) -> Any:
    """Returns a YAML file as plain data whose scalars are text, or None if it cannot be read."""
    with contextlib.suppress(BadInputError):  # it is for the file's own tool to say what is wrong with it
        return parse_yaml(text, "").plain() if text else None
    return None


def _pyproject(path: str, read_file: ReadFile) -> Mapping[str, Any]:
    return _toml(path, read_file(path) or "")


def _toml(path: str, text: str | None) -> Mapping[str, Any]:
    document = None if text is None else _parsed_toml(text)
    if document is None:
        raise UnreadableError(path)
    return document


@lru_cache(maxsize=64)  # each row of a matrix reads the same files
def _parsed_toml(text: str) -> Mapping[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return None if _DEEP_TOML_KEY.search(text) else tomllib.loads(text)
    return None


def _table(value: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _tables(value: Any) -> list[Mapping[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [str(item).lower() if isinstance(item, bool) else item for item in items if isinstance(item, str | bool)]
