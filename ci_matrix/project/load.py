"""Reads ci-matrix.yaml, runners/ and workflows/ into a Project, and reports all that is wrong with them at once.

Each file is parsed into located nodes (yaml_nodes.py), checked against its keys (schema.py), and then made a part of
the model (model.py). The readers add what is wrong to one list, `problems`, and go on.
"""

from __future__ import annotations

import difflib
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from ci_matrix.core.errors import BadInputError, InvalidValueError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.core.findings import Verdict
from ci_matrix.core.limits import LIMITS
from ci_matrix.project.dockerfile import software_of_dockerfile
from ci_matrix.project.model import AcceleratorJob, Image, Images, Project, Runner, Target, Workflow, unknown_alias
from ci_matrix.project.observed import read_observed
from ci_matrix.project.schema import (
    CPU,
    STEP_KEYS,
    AcceleratorKeys,
    ImageKeys,
    Keys,
    RunnerKeys,
    Settings,
    StepKeys,
    check_cron,
    choose_from,
)
from ci_matrix.project.workflow_syntax import can_have_scripts, is_group, step_minutes_problem, steps_of, triggers_of
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node, parse_yaml, read_yaml
from ci_matrix.vendors.model import Host, Software, TeamRule
from ci_matrix.vendors.registry import parse_software, software_of_image

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

K = TypeVar("K", bound=Keys)

SETTINGS_FILE = "ci-matrix.yaml"
WORKFLOWS = "workflows"
YAML_SUFFIXES = (".yaml", ".yml")

_BLOCK_ONLY_KEYS = {*LIMITS, "targets", "software", "devices", "preflight", "requires"}
# Any other key passes through too; these are only never taken for a slip in typing one of ours.
_GITHUB_KEYS = {"id", "name", "if", "run", "uses", "with", "env", "shell", "timeout-minutes", "working-directory"}
_GITHUB_KEYS |= {"runs-on", "steps", "needs", "strategy", "container", "permissions", "continue-on-error"}
# By the first word of pydantic's error type: what was expected, and how to write it.
_EXPECTED = {
    "string": ("text of 1 to 4,096 characters", "write one value, in quotes if it holds signs"),
    "int": ("a whole number", "write it like 8"),
    "greater": ("a whole number", "write it like 8"),
    "bool": ("true or false", "write one of the two"),
    "tuple": ("a list", "write it like [a, b], or with a '- ' before each item"),
    "dict": ("a map", "write `key: value` lines, with a space after the colon"),
    "model": ("a map", "write `key: value` lines, with a space after the colon"),
}


def load_project(
    root: Path, workflows: bool = True, unsaved: Mapping[str, str] | None = None, *, adds_runners: bool = False
) -> Project:
    """Reads the project at `root`, or raises all of its problems.

    With `workflows=False`, workflows/ is left out. `unsaved` holds texts, by file name, to read in place of the disk's.
    For a command that `adds_runners`, their folder need not exist yet.
    """
    problems: list[Problem] = []
    files = _Files(root, unsaved or {}, problems)
    settings_node = files.settings()
    aliases = None if problems and settings_node.is_null else settings_node.entries_at("images")
    settings = _validate(Settings, settings_node, problems)
    images = _read_images(root, settings.images if settings else {}, settings_node, problems)
    folder = (settings or Settings.model_construct()).runners_dir
    if (node := settings_node.get("runners-dir")) and not adds_runners and not (root / folder).is_dir():
        problems.append(node.problem(f"there is no folder {folder}", "check it out or make it, or correct the path"))
    runners = list(filter(None, (read_runner(node, problems) for node in files.in_folder(folder, by_stem=True))))
    observed = None
    try:
        observed = read_observed(root)
    except BadInputError as error:
        problems += error.problems
    action = settings.action if settings else None
    nodes = files.in_folder(WORKFLOWS) if workflows else ()
    sources = [read_workflow(node, problems, aliases, action) for node in nodes]
    if problems or not settings:
        raise BadInputError(*sorted(set(problems), key=lambda p: (p.file or "", p.line or 0, p.cause)))
    return Project(
        root=root,
        settings=settings,
        settings_node=settings_node,
        images=images,
        team_rules=tuple(_read_team_rules(settings, settings_node)),
        runners=tuple(runner for runner in runners if runner.host.kind != CPU),
        workflows=tuple(sources),
        cpu_runners=tuple(runner for runner in runners if runner.host.kind == CPU),
        observed=observed,
    )


def require_project(root: Path) -> Project:
    """Reads the project at `root`, and refuses a folder that has none of a project's files."""
    project = load_project(root)
    has_files = project.runners or project.cpu_runners or project.settings_node.source.text or project.observed
    if not (has_files or (root / WORKFLOWS).is_dir()):
        cause = f"this folder has no {SETTINGS_FILE}, runners/ or {WORKFLOWS}/"
        raise BadInputError(
            Problem(cause, "run `ci-matrix sync` or `ci-matrix init` to start a project, or give -C DIR")
        )
    return project


def load_settings(root: Path) -> Settings:
    """Reads ci-matrix.yaml alone, so that it is of use even where another file is wrong."""
    problems: list[Problem] = []
    settings = _validate(Settings, _Files(root, {}, problems).settings(), problems)
    if problems or not settings:
        raise BadInputError(*problems)
    return settings


def yaml_files(folder: Path) -> list[Path]:
    """Lists a folder's YAML files by name, without hidden ones such as editors' locks."""
    try:
        paths = list(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        cause = f"cannot list it: {error.strerror}"
        raise BadInputError(Problem(cause, "check its permissions", str(folder))) from None
    found = [path for path in paths if path.suffix.lower() in YAML_SUFFIXES and not path.name.startswith(".")]
    return sorted(found, key=lambda path: path.name)


class _Files:
    """Finds and parses a project's files. One that cannot be parsed is a problem, and is passed over."""

    def __init__(self, root: Path, unsaved: Mapping[str, str], problems: list[Problem]) -> None:
        self._root, self._unsaved, self._problems = root, unsaved, problems

    def settings(self) -> Node:
        names = [f"ci-matrix{suffix}" for suffix in YAML_SUFFIXES]
        found = [name for name in names if name in self._unsaved or (self._root / name).exists()]
        if len(found) > 1:
            self._problems.append(Problem(f"{found[0]} exists too", "keep one of the two", found[1], 1))
        node = self._parse(found[0]) if found else None
        return node or parse_yaml("", SETTINGS_FILE)

    def in_folder(self, folder: str, *, by_stem: bool = False) -> Iterator[Node]:
        seen: dict[str, str] = {}
        for path in yaml_files(self._root / folder):
            name = str(Path(folder, path.name))
            # GitHub tells workflows apart by their whole file name, but runners only by name, in any case.
            first = seen.setdefault(path.stem.lower() if by_stem else path.name, name)
            if first != name:
                self._problems.append(Problem(f"{first} describes the same runner", "keep one", name, 1))
            elif node := self._parse(name):
                yield node

    def _parse(self, name: str) -> Node | None:
        try:
            if name in self._unsaved:
                return parse_yaml(self._unsaved[name], name, self._problems)
            return read_yaml(self._root / name, name, self._problems)
        except BadInputError as error:
            self._problems += error.problems
            return None


# ci-matrix.yaml and runners/


def _read_images(root: Path, listed: Mapping[str, ImageKeys], settings: Node, problems: list[Problem]) -> Images:
    nodes = {alias.strip(): node for alias, node in settings.values_at("images").items()}
    images = {}
    for alias, keys in listed.items():
        try:
            images[alias] = Image(alias, keys.image, _software_in_image(root, keys), nodes[alias])
        except BadInputError as error:
            problems += [nodes[alias].problem(f"{each.file}: {each.cause}", each.fix) for each in error.problems]
    return Images(images)


def _software_in_image(root: Path, keys: ImageKeys) -> Software | None:
    """Returns the software that an alias states, or else what its Dockerfile tells, or else what its name does."""
    dockerfile = read_text(root / keys.dockerfile, MAX_BYTES, keys.dockerfile) if keys.dockerfile else None
    if keys.software:
        return parse_software(keys.software)
    software = software_of_dockerfile(dockerfile) if dockerfile else None
    if keys.image and not (software and software.release):
        return software_of_image(keys.image) or software
    return software


def _read_team_rules(settings: Settings, node: Node) -> Iterator[TeamRule]:
    for keys, written in zip(settings.compatibility, node.items_at("compatibility"), strict=True):
        reason = " ".join((keys.reason or "no reason given").split())
        source = f"{node.source.name}:{written.line}"
        yield TeamRule(parse_software(keys.software), keys.host, Verdict(keys.verdict), reason, source)


def read_runner(node: Node, problems: list[Problem]) -> Runner | None:
    """Returns the runner that a file describes, or None with all that is wrong added to `problems`."""
    keys = _validate(RunnerKeys, node, problems)
    labels = node.get("labels")
    is_placed = node.text_at("group") or (labels and (labels.texts() or labels.entries))
    if not is_placed and (node.shape == "map" or node.is_null):
        fix = "add the runner's labels on GitHub, like `labels: [self-hosted, gaudi2]`"
        problems.append((labels or node).problem("neither 'labels' nor 'group' is given", fix))
    if not keys:
        return None
    name, host = Path(node.source.name).stem, Host(keys.kind, keys.model, keys.devices, keys.driver, keys.firmware)
    return Runner(name, node, host, keys.labels, keys.group, keys.match, keys.ssh, keys.maintenance)


# workflows/


def read_workflow(
    node: Node, problems: list[Problem], aliases: Collection[str] | None = None, action: str | None = None
) -> Workflow:
    """Reads the keys of a workflow that ci-matrix owns, and checks as much of GitHub's as render relies on.

    `aliases` and `action` are those of ci-matrix.yaml. Where that could not be read, no alias is called unknown.
    """
    triggers = triggers_of(node)
    if not triggers:
        problems.append(node.problem("the workflow has no triggers", "add `on:`, as in any GitHub workflow"))
    if not node.entries_at("jobs"):
        problems.append(node.problem("the workflow has no jobs", "add `jobs:`, as in any GitHub workflow"))
    if "accelerator" in node.entries:
        problems.append(node.key("accelerator").problem("'accelerator' is outside a job", "move it into one"))
    problems += _schedule_problems(node)
    jobs = tuple(_read_job(name, key, job, action, problems) for name, (key, job) in node.entries_at("jobs").items())
    for job in jobs:
        for target in job.targets:
            problems += _event_problems(target, triggers)
        if aliases is not None and (block := job.node.get("accelerator")):
            problems += _alias_problems(block, aliases)
    return Workflow(node, triggers, jobs)


def _read_job(name: str, key: Node, node: Node, action: str | None, problems: list[Problem]) -> AcceleratorJob:
    if node.shape != "map":
        problems.append(key.problem(f"the job {name!r} is not a map", "indent its keys under it"))
    problems += _misspelt_keys(node, ["accelerator"])
    for stray in _BLOCK_ONLY_KEYS.intersection(node.entries):
        problems.append(node.key(stray).problem(f"{stray!r} is not a key of a job", "move it under `accelerator:`"))
    has_block = "accelerator" in node.entries
    action_step, has_finish_step = _find_action_steps(node, action)
    targets = _read_targets(*node.entries["accelerator"], action_step, problems) if has_block else []
    step_keys = {}
    for step in steps_of(node):
        if problem := step_minutes_problem(step):
            problems.append(problem)
        if keys := _read_step_keys(step, has_block, problems):
            step_keys[step] = keys
    for group in filter(is_group, node.items_at("steps")):
        for ours in sorted(group.entries.keys() & STEP_KEYS):
            problems.append(group.key(ours).problem(f"{ours!r} is on a group", "put it on the steps within"))
    job = AcceleratorJob(name, key, node, tuple(targets), step_keys, action_step, has_finish_step)
    if targets and not job.calls_workflow:
        problems += _job_problems(job)
    return job


def _find_action_steps(job: Node, action: str | None) -> tuple[Node | None, bool]:
    """Returns the step that surely starts ci-matrix's action, if any, and whether another step finishes it.

    `audit` also accepts a like name. Here a wrong guess would leave the job with no preflight and no guard.
    """
    steps = steps_of(job)
    finishing = [step for step in steps if step.text_at("with", "finish") == "true"]
    for step in steps:
        used = _action_name(step.text_at("uses"))
        is_configured = action is not None and used == _action_name(action)
        is_ours = is_configured or used.endswith("/ci-matrix") or step.get("with", "guard-steps")
        if is_ours and step not in finishing:
            return step, any(_action_name(other.text_at("uses")) == used for other in finishing)
    return None, False


def _action_name(uses: str | None) -> str:
    return (uses or "").partition("@")[0].rstrip("/").lower()


def _read_targets(key: Node, block: Node, action_step: Node | None, problems: list[Problem]) -> list[Target]:
    """Reads the targets of an `accelerator:` block. A block that lists none is its own only target."""
    shared = _validate(AcceleratorKeys, block, problems)
    if not shared:
        return []
    if "targets" in block.entries and not shared.targets:
        problems.append(block.key("targets").problem("'targets' is empty", "list one, or remove the key"))
    inputs = action_step.values_at("with") if action_step else {}
    targets = []
    for own, node in list(zip(shared.targets, block.items_at("targets"), strict=True)) or [(shared, block)]:
        keys = shared.model_copy(update={name: getattr(own, name) for name in own.model_fields_set})
        written = block.values_at() | node.values_at()
        env = block.values_at("env") | node.values_at("env")
        for name, value in env.items():
            if value.shape != "scalar":
                cause = f"the variable {name!r} is a {value.shape}"
                problems.append(value.problem(cause, "write one value, in quotes"))
        replaced = {*written, "software"} if "image" in written else written
        step_inputs = {name: value for name, value in inputs.items() if name not in replaced}
        targets.append(Target(keys, node if shared.targets else key, written, env, step_inputs))
    return targets


def _read_step_keys(step: Node, in_accelerator_job: bool, problems: list[Problem]) -> StepKeys | None:
    problems += _misspelt_keys(step, STEP_KEYS)
    ours = [name for name in STEP_KEYS if name in step.entries]
    if not ours:
        return None
    name, key = ours[0], step.key(ours[0])
    if not in_accelerator_job:
        problems.append(key.problem(f"{name!r} needs an accelerator job", "add `accelerator: {}` to the job"))
    elif "run" not in step.entries and "uses" not in step.entries:
        problems.append(key.problem(f"{name!r} is on a step that runs nothing", "remove it"))
    elif not can_have_scripts(step) and ours != ["guard"]:
        fix = "remove it, and limit this step with timeout-minutes"
        problems.append(key.problem(f"{name!r} works only on a `run:` step or a local action", fix))
    return _validate(StepKeys, step, problems, only=ours)


def _misspelt_keys(node: Node, ours: list[str]) -> Iterator[Problem]:
    """Yields a problem for each key so like one of ours that passing it on to GitHub cannot be what was meant."""
    for name, (key, _) in node.entries.items():
        if name not in _GITHUB_KEYS and name not in ours:
            for meant in difflib.get_close_matches(name.lower()[:100], ours, n=1, cutoff=0.79):
                yield key.problem(f"unknown key {name!r}", f"did you mean {meant!r}?")


def _schedule_problems(workflow: Node) -> Iterator[Problem]:
    schedule = workflow.get("on", "schedule")
    if schedule and schedule.shape != "list":
        yield schedule.problem("'schedule' is not a list", "write it like [{cron: '23 0 * * *'}]")
    for entry in workflow.items_at("on", "schedule"):
        try:
            check_cron(entry.text_at("cron") or "")
        except InvalidValueError as error:
            yield (entry.get("cron") or entry).problem_from(error)


def _job_problems(job: AcceleratorJob) -> Iterator[Problem]:
    """Yields what would keep render from making a job of each target."""
    steps = steps_of(job.node)
    if not steps:
        yield job.key.problem(f"the job {job.id!r} has no list of steps", "add `steps:`")
    for step in steps:
        if step.shape != "map":
            yield step.problem("this step is not a map", "write `- run: COMMAND`")
    for target in job.targets:
        runs_on = target.written["runs-on"] if target.keys.runs_on else job.node.get("runs-on")
        if not runs_on or not (runs_on.texts() or runs_on.entries):
            yield target.node.problem("this target has nowhere to run", "give it or its job `runs-on:`")
    if job.is_split and "outputs" in job.node.entries:
        cause = "a job with several targets cannot have outputs, since each target would set them"
        yield job.node.key("outputs").problem(cause, "keep one target, or pass the values as artifacts")


def _event_problems(target: Target, triggers: tuple[str, ...]) -> Iterator[Problem]:
    for event in target.keys.events:
        may_be_the_callers = "workflow_call" in triggers and event.isidentifier()
        if event not in triggers and not may_be_the_callers:
            cause = f"{event!r} is not a trigger of this workflow"
            yield target.written["events"].problem(cause, choose_from(event, triggers))
        elif event == "workflow_call":
            yield target.written["events"].problem("no run has the event 'workflow_call'", "name the caller's event")


def _alias_problems(block: Node, aliases: Collection[str]) -> Iterator[Problem]:
    for node in (block, *block.items_at("targets")):
        image = node.get("image")
        if image and image.text and (problem := unknown_alias(image.text.strip(), aliases, image)):
            yield problem


# pydantic's errors as located problems


def _validate(keys: type[K], node: Node, problems: list[Problem], only: Sequence[str] = ()) -> K | None:
    """Returns a node's typed keys, or None with all that is wrong added to `problems`. `only` picks some of a map."""
    data = {name: node.values_at()[name].plain() for name in only} if only else node.plain()
    if isinstance(data, dict):  # `driver:` with nothing after it says what a missing `driver` says
        data = {name: value for name, value in data.items() if value not in (None, "") or name not in keys.key_names()}
    try:
        return keys.model_validate({} if data is None else data)
    except ValidationError as error:
        problems += [_as_problem(details, keys, node) for details in error.errors(include_url=False)]
        return None


def _as_problem(details: ErrorDetails, keys: type[Keys], root: Node) -> Problem:
    path, kind = details["loc"], details["type"]
    key, node = _locate(root, path)
    name = next((part for part in reversed(path) if isinstance(part, str)), None)
    if kind == "extra_forbidden":
        return key.problem(f"unknown key {name!r}", choose_from(str(name), _keys_at(keys, path[:-1]).key_names()))
    if kind == "missing":
        hint = _keys_at(keys, path[:-1]).model_fields[str(name)].description
        return node.problem(f"{name!r} is missing", f"add it ({str(hint).rstrip('.')})")
    if kind == "value_error":
        is_about_the_key = path[-1:] == ("[key]",)
        return (key if is_about_the_key else node).problem_from(details["ctx"]["error"])
    expected, fix = _EXPECTED.get(kind.split("_")[0], ("something else", details["msg"]))
    if name:
        expected += f" for {name!r}"
    if node.shape != "scalar":
        return key.problem(f"expected {expected}, found a {node.shape}", fix)
    return key.problem(f"expected {expected}, found {repr(node.text[:60]) if node.text else 'nothing'}", fix)


def _locate(node: Node, path: Sequence[int | str]) -> tuple[Node, Node]:
    """Returns the last key and value on an error's path that the file really has. Short forms have fewer levels."""
    key = node
    for part in path:
        if isinstance(part, int) and part < len(node.items):
            key = node = node.items[part]
        elif part in node.entries:
            key, node = node.entries[str(part)]
    return key, node


def _keys_at(keys: type[Keys], path: Sequence[int | str]) -> type[Keys]:
    """Returns the class that checks the map at an error's path."""
    for part in path:
        if field := keys.model_fields.get(str(part).replace("-", "_")):
            keys = next(_keys_within(field.annotation), keys)
    return keys


def _keys_within(annotation: Any) -> Iterator[type[Keys]]:
    """Yields the classes of keys in a type such as `tuple[TargetKeys, ...] | None`."""
    if typing.get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Keys):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _keys_within(argument)
