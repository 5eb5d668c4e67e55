"""The copy of ci-matrix that render keeps in a project, so that nothing has to be published."""

from __future__ import annotations

from pathlib import Path

import ci_matrix
from ci_matrix.project.model import Project
from ci_matrix.render.pins import ACTION_COPY, DEFAULT_PINS, UPLOAD, pin_of

MANIFEST = f"{ACTION_COPY}/FILES"  # what render wrote there, and may replace or remove

_PACKAGE = Path(ci_matrix.__file__).parent
_ACTION_FILES = ("action.yml", "watchdog/action.yml", "watchdog/requirements.txt")
_PACKAGE_SUFFIXES = (".py", ".json", ".sh", ".html", ".css")
_GIT_FILES = {
    ".gitattributes": b"* linguist-generated=true text eol=lf\n",
    # A project's own patterns, such as `core` or `*.json`, must not keep a part of it out of git.
    ".gitignore": b"!*\n__pycache__/\n",
}


def action_files(project: Project) -> dict[str, bytes]:
    """By path from the project's root."""
    # A wheel has the actions inside the package; a checkout has them beside it.
    actions = _PACKAGE / "_actions" if (_PACKAGE / "_actions").is_dir() else _PACKAGE.parent
    files = {name: (actions / name).read_bytes() for name in _ACTION_FILES}
    upload = (str(pin).encode() for pin in (DEFAULT_PINS[UPLOAD], pin_of(project, UPLOAD)))
    files["action.yml"] = files["action.yml"].replace(next(upload), next(upload))
    for path in sorted(_PACKAGE.rglob("*")):
        if path.suffix in _PACKAGE_SUFFIXES:
            files[path.relative_to(_PACKAGE.parent).as_posix()] = path.read_bytes()
    files |= _GIT_FILES
    listing = "".join(f"{name}\n" for name in sorted(files))
    manifest = f"# Written by `ci-matrix render`, from ci-matrix {ci_matrix.__version__}. Do not edit.\n{listing}"
    # The manifest is first, so that it is in place before what it lists.
    return {MANIFEST: manifest.encode(), **{f"{ACTION_COPY}/{name}": data for name, data in files.items()}}


def copied_files(manifest: str) -> set[str]:
    names = (line for line in manifest.splitlines() if line and line[0] not in "#/" and ".." not in line)
    return {MANIFEST, *(f"{ACTION_COPY}/{name}" for name in names)}
