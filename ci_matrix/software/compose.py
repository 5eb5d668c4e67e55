"""What `docker compose` does, as the `docker build`, `run` and `exec` commands that would do the same."""

from __future__ import annotations

import posixpath
import re
from typing import Any, Callable, Iterator, Mapping, Sequence

from ci_matrix.software.docker_commands import DockerBuild, DockerRun, docker_command
from ci_matrix.software.shell_words import fields, fill_variables, split_commands

ReadYaml = Callable[[str], Any]  # from a path to plain data whose scalars are text; None if it cannot be read

_USUAL_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_COMMAND = re.compile(r"(?:docker|podman|nerdctl)[ -]compose")
_OPTIONS_WITH_VALUE = re.compile(
    r"-[fpt]|--(?:file|profile|project-\w+|env-file|progress|ansi|exit-code-from|(?:wait-)?timeout|pull|scale|attach)"
)
_MOST_SERVICES = 50


def compose_commands(
    words: Sequence[str], variables: Mapping[str, str], read_yaml: ReadYaml
) -> Iterator[DockerRun | DockerBuild]:
    ends = range(1, 6) if "compose" in "".join(words[:5]) else ()
    start = next((end for end in ends if _COMMAND.search(" ".join(words[:end]))), None)
    if start is None:
        return
    rest = [
        part for word in words[start:] for part in (word.split("=", 1) if word[:5] in ("--fil", "--pro") else [word])
    ]
    at = next((index for index, word in enumerate(rest) if word in ("up", "run", "exec")), None)
    if at is None:
        return
    verb, arguments = rest[at], rest[at + 1 :]
    files = _given(rest[:at], "-f", "--file") or list(filter(None, variables.get("COMPOSE_FILE", "").split(":")))
    files = files or _default_files(read_yaml)
    folder = posixpath.dirname(files[0]) or "."
    settings: dict[str, dict[str, Any]] = {}
    for file in files:
        for name, own in list(_map(_map(read_yaml(file)).get("services")).items())[:_MOST_SERVICES]:
            settings[name] = {**settings.get(name, {}), **_map(own)}
    services = {name: _Service(name, own, folder, variables) for name, own in settings.items()}
    if verb == "up":
        profiles = {*_given(rest[:at], "--profile"), *variables.get("COMPOSE_PROFILES", "").split(",")}
        pairs = zip(["", *arguments], arguments)
        named = [word for before, word in pairs if word[:1] != "-" and not _OPTIONS_WITH_VALUE.fullmatch(before)]
        for name, service in services.items():
            if name in named if named else service.is_in(profiles):
                yield from service.commands(["--name", name], ())
        return
    typed = docker_command(["docker", verb, *(word for word in arguments if not _is_own_switch(word))], variables)
    if isinstance(typed, DockerRun) and typed.subject in services:
        yield from [typed] if typed.is_exec else services[typed.subject].commands(typed.options, typed.command)


class _Service:
    def __init__(self, name: str, settings: Mapping[str, Any], folder: str, variables: Mapping[str, str]) -> None:
        self._name, self._settings, self._folder, self._variables = name, settings, folder, variables

    def is_in(self, profiles: set[str]) -> bool:
        own = self._texts(self._settings.get("profiles"))
        return not own or bool(profiles.intersection(own))

    def commands(self, options: Sequence[str], command: Sequence[str]) -> Iterator[DockerRun | DockerBuild]:
        image, build = self._text(self._settings.get("image")), self._settings.get("build")
        if build:
            image, keys = image or self._name, _map(build) or {"context": build}
            context = posixpath.join(self._folder, self._text(keys.get("context")))
            file = posixpath.join(context, self._text(keys.get("dockerfile")) or "Dockerfile")
            given = (text.partition("=") for text in self._texts(keys.get("args")))
            arguments = {name: value if has else self._variables.get(name, "") for name, has, value in given}
            yield DockerBuild((image,), context, file, arguments, self._text(keys.get("target")) or None)
        if image:
            yield DockerRun(image, False, [*self._options(), *options], command or self._command())

    def _options(self) -> Iterator[str]:
        settings = self._settings
        reserved = _map(_map(_map(settings.get("deploy")).get("resources")).get("reservations"))
        yield from ["--gpus=all"] if reserved.get("devices") or settings.get("gpus") else ()
        yield from ["--privileged"] if settings.get("privileged") in (True, "true") else ()
        for key, option in (
            ("runtime", "--runtime"),
            ("devices", "--device"),
            ("environment", "-e"),
            ("working_dir", "-w"),
        ):
            yield from (f"{option}={text}" for text in self._texts(settings.get(key)))
        for volume in self._texts(settings.get("volumes")):
            yield f"-v={posixpath.join(self._folder, volume) if volume.startswith('.') else volume}"

    def _command(self) -> list[str]:
        command = self._settings.get("command")
        if isinstance(command, list):
            return self._texts(command)
        return [
            text for each in split_commands(self._text(command))[:1] for word in each.words for text in fields(word, {})
        ]

    def _texts(self, value: Any) -> list[str]:
        """Compose takes a list of `NAME=VALUE` wherever it takes a map."""
        if isinstance(value, dict):
            value = [name if item is None else f"{name}={item}" for name, item in value.items()]
        return list(filter(None, map(self._text, value if isinstance(value, list) else [value])))

    def _text(self, value: Any) -> str:
        parts = value.split("$$") if isinstance(value, str) else []
        return "$".join(fill_variables(part, self._variables) for part in parts)


def _default_files(read_yaml: ReadYaml) -> list[str]:
    main = next(filter(read_yaml, _USUAL_FILES), _USUAL_FILES[0])
    return [main, main.replace(".", ".override.")]


def _is_own_switch(word: str) -> bool:
    """One that `docker run` lacks, and would take to have a value."""
    return word in ("-T", "--build", "--no-deps", "--service-ports", "--remove-orphans", "--quiet-pull", "--no-TTY")


def _given(words: Sequence[str], *options: str) -> list[str]:
    return [word for before, word in zip(["", *words], words) if before in options]


def _map(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
