"""The `docker run` and `docker build` commands in a step's script, as far as can be told without running it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_EXPRESSION = r"\$\{\{.{0,1000}?\}\}"
_WORD = re.compile(
    rf"""(?P<comment>(?<!\S)\#.*)|(?P<end>[\n;&|()])
    |(?:{_EXPRESSION}|\$\([^()\n]{{0,500}}\)|"(?:\\[\s\S]|[^"\\])*"?|'[^']*'?|\\.|[^\s;&|()"'\\])+""",
    re.VERBOSE,
)
_VARIABLE = re.compile(rf"{_EXPRESSION}|\$(\w{{1,100}})|\$\{{(\w{{1,100}})(?::-([^{{}}]{{0,500}}))?\}}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w{0,100})=(.*)", re.DOTALL)
_HEREDOC = re.compile(r"<<-? ?['\"]?(\w{1,40})[^\n]{0,500}\n")
_ENGINES = ("docker", "podman", "nerdctl", "nvidia-docker")
# Every other long option takes a value.
_SWITCHES = re.compile(
    r"-[dfiPqt]*[diPqt]|--(?:rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|no-healthcheck"
    r"|oom-kill-disable|replace|sig-proxy|no-cache|load|push|force-rm|squash|disable-content-trust)"
)
_STDIN = "-"
_LONGEST_VALUE = 2000


@dataclass(frozen=True)
class DockerRun:
    image: str  # what could not be filled in is still there, with its `$`
    typed: str
    options: str


@dataclass(frozen=True)
class DockerBuild:
    tags: tuple[str, ...]
    file: str
    arguments: Mapping[str, str]


@dataclass(frozen=True)
class WrittenDockerfile:
    """One that a script holds in a here-document."""

    file: str
    text: str


def docker_commands(
    script: str, environment: Mapping[str, str]
) -> Iterator[DockerRun | DockerBuild | WrittenDockerfile]:
    variables = dict(environment)
    yield from _written_dockerfiles(script, variables)
    for words in _commands(script):
        start = next((index + 1 for index, word in enumerate(words) if word in _ENGINES), None)
        if start is None or words[0] == "echo":
            for word in words[words[0] == "export" :][:1]:
                if assigned := _ASSIGNMENT.fullmatch(word):
                    variables[assigned[1]] = _expanded(assigned[2], variables)
            continue
        verb, *rest = [
            word for word in words[start : start + 2] if word not in ("container", "buildx", "image")
        ] + words[start + 2 :] or [""]
        if verb in ("run", "create") and (run := _run(rest, variables)):
            yield run
        elif verb == "build":
            yield _build([_expanded(word, variables) for word in rest])


def _commands(script: str) -> Iterator[list[str]]:
    words: list[str] = []
    for token in _WORD.finditer(script.replace("\\\n", " ") + "\n"):
        if token["end"] and words:
            yield words
            words = []
        elif not token["end"] and not token["comment"]:
            words.append(token[0])


def _expanded(word: str, variables: Mapping[str, str]) -> str:
    def fill(match: re.Match[str]) -> str:
        return variables.get(match[1] or match[2]) or match[3] or match[0]

    unquoted = re.sub(rf"({_EXPRESSION})|[\"']", lambda match: match[1] or "", word[:_LONGEST_VALUE])
    return _VARIABLE.sub(fill, unquoted)[:_LONGEST_VALUE]


def _run(words: list[str], variables: Mapping[str, str]) -> DockerRun | None:
    values = [_expanded(word, variables) for word in words]
    skip = False
    for index, value in enumerate(values):
        if skip:
            skip = False
        elif value.startswith("-"):
            skip = not _SWITCHES.fullmatch(value) and not re.search("[= ]", value)
        elif value and (not value.startswith("$") or _is_the_image(value, values[index + 1 :])):
            return DockerRun(value, words[index].strip("\"'"), " ".join(values[:index]))
    return None


def _is_the_image(unknown: str, following: list[str]) -> bool:
    """A variable here may just as well hold options."""
    if re.search("image|container|tag|[/:]", re.sub(r"\$\(.*\)", "", unknown), re.IGNORECASE):
        return True
    return not following or not (following[0].startswith(("-", "$")) or re.match(r"\w[\w.-]*[/:]", following[0]))


def _build(words: list[str]) -> DockerBuild:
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
        elif not re.match("[0-9]?[<>]", word):
            context = word
    arguments = dict(text.partition("=")[::2] for text in options.get("--build-arg", ()))
    file = [*options.get("-f", ()), *options.get("--file", ()), f"{context}/Dockerfile"][0]
    return DockerBuild(
        (*options.get("-t", ()), *options.get("--tag", ())), _STDIN if context == _STDIN else file, arguments
    )


def _written_dockerfiles(script: str, variables: Mapping[str, str]) -> Iterator[WrittenDockerfile]:
    position = 0
    while opening := _HEREDOC.search(script, position):
        closing = re.compile(rf"(?m)^[ \t]{{0,40}}{opening[1]}$").search(script, opening.end())
        position = closing.start() if closing else len(script)
        line = script[script.rfind("\n", 0, opening.start()) + 1 : opening.end()]
        file, body = re.search(r"> ?['\"]?([\w./-]+)", line[-1000:]), script[opening.end() : position]
        if re.search(r"(?m)^ {0,40}FROM ", body):
            text = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2]) or match[0], body)
            yield WrittenDockerfile(file[1] if file else _STDIN, text)
