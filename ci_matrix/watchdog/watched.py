"""What a sweep has learnt about one workflow."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from pathlib import PurePosixPath

from ci_matrix.collect.examine import Case
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.github.model import Job, RegisteredWorkflow, Run
from ci_matrix.project.workflow import triggers_of
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.hits import Hit, new_hit, quoted
from ci_matrix.watchdog.schedules import is_meant


class Dropped(Enum):
    """Why a workflow is not watched. It closes the workflow's issues, so it is set only on evidence."""

    EXCLUDED = "it is excluded"
    NO_SCHEDULE = "it has no schedule"
    HOSTED = "all its jobs run on GitHub's own runners"
    REMOVED = "its file is gone"


@dataclass(eq=False)
class Watched:
    workflow: RegisteredWorkflow
    file: Node | None = None  # in the checkout
    stored: list[Hit] = field(default_factory=list)  # its hits in open issues
    is_included: bool = False  # by `watchdog.include`, so it needs no schedule and no runner of the team's own
    has_schedule: bool | None = None  # None until its file has been read
    dropped: Dropped | None = None
    runs: list[Run] = field(default_factory=list)  # its nightly runs, newest first
    listed: dict[Run, list[Job]] = field(default_factory=dict)  # the runs that were read, with each job as it last ran
    cases: list[Case] = field(default_factory=list)
    unlisted: list[Run] = field(default_factory=list)  # their jobs could not be listed
    unread_jobs: list[Job] = field(default_factory=list)  # they did not pass, and some of their evidence was not read
    unread: list[Run] = field(default_factory=list)  # they look well, so their jobs need not be listed
    settled: list[Run] = field(default_factory=list)  # an earlier sweep has dealt with them
    schedule: Cause | None = None  # missed or disabled
    due: datetime | None = None  # since when
    last_scheduled: datetime | None = None

    @property
    def name(self) -> str:
        return self.workflow.name or PurePosixPath(self.workflow.path).stem

    @property
    def is_only_called(self) -> bool:
        """Its jobs are listed in the runs of its callers."""
        return self.file is not None and set(triggers_of(self.file)) == {"workflow_call"}

    def was_run_again(self, case: Case) -> bool:
        """Whether the case is of an earlier attempt, whose job has been started again since."""
        return case.job not in self.listed[case.run]

    def hits(self) -> list[Hit]:
        """Gives what this sweep has found wrong."""
        workflow, hits = self.workflow, []
        if self.schedule and self.due and not is_meant(workflow.state):
            execution = short_hash([workflow.id, self.schedule.verdict, str(self.due)])
            hits.append(self._hit(self.schedule, execution=execution, at=self.due, url=workflow.html_url))
        return hits + [self._job_hit(case) for case in self.cases if case.diagnosis.verdict in MARKED]

    def _job_hit(self, case: Case) -> Hit:
        job = case.job
        return self._hit(
            case.diagnosis,
            execution=job.execution,
            at=attempt_began(case),
            job_key=short_hash(job.name),
            job=quoted(job.name),
            url=case.url,
            run_id=case.run.id,
            job_id=job.id,
            event=case.run.event,
            runner=job.runner_name,
            runner_id=job.runner_id or None,
            runner_group=job.runner_group_name,
            labels=job.labels,
            ended=(job.completed_at or case.run.began) if job.finished else None,
            earlier=case.earlier,
            is_inferred=case.is_inferred,
            is_guarded=case.is_guarded,
            was_run_again=self.was_run_again(case),
        )

    def _hit(self, diagnosis: Cause, **fields: object) -> Hit:
        return new_hit(diagnosis, workflow=self.workflow.id, workflow_name=self.name, **fields)


def attempt_began(case: Case) -> datetime:
    """Says when the attempt in which the job ran began. The run itself only tells that of its latest attempt."""
    return min(filter(None, (case.run.began, case.job.created_at, case.job.began)))
