"""Where this ci-matrix was installed from, by the record that installers keep of a direct URL (PEP 610)."""

from __future__ import annotations

import json
import re
from importlib import metadata

# An address may hold a token before the host, which is never taken along.
_GITHUB_URL = re.compile(
    r"(?:git\+)?(?:https?|ssh|git)://(?:[^/]*@)?(?:www\.|ssh\.|codeload\.)?github\.com(?::\d+)?"
    r"/(?P<repository>[\w-]+/[\w.-]+?)(?:\.git)?/?"
    r"(?:(?<=/)(?:archive|zip|tar\.gz)/(?P<commit>[0-9a-f]{40})(?:\.zip|\.tar\.gz)?)?",
    re.ASCII | re.IGNORECASE,
)


def installed_action() -> str | None:
    """Gives `OWNER/REPO@COMMIT` if this installation came from a commit on github.com."""
    try:
        return action_of(metadata.distribution("ci-matrix").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None


def action_of(direct_url: str) -> str | None:
    """An archive of a branch or a tag gives None, since its record names no commit."""
    record = json.loads(direct_url)
    url = _GITHUB_URL.fullmatch(record.get("url", ""))
    commit = url and (url["commit"] or record.get("vcs_info", {}).get("commit_id"))
    if not url or not commit:
        return None
    return "/".join([url["repository"], *re.findall(r"[^/]+", record.get("subdirectory", ""))]) + f"@{commit}"
