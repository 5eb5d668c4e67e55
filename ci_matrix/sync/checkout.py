"""Finds, in the checkout's workflow files, the job that GitHub lists under a name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_matrix.core.labels import is_github_hosted, label_set
from ci_matrix.github.model import Job, Run
from ci_matrix.project.workflow_syntax import is_computed, steps_of, triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.workflows.analyser import FoundJob, path_on_github
from ci_matrix.workflows.job_names import WrittenJob, jobs_shown_as
from ci_matrix.workflows.repository import repository_on_disk
from ci_matrix.workflows.scopes import DEEPEST_CALL


class Checkout:
    """The `JobFinder` of the repository that `sync` runs in."""

    def __init__(self, root: Path, workflows: Sequence[Node], accelerator_jobs: Sequence[FoundJob]) -> None:
        self.workflows = {path_on_github(each): each for each in workflows}
        self._root, self._called_by = root, repository_on_disk(root, "", self.workflows).called_by
        self._accelerator_jobs = {(path_on_github(job.workflow), job.id) for job in accelerator_jobs}

    def is_worth_listing(self, path: str) -> bool:
        """Says whether a workflow has runs of its own, with a job that may be on one of the team's runners."""
        workflow = self.workflows.get(path)
        if not workflow or set(triggers_of(workflow)) == {"workflow_call"}:
            return False
        places = (job.get("runs-on") for _, _, job in self._jobs(workflow))
        return not all(place and is_github_hosted(place.texts()) for place in places)

    def has_unreadable(self, path: str) -> bool:
        """Says whether there is a file at a workflow's path that could not be read as one."""
        return path not in self.workflows and (self._root / path).is_file()

    def jobs_expected(self, path: str) -> set[tuple[str, str]]:
        return {(own, job_id) for own, job_id, _ in self._jobs(self.workflows[path])} & self._accelerator_jobs

    def identify(self, run: Run, job: Job) -> tuple[str, str | None]:
        """Returns the job whose name, labels and steps are most like those that GitHub lists. A tie gives no id."""
        workflow = self.workflows.get(run.path)
        written = jobs_shown_as(job.name, workflow, self._called_by) if workflow else ()
        scores = {(path_on_github(each.workflow), each.id): _likeness(each, job) for each in written}
        best = [key for key, score in scores.items() if score == max(scores.values())]
        return best[0] if len(best) == 1 else (run.path, None)

    def _jobs(self, workflow: Node, depth: int = DEEPEST_CALL) -> Iterator[tuple[str, str, Node]]:
        """Yields the path, id and node of each job that a workflow runs, also through the local ones that it calls."""
        for job_id, job in workflow.values_at("jobs").items():
            if (called := self._called_by(job)) and depth:
                yield from self._jobs(called, depth - 1)
            else:
                yield path_on_github(workflow), job_id, job


def _likeness(written: WrittenJob, job: Job) -> tuple[int, bool, int]:
    runs_on = written.node.get("runs-on", "labels") or written.node.get("runs-on")
    labels = label_set(text for text in (runs_on.texts() if runs_on else ()) if not is_computed(text))
    shown = {step.name for step in job.steps}
    names = (step.text_at("name") or _default_name(step) for step in steps_of(written.node))
    return written.likeness, labels <= label_set(job.labels), sum(1 if name in shown else -1 for name in names)


def _default_name(step: Node) -> str:
    first_line = (step.text_at("run") or step.text_at("uses") or "").strip().partition("\n")[0]
    return f"Run {first_line}"
