"""Finds what one row of a job requires of a runner, its images and its wheels, and judges each against a host."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import numbers, same_series
from ci_matrix.project.model import Image, Images, Target
from ci_matrix.project.workflow_syntax import is_computed, replace_expressions, steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.fit import judge_fit, judge_image_settings
from ci_matrix.vendors.model import Host, Needs, Software, TeamRule
from ci_matrix.vendors.registry import VENDORS, kind_hinted, parse_software, shows_compat
from ci_matrix.vendors.wheels import TORCH
from ci_matrix.workflows.expressions import Contexts, is_known, substitute, to_text, value_of
from ci_matrix.workflows.guarding import action_step
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.scopes import Scope, Scopes
from ci_matrix.workflows.scripts.environments import COMPAT, is_bare_image, lasting_installs
from ci_matrix.workflows.scripts.installers import Install
from ci_matrix.workflows.scripts.reader import Build, Container
from ci_matrix.workflows.steps import JobSteps

_REFERENCE = re.compile(r"[\w.-]+(?::\d+)?(?:/[\w.-]+)+(?::[\w.-]+)?(?:@sha256:\w+)?", re.ASCII)
# A variable may hold options.
_MAY_GIVE_DEVICES = re.compile(r"--device|--runtime[= ](?!runc|crun)|(?<!-\w)(?:^| )\$[^\s:=/]{0,200}(?!\S)")
# The variable speaks only to a vendor's runtime. Beside `--gpus` or CDI's `--device`, `void` is the usual value.
_HIDES_DEVICES = re.compile(r"\A(?!.*--(?:gpus|device)\b).*_VISIBLE_DEVICES=(?:void|none)\b", re.DOTALL)
_IMAGE_INPUT = re.compile(r"(?:.*[-_])?(?:image(?:[-_](?:name|uri))?|container)", re.IGNORECASE)


@dataclass(frozen=True)
class Requirement(Needs):
    """An image, a wheel or bare software that a runner may be asked to run, with the line that asks for it.

    Its base, `Needs`, is the part that preflight also judges on the runner.
    """

    image: str | None = None  # None for a wheel; for an image that the repository builds, its base
    wheel: Install | None = None
    doubt: str | None = None  # why it may not be what runs
    is_release_known_elsewhere: bool = False
    seen_on: datetime.date | None = None  # set where the files do not tell it, and a run did
    passed_with: tuple[str, ...] = ()  # the drivers on which a run showed that the job has forward compatibility
    place: Place | None = field(default=None, compare=False, repr=False)
    silenced_at: Place | None = field(default=None, repr=False)  # its line, if a comment there can silence findings
    environment: Mapping[str, str] = field(default_factory=dict, compare=False)  # the image's, if it was inspected

    @property
    def title(self) -> str:
        what = f"the wheel {self.wheel.typed}" if self.wheel else f"the image {self.image}" if self.image else ""
        return f"{what or 'the toolkit'}, as seen on {self.seen_on}" if self.seen_on else what

    @property
    def has_release(self) -> bool:
        return bool(self.software and self.software.release)

    @property
    def unpinned(self) -> Finding | None:
        """Returns the warning for a torch that follows PyPI. It holds on any runner."""
        if not (self.wheel and self.wheel.is_unpinned):
            return None
        message = f"{self.wheel.typed} is not pinned, so the CUDA release that it brings can change any night"
        fix = "pin its version, or name the build with --index-url https://download.pytorch.org/whl/cuXYZ"
        evidence = (
            "PyPI's torch moves to a newer CUDA with some releases, and the runner's driver may be too old for it"
        )
        return Finding.of("unpinned-torch", Verdict.WARN, message, fix, evidence=evidence)

    def judge(self, host: Host, team_rules: Sequence[TeamRule]) -> list[Finding]:
        """Returns the findings of it on a host. Software that may not be what runs gives at worst a warning."""
        has_passed = any(same_series(driver, host.driver or "") for driver in self.passed_with)
        of_software, *others = judge_fit(replace(self, lacks_compat=False) if has_passed else self, host, team_rules)
        if has_passed and self.lacks_compat and of_software.verdict is not Verdict.OK:
            of_software = replace(of_software, message=f"{of_software.message}; `sync` saw the job pass on this driver")
        if self.seen_on and of_software.verdict is Verdict.MISMATCH:
            of_software = replace(of_software, fix=f"{of_software.fix}; after the job's next run, `ci-matrix sync`")
        if of_software.rule != "team-rule":
            others += judge_image_settings(self.environment, host)
        if of_software.rule == "unknown-software" and self.unpinned:
            of_software = self.unpinned
        is_told_elsewhere = of_software.rule == "unknown-software" and self.is_release_known_elsewhere
        found = others if is_told_elsewhere else [of_software, *others]
        return [self._with_doubt(finding) for finding in found if not self.silences(finding)]

    def silences(self, finding: Finding) -> bool:
        return bool(self.silenced_at and self.silenced_at.ignores(finding.rule))

    def in_doubt(self, doubt: str | None) -> Requirement:
        """Returns it with this doubt, unless it has one."""
        return replace(self, doubt=doubt) if doubt and not self.doubt else self

    def _with_doubt(self, finding: Finding) -> Finding:
        if self.doubt and finding.verdict is Verdict.MISMATCH:
            return finding.with_verdict(Verdict.WARN, message=f"{finding.message}; but {self.doubt}")
        return finding


class RowReader:
    """Finds the requirements of one row of a job. A target's keys stand for what render would write into the job."""

    def __init__(
        self, scopes: Scopes, scope: Scope, job: Node, contexts: Contexts, images: Images, target: Target | None
    ) -> None:
        self._scopes, self._scope, self._job, self._contexts = scopes, scope, job, contexts
        self._images, self._target = images, target
        self._steps = JobSteps(scope.workflow, job, contexts, scopes.repository, self._target_variables())
        self._scripts = self._steps.scripts
        self.options = " ".join([self._steps.container_options, *(each.options for each in self._scripts.containers)])
        self.runs_pytest, self.work = self._scripts.runs_pytest, self._scripts.work
        self.programs = " ".join(self._scripts.programs)
        self.unjudged: list[str] = []  # accelerator packages that it installs, and that tell no release
        self.unresolved: list[str] = []  # texts whose expressions would tell more

    def requirements(self) -> list[Requirement]:
        """Returns the job's own container or what it states, and then its other images and its wheels."""
        started = [each for container in self._scripts.containers for each in self._started(container)]
        own, wheels = self._job_container()
        if started and not own:
            wheels = [
                each.in_doubt("it is installed on the host, and the job also starts a container") for each in wheels
            ]
        found = [*wheels, *started]
        if not own and not any(each.software for each in found) and not self._publishes_images():
            found += [each for each in self._only_named() if each.software]
        images = [each for each in (own, *found) if each and not each.wheel]
        told_kinds = {each.software.kind for each in images if each.software and each.has_release}
        found = [each for each in found if not _is_plug_in(each, told_kinds) and not _is_also_sure(each, found)]
        if stated := self._stated():
            # What is stated stands for the job's container, and for every image that does not tell its own release.
            own = replace(own, software=stated.software) if own and own.image and not stated.image else stated
            found = [each for each in found if each.wheel or (each.has_release and each.software != stated.software)]
        found = [own, *dict.fromkeys(found)] if own else list(dict.fromkeys(found))
        self.unresolved += [each.image for each in found if each.image]
        return found

    @property
    def installs_cpu_torch(self) -> bool:
        """Says whether the last torch that the job's own steps install is surely a build for the CPU."""
        last = next((each for each in reversed(self._scripts.installs) if each.package == TORCH), None)
        return bool(last and last.is_installed and not (last.software or last.is_unknown or last.doubt))

    # Images

    def _job_container(self) -> tuple[Requirement | None, list[Requirement]]:
        """Returns the job's own container if it has one, and the wheels that its steps install."""
        node = self._container_node()
        if node and (reference := image_name(node, self._contexts)):
            container, *wheels = self._image(reference, Place.at(node), self._scripts.installs)
            return container, wheels
        return None, self._wheels(self._scripts.installs, None)

    def _container_node(self) -> Node | None:
        if self._target and self._target.keys.image and self._target.keys.container:
            return self._target.written["image"]
        inputs = (node for name, node in self._job.values_at("with").items() if _IMAGE_INPUT.fullmatch(name))
        node = self._job.get("container", "image") or self._job.get("container") or next(inputs, None)
        return node if node and node.text else None

    def _started(self, container: Container) -> list[Requirement]:
        place = self._place(container, re.escape(container.image), r"\b(?:run|create)\b")
        image, *wheels = self._image(container.image, place, container.installs)
        has_devices = bool(kind_hinted("options", container.options)) or "--privileged" in container.options
        if not (image.software or has_devices or "$" in container.image):
            return []  # a service, or a tool
        self.unresolved += container.conditions
        doubt = container.doubt
        if not (has_devices or _MAY_GIVE_DEVICES.search(container.options)) or _HIDES_DEVICES.search(container.options):
            doubt = doubt or "its container was not seen to be given a device"  # a host's default runtime may add one
        return [each.in_doubt(doubt) for each in (image, *wheels)]

    def _publishes_images(self) -> bool:
        """Says whether the job pushes images, in which case those that it builds and names are for other machines."""
        steps = steps_of(self._job)
        last_script = next((step.text_at("run") or "" for step in reversed(steps) if "run" in step.entries), "")
        has_push = any(step.text_at("with", "push") not in (None, "false") for step in steps)
        return has_push or bool(re.search(r"\bdocker +push\b|\s--push\b", last_script))

    def _only_named(self) -> Iterator[Requirement]:
        """Yields the images that the job builds or names in a variable, which a program that is not read may start."""
        for build in self._scripts.builds.values():
            place = self._where_written(build.base, Place.within(self._job, r"\bbuild\b"))
            doubt = "the job builds it, and was not seen to start it"
            yield Requirement(self._resolve(build.base).software, image=build.base, doubt=doubt, place=place)
        values = [*self._steps.environment.values(), *self._contexts["matrix"].values()]
        for step in steps_of(self._job):
            nodes = (*step.values_at("env").values(), *step.values_at("with").values())
            values += [substitute(node.text or "", self._contexts) for node in nodes]
        for value in values:
            is_image = isinstance(value, str) and len(value) < 500 and _REFERENCE.fullmatch(value)
            if is_image and (":" in value or "." in value.partition("/")[0].strip(".")):
                yield from self._image(value, Place.at(self._job), ())

    def _image(self, name: str, typed: Place, installs: Sequence[Install]) -> list[Requirement]:
        """Returns the image, and then the wheels that are installed in it."""
        image = self._resolve(name.removeprefix("docker://"))
        reference = image.reference or name
        is_told = bool(image.software and image.software.release)
        build = self._scripts.builds.get(reference) or self._scripts.builds.get(f"{reference}:latest")
        build = build or self._scopes.build_of(self._scope, reference, look_everywhere=not is_told) or Build(reference)
        base = self._resolve(build.base).software
        if is_told and not (base and base.release):
            build, base = Build(reference, build.installs), image.software
        software, wheels = base or image.software, self._wheels((*build.installs, *installs), build.base)
        if software and any(each.wheel and each.wheel.package == TORCH for each in wheels):
            software = replace(software, torch=None)  # the image's own build of torch may be gone
        return [Requirement(software, image=build.base, place=self._where_written(build.base, typed)), *wheels]

    def _resolve(self, name: str) -> Image:
        """Returns the image of a name. What stands in an expression tells nothing, as it may be a branch not taken."""
        image = self._images.resolve(replace_expressions(name, lambda _: "$"))
        return replace(image, reference=name) if is_computed(name) else image

    # Wheels

    def _wheels(self, installs: Sequence[Install], image: str | None) -> list[Requirement]:
        self.unresolved += [text for install in installs for text in install.unresolved]
        self.unjudged += [install.package for install in installs if install.is_unjudged]
        is_remote = "uses" in self._job.entries  # what it runs in cannot be seen
        has_compat = is_remote or COMPAT in (*installs, *self._scripts.installs) or shows_compat(self.options)
        in_image = self._resolve(image).software if image else None
        found = []
        for install in lasting_installs(installs, image):
            lacks_compat = not has_compat and not may_bring_compat(image, in_image, install.software)
            name = re.escape(install.package).replace(r"\-", "[-_]")
            patterns = [*(rf"(?<![\w-]){text}(?![\w-])" for text in (re.escape(install.typed), name)), "install"]
            # Without its circumstances, one wheel is equal wherever it is installed.
            wheel = replace(install, doubt=None, unresolved=(), file=None, environment="")
            place = self._place(install, *patterns)
            found.append(
                Requirement(install.software, lacks_compat=lacks_compat, wheel=wheel, doubt=install.doubt, place=place)
            )
        return found

    # What the job states

    def _stated(self) -> Requirement | None:
        """Returns what a target says, or what the job tells ci-matrix's action or a remote workflow."""
        if self._target:
            given = {**self._target.step_inputs, **self._target.written}
        else:
            step = action_step(self._job)
            given = step.values_at("with") if step else {}
        node = given.get("image")
        name = image_name(node, self._contexts) if node and node.text else ""
        image = self._images.resolve(name if "$" not in name else "")
        stating = [(kind, each) for kind, each in self._stating_nodes(given) if each and each.text]
        self.unresolved += [each.text or "" for _, each in stating]
        for kind, typed in stating:
            with contextlib.suppress(ValueError):
                software = parse_software(substitute(f"{kind} {typed.text}", self._contexts))
                return Requirement(software, image=image.reference or None, place=Place.at(node or typed))
        if node and image.software and not self._container_node():  # the job's steps start it
            return Requirement(image.software, image=image.reference, place=Place.at(node))
        return None

    def _stating_nodes(self, given: Mapping[str, Node]) -> Iterator[tuple[str, Node | None]]:
        """Yields each key that can state a release, after the vendor that it is for, if its value does not say that.

        A remote workflow's inputs are such as `cuda-version`, or the pair that pytorch/test-infra's jobs take.
        """
        yield "", given.get("software")
        inputs = {name.lower().replace("_", "-"): node for name, node in self._job.values_at("with").items()}
        yield from ((kind, inputs.get(f"{kind}-{word}")) for kind in VENDORS for word in ("version", "ver"))
        arch_type = inputs.get("gpu-arch-type")
        yield (arch_type and arch_type.text) or "", inputs.get("gpu-arch-version")

    def _target_variables(self) -> dict[str, str]:
        if not self._target:
            return {}
        variables = {name: substitute(node.text or "", self._contexts) for name, node in self._target.env.items()}
        if self._target.keys.image:
            name = image_name(self._target.written["image"], self._contexts)
            variables["CI_MATRIX_IMAGE"] = self._images.resolve(name).reference or name
        return variables

    # Where each is written

    def _place(self, found: Container | Install, *patterns: str) -> Place:
        owner = (self._scopes.repository.source(found.file) if found.file else None) or found.step
        return Place.within(owner, *patterns) if owner else Place.at(self._job)

    def _where_written(self, reference: str, typed: Place) -> Place:
        """Returns the line that a bump would change: that with the whole name, maybe in a matrix, `env` or a caller."""
        if reference in typed.text:
            return typed
        workflow = self._scope.workflow
        for owner in (self._job, *self._scope.callers, workflow.get("env"), workflow.get("on")):
            for node in owner.walk() if owner else ():
                if node.text and reference in node.text:
                    return Place.within(node, re.escape(reference))
        return typed


def image_name(node: Node, contexts: Contexts) -> str:
    """Returns the image in a `container:` or `image:`. Expressions that only the run can tell are left as typed."""
    value = value_of(node, contexts)
    if isinstance(value, dict):  # `container: ${{ matrix.container }}` can be a whole map
        value = value.get("image")
    return (to_text(value) if is_known(value) else substitute(node.text or "", contexts)).strip()


def may_bring_compat(image: str | None, in_image: Software | None, wheel: Software | None) -> bool:
    """Says whether an image may hold forward compatibility for a wheel. A vendor's holds that for its own release."""
    if not image or not wheel:
        return False
    if in_image and in_image.release:
        return in_image.kind == wheel.kind and numbers(in_image.release)[:1] >= numbers(wheel.release)[:1]
    return bool(in_image) or not is_bare_image(image)


def _is_plug_in(one: Requirement, told_kinds: set[str]) -> bool:
    """Says whether this is a wheel such as torch-npu, which brings no runtime and uses that of a known image."""
    is_untold = bool(one.wheel and one.wheel.package != TORCH and not one.has_release)
    return is_untold and bool(one.software and one.software.kind in told_kinds)


def _is_also_sure(one: Requirement, found: Sequence[Requirement]) -> bool:
    """Says whether this one is in doubt, and the job surely runs the same elsewhere, as where it tries again."""
    return bool(one.doubt) and replace(one, doubt=None) in found
