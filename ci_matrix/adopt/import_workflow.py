"""A hand-written workflow as a source for render: the same text, with `accelerator:` blocks added."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ci_matrix.adopt.survey import FoundJob
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.project.fields import is_computed
from ci_matrix.project.workflow import read_workflow
from ci_matrix.project.yaml_edit import Splice, apply_splices, line_end, scalar, set_values
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.files import is_rendered
from ci_matrix.vendors.registry import parse_software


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
    splices, names, notes = [], [], []
    for job in found:
        if job.workflow is not workflow or "accelerator" in job.node.entries or (keys := _keys(job)) is None:
            continue
        names.append(job.id)
        if not job.node.origin:  # an alias gets the block of the job that it names
            splices += _with_block(job.node, ", ".join(f"{key}: {text}" for key, text in keys.items()))
        if "image" in keys:
            notes.append(
                f"{job.id} starts its image itself; use $CI_MATRIX_IMAGE in its script, so that a bump is one line"
            )
    return Imported(apply_splices(workflow.source.text, splices), names, notes)


def _keys(job: FoundJob) -> dict[str, str] | None:
    """None where a block would do nothing."""
    if job.calls_workflow:
        return _keys_of_a_call(job.node)
    uses = {use for site in job.sites for use in site.images}
    if not job.node.items_at("steps"):
        return None
    if "container" in job.node.entries or not uses:
        return {}
    named = {(use.reference, use.software, use.is_built) for use in uses}
    reference, software, is_built = next(iter(named))
    if len(named) > 1 or not software or not software.release:
        return {"container": "false"}
    is_plain = not is_built and re.fullmatch(r"[\w.-]+[/:][\w./:@-]+", reference, re.ASCII)
    return {
        "container": "false",
        **({"image": scalar(reference, in_flow=True)} if is_plain else {"software": str(software)}),
    }


def _keys_of_a_call(job: Node) -> dict[str, str] | None:
    """By the inputs of pytorch/test-infra's reusable jobs, which most such callers use."""
    runner, kind, release = (
        job.text_at("with", name) or "" for name in ("runner", "gpu-arch-type", "gpu-arch-version")
    )
    if not runner or is_computed(runner):
        return None
    try:
        return {"runs-on": scalar(runner, in_flow=True), "software": str(parse_software(f"{kind} {release}"))}
    except ValueError:
        return None


def _with_block(job: Node, keys: str) -> list[Splice]:
    key, value = job.entries.get("runs-on") or job.entries["uses"]
    if job.style == "flow" or not job.start <= key.start < job.end:  # or merged from another job
        return set_values(job, {"accelerator": f"{{{keys}}}"})
    end = line_end(job.source.text, value.end)
    return [Splice(end, end, f"\n{' ' * key.column}accelerator: {{{keys}}}")]
