"""GitHub's side of one job: the message that starts it, and the service that Runner.Worker reports to."""

import io
import json
import re
import tarfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ci_matrix.project.workflow_syntax import split_expressions
from tests.support.act import REPOSITORY

_STRING, _SEQUENCE, _MAPPING, _EXPRESSION, _BOOLEAN, _NUMBER = 0, 1, 2, 3, 5, 6  # the runner's TokenType
_STEP_KEYS = {
    "name": "displayNameToken",
    "env": "environment",
    "continue-on-error": "continueOnError",
    "timeout-minutes": "timeoutInMinutes",
}
_SCRIPT_KEYS = {"run": "script", "shell": "shell", "working-directory": "workingDirectory"}


class Service(ThreadingHTTPServer):
    """Serves actions, and keeps the job's log, its steps' summaries and its outcome."""

    def __init__(self, actions):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.actions, self.outcome = actions, {}
        self.blobs = {"JobLogs": b"", "StepLogs": b"", "StepSummary": b""}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, path, body):
        if path.startswith("/actions/tarball/"):
            return _tarball(self.actions[path.removeprefix("/actions/tarball/")])
        reply = {"ok": True}
        if path.startswith("/blobs/"):
            self.blobs[path.split("/")[2]] += body
        elif wanted := re.search(r"/Get(\w+)SignedBlobURL", path):
            address = f"{self.url}/blobs/{wanted[1]}/?signed"
            reply = {"logs_url": address, "summary_url": address, "soft_size_limit": 2**20}
        elif "/runnerresolve/" in path:
            asked = [(each["action"], each["version"]) for each in json.loads(body)["actions"]]
            reply = {"actions": {f"{name}@{ref}": self._download(name, ref) for name, ref in asked}}
        elif path.endswith("/completejob"):
            self.outcome = json.loads(body)
        return json.dumps(reply).encode()

    def _download(self, name, ref):
        address = f"{self.url}/actions/tarball/{name}"
        return {"name": name, "resolved_name": name, "version": ref, "resolved_sha": ref, "tar_url": address}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = self.server.answer(self.path, b"".join(self._body()))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Connection", "close")  # or the runner may send its next upload down a closing socket
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            yield self.rfile.read(int(self.headers["Content-Length"] or 0))
            return
        for size in iter(lambda: int(self.rfile.readline(), 16), 0):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def log_message(self, *arguments):
        pass


def _tarball(folder):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        tar.add(folder, "top")
    return archive.getvalue()


def job_message(workflow, name, contexts, url):
    job, contexts = workflow["jobs"][name], dict(contexts)
    secrets = {"system.github.token": "token-of-the-job", **contexts.pop("secrets", {})}
    variables = {
        "system.github.job": name,
        "system.github.launch_endpoint": url,
        "system.github.results_endpoint": url,
        "actions_add_check_run_id_to_job_context": "true",
        "DistributedTask.NewActionMetadata": "true",
        "DistributedTask.EnhancedAnnotations": "true",
        "RunService.FixEmbeddedIssues": "true",  # or else the annotations of a composite action's steps are dropped
        "DistributedTask.UploadStepSummary": "true",
        "DistributedTask.AllowRunnerContainerHooks": "true",
    }
    github = {
        "repository": REPOSITORY,
        "server_url": "https://github.com",
        "api_url": url,
        "ref": "refs/heads/main",
        "sha": "c0ffee00" * 5,
        "event_name": "schedule",
        "event": {},
        "run_id": "100",
        "run_attempt": "1",
        "workflow": workflow.get("name", "nightly"),
        "workflow_ref": f"{REPOSITORY}/.github/workflows/nightly.yml@refs/heads/main",
        **contexts.pop("github", {}),
    }
    empty = {name: {} for name in ("inputs", "needs", "strategy", "vars")}
    contexts = {**empty, "matrix": None, "github": github, "job": {"check_run_id": 1000}, **contexts}
    authorization = {"scheme": "OAuth", "parameters": {"AccessToken": "token-of-the-runner"}}
    return {
        "messageType": "RunnerJobRequest",
        "plan": {"planType": "actions", "version": 12, "planId": _new_id(), "scopeIdentifier": _new_id()},
        "timeline": {"id": _new_id()},
        "requestId": 1,
        "jobId": _new_id(),
        "jobName": "__default",
        "jobDisplayName": name,
        "jobContainer": _token(job["container"]) if "container" in job else None,
        "workspace": {},
        "resources": {"endpoints": [{"name": "SystemVssConnection", "url": f"{url}/", "authorization": authorization}]},
        "variables": {
            key: {"value": text, "isSecret": key in secrets} for key, text in {**variables, **secrets}.items()
        },
        "contextData": {key: _context(value) for key, value in contexts.items()},
        "environmentVariables": [_token(owner["env"]) for owner in (workflow, job) if "env" in owner],
        "defaults": [_token(owner["defaults"]) for owner in (workflow, job) if "defaults" in owner],
        "steps": [_step(step, number) for number, step in enumerate(job["steps"], 1)],
    }


def _step(step, number):
    condition = str(step.get("if", "success()")).strip().removeprefix("${{").removesuffix("}}")
    has_status = re.search(r"\b(always|cancelled|failure|success)\(", condition)
    inputs = {sent: step[key] for key, sent in _SCRIPT_KEYS.items() if key in step} or step.get("with", {})
    name = step.get("id", f"__run_{number}")
    return {
        "type": "action",
        "id": _new_id(),
        "name": name,
        "contextName": name,
        "reference": _reference(step.get("uses")),
        "condition": condition if has_status else f"success() && ({condition})",
        "inputs": _token(inputs),
        **{sent: _token(step[key]) for key, sent in _STEP_KEYS.items() if key in step},
    }


def _reference(uses):
    if not uses:
        return {"type": "script"}
    if uses.startswith("./"):
        return {"type": "repository", "repositoryType": "self", "path": uses}
    place, ref = uses.split("@")
    parts = place.split("/")
    name, path = "/".join(parts[:2]), "/".join(parts[2:])
    return {"type": "repository", "repositoryType": "GitHub", "name": name, "path": path, "ref": ref}


def _token(value):
    match value:
        case dict():
            return {"type": _MAPPING, "map": [{"Key": _token(k), "Value": _token(v)} for k, v in value.items()]}
        case list():
            return {"type": _SEQUENCE, "seq": list(map(_token, value))}
        case bool():
            return {"type": _BOOLEAN, "bool": value}
        case int() | float():
            return {"type": _NUMBER, "num": value}
    parts = []
    for plain, expression in split_expressions(value or ""):
        parts += ["'{}'".format(plain.replace("'", "''"))] if plain else []
        parts += [expression.strip()] if expression else []
    if "${{" not in (value or ""):
        return {"type": _STRING, "lit": value or ""}
    slots = "".join(f"{{{index}}}" for index in range(len(parts)))
    return {"type": _EXPRESSION, "expr": parts[0] if len(parts) == 1 else f"format('{slots}', {', '.join(parts)})"}


def _context(value):
    if isinstance(value, dict):
        return {"t": _MAPPING, "d": [{"k": key, "v": _context(inner)} for key, inner in value.items()]}
    return {"t": _SEQUENCE, "a": list(map(_context, value))} if isinstance(value, list) else value


def _new_id():
    return str(uuid.uuid4())
