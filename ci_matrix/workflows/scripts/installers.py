"""Reads which accelerator packages a pip, uv or conda command installs, from its arguments and its settings."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote

from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.wheels import (
    TORCH,
    brings_torch,
    is_accelerator_package,
    names_build,
    software_of_conda,
    software_of_index,
    software_of_wheel,
    software_of_wheel_file,
)
from ci_matrix.workflows.scripts import package_files
from ci_matrix.workflows.scripts.calls import (
    UNSEEN_VARIABLES,
    Arguments,
    Call,
    ReadFile,
    parse_arguments,
    split_at_verb,
)
from ci_matrix.workflows.scripts.package_files import NamedPackage, Settings, UnreadableError, parse_requirement

CONDA = ("conda", "mamba", "micromamba")
ACTIVE = "VIRTUAL_ENV"  # the variable that stands for the active environment, conda's too

_PIP = re.compile(r"(?:-m)?pip[\d.]*")
_WITH_VALUE = (  # of pip and uv
    r"-[CcefiPprt]|--(?:(?:extra-)?index(?:-url)?|default-index|find-links|requirements?|constraints?|overrides?"
    r"|excludes?"
    r"|torch-backend|index-strategy|cache-dir|target|prefix|root|python|timeout|retries|trusted-host|proxy|extra|group"
    r"|(?:no|only)-binary|config-settings?|progress-bar|platform|upgrade-strategy|prerelease|link-mode|exclude-newer"
    r"|with(?:-requirements|-editable)?|optional|package|project|directory|env-file|config-file|editable|log|cert"
    r"|(?:upgrade|reinstall|refresh|no-install|no-build-isolation)-package|report|root-user-action|use-\w+)"
)
_CONDA_WITH_VALUE = "-[cfnpr]|--(?:channel|file|name|prefix|root-prefix|rc-file|solver)"
_OTHER_SPELLINGS = {
    "index-url": ("-i",),
    "extra-index-url": ("--extra-index",),
    "find-links": ("-f",),
    "requirement": ("-r", "--requirements", "--with-requirements"),
    "constraint": ("-c", "--constraints"),
    "override": ("--overrides",),
    "editable": ("-e",),
    "target": ("-t",),
    "excludes": ("--exclude",),
    "upgrade": ("-U",),
    "upgrade-package": ("-P",),
    "ignore-installed": ("-I",),
}
_FORCING = ("upgrade", "force-reinstall", "reinstall", "ignore-installed")
_LOCAL_PROJECT = re.compile(r"(\.\.?|[\w.-]{0,100}/[\w./-]{0,200})(?:\[([^\]]{0,200})\])?")
_MOST_FILES = 20  # of requirements, for one command


@dataclass(frozen=True)
class Install:
    """One package that a command installs or removes."""

    package: str
    typed: str
    software: Software | None  # None for a CPU build, a removal, or a build that cannot be told
    version: str | None = None  # an exact pin
    is_forced: bool = False  # it replaces whatever is there
    is_default_build: bool = False  # nothing chooses a build, so it is the one on PyPI
    is_unpinned: bool = False  # a new release on PyPI can change it
    is_unknown: bool = False  # it is a build for an accelerator or for none, and only the run can tell which
    follows_host: bool = False  # the installer chooses a build that fits each machine
    is_unjudged: bool = False  # it is made for an accelerator, and tells no release
    is_installed: bool = True  # False for a removal
    doubt: str | None = None  # why it may not be what runs
    unresolved: tuple[str, ...] = ()  # arguments and conditions that only the run can tell
    file: str | None = None  # where it is written, if not in the step itself
    step: Node | None = field(default=None, compare=False)
    environment: str = ""  # the virtual environment that it goes into


def installs_of(call: Call, read_file: ReadFile) -> list[Install]:
    """Returns what a call installs. The tool may stand behind `python -m`, or a wrapper that is not known here."""
    for index, word in enumerate(call.words[:20]):
        tool, rest = posixpath.basename(word), call.words[index + 1 :]
        if tool == "uv":
            return _uv_installs(rest, call, read_file)
        if _PIP.fullmatch(tool):
            return _pip_installs(rest, call, read_file, is_uv=False)
        if tool in CONDA:
            options, verb, arguments = split_at_verb(rest, ("install", "create", "env", "update", "run"), "-[nr]")
            if verb and verb != "run":
                return list(_conda_installs([*options, *arguments], call, read_file))
    return list(_handed_over(call.words))


def pip_config_after(call: Call, read_file: ReadFile) -> str | None:
    """Returns the user's pip.conf after a `pip config set` or `unset`. Returns None for any other call."""
    starts = [index for index, word in enumerate(call.words[:20], 1) if _PIP.fullmatch(posixpath.basename(word))]
    _, _, arguments = split_at_verb(call.words[starts[0] :] if starts else (), ("config",), _WITH_VALUE)
    match parse_arguments(arguments, _WITH_VALUE).operands:
        case ["set" | "unset", key, *value] if re.fullmatch(r"\w+\.[\w-]+", key):
            return package_files.with_pip_setting(
                read_file(package_files.USER_PIP_CONFIG), key, " ".join(value) or None
            )
    return None


# pip, and `uv pip`


def _pip_installs(words: Sequence[str], call: Call, read_file: ReadFile, *, is_uv: bool) -> list[Install]:
    options, verb, arguments = split_at_verb(words, ("install", "sync", "uninstall", "download"), _WITH_VALUE)
    given = parse_arguments([*options, *arguments], _WITH_VALUE)
    if verb == "uninstall":
        return [Install(TORCH, TORCH, None, is_forced=True, is_installed=False)] if TORCH in given.operands else []
    if verb == "sync":
        given = Arguments([*given.options, *(("-r", file) for file in given.operands)])
    return _PipCommand(given, call, read_file, is_uv).installs() if verb in ("install", "sync") else []


class _PipCommand:
    """One `pip install` or `uv pip install`, with its settings and all that its requirements files add."""

    def __init__(self, given: Arguments, call: Call, read_file: ReadFile, is_uv: bool) -> None:
        self._given, self._call, self._is_uv = given, call, is_uv
        self._folder = given.last("--directory")
        self._read_in_shell = read_file
        self._options = Arguments()
        self._requirements: list[tuple[str, str | None]] = []  # each with its file
        self._constraints: dict[str, NamedPackage] = {}
        self._overrides: dict[str, NamedPackage] = {}  # uv's, which take the place of a requirement
        self._has_unnamed = False  # it installs something whose requirements are not known here
        self._unreadable: str | None = None  # a file that may choose the build
        self._files_read: set[tuple[str, str]] = set()
        self._settings: Settings = {}

    def installs(self) -> list[Install]:
        try:
            self._settings = self._read_settings()
        except UnreadableError as error:
            self._unreadable = str(error)
        for option in ("constraint", "override"):
            for path in self._setting(option):
                self._read_requirements(path, option)
            for line in self._settings.get(f"{option}-dependencies", ()):
                self._read_limit(line, option)
        self._read_arguments(self._given, None)
        if self._is_on("dry-run") or self._given.has("-h", "--help"):
            return []
        named = [each for text, file in self._requirements for each in self._install(text, file)]
        judged = self._judged(_with_one_torch([each for each in named if not each.is_unjudged]))
        return judged + [each for each in named if each.is_unjudged]

    def _judged(self, found: list[Install]) -> list[Install]:
        """Returns these installs with what the options say, or else what the index or an unknown argument may bring."""
        index, extra_indexes = self._indexes
        if not found and self._has_unnamed and index and (software := software_of_index(index)):
            found = [Install(TORCH, index, software, doubt="the command names this index, and no package of it")]
        texts = (index or "", *extra_indexes, *(text for text, _ in self._requirements))
        unresolved = tuple(text for text in texts if "$" in text)
        if not found and unresolved:
            return [Install("", unresolved[0], None, unresolved=unresolved)]
        return [self._qualified(install, unresolved) for install in found]

    def _read_file(self, path: str) -> str | None:
        return self._read_in_shell(path if path.startswith("~") else posixpath.join(self._folder, path))

    # Its settings: an option, or else a variable such as PIP_INDEX_URL, or else a configuration file.

    def _read_settings(self) -> Settings:
        variables = self._call.variables
        if not self._is_uv:
            return package_files.pip_settings(variables, variables.get(ACTIVE, ""), self._read_file)
        if self._given.has("--no-config") or variables.get("UV_NO_CONFIG"):
            return {}
        named = self._given.last("--config-file") or variables.get("UV_CONFIG_FILE")
        return package_files.uv_settings(named, self._given.last("--project"), self._read_file)

    def _setting(self, name: str) -> list[str]:
        value = self._call.variables.get(f"{'UV' if self._is_uv else 'PIP'}_{name.upper().replace('-', '_')}")
        if value and not self._given.has("--isolated"):
            return [value] if "$" in value else value.split()
        return self._settings.get(name, [])

    def _values(self, name: str) -> list[str]:
        """Returns all that is said of a setting, the weightiest first."""
        own = self._options.values(f"--{name}", *_OTHER_SPELLINGS.get(name, ()))
        return [*(own if self._is_uv else reversed(own)), *self._setting(name)]

    def _is_on(self, name: str) -> bool:
        return any(value.lower() not in ("0", "false", "no", "off") for value in self._values(name)[:1])

    @cached_property
    def _indexes(self) -> tuple[str | None, tuple[str, ...]]:
        """Returns the index that is asked first, and those that compete with it. pip has no order, and uv has."""
        extra, links = self._values("extra-index-url"), self._values("find-links")
        if not self._is_uv:
            main = [*self._options.values("--index"), *self._values("index-url")]
            return next(iter(main), None), (*extra, *links)
        extra = self._values("index") + extra
        if "best-match" in "".join(self._values("index-strategy")[:1]):
            extra, links = [], [*extra, *links]
        ordered = [
            *self._values("torch-backend"),
            *(index for index in extra if software_of_index(index) or re.search(r"\$|/cpu/?$|//pypi\.org/", index)),
            *self._values("default-index"),
            *self._values("index-url"),
        ]
        return next(iter(ordered), None), tuple(links)

    # Its requirements

    def _read_arguments(self, given: Arguments, file: str | None) -> None:
        """Takes in the command's arguments, or a line of options in a requirements file."""
        self._options.options += given.options
        editable = given.values("--editable", "-e")
        self._has_unnamed |= bool(editable)
        self._requirements += [(text, file) for text in given.operands]
        for option in ("constraint", "override", "requirement"):
            for path in given.values(f"--{option}", *_OTHER_SPELLINGS[option]):
                self._read_requirements(posixpath.join(posixpath.dirname(file or ""), path), option)
        for text in (*given.operands, *editable):
            if project := _LOCAL_PROJECT.fullmatch(text):
                self._read_project(
                    posixpath.join(project[1], "pyproject.toml"), re.findall(r"[\w-]+", project[2] or "")
                )

    def _read_project(self, path: str, extras: Sequence[str]) -> None:
        path = posixpath.normpath(path)
        try:
            if not self._is_on("no-deps") and not (
                self._is_uv and package_files.has_torch_source(path, self._read_file)
            ):
                self._requirements += [
                    (text, path) for text in package_files.pinned_requirements(path, extras, self._read_file)
                ]
        except UnreadableError:
            self._has_unnamed = True

    def _read_requirements(self, path: str, option: str) -> None:
        """Takes in the file that is given to `--requirement`, `--constraint` or `--override`."""
        if path.endswith("pyproject.toml"):
            self._read_project(path, self._given.values("--extra"))
            return
        if (path, option) in self._files_read:
            return
        self._files_read.add((path, option))
        text = self._read_file(path) if len(self._files_read) <= _MOST_FILES else None
        if text is None or text == package_files.UNKNOWN_TEXT:
            self._has_unnamed = True
            return
        for typed in package_files.requirement_lines(text):
            line = re.sub(r"\$\{(\w+)\}", lambda name: self._call.variables.get(name[1], name[0]), typed)
            if line.startswith("-"):
                self._read_options(line, path)
            elif option == "requirement":
                self._requirements.append((line, path))
            else:
                self._read_limit(line, option)

    def _read_limit(self, line: str, option: str) -> None:
        package = parse_requirement(line)
        if package and package.is_for_linux and (package.version or option == "override"):
            (self._overrides if option == "override" else self._constraints)[package.name] = package

    def _read_options(self, line: str, path: str) -> None:
        try:
            self._read_arguments(parse_arguments(shlex.split(line), _WITH_VALUE), path)
        except ValueError:
            self._unreadable = path

    def _install(self, text: str, file: str | None) -> Iterator[Install]:
        package = parse_requirement(text)
        self._has_unnamed |= not package
        if not package or not package.is_for_linux:
            return
        package = self._overrides.get(package.name, package)
        file = file and posixpath.join(self._folder, file)
        condition = package.condition
        if package.location:
            software = software_of_wheel_file(package.location)
            is_unknown = not software and "cpu" not in package.typed
            typed = posixpath.basename(package.typed)
            install = Install(package.name, typed, software, is_forced=True, is_unknown=is_unknown)
        else:
            version, constraint = package.version, self._constraints.get(package.name)
            if constraint and (not version or version.endswith(".*")):
                version, condition = constraint.version, condition or constraint.condition
            index, extra = self._indexes
            software = software_of_wheel(package.name, version, extras=package.extras, index=index, extra_indexes=extra)
            is_unknown = package.has_unknown_version and not (software and software.release)
            install = Install(package.name, package.typed, software, version, is_unknown=is_unknown)
        leaves_torch_alone = package.name != TORCH and brings_torch(package.name) and self._is_on("no-deps")
        if package.name == TORCH or (software and not leaves_torch_alone):
            yield replace(install, doubt=f"it is installed only where {condition}" if condition else None, file=file)
        elif is_accelerator_package(package.name) and not re.search(r"\bcpu\b", f"{self._indexes} {package.typed}"):
            yield Install(package.name, package.typed, None, is_unjudged=True, file=file)

    def _qualified(self, install: Install, unresolved: tuple[str, ...]) -> Install:
        """Adds what the options say. An argument that cannot be told may be an index, which decides the build."""
        index, extra_indexes = self._indexes
        is_torch = brings_torch(install.package)
        is_companion = is_torch and install.package != TORCH
        # Nothing chooses its build: neither an index of its own, nor a local version, nor a wheel's file.
        is_open = (not index or _is_pypi(index)) and "+" not in install.typed and ".whl" not in install.typed
        may_be_index = any(text.startswith("$") or text in (index, *extra_indexes) for text in unresolved)
        is_unknown = install.is_unknown or (is_open and (may_be_index or self._is_on("no-index")))
        is_unknown |= is_open and is_torch and any(map(_may_hold_any_torch, extra_indexes))
        is_unknown |= not install.software and bool(index) and not re.search(r"\bcpu\b", f"{index} {install.typed}")
        software = None if is_unknown else install.software
        series = f"{software.torch}.*" if software and software.torch else None
        return replace(
            install,
            doubt=install.doubt or self._doubt(is_open_torch=is_open and is_torch),
            package=TORCH if is_torch else install.package,
            software=software,
            version=series if is_companion else install.version,
            is_forced=install.is_forced or (not is_companion and self._is_forced(install.package)),
            is_default_build=is_torch and is_open and not any(map(software_of_index, extra_indexes)),
            is_unpinned=is_torch and is_open and bool(software) and not install.version,
            is_unknown=is_unknown,
            follows_host=index == "auto",
            unresolved=unresolved,
        )

    def _is_forced(self, package: str) -> bool:
        named = (*self._values("reinstall-package"), *self._values("upgrade-package"))
        return package in named or any(map(self._is_on, _FORCING))

    def _doubt(self, *, is_open_torch: bool) -> str | None:
        index, _ = self._indexes
        if self._values("target"):
            return "it is installed into a folder of its own"
        if self._values("excludes"):
            return "its --excludes may leave it out"
        if not is_open_torch:
            return None
        if not all(map(names_build, self._values("find-links"))):
            return "its --find-links may hold another build"
        if index and not re.search("pypi|mirror", index, re.IGNORECASE):
            return "its index may hold another build"
        if not index and UNSEEN_VARIABLES in self._call.variables:
            return "variables that could not be read may name another index"
        return f"{self._unreadable} could not be read, and may name another index" if self._unreadable else None


def _with_one_torch(found: Sequence[Install]) -> list[Install]:
    """Keeps, of those that bring torch, the one that decides which is installed: a pinned one, and torch first."""
    family = [install for install in found if brings_torch(install.package)]
    family.sort(key=lambda one: (not (one.version or one.is_unknown or one.is_forced), one.package != TORCH))
    # Where that one depends on a marker, the lines for the other cases count too.
    others = [each for each in family[1:] if family[0].doubt and each.package == family[0].package]
    return [*family[:1], *others, *(install for install in found if not brings_torch(install.package))]


def _may_hold_any_torch(index: str) -> bool:
    """Says whether this is a page of torch's or a vendor's that names no build. Its local versions outrank PyPI's."""
    is_torchs = re.search(r"pytorch|/torch(?:_\w+\.html|/|$)", index) or software_of_index(index)
    return bool(is_torchs) and not names_build(index)


def _is_pypi(index: str) -> bool:
    """Says whether an index is PyPI or a mirror of it."""
    return software_of_wheel(TORCH, index=index) == software_of_wheel(TORCH)


# uv's projects


def _uv_installs(words: Sequence[str], call: Call, read_file: ReadFile) -> list[Install]:
    options, verb, arguments = split_at_verb(words, ("pip", "sync", "add", "run", "tool"), _WITH_VALUE)
    if verb == "pip":
        return _pip_installs([*options, *arguments], call, read_file, is_uv=True)
    given = parse_arguments([*options, *arguments], _WITH_VALUE, until_operand=verb == "run")
    if verb == "sync":
        return list(_locked(given, read_file))
    if verb == "add":
        return _added_by_uv(given, call, read_file)
    if verb != "run":
        return []
    own = installs_of(replace(call, words=given.operands), read_file) if given.operands else []
    return own or _added_for_run(given, call, read_file) or _synced_by_run(given, call, read_file)


def _project_file(given: Arguments, name: str) -> str:
    return posixpath.join(given.last("--directory"), given.last("--project"), name)


def _locked(given: Arguments, read_file: ReadFile) -> Iterator[Install]:
    """Yields each build of torch in uv's lock file, which has all that any platform, extra or group can ask for."""
    path = _project_file(given, "uv.lock")
    try:
        builds = list(package_files.locked_torches(path, read_file))
    except UnreadableError:
        yield Install(TORCH, path, None, is_unknown=True, doubt=f"{path} could not be read", file=path)
        return
    is_chosen = len(builds) > 1 or any(re.match("--(?:only|no-install|package)", name) for name, _ in given.options)
    for version, index in builds:
        software = software_of_wheel(TORCH, version, index=None if "//pypi." in index else index)
        doubt = "which build of uv.lock the command takes was not worked out" if is_chosen else None
        yield Install(TORCH, f"torch=={version}", software, version, is_forced=not doubt, doubt=doubt, file=path)


def _added_by_uv(given: Arguments, call: Call, read_file: ReadFile) -> list[Install]:
    """Returns what `uv pip install` would, but a project's source for torch counts, and a backend does not."""
    without_backend = replace(call, variables={**call.variables, "UV_TORCH_BACKEND": " "})
    installs = _PipCommand(given, without_backend, read_file, is_uv=True).installs()
    try:
        has_source = package_files.has_torch_source(_project_file(given, "pyproject.toml"), read_file)
    except UnreadableError:
        has_source = True
    return [
        replace(each, software=None, is_unknown=True, is_unpinned=False)
        if has_source and each.is_default_build
        else each
        for each in installs
    ]


def _added_for_run(given: Arguments, call: Call, read_file: ReadFile) -> list[Install]:
    """Returns what the `--with` options of `uv run` put over the project's environment, for that one command."""
    if not given.has("--with", "--with-requirements"):
        return []
    added = [text for value in given.values("--with") for text in re.split(r",(?=[A-Za-z])(?![^[]{0,200}\])", value)]
    installs = _added_by_uv(Arguments(given.options, added), call, read_file)
    return [replace(each, environment=f"uv run --with {each.typed}") for each in installs]


def _synced_by_run(given: Arguments, call: Call, read_file: ReadFile) -> list[Install]:
    """Returns what `uv run` may first install of the project's lock file."""
    if given.has("--no-sync", "--no-project", "--script") or call.variables.get("UV_NO_SYNC"):
        return []
    doubt = "`uv run` installs it only if the project needs it without extras"
    return [replace(each, is_forced=False, doubt=doubt) for each in _locked(given, read_file)]


# conda, and other programs


def _conda_installs(words: Sequence[str], call: Call, read_file: ReadFile) -> Iterator[Install]:
    given = parse_arguments(words, _CONDA_WITH_VALUE)
    if given.has("--dry-run"):
        return
    specs: list[tuple[str, str | None]] = [(spec, None) for spec in given.operands]
    for path in given.values("-f", "--file"):
        own, wheels = package_files.conda_requirements(path, read_file(path) or "")
        specs += [(spec, path) for spec in own]
        yield from _PipCommand(Arguments([("-r", path)]), call, {path: "\n".join(wheels)}.get, is_uv=False).installs()
    for spec, file in specs:
        if "$" in spec:
            yield Install("", spec, None, unresolved=(spec,))
        elif software := software_of_conda(spec):
            name = re.split(r"[ =<>]", spec.rpartition(":")[2])[0]
            yield Install(TORCH if name.startswith("pytorch") else name, spec, software, is_forced=True, file=file)


def _handed_over(words: Sequence[str]) -> Iterator[Install]:
    """Yields a wheel of torch that is given to a script that cannot be read, such as another repository's."""
    if not any(word.endswith((".sh", ".py")) for word in words[:2]):
        return
    for location in (word.rpartition("=")[2] for word in words[1:] if word.endswith(".whl")):
        name = unquote(posixpath.basename(location))
        if name.startswith(f"{TORCH}-") and (software := software_of_wheel_file(location)):
            yield Install(TORCH, name, software, doubt="it is given to a script that was not seen to install it")
