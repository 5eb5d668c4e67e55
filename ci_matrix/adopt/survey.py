"""Finds the accelerator jobs in hand-written workflows: where each can run, and with which images."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ci_matrix.adopt.job_images import Contexts, ImageFinder, ImageUse, ReadFile
from ci_matrix.core.errors import BadInputError
from ci_matrix.plan.expressions import UNKNOWN, Partial, substitute, value_of
from ci_matrix.plan.fleet import Fleet, Selector
from ci_matrix.plan.rows import Row, matrix_rows
from ci_matrix.project.model import Images
from ci_matrix.project.workflow import triggers_of
from ci_matrix.project.yaml_nodes import Node, parse_yaml
from ci_matrix.vendors.registry import kind_hinted, parse_software

_HOSTED = re.compile(
    r"(?:ubuntu|windows|macos)-(?:latest|slim|[\d.]+)(?:-(?:arm|intel|x?large|vs\d+|\d+-?cores?))?", re.IGNORECASE
)
_ANY_ACCELERATOR = re.compile(
    r"(?<![a-z])(?<!no-)(?<!non-)(?:multi)?gpus?(?![a-z])|(?<![a-z])accelerator", re.IGNORECASE
)
_NO_ACCELERATOR = re.compile(r"(?<![a-z])(?:cpu|build(?:er)?|general)(?![a-z])", re.IGNORECASE)
_RUNNER_INPUT = re.compile("runner|runs[-_]on|labels?$|gpu[-_]arch[-_]type", re.IGNORECASE)
_DEEPEST_CALL, _MOST_CALLS = 4, 500


@dataclass(frozen=True)
class Site:
    """One row of a job's matrix."""

    selector: Selector | None  # None where only the run can tell
    images: tuple[ImageUse, ...]
    kind: str | None  # the vendor, where anything points to one
    row: Row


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


class Survey:
    def __init__(self, fleet: Fleet, images: Images, read_file: ReadFile) -> None:
        self._fleet, self._images, self._read_file = fleet, images, read_file
        self._called: dict[str, Node | None] = {}
        self._calls: set[tuple[str, str]] = set()

    def jobs(self, workflow: Node) -> list[FoundJob]:
        """With those of the local workflows that it calls."""
        self._calls.clear()
        return list(self._jobs(workflow, _own_inputs(workflow), ()))

    def _jobs(self, workflow: Node, inputs: Any, callers: Sequence[Node]) -> Iterator[FoundJob]:
        finder = ImageFinder(workflow, self._images, self._read_file, callers)
        jobs = {name: job for name, (_, job) in workflow.entries_at("jobs").items()}
        rows = {name: [{"inputs": inputs, "matrix": row} for row in _rows(job, inputs)] for name, job in jobs.items()}
        for name, job in jobs.items():
            finder.learn_builds(job, rows[name][0])
        for name, job in jobs.items():
            called = self._called_by(job)
            if called and len(callers) < _DEEPEST_CALL:
                for contexts in rows[name]:
                    yield from self._call(called, job, contexts, callers)
                continue
            found = (
                _call_site(job, c) if "uses" in job.entries else self._site(workflow, job, c, finder)
                for c in rows[name]
            )
            if sites := tuple(filter(None, found)):
                yield FoundJob(workflow, name, sites)

    def _call(self, called: Node, job: Node, contexts: Contexts, callers: Sequence[Node]) -> Iterator[FoundJob]:
        inputs = _defaults(called, "workflow_call") | {
            name: value_of(node, contexts) for name, (_, node) in job.entries_at("with").items()
        }
        call = (called.source.name, repr(inputs))
        if call not in self._calls and len(self._calls) < _MOST_CALLS:
            self._calls.add(call)
            yield from self._jobs(called, inputs, (job, *callers))

    def _called_by(self, job: Node) -> Node | None:
        uses = job.text_at("uses") or ""
        path = uses[2:]
        if not uses.startswith(("./", "$/")) or ".." in path:
            return None
        if path not in self._called:
            self._called[path], text = None, self._read_file(path)
            with contextlib.suppress(BadInputError):  # it is reported when it is audited itself
                root = job.source.name.rpartition(".github/")[0]
                self._called[path] = parse_yaml(text, root + path) if text else None
        return self._called[path]

    def _site(self, workflow: Node, job: Node, contexts: Contexts, finder: ImageFinder) -> Site | None:
        runs_on = job.get("runs-on")
        selector = Selector.from_value(value_of(runs_on, contexts)) if runs_on else None
        if not runs_on or (selector and not selector.group and all(map(_HOSTED.fullmatch, selector.labels))):
            return None
        labels = str(selector) if selector else _possible_labels(workflow, runs_on, contexts)
        uses = finder.uses(job, contexts)
        tracked = {runner.host.kind for runner in self._fleet.matching(selector)} if selector else set()
        scripts = "\n".join(map(_without_comments, job.items_at("steps")))
        sure = [
            kind_hinted("label", labels),
            *(kind_hinted("options", use.options) for use in uses),
            kind_hinted("command", scripts),
        ]
        # A vendor's image alone may only be compiling.
        by_image = [
            use.software.kind for use in uses if use.software and use.is_run and not _NO_ACCELERATOR.search(labels)
        ]
        kind = next(filter(None, [*sure, *by_image]), None)
        is_tracked = (
            tracked
            and selector
            and (
                selector.group or any(label.lower() not in ("self-hosted", "linux", "x64") for label in selector.labels)
            )
        )
        if not (kind or is_tracked or _ANY_ACCELERATOR.search(labels)):
            return None
        on_device = (
            use
            for use in uses
            if use.software or use.is_container or kind_hinted("options", use.options) or not use.is_resolved
        )
        stated = _stated_software(job, contexts)
        images = tuple(replace(use, software=stated) if stated else use for use in on_device)
        return Site(selector, images, kind or min(tracked, default=None), contexts["matrix"])


def _call_site(job: Node, contexts: Contexts) -> Site | None:
    """Of a workflow that cannot be read, only the inputs tell."""
    inputs = {name: substitute(node.text or "", contexts) for name, (_, node) in job.entries_at("with").items()}
    labels = " ".join(text for name, text in inputs.items() if _RUNNER_INPUT.search(name))
    kind = kind_hinted("label", labels)
    return Site(None, (), kind, contexts["matrix"]) if kind or _ANY_ACCELERATOR.search(labels) else None


def _rows(job: Node, inputs: Any) -> list[Row]:
    try:
        return matrix_rows(job, {"inputs": inputs})
    except BadInputError:  # larger than GitHub allows
        return [Partial()]


def _defaults(workflow: Node, trigger: str) -> dict[str, Any]:
    declared = workflow.entries_at("on", trigger, "inputs")
    return {
        name: value_of(default, {})
        if (default := keys.get("default"))
        else UNKNOWN
        if keys.text_at("required") == "true"
        else None
        for name, (_, keys) in declared.items()
    }


def _own_inputs(workflow: Node) -> Any:
    """As on a run that nobody has given any. What only callers give is unknown."""
    return Partial() if set(triggers_of(workflow)) == {"workflow_call"} else _defaults(workflow, "workflow_dispatch")


def _possible_labels(workflow: Node, runs_on: Node, contexts: Contexts) -> str:
    """The words of a computed `runs-on`, and the defaults of the inputs that it names."""
    typed = " ".join(substitute(node.text, contexts) for node in runs_on.walk() if node.text)
    defaults = _defaults(workflow, "workflow_call") | _defaults(workflow, "workflow_dispatch")
    return " ".join(
        [typed, *(value for name, value in defaults.items() if isinstance(value, str) and f"inputs.{name}" in typed)]
    )


def _without_comments(step: Node) -> str:
    return re.sub(r"(?m)(?<!\S)#.*", "", step.text_at("run") or "")


def _stated_software(job: Node, contexts: Contexts) -> Any:
    """What the job tells ci-matrix's action."""
    for step in job.items_at("steps"):
        if "ci-matrix" in (step.text_at("uses") or ""):
            with contextlib.suppress(ValueError):
                return parse_software(substitute(step.text_at("with", "software") or "", contexts))
    return None
