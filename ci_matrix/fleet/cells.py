"""A cell is a target with one row of its job's matrix: one thing to run, in one kind of place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.fleet.wants import Want, wants_of
from ci_matrix.project.fields import is_computed, parse_count
from ci_matrix.project.model import AcceleratorJob, Image, Images, Project, Target, Workflow
from ci_matrix.project.workflow import alias_problem
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import Needs
from ci_matrix.vendors.registry import parse_software
from ci_matrix.workflows.analyser import Analyser, Site
from ci_matrix.workflows.expressions import is_known, substitute, value_of
from ci_matrix.workflows.files import source_analyser
from ci_matrix.workflows.job_software import image_name
from ci_matrix.workflows.matrix_rows import Row, describe, matrix_rows
from ci_matrix.workflows.runners import Fleet, Selector

T = TypeVar("T")

_MAX_JOB_ID = 100


@dataclass(frozen=True, eq=False)
class Cell:
    workflow: Workflow
    job: AcceleratorJob
    target: Target
    name: str  # the target's
    row: Row
    image: Image | None  # its reference may still hold an expression
    needs: Needs
    runs_on: Selector | None  # None where only the run can tell
    candidates: Selector | None
    sites: tuple[Site, ...] = ()  # the ways in which its row can run

    @property
    def selector(self) -> Selector | None:
        """The runners to check, before routing narrows them."""
        return self.runs_on or self.candidates

    @cached_property
    def wants(self) -> dict[Selector | None, tuple[Want, ...]]:
        """All that the cell runs, by where it can land. A computed `runs-on` has an entry for each of its branches."""
        declared = Want(self.needs, self.image.reference if self.image else None, self.place)
        wants: dict[Selector | None, dict[Want, None]] = {}
        for site in self.sites:
            own = _with_declared(wants_of(site), declared) if site.is_accelerator else ()
            wants.setdefault(self.selector or site.selector, {}).update(dict.fromkeys(own))
        return {selector: tuple(own) for selector, own in wants.items()} or {self.selector: (declared,)}

    @property
    def job_id(self) -> str:
        """The rendered job's id."""
        return f"{self.job.id}--{self.name.replace('.', '-')}" if self.job.is_split else self.job.id

    @property
    def title(self) -> str:
        return f"{self.job_id} ({describe(self.row)})" if self.row else self.job_id

    @property
    def place(self) -> Node:
        """Where findings point: the line that chose the image."""
        return image_node(self.job, self.target) or self.target.written.get("software") or self.target.node


def cells_of(project: Project, fleet: Fleet | None = None) -> list[Cell]:
    cells: list[Cell] = []
    problems: list[Problem] = []
    analyser = source_analyser(project, fleet or Fleet(project.runners))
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


def _job_cells(workflow: Workflow, job: AcceleratorJob, images: Images, analyser: Analyser) -> Iterator[Cell]:
    rows = matrix_rows(job.node)  # of any job, so that a matrix past GitHub's limit is refused
    for number, target in enumerate(job.targets, 1):
        cells = [_cell(workflow, job, target, row, images) for row in rows]
        name = target.keys.name or _default_name(cells) or f"target-{number}"
        sites = analyser.sites(workflow.node, job.id, target)
        if target.keys.image or target.keys.software or not any(site.is_accelerator for site in sites):
            sites = [replace(site, is_accelerator=True) for site in sites]  # the block says so
        by_row: dict[str, list[Site]] = {}
        for site in sites:
            by_row.setdefault(describe(site.row), []).append(site)
        for cell in cells:
            own = by_row.get(describe(cell.row), []) if is_known(cell.row) else _possible(sites, cell.row)
            yield replace(cell, name=name, sites=tuple(dict.fromkeys(own)))


def _possible(sites: list[Site], row: Row) -> list[Site]:
    """Those that a row can become, once the run has filled in its unknown values."""
    known = {name: value for name, value in row.items() if is_known(value)}
    return [site for site in sites if all(site.row.get(name) == value for name, value in known.items())]


def _with_declared(found: tuple[Want, ...], declared: Want) -> tuple[Want, ...]:
    """What the target itself asks for comes first, and takes the place of the same thing found in the job."""
    if found and is_computed(declared.image or ""):  # the analyser has followed it, and any `software`, to each branch
        declared = replace(declared, needs=replace(declared.needs, software=None), image=None)
    if found and declared.needs == Needs(declared.needs.software) and not declared.has_release:
        return found
    same = (declared.image, declared.needs.software)
    others = tuple(want for want in found if want.wheel or (want.image, want.needs.software) != same)
    return (replace(declared, may_be_untold=bool(others) and not declared.has_release), *others)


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
    needs = Needs(
        software=resolved("software", parse_software) or (image.software if image else None),
        devices=resolved("devices", parse_count),
        model=resolved("model", str),
        driver=keys.requires.driver if keys.requires else (),
        firmware=keys.requires.firmware if keys.requires else (),
    )
    runs_on, candidates = selector(runs_on_node(job, target)), selector(target.written.get("candidates"))
    return Cell(workflow, job, target, "", row, image, needs, runs_on, candidates)


def _image(job: AcceleratorJob, target: Target, contexts: dict[str, Any], images: Images) -> Image | None:
    node = image_node(job, target)
    if not node or not node.text:
        return None
    name = image_name(node, contexts)
    if name and target.keys.image and (problem := alias_problem(name, node, images.by_alias)):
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
