"""What pip's and uv's configuration files and a pyproject.toml say about an install.

Python 3.8 has no TOML reader, so the few keys that matter are found by their usual spelling.
"""

from __future__ import annotations

import re
from typing import Callable, Iterator, Mapping, Optional, Sequence

ReadFile = Callable[[str], Optional[str]]

_PIP_FILES = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_SETTING = re.compile(r"(?m)^[ \t]{0,20}((?:extra-)?index-url|find-links|torch-backend|index-strategy) *[=:](.*)")
_HEADING = re.compile(r"(?m)^\[\[?([\w.-]{1,100})\]\]?")
_STRING = r""""[^"\n]{0,500}"|'[^'\n]{0,500}'"""
_LIST = re.compile(rf"(?m)^([\w-]{{1,100}}) *= *\[((?:{_STRING}|#.{{0,500}}\n|[\s,]){{0,3000}})\]")


def pip_settings(variables: Mapping[str, str], read_file: ReadFile) -> dict[str, str]:
    """The variables that have the effect of pip's configuration files, where the job writes or names one."""
    paths = filter(None, (*_PIP_FILES, variables.get("PIP_CONFIG_FILE")))
    return _as_variables("PIP", "\n".join(read_file(path) or "" for path in paths))


def uv_settings(read_file: ReadFile) -> dict[str, str]:
    """The variables that have the effect of uv.toml, or else of `[tool.uv]` in pyproject.toml."""
    own = read_file("uv.toml")
    settings: dict[str, str] = {}
    for name, body in _tables(own or read_file("pyproject.toml") or ""):
        name = f"tool.uv.{name}".rstrip(".") if own else name
        if name in ("tool.uv", "tool.uv.pip"):
            settings.update(_as_variables("UV", body))
        elif name == "tool.uv.index" and not re.search(r"(?m)^explicit *= *true", body):
            variable = "UV_DEFAULT_INDEX" if re.search(r"(?m)^default *= *true", body) else "UV_INDEX"
            urls = re.findall(r"""(?m)^url *= *["']([^"'\n]*)""", body)
            settings[variable] = " ".join([settings.get(variable, ""), *urls]).strip()
    return settings


def pinned_requirements(pyproject: str, extras: Sequence[str]) -> Iterator[str]:
    """Those of a project and its extras. One that is not pinned is usually met by what is installed already."""
    for table, body in _tables(pyproject):
        wanted = {"project": ["dependencies"], "project.optional-dependencies": extras}.get(table, ())
        for name, items in _LIST.findall(body) if wanted else ():
            texts = (text[1:-1] for text in re.findall(f"#.*|({_STRING})", items) if name in wanted)
            yield from (text for text in texts if "==" in text.partition(";")[0])


def has_torch_source(pyproject: str) -> bool:
    """Whether uv is told to take torch from a source of the project's choice."""
    return any(name.startswith("tool.uv.sources") and "torch" in name + body for name, body in _tables(pyproject))


def _tables(toml: str) -> Iterator[tuple[str, str]]:
    parts = ["", *_HEADING.split(toml)]
    return zip(parts[::2], parts[1::2])


def _as_variables(prefix: str, text: str) -> dict[str, str]:
    return {
        f"{prefix}_{name.upper().replace('-', '_')}": " ".join(
            re.findall(r"""[^\s"',[\]]+""", value.partition(" #")[0])
        )
        for name, value in _SETTING.findall(text)
    }
