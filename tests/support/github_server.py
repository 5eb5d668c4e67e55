"""A stand-in for GitHub's REST API on loopback. Every exchange is checked against GitHub's description.

with GitHubServer() as hub:
    hub.workflow("nightly").run(hours_ago=3).job("tests", "failure", log="...")
    ci_matrix(folder, "watchdog", env=hub.env)
"""

import base64
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.support import openapi
from tests.support.github_state import Repository, ago, stamp

TOKEN = "ghs_standInToken0123456789"
_ROUTES = []


def _route(verb, template):
    template = template if template == "/user" else "/repos/{owner}/{repo}" + template

    def register(handler):
        _ROUTES.append((verb, template, openapi.path_pattern(template), handler))
        return handler

    return register


@dataclass
class Request:
    verb: str
    path: str
    query: dict
    body: object
    token: str | None

    def __str__(self):
        return f"{self.verb} {self.path}?{urlencode(self.query)}"


@dataclass
class _Fault:
    pattern: str
    status: int
    times: float
    took_effect: bool
    message: str
    headers: dict


class GitHubServer(Repository):
    def __init__(self, name="acme/fleet", prefix=""):
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _handler(answer)) for answer in (self._api, self._blob)]
        api, self.blob_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        super().__init__(name, api + prefix)
        self.prefix = prefix
        self.env = {"GITHUB_API_URL": self.url, "GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": name}
        self.requests, self.downloads, self.violations = [], [], []
        self.quota = 1000
        self.check_replies = True  # off for replies that GitHub has been seen to send against its description
        self._faults, self._blobs = [], {}

    def __enter__(self):
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        assert not self.violations, self.violations[:5]
        assert not [download for download in self.downloads if download.token], "the token followed a redirect"

    def fail(self, pattern, status, *, times=float("inf"), took_effect=False, message="No", headers=None):
        """Answers requests like `POST .*/issues` with `status`. Status 0 drops the connection."""
        self._faults.append(_Fault(pattern, status, times, took_effect, message, headers or {}))

    def heal(self):
        self._faults.clear()

    @property
    def writes(self):
        return [request for request in self.requests if request.verb != "GET"]

    def _fault(self, request):
        fault = next((f for f in self._faults if f.times > 0 and re.match(f.pattern, str(request))), None)
        if fault:
            fault.times -= 1
        return fault

    def _blob(self, request):
        self.downloads.append(request)
        if fault := self._fault(request):
            return fault.status, fault.headers, b""
        data = self._blobs.get(request.path)
        return (404, {}, b"<Error><Code>BlobNotFound</Code></Error>") if data is None else (200, {}, data)

    def _api(self, request):
        request.path = request.path.removeprefix(self.prefix)
        self.requests.append(request)
        if request.token not in (f"token {TOKEN}", f"Bearer {TOKEN}"):
            return 401, {}, {"message": "Bad credentials"}
        self.quota -= 1
        quota = {"limit": 1000, "remaining": max(self.quota, 0), "reset": int(time.time()) + 1800}
        headers = {f"X-RateLimit-{key}": value for key, value in quota.items()}
        if self.quota < 0:
            return 403, headers, {"message": "API rate limit exceeded for installation ID 1."}
        fault = self._fault(request)
        if not fault or fault.took_effect:
            status, more, reply = self._dispatch(request)
        if fault:
            status, more, reply = fault.status, fault.headers, {"message": fault.message}
        return status, headers | more, reply

    def _dispatch(self, request):
        for verb, template, pattern, handler in _ROUTES:
            match = pattern.fullmatch(request.path)
            if verb != request.verb or not match or "/".join(match.groups()[:2]) not in ("", self.name):
                continue
            try:
                status, headers, reply = handler(self, request, *map(unquote, match.groups()[2:]))
            except KeyError:
                break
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
        return openapi.complete(schema, dict(item)) if self.check_replies else item

    def _redirect(self, name, data):
        self._blobs[f"/blobs/{name}"] = data
        return 302, {"Location": f"{self.blob_url}/blobs/{name}?sig=signature"}, b""

    @_route("GET", "/user")
    def _user(self, request):
        if self.user["type"] == "Bot":
            return 403, {}, {"message": "Resource not accessible by integration"}
        return 200, {}, self._reply("public-user", self.user)

    @_route("GET", "")
    def _repository(self, request):
        facts = {"full_name": self.name, "default_branch": self.default_branch, "has_issues": self.has_issues}
        return 200, {}, self._reply("full-repository", facts)

    @_route("GET", "/actions/workflows")
    def _workflows(self, request):
        return self._page(request, "workflow", list(self.workflows.values()), "workflows")

    @_route("GET", "/actions/runs")
    @_route("GET", "/actions/workflows/{workflow_id}/runs")
    def _runs(self, request, workflow=None):
        query = request.query
        filtered = query.keys() & {"event", "branch", "status", "created"}
        runs = [
            run
            for run in self.runs.values()
            if workflow in (None, str(run["workflow_id"]), run["path"].rpartition("/")[2])
            and query.get("event") in (None, run["event"])
            and query.get("branch") in (None, run["head_branch"])
            and query.get("status") in (None, run["status"], run["conclusion"])
            and run["created_at"] >= query.get("created", "").lstrip(">=")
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

    @_route("GET", "/contents/{path}")
    def _file(self, request, path):
        text = self.files_at.get(request.query.get("ref"), self.files)[path]
        file = {"type": "file", "encoding": "base64", "content": base64.encodebytes(text.encode()).decode()}
        return 200, {}, self._reply("content-file", {**file, "path": path})

    @_route("GET", "/commits")
    def _commits(self, request):
        date = self.changed_at.get(request.query.get("path"), ago(days=400))
        return self._page(request, "commit", [{"commit": {"committer": {"date": stamp(date)}}}])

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


def _handler(answer):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            address = urlsplit(self.path)
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            query = dict(parse_qsl(address.query))
            status, headers, reply = answer(
                Request(self.command, address.path, query, body, self.headers["Authorization"])
            )
            if not status:
                return
            data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            kind = "application/octet-stream" if isinstance(reply, bytes) else "application/json; charset=utf-8"
            self.send_response(status)
            for name, value in {"Content-Type": kind, "Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            try:
                self.wfile.write(data)
            except ConnectionError:  # the client has read as much as it will
                self.close_connection = True

        do_GET = do_POST = do_PATCH = respond

        def log_message(self, *arguments):
            pass

    return Handler
