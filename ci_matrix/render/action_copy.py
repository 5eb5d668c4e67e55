"""The copy of ci-matrix that render keeps in a project, so that nothing has to be published.

GitHub and sh must read the actions and their scripts, so those are plain files. The package is one archive.
"""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from pathlib import Path

import ci_matrix
from ci_matrix.project.model import Project
from ci_matrix.render.disk import text_on_disk
from ci_matrix.render.pins import ACTION_COPY, DEFAULT_PINS, UPLOAD, pin_of

MANIFEST = f"{ACTION_COPY}/FILES"  # what render wrote there, and may replace or remove
ARCHIVE = f"{ACTION_COPY}/ci_matrix.zip"

_PACKAGE = Path(ci_matrix.__file__).parent
_ACTION_FILES = ("action.yml", "watchdog/action.yml", "watchdog/requirements.txt")
_SCRIPTS = ("ci_matrix/agent/setup.sh", "ci_matrix/agent/launcher.sh")  # they run before the archive is unpacked
_PACKAGE_SUFFIXES = (".py", ".json", ".yaml", ".sh", ".html", ".css")
_GIT_FILES = {
    # A project's own attributes must not convert the files, move them to LFS or leave them out of an archive.
    ".gitattributes": b"* linguist-generated=true text eol=lf -filter -export-ignore\n*.zip binary\n",
    # Nor must its patterns, such as `*.zip`, keep them out of git.
    ".gitignore": b"!*\n__pycache__/\n",
}
_HEADER = "# Written by `ci-matrix render`, from ci-matrix "
_PACKAGE_FILE = re.compile(r"ci_matrix(?:/[\w.-]+)+", re.ASCII)


def keeps_copy(project: Project) -> bool:
    """An `action:` that names the copy's own folder must not get the copy removed."""
    action = project.settings.action
    return not action or (action == f"./{ACTION_COPY}" and bool(copied_files(project.root)))


def action_files(project: Project) -> dict[str, bytes]:
    """By path from the project's root."""
    # A wheel has the actions inside the package; a checkout has them beside it.
    actions = _PACKAGE / "_actions" if (_PACKAGE / "_actions").is_dir() else _PACKAGE.parent
    files = {name: _read(actions / name) for name in _ACTION_FILES}
    default, chosen = (str(pin).encode() for pin in (DEFAULT_PINS[UPLOAD], pin_of(project, UPLOAD)))
    files["action.yml"] = files["action.yml"].replace(default, chosen)
    paths = (path for path in _PACKAGE.rglob("*") if path.suffix in _PACKAGE_SUFFIXES)
    package = dict(sorted((path.relative_to(_PACKAGE.parent).as_posix(), _read(path)) for path in paths))
    files |= {name: data for name, data in package.items() if name in _SCRIPTS or _is_named_schema(name, project)}
    files |= {Path(ARCHIVE).name: _zipped(package), **_GIT_FILES}
    manifest = f"{_HEADER}{ci_matrix.__version__}. Do not edit.\n" + "".join(f"{name}\n" for name in sorted(files))
    # The manifest is first, so that it is in place before what it lists.
    return {MANIFEST: manifest.encode(), **{f"{ACTION_COPY}/{name}": data for name, data in files.items()}}


def copied_files(root: Path) -> set[str]:
    """The files that an earlier render wrote, which alone may be replaced or removed.

    The manifest is not trusted blindly: a name that render never writes, or one behind a link, is the user's.
    """
    manifest = text_on_disk(root, MANIFEST) or ""
    if not manifest.startswith(_HEADER):
        return set()
    folder = (root / ACTION_COPY).resolve()
    names = (name for name in manifest.split("\n") if _is_written_by_render(name))
    return {MANIFEST, *(f"{ACTION_COPY}/{name}" for name in names if (folder / name).resolve() == folder / name)}


def same_archive(found: bytes, wanted: bytes) -> bool:
    """Compares what two archives hold, since another build of zlib may compress the same files differently."""
    try:
        with zipfile.ZipFile(io.BytesIO(found)) as theirs, zipfile.ZipFile(io.BytesIO(wanted)) as ours:
            their_sizes, our_sizes = ([(m.filename, m.file_size) for m in each.infolist()] for each in (theirs, ours))
            return their_sizes == our_sizes and all(theirs.read(name) == ours.read(name) for name in ours.namelist())
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        return False


def _is_written_by_render(name: str) -> bool:
    is_in_package = bool(_PACKAGE_FILE.fullmatch(name)) and name.endswith(_PACKAGE_SUFFIXES)
    return is_in_package or name in (*_ACTION_FILES, *_GIT_FILES, Path(ARCHIVE).name)


def _is_named_schema(name: str, project: Project) -> bool:
    """An editor needs a plain file where one of the project's files points it to a schema in the copy."""
    if not name.endswith(".schema.json"):
        return False
    nodes = (project.settings_node, *(each.node for each in project.runners), *(w.node for w in project.workflows))
    return any(f"{ACTION_COPY}/{name}" in node.source.text for node in nodes)


def _read(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may have converted an installation's line ends


def _zipped(files: dict[str, bytes]) -> bytes:
    """Holds no time, owner or system of the machine that rendered it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16  # Unix, and a plain file
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
