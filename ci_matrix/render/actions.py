"""Says which actions rendered workflows use, and makes the copy of ci-matrix that a project can keep.

With that copy nothing has to be published. GitHub and sh must read the actions and their scripts, so those are plain
files, and the package is one archive.
"""

from __future__ import annotations

import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import ci_matrix
from ci_matrix.core.archives import Archive, BadArchiveError
from ci_matrix.project.model import Project
from ci_matrix.project.yaml_edit import comment_after
from ci_matrix.render.output import text_on_disk
from ci_matrix.render.yaml_text import Placed

CHECKOUT, UPLOAD = "actions/checkout", "actions/upload-artifact"
ACTION_COPY = ".github/actions/ci-matrix"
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


@dataclass(frozen=True)
class Pin:
    """An action as a step names it: `owner/repo@ref`, or a path that starts with `./`."""

    uses: str
    comment: str = ""  # bots read the release from it

    def __str__(self) -> str:
        return f"{self.uses} {self.comment}".rstrip()

    @property
    def is_local(self) -> bool:
        return self.uses.startswith(".")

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
    """Returns the project's pin of CHECKOUT or UPLOAD, or else the default."""
    written = {key.lower(): node for key, node in project.settings_node.values_at("pins").items()}
    if name not in written:
        return DEFAULT_PINS[name]
    return Pin(f"{name}@{project.settings.pins[name]}", comment_after(written[name]))


def own_action(project: Project) -> Pin:
    """Returns where workflows find ci-matrix: the project's `action:`, or else render's copy."""
    node = project.settings_node.get("action")
    uses = project.settings.action or f"./{ACTION_COPY}"
    if node and not uses.startswith("."):
        return Pin(uses, comment_after(node))
    # zizmor would have `$/path`, which act, actionlint, GitHub Enterprise Server and older runners reject.
    return Pin(uses, "# zizmor: ignore[self-repository]")


def watchdog_action(project: Project) -> Pin:
    """Returns the watchdog's action, which is the folder `watchdog` of ci-matrix's own."""
    action = own_action(project)
    place, at, ref = action.uses.partition("@")
    return Pin(f"{place.rstrip('/')}/watchdog{at}{ref}", action.comment)


def action_copy(project: Project) -> dict[str, bytes]:
    """Returns the copy's files by their paths from the project's root, or none if `action:` names another."""
    action = project.settings.action
    names_the_copy = action == f"./{ACTION_COPY}" and copied_files(project.root)
    if action and not names_the_copy:
        return {}
    # A wheel has the actions inside the package; a checkout has them beside it.
    actions = _PACKAGE / "_actions" if (_PACKAGE / "_actions").is_dir() else _PACKAGE.parent
    files = {name: _read(actions / name) for name in _ACTION_FILES}
    default, chosen = str(DEFAULT_PINS[UPLOAD]), str(pin_of(project, UPLOAD))
    files["action.yml"] = files["action.yml"].replace(default.encode(), chosen.encode())
    paths = (path for path in _PACKAGE.rglob("*") if path.suffix in _PACKAGE_SUFFIXES)
    package = dict(sorted((path.relative_to(_PACKAGE.parent).as_posix(), _read(path)) for path in paths))
    files |= {name: data for name, data in package.items() if name in _SCRIPTS or _is_named_schema(name, project)}
    files |= {Path(ARCHIVE).name: _zipped(package), **_GIT_FILES}
    manifest = f"{_HEADER}{ci_matrix.__version__}. Do not edit.\n" + "".join(f"{name}\n" for name in sorted(files))
    # The manifest is first, so that it is in place before what it lists.
    return {MANIFEST: manifest.encode(), **{f"{ACTION_COPY}/{name}": data for name, data in files.items()}}


def _read(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")  # git may have converted an installation's line ends


def _is_named_schema(name: str, project: Project) -> bool:
    """Says whether one of the project's files points an editor to this schema, which must then be a plain file."""
    if not name.endswith(".schema.json"):
        return False
    nodes = (project.settings_node, *(each.node for each in project.runners), *(w.node for w in project.workflows))
    return any(f"{ACTION_COPY}/{name}" in node.source.text for node in nodes)


def _zipped(files: dict[str, bytes]) -> bytes:
    """Returns an archive that holds no time, owner or system of the machine that rendered it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = 3, 0o100644 << 16  # Unix, and a plain file
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def copied_files(root: Path) -> set[str]:
    """Returns the files of the copy that an earlier render wrote, which alone may be replaced or removed.

    The manifest is not trusted blindly: a name that render never writes, or one behind a link, is the user's.
    """
    manifest = text_on_disk(root, MANIFEST) or ""
    if not manifest.startswith(_HEADER):
        return set()
    folder = (root / ACTION_COPY).resolve()
    names = (name for name in manifest.split("\n") if _is_written_by_render(name))
    return {MANIFEST, *(f"{ACTION_COPY}/{name}" for name in names if (folder / name).resolve() == folder / name)}


def _is_written_by_render(name: str) -> bool:
    is_in_package = bool(_PACKAGE_FILE.fullmatch(name)) and name.endswith(_PACKAGE_SUFFIXES)
    return is_in_package or name in (*_ACTION_FILES, *_GIT_FILES, Path(ARCHIVE).name)


def same_archive(found: bytes, wanted: bytes) -> bool:
    """Compares what two archives hold, since another build of zlib may compress the same files differently."""
    try:
        theirs, ours = Archive(io.BytesIO(found)), Archive(io.BytesIO(wanted))
        sizes = [(member.filename, member.file_size) for member in ours.members]
        if sizes != [(member.filename, member.file_size) for member in theirs.members]:
            return False
        return all(theirs.read(name, size) == ours.read(name, size) for name, size in sizes)
    except BadArchiveError:
        return False
