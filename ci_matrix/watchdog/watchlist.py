"""Decides which of a repository's workflows are watched, and which of their runs are nightlies."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.collect.sources import Sources
from ci_matrix.github.model import Job, RegisteredWorkflow, Run
from ci_matrix.project.model import Images
from ci_matrix.project.schema import WatchdogKeys
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.render.files import WATCHDOG_FILE
from ci_matrix.watchdog import schedules
from ci_matrix.watchdog.hits import Hit
from ci_matrix.watchdog.watched import Dropped, Watched
from ci_matrix.workflows.analyser import Analyser
from ci_matrix.workflows.runners import Fleet
from ci_matrix.workflows.scopes import DEEPEST_CALL

_log = logging.getLogger(__name__)

_NIGHTLY_EVENTS = ("schedule", "workflow_dispatch")


class Watchlist:
    def __init__(
        self,
        archive: Archive,
        sources: Sources,
        failures: PartialFailures,
        settings: WatchdogKeys | None,
        own_path: str,
    ) -> None:
        """`settings` is None where they cannot be read."""
        self._archive, self._sources, self._settings, self._own_path = archive, sources, settings, own_path
        self._failures = failures
        self._analyser = Analyser(Fleet(()), Images({}), sources.text)

    def of(self, workflows: Sequence[RegisteredWorkflow], stored: Iterable[Hit]) -> list[Watched]:
        """Gives one for every workflow, and drops those that the checkout alone rules out. `stored` are open hits."""
        every = {workflow.id: Watched(workflow, self._sources.checked_out(workflow.path)) for workflow in workflows}
        for hit in stored:
            if hit.workflow in every:
                every[hit.workflow].stored.append(hit)
        for watched in every.values():
            watched.is_included = self._is_included(watched)
            if self._is_excluded(watched.workflow.path):
                watched.dropped = Dropped.EXCLUDED
            elif watched.file:
                self.judge_file(watched, watched.file)
        return list(every.values())

    def judge_file(self, watched: Watched, file: Node) -> None:
        watched.has_schedule = bool(schedules.crons_of(file))
        if watched.is_included:
            return
        if not watched.has_schedule:
            watched.dropped = Dropped.NO_SCHEDULE
        elif not self._may_use_own_runners(watched, file):
            watched.dropped = Dropped.HOSTED
        _log.debug("%s: %s", watched.workflow.path, watched.dropped.value if watched.dropped else "it is watched")

    def judge_jobs(self, watched: Watched, jobs: Sequence[Job]) -> None:
        """With no checkout, the file is fetched only where a run's jobs leave a doubt."""
        is_doubted = watched.has_schedule is None and all(job.may_be_hosted for job in jobs)
        if is_doubted and (file := self._sources.workflow(watched.workflow.path)):
            self.judge_file(watched, file)

    def nightly_runs(self, watched: Watched) -> list[Run]:
        """Chooses among the runs that have been listed, and gives the newest first."""
        runs = self._archive.known_runs(watched.workflow.id)
        if watched.is_included:
            runs = [run for run in runs if not run.event.startswith("pull_request")]
        elif watched.has_schedule or any(run.event == "schedule" for run in runs):
            runs = [run for run in runs if run.event in _NIGHTLY_EVENTS]
        else:
            return []
        branch = self._archive.github.repository.default_branch
        runs = [run for run in runs if run.is_on(branch) and run.conclusion != "skipped"]
        return sorted(runs, key=lambda run: run.began, reverse=True)

    def _may_use_own_runners(self, watched: Watched, file: Node) -> bool:
        with self._failures.attempt(f"read the workflows that {watched.name} calls"):
            return self._analyser.uses_own_runners(file)
        return True

    def _is_excluded(self, path: str) -> bool:
        is_watchdog = path == self._own_path or PurePosixPath(path).name == WATCHDOG_FILE
        return is_watchdog or not path.startswith(".github/") or bool(self._settings and self._settings.excludes(path))

    def _is_included(self, watched: Watched) -> bool:
        """Where the settings are not at hand, an open issue shows that they had included the workflow."""
        if not self._settings:
            return bool(watched.stored)
        if not watched.file and any(hit.event != "schedule" for hit in watched.stored):
            return True
        return any(map(self._settings.includes, self._with_called(watched.workflow.path, DEEPEST_CALL)))

    def _with_called(self, path: str, depth: int) -> set[str]:
        """A called workflow has no runs of its own, so including it includes its callers."""
        file = self._sources.checked_out(path) if depth else None
        uses = {job.text_at("uses") or "" for _, job in file.entries_at("jobs").values()} if file else set()
        called = (each[2:] for each in uses if each.startswith(("./", "$/")))
        return {path}.union(*(self._with_called(each, depth - 1) for each in called))
