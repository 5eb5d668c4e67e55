"""Writes the files with which `init` starts a project: its settings, and a runner for each `runs-on` in use."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

from ci_matrix.project.model import Project
from ci_matrix.project.yaml_edit import flow_list, scalar
from ci_matrix.render.importing import free_name
from ci_matrix.vendors.registry import kind_hinted
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.runners import Fleet, Selector

_SETTINGS_STUB = """\
# ci-matrix's settings. Every key is optional.
#
# images:
#   stable: nvidia/cuda:12.4.1-devel-ubuntu22.04
#   ours: {image: "ghcr.io/acme/ci:main", software: cuda 12.4}

watchdog:
  tests: true # keep an issue of each workflow's failing tests
  # cron: "17,47 * * * *"
  # cancel: false
"""
_RUNNER_STUB = """\
# Name this file after the runner's name on GitHub, with a copy for each machine, or one with `match:` for a pool.
# Add the runner's other labels. Its versions are unknown until `check-firmware --update` records them.
kind: {kind}
"""
# An address may hold a token before the host, which is never taken along.
_GITHUB_URL = re.compile(
    r"(?:git\+)?(?:https?|ssh|git)://(?:[^/]*@)?(?:www\.|ssh\.|codeload\.)?github\.com(?::\d+)?"
    r"/(?P<repository>[\w-]+/[\w.-]+?)(?:\.git)?/?"
    r"(?:(?<=/)(?:archive|zip|tar\.gz)/(?P<commit>[0-9a-f]{40})(?:\.zip|\.tar\.gz)?)?",
    re.ASCII | re.IGNORECASE,
)


def settings_stub(action: str | None) -> str:
    return _SETTINGS_STUB + (f"\n# Where workflows find ci-matrix.\naction: {scalar(action)}\n" if action else "")


def installed_action() -> str | None:
    """Returns `OWNER/REPO@COMMIT` if this ci-matrix was installed from a commit on github.com."""
    try:
        return action_of(metadata.distribution("ci-matrix").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None


def action_of(direct_url: str) -> str | None:
    """Returns the action that an installer's record (PEP 610) names. An archive of a branch or tag names no commit."""
    record = json.loads(direct_url)
    url = _GITHUB_URL.fullmatch(record.get("url", ""))
    commit = url and (url["commit"] or record.get("vcs_info", {}).get("commit_id"))
    if not url or not commit:
        return None
    return "/".join([url["repository"], *re.findall(r"[^/]+", record.get("subdirectory", ""))]) + f"@{commit}"


def runner_stubs(jobs: Sequence[FoundJob], project: Project) -> tuple[dict[str, str], list[Selector]]:
    """Returns a stub by its runner's name for each untracked `runs-on`, and those whose vendor cannot be told."""
    stubs: dict[str, str] = {}
    unclear, taken = [], [runner.name for runner in project.all_runners]
    for selector, kind in _untracked_selectors(jobs, Fleet.of(project)).items():
        if not kind:
            unclear.append(selector)
            continue
        text = _RUNNER_STUB.format(kind=kind)
        if selector.group:
            text += f"group: {scalar(selector.group)}\n"
        if selector.labels:
            text += f"labels: {flow_list(selector.labels)}\n"
        stubs[free_name(name_for(selector) or kind, [*stubs, *taken])] = text
    return stubs, unclear


def _untracked_selectors(jobs: Sequence[FoundJob], fleet: Fleet) -> dict[Selector, str | None]:
    """Returns each `runs-on` that no runner file matches, with the vendor that most of its jobs use.

    A runner that serves [a, b] also serves [a], so the longer stands for both.
    """
    kinds: dict[Selector, list[str]] = {}
    for variant in (variant for job in jobs for variant in job.variants):
        if variant.selector and not fleet.matching(variant.selector) and "," not in "".join(variant.selector.labels):
            kinds.setdefault(variant.selector, []).extend([variant.kind] if variant.kind else [])
    kept: dict[Selector, str | None] = {}
    for selector in sorted(kinds, key=lambda selector: -len(selector.labels)):
        kind = Counter(kinds[selector]).most_common(1)[0][0] if kinds[selector] else None
        if not any(_serves(other, selector) and kind in (None, its_kind) for other, its_kind in kept.items()):
            kept[selector] = kind
    return kept


def _serves(runner: Selector, job: Selector) -> bool:
    labels = {label.lower() for label in runner.labels}
    return job.group in (None, runner.group) and all(label.lower() in labels for label in job.labels)


def name_for(selector: Selector) -> str:
    """Returns a file name from the words that say most of a runner: its model, or else its brand, or else all."""
    words = [selector.group or "", *(label for label in selector.labels if label.lower() != "self-hosted")]
    brands = [word for word in words if kind_hinted("label", word)]
    models = [word for word in brands if re.search(r"\d", word)]
    return re.sub(r"[^a-z0-9._]+", "-", "-".join(models or brands or words).lower()).strip("-.")[:60]
