"""Finds out whether a queued job's runners are at work, so that waiting behind other jobs is not called stuck.

GITHUB_TOKEN cannot list runners, so they are also looked for in the jobs of other runs.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.labels import label_set, pool_labels
from ci_matrix.diagnosis.judge import QUEUE_LIMIT
from ci_matrix.diagnosis.workflow_files import WorkflowFiles
from ci_matrix.github.errors import GitHubError
from ci_matrix.github.model import Job, RegisteredRunner, Run, RunnerGroup
from ci_matrix.github.reader import RunReader
from ci_matrix.github.runners import Runners

_RUNS_SEARCHED = 40  # in one sweep, besides those whose jobs are listed anyway
_SURELY_STUCK = timedelta(hours=12)
_DEFAULT_GROUP = "default"  # a repository's own runners are in no other
_SCALE_SET_RUNNER = re.compile(r"(?P<start>(?P<set>.+?)(?:-\w{5})?)-runner-\w{5}")


class RunnerActivity:
    """What can be seen of the runners that queued jobs wait for."""

    def __init__(
        self,
        reader: RunReader,
        files: WorkflowFiles,
        now: datetime,
        hosted_workflows: Collection[int] = (),
        runners: Runners | None = None,
    ) -> None:
        """The runs of `hosted_workflows` keep none of the team's runners busy, so they are not searched."""
        self._reader, self._failures, self._files, self._now = reader, reader.failures, files, now
        self._hosted_workflows = hosted_workflows
        self._runners = runners or Runners(reader.github.name)
        self._since = now - timedelta(seconds=QUEUE_LIMIT)
        self._searches_left = _RUNS_SEARCHED

    def runners_for(self, run: Run, job: Job) -> list[RegisteredRunner] | None:
        """Returns the runners that could take the job, online or not, or None where they cannot be seen."""
        in_reach = self._in_reach(run, job)
        if in_reach is None:
            return None
        found = [runner for runner in in_reach if runner.carries(job.labels)]
        if gaps := self._runners.gaps:
            self._cannot_see(job, gaps[0])
            return found if found and not self._runners.is_unanswered else None
        if not found and _may_be_unlisted(job, in_reach):
            cause = "GitHub lists a scale set's runners without labels, and its own larger runners not at all"
            fix = "look at the scale set, or the larger runners, if the job asks for one"
            self._cannot_see(job, GitHubError(cause, fix))
            return None
        return found

    def seen_at_work(self, run: Run, job: Job) -> datetime | None:
        """Returns when a runner that could take the job was lately at work, from the runners and jobs listed so far."""
        busy = (runner for runner in self._in_reach(run, job) or () if runner.busy)
        if any(runner.serves(job.labels) or _is_of_its_scale_set(runner, job) for runner in busy):
            return self._now
        jobs = [other for other in self._reader.known_jobs() if other.began]
        lately = [other for other in jobs if (other.completed_at or self._now) > self._since]
        at_work = set(map(_runner_of, lately))
        able = {
            _runner_of(other) for other in jobs if _runner_of(other) in at_work and self._could_take(other, run, job)
        }
        return max((other.completed_at or self._now for other in lately if _runner_of(other) in able), default=None)

    def search(self, run: Run, job: Job) -> datetime | None:
        """Returns `seen_at_work` after listing more jobs, or now where it cannot see all that is going on."""
        if served_at := self.seen_at_work(run, job):
            return served_at
        self._reader.list_runs(status="queued")  # a run reads so while some of its jobs execute
        for other in self._unlisted_runs(run):
            if self.seen_at_work(run, job):
                break
            if self._searches_left > 0:
                self._searches_left -= 1
                self._reader.jobs(other)
            elif other.status == "in_progress" and self._now - (job.created_at or run.began) < _SURELY_STUCK:
                cause, fix = "too many runs are going on to read them all", "look at the repository's runners"
                self._failures.add("not-reached", f"tell whether {job.name} is stuck in the queue", cause, fix)
                return self._now
        return self.seen_at_work(run, job)

    def _in_reach(self, run: Run, job: Job) -> list[RegisteredRunner] | None:
        """Returns the runners that are open to the job, whatever their labels, or None where that cannot be told."""
        try:
            listed, groups = self._runners.all, self._runners.open_groups
        except BadInputError:  # there is no token, and the job's cause says so
            return None
        except GitHubError as error:
            self._cannot_see(job, error)
            return None
        shared = [runner for runner in listed if runner.is_organisations]
        asked = self._files.runner_group(run, job) if groups or shared else None
        if not job.labels and not (asked and groups is not None):
            return None
        if groups is not None:
            shared = [runner for group in groups if _is_open(group, asked, run, job) for runner in groups[group]]
        elif shared:  # the groups cannot be read, so any of the organisation's runners may be open to it
            self._cannot_see(job, self._runners.gaps[-1])
        own = [runner for runner in listed if not runner.is_organisations]
        return shared + own if asked in (None, _DEFAULT_GROUP) else shared

    def _cannot_see(self, job: Job, why: GitHubError) -> None:
        self._failures.add("not-reached", f"tell which runners {job.name} may wait for", why.cause, why.fix)

    def _could_take(self, other: Job, run: Run, job: Job) -> bool:
        """Says whether the runner of `other` could take the job. A job lists only the labels that it asked for."""
        tracked = self._files.project and self._files.project.runner_named(other.runner_name)
        if not pool_labels(job.labels) <= label_set([*other.labels, *(tracked.labels if tracked else ())]):
            return False
        if other.runner_group_name and (asked := self._files.runner_group(run, job)):
            return other.runner_group_name.lower() == asked
        return bool(job.labels) or not other.labels  # a job that asks for a group alone lists no label

    def _unlisted_runs(self, run: Run) -> list[Run]:
        """Returns the runs to search: those that execute, then the oldest of the rest, which has the long jobs."""
        lately = [
            other
            for other in self._reader.known_runs()
            if other.workflow_id not in self._hosted_workflows and (not other.finished or other.ended > self._since)
        ]
        lately.sort(key=lambda other: (other.status != "in_progress", other.created_at))
        if any(other.status == "in_progress" or other.finished for other in lately):
            # The last good night names the job's runners, which may now be busy under other labels.
            good = [other for other in self._reader.known_runs(run.workflow_id) if other.conclusion == "success"]
            lately = [*good[:1], *lately]
        return [other for other in lately if not self._reader.knows_jobs(other)]


def _runner_of(job: Job) -> tuple[str, str]:
    """Tells runners of one name apart by their group. An id would not do: an ephemeral runner's is new each time."""
    return job.runner_name, job.runner_group_name


def _is_open(group: RunnerGroup, asked: str | None, run: Run, job: Job) -> bool:
    """Says whether a group that the repository may use could be given this job."""
    if asked not in (None, group.name.lower()):
        return False
    is_called = " / " in job.name  # then it is the called workflow that must be selected, which the run does not name
    is_selected = any(each.partition("@")[0].endswith(f"/{run.path}") for each in group.selected_workflows)
    return not group.restricted_to_workflows or is_selected or is_called


def _may_be_unlisted(job: Job, in_reach: Sequence[RegisteredRunner]) -> bool:
    """Says whether the job may be for a scale set, which may have no runner now, or for GitHub's larger runners."""
    return "self-hosted" not in label_set(job.labels) or any(not runner.labels for runner in in_reach)


def _is_of_its_scale_set(runner: RegisteredRunner, job: Job) -> bool:
    """Says whether a runner is named like `NAME-x7k2p-runner-9fj4d`, after a scale set that the job asks for."""
    name = _SCALE_SET_RUNNER.fullmatch(runner.name.lower())
    return not runner.labels and name is not None and not label_set(job.labels).isdisjoint(name.group("set", "start"))
