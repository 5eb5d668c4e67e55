"""What a job's expressions can see: its workflow's inputs, its matrix, and the outputs of the jobs that it needs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.workflow import triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.software.scripts import Build
from ci_matrix.workflows.branches import (
    condition_of,
    holds,
    input_contexts,
    input_defaults,
    own_contexts,
    text_branches,
)
from ci_matrix.workflows.expressions import ASSUMED, CHOICES, Contexts, Partial, substitute, value_of
from ci_matrix.workflows.matrix_rows import matrix_rows
from ci_matrix.workflows.repository import Repository
from ci_matrix.workflows.steps import JobSteps

RUNNER_OF = "the runner of "  # with a job's id, it stands for that job's `runner.name`

_BUILDS = r"(?:docker|podman|nerdctl|buildx) +build\b|build-push-action|docker +tag\b"
DEEPEST_CALL, _MOST_CALLS, _LONGEST_CHAIN = 4, 500, 10


@dataclass(eq=False)
class Scope:
    """A workflow, as it runs by itself or for one caller."""

    workflow: Node
    contexts: Contexts
    callers: tuple[Node, ...] = ()  # the calling jobs, nearest first
    outputs: dict[str, Partial] = field(default_factory=dict)  # by job, once they are asked for

    @cached_property
    def jobs(self) -> dict[str, Node]:
        return {name: job for name, (_, job) in self.workflow.entries_at("jobs").items()}


class Scopes:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._of: dict[Node, list[Scope]] = {}
        self._called: dict[tuple[Node, str], Scope] = {}
        self._calls: dict[tuple[Scope, Node], list[Scope]] = {}
        self._builders: dict[Scope, dict[str, list[tuple[Node, Contexts]]]] = {}
        self._builds = cache(self._find_builds)

    def of(self, workflow: Node) -> list[Scope]:
        """A reusable workflow is taken as its callers run it, where the repository has any."""
        if workflow not in self._of:
            self._of[workflow] = []  # workflows may call each other in a circle
            triggers = triggers_of(workflow)
            called = list(dict.fromkeys(self._as_called(workflow))) if "workflow_call" in triggers else []
            own = [] if called and len(triggers) == 1 else [Scope(workflow, own_contexts(workflow))]
            self._of[workflow] = own + called
        return self._of[workflow]

    def rows(self, scope: Scope, job: Node, depth: int = 0) -> list[Contexts]:
        """The contexts of each row of a job's matrix."""
        needs = job.get("needs")
        asked = [name for name in (needs.texts() if needs else ()) if f"{name}.outputs" in scope.workflow.source.text]
        outputs = Partial({name: Partial(outputs=self._outputs(scope, name, depth)) for name in asked})
        contexts = {**scope.contexts, "needs": outputs}
        matrix = job.get("strategy", "matrix")
        typed = [node.text for node in matrix.walk() if node.text and "${{" in node.text] if matrix else []
        return [
            {**each, "matrix": row}
            for each in text_branches(list(_as_json(typed)), contexts)
            for row in rows_within_limit(job, each)
        ]

    def calls(self, scope: Scope, job: Node, called: Node, depth: int = 0) -> list[Scope]:
        """The scopes in which a job runs a local workflow."""
        if (scope, job) not in self._calls:
            self._calls[scope, job] = list(dict.fromkeys(self._find_calls(scope, job, called, depth)))
        return self._calls[scope, job]

    def _find_calls(self, scope: Scope, job: Node, called: Node, depth: int) -> Iterator[Scope]:
        given = {name: node for name, (_, node) in job.entries_at("with").items()}
        texts = [node.text for node in given.values() if node.text and "${{" in node.text]
        for contexts in self.rows(scope, job, depth) if len(scope.callers) < DEEPEST_CALL else ():
            for each in text_branches(texts, contexts):
                inputs = input_defaults(called.get("on", "workflow_call", "inputs"))
                inputs |= {name: value_of(node, each) for name, node in given.items()}
                key = (called, repr(inputs))
                if key not in self._called and len(self._called) < _MOST_CALLS * (1 + len(self._of)):
                    inner = {**input_contexts(inputs), **_handed_down(each)}
                    self._called[key] = Scope(called, inner, (job, *scope.callers))
                if key in self._called and not is_skipped(scope, job, each):
                    yield self._called[key]

    def build_of(self, scope: Scope, reference: str, look_everywhere: bool) -> Build | None:
        """What another job builds under this tag: one of the same workflow, or else of any."""
        key = tag_key(reference)
        for where in (scope, None) if look_everywhere else (scope,):
            others = [] if where else self.repository.workflows_with(_BUILDS)
            scopes = [where] if where else [each for workflow in others for each in self.of(workflow)]
            if builds := {build for each in scopes for build in self._builds(each, key)}:
                return next(iter(builds)) if len(builds) == 1 else None
        return None

    def _find_builds(self, scope: Scope, key: str) -> set[Build]:
        readings = (JobSteps(scope.workflow, *row, self.repository) for row in self._builders_in(scope).get(key, ()))
        return {build for steps in readings for tag, build in steps.scripts.builds.items() if tag_key(tag) == key}

    def _builders_in(self, scope: Scope) -> dict[str, list[tuple[Node, Contexts]]]:
        """The jobs and rows that build each tag. Few tags are asked for, so what goes into them is read later."""
        if scope not in self._builders:
            builders = self._builders[scope] = {}
            for job in scope.jobs.values() if re.search(_BUILDS, scope.workflow.source.text) else ():
                has_builds = any(re.search(_BUILDS, node.text or "") for node in job.walk())
                for contexts in self.rows(scope, job) if has_builds else ():
                    steps = JobSteps(scope.workflow, job, contexts, self.repository, reads_dockerfiles=False)
                    for tag in steps.scripts.builds:
                        builders.setdefault(tag_key(tag), []).append((job, contexts))
        return self._builders[scope]

    def _as_called(self, workflow: Node) -> Iterator[Scope]:
        ending = f"/{PurePosixPath(workflow.source.name).name}"
        for caller in self.repository.workflows_with(re.escape(ending)):
            for scope in self.of(caller):
                for job in scope.jobs.values():
                    if (job.text_at("uses") or "").endswith(ending) and self.repository.called_by(job):
                        yield from self.calls(scope, job, workflow)

    def _outputs(self, scope: Scope, name: str, depth: int) -> Partial:
        """Those that are the same on every run."""
        job = scope.jobs.get(name)
        if job and name not in scope.outputs and depth < _LONGEST_CHAIN:
            scope.outputs[name] = Partial()  # jobs may need each other in a circle
            first, *others = list(self._each_outputs(scope, name, job, depth + 1)) or [{}]
            agreed = {key: text for key, text in first.items() if all(other[key] == text for other in others)}
            scope.outputs[name] = Partial({key: text for key, text in agreed.items() if "${{" not in text})
        return scope.outputs.get(name, Partial())

    def _each_outputs(self, scope: Scope, name: str, job: Node, depth: int) -> Iterator[Mapping[str, str]]:
        if called := self.repository.called_by(job):
            declared = called.entries_at("on", "workflow_call", "outputs")
            for inner in self.calls(scope, job, called, depth):
                jobs = Partial({each: Partial(outputs=self._outputs(inner, each, depth)) for each in inner.jobs})
                seen = {**inner.contexts, "jobs": jobs}
                yield {key: substitute(node.text_at("value") or "", seen) for key, (_, node) in declared.items()}
        for contexts in self.rows(scope, job, depth) if job.entries_at("outputs") else ():
            on_runner = {**contexts, "runner": Partial(name=RUNNER_OF + name)}
            steps = JobSteps(scope.workflow, job, on_runner, self.repository, reads_dockerfiles=False)
            yield {key: steps.fill(node.text or "") for key, (_, node) in job.entries_at("outputs").items()}


def is_skipped(scope: Scope, job: Node, contexts: Contexts) -> bool:
    """Whether a caller's inputs or a branch rule the job out. One that the defaults skip can still be asked for."""
    condition = condition_of(job)
    if holds(condition, contexts) is not False:
        return False
    return bool(scope.callers) or holds(condition, scope.contexts) is not False


def tag_key(tag: str) -> str:
    """Jobs spell one tag with different expressions: a step's output here, and the job's there."""
    key = re.sub(r"\$\{\{.{0,1000}?\}\}", "*", tag.strip()).removeprefix("docker.io/").removesuffix(":latest")
    return key if key.strip("*/:") else tag


def _as_json(texts: list[str]) -> Iterator[str]:
    """So that two lists or maps that differ do not both read as `Array` or `Object`."""
    return (re.sub(r"(?s)^\s*\$\{\{(.*)\}\}\s*$", r"${{ toJSON(\1) }}", text) for text in texts)


def _handed_down(contexts: Contexts) -> dict[str, Any]:
    """A called workflow shares the run's event and variables, and has inputs of its own."""
    return {
        key: {name if name.startswith(("github.", "vars.")) else f"the caller's {name}": v for name, v in own.items()}
        for key in (ASSUMED, CHOICES)
        for own in [contexts.get(key, {})]
    }


def rows_within_limit(job: Node, contexts: Contexts) -> list[dict[str, Any]]:
    try:
        return matrix_rows(job, contexts)
    except BadInputError:  # larger than GitHub allows
        return [Partial()]
