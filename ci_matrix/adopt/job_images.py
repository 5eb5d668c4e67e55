"""The images that a hand-written job uses, for one row of its matrix."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ci_matrix.adopt.docker_commands import DockerBuild, DockerRun, WrittenDockerfile, docker_commands
from ci_matrix.plan.expressions import Partial, is_known, substitute, to_text, value_of
from ci_matrix.project.model import Images
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.dockerfile import base_image
from ci_matrix.vendors.model import Software

ReadFile = Callable[[str], str | None]  # by its path from the repository's root
Contexts = Mapping[str, Any]

_ENGINE = re.compile("docker|podman|nerdctl|FROM ")
_REFERENCE = re.compile(r"[\w.-]+(?::\d+)?(?:/[\w.-]+)+(?::[\w.-]+)?(?:@sha256:\w+)?", re.ASCII)


@dataclass(frozen=True)
class Place:
    node: Node
    line: int

    @classmethod
    def of(cls, text: str, node: Node) -> Place:
        """The line within a node, such as a script, on which the text stands."""
        node = node.origin or node
        typed = node.source.text[node.start : node.end].split("\n")
        lines = (number for number, line in enumerate(typed) if text in line and not line.lstrip().startswith("#"))
        return cls(node, node.line + next(lines, 0))


@dataclass(frozen=True)
class ImageUse:
    reference: str  # for one that the workflow builds, its base
    software: Software | None
    place: Place = field(compare=False)
    options: str = ""
    is_container: bool = False
    is_built: bool = False
    is_run: bool = True  # False where the job is only seen to build it

    @property
    def is_resolved(self) -> bool:
        return "$" not in self.reference


class ImageFinder:
    """For one workflow, whose jobs may run what another of them has built."""

    def __init__(self, workflow: Node, images: Images, read_file: ReadFile, callers: Sequence[Node] = ()) -> None:
        self._workflow, self._images, self._read_file, self._callers = workflow, images, read_file, callers
        self._bases: dict[str, str | None] = {}  # by tag
        self._written: dict[PurePosixPath, str] = {}

    def learn_builds(self, job: Node, contexts: Contexts) -> None:
        for _, command in self._commands(job, contexts):
            if isinstance(command, WrittenDockerfile):
                self._written[PurePosixPath(command.file)] = command.text
            elif isinstance(command, DockerBuild):
                self._bases |= dict.fromkeys(map(_tag_key, command.tags), self._base_of(command))

    def uses(self, job: Node, contexts: Contexts) -> list[ImageUse]:
        found = [*self._container(job, contexts), *self._started(job, contexts)]
        # Where a script in the repository starts it, the image is still named or built here.
        if not any(use.software or use.is_container for use in found):
            found += [use for use in self._only_named(job, contexts) if use.software]
        return list(dict.fromkeys(found))

    def _container(self, job: Node, contexts: Contexts) -> Iterator[ImageUse]:
        container = job.get("container")
        node = container and (container.get("image") or container)
        if not container or not node or not node.text:
            return
        value = value_of(node, contexts)
        options = substitute(container.text_at("options") or "", contexts)
        if isinstance(value, dict):
            options = to_text(value.get("options")) if is_known(value) else ""
            value = value.get("image")
        if reference := (to_text(value) if is_known(value) else substitute(node.text, contexts)).strip():
            yield self._use(reference, Place(node, node.line), job, options, is_container=True)

    def _started(self, job: Node, contexts: Contexts) -> Iterator[ImageUse]:
        for node, command in self._commands(job, contexts):
            if isinstance(command, DockerRun):
                place = Place.of(command.typed if command.typed in (node.text or "") else " run ", node)
                yield self._use(command.image, place, job, command.options)

    def _only_named(self, job: Node, contexts: Contexts) -> Iterator[ImageUse]:
        for node, command in self._commands(job, contexts):
            if isinstance(command, DockerBuild) and (base := self._base_of(command)):
                yield ImageUse(
                    base, self._images.resolve(base).software, Place.of("build", node), is_built=True, is_run=False
                )
        values = [*self._environment(job, None, contexts).values(), *contexts["matrix"].values()]
        for step in job.items_at("steps"):
            values += [
                substitute(node.text or "", contexts)
                for key in ("env", "with")
                for _, node in step.entries_at(key).values()
            ]
        for value in values:
            is_image = isinstance(value, str) and len(value) < 500 and _REFERENCE.fullmatch(value)
            if is_image and (":" in value or "." in value.partition("/")[0].strip(".")):
                yield self._use(value, Place(job, job.line), job)

    def _use(self, reference: str, typed: Place, job: Node, options: str = "", is_container: bool = False) -> ImageUse:
        reference = reference.removeprefix("docker://")
        is_built = _tag_key(reference) in self._bases
        reference = self._bases.get(_tag_key(reference)) or reference
        software = self._images.resolve(reference).software
        return ImageUse(
            reference, software, self._where_written(reference, typed, job), options, is_container, is_built
        )

    def _where_written(self, reference: str, typed: Place, job: Node) -> Place:
        """A bump changes the line that has the name in full, which may be in a matrix, an `env` or a caller."""
        if typed.node.text and reference in typed.node.text:
            return Place.of(reference, typed.node)
        for owner in filter(None, (job, *self._callers, self._workflow.get("env"), self._workflow.get("on"))):
            for node in owner.walk():
                if node.text and reference in node.text:
                    return Place.of(reference, node)
        return typed

    def _commands(
        self, job: Node, contexts: Contexts
    ) -> Iterator[tuple[Node, DockerRun | DockerBuild | WrittenDockerfile]]:
        for step in job.items_at("steps"):
            script, uses = step.get("run"), step.text_at("uses") or ""
            if script and script.text and _ENGINE.search(script.text):
                environment = self._environment(job, step, contexts)
                text = substitute(script.text, {**contexts, "env": Partial(environment)})
                yield from ((script, command) for command in docker_commands(text, environment))
            elif uses.startswith("docker/build-push-action"):
                scope = {**contexts, "env": Partial(self._environment(job, step, contexts))}
                inputs = {
                    name: substitute(node.text or "", scope) for name, (_, node) in step.entries_at("with").items()
                }
                arguments = dict(line.strip().partition("=")[::2] for line in inputs.get("build-args", "").split("\n"))
                file = inputs.get("file") or f"{inputs.get('context', '.')}/Dockerfile"
                yield (step, DockerBuild(tuple(re.split("[,\n]", inputs.get("tags", "").strip())), file, arguments))

    def _environment(self, job: Node, step: Node | None, contexts: Contexts) -> dict[str, str]:
        values: dict[str, str] = {}
        for owner in filter(None, (self._workflow, job, step)):
            scope = {**contexts, "env": Partial(values)}
            values |= {
                name: substitute(node.text or "", scope)[:2000] for name, (_, node) in owner.entries_at("env").items()
            }
        return values

    def _base_of(self, build: DockerBuild) -> str | None:
        path = PurePosixPath(re.sub(r"^(?:\$\{\{ *github.workspace *\}\}|\$\{?GITHUB_WORKSPACE\}?)/", "", build.file))
        is_inside = not path.is_absolute() and ".." not in path.parts
        text = self._written.get(path) or (self._read_file(str(path)) if is_inside else None)
        return base_image(text, build.arguments) if text else None


def _tag_key(tag: str) -> str:
    """Jobs spell one tag with different expressions: a step's output here, and the job's there."""
    return re.sub(r"\$\{\{.{0,1000}?\}\}", "*", tag.strip()).removesuffix(":latest") if tag[:1] != "$" else tag
