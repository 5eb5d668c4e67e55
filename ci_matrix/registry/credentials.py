"""What `docker login` has saved for a registry."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ci_matrix.vendors.reading import dig

DOCKER_HUB = "registry-1.docker.io"

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_HELPER_SECONDS = 10


@dataclass(frozen=True)
class Credentials:
    basic: str | None = field(default=None, repr=False)  # a whole Authorization header
    identity_token: str | None = field(default=None, repr=False)


def saved_credentials(host: str) -> Credentials | None:
    """None where there are none or they cannot be read: the registry then says whether any are needed."""
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        config = json.loads(
            Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json").read_bytes()
        )
        helper = dig(config, "credHelpers", key) or dig(config, "credsStore")
        entries = (entry for name, entry in (dig(config, "auths") or {}).items() if _host_of(name) == _host_of(key))
        return (_from_helper(helper, key) if helper else None) or next(map(_from_entry, entries), None)
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        return None


def _host_of(key: str) -> str:
    return key.rpartition("://")[2].partition("/")[0].removeprefix("index.")


def _from_entry(entry: Any) -> Credentials:
    pair = (
        base64.b64decode(entry.get("auth", "")) or f"{entry.get('username', '')}:{entry.get('password', '')}".encode()
    )
    return Credentials(_basic(pair) if pair != b":" else None, entry.get("identitytoken"))


def _from_helper(name: str, key: str) -> Credentials | None:
    if not re.fullmatch(r"[\w.-]+", name):
        return None
    try:
        command = [f"docker-credential-{name}", "get"]
        answer = json.loads(
            subprocess.run(command, input=key.encode(), capture_output=True, timeout=_HELPER_SECONDS).stdout
        )
        user, secret = answer["Username"], answer["Secret"]
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired):
        return None
    return Credentials(identity_token=secret) if user == "<token>" else Credentials(_basic(f"{user}:{secret}".encode()))


def _basic(pair: bytes) -> str:
    return f"Basic {base64.b64encode(pair).decode()}"
