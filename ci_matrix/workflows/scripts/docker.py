"""Reads the arguments of `docker run`, `exec`, `build` and `tag`, and turns `docker compose` into such commands."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ci_matrix.project.dockerfile import fill_variables
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.workflows.scripts.calls import UNSEEN_VARIABLES, Call, ReadFile, parse_arguments, split_at_verb
from ci_matrix.workflows.scripts.package_files import plain_yaml

_WRAPPERS = {name: options for vendor in VENDORS.values() for name, options in vendor.rules.docker_wrappers.items()}
_ENGINES = ("docker", "podman", "nerdctl", *_WRAPPERS)
_GROUPS = ("container", "buildx", "image", "builder")  # `docker container run` is `docker run`
_VERBS = ("run", "create", "exec", "build", "tag", "compose")
_GLOBAL_OPTIONS_WITH_VALUE = "-[cHln]|--(?:config|context|host|log-level|namespace|builder|root|url|connection)"
# Every other option of `run` and `build` takes a value.
_SWITCHES = (
    r"-[diPqT]|--(?:rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|no-healthcheck|replace|load"
    r"|oom-kill-disable|sig-proxy|no-cache|push|force-rm|squash|disable-content-trust"
    r"|build|no-deps|service-ports|remove-orphans|quiet-pull|no-TTY)"
)
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_COMPOSE_OPTIONS_WITH_VALUE = (
    r"-[fpt]|--(?:file|profile|project-\w+|env-file|progress|ansi|exit-code-from|(?:wait-)?timeout|pull|scale|attach)"
)
_MOST_SERVICES = 50


@dataclass(frozen=True)
class DockerRun:
    """A `run` of an image, or an `exec` in a container."""

    subject: str  # what could not be filled in is still there, with its `$`
    is_exec: bool
    options: Sequence[str]
    command: Sequence[str]
    doubt: str | None = None  # why it may not run on this machine

    def values(self, *names: str) -> list[str]:
        """Returns what was given to any of these options."""
        return parse_arguments(self.options, rf"(?!(?:-t|{_SWITCHES})$).*").values(*names)

    def variables(self, outside: Mapping[str, str], read_file: ReadFile) -> dict[str, str]:
        """Returns what `--env-file` and `-e` set. A name with no value is passed on from `outside`."""
        texts = [read_file(path) for path in self.values("--env-file")]
        lines = [line.strip() for text in texts for line in (text or "").splitlines()]
        given = (line.partition("=") for line in (*lines, *self.values("-e", "--env")) if line and line[0] != "#")
        variables = {name: value if has_value else outside.get(name, f"${name}") for name, has_value, value in given}
        is_unseen = None in texts or any(name.startswith("$") for name in variables)
        return {**variables, UNSEEN_VARIABLES: "$"} if is_unseen else variables


@dataclass(frozen=True)
class DockerBuild:
    tags: Sequence[str]
    context: str
    file: str  # `-` for the command's input
    arguments: Mapping[str, str]
    target: str | None = None


@dataclass(frozen=True)
class DockerTag:
    source: str
    tag: str


DockerCommand = DockerRun | DockerBuild | DockerTag


def docker_commands(call: Call, read_file: ReadFile) -> list[DockerCommand]:
    """Returns what a call asks of a container engine, which may stand behind a wrapper that is not known here."""
    for index, word in enumerate(call.words):
        program = posixpath.basename(word)
        if program == "install":  # `pip install docker build`
            break
        if (engine := program.removesuffix("-compose")) in _ENGINES:
            rest = call.words[index + 1 :]
            words = rest if engine == program else ["compose", *rest]
            return _engine_commands(engine, words, call.variables, read_file)
    return []


def _engine_commands(
    engine: str, words: Sequence[str], variables: Mapping[str, str], read_file: ReadFile
) -> list[DockerCommand]:
    options, verb, rest = split_at_verb(words, (*_GROUPS, *_VERBS), _GLOBAL_OPTIONS_WITH_VALUE)
    if verb in _GROUPS:
        _, verb, rest = split_at_verb(rest, _VERBS, _GLOBAL_OPTIONS_WITH_VALUE)
    commands: list[DockerCommand] = []
    if verb == "compose":
        commands += _compose_commands(rest, variables, read_file)
    elif verb == "build":
        commands.append(_build(rest, variables))
    elif verb == "tag" and len(rest) == 2:
        commands.append(DockerTag(*rest))
    elif verb in ("run", "create", "exec") and (run := _run([*_WRAPPERS.get(engine, ()), *rest], verb == "exec")):
        commands.append(run)
    doubt = "its engine may be another machine's" if _may_be_remote(options, variables) else None
    return [replace(each, doubt=doubt) if isinstance(each, DockerRun) else each for each in commands]


def _may_be_remote(options: Sequence[str], variables: Mapping[str, str]) -> bool:
    given = parse_arguments(options, _GLOBAL_OPTIONS_WITH_VALUE)
    host = given.last("-H", "--host", "--url") or variables.get("DOCKER_HOST", "")
    context = given.last("-c", "--context", "--connection") or variables.get("DOCKER_CONTEXT", "")
    is_local_host = not host or re.match(r"unix:|tcp://(?:localhost|127\.)", host)
    return not is_local_host or context not in ("", "default", "rootless")


def _run(words: Sequence[str], is_exec: bool) -> DockerRun | None:
    is_value = False
    for index, word in enumerate(words):
        if is_value:
            is_value = False
        elif word.startswith("-"):
            has_own_value = re.search(r"[= ]|^-[a-z][/\dA-Z]", word)
            is_value = not has_own_value and not re.fullmatch(f"-[dfiPqt]*[diPqt]|{_SWITCHES}", word)
        elif word and (not word.startswith("$") or _is_the_subject(word, words[index + 1 : index + 2])):
            return DockerRun(word, is_exec, words[:index], words[index + 1 :])
    return None


def _is_the_subject(unknown: str, following: Sequence[str]) -> bool:
    """Guesses whether an unknown word is the image or the container. It may just as well hold options."""
    name = re.sub(r"\$\(.*\)|:[-+].*", "", unknown[:1000])
    if re.search(r"(?:flag|opt(?:ion)?|arg|mount|volume|device)s?\W*$", name, re.IGNORECASE):
        return not following
    if re.search("image|tag|[/:]", name, re.IGNORECASE):
        return True
    return not following or not (following[0].startswith(("-", "$")) or re.match(r"\w[\w.-]*[/:]", following[0]))


def _build(words: Sequence[str], variables: Mapping[str, str]) -> DockerBuild:
    given = parse_arguments(words, rf"(?!(?:--pull|{_SWITCHES})$).*")
    context = given.operands[-1] if given.operands else "."
    file = given.last("-f", "--file") or (context if context == "-" else f"{context}/Dockerfile")
    arguments = _build_arguments(given.values("--build-arg"), variables)
    return DockerBuild(given.values("-t", "--tag"), context, file, arguments, given.last("--target") or None)


def _build_arguments(texts: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    given = (text.partition("=") for text in texts)
    return {name: value if has_value else variables.get(name, "") for name, has_value, value in given}


# Compose


def _compose_commands(words: Sequence[str], variables: Mapping[str, str], read: ReadFile) -> Iterator[DockerCommand]:
    options, verb, arguments = split_at_verb(words, ("up", "run", "exec"), _COMPOSE_OPTIONS_WITH_VALUE)
    if not verb:
        return
    given = parse_arguments(options, _COMPOSE_OPTIONS_WITH_VALUE)
    files = given.values("-f", "--file") or [file for file in variables.get("COMPOSE_FILE", "").split(":") if file]
    services = _services(files or _default_files(read), variables, read)
    if verb == "up":
        profiles = {*given.values("--profile"), *variables.get("COMPOSE_PROFILES", "").split(",")}
        named = parse_arguments(arguments, _COMPOSE_OPTIONS_WITH_VALUE).operands
        for name, service in services.items():
            if name in named or (not named and service.is_in(profiles)):
                yield from service.commands(["--name", name], ())
    elif (run := _run(arguments, verb == "exec")) and run.subject in services:
        yield from [run] if run.is_exec else services[run.subject].commands(run.options, run.command)


def _default_files(read_file: ReadFile) -> list[str]:
    main = next(filter(read_file, _COMPOSE_FILES), _COMPOSE_FILES[0])
    return [main, main.replace(".", ".override.")]


def _services(files: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> dict[str, _Service]:
    """Returns the services by name. A later file's keys replace those of an earlier one."""
    settings: dict[str, dict[str, Any]] = {}
    for file in files:
        listed = _map(_map(plain_yaml(read_file(file) or "")).get("services"))
        for name, own in list(listed.items())[:_MOST_SERVICES]:
            settings[name] = {**settings.get(name, {}), **_map(own)}
    folder = posixpath.dirname(files[0]) or "."
    return {name: _Service(name, own, folder, variables) for name, own in settings.items()}


class _Service:
    """One service of a Compose file."""

    def __init__(self, name: str, settings: Mapping[str, Any], folder: str, variables: Mapping[str, str]) -> None:
        self._name, self._settings, self._folder, self._variables = name, settings, folder, variables

    def is_in(self, profiles: set[str]) -> bool:
        own = self._texts(self._settings.get("profiles"))
        return not own or bool(profiles.intersection(own))

    def commands(self, options: Sequence[str], command: Sequence[str]) -> Iterator[DockerCommand]:
        """Yields the commands that would build and start it."""
        image, build = self._text(self._settings.get("image")), self._settings.get("build")
        if build:
            image, keys = image or self._name, _map(build) or {"context": build}
            context = posixpath.join(self._folder, self._text(keys.get("context")))
            file = posixpath.join(context, self._text(keys.get("dockerfile")) or "Dockerfile")
            arguments = _build_arguments(self._texts(keys.get("args")), self._variables)
            yield DockerBuild((image,), context, file, arguments, self._text(keys.get("target")) or None)
        if image:
            yield DockerRun(image, False, [*self._options(), *options], command or self._command())

    def _options(self) -> Iterator[str]:
        settings = self._settings
        reserved = _map(_map(_map(settings.get("deploy")).get("resources")).get("reservations"))
        if reserved.get("devices") or settings.get("gpus"):
            yield "--gpus=all"
        if settings.get("privileged") == "true":
            yield "--privileged"
        options = {"runtime": "--runtime", "devices": "--device", "environment": "-e", "working_dir": "-w"}
        for key, option in options.items():
            yield from (f"{option}={text}" for text in self._texts(settings.get(key)))
        for volume in self._texts(settings.get("volumes")):
            yield f"-v={posixpath.join(self._folder, volume) if volume.startswith('.') else volume}"

    def _command(self) -> list[str]:
        command = self._settings.get("command")
        try:
            return self._texts(command) if isinstance(command, list) else shlex.split(self._text(command))
        except ValueError:  # Compose will say what is wrong with it
            return []

    def _texts(self, value: Any) -> list[str]:
        """Returns a text, a list, or a map as a list of texts. Compose takes `NAME=VALUE` wherever it takes a map."""
        if isinstance(value, dict):
            value = [name if item is None else f"{name}={item}" for name, item in value.items()]
        texts = [self._text(item) for item in (value if isinstance(value, list) else [value])]
        return [text for text in texts if text]

    def _text(self, value: Any) -> str:
        parts = value.split("$$") if isinstance(value, str) else []
        return "$".join(fill_variables(part, self._variables) for part in parts)


def _map(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
