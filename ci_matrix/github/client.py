"""Calls the REST endpoints that ci-matrix uses, for one repository.

Lists are newest first and lazy: a page is fetched only when it is reached, up to `pages` x 100 items.
"""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import ValidationError

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.github import model
from ci_matrix.github.errors import RefusedError, UnreachableError
from ci_matrix.github.model import (
    Annotation,
    Artifact,
    Issue,
    Job,
    RegisteredRunner,
    RegisteredWorkflow,
    Run,
    RunnerGroup,
    Status,
)
from ci_matrix.github.transport import Response, Transport

RUNNER_TOKEN = "CI_MATRIX_RUNNER_TOKEN"

_TOKENS = {
    "GITHUB_TOKEN": "a token, such as the one that `gh auth token` prints",
    RUNNER_TOKEN: "a token that may change runners' labels, which GITHUB_TOKEN may not",
}
_RUNNER_PERMISSIONS = {"repos": "Administration: write", "orgs": "Self-hosted runners: write"}
_LOG_LIMIT = 1 << 30  # bytes
_JOB_PAGE_SIZES = (100, 50, 25, 10)
_MOST_RUNNERS = 10_000
_MOST_JOBS = 3000  # of one run, over all its attempts
_REPOSITORY = re.compile(r"[A-Za-z0-9_-]+/(?!\.+$)[A-Za-z0-9._-]+")
_API_URL = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,4}|:[1-6][0-9]{4})?(?:/[\w./-]*)?")

_Reply = TypeVar("_Reply", bound=model.Reply)


def connect(repository: str | None = None, token_variable: str = "GITHUB_TOKEN") -> GitHub:
    """Returns a client from the token, GITHUB_API_URL and, by default, GITHUB_REPOSITORY. It sends nothing yet."""
    repository = (repository or os.environ.get("GITHUB_REPOSITORY", "")).strip()
    token = os.environ.get(token_variable, "").strip()
    api_url = os.environ.get("GITHUB_API_URL", "").strip().rstrip("/") or "https://api.github.com"
    problems = []
    if not _REPOSITORY.fullmatch(repository):
        cause = f"{repository!r} is not OWNER/NAME" if repository else "no repository is named"
        problems.append(Problem(cause, "give --repo OWNER/NAME, or set GITHUB_REPOSITORY"))
    if not re.fullmatch(r"[!-~]+", token):
        cause = f"{token_variable} {'has characters that no token has' if token else 'is not set'}"
        problems.append(Problem(cause, f"set it to {_TOKENS[token_variable]}"))
    if not _API_URL.fullmatch(api_url):
        problems.append(Problem("GITHUB_API_URL is not an address", "write it like https://HOST/api/v3"))
    if problems:
        raise BadInputError(*problems)
    return GitHub(repository, Transport(api_url, token, token_variable))


class GitHub:
    """One repository on GitHub. Each method raises GitHubError where it gets no usable answer."""

    def __init__(self, name: str, transport: Transport) -> None:
        self.name = name
        self.transport, self.budget = transport, transport.budget
        self._root = f"/repos/{name}"
        self._job_page_sizes: dict[int, int] = {}  # by workflow: the size that last worked

    @cached_property
    def repository(self) -> model.RepositorySettings:
        return self._one(model.RepositorySettings, "", "contents: read")

    def login(self) -> str | None:
        """Returns whose token this is, or None for an app's, such as a workflow's own."""
        try:
            return _parse(model.User, self.transport.read("/user", "none").json()).login
        except RefusedError:
            return None

    def workflows(self) -> list[RegisteredWorkflow]:
        return list(self._list(RegisteredWorkflow, "/actions/workflows", "actions: read", "workflows", 20))

    def runs(self, workflow_id: int | None = None, *, pages: int = 1, **filters: str) -> Iterator[Run]:
        """Lists runs. With filters (event, branch, status, created) they come from an index that can be stale."""
        path = f"/actions/workflows/{workflow_id}/runs" if workflow_id else "/actions/runs"
        return self._list(Run, path, "actions: read", "workflow_runs", pages, **filters)

    def run(self, run_id: int, attempt: int | None = None) -> Run:
        path = f"/actions/runs/{run_id}" + (f"/attempts/{attempt}" if attempt else "")
        return self._one(Run, path, "actions: read")

    def jobs(self, run: Run) -> list[Job]:
        """Lists the jobs of every attempt up to the run's own, the earliest attempt first."""
        listed = {job.id: job for job in islice(self._paged_jobs(run), _MOST_JOBS)}
        jobs = (job for job in listed.values() if run.run_attempt == 1 or job.run_attempt <= run.run_attempt)
        return sorted(jobs, key=lambda job: job.run_attempt)

    def _paged_jobs(self, run: Run) -> Iterator[Job]:
        """Yields the run's jobs, from smaller pages whenever one fails. GitHub times out on a large run's full page."""
        url, which = f"{self._root}/actions/runs/{run.id}/jobs", "all" if run.run_attempt > 1 else "latest"
        sizes = [size for size in _JOB_PAGE_SIZES if size <= self._job_page_sizes.get(run.workflow_id, size)]
        passed = 0  # the jobs that earlier pages covered, from which a page's number follows at any size
        while True:
            size, is_smallest = sizes[0], len(sizes) == 1
            full_pages, overlap = divmod(passed, size)
            query = {"filter": which, "per_page": size, "page": full_pages + 1}
            try:
                response = self.transport.read(url, "actions: read", query, retry=is_smallest)
            except UnreachableError:
                if is_smallest:
                    raise
                del sizes[0]
                continue
            self._job_page_sizes[run.workflow_id] = size
            items = _items_of(response, Job, "jobs")
            yield from (_parse(Job, item) for item in items[overlap:])
            if not items or not response.next_page:
                return
            passed += size - overlap

    def job(self, job_id: int) -> Job:
        return self._one(Job, f"/actions/jobs/{job_id}", "actions: read")

    def annotations(self, job: Job) -> list[Annotation]:
        return list(self._list(Annotation, f"/check-runs/{job.check_run_id}/annotations", "checks: read"))

    def log(self, job: Job) -> Iterator[bytes]:
        """Streams the job's log, which does not exist until the job has ended."""
        return self.transport.download(f"{self._root}/actions/jobs/{job.id}/logs", "actions: read", _LOG_LIMIT)

    def artifacts(self, run_id: int | None = None, *, pages: int) -> Iterator[Artifact]:
        """Lists one run's artifacts, or the whole repository's, which include those of forks' runs."""
        path = f"/actions/runs/{run_id}/artifacts" if run_id else "/actions/artifacts"
        return self._list(Artifact, path, "actions: read", "artifacts", pages)

    def artifact(self, artifact: Artifact, limit: int) -> bytes:
        """Downloads an artifact of at most `limit` bytes."""
        path = f"{self._root}/actions/artifacts/{artifact.id}/zip"
        return b"".join(self.transport.download(path, "actions: read", limit))

    def file(self, path: str, ref: str) -> bytes:
        file = self._one(model.File, f"/contents/{quote(path)}", "contents: read", ref=ref)
        try:
            return base64.b64decode(file.content)
        except ValueError:
            raise _not_understood(model.File) from None

    def last_changed(self, path: str) -> datetime | None:
        commits = self._list(model.Commit, "/commits", "contents: read", path=path, per_page=1)
        return next((commit.date for commit in commits), None)

    def compare(self, old: str, new: str) -> model.Comparison:
        return self._one(model.Comparison, f"/compare/{old}...{new}", "contents: read", per_page=100)

    def statuses(self, sha: str) -> dict[str, Status]:
        """Returns the commit's latest status of each context, by the context's name in lower case."""
        try:
            listed = list(self._list(Status, f"/commits/{sha}/status", "statuses: write", "statuses", 10))
        except RefusedError as error:
            if not error.gone:
                raise
            listed = list(self._list(Status, f"/commits/{sha}/statuses", "statuses: write", None, 10))
        listed.reverse()  # GitHub lists the newest first
        return {status.context.lower(): status for status in sorted(listed, key=lambda s: s.id)}

    def set_status(self, sha: str, status: Status) -> None:
        body = status.model_dump(exclude_defaults=True)
        self.transport.write("POST", f"{self._root}/statuses/{sha}", "statuses: write", body)

    def issues(self, *, pages: int, **filters: str) -> list[Issue]:
        """Lists open and closed issues, without the pull requests that GitHub mixes in."""
        listed = self._list(Issue, "/issues", "issues: write", None, pages, state="all", **filters)
        return [issue for issue in listed if issue.pull_request is None]

    def save_issue(self, number: int | None, **fields: Any) -> Issue:
        """Changes an issue, or with no number opens one."""
        verb, path = ("PATCH", f"/issues/{number}") if number else ("POST", "/issues")
        return _parse(Issue, self.transport.write(verb, self._root + path, "issues: write", fields).json())

    def comment(self, number: int, body: str) -> None:
        self.transport.write("POST", f"{self._root}/issues/{number}/comments", "issues: write", {"body": body})

    def cancel(self, run: Run, *, force: bool) -> None:
        path = f"{self._root}/actions/runs/{run.id}/{'force-cancel' if force else 'cancel'}"
        self.transport.write("POST", path, "actions: write")

    def rerun_job(self, job: Job) -> None:
        self.transport.write("POST", f"{self._root}/actions/jobs/{job.id}/rerun", "actions: write")

    def rerun_failed_jobs(self, run: Run) -> None:
        self.transport.write("POST", f"{self._root}/actions/runs/{run.id}/rerun-failed-jobs", "actions: write")

    def runners(self, *, of_organisation: bool) -> list[RegisteredRunner]:
        """Lists the repository's own runners, or its organisation's. Neither list is open to GITHUB_TOKEN."""
        kind, owner = ("orgs", self.name.partition("/")[0]) if of_organisation else ("repos", self.name)
        return self._runners(f"/{kind}/{owner}/actions/runners", _RUNNER_PERMISSIONS[kind])

    def runner_groups(self) -> list[RunnerGroup]:
        """Lists the groups of the organisation and its enterprise that this repository may use."""
        owner, _, name = self.name.partition("/")
        query = {"per_page": 100, "visible_to_repository": name}  # without its owner
        path = f"/orgs/{owner}/actions/runner-groups"
        items = self._items(RunnerGroup, path, _RUNNER_PERMISSIONS["orgs"], "runner_groups", query)
        return [_parse(RunnerGroup, item) for item in islice(items, _MOST_RUNNERS)]

    def runners_of_group(self, group: RunnerGroup) -> list[RegisteredRunner]:
        path = f"/orgs/{self.name.partition('/')[0]}/actions/runner-groups/{group.id}/runners"
        return self._runners(path, _RUNNER_PERMISSIONS["orgs"])

    def _runners(self, path: str, permission: str) -> list[RegisteredRunner]:
        items = islice(self._items(RegisteredRunner, path, permission, "runners", {"per_page": 100}), _MOST_RUNNERS)
        return [_parse(RegisteredRunner, item).model_copy(update={"listed_at": path}) for item in items]

    def set_custom_labels(self, runner: RegisteredRunner, labels: Sequence[str]) -> None:
        """Replaces a runner's custom labels in one request, so that an interruption leaves the old or the new."""
        permission = _RUNNER_PERMISSIONS[runner.listed_at.split("/")[1]]
        self.transport.write("PUT", f"{runner.listed_at}/{runner.id}/labels", permission, {"labels": list(labels)})

    def _one(self, kind: type[_Reply], path: str, permission: str, **query: Any) -> _Reply:
        return _parse(kind, self.transport.read(self._root + path, permission, query).json())

    def _list(
        self, kind: type[_Reply], path: str, permission: str, key: str | None = None, pages: int = 1, /, **query: Any
    ) -> Iterator[_Reply]:
        items = self._items(kind, self._root + path, permission, key, {"per_page": 100, **query})
        return (_parse(kind, item) for item in islice(items, pages * 100))

    def _items(
        self, kind: type[_Reply], url: str | None, permission: str, key: str | None, query: dict[str, Any]
    ) -> Iterator[Any]:
        while url:
            response = self.transport.read(url, permission, query)
            items = _items_of(response, kind, key)
            yield from items
            url, query = response.next_page if items else None, {}


def _items_of(response: Response, kind: type[model.Reply], key: str | None) -> list[Any]:
    items = response.json()
    items = items.get(key) if isinstance(items, dict) else items
    if not isinstance(items, list):
        raise _not_understood(kind)
    return items


def _parse(kind: type[_Reply], data: Any) -> _Reply:
    try:
        return kind.model_validate(data)
    except ValidationError:
        raise _not_understood(kind) from None


def _not_understood(kind: type[model.Reply]) -> UnreachableError:
    cause = f"the reply is not a {kind.__name__.lower()} as GitHub's API describes one"
    return UnreachableError(cause, "check GITHUB_API_URL, and any proxy on the way")
