"""A stand-in for GitHub's REST API on loopback. Every exchange is checked against GitHub's description.

with GitHubServer() as hub:
    hub.workflow("nightly").run(hours_ago=3).job("tests", "failure", log="...")
    ci_matrix(folder, "watchdog", env=hub.env)
"""

import io
import json
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import parse_qsl, urlencode, urlsplit

import requests

from tests.support.github_routes import Endpoints

TOKEN = "ghs_standInToken0123456789"
RUNNER_TOKEN = "github_pat_standInRunnerToken0123456789"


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


class GitHubServer(Endpoints):
    def __init__(self, name="acme/fleet", prefix="", *, over_http=True):
        """Without `over_http` it answers only this process, from inside `requests`, which is quicker."""
        answers = (self._api, self._blob, self._slack)
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _handler(answer)) for answer in answers]
        self._answers = {server.server_port: answer for server, answer in zip(self._servers, answers, strict=True)}
        self._over_http, self._running = over_http, ExitStack()
        api, blobs, slack = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        super().__init__(name, api + prefix, blobs)
        self.slack_url = f"{slack}/services/T000/B000/standInWebhookSecret"
        self.prefix = prefix
        self.env = {"GITHUB_API_URL": self.url, "GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": name}
        self.requests, self.downloads, self.slack_messages = [], [], []
        self.quota = 1000
        self.before_reply = lambda request: None  # called once a request has taken effect
        self._faults = []

    def __enter__(self):
        for server in self._servers:
            self._running.enter_context(server)
            if self._over_http:
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                self._running.callback(server.shutdown)
        if not self._over_http:
            self._running.enter_context(patch.object(requests.Session, "send", _sender(self._answers)))
            self._running.enter_context(patch.object(requests.sessions, "get_environ_proxies", lambda *_, **__: {}))
        return self

    def __exit__(self, *error):
        self._running.close()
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

    def _slack(self, request):
        if fault := self._fault(request):
            self.slack_messages += [request.body] if fault.took_effect else []
            return fault.status, fault.headers, fault.message.encode()
        self.slack_messages.append(request.body)
        return 200, {}, b"ok"

    def _api(self, request):
        request.path = request.path.removeprefix(self.prefix)
        self.requests.append(request)
        token = (request.token or "").removeprefix("token ").removeprefix("Bearer ")
        if token not in (TOKEN, RUNNER_TOKEN):
            return 401, {}, {"message": "Bad credentials"}
        if ("/actions/runner" in request.path) != (token == RUNNER_TOKEN):
            return 403, {}, {"message": "Resource not accessible by integration"}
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
        self.before_reply(request)
        return status, headers | more, reply


def _exchange(answer, verb, url, body, token):
    address = urlsplit(url)
    request = Request(verb, address.path, dict(parse_qsl(address.query)), json.loads(body or "null"), token)
    status, headers, reply = answer(request)
    data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    kind = "application/octet-stream" if isinstance(reply, bytes) else "application/json; charset=utf-8"
    headers = {"Content-Type": kind, "Content-Length": len(data), **headers}
    return status, {name: str(value) for name, value in headers.items()}, data


def _sender(answers):
    def send(session, request, **options):
        answer, token = answers[urlsplit(request.url).port], request.headers.get("Authorization")
        status, headers, data = _exchange(answer, request.method, request.url, request.body, token)
        if not status:
            raise requests.ConnectionError
        response = requests.Response()
        response.status_code, response.raw, response.encoding = status, io.BytesIO(data), "utf-8"
        response.headers.update(headers)
        return response

    return send


def _handler(answer):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = _exchange(answer, self.command, self.path, body, self.headers["Authorization"])
            if not status:
                return
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            try:
                self.wfile.write(data)
            except ConnectionError:  # the client has read as much as it will
                self.close_connection = True

        do_GET = do_POST = do_PATCH = do_PUT = respond

        def log_message(self, *arguments):
            pass

    return Handler
