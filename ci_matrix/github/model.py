"""GitHub's replies as plain data. Whatever the API may leave out or send as null has a default."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any

from pydantic import AfterValidator, AliasPath, AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from ci_matrix.core.escape import one_line

TRUSTED_EVENTS = ("schedule", "workflow_dispatch", "push")

_Name = Annotated[str, AfterValidator(lambda text: one_line(text[:300]))]
_Message = Annotated[str, AfterValidator(lambda text: text[:4096])]


def _inside(*path: str) -> Any:
    return Field(default=None, validation_alias=AliasPath(*path))


class Reply(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Repository(Reply):
    default_branch: str = "main"
    has_issues: bool = True


class Workflow(Reply):
    id: int
    name: _Name = ""
    path: str = ""
    state: str = "active"
    created_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None
    html_url: str = ""


class Run(Reply):
    id: int
    workflow_id: int
    name: _Name = ""
    path: str = ""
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
    def began(self) -> datetime:
        """When its latest attempt started."""
        return self.run_started_at or self.created_at

    def seconds(self, now: datetime) -> float:
        """How long its latest attempt took, or has taken so far."""
        end = (self.updated_at or self.created_at) if self.finished else now
        return (end - self.began).total_seconds()

    def is_trusted(self, default_branch: str) -> bool:
        """Whether only the repository's own people can have chosen what it ran. A fork can forge a record."""
        repositories = {name.lower() for name in (self.repository_name, self.head_repository_name) if name}
        return (
            self.event in TRUSTED_EVENTS
            and (self.head_branch == default_branch or (self.event == "schedule" and not self.head_branch))
            and len(repositories) <= 1
        )


class Step(Reply):
    name: _Name = ""
    status: str = ""
    conclusion: str | None = None
    started_at: AwareDatetime | None = None
    completed_at: AwareDatetime | None = None


class Job(Reply):
    id: int
    run_id: int = 0
    run_attempt: int | None = None
    name: _Name = ""
    status: str = ""
    conclusion: str | None = None
    created_at: AwareDatetime | None = None
    started_at: AwareDatetime | None = None
    completed_at: AwareDatetime | None = None
    steps: tuple[Step, ...] = ()
    labels: tuple[_Name, ...] = ()
    runner_name: _Name = ""
    html_url: str = ""
    check_run_url: str = ""

    @property
    def finished(self) -> bool:
        return self.status == "completed" or self.conclusion is not None

    @property
    def began(self) -> datetime | None:
        """When a runner took it. `started_at` is set while it is queued, and may stay so afterwards."""
        starts = [step.started_at for step in self.steps if step.started_at]
        if starts:
            return min(starts)
        return self.started_at if self.runner_name or self.status == "in_progress" else None

    @property
    def check_run_id(self) -> int:
        last = self.check_run_url.rpartition("/")[2]
        return int(last) if last.isdecimal() else self.id

    def seconds(self, now: datetime) -> float | None:
        """Its time on a runner."""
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
    id: int = 0
    context: str
    state: str
    description: str = ""
    target_url: str = ""


class Label(Reply):
    name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


class Issue(Reply):
    number: int
    state: str = "open"
    body: str = ""
    labels: tuple[Label, ...] = ()
    html_url: str = ""
    author: str | None = _inside("user", "login")
    author_type: str | None = _inside("user", "type")
    pull_request: dict[str, Any] | None = None


class User(Reply):
    login: str


class Commit(Reply):
    date: AwareDatetime | None = _inside("commit", "committer", "date")


class File(Reply):
    content: str  # base64
