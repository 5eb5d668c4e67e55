"""Tells which job of a workflow file GitHub shows under a name. Its API gives a job's name, and not its id."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ci_matrix.project.workflow_syntax import is_computed, split_expressions
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.expressions import Contexts, is_known, substitute, to_text
from ci_matrix.workflows.scopes import DEEPEST_CALL

_CALL = " / "  # between a caller's name and that of the job that it calls
_CUT = "..."  # ends a name of more than 100 characters


class WrittenJob(NamedTuple):
    """A job as a workflow's file has it."""

    workflow: Node
    id: str
    node: Node
    likeness: int  # how many characters of the name the files spell out


def jobs_shown_as(
    name: str, workflow: Node, called_by: Callable[[Node], Node | None], depth: int = DEEPEST_CALL
) -> Iterator[WrittenJob]:
    """Yields each job that GitHub could show under a name. `called_by` gives the local workflow that a job calls."""
    for job_id, (_, job) in workflow.entries_at("jobs").items():
        own = job.text_at("name") or job_id
        likeness = sum(len(plain) for plain, _ in split_expressions(own))
        for shown, inner in _parts(name) if "uses" in job.entries else [(name, "")]:
            if not _may_be_shown_as(own, shown):
                continue
            called = called_by(job) if depth else None
            if not called:
                yield WrittenJob(workflow, job_id, job, likeness)
                break
            for each in jobs_shown_as(inner, called, called_by, depth - 1):
                yield each._replace(likeness=likeness + each.likeness)


def may_be_row(name: str, job_id: str, job: Node, contexts: Contexts) -> bool:
    """Says whether a name on GitHub may be that of one row of a job: `NAME (VALUES)`, after any caller's name."""
    typed = job.text_at("name") or job_id
    own = substitute(typed, contexts)
    values = [each for each in contexts["matrix"].values() if is_known(each) and not isinstance(each, dict | list)]
    is_call = "uses" in job.entries
    for shown in {name, *(part for parts in _parts(name) for part in (parts if is_call else parts[1:]))}:
        listed = shown[len(own) :].removeprefix(" (").removesuffix(")").split(", ")
        has_values = is_computed(typed) or shown.endswith(_CUT) or all(to_text(each) in listed for each in values)
        if _may_be_shown_as(own, shown) and (has_values or shown == own):
            return True
    return False


def _parts(name: str) -> list[tuple[str, str]]:
    """Returns each way to read a name as a caller's and a called job's, since either may hold a slash itself."""
    pieces = name.split(_CALL, 10)
    splits = [(_CALL.join(pieces[:count]), _CALL.join(pieces[count:])) for count in range(1, len(pieces))]
    return splits or [(name, "")]


def _may_be_shown_as(own: str, shown: str) -> bool:
    """Says whether GitHub may show a name so. It fills expressions in, or adds a row's values in brackets."""
    first, *rest = (plain for plain, _ in split_expressions(own))
    if shown.endswith(_CUT) and first.startswith(shown.removesuffix(_CUT)):
        return True
    if rest:
        return shown.startswith(first) and (shown.endswith(_CUT) or all(part.strip() in shown for part in rest))
    return shown == own or shown.startswith(f"{own} (")
