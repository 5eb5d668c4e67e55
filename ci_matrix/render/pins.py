"""The actions that render adds to a job, each pinned by commit."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ci_matrix.project.model import Project
from ci_matrix.project.yaml_edit import comment_after
from ci_matrix.render.yaml_text import Placed

CHECKOUT, UPLOAD = "actions/checkout", "actions/upload-artifact"
ACTION_COPY = ".github/actions/ci-matrix"
# zizmor would have `$/path`, which act, actionlint, GitHub Enterprise Server and older runners reject.
_LOCAL_PATH = "# zizmor: ignore[self-repository]"


@dataclass(frozen=True)
class Pin:
    uses: str
    comment: str = ""  # bots read the release from it

    def __str__(self) -> str:
        return f"{self.uses} {self.comment}".rstrip()

    @property
    def is_v3(self) -> bool:
        """Says whether its tag or its comment names release 3, the last upload-artifact for Enterprise Server."""
        return bool(re.search(r"[@#] *v3\b", str(self)))

    @property
    def placed(self) -> Placed:
        return Placed(self.uses, beside=self.comment)


DEFAULT_PINS = {
    CHECKOUT: Pin(f"{CHECKOUT}@3d3c42e5aac5ba805825da76410c181273ba90b1", "# v7.0.1"),
    UPLOAD: Pin(f"{UPLOAD}@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f", "# v7.0.0"),
}


def pin_of(project: Project, name: str) -> Pin:
    written = {key.lower(): value for key, (_, value) in project.settings_node.entries_at("pins").items()}
    if name not in written:
        return DEFAULT_PINS[name]
    return Pin(f"{name}@{project.settings.pins[name]}", comment_after(written[name]))


def own_action(project: Project) -> Pin:
    """Where workflows find ci-matrix: `owner/repo@ref`, or a path that starts with `./`."""
    node = project.settings_node.get("action")
    uses = project.settings.action or f"./{ACTION_COPY}"
    return Pin(uses, comment_after(node) if node and not uses.startswith(".") else _LOCAL_PATH)
