"""The arguments of `docker run`, `docker exec`, `docker build` and `docker tag`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Mapping, Sequence

from ci_matrix.vendors.registry import VENDORS

_WRAPPERS = {name: options for vendor in VENDORS.values() for name, options in vendor.rules.docker_wrappers.items()}
_ENGINES = ("docker", "podman", "nerdctl", *_WRAPPERS)
# Every other long option takes a value.
_SWITCHES = re.compile(
    r"-[dfiPqt]*[diPqt]|--(?:rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|no-healthcheck"
    r"|oom-kill-disable|replace|sig-proxy|no-cache|load|push|force-rm|squash|disable-content-trust)"
)


@dataclass(frozen=True)
class DockerRun:
    """A `run` of an image, or an `exec` in a container."""

    subject: str  # what could not be filled in is still there, with its `$`
    is_exec: bool
    options: Sequence[str]
    command: Sequence[str]

    def values(self, *names: str) -> list[str]:
        """What was given to any of these options."""
        pairs = zip(["", *self.options], self.options)
        joined = (word.partition("=") for word in self.options)
        return [word for before, word in pairs if before in names] + [v for name, _, v in joined if name in names and v]


@dataclass(frozen=True)
class DockerBuild:
    tags: tuple[str, ...]
    context: str
    file: str  # `-` for the command's input
    arguments: Mapping[str, str]
    target: str | None = None


@dataclass(frozen=True)
class DockerTag:
    source: str
    tag: str


def docker_command(words: Sequence[str], variables: Mapping[str, str]) -> DockerRun | DockerBuild | DockerTag | None:
    """The engine may stand behind a wrapper, such as `sudo` or `timeout 1h`."""
    start = next((index + 1 for index, word in enumerate(words) if word in _ENGINES), len(words))
    head = [word for word in words[start : start + 2] if word not in ("container", "buildx", "image")]
    verb, *rest = [*head, *words[start + 2 :]] or [""]
    if verb in ("run", "create", "exec"):
        return _run([*_WRAPPERS.get(words[start - 1], ()), *rest], verb == "exec")
    if verb == "tag" and len(rest) == 2:
        return DockerTag(*rest)
    return _build(rest, variables) if verb == "build" else None


def _run(words: list[str], is_exec: bool) -> DockerRun | None:
    skip = False
    for index, word in enumerate(words):
        if skip:
            skip = False
        elif word.startswith("-"):
            skip = (
                not _SWITCHES.fullmatch(word) and not re.search("[= ]", word) and not re.match(r"-[a-z][/\dA-Z]", word)
            )
        elif word and (not word.startswith("$") or _is_the_subject(word, words[index + 1 : index + 2])):
            return DockerRun(word, is_exec, words[:index], words[index + 1 :])
    return None


def _is_the_subject(unknown: str, following: list[str]) -> bool:
    """A variable here may just as well hold options."""
    name = re.sub(r"\$\(.*\)|:[-+].*", "", unknown)
    if re.search(r"(?:flag|opt(?:ion)?|arg|mount|volume|device)s?\W*$", name, re.IGNORECASE):
        return not following
    if re.search("image|tag|[/:]", name, re.IGNORECASE):
        return True
    return not following or not (following[0].startswith(("-", "$")) or re.match(r"\w[\w.-]*[/:]", following[0]))


def _build(words: list[str], variables: Mapping[str, str]) -> DockerBuild:
    options: dict[str, list[str]] = {}
    context, pending = ".", None
    for word in words:
        name, has_value, value = word.partition("=")
        if pending:
            options.setdefault(pending, []).append(word)
            pending = None
        elif word.startswith("-") and has_value:
            options.setdefault(name, []).append(value)
        elif word.startswith("-") and word != "-":
            pending = None if word == "--pull" or (_SWITCHES.fullmatch(word) and word != "-t") else word
        elif word.startswith("<"):
            pending = "-f" if word == "<" else None
        else:
            context = word
    given = (text.partition("=") for text in options.get("--build-arg", ()))
    arguments = {name: value if has_value else variables.get(name, "") for name, has_value, value in given}
    default = context if context == "-" else f"{context}/Dockerfile"
    file = [default, *options.get("-f", ()), *options.get("--file", ())][-1]
    tags = (*options.get("-t", ()), *options.get("--tag", ()))
    return DockerBuild(tags, context, file, arguments, options.get("--target", [""])[-1] or None)
