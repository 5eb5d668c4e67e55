"""A hand-written workflow as a source for render: the same text, with `accelerator:` blocks added."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.project.workflow import read_workflow
from ci_matrix.project.yaml_edit import Splice, apply_splices, line_end, set_values
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.files import is_rendered
from ci_matrix.workflows.analyser import FoundJob


@dataclass(frozen=True)
class Imported:
    text: str
    jobs: list[str]  # those that got a block
    notes: list[str]  # what was inferred


def import_workflow(workflow: Node, found: Sequence[FoundJob]) -> Imported:
    problems: list[Problem] = []
    read_workflow(workflow, None, problems)
    if is_rendered(workflow.source.name, workflow.source.text):
        problems = [workflow.problem("render wrote this file", "edit its source in workflows/ instead")]
    if problems:
        raise BadInputError(*problems)
    jobs = [job for job in found if job.workflow is workflow and _takes_a_block(job)]
    # An alias gets the block of the job that it names.
    splices = [splice for job in jobs if not job.node.origin for splice in _with_block(job.node, _keys(job))]
    return Imported(apply_splices(workflow.source.text, splices), [job.id for job in jobs], [])


def _takes_a_block(job: FoundJob) -> bool:
    return "accelerator" not in job.node.entries and (job.calls_workflow or bool(job.node.items_at("steps")))


def _keys(job: FoundJob) -> str:
    """No image, release or runner is copied into the block. Render reads them from the job, and so sees a bump."""
    starts_images = any(use.image for site in job.sites for use in site.uses)
    return "container: false" if starts_images and not (job.calls_workflow or "container" in job.node.entries) else ""


def _with_block(job: Node, keys: str) -> list[Splice]:
    key, value = job.entries.get("runs-on") or job.entries["uses"]
    if job.style == "flow" or not job.start <= key.start < job.end:  # or merged from another job
        return set_values(job, {"accelerator": f"{{{keys}}}"})
    end = line_end(job.source.text, value.end)
    return [Splice(end, end, f"\n{' ' * key.column}accelerator: {{{keys}}}")]
