"""Holds GitHub's replies as plain data. Whatever the API may leave out or send as null has a default."""

from __future__ import annotations

import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, AliasPath, AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from ci_matrix.agent.record import short_hash
from ci_matrix.core.escape import one_line
from ci_matrix.core.labels import is_github_hosted, label_set

TRUSTED_EVENTS = ("schedule", "workflow_dispatch", "repository_dispatch", "push")
LONGEST_RUN = timedelta(days=35)  # GitHub's limit; an older run only looks as if it were going on
LATEST_START = timedelta(hours=13)  # after a cron's tick: nightlies have been seen to start 12 hours late

_Name = Annotated[str, AfterValidator(lambda text: one_line(text[:300]))]
_Message = Annotated[str, AfterValidator(lambda text: text[:4096])]
# GitHub may put the ref after a run's file, as in `.github/workflows/build.yml@main`.
_WorkflowFile = Annotated[str, AfterValidator(lambda path: re.sub(r"(\.ya?ml)@.*", r"\1", path))]


def _inside(*path: str) -> Any:
    return Field(default=None, validation_alias=AliasPath(*path))


class Reply(BaseModel):
    """Something that GitHub sent, in which a null counts as absent."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class RepositorySettings(Reply):
    default_branch: str = "main"
    has_issues: bool = True
    private: bool = True
    pushed_at: AwareDatetime | None = None


class RegisteredWorkflow(Reply):
    """A workflow as GitHub lists it, even after its file is gone."""

    id: int
    name: _Name = ""
    path: str = ""
    state: str = "active"
    created_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None
    html_url: str = ""


class Run(Reply):
    """One run of a workflow, as of its latest attempt."""

    id: int
    workflow_id: int
    name: _Name = ""
    path: _WorkflowFile = ""
    event: str = ""
    status: str = ""
    conclusion: str | None = None
    head_branch: str | None = None
    head_sha: str
    run_attempt: int = 1
    created_at: AwareDatetime
    run_started_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None
    html_url: str = ""
    repository_name: str | None = _inside("repository", "full_name")
    head_repository_name: str | None = _inside("head_repository", "full_name")

    @property
    def finished(self) -> bool:
        # A run can read `queued` or `pending` while its jobs execute.
        return self.status == "completed" or (not self.status and self.conclusion is not None)

    @property
    def order(self) -> tuple[datetime, int]:
        """Returns a value that is greater for a later run."""
        return self.created_at, self.id

    @property
    def workflow(self) -> str:
        """Returns a name for its workflow. Its own `name` can be new each night."""
        return PurePosixPath(self.path).stem or self.name

    @property
    def began(self) -> datetime:
        """Returns when its latest attempt started."""
        return self.run_started_at or self.created_at

    @property
    def ended(self) -> datetime:
        """Returns when it last changed, which is when it ended if it has."""
        return self.updated_at or self.created_at

    def seconds(self, now: datetime) -> float:
        """Returns how long its latest attempt took, or has taken so far."""
        return ((self.ended if self.finished else now) - self.began).total_seconds()

    def is_trusted(self, default_branch: str) -> bool:
        """Says whether only the repository's own people can have chosen what it ran. A fork can forge a record."""
        return self.event in TRUSTED_EVENTS and self.is_on(default_branch)

    @property
    def is_of_own_branch(self) -> bool:
        """Says whether its commit is known to be of the repository itself. A fork that is gone has no name."""
        return bool(self.repository_name) and self.repository_name == self.head_repository_name

    def is_on(self, branch: str) -> bool:
        """Says whether it ran on this branch of the repository itself, and not on a fork's branch of that name."""
        repositories = {name.lower() for name in (self.repository_name, self.head_repository_name) if name}
        is_branch = self.head_branch == branch or (self.event == "schedule" and not self.head_branch)
        return is_branch and len(repositories) <= 1


class JobStep(Reply):
    name: _Name = ""
    number: int = 0
    status: str = ""
    conclusion: str | None = None
    started_at: AwareDatetime | None = None
    completed_at: AwareDatetime | None = None


class Job(Reply):
    """One job in one attempt of a run."""

    id: int
    run_id: int = 0
    run_attempt: int = 1
    name: _Name = ""
    status: str = ""
    conclusion: str | None = None
    created_at: AwareDatetime | None = None
    started_at: AwareDatetime | None = None
    completed_at: AwareDatetime | None = None
    steps: tuple[JobStep, ...] = ()
    labels: tuple[_Name, ...] = ()
    runner_id: int = 0
    runner_name: _Name = ""
    runner_group_name: _Name = ""
    html_url: str = ""
    check_run_url: str = ""

    @property
    def finished(self) -> bool:
        return self.status == "completed" or self.conclusion is not None

    @property
    def began(self) -> datetime | None:
        """Returns when a runner took it. `started_at` is set while it is queued, and may stay so afterwards."""
        starts = [step.started_at for step in self.steps if step.started_at]
        if starts:
            return min(starts)
        return self.started_at if self.runner_name or self.status == "in_progress" else None

    @property
    def last_step(self) -> JobStep | None:
        """Returns the step that it is in, or was in when it was cancelled."""
        return next(
            (step for step in self.steps if step.status == "in_progress" or step.conclusion == "cancelled"), None
        )

    @property
    def failed_step(self) -> JobStep | None:
        """Returns the first step that failed. GitHub lists one that was allowed to fail as having passed."""
        return next((step for step in self.steps if step.conclusion == "failure"), None)

    def step_at(self, moment: datetime) -> JobStep | None:
        """Returns the step that ran at that moment, unless several may have. GitHub's times are whole seconds."""
        second = moment.replace(microsecond=0)
        running = [s for s in self.steps if s.started_at and s.started_at <= second <= (s.completed_at or second)]
        return running[0] if len(running) == 1 else None

    @property
    def execution(self) -> str:
        """Returns a name for this one time that the job ran. A partial re-run lists it again under a new id."""
        return short_hash([self.run_id, self.name, self.runner_name, str(self.began or self.created_at)])

    @property
    def is_hosted(self) -> bool:
        return is_github_hosted(runner_name=self.runner_name)

    @property
    def may_be_hosted(self) -> bool:
        """Says whether it ran on one of GitHub's runners, or asks only for labels like theirs."""
        return self.is_hosted or not self.labels or is_github_hosted(self.labels)

    @property
    def check_run_id(self) -> int:
        last = self.check_run_url.rpartition("/")[2]
        return int(last) if last.isdecimal() else self.id

    def seconds(self, now: datetime) -> float | None:
        """Returns its time on a runner, or None if it has had none."""
        end = self.completed_at if self.finished else now
        return (end - self.began).total_seconds() if self.began and end else None


class Annotation(Reply):
    annotation_level: str = ""
    title: _Name = ""
    message: _Message = ""


class Artifact(Reply):
    id: int
    name: str
    size_in_bytes: int = 0
    expired: bool = False
    created_at: AwareDatetime | None = None
    run_id: int | None = _inside("workflow_run", "id")
    head_branch: str | None = _inside("workflow_run", "head_branch")


class Status(Reply):
    """A commit status."""

    id: int = 0
    context: str
    state: str
    description: str = ""
    target_url: str = ""


class Label(Reply):
    name: str = ""
    type: str = "custom"  # a runner's default labels are read-only

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


class RegisteredRunner(Reply):
    """A self-hosted runner as GitHub lists it."""

    id: int
    name: _Name = ""
    status: str = ""
    busy: bool = False
    labels: tuple[Label, ...] = ()  # a scale set's runners are listed with none
    runner_group_id: int = 0
    listed_at: str = ""  # the path of the list that holds it: a repository's or an organisation's

    @property
    def is_organisations(self) -> bool:
        return self.listed_at.startswith("/orgs/")

    def is_same(self, other: RegisteredRunner) -> bool:
        """Says whether both are one runner. A repository and its organisation each count their ids from 1."""
        return (self.is_organisations, self.id, self.name) == (other.is_organisations, other.id, other.name)

    @property
    def custom_labels(self) -> list[str]:
        return [label.name for label in self.labels if label.type != "read-only"]

    def carries(self, labels: Iterable[str]) -> bool:
        return label_set(labels) <= label_set(label.name for label in self.labels)

    def serves(self, labels: Iterable[str]) -> bool:
        """Says whether it is online, and carries all of these labels."""
        return self.status == "online" and self.carries(labels)


class RunnerGroup(Reply):
    id: int
    name: _Name = ""
    inherited: bool = False  # from the enterprise
    restricted_to_workflows: bool = False
    selected_workflows: tuple[str, ...] = ()  # each like OWNER/NAME/PATH@REF


class Issue(Reply):
    number: int
    state: str = "open"
    title: _Name = ""
    body: str = ""
    labels: tuple[Label, ...] = ()
    html_url: str = ""
    author: str | None = _inside("user", "login")
    author_type: str | None = _inside("user", "type")
    pull_request: dict[str, Any] | None = None


class User(Reply):
    login: str


class Commit(Reply):
    sha: _Name = ""
    date: AwareDatetime | None = _inside("commit", "committer", "date")
    message: _Message | None = _inside("commit", "message")
    author_name: _Name | None = _inside("commit", "author", "name")


class Comparison(Reply):
    """The commits between two others, the oldest first. Only the first page of them is here."""

    total_commits: int = 0
    commits: tuple[Commit, ...] = ()


class File(Reply):
    content: str  # base64
