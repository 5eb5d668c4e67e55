"""A project, as its files describe it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from ci_matrix.project.action_use import ActionUse
from ci_matrix.project.schema import Settings, StepKeys, TargetKeys
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import Host, Software, TeamRule
from ci_matrix.vendors.registry import software_of_image


@dataclass(frozen=True, eq=False)
class Runner:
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
        return name.lower() == self.name.lower() or fnmatchcase(name.lower(), (self.match or "").lower())

    def line_of(self, key: str) -> int:
        """The key's line, or the first where the file lacks it."""
        return (self.node.get(key) or self.node).line


@dataclass(frozen=True)
class Image:
    alias: str | None
    reference: str | None  # None for one that the job builds
    software: Software | None
    node: Node | None = None  # where ci-matrix.yaml names it


@dataclass(frozen=True)
class Images:
    by_alias: Mapping[str, Image]

    @cached_property
    def _by_reference(self) -> dict[str | None, Image]:
        return {image.reference: image for image in self.by_alias.values() if image.software}

    def resolve(self, name: str) -> Image:
        """An alias, or a reference, which has the software that an alias records for it."""
        if name in self.by_alias:
            return self.by_alias[name]
        listed = self._by_reference.get(name)
        return Image(None, name, listed.software if listed else software_of_image(name))


@dataclass(frozen=True, eq=False)
class Target:
    """A target's keys, laid over those of its `accelerator:` block."""

    keys: TargetKeys
    node: Node
    written: Mapping[str, Node]  # each key's value as typed
    env: Mapping[str, Node]
    step_inputs: Mapping[str, Node]  # what the job's own step gives the action, where no key replaces it


@dataclass(frozen=True, eq=False)
class AcceleratorJob:
    id: str
    key: Node
    node: Node
    targets: tuple[Target, ...]  # none without an `accelerator:` block
    step_keys: Mapping[Node, StepKeys]  # for the steps that have any
    action_use: ActionUse | None  # its own steps that use ci-matrix's action

    @property
    def calls_workflow(self) -> bool:
        return "uses" in self.node.entries

    @property
    def is_split(self) -> bool:
        """Whether its targets become jobs of their own."""
        return len(self.targets) > 1 and not self.calls_workflow

    @property
    def needs(self) -> list[str]:
        node = self.node.get("needs")
        return node.texts() if node else []


@dataclass(frozen=True, eq=False)
class Workflow:
    node: Node
    triggers: tuple[str, ...]
    jobs: tuple[AcceleratorJob, ...]

    @property
    def file(self) -> str:
        return self.node.source.name


@dataclass(frozen=True, eq=False)
class Project:
    root: Path
    settings: Settings
    settings_node: Node  # null where there is no ci-matrix.yaml
    images: Images
    team_rules: tuple[TeamRule, ...]
    runners: tuple[Runner, ...]
    workflows: tuple[Workflow, ...]

    def runner_named(self, name: str) -> Runner | None:
        """By its name on GitHub, or its file. An exact name wins over a pool's `match`."""
        exact = (runner for runner in self.runners if name.lower() in (runner.name.lower(), runner.file.lower()))
        return next(exact, None) or next((runner for runner in self.runners if runner.answers_to(name)), None)
