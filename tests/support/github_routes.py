"""The endpoints of the stand-in for GitHub. Every exchange is checked against GitHub's description."""

import base64
from urllib.parse import unquote, urlencode

from tests.support import openapi, tools
from tests.support.github_state import Repository, ago, stamp

_ROUTES = []
_REPOSITORY, _ORGANISATION = "/repos/{owner}/{repo}", "/orgs/{org}"


def _route(verb, path, root=_REPOSITORY):
    def register(handler):
        _ROUTES.append((verb, root + path, openapi.path_pattern(root + path), root.count("{"), handler))
        return handler

    return register


class Endpoints(Repository):
    def __init__(self, name, url, blob_url):
        super().__init__(name, url)
        self.blob_url, self._blobs = blob_url, {}
        self.violations = []
        self.check_replies = True  # off for speed, and for replies that GitHub sends against its description

    def _dispatch(self, request):
        for verb, template, pattern, owners, handler in _ROUTES:
            match = pattern.fullmatch(request.path)
            if verb != request.verb or not match or list(match.groups()[:owners]) != self.name.split("/")[:owners]:
                continue
            try:
                status, headers, reply = handler(self, request, *map(unquote, match.groups()[owners:]))
            except KeyError:
                break
            if tools.has_system_parts:  # GitHub's description is an npm package
                shown = reply if self.check_replies else None
                found = openapi.violations(verb, template, request.query, request.body, status, shown)
                self.violations += [f"{request}: {violation}" for violation in found]
            return status, headers, reply
        return 404, {}, {"message": "Not Found"}

    def _page(self, request, schema, items, key=None):
        size, page = min(int(request.query.get("per_page", 30)), 100), int(request.query.get("page", 1))
        shown = [self._reply(schema, item) for item in items[(page - 1) * size : page * size]]
        link = f'<{self.url}{request.path}?{urlencode({**request.query, "page": page + 1})}>; rel="next"'
        headers = {"Link": link} if page * size < len(items) else {}
        return 200, headers, {"total_count": len(items), key: shown} if key else shown

    def _reply(self, schema, item):
        return openapi.complete(schema, dict(item)) if self.check_replies and tools.has_system_parts else item

    def _redirect(self, name, data):
        self._blobs[f"/blobs/{name}"] = data
        return 302, {"Location": f"{self.blob_url}/blobs/{name}?sig=signature"}, b""

    @_route("GET", "/user", root="")
    def _user(self, request):
        if self.user["type"] == "Bot":
            return 403, {}, {"message": "Resource not accessible by integration"}
        return 200, {}, self._reply("public-user", self.user)

    @_route("GET", "")
    def _repository(self, request):
        facts = {"full_name": self.name, "default_branch": self.default_branch, "has_issues": self.has_issues}
        return (
            200,
            {},
            self._reply("full-repository", facts | {"private": self.private, "pushed_at": stamp(self.pushed_at)}),
        )

    @_route("GET", "/actions/workflows")
    def _workflows(self, request):
        return self._page(request, "workflow", list(self.workflows.values()), "workflows")

    @_route("GET", "/actions/runs")
    @_route("GET", "/actions/workflows/{workflow_id}/runs")
    def _runs(self, request, workflow=None):
        query = request.query
        filtered = query.keys() & {"event", "branch", "status", "created"}
        first, _, last = query.get("created", "").lstrip(">=").partition("..")
        runs = [
            run
            for run in self.runs.values()
            if workflow in (None, str(run["workflow_id"]), run["path"].rpartition("/")[2])
            and query.get("event") in (None, run["event"])
            and query.get("branch") in (None, run["head_branch"])
            and query.get("status") in (None, run["status"], run["conclusion"])
            and first <= run["created_at"] <= (last or "9")
            and (run.indexed or not filtered)
        ]
        runs.sort(key=lambda run: (run["created_at"], run["id"]), reverse=True)
        return self._page(request, "workflow-run", runs[:1000] if filtered else runs, "workflow_runs")

    @_route("GET", "/actions/runs/{run_id}")
    @_route("GET", "/actions/runs/{run_id}/attempts/{attempt_number}")
    def _run(self, request, run, attempt=None):
        run = self.runs[int(run)]
        return 200, {}, self._reply("workflow-run", {**run, "run_attempt": int(attempt)} if attempt else run)

    @_route("GET", "/actions/runs/{run_id}/jobs")
    def _jobs(self, request, run):
        run, every = self.runs[int(run)], request.query.get("filter") == "all"
        jobs = [job for job in run.jobs if every or job.get("run_attempt", 1) == run.get("run_attempt", 1)]
        return self._page(request, "job", jobs, "jobs")

    @_route("GET", "/actions/jobs/{job_id}")
    def _job(self, request, job):
        return 200, {}, self._reply("job", self.jobs[int(job)])

    @_route("GET", "/actions/jobs/{job_id}/logs")
    def _log(self, request, job):
        return self._redirect(f"log-{job}", self.jobs[int(job)].log)

    @_route("GET", "/check-runs/{check_run_id}/annotations")
    def _annotations(self, request, job):
        return self._page(request, "check-annotation", self.jobs[int(job)].annotations)

    @_route("GET", "/actions/artifacts")
    @_route("GET", "/actions/runs/{run_id}/artifacts")
    def _artifacts(self, request, run=None):
        artifacts = [
            artifact
            for artifact in self.artifacts.values()
            if run in (None, str(artifact["workflow_run"]["id"]))
            and request.query.get("name") in (None, artifact["name"])
        ]
        artifacts.sort(key=lambda artifact: (artifact["created_at"], artifact["id"]), reverse=True)
        return self._page(request, "artifact", artifacts, "artifacts")

    @_route("GET", "/actions/artifacts/{artifact_id}/{archive_format}")
    def _artifact(self, request, number, archive_format):
        artifact = self.artifacts[int(number)]
        if artifact["expired"]:
            return 410, {}, {"message": "Artifact has expired"}
        return self._redirect(f"artifact-{number}", artifact.data)

    @_route("POST", "/actions/runs/{run_id}/cancel")
    @_route("POST", "/actions/runs/{run_id}/force-cancel")
    def _cancel(self, request, run):
        """The run goes on: a test ends it, or plays a runner that ignores the request."""
        if self.runs[int(run)]["status"] == "completed":
            return 409, {}, {"message": "Cannot cancel a workflow run that is completed."}
        return 202, {}, {}

    @_route("POST", "/actions/jobs/{job_id}/rerun")
    def _rerun_job(self, request, job):
        return self._rerun(self.jobs[int(job)].run, lambda each: each["id"] == int(job))

    @_route("POST", "/actions/runs/{run_id}/rerun-failed-jobs")
    def _rerun_failed_jobs(self, request, run):
        return self._rerun(self.runs[int(run)], lambda each: each["conclusion"] != "success")

    def _rerun(self, run, is_chosen):
        chosen = list(filter(is_chosen, run.latest_jobs))
        if run["status"] != "completed" or not chosen:
            return 403, {}, {"message": "This workflow is already running"}
        run.rerun(hours_ago=0, only=chosen)
        for job in chosen:
            run.job(job["name"], "queued", labels=job["labels"])
        return 201, {}, {}

    @_route("GET", "/actions/runners")
    @_route("GET", "/actions/runners", root=_ORGANISATION)
    def _runners(self, request):
        return self._page(request, "runner", self._runners_at(request), "runners")

    def _runners_at(self, request):
        return [each for each in self.runners if request.path.startswith(each.scope) and not each.group["inherited"]]

    @_route("GET", "/actions/runner-groups", root=_ORGANISATION)
    def _groups(self, request):
        repository = request.query.get("visible_to_repository")
        is_ours = repository == self.name.partition("/")[2]
        groups = [each for each in self.groups.values() if not repository or (is_ours and each.is_open)]
        return self._page(request, "runner-groups-org", groups, "runner_groups")

    @_route("GET", "/actions/runner-groups/{runner_group_id}/runners", root=_ORGANISATION)
    def _runners_of_group(self, request, group):
        runners = [each for each in self.runners if each.scope == "/orgs/" and each.group is self.groups[int(group)]]
        return self._page(request, "runner", runners, "runners")

    @_route("PUT", "/actions/runners/{runner_id}/labels")
    @_route("PUT", "/actions/runners/{runner_id}/labels", root=_ORGANISATION)
    def _set_labels(self, request, number):
        runner = {each["id"]: each for each in self._runners_at(request)}[int(number)]
        if {name.lower() for name in request.body["labels"]} & {"self-hosted", "linux", "x64"}:
            return 422, {}, {"message": "Validation Failed"}
        runner.set_labels(request.body["labels"])
        return 200, {}, {"total_count": len(runner["labels"]), "labels": runner["labels"]}

    @_route("GET", "/contents/{path}")
    def _file(self, request, path):
        text = self.files_at.get(request.query.get("ref"), self.files)[path]
        file = {"type": "file", "encoding": "base64", "content": base64.encodebytes(text.encode()).decode()}
        return 200, {}, self._reply("content-file", {**file, "path": path})

    @_route("GET", "/commits")
    def _commits(self, request):
        date = self.changed_at.get(request.query.get("path"), ago(days=400))
        return self._page(request, "commit", [{"commit": {"committer": {"date": stamp(date)}}}])

    @_route("GET", "/compare/{basehead}")
    def _compare(self, request, ends):
        places = {sha: place for place, sha in enumerate(self.commits)}
        old, new = (places[sha] for sha in ends.split("..."))
        between = [
            self._reply("commit", {"sha": sha, "commit": {"message": message, "author": {"name": author}}})
            for sha, (message, author) in list(self.commits.items())[old + 1 : new + 1]
        ]
        return 200, {}, self._reply("commit-comparison", {"total_commits": len(between), "commits": between[:100]})

    @_route("POST", "/issues/{issue_number}/comments")
    def _comment(self, request, number):
        self.comments.append((int(number), request.body["body"]))
        return 201, {}, self._reply("issue-comment", request.body)

    @_route("GET", "/commits/{ref}/statuses")
    def _statuses(self, request, sha):
        return self._page(request, "status", [status for status in self.statuses[::-1] if status["sha"] == sha])

    @_route("GET", "/commits/{ref}/status")
    def _combined_status(self, request, sha):
        latest = {status["context"].lower(): status for status in self.statuses if status["sha"] == sha}
        _, headers, page = self._page(request, "simple-commit-status", list(latest.values()), "statuses")
        return 200, headers, self._reply("combined-commit-status", {**page, "sha": sha})

    @_route("POST", "/statuses/{sha}")
    def _set_status(self, request, sha):
        description = request.body.get("description", "")
        if len(description) > 140 or len(request.body["context"]) > 255 or max(description) > "\uffff":
            return 422, {}, {"message": "Validation Failed"}
        self.statuses.append({**request.body, "id": next(self.ids), "sha": sha, "creator": self.user})
        return 201, {}, self._reply("status", self.statuses[-1])

    @_route("GET", "/issues")
    def _issues(self, request):
        query = request.query
        issues = [
            issue
            for issue in self.issues[::-1]
            if query.get("state", "open") in ("all", issue["state"])
            and query.get("creator") in (None, issue["user"]["login"])
            and query.get("labels") in (None, *(label["name"] for label in issue["labels"]))
        ]
        return self._page(request, "issue", issues if self.has_issues else [])

    @_route("POST", "/issues")
    @_route("PATCH", "/issues/{issue_number}")
    def _save_issue(self, request, number=None):
        fields = dict(request.body)
        if not self.has_issues:
            return 410, {}, {"message": "Issues are disabled for this repo"}
        if len(fields.get("title", "")) > 256 or len(fields.get("body", "")) > 65536:
            return 422, {}, {"message": "Validation Failed"}
        if number:
            issue = self.issues[int(number) - 1]
            issue.update(fields)
        else:
            issue = self.issue(**fields, user=self.user)
        return 200 if number else 201, {}, self._reply("issue", issue)
