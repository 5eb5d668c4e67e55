"""The typed model of a project: its settings, runners, images and workflows, each with the nodes that it came from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from ci_matrix.core.errors import Problem
from ci_matrix.project.observed import ObservedJobs
from ci_matrix.project.schema import Settings, StepKeys, TargetKeys, choose_from
from ci_matrix.project.workflow_syntax import is_computed
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import Host, Software, TeamRule
from ci_matrix.vendors.registry import software_of_image


@dataclass(frozen=True, eq=False)
class Project:
    """All that ci-matrix.yaml, runners/ and workflows/ say."""

    root: Path
    settings: Settings
    settings_node: Node  # null where there is no ci-matrix.yaml
    images: Images
    team_rules: tuple[TeamRule, ...]
    runners: tuple[Runner, ...]
    workflows: tuple[Workflow, ...]
    cpu_runners: tuple[Runner, ...] = ()  # those of `kind: cpu`, which are not among `runners`
    observed: ObservedJobs | None = None  # None until `sync` has run

    @property
    def all_runners(self) -> tuple[Runner, ...]:
        """Returns every runner that has a file, with an accelerator or without."""
        return *self.runners, *self.cpu_runners

    def runner_file(self, name: str) -> str:
        """Returns the path of a new runner's file."""
        return str(Path(self.settings.runners_dir, f"{name}.yaml"))

    def runner_named(self, name: str) -> Runner | None:
        """Returns the runner with this name on GitHub, or this file. An exact name wins over a pool's `match`."""
        for runner in self.runners:
            if name.lower() in (runner.name.lower(), runner.file.lower()):
                return runner
        return next((runner for runner in self.runners if runner.answers_to(name)), None)


@dataclass(frozen=True, eq=False)
class Runner:
    """A machine or a pool, as a file of runners/ describes it."""

    name: str
    node: Node
    host: Host
    labels: tuple[str, ...]
    group: str | None
    match: str | None
    ssh: str | None
    maintenance: str | None

    @property
    def file(self) -> str:
        return self.node.source.name

    def answers_to(self, name: str) -> bool:
        """Says whether the runner of this name on GitHub is this one, or one of its pool."""
        return name.lower() == self.name.lower() or fnmatchcase(name.lower(), (self.match or "").lower())

    def line_of(self, key: str) -> int:
        """Returns the key's line, or the first where the file lacks the key."""
        return (self.node.get(key) or self.node).line


@dataclass(frozen=True)
class Image:
    """A container image, with the software that is known to be in it."""

    alias: str | None
    reference: str | None  # None for one that the job builds
    software: Software | None
    node: Node | None = None  # where ci-matrix.yaml names it


@dataclass(frozen=True)
class Images:
    """The `images:` of ci-matrix.yaml."""

    by_alias: Mapping[str, Image]

    @cached_property
    def _by_reference(self) -> dict[str | None, Image]:
        return {image.reference: image for image in self.by_alias.values() if image.software}

    def resolve(self, name: str) -> Image:
        """Returns the image of an alias or a reference. A reference has the software that an alias records for it."""
        if name in self.by_alias:
            return self.by_alias[name]
        listed = self._by_reference.get(name)
        return Image(None, name, listed.software if listed else software_of_image(name))


def unknown_alias(name: str, aliases: Collection[str], node: Node | None = None) -> Problem | None:
    """Returns a problem, at `node`, if a bare word is no alias. A reference has a registry, a tag or a digest."""
    if name in aliases or is_computed(name) or any(sign in name for sign in "/:@"):
        return None
    advice = choose_from(name, aliases) if aliases else "add it under `images:` in ci-matrix.yaml"
    cause, fix = f"unknown image alias {name!r}", f"{advice} (an image of that name is {name}:latest)"
    return node.problem(cause, fix) if node else Problem(cause, fix)


@dataclass(frozen=True, eq=False)
class Workflow:
    """A file of workflows/."""

    node: Node
    triggers: tuple[str, ...]
    jobs: tuple[AcceleratorJob, ...]

    @property
    def file(self) -> str:
        return self.node.source.name


@dataclass(frozen=True, eq=False)
class AcceleratorJob:
    """A job of such a file, with the keys that ci-matrix adds to GitHub's."""

    id: str
    key: Node
    node: Node
    targets: tuple[Target, ...]  # none without an `accelerator:` block
    step_keys: Mapping[Node, StepKeys]  # for the steps that have any
    action_step: Node | None  # the step in which it already starts ci-matrix's action, so that render adds no second
    has_finish_step: bool  # a further step of its own ends that action

    @property
    def calls_workflow(self) -> bool:
        return "uses" in self.node.entries

    @property
    def is_split(self) -> bool:
        """Says whether its targets become jobs of their own."""
        return len(self.targets) > 1 and not self.calls_workflow

    @property
    def needs(self) -> list[str]:
        node = self.node.get("needs")
        return node.texts() if node else []

    def waits_for(self, job_id: str) -> bool:
        """Says whether its `needs` name that job. GitHub ignores the case."""
        return job_id.lower() in map(str.lower, self.needs)


@dataclass(frozen=True, eq=False)
class Target:
    """One place where a job should run. Its keys are laid over those of its `accelerator:` block."""

    keys: TargetKeys
    node: Node
    written: Mapping[str, Node]  # each key's value as typed
    env: Mapping[str, Node]
    step_inputs: Mapping[str, Node]  # what the job's own step gives the action, where no key replaces it
