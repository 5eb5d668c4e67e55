"""Asks an image's registry what is in it, for `--inspect`, by the OCI distribution protocol. No layer is pulled."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import ipaddress
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.project.model import Runner
from ci_matrix.project.yaml_edit import scalar
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import software_of_config
from ci_matrix.vendors.tool_output import dig, objects
from ci_matrix.workflows.requirements import Requirement

if TYPE_CHECKING:
    import requests

_DOCKER_HUB = "registry-1.docker.io"
_AT_ONCE = 8
_SECONDS_PER_READ, _SECONDS_PER_IMAGE = 10, 30
_LARGEST_REPLY = 4 << 20
_MOST_MANIFESTS = 16
_MANIFESTS = ", ".join(
    (
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    )
)
_DIGEST = r"sha(?:256|512):[0-9a-f]{64,128}"
_NAME = re.compile(rf"([a-z0-9][a-z0-9._/-]{{0,255}})(?::(\w[\w.-]{{0,127}}))?(?:@({_DIGEST}))?", re.ASCII)
_REFUSALS = {
    401: "it needs a log-in, or the image does not exist",
    403: "access is denied",
    404: "there is no such image",
    429: "too many requests",
}

_ShowProgress = Callable[[Iterable["Inspection"], int, str], Iterable["Inspection"]]
_ByRunner = dict[Runner, tuple[Requirement, ...]]


class _RegistryError(Exception):
    """An image could not be inspected. The message says why, and holds no address or secret."""


@dataclass(frozen=True)
class Inspection:
    """What a registry said of one image, or why it said nothing."""

    reference: str
    settings: Mapping[str, str] = field(default_factory=dict)  # its variables and labels
    failure: str | None = None

    @property
    def software(self) -> Software | None:
        return software_of_config(self.settings)

    def applied_to(self, requirement: Requirement) -> Requirement:
        """Returns a requirement with what is in its image, which wins over what the image's name says."""
        found, named = self.software, requirement.software
        software = found if found and (found.release or not named) else named
        return replace(requirement, software=software, environment=self.settings)

    def judgement(self, known: Software | None) -> Finding | None:
        """Returns a finding if the inspection failed, tells no release, or tells more than was `known`."""
        found = self.software
        if self.failure:
            fix = "check the name and the network, `docker login` to its registry, or record its `software:` by hand"
            message = f"{self.reference} could not be inspected: {self.failure}"
            return Finding.of("inspect", Verdict.UNKNOWN, message, fix)
        if not found or not found.release:
            reason = f"the configuration of {self.reference} names no release either"
            fix = "look inside the image, and record its `software:` under `images:` in ci-matrix.yaml"
            return None if known and known.release else Finding.of("unknown-release", Verdict.UNKNOWN, reason, fix=fix)
        if known and known.kind == found.kind and f"{found.release}.".startswith(f"{known.release}."):
            return None
        line = f"{{image: {scalar(self.reference, in_flow=True)}, software: {found}}}"
        fix = f"so that render knows it offline, give it an alias under `images:` in ci-matrix.yaml: {line}"
        verdict = Verdict.WARN if known and known.release else Verdict.OK
        return Finding.of("inspect", verdict, f"{self.reference} holds {found}, says its registry", fix=fix)


def inspect_images(references: Iterable[str | None], show_progress: _ShowProgress) -> dict[str, Inspection]:
    """Inspects several images at once, and returns each result by its reference. Computed ones are left out."""
    wanted = sorted({reference for reference in references if reference and "$" not in reference})
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        inspections = show_progress(pool.map(_inspect, wanted), len(wanted), "Inspecting")
        return {inspection.reference: inspection for inspection in inspections}


def inspect_requirements(by_runner: _ByRunner, show_progress: _ShowProgress) -> tuple[_ByRunner, list[Finding]]:
    """Returns each runner's requirements with what their images really hold, and what there is to say of that."""
    shared = {id(own): own for own in by_runner.values()}  # like runners go on sharing one tuple
    every = dict.fromkeys(each for own in shared.values() for each in own)
    inspections = inspect_images((each.image for each in every), show_progress)
    changed, findings = {}, []
    for each in every:
        if inspection := inspections.get(each.image or ""):
            changed[each] = inspection.applied_to(each)
            if finding := inspection.judgement(each.software):
                file, line = (each.place.source.name, each.place.line) if each.place else (None, None)
                findings.append(replace(finding, file=file, line=line, image=each.image))
    shared = {key: tuple(changed.get(each, each) for each in own) for key, own in shared.items()}
    return {runner: shared[id(own)] for runner, own in by_runner.items()}, list(dict.fromkeys(findings))


def _inspect(reference: str) -> Inspection:
    import requests

    try:
        host, repository, version = split_reference(reference)
        with requests.Session() as session:
            config = _Repository(session, host, repository).configuration(version)
    except _RegistryError as error:
        return Inspection(reference, failure=str(error))
    except requests.RequestException as error:  # its text could show a signed address
        return Inspection(reference, failure=f"its registry could not be reached ({type(error).__name__})")
    labels, variables = dig(config, "config", "Labels"), dig(config, "config", "Env")
    settings = {name: str(text) for name, text in labels.items()} if isinstance(labels, dict) else {}
    if isinstance(variables, list):
        for entry in variables:
            name, _, value = str(entry).partition("=")
            settings[name] = value
    return Inspection(reference, settings)


def split_reference(reference: str) -> tuple[str, str, str]:
    """Returns an image's registry, its repository, and its digest or tag."""
    reference = reference.removeprefix("docker://")
    host, slash, rest = reference.partition("/")
    if not slash or not ("." in host or ":" in host or host == "localhost"):
        host, rest = _DOCKER_HUB, reference
    name = _NAME.fullmatch(rest)
    if not name or ".." in rest or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]{0,250}(?::\d{1,5})?", host):
        raise _RegistryError("it is not an image's name")
    host = _DOCKER_HUB if host in ("docker.io", "index.docker.io") else host
    repository = f"library/{name[1]}" if host == _DOCKER_HUB and "/" not in name[1] else name[1]
    return host, repository, name[3] or name[2] or "latest"


class _Repository:
    """Reads from one repository of a registry, within one deadline, and logs in when it is asked to."""

    def __init__(self, session: requests.Session, host: str, name: str) -> None:
        self._session, self._host, self._name = session, host, name
        self._deadline = time.monotonic() + _SECONDS_PER_IMAGE
        self._scheme = "https"
        self._authorization: str | None = None

    def configuration(self, version: str) -> Any:
        """Returns the configuration of the image that a runner would pull. An index may list further indexes."""
        manifest = self._read(f"manifests/{version}")
        offered: list[dict[str, Any]] = []
        for _ in range(_MOST_MANIFESTS):
            if not isinstance(dig(manifest, "manifests"), list):
                return self._read(f"blobs/{_digest_of(dig(manifest, 'config'))}")
            offered = sorted([*objects(manifest["manifests"]), *offered], key=_distance_from_a_runner)
            if not offered:
                break
            manifest = self._read(f"manifests/{_digest_of(offered.pop(0))}")
        raise _RegistryError(f"its index leads to no image within {_MOST_MANIFESTS} manifests")

    def _read(self, path: str) -> Any:
        """Returns the JSON at a path, checked against its digest where the path names one."""
        reply = self._get(path)
        if reply.status_code == 401 and not self._authorization:
            reply.close()
            self._authorization = self._authorize(reply.headers.get("WWW-Authenticate", ""))
            reply = self._get(path)
        data = self._body(reply, "its registry")
        algorithm, _, digest = path.partition("/")[2].partition(":")
        if digest and hashlib.new(algorithm, data).hexdigest() != digest:
            raise _RegistryError("its registry sent something other than what was asked for")
        return _parsed(data)

    def _get(self, path: str) -> requests.Response:
        import requests

        url = f"{self._scheme}://{self._host}/v2/{self._name}/{path}"
        try:
            return self._send("GET", url, self._authorization, headers={"Accept": _MANIFESTS})
        except requests.exceptions.SSLError:
            if not _is_loopback(url) or self._scheme == "http":  # as Docker, which trusts only loopback
                raise
        self._scheme = "http"
        return self._get(path)

    def _authorize(self, challenge: str) -> str | None:
        """Returns the Authorization header that answers a registry's challenge, if there is one to be had."""
        credentials = _saved_credentials(self._host)
        if not challenge.lower().startswith("bearer"):
            return credentials.basic
        offered = {name.lower(): text for name, text in re.findall(r'(\w{1,20})="([^"]{0,2000})"', challenge)}
        realm = offered.get("realm", "")
        if not realm.startswith("https://") and not (_is_loopback(realm) and self._scheme == "http"):
            raise _RegistryError("its registry asks to log in at an address without TLS")
        asked = {"service": offered.get("service", self._host), "scope": f"repository:{self._name}:pull"}
        if credentials.identity_token:
            grant = {
                "grant_type": "refresh_token",
                "refresh_token": credentials.identity_token,
                "client_id": "ci-matrix",
            }
            reply = self._send("POST", realm, None, data={**asked, **grant})
        else:
            reply = self._send("GET", realm, credentials.basic, params=asked)
        answer = _parsed(self._body(reply, "its registry's log-in"))
        token = dig(answer, "token") or dig(answer, "access_token")
        return f"Bearer {token}" if isinstance(token, str) and re.fullmatch("[!-~]+", token) else None

    def _send(self, verb: str, url: str, authorization: str | None, **options: Any) -> requests.Response:
        """Sends one request. On a redirect to another host, such as a blob's store, requests drops the header."""

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        return self._session.request(verb, url, auth=authorize, stream=True, timeout=_SECONDS_PER_READ, **options)

    def _body(self, reply: requests.Response, who: str) -> bytes:
        """Returns the content of a good reply, within the limits on its size and time."""
        with reply:
            if reply.status_code != 200:
                cause = _REFUSALS.get(reply.status_code, "an error")
                raise _RegistryError(f"{who} answered {reply.status_code} ({cause})")
            data = bytearray()
            for chunk in reply.iter_content(1024):
                data += chunk
                if len(data) > _LARGEST_REPLY or time.monotonic() > self._deadline:
                    raise _RegistryError(f"the reply of {who} is too large or too slow")
        return bytes(data)


def _distance_from_a_runner(entry: Mapping[str, Any]) -> tuple[bool, ...]:
    """Orders an index's entries. One with no platform, as a nested index has none, may hold the runner's own.

    An index also lists attestations, whose platform is `unknown`, and signatures, which have an `artifactType`.
    """
    system, architecture = dig(entry, "platform", "os"), dig(entry, "platform", "architecture")
    is_foreign = (system not in ("linux", None), architecture not in ("amd64", None))
    return ("artifactType" in entry, *is_foreign, architecture is None)


def _digest_of(descriptor: Any) -> str:
    digest = dig(descriptor, "digest")
    if not isinstance(digest, str) or not re.fullmatch(_DIGEST, digest):
        raise _RegistryError("its manifest names no configuration")
    return digest


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise _RegistryError("its registry's reply is not JSON") from None


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


# What `docker login` has saved


@dataclass(frozen=True)
class _Credentials:
    basic: str | None = field(default=None, repr=False)  # a whole Authorization header
    identity_token: str | None = field(default=None, repr=False)


def _saved_credentials(host: str) -> _Credentials:
    """Returns a registry's credentials. If none can be read they are empty, and the registry says if it needs any."""
    key = "https://index.docker.io/v1/" if host == _DOCKER_HUB else host
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        folder = os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker"
        config = json.loads(Path(folder, "config.json").read_bytes())
        helper = dig(config, "credHelpers", key) or dig(config, "credsStore")
        if helper and (credentials := _ask_helper(helper, key)):
            return credentials
        for name, entry in (dig(config, "auths") or {}).items():
            if _host_of(name) == _host_of(key):
                typed = f"{entry.get('username', '')}:{entry.get('password', '')}".encode()
                pair = base64.b64decode(entry.get("auth", "")) or typed
                return _Credentials(_basic(pair) if pair != b":" else None, entry.get("identitytoken"))
    return _Credentials()


def _host_of(key: str) -> str:
    return key.rpartition("://")[2].partition("/")[0].removeprefix("index.")


def _ask_helper(name: str, key: str) -> _Credentials | None:
    """Returns what the program docker-credential-NAME keeps for a registry, if it answers."""
    if not re.fullmatch(r"[\w.-]+", name):
        return None
    command = [f"docker-credential-{name}", "get"]
    try:
        done = subprocess.run(command, input=key.encode(), capture_output=True, timeout=_SECONDS_PER_READ)
        answer = json.loads(done.stdout)
        user, secret = answer["Username"], answer["Secret"]
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired):
        return None
    if user == "<token>":
        return _Credentials(identity_token=secret)
    return _Credentials(_basic(f"{user}:{secret}".encode()))


def _basic(pair: bytes) -> str:
    return f"Basic {base64.b64encode(pair).decode()}"
