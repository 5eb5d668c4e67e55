"""Works out what a job's expressions can see: its workflow's inputs, its matrix, and other jobs' outputs and builds."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Any

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.workflow_syntax import replace_expressions, triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import (
    ASSUMED,
    CHOICES,
    UNKNOWN,
    Contexts,
    Partial,
    condition_of,
    holds,
    is_known,
    substitute,
    text_branches,
    to_text,
    value_of,
)
from ci_matrix.workflows.repository import Repository
from ci_matrix.workflows.scripts.reader import Build
from ci_matrix.workflows.steps import JobSteps

Row = dict[str, Any]

_MAX_ROWS = 256  # GitHub's limit
_MAX_COMBINATIONS = 20_000  # before `exclude`
RUNNER_OF = "the runner of "  # with a job's id, it stands for that job's `runner.name`

_BUILDS = r"(?:docker|podman|nerdctl|buildx) +build\b|build-push-action|docker +tag\b"
DEEPEST_CALL, _MOST_CALLS, _LONGEST_CHAIN = 4, 500, 10
_MOST_SEARCHED = 50  # ways in which another workflow runs; one with more is not searched for the build of a tag


@dataclass(eq=False)
class Scope:
    """A workflow, as it runs by itself or for one caller."""

    workflow: Node
    contexts: Contexts
    callers: tuple[Node, ...] = ()  # the calling jobs, nearest first
    outputs: dict[str, Partial] = field(default_factory=dict)  # by job, once they are asked for
    output_choices: dict[str, list[str]] = field(default_factory=dict)  # such as the values of `needs.a.outputs.b`

    @cached_property
    def jobs(self) -> dict[str, Node]:
        return self.workflow.values_at("jobs")


class Scopes:
    """Finds and remembers the scopes of one repository's workflows."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._of: dict[Node, list[Scope]] = {}
        self._called: dict[tuple[Node, str], Scope] = {}
        self._calls: dict[tuple[Scope, Node], list[Scope]] = {}
        self._builders: dict[Scope, dict[str, list[tuple[Node, Contexts]]]] = {}
        self._builds = cache(self._find_builds)

    def of(self, workflow: Node) -> list[Scope]:
        """Returns the ways in which a workflow runs. A reusable one is taken as its callers run it, if it has any."""
        if workflow not in self._of:
            self._of[workflow] = []  # workflows may call each other in a circle
            triggers = triggers_of(workflow)
            called = list(dict.fromkeys(self._as_called(workflow))) if "workflow_call" in triggers else []
            own = [] if called and len(triggers) == 1 else [Scope(workflow, _own_contexts(workflow))]
            self._of[workflow] = own + called
        return self._of[workflow]

    def rows(self, scope: Scope, job: Node, depth: int = 0) -> list[Contexts]:
        """Returns the contexts of each row of a job's matrix."""
        needs = job.get("needs")
        asked = [name for name in (needs.texts() if needs else ()) if f"{name}.outputs" in scope.workflow.source.text]
        outputs = Partial({name: Partial(outputs=self._outputs(scope, name, depth)) for name in asked})
        choices = {**scope.contexts.get(CHOICES, {}), **scope.output_choices}
        contexts = {**scope.contexts, "needs": outputs, CHOICES: choices}
        matrix = job.get("strategy", "matrix")
        typed = [node.text for node in matrix.walk() if node.text and "${{" in node.text] if matrix else []
        return [
            {**each, "matrix": row}
            for each in text_branches(list(_as_json(typed)), contexts)
            for row in rows_within_limit(job, each)
        ]

    def calls(self, scope: Scope, job: Node, called: Node, depth: int = 0) -> list[Scope]:
        """Returns the scopes in which a job runs a local workflow."""
        if (scope, job) not in self._calls:
            self._calls[scope, job] = list(dict.fromkeys(self._find_calls(scope, job, called, depth)))
        return self._calls[scope, job]

    def _find_calls(self, scope: Scope, job: Node, called: Node, depth: int) -> Iterator[Scope]:
        given = job.values_at("with")
        texts = [node.text for node in given.values() if node.text and "${{" in node.text]
        for contexts in self.rows(scope, job, depth) if len(scope.callers) < DEEPEST_CALL else ():
            for each in text_branches(texts, contexts):
                inputs = _input_defaults(called.get("on", "workflow_call", "inputs"))
                inputs |= {name: value_of(node, each) for name, node in given.items()}
                key = (called, repr(inputs))
                if key not in self._called and len(self._called) < _MOST_CALLS * (1 + len(self._of)):
                    inner = {**_input_contexts(inputs), **_handed_down(each)}
                    self._called[key] = Scope(called, inner, (job, *scope.callers))
                if key in self._called and not is_skipped(scope, job, each):
                    yield self._called[key]

    def build_of(self, scope: Scope, reference: str, look_everywhere: bool) -> Build | None:
        """Returns what another job builds under this tag: one of the same workflow, or else of any."""
        key = _tag_key(reference)
        builds = self._builds(scope, key)
        if not builds and look_everywhere:
            ways = (self.of(workflow) for workflow in self.repository.workflows_with(_BUILDS))
            others = [each for scopes in ways if len(scopes) <= _MOST_SEARCHED for each in scopes]
            builds = {build for other in others for build in self._builds(other, key)}
        return next(iter(builds)) if len(builds) == 1 else None

    def _find_builds(self, scope: Scope, key: str) -> set[Build]:
        readings = (JobSteps(scope.workflow, *row, self.repository) for row in self._builders_in(scope).get(key, ()))
        return {build for steps in readings for tag, build in steps.scripts.builds.items() if _tag_key(tag) == key}

    def _builders_in(self, scope: Scope) -> dict[str, list[tuple[Node, Contexts]]]:
        """Returns the jobs and rows that build each tag. Few are asked for, so what goes into them is read later."""
        if scope not in self._builders:
            builders = self._builders[scope] = {}
            for job in scope.jobs.values() if re.search(_BUILDS, scope.workflow.source.text) else ():
                has_builds = any(re.search(_BUILDS, node.text or "") for node in job.walk())
                for contexts in self.rows(scope, job) if has_builds else ():
                    steps = JobSteps(scope.workflow, job, contexts, self.repository, reads_dockerfiles=False)
                    for tag in steps.scripts.builds:
                        builders.setdefault(_tag_key(tag), []).append((job, contexts))
        return self._builders[scope]

    def _as_called(self, workflow: Node) -> Iterator[Scope]:
        ending = f"/{PurePosixPath(workflow.source.name).name}"
        for caller in self.repository.workflows_with(re.escape(ending)):
            for scope in self.of(caller):
                for job in scope.jobs.values():
                    if (job.text_at("uses") or "").endswith(ending) and self.repository.called_by(job):
                        yield from self.calls(scope, job, workflow)

    def _outputs(self, scope: Scope, name: str, depth: int) -> Partial:
        """Returns those of a job's outputs that are the same on every run, and notes those with a few known values."""
        job = scope.jobs.get(name)
        if job and name not in scope.outputs and depth < _LONGEST_CHAIN:
            scope.outputs[name] = Partial()  # jobs may need each other in a circle
            first, *others = list(self._each_outputs(scope, name, job, depth + 1)) or [{}]
            agreed = {key: text for key, text in first.items() if all(other[key] == text for other in others)}
            scope.outputs[name] = Partial({key: text for key, text in agreed.items() if "${{" not in text})
            for key, text in agreed.items() if "steps" in job.entries else ():
                values = [substitute(text, each) for each in text_branches([text], scope.contexts)]
                if len(values) > 1 and not any("${{" in value for value in values):
                    scope.output_choices[f"needs.{name}.outputs.{key}".lower()] = values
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
    """Says whether a caller's inputs or a branch rule a job out. One that the defaults skip can still be asked for."""
    condition = condition_of(job)
    if holds(condition, contexts) is not False:
        return False
    return bool(scope.callers) or holds(condition, scope.contexts) is not False


def _tag_key(tag: str) -> str:
    """Returns a tag without its expressions, since jobs spell one differently: a step's output here, a job's there."""
    key = replace_expressions(tag.strip(), lambda _: "*").removeprefix("docker.io/").removesuffix(":latest")
    return key if key.strip("*/:") else tag


def _as_json(texts: list[str]) -> Iterator[str]:
    """Wraps expressions in `toJSON`, so that two lists or maps that differ do not both read as `Array` or `Object`."""
    return (replace_expressions(text, lambda inside: f"${{{{ toJSON({inside}) }}}}") for text in texts)


def _handed_down(contexts: Contexts) -> dict[str, Any]:
    """Returns a caller's assumptions for the workflow that it calls, which shares its event and variables only."""

    def renamed(name: str) -> str:
        return name if name.startswith(("github.", "vars.")) else f"the caller's {name}"

    return {key: {renamed(name): value for name, value in contexts.get(key, {}).items()} for key in (ASSUMED, CHOICES)}


# Inputs


def _own_contexts(workflow: Node) -> Contexts:
    """Returns the contexts of a run that no known workflow calls. An input with several values is left to branch."""
    triggers = triggers_of(workflow)
    trigger = "workflow_dispatch" if "workflow_dispatch" in triggers else "workflow_call"
    declared, inputs = workflow.get("on", trigger, "inputs"), {}
    choices: dict[str, Any] = {} if "workflow_call" in triggers or not triggers else {"github.event_name": triggers}
    for name, default in _input_defaults(declared).items():
        assert declared
        is_callers = default is None and trigger == "workflow_call"
        values = _possible_values(workflow, name, UNKNOWN if is_callers else default, declared.entries[name][1])
        inputs[name] = values[0] if len(values) == 1 else UNKNOWN
        if len(values) > 1:
            choices[f"inputs.{name.lower()}"] = values
    return {**_input_contexts(Partial(inputs) if set(triggers) == {"workflow_call"} else inputs), CHOICES: choices}


def _input_defaults(declared: Node | None) -> dict[str, Any]:
    """Returns the default of each of a trigger's `inputs:`. One that must be given is UNKNOWN."""
    defaults = {}
    for name, keys in (declared.values_at() if declared else {}).items():
        if default := keys.get("default"):
            defaults[name] = value_of(default, {})
        else:
            defaults[name] = UNKNOWN if keys.text_at("required") == "true" else None
    return defaults


def _input_contexts(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `inputs`, and `github.event.inputs`, which has the same values with booleans as text."""
    as_text = {name: to_text(value) if isinstance(value, bool) else value for name, value in inputs.items()}
    return {"inputs": inputs, "github": Partial(event=Partial(inputs=Partial(as_text)))}


def _possible_values(workflow: Node, name: str, default: Any, keys: Node) -> list[Any]:
    """Returns an input's values, the default first. A free text can also be whatever the workflow compares it with."""
    mention = rf"inputs\.{re.escape(name)} *"
    values = [] if default is UNKNOWN else [default]
    if keys.text_at("type") == "boolean":
        values = [to_text(default) == "true", to_text(default) != "true"]
    elif options := keys.items_at("options"):
        values = [*filter(None, values), *(option.text or "" for option in options)]
    elif values:
        values += re.findall(rf"{mention}[=!]= *'([^'\n]*)'", workflow.source.text)
    has_other_triggers = set(triggers_of(workflow)) - {"workflow_dispatch", "workflow_call"}
    if values and has_other_triggers and re.search(rf"{mention}\|\|", workflow.source.text):
        values.append(None)  # such a run has no inputs, and no defaults either
    return list({to_text(value): value for value in values}.values())


# Matrices


def matrix_rows(job: Node, contexts: Mapping[str, Any] | None = None) -> list[Row]:
    """Returns a job's rows as GitHub expands them, or one empty row. What only the run can tell is UNKNOWN."""
    strategy = job.get("strategy")
    node = job.get("strategy", "matrix")
    if node is None:
        return [Partial() if strategy and strategy.text else {}]
    matrix = value_of(node, contexts or {})
    if not isinstance(matrix, dict):
        return [Partial()]
    includes = matrix.get("include") or []
    includes_are_known = isinstance(includes, list) and all(isinstance(extra, dict) for extra in includes)
    excludes = matrix.get("exclude")
    dimensions = {
        name: values if isinstance(values, list) else [UNKNOWN]
        for name, values in matrix.items()
        if name not in ("include", "exclude")
    }
    count = math.prod(map(len, dimensions.values()))
    if count > _MAX_COMBINATIONS or (includes_are_known and len(includes) > _MAX_COMBINATIONS // 10):
        raise _too_large(node, count)
    rows = _combinations(dimensions, excludes if isinstance(excludes, list) else [])
    if len(rows) <= _MAX_ROWS and includes_are_known:
        rows += _include(rows, includes, dimensions)
    if len(rows) > _MAX_ROWS and is_known(excludes):
        raise _too_large(node, len(rows))
    if not includes_are_known or len(rows) > _MAX_ROWS:  # the run may add keys to any row, and add rows
        return [*map(Partial, rows[:_MAX_ROWS]), Partial()]
    return rows or [{}]


def rows_within_limit(job: Node, contexts: Contexts) -> list[Row]:
    """Returns a job's rows, or one unknown row if there are more than GitHub allows."""
    try:
        return matrix_rows(job, contexts)
    except BadInputError:
        return [Partial()]


def describe(row: Row) -> str:
    """Returns a row like `python: 3.12, gpu: h100`."""
    return ", ".join(f"{name}: {_shown(value)}" for name, value in row.items())


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{describe(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return "?" if value is UNKNOWN else to_text(value)


def _combinations(dimensions: dict[str, list[Any]], excludes: list[Any]) -> list[Row]:
    products = itertools.product(*dimensions.values()) if dimensions else ()
    rows = (dict(zip(dimensions, values, strict=True)) for values in products)
    return [row for row in rows if not any(_covers(exclude, row) for exclude in excludes)]


def _covers(pattern: Any, value: Any) -> bool:
    if isinstance(pattern, dict) and isinstance(value, dict):
        return all(name in value and _covers(part, value[name]) for name, part in pattern.items())
    return is_known([pattern, value]) and _shown(pattern).lower() == _shown(value).lower()


def _include(rows: list[Row], includes: list[Row], dimensions: Mapping[str, object]) -> list[Row]:
    """Adds each entry to the rows whose own values it leaves alone, and returns those that fit none."""
    new_rows = []
    for extra in includes:
        own = {name: value for name, value in extra.items() if name in dimensions}
        fitting = [row for row in rows if _covers(own, row)]
        for row in fitting:
            row.update({name: value for name, value in extra.items() if name not in own})
        if not fitting:
            new_rows.append(extra)
    return new_rows


def _too_large(node: Node, count: int) -> BadInputError:
    cause = f"this matrix makes {count:,} jobs, and GitHub allows {_MAX_ROWS}"
    return BadInputError(node.problem(cause, "split the job, or drop some values"))
