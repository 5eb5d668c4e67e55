"""Turns a hand-written workflow, or a TOML list of GPU jobs, into a file of workflows/, for `import`.

A workflow keeps its text, and gains `accelerator:` blocks. The tool that reads such lists is not public, so what their
keys mean is inferred, and each inference is told to the user.
"""

from __future__ import annotations

import math
import posixpath
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.escape import one_line
from ci_matrix.core.files import decode, read_text
from ci_matrix.project.load import WORKFLOWS, YAML_SUFFIXES, read_workflow
from ci_matrix.project.model import Project
from ci_matrix.project.schema import choose_from
from ci_matrix.project.yaml_edit import Splice, apply_splices, is_written_in, line_end, saved_like, set_values
from ci_matrix.project.yaml_nodes import MAX_BYTES, MAX_DEPTH, Node, parse_yaml
from ci_matrix.render.actions import UPLOAD, pin_of
from ci_matrix.render.output import is_rendered
from ci_matrix.render.yaml_text import Entries, Placed, write
from ci_matrix.workflows.analyser import FoundJob, LocalAnalyser
from ci_matrix.workflows.repository import repository_on_disk
from ci_matrix.workflows.runners import Fleet, Selector
from ci_matrix.workflows.scripts.reader import ScriptReader

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MOST_JOBS = 256
_DEBRIS = re.compile(
    r"\s*(?:\d+|\d+ lines.*|\|.*|[\d.]+ ?[KM]i?B|Raw|Blame|Copy|History|Permalink|TOML|```\w*|<.*>)\s*"
)
_DURATION = r"(\d{1,9}(?:\.\d{1,9})?)([smhd]?)"
_TIMEOUT = re.compile(
    rf"(?<![\w.-])timeout((?: {{1,9}}(?:(?:-[sk]|--signal|--kill-after) {{1,9}}\S{{1,20}}|-\S{{1,40}})){{0,6}})"
    rf" {{1,9}}{_DURATION}(?!\S)"
)
_KILL_AFTER = re.compile(rf"(?:-k|--kill-after)[= ]*{_DURATION}")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MARGIN_MINUTES = 10  # for set-up, and for the guard, which ends a step three minutes early


@dataclass(frozen=True)
class Imported:
    """A new file of workflows/."""

    path: Path
    data: bytes
    jobs: list[str]  # those that got a block
    notes: list[str]  # what was inferred


def import_files(files: Iterable[Path], project: Project) -> list[Imported]:
    """Returns a source for each file, or raises all that is wrong with them. No other source is replaced."""
    analyser = LocalAnalyser(project)
    results: dict[Path, Imported] = {}
    problems: list[Problem] = []
    for file in dict.fromkeys(files):
        try:
            new = _import_file(file, project, analyser)
            if new.path in results or (new.path.exists() and read_text(new.path, MAX_BYTES) != decode(new.data, "")):
                cause = f"{new.path} is taken by another workflow"
                problems.append(Problem(cause, "move one of them away", str(file), 1))
            else:
                results[new.path] = new
        except BadInputError as error:
            problems += error.problems
    if problems:
        raise BadInputError(*problems)
    return list(results.values())


def _import_file(file: Path, project: Project, analyser: LocalAnalyser) -> Imported:
    text = read_text(file, MAX_BYTES)
    if file.suffix.lower() == ".toml":
        return _import_job_list(file.stem, read_job_list(text, str(file)), project)
    if file.suffix.lower() in YAML_SUFFIXES:
        return _import_workflow(file, parse_yaml(text, str(file)), analyser)
    raise BadInputError(Problem("its name does not say what it is", "give a .yml, .yaml or .toml file", str(file), 1))


# A workflow


def _import_workflow(file: Path, workflow: Node, analyser: LocalAnalyser) -> Imported:
    found = analyser.jobs(workflow)
    if is_rendered(file.name, workflow.source.text):
        raise BadInputError(workflow.problem("render wrote this file", "edit its source in workflows/ instead"))
    problems: list[Problem] = []
    read_workflow(workflow, problems)
    if problems:
        raise BadInputError(*problems)
    jobs = [job for job in found if job.workflow is workflow and _takes_a_block(job)]
    # An alias gets the block of the job that it names.
    splices = [splice for job in jobs if not job.node.origin for splice in _add_block(job)]
    text = apply_splices(workflow.source.text, splices)
    return Imported(Path(WORKFLOWS, file.name), saved_like(file, text), [job.id for job in jobs], [])


def _takes_a_block(job: FoundJob) -> bool:
    return "accelerator" not in job.node.entries and (job.calls_workflow or bool(job.node.items_at("steps")))


def _add_block(job: FoundJob) -> list[Splice]:
    """Returns the edit that adds a job's `accelerator:` block, on the line after its `runs-on`.

    No image, release or runner is copied into the block. Render reads them from the job, and so sees a bump.
    """
    node = job.node
    starts_images = any(each.image for variant in job.variants for each in variant.requirements)
    is_on_the_host = not (job.calls_workflow or "container" in node.entries)
    keys = ["container: false"] if starts_images and is_on_the_host else []
    if any(variant.runs_pytest for variant in job.variants) and not job.calls_workflow:
        keys.append("resume-tests: true")
    block = "{" + ", ".join(keys) + "}"
    key, value = node.entries.get("runs-on") or node.entries["uses"]
    if node.style == "flow" or not is_written_in(node, key):
        return set_values(node, {"accelerator": block})
    end = line_end(node.source.text, value.end)
    return [Splice(end, end, f"\n{' ' * key.column}accelerator: {block}")]


# Reading a job list


def _text_that(test: Callable[[str], object]) -> AfterValidator:
    """Checks that a text is not blank, and passes a test."""

    def validate(text: str) -> str:
        if not (text.strip() and test(text)):
            raise ValueError(text)
        return text

    return AfterValidator(validate)


_Printable = Annotated[str, _text_that(str.isprintable)]
_Label = Annotated[_Printable, _text_that(lambda text: not re.search("[$,]", text))]
# A name is only ever shown, so it may hold any script's spaces and joiners.
_Name = Annotated[str, _text_that(lambda text: "\t" not in text and one_line(text) == text)]
_Variable = Annotated[str, _text_that(re.compile(r"[^\s=$]+").fullmatch)]


class ListedJob(BaseModel, strict=True, extra="forbid", defer_build=True):
    """One `[[jobs]]` table of a job list. Each description is an example, for an error to show."""

    name: _Name = Field(description='"my-job"')
    command: Annotated[str, _text_that(bool)] = Field(description='"bash run.sh"')
    gpus: int | None = Field(None, ge=0, lt=10**6, description="4")
    gpu_model: _Label | None = Field(None, description='"H20"')
    hosts: list[_Label] = Field([], description='["host0"]')
    artifacts: list[_Printable] = Field([], description='["out/results"]')
    env: dict[_Variable, str | bool | int] = Field({}, description='{TP = "4"}')


def read_job_list(text: str, file: str) -> list[ListedJob]:
    """Returns the jobs of a list, or raises all that is wrong with it."""
    document, lines = _parse_toml(text, file), text.split("\n")
    if document.get("version", 1) not in (1, "1"):
        cause = "only `version = 1` of a job list is known"
        raise BadInputError(Problem(cause, "check the file", file, _line_of("version", lines, 0)))
    tables: Any = document.get("jobs")
    are_tables = isinstance(tables, list) and all(isinstance(table, dict) for table in tables)
    if not are_tables or not 0 < len(tables) <= _MOST_JOBS:
        cause = f"a job list has 1 to {_MOST_JOBS} [[jobs]] tables"
        raise BadInputError(Problem(cause, "write one for each job", file, 1))
    problems = [
        Problem(f"unknown key {key!r}", "a job list has only `version` and [[jobs]]", file, _line_of(key, lines, 0))
        for key in document
        if key not in ("version", "jobs")
    ]
    starts = (number for number, line in enumerate(lines) if re.match(r"\s*\[\[\s*jobs\s*\]\]", line))
    jobs = []
    for table in tables:
        start = next(starts, 0)  # an inline table has no heading
        try:
            jobs.append(ListedJob.model_validate(table))
        except ValidationError as error:
            for key in dict.fromkeys(str(details["loc"][0]) for details in error.errors()):
                problems.append(Problem(*_fault(key, table), file, _line_of(key if key in table else "", lines, start)))
    if problems:
        raise BadInputError(*problems)
    return jobs


def _parse_toml(text: str, file: str) -> dict[str, Any]:
    # tomllib takes quadratic time over a key of very many dots.
    if dotted := re.search(rf"(?m)^\[{{0,2}}(?:[\w\"' -]{{1,200}}\.){{{MAX_DEPTH}}}", text):
        cause, line = f"nesting is deeper than the limit of {MAX_DEPTH}", text.count("\n", 0, dotted.start()) + 1
        raise BadInputError(Problem(cause, "flatten it", file, line))
    try:
        return tomllib.loads(text, parse_float=str)  # 3.10 is not 3.1
    except RecursionError:
        raise BadInputError(Problem("it is nested too deeply to be a job list", "flatten it", file, 1)) from None
    except ValueError as error:
        raise BadInputError(_syntax_problem(str(error), text, file)) from None


def _syntax_problem(error: str, text: str, file: str) -> Problem:
    """Turns tomllib's error, which before Python 3.14 has its line only in its message, into a located problem."""
    lines = text.rstrip("\n").split("\n")
    found = re.search(r"at line (\d+)", error)
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1]
    if _DEBRIS.fullmatch(line[:200]):
        cause = f"{line.strip()[:40]!r} is not TOML, and looks like debris from a web page"
        return Problem(cause, "download the raw file, or delete such lines", file, number)
    fix = "replace the no-break space with a plain one" if "\xa0" in line else "check the quotes and brackets here"
    return Problem(f"not valid TOML: {error.partition(' (at ')[0]}", fix, file, number)


def _fault(key: str, table: dict[str, Any]) -> tuple[str, str]:
    """Returns the cause and the fix for a key of a job that is unknown, missing or wrong."""
    fields = ListedJob.model_fields
    if key not in fields:
        return f"unknown key {key!r}", choose_from(key, fields)
    example = f"{key} = {fields[key].description}"
    if key not in table:
        return f"this job has no {key!r}", f"add {example}"
    return f"{key!r} does not hold what it should", f"write it like {example}"


def _line_of(key: str, lines: list[str], start: int) -> int:
    """Returns the first line from the index `start` on that sets a key, or else that line. tomllib keeps no lines."""
    pattern = re.compile(rf"\s*(?:\[(?:jobs\.)?)?[\"']?{re.escape(key)}[\"']?\s*[=\]]")
    return 1 + next((number for number in range(start, len(lines)) if key and pattern.match(lines[number])), start)


# A job list as a workflow


def _import_job_list(name: str, listed: Sequence[ListedJob], project: Project) -> Imported:
    fleet = Fleet(project.runners)
    jobs: Entries = {}
    notes = ["the list names no trigger, so the workflow runs on workflow_dispatch"]
    for job in listed:
        job_id = free_name(_as_job_id(job.name), jobs)
        jobs[job_id] = Placed(_job(job, job_id, project, fleet, notes), above=[""] if jobs else [])
    tree = {
        "name": _as_text(one_line(name)),
        "on": "workflow_dispatch",
        "permissions": {"contents": "read"},
        "jobs": Placed(jobs, above=[""]),
    }
    text = write(tree).replace('\n"on":', "\non:", 1)
    return Imported(Path(WORKFLOWS, f"{name}.yml"), text.encode(), list(jobs), list(dict.fromkeys(notes)))


def free_name(stem: str, taken: Iterable[str]) -> str:
    """Returns the first of `stem`, `stem-2`, `stem-3` and so on that is not taken, in any case."""
    lowered = {name.lower() for name in taken}
    name, number = stem, 1
    while name.lower() in lowered:
        number += 1
        name = f"{stem}-{number}"
    return name


def _as_job_id(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", plain).strip("-")[:90]
    return stem if re.match("[A-Za-z_]", stem) else f"job-{stem}".rstrip("-")


def _job(job: ListedJob, job_id: str, project: Project, fleet: Fleet, notes: list[str]) -> Entries:
    steps: list[Entries] = [{"name": "Run", "run": _as_text(job.command)}]
    if job.artifacts:
        paths = "".join(f"{_as_text(_artifact_path(job, path, notes))}\n" for path in job.artifacts)
        inputs = {"name": f"{job_id}-${{{{ github.run_attempt }}}}", "path": paths, "include-hidden-files": True}
        steps.append(
            {"name": "Upload the artifacts", "if": "always()", "uses": pin_of(project, UPLOAD).placed, "with": inputs}
        )
    scripts = ScriptReader(repository_on_disk(project.root, "", {}).text)
    scripts.read(job.command, {})
    keys = {"devices": job.gpus, "model": job.gpu_model, "resume-tests": scripts.runs_pytest}
    tree = {
        "name": _as_text(job.name) if job.name != job_id else None,
        "runs-on": _labels(job.hosts, fleet, notes),
        "timeout-minutes": _minutes(job, notes),
        "accelerator": {key: value for key, value in keys.items() if value},
        "env": {name: _as_text(value) for name, value in job.env.items()} or None,
        "steps": steps,
    }
    return {key: value for key, value in tree.items() if value is not None}


def _labels(hosts: Sequence[str], fleet: Fleet, notes: list[str]) -> tuple[str, ...]:
    """Returns labels that select any one of the hosts, since a runner's name is no label and `runs-on` has no OR."""
    if not hosts:
        return ("self-hosted",)
    named = [runner for runner in fleet.runners if any(map(runner.answers_to, hosts))]
    if len(named) >= len(set(hosts)):
        shared = tuple(label for label in named[0].labels if all(label in runner.labels for runner in named))
        if shared and set(fleet.matching(Selector(shared))) == set(named):
            notes.append(f"the labels [{', '.join(shared)}] select exactly the hosts {', '.join(hosts)} in runners/")
            return shared
    label = "-or-".join(dict.fromkeys(hosts))
    notes.append(
        f"a job runs on any one of its `hosts`; give {', '.join(hosts)} the label {label} on GitHub and in runners/"
    )
    return ("self-hosted", label)


def _minutes(job: ListedJob, notes: list[str]) -> int | None:
    """Returns the `timeout-minutes` that leave room for each `timeout` in the job's command."""
    timeouts = _TIMEOUT.findall(job.command.replace("\\\n", " "))
    if not timeouts or any(float(count) == 0 for _, count, _ in timeouts):  # `timeout 0` sets no limit
        notes.append(f"{job.name} has no `timeout` in its command, so GitHub's 360 minutes hold")
        return None
    durations = [each for options, count, unit in timeouts for each in [(count, unit), *_KILL_AFTER.findall(options)]]
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in durations)
    minutes = math.ceil(seconds / 60) + _MARGIN_MINUTES
    notes.append(f"a command whose own `timeout` is {seconds:g} s, with its kill-after, got timeout-minutes: {minutes}")
    return minutes


def _artifact_path(job: ListedJob, path: str, notes: list[str]) -> str:
    """Returns where an artifact most likely is. The list does not name the folder that its path starts from."""
    if posixpath.isabs(path):
        return path
    ending = "/" + posixpath.normpath(path)
    for name, value in job.env.items():
        if isinstance(value, str) and value.rstrip("/").endswith(ending) and value.isprintable():
            notes.append(f"an artifact whose path ends {name} is taken from there")
            return value
    if folder := re.match(r"\s*cd +([\w./-]+) *(?:&&|;)", job.command):
        notes.append(f"other artifacts are taken from {folder[1]}, where the command runs")
        return posixpath.normpath(posixpath.join(folder[1], path))
    notes.append("other artifacts are taken from the workspace")
    return path


def _as_text(value: str | int) -> str:
    """Returns a value as text that GitHub does not evaluate, even where it holds `${{`."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text.replace("${{", "${{ '${{' }}")
