"""The watched repository's own files: from its checkout where there is one, which costs no request."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import PurePosixPath

from ci_matrix.adopt.survey import FoundJob, Site, Survey
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import decode
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import RefusedError
from ci_matrix.github.model import Job, Run
from ci_matrix.plan.expressions import is_known, substitute, to_text
from ci_matrix.plan.fleet import Fleet
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_nodes import Node, parse_yaml, read_yaml
from ci_matrix.vendors.fit import judge_software
from ci_matrix.watchdog.gaps import Gaps


class Sources:
    def __init__(self, github: GitHub, project: Project | None, gaps: Gaps) -> None:
        self._github, self._project, self._gaps = github, project, gaps
        self._text = cache(self._fetch)
        self._found = cache(self._survey)
        self.checked_out = cache(self._read_checkout)

    def workflow(self, path: str, ref: str | None = None) -> Node | None:
        """As GitHub has it, by default now; the checkout's where GitHub will not give it."""
        text = self._text(ref or self._github.repository.default_branch, path)
        with contextlib.suppress(BadInputError):
            return parse_yaml(text, path) if text else self.checked_out(path)
        return None

    def misfit(self, run: Run, job: Job) -> Finding | None:
        """The image that the job had in that run, against its runner's file."""
        project = self._project
        runner = project and project.runner_named(job.runner_name)
        if not project or not runner:
            return None
        found: list[FoundJob] = []
        with self._gaps.attempt(f"read {run.path}", optional=True):
            found = self._found(run.path.partition("@")[0], run.head_sha)
        worst = [
            next(
                (
                    (use, j)
                    for use in site.images
                    if use.is_run
                    and (j := judge_software(use.software, runner.host, project.team_rules)).verdict is Verdict.MISMATCH
                ),
                None,
            )
            for each in found
            for site in _sites_named(each, job.name)
        ]
        # Where several rows could be this job, all must fail to fit.
        if not worst or not all(worst) or not worst[0]:
            return None
        use, judgement = worst[0]
        message = f"by {runner.file}, {judgement.reason} (the image {use.reference})"
        return Finding(judgement.rule, Level.ERROR, Verdict.MISMATCH, message, judgement.fix, judgement.evidence)

    def _survey(self, path: str, ref: str) -> list[FoundJob]:
        workflow, project = self.workflow(path, ref), self._project
        if not workflow or not project:
            return []
        return Survey(Fleet(project.runners), project.images, partial(self._text, ref)).jobs(workflow)

    def _fetch(self, ref: str, path: str) -> str | None:
        with contextlib.suppress(RefusedError, BadInputError):
            return decode(self._github.file(path, ref), path)
        return None

    def _read_checkout(self, path: str) -> Node | None:
        if PurePosixPath(path).parent == PurePosixPath(".github/workflows") and self._project:
            with contextlib.suppress(BadInputError):
                return read_yaml(self._project.root / path, path)
        return None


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
