"""Walks a job's steps in order, with their variables, conditions and outputs, and into local composite actions."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from ci_matrix.project.workflow_syntax import steps_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import (
    UNKNOWN,
    Contexts,
    Partial,
    condition_of,
    holds,
    is_known,
    substitute,
    to_text,
    value_of,
)
from ci_matrix.workflows.guarding import shell_of
from ci_matrix.workflows.repository import Repository
from ci_matrix.workflows.scripts.calls import UNSEEN_VARIABLES
from ci_matrix.workflows.scripts.docker import DockerRun
from ci_matrix.workflows.scripts.reader import WORKSPACE, ScriptReader, Work
from ci_matrix.workflows.scripts.shell import Printed

_SCRIPT_INPUT = re.compile(r"(?:.*[-_])?(?:script|command|cmd|run)s?")
_CONDA_ACTION = re.compile("/setup-(?:miniconda|micromamba)@")
_RUNNERS_VARIABLES = {"GITHUB_EVENT_NAME": "${{ github.event_name }}", "RUNNER_OS": "${{ runner.os }}"}
_OTHER_LANGUAGE = re.compile("python|node|perl|ruby|julia|Rscript")
_DEEPEST_ACTION, _MOST_STEPS = 4, 2000


@dataclass(frozen=True)
class _Surroundings:
    """What a step gets from the job, or from the step that uses its action."""

    contexts: Contexts
    variables: Mapping[str, str] = field(default_factory=dict)  # beside the job's
    conditions: tuple[str, ...] = ()  # those that only the run can decide
    depth: int = 0  # of actions within actions


class JobSteps:
    """What the steps of one row of a job do. `scripts` has their containers, builds and installs."""

    def __init__(
        self,
        workflow: Node,
        job: Node,
        contexts: Contexts,
        repository: Repository,
        variables: Mapping[str, str] | None = None,
        *,
        reads_dockerfiles: bool = True,
    ) -> None:
        self._workflow, self._job, self._repository = workflow, job, repository
        self.scripts = ScriptReader(repository.text, _checkouts(job, contexts))
        self.scripts.reads_dockerfiles = reads_dockerfiles
        self._steps_read = 0
        self.container_options = _container_options(job, contexts)
        self.environment = _variables_in_options(self.container_options)
        github = Partial(contexts.get("github", {}), workspace=WORKSPACE)
        self._own = _Surroundings({**contexts, "github": github, "steps": Partial()})
        for owner in (workflow, job.get("container"), job):
            self.environment |= _filled(owner, "env", self._visible(self._own))
        self.environment |= variables or {}
        if "uses" in job.entries:  # the inputs of a remote workflow may hold the script that it runs
            self._script_inputs(job, self._own)
            self._note_unread_program()
        for step in steps_of(job):
            self.scripts.step = step.get("run") or step.get("uses") or step
            self._step(step, self._own)

    def fill(self, text: str) -> str:
        """Fills in a text's expressions as after the last step."""
        return substitute(text, self._visible(self._own))

    def _visible(self, around: _Surroundings) -> Contexts:
        """Returns all that a step's expressions can see."""
        return {**around.contexts, "env": Partial({**self.environment, **around.variables})}

    def _step(self, step: Node, outer: _Surroundings) -> None:
        self._steps_read += 1
        if self._steps_read > _MOST_STEPS:
            return
        around = replace(outer, variables={**outer.variables, **_filled(step, "env", self._visible(outer))})
        condition = condition_of(step)
        runs = holds(condition, self._visible(around))
        if runs is False:
            return
        if condition and runs is None:
            around = replace(around, conditions=(*around.conditions, condition))
        outputs: dict[str, str] = {}
        if script := step.text_at("run"):
            outputs = self._script(step, script, around)
        elif (action := self._repository.action_of(step)) and around.depth < _DEEPEST_ACTION:
            outputs = self._action(step, *action, around)
        elif words := _as_command(step, self._visible(around)):
            self._read(words, around)
        elif "github-script" in (step.text_at("uses") or ""):
            self._note_other_language(step.text_at("with", "script") or "")
        else:
            self._script_inputs(step, around)
            if not (step.text_at("uses") or "").startswith("actions/"):  # GitHub's own use no device
                self._note_unread_program()
        if name := step.text_at("id"):
            outer.contexts["steps"][name] = Partial(outputs=Partial(outputs))

    def _script(self, step: Node, script: str, around: _Surroundings) -> dict[str, str]:
        """Reads a `run:` step, and returns its outputs."""
        if _OTHER_LANGUAGE.search(shell_of(self._workflow, self._job, step)):
            self._note_other_language(script)
            self._note_unread_program()
            return {}
        owners = () if around.depth else (self._job, self._workflow)
        defaults = (owner.text_at("defaults", "run", "working-directory") for owner in owners)
        folder = step.text_at("working-directory") or next((each for each in defaults if each), "")
        visible = self._visible(around)
        self._read(substitute(script, visible), around, substitute(folder, visible))
        appended, self.scripts.appended = self.scripts.appended, {}
        self.environment |= _assignments(appended.get("GITHUB_ENV", ()))
        outputs = _assignments(appended.get("GITHUB_OUTPUT", ()))
        return {name: value for name, value in outputs.items() if "$" not in value}

    def _note_unread_program(self) -> None:
        self.scripts.work = max(self.scripts.work, Work.PROGRAMS)

    def _note_other_language(self, program: str) -> None:
        """Notes whether a step in another language than bash may set variables for the later ones."""
        if "GITHUB_ENV" in program or "exportVariable" in program:
            self.environment[UNSEEN_VARIABLES] = "$"

    def _script_inputs(self, owner: Node, around: _Surroundings) -> None:
        for name, node in owner.values_at("with").items():
            if _SCRIPT_INPUT.fullmatch(name) and node.text:
                if not around.depth:
                    self.scripts.step = node
                self._read(substitute(node.text, self._visible(around)), around)

    def _read(self, script: str | list[str], around: _Surroundings, folder: str = "") -> None:
        self.scripts.read(script, self._runners_variables | self._visible(around)["env"], folder, around.conditions)

    @cached_property
    def _runners_variables(self) -> dict[str, str]:
        return {name: substitute(text, self._own.contexts) for name, text in _RUNNERS_VARIABLES.items()}

    def _action(self, step: Node, folder: str, action: Node, around: _Surroundings) -> dict[str, str]:
        """Reads the steps of a local composite action, and returns its outputs."""
        inputs: dict[str, Any] = {}
        for name, keys in action.values_at("inputs").items():
            must_be_given = keys.text_at("required") == "true" and not keys.get("default")
            inputs[name] = UNKNOWN if must_be_given else keys.text_at("default") or ""
        inputs |= _filled(step, "with", self._visible(around))
        path = posixpath.join(WORKSPACE, folder)
        github = Partial(around.contexts["github"], action_path=path)
        contexts = {**around.contexts, "inputs": inputs, "steps": Partial(), "github": github}
        inside = _Surroundings(
            contexts, {**around.variables, "GITHUB_ACTION_PATH": path}, around.conditions, around.depth + 1
        )
        for inner in action.items_at("runs", "steps"):
            self._step(inner, inside)
        values = {name: keys.text_at("value") or "$" for name, keys in action.values_at("outputs").items()}
        outputs = {name: substitute(value, self._visible(inside)) for name, value in values.items()}
        return {name: text for name, text in outputs.items() if "$" not in text}


def _as_command(step: Node, contexts: Contexts) -> list[str]:
    """Returns the command that does what a remote action does, for the few that build, start or install software."""
    uses = step.text_at("uses") or ""
    if uses.startswith("docker://"):
        return ["docker", "run", uses.removeprefix("docker://")]
    inputs = _filled(step, "with", contexts)
    if _CONDA_ACTION.search(uses) and inputs.get("environment-file"):
        return ["conda", "env", "create", "--file", inputs["environment-file"]]
    if "docker/build-push-action" not in uses:
        return []
    options = [f"--tag={tag.strip()}" for tag in re.split("[,\n]", inputs.get("tags", "").strip())]
    options += [f"--build-arg={line.strip()}" for line in inputs.get("build-args", "").splitlines()]
    options += [f"--{name}={inputs[name]}" for name in ("file", "target") if name in inputs]
    return ["docker", "build", *options, inputs.get("context") or "."]


def _filled(owner: Node | None, key: str, contexts: Contexts) -> dict[str, str]:
    nodes = owner.values_at(key) if owner else {}
    return {name: substitute(node.text or "", contexts)[:5000] for name, node in nodes.items()}


def _container_options(job: Node, contexts: Contexts) -> str:
    container = job.get("container")
    value = value_of(container, contexts) if container and container.text else None
    if isinstance(value, dict) and is_known(value):  # `container: ${{ matrix.container }}`
        return to_text(value.get("options"))
    return substitute(job.text_at("container", "options") or "", contexts)


def _variables_in_options(options: str) -> dict[str, str]:
    """Returns the variables that a job container's options set. An `--env-file` is on the runner, and is not read."""
    try:
        words = shlex.split(options)
    except ValueError:
        return {}
    return DockerRun("", False, words, ()).variables({}, lambda _: None)


def _assignments(appended: Sequence[Printed]) -> dict[str, str]:
    """Returns what the lines of `$GITHUB_ENV` or `$GITHUB_OUTPUT` set. One that may be missing sets an unknown."""
    values = {}
    texts = (("$" if each.text is None else each.text, not each.conditions) for each in appended)
    lines = iter([(line, is_sure) for text, is_sure in texts for line in text.splitlines()])
    for line, is_sure in lines:
        if match := re.fullmatch(r"([\w-]{1,100})(=|<<)(.*)", line):
            name, sign, value = match.groups()
            block = list(takewhile(lambda pair: pair[0] != match[3], lines)) if sign == "<<" else [(value, is_sure)]
            is_known = is_sure and all(sure for _, sure in block)
            values[name] = "\n".join(text for text, _ in block) if is_known else f"${{{{ env.{name} }}}}"
        elif "$" in line.partition("=")[0]:
            values[UNSEEN_VARIABLES] = "$"
    return values


def _checkouts(job: Node, contexts: Contexts) -> dict[str, str]:
    """Returns where the job puts this repository, `.`, and others, `..`, whose files cannot be read."""
    steps = [step for step in steps_of(job) if (step.text_at("uses") or "").startswith("actions/checkout@")]
    places = {WORKSPACE: "."}
    for step in steps:
        path = substitute(step.text_at("with", "path") or "", {**contexts, "github": Partial(workspace=WORKSPACE)})
        is_own = re.search(r"^$|github\.(?:repository|event)", step.text_at("with", "repository") or "")
        places[posixpath.normpath(posixpath.join(WORKSPACE, path))] = "." if is_own else ".."
    return places
