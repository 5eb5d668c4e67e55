"""The files with which a project starts, from the labels that its workflows use. Pure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ci_matrix.project.load import RUNNERS
from ci_matrix.project.yaml_edit import scalar
from ci_matrix.vendors.registry import kind_hinted
from ci_matrix.workflows.analyser import FoundJob
from ci_matrix.workflows.runners import Fleet, Selector

_SETTINGS_STUB = """\
# ci-matrix's settings. Every key is optional.
#
# images:
#   stable: nvidia/cuda:12.4.1-devel-ubuntu22.04
#   ours: {image: "ghcr.io/acme/ci:main", software: cuda 12.4}
# watchdog: {cron: "17,47 * * * *", cancel: false}
"""
_RUNNER_STUB = """\
# Name this file after the runner's name on GitHub, with a copy for each machine, or one with `match:` for a pool.
# Add the runner's other labels. Its versions are unknown until `check-firmware --update` records them.
kind: {kind}
"""


def settings_stub(action: str | None) -> str:
    return _SETTINGS_STUB + (f"\n# Where workflows find ci-matrix.\naction: {scalar(action)}\n" if action else "")


def runner_stubs(jobs: Sequence[FoundJob], fleet: Fleet) -> tuple[dict[str, str], list[Selector]]:
    """Gives a stub by its runner's name for each untracked `runs-on`, and those whose vendor cannot be told."""
    stubs: dict[str, str] = {}
    kinds = _untracked_selectors(jobs, fleet)
    for selector, kind in kinds.items():
        if kind:
            name, text = _runner_stub(selector, kind, {*stubs, *(runner.name.lower() for runner in fleet.runners)})
            stubs[name] = text
    return stubs, [selector for selector, kind in kinds.items() if not kind]


def _untracked_selectors(jobs: Sequence[FoundJob], fleet: Fleet) -> dict[Selector, str | None]:
    """Each with its vendor. A runner that serves [a, b] also serves [a], so the longer stands for both."""
    kinds: dict[Selector, Counter[str]] = {}
    for site in (site for job in jobs for site in job.sites):
        if site.selector and not fleet.matching(site.selector) and "," not in "".join(site.selector.labels):
            kinds.setdefault(site.selector, Counter()).update(filter(None, [site.kind]))
    kept: dict[Selector, str | None] = {}
    for selector in sorted(kinds, key=lambda selector: -len(selector.labels)):
        kind = next((kind for kind, _ in kinds[selector].most_common(1)), None)
        if not any(_serves(other, selector) and kind in (None, its) for other, its in kept.items()):
            kept[selector] = kind
    return kept


def _runner_stub(selector: Selector, kind: str, taken: Collection[str]) -> tuple[str, str]:
    """Its name, which is none of those `taken`, and its text."""
    words = [selector.group or "", *(label for label in selector.labels if label.lower() != "self-hosted")]
    hinting = [word for word in words if kind_hinted("label", word)]
    telling = [word for word in hinting if re.search(r"\d", word)] or hinting or words  # a model says more than a brand
    stem = re.sub(r"[^a-z0-9._]+", "-", "-".join(telling).lower()).strip("-.")[:60] or kind
    name = next(name for n in range(len(taken) + 1) if (name := f"{stem}-{n + 1}" if n else stem) not in taken)
    text = _RUNNER_STUB.format(kind=kind)
    text += f"group: {scalar(selector.group)}\n" if selector.group else ""
    text += (
        f"labels: [{', '.join(scalar(label, in_flow=True) for label in selector.labels)}]\n" if selector.labels else ""
    )
    return name, text


def stub_path(name: str) -> str:
    return f"{RUNNERS}/{name}.yaml"


def _serves(runner: Selector, job: Selector) -> bool:
    labels = {label.lower() for label in runner.labels}
    return job.group in (None, runner.group) and all(label.lower() in labels for label in job.labels)
