"""The one reading of a workflow: its accelerator jobs, where each can run, and with which software."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ci_matrix.project.model import Images, Target
from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.software.installer_files import ReadFile
from ci_matrix.vendors.registry import VENDORS, kind_hinted
from ci_matrix.workflows.branches import branches, doubt_of
from ci_matrix.workflows.expressions import Contexts, Partial, substitute, value_of
from ci_matrix.workflows.job_software import JobSoftware, SoftwareUse, in_doubt
from ci_matrix.workflows.matrix_rows import Row
from ci_matrix.workflows.repository import Repository
from ci_matrix.workflows.runners import Fleet, Selector
from ci_matrix.workflows.scopes import DEEPEST_CALL, RUNNER_OF, Scope, Scopes, is_skipped, rows_within_limit

log = logging.getLogger(__name__)

_ANY_ACCELERATOR = re.compile(
    r"(?<![a-z])(?<!no-)(?<!non-)(?:multi)?[gnt]pus?(?![a-z])|(?<![a-z])accelerator", re.IGNORECASE
)
_NO_ACCELERATOR = re.compile(r"(?<![a-z])(?:cpu|build(?:er)?|general)(?![a-z])", re.IGNORECASE)
_CPU = re.compile(r"(?<![a-z0-9])cpu(?![a-z])", re.IGNORECASE)
_RUNNER_INPUT = re.compile(
    r"(?:.*[-_])?(?:runners?|runs[-_]on)(?:[-_](?:labels?|type|name|set))?|labels", re.IGNORECASE
)
_HINTING_INPUT = re.compile(r"runner|runs[-_]on|labels?$|(?:gpu[-_]arch|node|instance)[-_]type", re.IGNORECASE)


@dataclass(frozen=True)
class Site:
    """One way in which a job can run: a row of its matrix, in one branch of its expressions."""

    selector: Selector | None  # None where only the run can tell
    uses: tuple[SoftwareUse, ...]
    kind: str | None  # the vendor, where anything points to one
    is_accelerator: bool
    row: Row = field(compare=False)

    def in_doubt(self, doubt: str | None) -> Site:
        return replace(self, uses=tuple(in_doubt(self.uses, doubt))) if doubt else self


@dataclass(frozen=True)
class FoundJob:
    workflow: Node
    id: str
    sites: tuple[Site, ...]  # only those on an accelerator

    @property
    def key(self) -> Node:
        return self.workflow.entries_at("jobs")[self.id][0]

    @property
    def node(self) -> Node:
        return self.workflow.entries_at("jobs")[self.id][1]

    @property
    def calls_workflow(self) -> bool:
        return "uses" in self.node.entries


class Analyser:
    """Serves the workflows of one repository."""

    def __init__(self, fleet: Fleet, images: Images, repository: Repository | ReadFile) -> None:
        self._fleet, self._images = fleet, images
        self._repository = repository if isinstance(repository, Repository) else Repository(repository)
        self._scopes = Scopes(self._repository)
        self._found: dict[tuple[Scope, str], list[Site]] = {}

    def jobs(self, workflow: Node) -> list[FoundJob]:
        """The workflow's accelerator jobs, with those of the local workflows that it calls."""
        sites: dict[tuple[Node, str], list[Site]] = {}
        scopes = list(self._scopes.of(workflow))
        for scope in scopes:  # it grows by the workflows that are called
            for name, job in scope.jobs.items():
                if called := self._repository.called_by(job):
                    scopes += [each for each in self._scopes.calls(scope, job, called) if each not in scopes]
                else:
                    own = (site for site in self._job_sites(scope, name) if site.is_accelerator)
                    sites.setdefault((scope.workflow, name), []).extend(own)
        return [FoundJob(*key, tuple(found)) for key, found in sites.items() if found]

    def sites(self, workflow: Node, name: str, target: Target) -> list[Site]:
        """Every way in which one target of a job can run, on an accelerator or not."""
        if self._repository.called_by(workflow.entries_at("jobs")[name][1]):
            return []  # its jobs are read where they are written
        return [site for scope in self._scopes.of(workflow) for site in self._read_job(scope, name, target)]

    def uses_own_runners(self, workflow: Node, depth: int = 0) -> bool:
        """Whether any job may run elsewhere than on GitHub's standard runners. It reads no script."""
        for _, job in workflow.entries_at("jobs").values():
            called, runs_on = self._repository.called_by(job), job.get("runs-on")
            if called and depth < DEEPEST_CALL and self.uses_own_runners(called, depth + 1):
                return True
            for contexts in ({"matrix": row} for row in rows_within_limit(job, {"inputs": Partial()})):
                selector = Selector.from_value(value_of(runs_on, contexts)) if runs_on else None
                if not (selector and selector.is_hosted) if runs_on else _names_accelerator(_words(job, contexts)):
                    return True
        return False

    def _job_sites(self, scope: Scope, name: str) -> list[Site]:
        if (scope, name) not in self._found:
            self._found[scope, name] = []  # jobs may take each other's runner in a circle
            self._found[scope, name] = list(self._read_job(scope, name, None))
        return self._found[scope, name]

    def _read_job(self, scope: Scope, name: str, target: Target | None) -> Iterator[Site]:
        job = scope.jobs[name]
        for contexts in self._scopes.rows(scope, job):
            found = branches(partial(self._read_branch, scope, job, target), contexts)
            sites = [site.in_doubt(doubt_of(assumed, contexts)) for each, assumed in found.items() for site in each]
            # A branch that skips an install, as on a cache hit, runs what another branch has installed.
            with_software = {site.selector for site in sites if site.uses}
            for site in (site for site in sites if site.uses or site.selector not in with_software):
                if site.is_accelerator:
                    log.debug("%s: %s on %s runs %s", scope.workflow.source.name, name, site.selector, site.uses)
                yield site

    def _read_branch(
        self, scope: Scope, job: Node, target: Target | None, contexts: Contexts
    ) -> tuple[tuple[Site, ...], list[str]]:
        """Also gives the texts that could not be filled in."""
        if is_skipped(scope, job, contexts):
            return (), []
        node = target.written["runs-on"] if target and target.keys.runs_on else _runs_on(job, contexts)
        selectors = self._selectors(scope, node, contexts)
        unresolved = [each.text for each in node.walk() if each.text] if node and None in selectors else []
        if all(
            selector and (selector.is_hosted or (not target and self._is_cpu(selector, job))) for selector in selectors
        ):
            return tuple(Site(selector, (), None, False, contexts["matrix"]) for selector in selectors), []
        if len(selectors) == 1 and selectors[0]:
            contexts = {**contexts, "runner": Partial(os=selectors[0].system)}
        software = JobSoftware(self._scopes, scope, job, contexts, self._images, target)
        is_off = job.text_at("if") in ("false", "${{ false }}")
        uses = tuple(in_doubt(software.uses(), "the job's `if:` keeps it from running" if is_off else None))
        title = " ".join([job.text_at("name") or "", *(name for name, each in scope.jobs.items() if each is job)])
        sites = tuple(self._site(job, title, contexts, selector, uses, software.options) for selector in selectors)
        return sites, [*unresolved, *software.unresolved]

    def _is_cpu(self, selector: Selector, job: Node) -> bool:
        """Whether the labels say so, and nothing says otherwise. Such a job's scripts are not worth reading."""
        if not _CPU.search(str(selector)) or _names_accelerator(str(selector)) or self._fleet.matching(selector):
            return False
        text = "\n".join(node.text for node in job.walk() if node.text)
        return "uses" not in job.entries and not (kind_hinted("options", text) or kind_hinted("command", text))

    def _selectors(self, scope: Scope, node: Node | None, contexts: Contexts) -> list[Selector | None]:
        """A job that asks for an earlier job's runner by name can land wherever that job can."""
        selector = Selector.from_value(_as_labels(value_of(node, contexts))) if node else None
        earlier = [label for label in (selector.labels if selector else ()) if RUNNER_OF in label]
        if not earlier:
            return [selector]
        name = earlier[0].removeprefix(RUNNER_OF)
        sites = self._job_sites(scope, name) if name in scope.jobs else []
        return list(dict.fromkeys(site.selector for site in sites)) or [None]

    def _site(
        self,
        job: Node,
        title: str,
        contexts: Contexts,
        selector: Selector | None,
        uses: tuple[SoftwareUse, ...],
        options: str,
    ) -> Site:
        labels = f"{selector or _words(job, contexts)} {_words(job, contexts) if 'uses' in job.entries else ''}"
        scripts = "\n".join(re.sub(r"(?m)(?<!\S)#.*", "", s.text_at("run") or "") for s in steps_of(job))
        kind = kind_hinted("label", labels) or kind_hinted("options", options) or kind_hinted("command", scripts)
        if not kind and not _NO_ACCELERATOR.search(labels):  # there, a vendor's software may only be compiling
            kind = next((use.software.kind for use in uses if use.software and _is_chosen(use)), None)
        if not selector and "uses" not in job.entries and not _NO_ACCELERATOR.search(f"{labels} {title}"):
            labels += f" {title} {' '.join(job.entries_at('env'))}"  # nothing else can tell what the runner is
        tracked = {runner.host.kind for runner in self._fleet.matching(selector)} if selector else set()
        is_tracked = bool(tracked and selector and not selector.is_general)
        is_accelerator = bool(kind) or is_tracked or _names_accelerator(labels)
        kinds = tracked or set(filter(None, [kind]))
        if selector and selector.system != "Linux":  # there, PyPI's torch is a build for the CPU
            uses = tuple(use for use in uses if not (use.wheel and use.wheel.is_default_build))
        kept = tuple(filter(None, (_on_vendors(use, kinds) for use in uses)))
        return Site(selector, kept, kind or min(tracked, default=None), is_accelerator, contexts["matrix"])


def _is_chosen(use: SoftwareUse) -> bool:
    """Whether someone picked this software for an accelerator. A vendor's image may have a variant for the CPU."""
    if use.wheel:
        return not use.wheel.is_default_build
    return not use.doubt and not _CPU.search((use.image or "").rpartition("/")[2])


def _on_vendors(use: SoftwareUse, kinds: set[str]) -> SoftwareUse | None:
    """PyPI's torch is made for CUDA, but other vendors' machines often have their own, or add a plug-in to it."""
    is_torch = bool(use.software and use.software.is_torch_wheel and use.software.kind not in kinds)
    if is_torch and kinds and not any(VENDORS[kind].rules.has_torch_build for kind in kinds):
        return None  # a plug-in drives the device, so torch's own build tells nothing to compare
    if not (use.wheel and use.wheel.is_default_build and use.software and kinds) or use.software.kind in kinds:
        return use
    doubt = "the machine may have its vendor's build already, or add a plug-in to this one"
    return replace(use, doubt=doubt) if use.has_release else None


def _runs_on(job: Node, contexts: Contexts) -> Node | None:
    """For a remote workflow, the input that names its runner. Of several, it is the one for an accelerator."""
    if "uses" not in job.entries:
        return job.get("runs-on")
    inputs = [node for name, (_, node) in job.entries_at("with").items() if _RUNNER_INPUT.fullmatch(name)]
    if len(inputs) > 1:
        inputs = [node for node in inputs if _names_accelerator(substitute(node.text or "", contexts))]
    return inputs[0] if len(inputs) == 1 else None


def _as_labels(value: Any) -> Any:
    """An input can only be text, so callers pass a list of labels as JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{", '"'):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _words(job: Node, contexts: Contexts) -> str:
    """All that is typed about the job's runner, for where the labels themselves cannot be told."""
    inputs = [node for name, (_, node) in job.entries_at("with").items() if _HINTING_INPUT.search(name)]
    nodes = [each for owner in filter(None, [job.get("runs-on"), *inputs]) for each in owner.walk()]
    return " ".join(substitute(node.text, contexts) for node in nodes if node.text)


def _names_accelerator(labels: str) -> bool:
    return bool(kind_hinted("label", labels) or _ANY_ACCELERATOR.search(labels))
