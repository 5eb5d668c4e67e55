"""Reads ci-matrix.yaml, runners/ and workflows/, and reports all that is wrong with them at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.core.findings import Verdict
from ci_matrix.project.model import Image, Images, Project, Runner
from ci_matrix.project.schema import ImageKeys, RunnerKeys, Settings
from ci_matrix.project.validate import validate
from ci_matrix.project.workflow import read_workflow
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node, parse_yaml, read_yaml
from ci_matrix.software.dockerfile import software_of_dockerfile
from ci_matrix.vendors.model import Host, TeamRule
from ci_matrix.vendors.registry import parse_software, software_of_image

SETTINGS_FILE = "ci-matrix.yaml"
RUNNERS = "runners"
WORKFLOWS = "workflows"
YAML_SUFFIXES = (".yaml", ".yml")


def load_project(root: Path, workflows: bool = True, unsaved: Mapping[str, str] | None = None) -> Project:
    """`unsaved` holds edited texts, by file name, to read in place of those on disk."""
    files = _Files(root, unsaved or {})
    problems = files.problems
    settings_node = files.settings()
    aliases = None if problems and settings_node.is_null else settings_node.entries_at("images")
    settings = validate(Settings, settings_node, problems)
    images = Images(dict(_images(settings, settings_node, files)) if settings else {})
    runners = [_runner(name, node, problems) for name, node in files.each(RUNNERS)]
    action = settings.action if settings else None
    sources = [read_workflow(node, aliases, problems, action) for _, node in files.each(WORKFLOWS)] if workflows else []
    if problems or not settings:
        raise BadInputError(*sorted(set(problems), key=lambda p: (p.file or "", p.line or 0, p.cause)))
    return Project(
        root=root,
        settings=settings,
        settings_node=settings_node,
        images=images,
        team_rules=tuple(_team_rules(settings, settings_node)),
        runners=tuple(filter(None, runners)),
        workflows=tuple(sources),
    )


def load_settings(root: Path) -> Settings:
    """Reads ci-matrix.yaml alone, so that it is of use even where another file is wrong."""
    files = _Files(root, {})
    settings = validate(Settings, files.settings(), files.problems)
    if files.problems or not settings:
        raise BadInputError(*files.problems)
    return settings


def require_project(root: Path) -> Project:
    project = load_project(root)
    if not (project.workflows or project.runners or project.settings_node.source.text or (root / WORKFLOWS).is_dir()):
        cause = f"this folder has no {SETTINGS_FILE}, {RUNNERS}/ or {WORKFLOWS}/"
        raise BadInputError(Problem(cause, "run `ci-matrix init` to start a project, or give -C DIR"))
    return project


def yaml_files(folder: Path) -> list[Path]:
    """In a fixed order, without hidden files such as editors' locks."""
    try:
        paths = list(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        cause = f"cannot list it: {error.strerror}"
        raise BadInputError(Problem(cause, "check its permissions", str(folder))) from None
    found = [path for path in paths if path.suffix.lower() in YAML_SUFFIXES and path.name[0] != "."]
    return sorted(found, key=lambda path: path.name)


class _Files:
    def __init__(self, root: Path, unsaved: Mapping[str, str]) -> None:
        self.root = root
        self.unsaved = unsaved
        self.problems: list[Problem] = []

    def settings(self) -> Node:
        names = [f"ci-matrix{suffix}" for suffix in YAML_SUFFIXES]
        found = [name for name in names if name in self.unsaved or (self.root / name).exists()]
        if len(found) > 1:
            self.problems.append(Problem(f"{found[0]} exists too", "keep one of the two", found[1], 1))
        return (self._read(found[0]) if found else None) or parse_yaml("", SETTINGS_FILE)

    def each(self, folder: str) -> Iterator[tuple[str, Node]]:
        seen: dict[str, str] = {}
        for path in yaml_files(self.root / folder):
            name = f"{folder}/{path.name}"
            # GitHub tells workflows apart by their whole file name, but runners only by name, in any case.
            first = seen.setdefault(path.stem.lower() if folder == RUNNERS else path.name, name)
            if first != name:
                self.problems.append(Problem(f"{first} describes the same runner", "keep one", name, 1))
            elif node := self._read(name):
                yield path.stem, node

    def _read(self, name: str) -> Node | None:
        try:
            if name in self.unsaved:
                return parse_yaml(self.unsaved[name], name, self.problems)
            return read_yaml(self.root / name, name, self.problems)
        except BadInputError as error:
            self.problems += error.problems
            return None


def _runner(name: str, node: Node, problems: list[Problem]) -> Runner | None:
    keys = validate(RunnerKeys, node, problems)
    labels = node.get("labels")
    is_placed = node.text_at("group") or (labels and (labels.texts() or labels.entries))
    if not is_placed and (node.shape == "map" or node.is_null):
        fix = "add the runner's labels on GitHub, like `labels: [self-hosted, gaudi2]`"
        problems.append((labels or node).problem("neither 'labels' nor 'group' is given", fix))
    if not keys:
        return None
    host = Host(keys.kind, keys.model, keys.devices, keys.driver, keys.firmware)
    return Runner(name, node, host, keys.labels, keys.group, keys.match, keys.ssh, keys.maintenance)


def _images(settings: Settings, node: Node, files: _Files) -> Iterator[tuple[str, Image]]:
    written = {alias.strip(): value for alias, (_, value) in node.entries_at("images").items()}
    for alias, keys in settings.images.items():
        try:
            yield alias, _image(alias, keys, written[alias], files.root)
        except BadInputError as error:
            files.problems += [written[alias].problem(f"{p.file}: {p.cause}", p.fix) for p in error.problems]


def _image(alias: str, keys: ImageKeys, node: Node, root: Path) -> Image:
    dockerfile = read_text(root / keys.dockerfile, MAX_BYTES, keys.dockerfile) if keys.dockerfile else None
    if keys.software:
        return Image(alias, keys.image, parse_software(keys.software), node)
    software = software_of_dockerfile(dockerfile) if dockerfile else None
    if keys.image and not (software and software.release):
        software = software_of_image(keys.image) or software
    return Image(alias, keys.image, software, node)


def _team_rules(settings: Settings, node: Node) -> Iterator[TeamRule]:
    for keys, written in zip(settings.compatibility, node.items_at("compatibility"), strict=True):
        reason = " ".join((keys.reason or "no reason given").split())
        source = f"{node.source.name}:{written.line}"
        yield TeamRule(parse_software(keys.software), keys.host, Verdict(keys.verdict), reason, source)
