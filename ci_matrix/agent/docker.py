"""Asks the Docker socket of GitHub's runner which container and image a job really runs in. It only reads."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import socket
from pathlib import Path
from typing import Any
from urllib.parse import quote

_DEFAULT_HOST = "unix:///var/run/docker.sock"
_TIME_LIMIT = 2  # seconds
_SIZE_LIMIT = 1_000_000
_NEWEST_CONTAINERS = 20


def own_container() -> str | None:
    """Returns the id of the container that this process is in. Docker and Podman mount its /etc/hostname by that."""
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        found = re.search(r"containers/([0-9a-f]{64})/\S* /etc/hostname ", mounts)
        return found[1] if found else None
    return None


def container_image(container_id: str) -> tuple[str | None, str | None]:
    """Returns the reference that a container was started from, and that image's digest."""
    container = _inspect("containers", container_id)
    reference = (container.get("Config") or {}).get("Image")
    # By id, since the tag may have moved when another job pulled it.
    return reference, image_digest(reference, container.get("Image")) if reference else None


def container_variables(container_id: str) -> dict[str, str]:
    """Returns the variables that a container was created with, its image's among them."""
    entries = (_inspect("containers", container_id).get("Config") or {}).get("Env") or []
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def containers_with_mount(source: Path, destination: Path) -> dict[str, str] | None:
    """Returns by id the state of each recent container that has this mount. None if the engine does not answer."""
    listed = _get(f"/containers/json?all=1&limit={_NEWEST_CONTAINERS}")
    if not isinstance(listed, list):
        return None
    sources = (str(source), os.path.realpath(source))
    return {
        container["Id"]: container.get("State", "")
        for container in listed
        if any(
            mount.get("Source") in sources and mount.get("Destination") == str(destination)
            for mount in container.get("Mounts") or ()
        )
    }


def image_digest(reference: str, image_id: str | None = None) -> str | None:
    """Returns the registry's digest of an image that has been pulled."""
    digests = _inspect("images", image_id or reference).get("RepoDigests") or []
    # An image that two registries serve has a digest from each.
    ours = [digest for digest in digests if reference.startswith(digest.partition("@")[0])]
    return next(filter(None, map(pinned_digest, ours or digests)), None)


def pinned_digest(reference: str) -> str | None:
    """Returns the digest in a reference such as `image@sha256:...`."""
    return reference.partition("@")[2] or None


def _inspect(kind: str, name: str) -> dict[str, Any]:
    answer = _get(f"/{kind}/{quote(name, safe='/:@')}/json")
    return answer if isinstance(answer, dict) else {}


def _get(address: str) -> object:
    """Returns the JSON at an address of the engine's API, or None if no local engine answers."""
    scheme, _, path = (os.environ.get("DOCKER_HOST") or _DEFAULT_HOST).partition("://")
    if scheme != "unix":
        return None
    connection = http.client.HTTPConnection("docker")
    try:
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(_TIME_LIMIT)
            connection.sock.connect(path)
            connection.request("GET", address)
            return json.loads(connection.getresponse().read(_SIZE_LIMIT))
    except (OSError, ValueError, http.client.HTTPException):
        return None
