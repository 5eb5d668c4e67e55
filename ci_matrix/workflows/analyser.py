"""Finds a workflow's accelerator jobs: where each can run, and what it requires there. Every command asks this."""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ci_matrix.project.model import Images, Project, Target
from ci_matrix.project.observed import ObservedJobs
from ci_matrix.project.workflow_syntax import steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.registry import VENDORS, kind_hinted
from ci_matrix.workflows.expressions import Contexts, Partial, branches, doubt_of, substitute, value_of
from ci_matrix.workflows.observed_rows import ObservedRow, Placement
from ci_matrix.workflows.repository import GITHUB_WORKFLOWS, Place, Repository, repository_on_disk
from ci_matrix.workflows.requirements import Requirement, RowReader
from ci_matrix.workflows.runners import Fleet, Selector
from ci_matrix.workflows.scopes import DEEPEST_CALL, RUNNER_OF, Row, Scope, Scopes, is_skipped, rows_within_limit
from ci_matrix.workflows.scripts.calls import ReadFile
from ci_matrix.workflows.scripts.environments import is_bare_image
from ci_matrix.workflows.scripts.reader import Work

log = logging.getLogger(__name__)

_ANY_ACCELERATOR = re.compile(
    r"(?<![a-z])(?<!no-)(?<!non-)(?:multi)?[gnt]pus?(?![a-z])|(?<![a-z])accelerator", re.IGNORECASE
)
_NO_ACCELERATOR = re.compile(r"(?<![a-z])(?:cpu|build(?:ers?)?|general)(?![a-z])", re.IGNORECASE)
_CPU = re.compile(r"(?<![a-z0-9])cpu(?![a-z])", re.IGNORECASE)
_RUNNER_INPUT = re.compile(
    r"(?:.*[-_])?(?:runners?|runs[-_]on)(?:[-_](?:labels?|type|name|set))?|labels", re.IGNORECASE
)
_HINTING_INPUT = re.compile(r"runner|runs[-_]on|labels?$|(?:gpu[-_]arch|node|instance)[-_]type", re.IGNORECASE)


@dataclass(frozen=True)
class JobVariant:
    """One way in which a job can run: a row of its matrix, in one branch of its expressions."""

    selector: Selector | None  # None where only the run can tell
    requirements: tuple[Requirement, ...]
    kind: str | None  # the vendor, where anything points to one
    is_accelerator: bool
    row: Row = field(compare=False)
    runs_pytest: bool = field(default=False, compare=False)
    seen_on: datetime.date | None = None  # set where the files do not tell the selector, and a run did
    unjudged: tuple[str, ...] = ()  # accelerator packages that it installs, and that tell no release

    def in_doubt(self, doubt: str | None) -> JobVariant:
        return replace(self, requirements=tuple(each.in_doubt(doubt) for each in self.requirements))


@dataclass(frozen=True)
class FoundJob:
    """A job that uses an accelerator."""

    workflow: Node
    id: str
    variants: tuple[JobVariant, ...]  # only those on an accelerator

    @property
    def key(self) -> Node:
        return self.workflow.entries_at("jobs")[self.id][0]

    @property
    def node(self) -> Node:
        return self.workflow.entries_at("jobs")[self.id][1]

    @property
    def calls_workflow(self) -> bool:
        return "uses" in self.node.entries


class LocalAnalyser:
    """Analyses hand-written workflows, each within its own repository."""

    def __init__(self, project: Project) -> None:
        self.fleet = Fleet.of(project)
        self._repository = cache(lambda root: repository_on_disk(Path(root), root, {}))

        def observed_in(root: str) -> ObservedJobs | None:
            return project.observed if Path(root).resolve() == project.root.resolve() else None

        self._analyser = cache(
            lambda root: Analyser(self.fleet, project.images, self._repository(root), observed_in(root))
        )

    def jobs(self, workflow: Node) -> list[FoundJob]:
        return self._analyser(_root_of(workflow)).jobs(workflow)

    def all_jobs(self, workflows: Iterable[Node]) -> list[FoundJob]:
        """Returns the jobs of all these workflows. Each comes once, however many of them call it."""
        found: dict[tuple[str, str], FoundJob] = {}
        adopted = (self._repository(_root_of(workflow)).adopt(workflow) for workflow in workflows)
        for job in (job for workflow in adopted for job in self.jobs(workflow)):
            first = found.get(key := (job.workflow.source.name, job.id), job)
            more = tuple(variant for variant in job.variants if first is not job and variant not in first.variants)
            found[key] = FoundJob(first.workflow, job.id, first.variants + more)
        return list(found.values())


def path_on_github(workflow: Node) -> str:
    """Returns the path under which GitHub runs a workflow, or what render makes of it."""
    return f"{GITHUB_WORKFLOWS}/{Path(workflow.source.name).name}"


def _root_of(workflow: Node) -> str:
    return workflow.source.name.rpartition(".github/")[0]


def source_analyser(project: Project, fleet: Fleet) -> Analyser:
    """Returns an analyser for the files of workflows/. Each stands for the file that render makes of it."""
    sources = {path_on_github(each.node): each.node for each in project.workflows}
    return Analyser(fleet, project.images, repository_on_disk(project.root, "", sources), project.observed)


class Analyser:
    """Analyses the workflows of one repository."""

    def __init__(
        self, fleet: Fleet, images: Images, repository: Repository | ReadFile, observed: ObservedJobs | None = None
    ) -> None:
        self._fleet, self._images, self._observed = fleet, images, observed or {}
        self._repository = repository if isinstance(repository, Repository) else Repository(repository)
        self._scopes = Scopes(self._repository)
        self._found: dict[tuple[Scope, str], list[JobVariant]] = {}

    def jobs(self, workflow: Node) -> list[FoundJob]:
        """Returns the workflow's accelerator jobs, with those of the local workflows that it calls."""
        variants: dict[tuple[Node, str], list[JobVariant]] = {}
        scopes = list(self._scopes.of(workflow))
        for scope in scopes:  # it grows by the workflows that are called
            for name, job in scope.jobs.items():
                if called := self._repository.called_by(job):
                    scopes += [each for each in self._scopes.calls(scope, job, called) if each not in scopes]
                else:
                    own = (variant for variant in self._job_variants(scope, name) if variant.is_accelerator)
                    variants.setdefault((scope.workflow, name), []).extend(own)
        return [FoundJob(*key, tuple(found)) for key, found in variants.items() if found]

    def variants(self, workflow: Node, name: str, target: Target, rendered_id: str | None = None) -> list[JobVariant]:
        """Returns every way in which one target of a job can run, on an accelerator or not.

        `rendered_id` is the id under which GitHub runs the target, and `sync` sees it.
        """
        if self._repository.called_by(workflow.entries_at("jobs")[name][1]):
            return []  # its jobs are read where they are written
        scopes = self._scopes.of(workflow)
        return [variant for scope in scopes for variant in self._read_job(scope, name, target, rendered_id or name)]

    def uses_own_runners(self, workflow: Node, depth: int = 0) -> bool:
        """Says whether any job may run elsewhere than on GitHub's standard runners. It reads no script."""
        for _, job in workflow.entries_at("jobs").values():
            called, runs_on = self._repository.called_by(job), job.get("runs-on")
            if called and depth < DEEPEST_CALL and self.uses_own_runners(called, depth + 1):
                return True
            for contexts in ({"matrix": row} for row in rows_within_limit(job, {"inputs": Partial()})):
                if runs_on:
                    selector = Selector.from_value(value_of(runs_on, contexts))
                    if not selector or not selector.is_hosted:
                        return True
                elif _names_accelerator(_words(job, contexts)):
                    return True
        return False

    def _job_variants(self, scope: Scope, name: str) -> list[JobVariant]:
        if (scope, name) not in self._found:
            self._found[scope, name] = []  # jobs may take each other's runner in a circle
            self._found[scope, name] = list(self._read_job(scope, name, None, name))
        return self._found[scope, name]

    def _read_job(self, scope: Scope, name: str, target: Target | None, job_id: str) -> Iterator[JobVariant]:
        key, job = scope.workflow.entries_at("jobs")[name]
        runs = self._observed.get(path_on_github(scope.workflow), {}).get(job_id, ())
        for contexts in self._scopes.rows(scope, job):
            observed = ObservedRow(job_id, job, contexts, runs, self._images, Place.at(key))
            found = branches(partial(self._read_branch, scope, job, target, observed), contexts)
            variants = [one.in_doubt(doubt_of(assumed, contexts)) for own, assumed in found.items() for one in own]
            # A branch that skips an install, as on a cache hit, runs what another branch has installed.
            with_software = {variant.selector for variant in variants if variant.requirements}
            for variant in variants:
                if variant.requirements or variant.selector not in with_software:
                    if variant.is_accelerator:
                        file = scope.workflow.source.name
                        log.debug("%s: %s on %s runs %s", file, name, variant.selector, variant.requirements)
                    yield variant

    def _read_branch(
        self, scope: Scope, job: Node, target: Target | None, observed: ObservedRow, contexts: Contexts
    ) -> tuple[tuple[JobVariant, ...], list[str]]:
        """Returns the variants of one branch of a row, and the texts that could not be filled in."""
        if is_skipped(scope, job, contexts):
            return (), []
        node = target.written["runs-on"] if target and target.keys.runs_on else _runs_on(job, contexts)
        selectors = self._selectors(scope, node, contexts)
        unresolved = [each.text for each in node.walk() if each.text] if node and None in selectors else []
        is_read_anyway = bool(target or any(run.kind for run in observed.runs))
        if all(each and (each.is_hosted or (not is_read_anyway and self._is_cpu(each, job))) for each in selectors):
            return tuple(JobVariant(selector, (), None, False, contexts["matrix"]) for selector in selectors), []
        if len(selectors) == 1 and selectors[0]:
            contexts = {**contexts, "runner": Partial(os=selectors[0].system)}
        reader = RowReader(self._scopes, scope, job, contexts, self._images, target)
        found = reader.requirements()
        if job.text_at("if") in ("false", "${{ false }}"):
            found = [each.in_doubt("the job's `if:` keeps it from running") for each in found]
        title = " ".join([job.text_at("name") or "", *(name for name, each in scope.jobs.items() if each is job)])
        if observed.runs and reader.installs_cpu_torch:
            observed = observed.without_torch()
        placements = (each for selector in selectors for each in observed.placements(selector, found))
        variants = (self._variant(job, title, contexts, each, reader) for each in placements)
        return tuple(dict.fromkeys(variants)), unresolved + reader.unresolved

    def _is_cpu(self, selector: Selector, job: Node) -> bool:
        """Says whether the labels name a CPU, and nothing says otherwise. Such a job's scripts need no reading."""
        if self._fleet.has_only_cpus(selector):
            return True
        if not _CPU.search(str(selector)) or _names_accelerator(str(selector)) or self._fleet.matching(selector):
            return False
        text = "\n".join(node.text for node in job.walk() if node.text)
        return "uses" not in job.entries and not (kind_hinted("options", text) or kind_hinted("command", text))

    def _selectors(self, scope: Scope, node: Node | None, contexts: Contexts) -> list[Selector | None]:
        """Returns where a job can land. One that asks for an earlier job's runner by name lands where that job can."""
        selector = Selector.from_value(_as_labels(value_of(node, contexts))) if node else None
        earlier = [label for label in (selector.labels if selector else ()) if RUNNER_OF in label]
        if not earlier:
            return [selector]
        name = earlier[0].removeprefix(RUNNER_OF)
        variants = self._job_variants(scope, name) if name in scope.jobs else []
        return list(dict.fromkeys(variant.selector for variant in variants)) or [None]

    def _variant(
        self,
        job: Node,
        title: str,
        contexts: Contexts,
        placement: Placement,
        reader: RowReader,
    ) -> JobVariant:
        """Decides whether the job is on an accelerator here, and which of its requirements count."""
        selector, found = placement.selector, placement.requirements
        if selector and (selector.is_hosted or self._fleet.has_only_cpus(selector)):
            return JobVariant(selector, (), None, False, contexts["matrix"])
        labels = f"{selector or _words(job, contexts)} {_words(job, contexts) if 'uses' in job.entries else ''}"
        scripts = "\n".join(re.sub(r"(?m)(?<!\S)#.*", "", s.text_at("run") or "") for s in steps_of(job))
        may_only_build = bool(_NO_ACCELERATOR.search(labels))  # there, a vendor's software may only be compiling
        used = placement.seen_kind or kind_hinted("options", reader.options) or kind_hinted("command", scripts)
        if not used and not may_only_build:
            chosen = (each.software.kind for each in found if each.software and _is_chosen(each))
            used = kind_hinted("command", reader.programs) or next(chosen, None)
        kind = placement.seen_kind or kind_hinted("label", labels) or used
        if not selector and "uses" not in job.entries and not _NO_ACCELERATOR.search(f"{labels} {title}"):
            labels += f" {title} {' '.join(job.entries_at('env'))}"  # nothing else can tell what the runner is
        tracked = {runner.host.kind for runner in self._fleet.matching(selector)} if selector else set()
        is_tracked = bool(tracked and selector and not selector.is_general)
        # A word in a label counts only for a job that runs something which could use the device.
        has_software = any(each.software or not is_bare_image(each.image or "") for each in found)
        could_use = reader.work >= Work.TESTS or (not may_only_build and (has_software or reader.work is Work.PROGRAMS))
        is_launched = reader.work is Work.LAUNCHER and not may_only_build
        is_accelerator = bool(used) or is_tracked or is_launched or (could_use and _names_accelerator(labels))
        if selector and selector.system != "Linux":  # there, PyPI's torch is a build for the CPU
            found = [each for each in found if not (each.wheel and each.wheel.is_default_build)]
        kept = _on_vendors(found, tracked or ({kind} if kind else set()))
        return JobVariant(
            selector,
            _finished(kept),
            kind or min(tracked, default=None),
            is_accelerator,
            contexts["matrix"],
            reader.runs_pytest,
            placement.seen_on,
            tuple(dict.fromkeys(reader.unjudged)),
        )


def _is_chosen(one: Requirement) -> bool:
    """Says whether someone picked this software for an accelerator. A vendor's image may have a variant for the CPU."""
    if one.wheel:
        return not one.wheel.is_default_build
    return not one.doubt and not _CPU.search((one.image or "").rpartition("/")[2])


def _on_vendors(found: Sequence[Requirement], kinds: set[str]) -> list[Requirement]:
    """Returns those that count on these vendors' machines, which may not run the torch that was made for another."""
    kept = []
    for one in found:
        if not kinds or not one.software or one.software.kind in kinds:
            kept.append(one)
        elif one.software.is_torch_wheel and not any(VENDORS[kind].rules.has_torch_build for kind in kinds):
            continue  # a plug-in drives the device, so torch's own build tells nothing to compare
        elif not (one.wheel and one.wheel.is_default_build):
            kept.append(one)
        elif one.has_release:
            kept.append(
                replace(one, doubt="the machine may have its vendor's build already, or add a plug-in to this one")
            )
    return kept


def _finished(found: Sequence[Requirement]) -> tuple[Requirement, ...]:
    """Notes where a comment can silence each, and that an image's release need not be known beside a wheel's."""
    is_told = any(one.wheel and (one.has_release or one.wheel.is_unpinned) for one in found)
    return tuple(
        replace(
            one,
            is_release_known_elsewhere=is_told and not (one.wheel or one.has_release),
            silenced_at=one.place if one.place and one.place.has_comment else None,
        )
        for one in found
    )


def _runs_on(job: Node, contexts: Contexts) -> Node | None:
    """Returns the job's `runs-on`, or the input that names a remote workflow's runner for an accelerator."""
    if "uses" not in job.entries:
        return job.get("runs-on")
    inputs = [node for name, node in job.values_at("with").items() if _RUNNER_INPUT.fullmatch(name)]
    if len(inputs) > 1:
        inputs = [node for node in inputs if _names_accelerator(substitute(node.text or "", contexts))]
    return inputs[0] if len(inputs) == 1 else None


def _as_labels(value: Any) -> Any:
    """Reads a list of labels that is written as JSON, as callers pass one, since an input can only be text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", '"'):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _words(job: Node, contexts: Contexts) -> str:
    """Returns all that is typed about the job's runner, for where the labels themselves cannot be told."""
    inputs = [node for name, node in job.values_at("with").items() if _HINTING_INPUT.search(name)]
    nodes = [each for owner in filter(None, [job.get("runs-on"), *inputs]) for each in owner.walk()]
    return " ".join(substitute(node.text, contexts) for node in nodes if node.text)


def _names_accelerator(labels: str) -> bool:
    return bool(kind_hinted("label", labels) or _ANY_ACCELERATOR.search(labels))
