"""The accelerator software that one row of a job runs: its images, and the wheels that it installs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ci_matrix.project.model import Image, Images, Target
from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.software.environment import lasting_installs
from ci_matrix.software.installs import Install
from ci_matrix.software.scripts import MAY_NOT_RUN, Build, Container
from ci_matrix.software.shell_words import EXPRESSION
from ci_matrix.software.wheels import TORCH
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import VENDORS, kind_hinted, parse_software
from ci_matrix.workflows.expressions import Contexts, is_known, substitute, to_text, value_of
from ci_matrix.workflows.guarding import action_step
from ci_matrix.workflows.places import Place
from ci_matrix.workflows.scopes import Scope, Scopes
from ci_matrix.workflows.steps import JobSteps

_REFERENCE = re.compile(r"[\w.-]+(?::\d+)?(?:/[\w.-]+)+(?::[\w.-]+)?(?:@sha256:\w+)?", re.ASCII)
# A variable may hold options.
_MAY_GIVE_DEVICES = re.compile(r"--device|--runtime[= ](?!runc|crun)|(?<!-\w)(?:^| )\$[^\s:=/]{0,200}(?!\S)")
# The variable speaks only to a vendor's runtime. Beside `--gpus` or CDI's `--device`, `void` is the usual value.
_HIDES_DEVICES = re.compile(r"\A(?!.*--(?:gpus|device)\b).*_VISIBLE_DEVICES=(?:void|none)\b", re.DOTALL)
_IMAGE_INPUT = re.compile(r"(?:.*[-_])?(?:image(?:[-_](?:name|uri))?|container)", re.IGNORECASE)


@dataclass(frozen=True)
class SoftwareUse:
    """An image, a wheel, or software that the job only states."""

    software: Software | None
    place: Place = field(compare=False, repr=False)
    image: str | None = None  # for one that the repository builds, its base
    wheel: Install | None = None
    doubt: str | None = None  # why it may not be what runs
    is_container: bool = False  # the job's own

    @property
    def has_release(self) -> bool:
        return bool(self.software and self.software.release)


class JobSoftware:
    """Reads one row of a job. A target's keys stand for what render would write into the job."""

    def __init__(
        self, scopes: Scopes, scope: Scope, job: Node, contexts: Contexts, images: Images, target: Target | None
    ) -> None:
        self._scopes, self._scope, self._job, self._contexts = scopes, scope, job, contexts
        self._images, self._target = images, target
        self._steps = JobSteps(scope.workflow, job, contexts, scopes.repository, self._target_variables())
        self.options = self._container_options() + "".join(f" {c.options}" for c in self._steps.scripts.containers)
        self.unresolved: list[str] = []  # texts whose expressions would tell more

    def uses(self) -> tuple[SoftwareUse, ...]:
        scripts = self._steps.scripts
        started = [use for container in scripts.containers for use in self._started(container)]
        own = list(self._job_container()) or self._wheels(scripts.installs, None)
        if started and not any(use.is_container for use in own):
            own = in_doubt(own, "it is installed on the host, and the job also starts a container")
        found = [*own, *started]
        if not any(use.software or use.is_container for use in found) and not self._publishes_images():
            found += [use for use in self._only_named() if use.software]
        told_kinds = {use.software.kind for use in found if use.software and use.has_release and not use.wheel}
        found = [use for use in found if not _is_plug_in(use, told_kinds)]
        if stated := self._stated():
            # What is stated stands for the job's container, and for every image that does not tell its own release.
            told = [use for use in found if use.wheel or (use.has_release and not use.is_container)]
            container = next((use for use in found if use.is_container and use.image), None)
            if container and not stated.image:
                stated = replace(container, software=stated.software, doubt=None)
            found = [stated, *(use for use in told if use.wheel or use.software != stated.software)]
        self.unresolved += [use.image for use in found if use.image]
        return tuple(dict.fromkeys(found))

    def _job_container(self) -> Iterator[SoftwareUse]:
        node = self._container_node()
        if node and (reference := image_name(node, self._contexts)):
            yield from self._image(reference, Place.at(node), self._steps.scripts.installs, is_container=True)

    def _container_node(self) -> Node | None:
        if self._target and self._target.keys.image and self._target.keys.container:
            return self._target.written["image"]
        inputs = (node for name, (_, node) in self._job.entries_at("with").items() if _IMAGE_INPUT.fullmatch(name))
        node = self._job.get("container", "image") or self._job.get("container") or next(inputs, None)
        return node if node and node.text else None

    def _container_options(self) -> str:
        container = self._job.get("container")
        value = value_of(container, self._contexts) if container and container.text else None
        if isinstance(value, dict) and is_known(value):  # `container: ${{ matrix.container }}`
            return to_text(value.get("options"))
        return substitute(self._job.text_at("container", "options") or "", self._contexts)

    def _started(self, container: Container) -> list[SoftwareUse]:
        place = self._place(container, container.file, re.escape(container.image), r"\b(?:run|create)\b")
        image, *wheels = self._image(container.image, place, container.installs)
        if not (image.software or _has_devices(container) or "$" in container.image):
            return []  # a service, or a tool
        self.unresolved += container.conditions
        doubt = MAY_NOT_RUN if container.conditions else None
        is_given_some = _has_devices(container) or _MAY_GIVE_DEVICES.search(container.options)
        if not is_given_some or _HIDES_DEVICES.search(container.options):
            doubt = doubt or "its container was not seen to be given a device"  # a host's default runtime may add one
        return in_doubt([image, *wheels], doubt)

    def _publishes_images(self) -> bool:
        """Such a job builds and names images that are meant for other machines."""
        steps = steps_of(self._job)
        last_script = next((step.text_at("run") or "" for step in reversed(steps) if "run" in step.entries), "")
        has_push = any(step.text_at("with", "push") not in (None, "false") for step in steps)
        return has_push or bool(re.search(r"\bdocker +push\b|\s--push\b", last_script))

    def _only_named(self) -> Iterator[SoftwareUse]:
        """A program that cannot be read may start an image that the job builds, or names in a variable."""
        for build in self._steps.scripts.builds.values():
            place = self._where_written(build.base, Place.within(self._job, r"\bbuild\b"))
            doubt = "the job builds it, and was not seen to start it"
            yield SoftwareUse(self._resolve(build.base).software, place, build.base, doubt=doubt)
        values = [*self._steps.environment.values(), *self._contexts["matrix"].values()]
        for step in steps_of(self._job):
            nodes = (node for key in ("env", "with") for _, node in step.entries_at(key).values())
            values += [substitute(node.text or "", self._contexts) for node in nodes]
        for value in values:
            is_image = isinstance(value, str) and len(value) < 500 and _REFERENCE.fullmatch(value)
            if is_image and (":" in value or "." in value.partition("/")[0].strip(".")):
                yield from self._image(value, Place.at(self._job), ())

    def _image(
        self, name: str, typed: Place, installs: Sequence[Install], *, is_container: bool = False
    ) -> list[SoftwareUse]:
        """The image, and then the wheels that are installed in it."""
        image = self._resolve(name.removeprefix("docker://"))
        reference = image.reference or name
        is_told = bool(image.software and image.software.release)
        build = self._steps.scripts.builds.get(reference) or self._steps.scripts.builds.get(f"{reference}:latest")
        build = build or self._scopes.build_of(self._scope, reference, look_everywhere=not is_told) or Build(reference)
        base = self._resolve(build.base).software
        if is_told and not (base and base.release):
            build, base = Build(reference, build.installs), image.software
        place = self._where_written(build.base, typed)
        software, wheels = base or image.software, self._wheels((*build.installs, *installs), build.base, typed)
        if software and any(use.wheel and use.wheel.package == TORCH for use in wheels):
            software = replace(software, torch=None)  # the image's own build of torch may be gone
        return [SoftwareUse(software, place, build.base, is_container=is_container), *wheels]

    def _resolve(self, name: str) -> Image:
        """What stands inside an expression tells nothing, since it may be the branch that is not taken."""
        image = self._images.resolve(re.sub(EXPRESSION, "$", name))
        return replace(image, reference=name) if "${{" in name else image

    def _wheels(self, installs: Sequence[Install], image: str | None, built: Place | None = None) -> list[SoftwareUse]:
        self.unresolved += [text for install in installs for text in install.unresolved]
        uses = []
        for install, doubt in lasting_installs(installs, image):
            name = re.escape(install.package).replace(r"\-", "[-_]")
            patterns = [*(rf"(?<![\w-]){text}(?![\w-])" for text in (re.escape(install.typed), name)), "install"]
            place = self._place(install, install.file, *patterns, otherwise=built)
            wheel = replace(install, doubt=None, unresolved=(), file=None, environment="")
            uses.append(SoftwareUse(install.software, place, wheel=wheel, doubt=doubt))
        return uses

    def _stated(self) -> SoftwareUse | None:
        """What a target says, or what the job tells ci-matrix's action or a remote workflow."""
        if self._target:
            given = {**self._target.step_inputs, **self._target.written}
        else:
            step = action_step(self._job)
            given = _values(step.entries_at("with") if step else {})
        node = given.get("image")
        name = image_name(node, self._contexts) if node and node.text else ""
        image = self._images.resolve(name if "$" not in name else "")
        for typed, text in (*self._typed(given.get("software")), *self._software_inputs()):
            with contextlib.suppress(ValueError):
                software = parse_software(substitute(text, self._contexts))
                return SoftwareUse(software, Place.at(node or typed), image.reference or None)
        if node and image.software and not self._container_node():  # the job's steps start it
            return SoftwareUse(image.software, Place.at(node), image.reference)
        return None

    def _typed(self, node: Node | None) -> list[tuple[Node, str]]:
        self.unresolved += [node.text] if node and node.text else []
        return [(node, node.text)] if node and node.text else []

    def _software_inputs(self) -> Iterator[tuple[Node, str]]:
        """Such as `cuda-version`, or the pair that pytorch/test-infra's reusable jobs take."""
        inputs = {name.lower().replace("_", "-"): n for name, n in _values(self._job.entries_at("with")).items()}
        kinds = {f"{kind}-{word}": kind for kind in VENDORS for word in ("version", "ver")}
        kinds["gpu-arch-version"] = inputs["gpu-arch-type"].text or "" if "gpu-arch-type" in inputs else ""
        for name, kind in kinds.items():
            yield from ((node, f"{kind} {text}") for node, text in self._typed(inputs.get(name)))

    def _target_variables(self) -> dict[str, str]:
        if not self._target:
            return {}
        variables = {name: substitute(node.text or "", self._contexts) for name, node in self._target.env.items()}
        if self._target.keys.image:
            name = image_name(self._target.written["image"], self._contexts)
            variables["CI_MATRIX_IMAGE"] = self._images.resolve(name).reference or name
        return variables

    def _place(
        self, found: Container | Install, file: str | None, *patterns: str, otherwise: Place | None = None
    ) -> Place:
        owner = (self._scopes.repository.source(file) if file else None) or self._steps.written_at.get(id(found))
        return Place.within(owner, *patterns) if owner else otherwise or Place.at(self._job)

    def _where_written(self, reference: str, typed: Place) -> Place:
        """A bump changes the line that has the name in full, which may be in a matrix, an `env` or a caller."""
        if reference in typed.text:
            return typed
        workflow = self._scope.workflow
        for owner in filter(None, (self._job, *self._scope.callers, workflow.get("env"), workflow.get("on"))):
            for node in owner.walk():
                if node.text and reference in node.text:
                    return Place.within(node, re.escape(reference))
        return typed


def image_name(node: Node, contexts: Contexts) -> str:
    """The image in a `container:` or `image:`. Expressions that only the run can tell are left as typed."""
    value = value_of(node, contexts)
    if isinstance(value, dict):  # `container: ${{ matrix.container }}` can be a whole map
        value = value.get("image")
    return (to_text(value) if is_known(value) else substitute(node.text or "", contexts)).strip()


def in_doubt(uses: Sequence[SoftwareUse], doubt: str | None) -> list[SoftwareUse]:
    return [replace(use, doubt=use.doubt or doubt) for use in uses]


def _has_devices(container: Container) -> bool:
    return bool(kind_hinted("options", container.options)) or "--privileged" in container.options


def _is_plug_in(use: SoftwareUse, told_kinds: set[str]) -> bool:
    """A wheel such as torch-npu brings no runtime. It uses the image's, so it adds nothing where that is known."""
    is_untold = bool(use.wheel and use.wheel.package != TORCH and not use.has_release)
    return is_untold and bool(use.software and use.software.kind in told_kinds)


def _values(entries: Mapping[str, tuple[Node, Node]]) -> dict[str, Node]:
    return {name: node for name, (_, node) in entries.items()}
