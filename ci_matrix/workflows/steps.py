"""Walks a job's steps in order, with their variables, conditions and outputs, and into local composite actions."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_nodes import Node, parse_yaml
from ci_matrix.software.docker_commands import DockerBuild
from ci_matrix.software.installs import Install
from ci_matrix.software.scripts import WORKSPACE, Container, ScriptReader
from ci_matrix.workflows.branches import condition_of, holds, input_defaults
from ci_matrix.workflows.expressions import Contexts, Partial, substitute, to_text
from ci_matrix.workflows.guarding import shell_of
from ci_matrix.workflows.repository import Repository

_SCRIPT_INPUT = re.compile(r"(?:.*[-_])?(?:script|command|cmd|run)s?")
_CONDA_ACTION = re.compile("/setup-(?:miniconda|micromamba)@")
_RUNNERS_VARIABLES = {"GITHUB_EVENT_NAME": "${{ github.event_name }}", "RUNNER_OS": "${{ runner.os }}"}
_OTHER_LANGUAGE = re.compile("python|node|perl|ruby|julia|Rscript")
_DEEPEST_ACTION, _MOST_STEPS = 4, 2000


class JobSteps:
    """What one row of a job does. Each container and install comes with the node of the job that led to it."""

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
        self.scripts = ScriptReader(repository.text, _plain_yaml)
        self.scripts.checkouts, self.scripts.reads_dockerfiles = _checkouts(job, contexts), reads_dockerfiles
        self.written_at: dict[int, Node] = {}  # by the id of a Container or an Install
        self._steps_read = 0
        self.contexts: dict[str, Any] = {**contexts, "github": Partial(contexts.get("github", {}), workspace=WORKSPACE)}
        self.environment: dict[str, str] = {}
        for owner in (workflow, job.get("container"), job):
            self.environment |= _filled(owner, "env", self._scope(self.contexts, {}))
        self.environment |= variables or {}
        self.contexts["steps"] = Partial()
        if "uses" in job.entries:  # the inputs of a remote workflow may hold the script that it runs
            self._script_inputs(job, self._scope(self.contexts, {}), ())
        for step in steps_of(job):
            self._step(step, self.contexts, {}, (), 0)
            self._note(step.get("run") or step.get("uses") or step)

    def fill(self, text: str) -> str:
        """As after the last step."""
        return substitute(text, self._scope(self.contexts, {}))

    def _scope(self, contexts: Contexts, variables: Mapping[str, str]) -> Contexts:
        return {**contexts, "env": Partial(self.environment | dict(variables))}

    def _step(
        self, step: Node, contexts: Contexts, inherited: Mapping[str, str], conditions: Sequence[str], depth: int
    ) -> None:
        script = step.text_at("run")
        self._steps_read += 1
        is_plain = script and "${{" not in script and not self.scripts.is_worth_reading(script)
        if is_plain or self._steps_read > _MOST_STEPS:
            return
        variables = {**inherited, **_filled(step, "env", self._scope(contexts, inherited))}
        scope, condition = self._scope(contexts, variables), condition_of(step)
        runs = holds(condition, scope)
        conditions = [*conditions, condition] if condition and runs is None else conditions
        if runs is False:
            return
        outputs: dict[str, str] = {}
        if script:
            outputs = self._script(step, substitute(script, scope), scope, conditions, depth)
        elif (action := self._repository.action_of(step)) and depth < _DEEPEST_ACTION:
            outputs = self._action(step, *action, scope, variables, conditions, depth)
        elif "docker/build-push-action" in (step.text_at("uses") or ""):
            self.scripts.build(_build_of(_filled(step, "with", scope)))
        elif (step.text_at("uses") or "").startswith("docker://"):
            self.scripts.read(f"docker run '{step.text_at('uses')}'".replace("docker://", ""), {}, "", conditions)
        elif file := _CONDA_ACTION.search(step.text_at("uses") or "") and step.text_at("with", "environment-file"):
            self.scripts.read(f"conda env create -f '{substitute(file, scope)}'", scope["env"], "", conditions)
        elif "github-script" not in (step.text_at("uses") or ""):
            self._script_inputs(step, scope, conditions)
        if name := step.text_at("id"):
            contexts["steps"][name] = Partial(outputs=Partial(outputs))

    def _script(
        self, step: Node, script: str, scope: Contexts, conditions: Sequence[str], depth: int
    ) -> dict[str, str]:
        if _OTHER_LANGUAGE.search(shell_of(self._workflow, self._job, step)):
            return {}
        owners = () if depth else (self._job, self._workflow)
        defaults = (owner.text_at("defaults", "run", "working-directory") for owner in owners)
        folder = step.text_at("working-directory") or next(filter(None, defaults), "")
        variables = {name: substitute(text, scope) for name, text in _RUNNERS_VARIABLES.items()} | scope["env"]
        self.scripts.read(script, variables, substitute(folder, scope), conditions)
        appended, self.scripts.appended = self.scripts.appended, {}
        self.environment |= _assignments(appended.get("GITHUB_ENV", ()))
        outputs = _assignments(appended.get("GITHUB_OUTPUT", ()))
        return {name: value for name, value in outputs.items() if "$" not in value}

    def _script_inputs(self, owner: Node, scope: Contexts, conditions: Sequence[str]) -> None:
        for name, (_, node) in owner.entries_at("with").items():
            if _SCRIPT_INPUT.fullmatch(name) and node.text:
                self.scripts.read(substitute(node.text, scope), scope["env"], "", conditions)
                self._note(node)

    def _action(
        self,
        step: Node,
        folder: str,
        action: Node,
        scope: Contexts,
        variables: Mapping[str, str],
        conditions: Sequence[str],
        depth: int,
    ) -> dict[str, str]:
        defaults = input_defaults(action.get("inputs"))
        inputs = {
            name: v if v is not None and not isinstance(v, int | float) else to_text(v) for name, v in defaults.items()
        }
        inputs |= {name: text for name in inputs if (text := action.text_at("inputs", name, "default"))}
        path = posixpath.join(WORKSPACE, folder)
        contexts = {
            **scope,
            "inputs": inputs | _filled(step, "with", scope),
            "steps": Partial(),
            "github": Partial(scope["github"], action_path=path),
        }
        for inner in action.items_at("runs", "steps"):
            self._step(inner, contexts, {**variables, "GITHUB_ACTION_PATH": path}, conditions, depth + 1)
        values = {name: keys.text_at("value") or "$" for name, (_, keys) in action.entries_at("outputs").items()}
        return {name: text for name, value in values.items() if "$" not in (text := substitute(value, contexts))}

    def _note(self, node: Node) -> None:
        containers = self.scripts.containers
        found: list[Container | Install] = [*containers, *self.scripts.installs]
        for each in (*found, *(install for container in containers for install in container.installs)):
            self.written_at.setdefault(id(each), node)


@lru_cache(maxsize=16)
def _plain_yaml(text: str) -> Any:
    with contextlib.suppress(BadInputError):  # it is for the file's own tool to say what is wrong with it
        return parse_yaml(text, "").plain() if text else None
    return None


def _filled(owner: Node | None, key: str, contexts: Contexts) -> dict[str, str]:
    entries = owner.entries_at(key) if owner else {}
    return {name: substitute(node.text or "", contexts)[:5000] for name, (_, node) in entries.items()}


def _assignments(appended: Sequence[tuple[str, bool]]) -> dict[str, str]:
    """What lines written to `$GITHUB_ENV` or `$GITHUB_OUTPUT` set. A line that may not be written sets an unknown."""
    values = {}
    lines = iter([(line, is_certain) for text, is_certain in appended for line in text.splitlines()])
    for line, is_certain in lines:
        if match := re.fullmatch(r"([\w-]{1,100})(=|<<)(.*)", line):
            name, sign, value = match.groups()
            block = list(takewhile(lambda pair: pair[0] != match[3], lines)) if sign == "<<" else [(value, is_certain)]
            is_known = is_certain and all(sure for _, sure in block)
            values[name] = "\n".join(text for text, _ in block) if is_known else f"${{{{ env.{name} }}}}"
    return values


def _checkouts(job: Node, contexts: Contexts) -> dict[str, str]:
    """Where the job puts this repository. The files of another repository cannot be read."""
    steps = [step for step in steps_of(job) if (step.text_at("uses") or "").startswith("actions/checkout@")]
    places = {WORKSPACE: "."}
    for step in steps:
        path = substitute(step.text_at("with", "path") or "", {**contexts, "github": Partial(workspace=WORKSPACE)})
        is_own = re.search(r"^$|github\.(?:repository|event)", step.text_at("with", "repository") or "")
        places[posixpath.normpath(posixpath.join(WORKSPACE, path))] = "." if is_own else ".."
    return places


def _build_of(inputs: Mapping[str, str]) -> DockerBuild:
    context = inputs.get("context") or "."
    return DockerBuild(
        tags=tuple(tag.strip() for tag in re.split("[,\n]", inputs.get("tags", "").strip())),
        context=context,
        file=inputs.get("file") or f"{context}/Dockerfile",
        arguments=dict(line.strip().partition("=")[::2] for line in inputs.get("build-args", "").split("\n")),
        target=inputs.get("target"),
    )
