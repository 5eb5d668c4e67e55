"""Finds out whether a queued job's runners are at work, so that waiting behind other jobs is not called stuck.

GITHUB_TOKEN cannot list runners, so they are also looked for in the jobs of other runs.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime, timedelta

from ci_matrix.collect.archive import Archive
from ci_matrix.collect.failures import PartialFailures
from ci_matrix.diagnosis.timing import QUEUE_LIMIT
from ci_matrix.github.model import Job, RegisteredRunner, Run, label_set, pool_labels
from ci_matrix.github.runners import Runners
from ci_matrix.project.model import Project

_RUNS_SEARCHED = 40  # in one sweep, besides those whose jobs are listed anyway
_SURELY_STUCK = timedelta(hours=12)


class RunnerActivity:
    def __init__(
        self,
        archive: Archive,
        failures: PartialFailures,
        now: datetime,
        *,
        hosted_workflows: Collection[int] = (),
        project: Project | None = None,
        runners: Runners | None = None,
    ) -> None:
        self._archive, self._failures, self._now = archive, failures, now
        self._hosted_workflows, self._project = hosted_workflows, project
        self._runners = runners or Runners(archive.github.name)
        self._since = now - timedelta(seconds=QUEUE_LIMIT)
        self._searches_left = _RUNS_SEARCHED

    def runners_for(self, job: Job) -> list[RegisteredRunner] | None:
        """Gives the runners with the job's labels, or None where they cannot be seen."""
        return self._runners.with_labels(job.labels)

    def seen_at_work(self, job: Job) -> datetime | None:
        """Says when a runner that could take the job was lately at work, from the runners and jobs listed so far."""
        if any(runner.busy and runner.serves(job.labels) for runner in self.runners_for(job) or ()):
            return self._now
        wanted, jobs = pool_labels(job.labels), [other for other in self._archive.known_jobs() if other.began]
        able = {other.runner_name for other in jobs if self._could_take(other, wanted)}
        ends = (other.completed_at or self._now for other in jobs if other.runner_name in able)
        return max((end for end in ends if end > self._since), default=None)

    def search(self, run: Run, job: Job) -> datetime | None:
        """Like `seen_at_work`, but it lists more jobs. Where it cannot see all that is going on, it gives now."""
        if served_at := self.seen_at_work(job):
            return served_at
        self._archive.ask_for_queued_runs()
        for other in self._unlisted_runs(run):
            if self.seen_at_work(job):
                break
            if self._searches_left > 0:
                self._searches_left -= 1
                self._archive.jobs(other)
            elif other.status == "in_progress" and self._now - (job.created_at or run.began) < _SURELY_STUCK:
                cause, fix = "too many runs are going on to read them all", "look at the repository's runners"
                self._failures.add("not-reached", f"tell whether {job.name} is stuck in the queue", cause, fix)
                return self._now
        return self.seen_at_work(job)

    def _could_take(self, other: Job, wanted: frozenset[str]) -> bool:
        """A job lists only the labels that it asked for, and one that asked for a group alone lists none."""
        tracked = self._project and self._project.runner_named(other.runner_name)
        carried = label_set([*other.labels, *(tracked.labels if tracked else ())])
        return wanted <= carried if wanted else not other.labels

    def _unlisted_runs(self, run: Run) -> list[Run]:
        """Gives those that execute, and then the oldest of those that wait or have just ended: it has the long jobs."""
        archive = self._archive
        lately = [
            other
            for other in archive.known_runs()
            if other.workflow_id not in self._hosted_workflows and (not other.finished or other.ended > self._since)
        ]
        lately.sort(key=lambda other: (other.status != "in_progress", other.created_at))
        # The last good night names the job's runners, which may now be busy under other labels.
        is_any_busy = any(other.status == "in_progress" or other.finished for other in lately)
        good = [other for other in archive.known_runs(run.workflow_id) if other.conclusion == "success"]
        return [other for other in (*good[:is_any_busy], *lately) if not archive.knows_jobs(other)]
