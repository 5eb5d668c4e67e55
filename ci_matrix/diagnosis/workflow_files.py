"""Reads a repository's workflow files, for what they say of a job: its software, its runner group and its guard."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import decode
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import Job, Run
from ci_matrix.github.reader import RunReader
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.workflow_syntax import is_computed
from ci_matrix.project.yaml_nodes import Node, parse_yaml, read_yaml
from ci_matrix.workflows.analyser import Analyser, FoundJob, JobVariant
from ci_matrix.workflows.guarding import action_step, commands_naming_the_guard
from ci_matrix.workflows.job_names import jobs_shown_as, may_be_row
from ci_matrix.workflows.repository import local_path
from ci_matrix.workflows.runners import Fleet

_GROUP_OWNER = re.compile("^(?:org|organization|ent|enterprise)/")
_ONLY_WARNS = re.compile(r"--on-hang[ =]warn")
_MOST_FILES = 20  # of the scripts and actions that one workflow refers to, since each costs a request


class WorkflowFiles:
    """The files of the repository that is read: from its checkout where that will do, since it costs no request."""

    def __init__(self, reader: RunReader, project: Project | None) -> None:
        """`project` is the checkout, if there is one that can be read."""
        self.project = project
        self.checked_out = cache(self._read_checkout)
        self.runner_group = cache(self._read_runner_group)
        self._reader, self._failures = reader, reader.failures
        self._text = cache(self._fetch)
        self._found = cache(self._analyse)

    def workflow(self, path: str, commit: str | None = None) -> Node | None:
        """Returns a workflow as GitHub has it at a commit, or else on the default branch."""
        text = self._text(commit or self._reader.default_branch, path)
        with contextlib.suppress(BadInputError):
            return parse_yaml(text, path) if text else None
        return None

    def text(self, path: str) -> str | None:
        """Returns a file of the default branch, from the checkout if it is there."""
        checked_out = self.checked_out(path)
        return checked_out.source.text if checked_out else self._text(self._reader.default_branch, path)

    def name_of(self, path: str) -> str:
        """Returns the name under which GitHub lists a workflow: the `name` in its file, or else its path."""
        file = self.checked_out(path)
        with self._failures.attempt(f"read {path}"):
            file = file or self.workflow(path)
        return (file and file.text_at("name")) or path

    def misfit(self, run: Run, job: Job) -> Finding | None:
        """Returns the mismatch between the software that the job had in that run and its runner's file, if any."""
        project = self.project
        runner = project and project.runner_named(job.runner_name)
        if not project or not runner:
            return None
        found: list[FoundJob] = []
        with self._failures.attempt(f"read {run.path}", optional=True):
            found = self._found(run.path, run.head_sha)
        variants = [variant for each in found for variant in _variants_named(each, job.name)]
        misfits = [next(_misfits(variant, runner, project), None) for variant in variants]
        # Where several rows or branches could be this job, all must fail to fit.
        return misfits[0] if misfits and all(misfits) else None

    def is_guarded(self, run: Run, job: Job, *, is_older_action: bool) -> bool | None:
        """Says whether the run's file guards the job. Where several in it could have this name, all must agree."""
        answers = {guard_stops_hangs(*found, is_older_action=is_older_action) for found in self._written_as(run, job)}
        return answers.pop() if len(answers) == 1 else None

    def _read_runner_group(self, run: Run, job: Job) -> str | None:
        """Returns the group that the job's `runs-on` asks for, in lower case, if its file surely names one."""
        groups = {written.text_at("runs-on", "group") for _, written in self._written_as(run, job)}
        group = groups.pop() if len(groups) == 1 else None
        return _GROUP_OWNER.sub("", group.lower()) if group and not is_computed(group) else None

    def _written_as(self, run: Run, job: Job) -> list[tuple[Node, Node]]:
        """Returns each job of the run's files that may be this one, after its workflow."""

        def called_by(caller: Node) -> Node | None:
            path = local_path(caller)
            return self.workflow(path, run.head_sha) if path else None

        with self._failures.attempt(f"read {run.path}", optional=True):
            workflow = self.workflow(run.path, run.head_sha)
            found = jobs_shown_as(job.name, workflow, called_by) if workflow else ()
            return [(each.workflow, each.node) for each in found]
        return []

    def _analyse(self, path: str, ref: str) -> list[FoundJob]:
        workflow, project = self.workflow(path, ref) or self.checked_out(path), self.project
        if not workflow or not project:
            return []
        allowance = iter(range(_MOST_FILES))

        def read(file: str) -> str | None:
            return self._text(ref, file) if next(allowance, None) is not None else None

        return Analyser(Fleet.of(project), project.images, read).jobs(workflow)

    def _fetch(self, ref: str, path: str) -> str | None:
        with contextlib.suppress(RefusedError, BadInputError):
            return decode(self._reader.github.file(path, ref), path)
        return None

    def _read_checkout(self, path: str) -> Node | None:
        if PurePosixPath(path).parent == PurePosixPath(".github/workflows") and self.project:
            with contextlib.suppress(BadInputError):
                return read_yaml(self.project.root / path, path)
        return None


def guard_stops_hangs(workflow: Node, job: Node, *, is_older_action: bool) -> bool | None:
    """Says whether the job's steps are under a guard that stops a hang, or None where its text does not tell.

    An action whose record lacks `guarded` is older, and guards every step only where it is told to. A newer one does
    so by default, so where its age is unknown, a missing `guard-steps` tells nothing.
    """
    action = action_step(job)
    on_hang = (action and action.text_at("with", "on-hang")) or "stop"
    guard_steps = (action and action.text_at("with", "guard-steps")) or ("named" if is_older_action else "")
    named = commands_naming_the_guard(workflow, job)
    if is_computed(on_hang):
        return None
    if on_hang == "warn":
        return False
    if guard_steps == "all" or not all(map(_ONLY_WARNS.search, named)):
        return True
    return False if action and guard_steps == "named" else None


def _misfits(variant: JobVariant, runner: Runner, project: Project) -> Iterator[Finding]:
    for requirement in variant.requirements:
        for finding in requirement.judge(runner.host, project.team_rules):
            if finding.verdict is Verdict.MISMATCH:
                about = f" ({requirement.title})" if requirement.title else ""
                yield replace(finding, message=f"by {runner.file}, {finding.message}{about}")


def _variants_named(found: FoundJob, name: str) -> Iterator[JobVariant]:
    """Returns the rows that GitHub may show under a name."""
    return (each for each in found.variants if may_be_row(name, found.id, found.node, {"matrix": each.row}))
