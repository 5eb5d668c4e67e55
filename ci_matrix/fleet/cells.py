"""Expands the jobs of workflows/ into cells, each of which is one thing to run in one kind of place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.project.model import AcceleratorJob, Image, Images, Project, Target, Workflow, unknown_alias
from ci_matrix.project.schema import parse_count
from ci_matrix.project.workflow_syntax import is_computed
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.registry import parse_software
from ci_matrix.workflows.analyser import Analyser, JobVariant, source_analyser
from ci_matrix.workflows.expressions import is_known, substitute, value_of
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.requirements import Requirement, image_name
from ci_matrix.workflows.runners import Fleet, Selector
from ci_matrix.workflows.scopes import Row, describe, matrix_rows

T = TypeVar("T")

_MAX_JOB_ID = 100


@dataclass(frozen=True, eq=False)
class Cell:
    """A target with one row of its job's matrix."""

    workflow: Workflow
    job: AcceleratorJob
    target: Target
    name: str  # the target's
    row: Row
    image: Image | None  # its reference may still hold an expression
    needs: Requirement  # what the target itself asks for
    runs_on: Selector | None  # None where only the run can tell
    candidates: Selector | None
    variants: tuple[JobVariant, ...] = ()  # the ways in which its row can run

    @property
    def selector(self) -> Selector | None:
        """Returns the runners to check, before routing narrows them."""
        return self.runs_on or self.candidates

    @cached_property
    def requirements(self) -> dict[Selector | None, tuple[Requirement, ...]]:
        """Returns all that the cell runs, by where it can land. A computed `runs-on` has an entry for each branch."""
        found: dict[Selector | None, dict[Requirement, None]] = {}
        for variant in self.variants:
            own = _with_declared(variant.requirements, self.needs) if variant.is_accelerator else ()
            found.setdefault(self.selector or variant.selector, {}).update(dict.fromkeys(own))
        return {selector: tuple(own) for selector, own in found.items()} or {self.selector: (self.needs,)}

    @property
    def job_id(self) -> str:
        """Returns the rendered job's id."""
        return f"{self.job.id}--{self.name.replace('.', '-')}" if self.job.is_split else self.job.id

    @property
    def title(self) -> str:
        return f"{self.job_id} ({describe(self.row)})" if self.row else self.job_id

    @property
    def place(self) -> Node:
        """Returns where findings point: the line that chose the image."""
        return _place_of(self.job, self.target)


def cells_of(project: Project, fleet: Fleet | None = None) -> list[Cell]:
    """Returns the cells of all the project's workflows."""
    cells: list[Cell] = []
    problems: list[Problem] = []
    analyser = source_analyser(project, fleet or Fleet.of(project))
    for workflow in project.workflows:
        own: list[Cell] = []
        for job in workflow.jobs:
            try:
                own += _job_cells(workflow, job, project.images, analyser)
            except BadInputError as error:
                problems += error.problems
        problems += _id_problems(workflow, own)
        cells += own
    if problems:
        raise BadInputError(*problems)
    return cells


def image_node(job: AcceleratorJob, target: Target) -> Node | None:
    if target.keys.image:
        return target.written["image"]
    return job.node.get("container", "image") or job.node.get("container")


def runs_on_node(job: AcceleratorJob, target: Target) -> Node | None:
    return target.written["runs-on"] if target.keys.runs_on else job.node.get("runs-on")


def _place_of(job: AcceleratorJob, target: Target) -> Node:
    return image_node(job, target) or target.written.get("software") or target.node


def _job_cells(workflow: Workflow, job: AcceleratorJob, images: Images, analyser: Analyser) -> Iterator[Cell]:
    rows = matrix_rows(job.node)  # of any job, so that a matrix past GitHub's limit is refused
    for number, target in enumerate(job.targets, 1):
        cells = [_cell(workflow, job, target, row, images) for row in rows]
        name = target.keys.name or _default_name(cells) or f"target-{number}"
        variants = analyser.variants(workflow.node, job.id, target, replace(cells[0], name=name).job_id)
        if target.keys.image or target.keys.software or not any(variant.is_accelerator for variant in variants):
            variants = [replace(variant, is_accelerator=True) for variant in variants]  # the block says so
        by_row: dict[str, list[JobVariant]] = {}
        for variant in variants:
            by_row.setdefault(describe(variant.row), []).append(variant)
        for cell in cells:
            own = by_row.get(describe(cell.row), []) if is_known(cell.row) else _possible(variants, cell.row)
            yield replace(cell, name=name, variants=tuple(dict.fromkeys(own)))


def _possible(variants: list[JobVariant], row: Row) -> list[JobVariant]:
    """Returns those that a row can become, once the run has filled in its unknown values."""
    known = {name: value for name, value in row.items() if is_known(value)}
    return [variant for variant in variants if all(variant.row.get(name) == value for name, value in known.items())]


def _with_declared(found: tuple[Requirement, ...], declared: Requirement) -> tuple[Requirement, ...]:
    """Returns what the target itself asks for, and then what else was found in the job."""
    if found and is_computed(declared.image or ""):  # the analyser has followed it, and any `software`, to each branch
        declared = replace(declared, software=None, image=None)
    asks_for_more = declared.devices or declared.model is not None or declared.driver or declared.firmware
    if found and not asks_for_more and not declared.has_release:
        return found
    others = [
        each for each in found if each.wheel or (each.image, each.software) != (declared.image, declared.software)
    ]
    return (replace(declared, is_release_known_elsewhere=bool(others) and not declared.has_release), *others)


def _cell(workflow: Workflow, job: AcceleratorJob, target: Target, row: Row, images: Images) -> Cell:
    keys, contexts = target.keys, {"matrix": row}

    def resolved(key: str, parse: Callable[[str], T]) -> T | None:
        text = substitute(getattr(keys, key) or "", contexts)
        try:
            return parse(text) if text and not is_computed(text) else None
        except ValueError as error:
            raise BadInputError(target.written[key].problem_from(error)) from None

    def selector(node: Node | None) -> Selector | None:
        return Selector.from_value(value_of(node, contexts)) if node else None

    image = _image(job, target, contexts, images)
    needs = Requirement(
        software=resolved("software", parse_software) or (image.software if image else None),
        devices=resolved("devices", parse_count),
        model=resolved("model", str),
        driver=keys.requires.driver if keys.requires else (),
        firmware=keys.requires.firmware if keys.requires else (),
        image=image.reference if image else None,
        place=Place.at(_place_of(job, target)),
    )
    runs_on, candidates = selector(runs_on_node(job, target)), selector(target.written.get("candidates"))
    return Cell(workflow, job, target, "", row, image, needs, runs_on, candidates)


def _image(job: AcceleratorJob, target: Target, contexts: dict[str, Any], images: Images) -> Image | None:
    node = image_node(job, target)
    if not node or not node.text:
        return None
    name = image_name(node, contexts)
    if name and target.keys.image and (problem := unknown_alias(name, images.by_alias, node)):
        raise BadInputError(problem)
    return images.resolve(name) if name else None


def _default_name(cells: list[Cell]) -> str | None:
    aliases = {cell.image and cell.image.alias for cell in cells}
    software = {cell.needs.software for cell in cells}
    kinds = {each and each.kind for each in software}
    for names in (aliases, software, kinds):
        if len(names) == 1 and None not in names:
            return re.sub(r"[^\w.-]+", "-", str(next(iter(names))), flags=re.ASCII)
    return None


def _id_problems(workflow: Workflow, cells: list[Cell]) -> Iterator[Problem]:
    taken = {job.id.lower() for job in workflow.jobs}
    for cell in {cell.target: cell for cell in cells if cell.job_id != cell.job.id}.values():
        if cell.job_id.lower() in taken:
            cause = f"this target would be a second job with the id {cell.job_id!r}"
            yield cell.target.node.problem(cause, "give it a `name:` of its own")
        elif len(cell.job_id) >= _MAX_JOB_ID:
            cause = f"this target's job id has {len(cell.job_id)} characters, and GitHub allows {_MAX_JOB_ID - 1}"
            yield cell.target.node.problem(cause, "give it a shorter `name:`")
        taken.add(cell.job_id.lower())
