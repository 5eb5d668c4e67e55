"""The watched repository's own files: from its checkout where there is one, which costs no request."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from ci_matrix.collect.failures import PartialFailures
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import decode
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.fleet.wants import wants_of
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import Job, Run
from ci_matrix.project.fields import is_computed
from ci_matrix.project.model import Project, Runner
from ci_matrix.project.yaml_nodes import Node, parse_yaml, read_yaml
from ci_matrix.workflows.analyser import Analyser, FoundJob, Site
from ci_matrix.workflows.expressions import is_known, split, substitute, to_text
from ci_matrix.workflows.runners import Fleet
from ci_matrix.workflows.scopes import DEEPEST_CALL

_GROUP_OWNER = re.compile("^(?:org|organization|ent|enterprise)/")
_MOST_FILES = 20  # of the scripts and actions that one workflow refers to, since each costs a request


class Sources:
    def __init__(self, github: GitHub, project: Project | None, failures: PartialFailures) -> None:
        self._github, self._project, self._failures = github, project, failures
        self._text = cache(self._fetch)
        self._found = cache(self._analyse)
        self.checked_out = cache(self._read_checkout)

    def workflow(self, path: str, ref: str | None = None) -> Node | None:
        """As GitHub has it, by default now; the checkout's where GitHub will not give it."""
        text = self._text(ref or self._github.repository.default_branch, path)
        with contextlib.suppress(BadInputError):
            return parse_yaml(text, path) if text else self.checked_out(path)
        return None

    def workflow_at(self, path: str, commit: str) -> Node | None:
        """Gives the workflow as it was at a commit, for which the checkout cannot stand in."""
        text = self._text(commit, path)
        with contextlib.suppress(BadInputError):
            return parse_yaml(text, path) if text else None
        return None

    def text(self, path: str) -> str | None:
        """Gives a file of the default branch, from the checkout if it is there."""
        checked_out = self.checked_out(path)
        return checked_out.source.text if checked_out else self._text(self._github.repository.default_branch, path)

    def name_of(self, path: str) -> str:
        """Returns the name under which GitHub lists a workflow: the `name` in its file, or else its path."""
        file = self.checked_out(path)
        with self._failures.attempt(f"read {path}"):
            file = file or self.workflow(path)
        return (file and file.text_at("name")) or path

    def misfit(self, run: Run, job: Job) -> Finding | None:
        """The software that the job had in that run, against its runner's file."""
        project = self._project
        runner = project and project.runner_named(job.runner_name)
        if not project or not runner:
            return None
        found: list[FoundJob] = []
        with self._failures.attempt(f"read {run.path}", optional=True):
            found = self._found(run.path, run.head_sha)
        sites = [site for each in found for site in _sites_named(each, job.name)]
        misfits = [next(_misfits(site, runner, project), None) for site in sites]
        # Where several rows or branches could be this job, all must fail to fit.
        return misfits[0] if misfits and all(misfits) else None

    def written_as(self, run: Run, job: Job) -> Iterator[tuple[Node, Node]]:
        """Gives each job of the run's files that may be this one, with its workflow."""
        return self._jobs_named(job.name, run.path, run.head_sha, DEEPEST_CALL)

    def runner_group(self, run: Run, job: Job) -> str | None:
        """Returns the group that the job's `runs-on` asks for, in lower case, if its file surely names one."""
        groups: set[str | None] = set()
        with self._failures.attempt(f"read {run.path}", optional=True):
            groups = {written.text_at("runs-on", "group") for _, written in self.written_as(run, job)}
        group = groups.pop() if len(groups) == 1 else None
        return _GROUP_OWNER.sub("", group.lower()) if group and not is_computed(group) else None

    def _jobs_named(self, name: str, path: str, commit: str, depth: int) -> Iterator[tuple[Node, Node]]:
        """Gives each job that GitHub could show under the name, with its workflow. It follows local calls."""
        workflow = self.workflow_at(path, commit)
        if not workflow:
            return
        for job_id, (_, job) in workflow.entries_at("jobs").items():
            uses = job.text_at("uses")
            shown, _, inner = name.partition(" / ") if uses else (name, "", "")
            if not _may_be_shown_as(job.text_at("name") or job_id, shown):
                continue
            if uses and uses.startswith(("./", "$/")) and depth:
                yield from self._jobs_named(inner, uses[2:], commit, depth - 1)
            else:
                yield workflow, job

    def _analyse(self, path: str, ref: str) -> list[FoundJob]:
        workflow, project = self.workflow(path, ref), self._project
        if not workflow or not project:
            return []
        allowance = iter(range(_MOST_FILES))

        def read(file: str) -> str | None:
            return self._text(ref, file) if next(allowance, None) is not None else None

        return Analyser(Fleet(project.runners), project.images, read).jobs(workflow)

    def _fetch(self, ref: str, path: str) -> str | None:
        with contextlib.suppress(RefusedError, BadInputError):
            return decode(self._github.file(path, ref), path)
        return None

    def _read_checkout(self, path: str) -> Node | None:
        if PurePosixPath(path).parent == PurePosixPath(".github/workflows") and self._project:
            with contextlib.suppress(BadInputError):
                return read_yaml(self._project.root / path, path)
        return None


def _may_be_shown_as(own: str, shown: str) -> bool:
    """GitHub fills a name's expressions in, or adds a row's values in brackets."""
    first, *rest = (plain for plain, _ in split(own))
    if rest:
        return shown.startswith(first) and all(part in shown for part in rest)
    return shown == own or shown.startswith(f"{own} (")


def _misfits(site: Site, runner: Runner, project: Project) -> Iterator[Finding]:
    for want in wants_of(site):
        for finding in want.judge(runner.host, project.team_rules):
            if finding.verdict is Verdict.MISMATCH:
                about = f" ({want.title})" if want.title else ""
                yield replace(finding, message=f"by {runner.file}, {finding.message}{about}")


def _sites_named(found: FoundJob, name: str) -> Iterator[Site]:
    """GitHub gives only a job's shown name: `NAME (VALUES)` for a row, after `CALLER / ` in a called workflow."""
    for site in found.sites:
        own = substitute(found.node.text_at("name") or found.id, {"matrix": site.row})
        values = [
            to_text(value) for value in site.row.values() if is_known(value) and not isinstance(value, dict | list)
        ]
        for shown in {name, name.rpartition(" / ")[2]}:
            is_row = shown.startswith(f"{own} (") and (shown.endswith("...") or all(value in shown for value in values))
            if shown == own or is_row:
                yield site
