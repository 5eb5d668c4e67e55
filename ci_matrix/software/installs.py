"""The accelerator packages that a pip, uv or conda command installs, read from its arguments."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Iterator, Mapping, Sequence
from urllib.parse import unquote

from ci_matrix.software.installer_files import (
    ReadFile,
    has_torch_source,
    pinned_requirements,
    pip_settings,
    uv_settings,
)
from ci_matrix.software.shell_words import fill_variables
from ci_matrix.software.virtual_environments import CONDA
from ci_matrix.software.wheels import (
    TORCH,
    TORCH_FAMILY,
    names_build,
    normalise_name,
    software_of_conda,
    software_of_index,
    software_of_wheel,
    software_of_wheel_file,
)
from ci_matrix.vendors.model import Software

_PIP = re.compile(r"(?:-m)?pip[\d.]*")
_REQUIREMENT = re.compile(r"([A-Za-z0-9][\w.-]{0,99}) *(?:\[([^\]]{0,200})\])? *((?:[<>=!~@][^;]*)?)(?:;(.*))?")
_SYSTEM_MARKER = re.compile(
    r"(?:sys_platform|platform_system) *([=!])= *['\"](linux|darwin|win\w+)['\"]", re.IGNORECASE
)
_LOCKED_TORCH = re.compile(r'(?m)^name = "torch"\nversion = "([^"\n]+)"\nsource = \{ registry = "([^"\n]+)"')
_SHORT_OPTIONS = {"-i": "--index-url", "-f": "--find-links", "-r": "--requirement", "-c": "--constraint"}
_OPTIONS_WITH_VALUE = re.compile(
    r"-[Cept]|--(?:(?:extra-)?index-url|(?:default-)?index|find-links|requirements?|constraints?|overrides?|editable"
    r"|torch-backend|index-strategy|cache-dir|target|prefix|root|python|timeout|retries|trusted-host|proxy|extra|group"
    r"|(?:no|only)-binary|config-settings?|progress-bar|platform|upgrade-strategy|prerelease|link-mode|exclude-newer"
    r"|with(?:-requirements|-editable)?|optional|package|project|directory|env-file)"
)
_JOINED_OPTIONS = re.compile(r"-([UIqv]{0,5})([rcife]?)=?(.*)")
_LOCAL_PROJECT = re.compile(r"(\.|\.{0,2}/[\w./-]{0,200})(?:\[([^\]]{0,200})\])?")
_FORCES = ("--force-reinstall", "--reinstall", "--ignore-installed", "-I", "--upgrade", "-U")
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
    is_installed: bool = True  # False for a removal
    doubt: str | None = None  # why it may not be what runs
    unresolved: tuple[str, ...] = ()  # arguments and conditions that only the run can tell
    file: str | None = None  # where it is written, if not in the step itself
    environment: str = ""  # the virtual environment that it goes into


TESTS_RUN = Install("", "tests", None)  # among a job's installs, it marks where its tests run


def installs_of(words: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> list[Install]:
    """The tool may stand behind a wrapper, such as `sudo`, `retry 3` or `python -m`."""
    tools = [posixpath.basename(word) for word in words]
    for index, tool in enumerate(tools):
        verb, arguments = _verb(words[index + 1 :]) if tool in (*CONDA, "uv") or _PIP.fullmatch(tool) else ("", ())
        if _PIP.fullmatch(tool) and verb in ("install", "sync"):
            is_uv = "uv" in tools[:index]
            settings = uv_settings(read_file) if is_uv else pip_settings(variables, read_file)
            return _PipCommand(is_uv, {**settings, **variables}, read_file).installs(arguments)
        if _PIP.fullmatch(tool) and verb == "uninstall":
            return [Install(TORCH, TORCH, None, is_forced=True, is_installed=False)] if TORCH in arguments else []
        if tool == "uv" and verb == "sync":
            return list(_locked(read_file("uv.lock") or "", arguments))
        if tool in CONDA and verb in ("install", "create", "env", "update"):
            return list(_conda_installs(arguments, variables, read_file))
        if tool == "uv" and verb == "add":
            return _added_by_uv(arguments, variables, read_file)
        if tool == "uv" and verb == "run":
            own = installs_of(arguments, variables, read_file) or _added_for_run(arguments, variables, read_file)
            return own or _synced_by_run(arguments, variables, read_file)
    return list(_handed_over(words))


def pip_setting(words: Sequence[str]) -> dict[str, str]:
    """The variable that has the effect of a `pip config set`."""
    match = re.search(r"\bpip[\d.]* config (?:--\w+ )?set (?:--\w+ )?\w+\.([\w-]+) (.+)", " ".join(words[:10]))
    return {f"PIP_{match[1].upper().replace('-', '_')}": match[2]} if match else {}


def _verb(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    index = next((index for index, word in enumerate(words) if not word.startswith("-")), None)
    return ("", ()) if index is None else (words[index], words[index + 1 :])


@dataclass
class _PipCommand:
    is_uv: bool
    variables: Mapping[str, str]
    read_file: ReadFile
    options: dict[str, list[str]] = field(default_factory=dict)
    requirements: list[tuple[str, str | None]] = field(default_factory=list)  # each with its file
    projects_requirements: list[tuple[str, str | None]] = field(default_factory=list)
    constraints: dict[str, tuple[str, str]] = field(default_factory=dict)  # a version, and its open condition
    has_unnamed: bool = False  # it installs something whose requirements are not known here
    files_read: int = 0

    def installs(self, arguments: Sequence[str]) -> list[Install]:
        names = ("UV_CONSTRAINT", "UV_OVERRIDE") if self.is_uv else ("PIP_CONSTRAINT",)
        constraints = [f"--constraint={path}" for name in names for path in self._values("", name)]
        self._read([*constraints, *arguments], None)
        if "--dry-run" in self.options:
            return []
        self.requirements += self.projects_requirements if "--no-deps" not in self.options else []
        found = [install for text, file in self.requirements for install in self._install(text, file)]
        # One of torch's family decides which torch is installed: a pinned one, and torch itself before the others.
        family = [install for install in found if install.package in TORCH_FAMILY]
        family.sort(key=lambda one: (not (one.version or one.is_unknown or one.is_forced), one.package != TORCH))
        # Where that one depends on a marker, the lines for the other cases count too.
        others = [each for each in family[1:] if family[0].doubt and each.package == family[0].package]
        found = [*family[:1], *others, *(install for install in found if install not in family)]
        index = self._indexes[0]
        if not found and self.has_unnamed and index and (software := software_of_index(index)):
            found = [Install(TORCH, index, software, doubt="the command names this index, and no package of it")]
        unresolved = tuple(text for text in (*self._all_indexes(), *(r for r, _ in self.requirements)) if "$" in text)
        if not found and unresolved:
            return [Install("", unresolved[0], None, unresolved=unresolved)]
        return [self._qualified(install, unresolved) for install in found]

    def _read(self, arguments: Sequence[str], file: str | None) -> None:
        words = (part for word in arguments for part in _apart(word))
        for word in words:
            name, has_value, value = word.partition("=")
            name = _SHORT_OPTIONS.get(name, name)
            if not word.startswith("-"):
                self.requirements.append((word, file))
                self._read_project(word)
                continue
            value = next(words, "") if not has_value and _OPTIONS_WITH_VALUE.fullmatch(name) else value
            self.options.setdefault(name, []).append(value)
            if name in ("-e", "--editable"):
                self.has_unnamed = True
                self._read_project(value)
            if name.startswith(("--requirement", "--constraint", "--override")):
                self._read_file(posixpath.join(posixpath.dirname(file or ""), value), name.startswith("--req"))

    def _read_project(self, argument: str) -> None:
        if match := _LOCAL_PROJECT.fullmatch(argument):
            path = posixpath.normpath(posixpath.join(match[1], "pyproject.toml"))
            text, extras = self.read_file(path) or "", re.findall(r"[\w-]+", match[2] or "")
            if not (self.is_uv and has_torch_source(text)):
                self.projects_requirements += [(each, path) for each in pinned_requirements(text, extras)]

    def _read_file(self, path: str, is_required: bool) -> None:
        self.files_read += 1
        text = self.read_file(path) if self.files_read <= _MOST_FILES else None
        self.has_unnamed |= text is None
        for line in (text or "").replace("\\\n", " ").splitlines():
            line = fill_variables(re.split(r"(?:^|\s)(?:#|--hash)", line[:2000])[0].strip(), self.variables)
            if line.startswith("-"):
                self._read(line.split(), path)
            elif is_required and line:
                self.requirements.append((line, path))
            elif match := _REQUIREMENT.fullmatch(line):
                version, condition = _pin(match[3]), _open_condition(match[4])
                if version and condition is not None:
                    self.constraints[normalise_name(match[1])] = (version, condition)

    def _install(self, text: str, file: str | None) -> Iterator[Install]:
        text, _, marker = (part.strip() for part in text.partition(";"))
        match, condition = _REQUIREMENT.fullmatch(text), _open_condition(marker)
        if condition is None:
            return
        if ".whl" in text or (match and match[3].startswith("@")):
            name = match[1] if match and match[3].startswith("@") else posixpath.basename(text)
            name, software = normalise_name(re.split(r"-[\d*$]|\*", name)[0]), software_of_wheel_file(text.split()[-1])
            if software or name == TORCH:
                yield Install(
                    name,
                    posixpath.basename(text),
                    software,
                    is_forced=True,
                    is_unknown=not software and "cpu" not in text,
                    doubt=_only_where(condition),
                    file=file,
                )
        elif match:
            name = normalise_name(match[1])
            version = _pin(match[3])
            if not version and name in self.constraints:
                version, condition = self.constraints[name][0], condition or self.constraints[name][1]
            index, extra_indexes = self._indexes
            extras = tuple(re.findall(r"[\w-]+", match[2] or ""))
            software = software_of_wheel(name, version, extras=extras, index=index, extra_indexes=extra_indexes)
            is_unknown = "$" in match[3] and not (software and software.release)  # only the run can tell the pin
            doubt = _only_where(condition)
            if software or name == TORCH:
                yield Install(name, text, software, version, is_unknown=is_unknown, doubt=doubt, file=file)
        else:
            self.has_unnamed = True

    def _qualified(self, install: Install, unresolved: tuple[str, ...]) -> Install:
        """Adds what the options say. An argument that cannot be told may be an index, which decides the build."""
        index, extra_indexes = self._indexes
        is_torch, is_companion = install.package in TORCH_FAMILY, install.package in TORCH_FAMILY[1:]
        is_open = not (index and not _is_pypi(index)) and "+" not in install.typed and ".whl" not in install.typed
        may_be_index = any(text.startswith("$") or text in self._all_indexes() for text in unresolved)
        is_unknown = install.is_unknown or (is_open and (may_be_index or "--no-index" in self.options))
        is_unknown |= is_open and is_torch and any(map(_may_hold_any_torch, extra_indexes))
        is_unknown |= not install.software and bool(index) and not re.search(r"\bcpu\b", f"{index} {install.typed}")
        software = None if is_unknown else install.software
        series = f"{software.torch}.*" if software and software.torch else None
        has_links = is_open and is_torch and not all(map(names_build, self._values("--find-links", "PIP_FIND_LINKS")))
        is_own_index = is_open and is_torch and index and not re.search("pypi|mirror", index, re.IGNORECASE)
        rival = "its --find-links" if has_links else "its index" if is_own_index else None
        aside = "it is installed into a folder of its own" if {"--target", "-t"} & set(self.options) else None
        return replace(
            install,
            doubt=install.doubt or aside or (rival and f"{rival} may hold another build"),
            package=TORCH if is_torch else install.package,
            software=software,
            version=series if is_companion else install.version,
            is_forced=install.is_forced or (not is_companion and any(option in self.options for option in _FORCES)),
            is_default_build=is_torch and is_open and not any(map(software_of_index, extra_indexes)),
            is_unpinned=is_torch and is_open and bool(software) and not install.version,
            is_unknown=is_unknown,
            unresolved=unresolved,
        )

    @cached_property
    def _indexes(self) -> tuple[str | None, tuple[str, ...]]:
        """The index that is asked first, and those that compete with it. pip has no order, and uv has."""
        if not self.is_uv:
            main = self._values("--index-url", "PIP_INDEX_URL")
            extra = self._values("--extra-index-url", "PIP_EXTRA_INDEX_URL")
            return next(reversed(main), None), (*extra, *self._values("--find-links", "PIP_FIND_LINKS"))
        extra = self._values("--index", "UV_INDEX") + self._values("--extra-index-url", "UV_EXTRA_INDEX_URL")
        links = self._values("--find-links", "UV_FIND_LINKS")
        if "best-match" in "".join(self._values("--index-strategy", "UV_INDEX_STRATEGY")):
            extra, links = [], [*extra, *links]
        ordered = [
            *self._values("--torch-backend", "UV_TORCH_BACKEND"),
            *(index for index in extra if software_of_index(index) or re.search(r"\$|/cpu/?$", index)),
            *self._values("--default-index", "UV_DEFAULT_INDEX"),
            *self._values("--index-url", "UV_INDEX_URL"),
        ]
        return next(iter(ordered), None), tuple(links)

    def _all_indexes(self) -> tuple[str, ...]:
        index, extra = self._indexes
        return (index, *extra) if index else extra

    def _values(self, option: str, variable: str) -> list[str]:
        value = self.variables.get(variable, "")
        return self.options.get(option) or ([value] if "$" in value else value.split())


def _open_condition(marker: str | None) -> str | None:
    """What is left of a requirement's marker on Linux: "" where it surely holds, and None where it surely does not."""
    marker = (marker or "").strip()
    left = []
    for clause in [marker] if " or " in marker else marker.split(" and "):
        system = _SYSTEM_MARKER.fullmatch(clause.strip())
        if not system:
            left.append(clause)
        elif (system[1] == "=") != (system[2].lower() == "linux"):
            return None
    return " and ".join(left)


def _only_where(condition: str) -> str | None:
    return f"it is installed only where {condition}" if condition else None


def _apart(word: str) -> list[str]:
    """Short options can be joined to each other and to their value, as in `-Ur` and `-rfile`."""
    match = _JOINED_OPTIONS.fullmatch(word)
    if not match or not (match[2] or (match[1] and not match[3])):
        return [word]
    return [*(f"-{letter}" for letter in match[1] + match[2]), *filter(None, [match[3]])]


def _may_hold_any_torch(index: str) -> bool:
    """A page of torch's or of a vendor's wheels that names no build. Its local versions outrank PyPI's."""
    is_torchs = re.search(r"pytorch|/torch(?:_\w+\.html|/|$)", index) or software_of_index(index)
    return bool(is_torchs) and not names_build(index)


def _is_pypi(index: str) -> bool:
    """A mirror counts too."""
    return software_of_wheel(TORCH, index=index) == software_of_wheel(TORCH)


def _pin(specifier: str) -> str | None:
    """The version that a specifier fixes, or the newest series that its upper bound allows."""
    if exact := re.fullmatch(r"===? *(\d[\w.*+-]*) *|~= *(\d+\.\d+)\.\d+ *", specifier):
        return exact[1] or f"{exact[2]}.*"
    bound = re.search(r"<(=?) *(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", specifier)
    minor = int(bound[3]) - (not bound[1] and not int(bound[4] or 0)) if bound else -1
    return f"{bound[2]}.{minor}.*" if bound and minor >= 0 else None


def _locked(lock: str, arguments: Sequence[str]) -> Iterator[Install]:
    """uv's lock file has each build of torch that any platform, extra or group can ask for."""
    builds = _LOCKED_TORCH.findall(lock)
    is_chosen = len(builds) > 1 or any(re.match(r"--(?:only|no-install|package|project|dir)", a) for a in arguments)
    for version, index in builds:
        software = software_of_wheel(TORCH, version, index=None if "//pypi." in index else index)
        doubt = "which build of uv.lock the command takes was not worked out" if is_chosen else None
        yield Install(TORCH, f"torch=={version}", software, version, not doubt, doubt=doubt, file="uv.lock")


def _added_by_uv(arguments: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> list[Install]:
    """As `uv pip install` would, but that a project's source for torch counts, and the choice of a backend does not."""
    settings = {**uv_settings(read_file), **variables, "UV_TORCH_BACKEND": ""}
    installs = _PipCommand(True, settings, read_file).installs(arguments)
    has_source = has_torch_source(read_file("pyproject.toml") or "")
    return [
        replace(each, software=None, is_unknown=True, is_unpinned=False)
        if has_source and each.is_default_build
        else each
        for each in installs
    ]


def _added_for_run(arguments: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> list[Install]:
    """What the `--with` options of `uv run` put over the project's environment, for that one command."""
    added: list[str] = []
    words = iter(arguments)
    for word in takewhile(lambda word: word.startswith("-"), words):
        name, has_value, value = word.partition("=")
        value = (
            next(words, "")
            if not has_value and _OPTIONS_WITH_VALUE.fullmatch(_SHORT_OPTIONS.get(name, name))
            else value
        )
        if name == "--with":
            added += re.split(r",(?=[A-Za-z])(?![^[]{0,200}\])", value)
        else:
            added.append(f"{'-r' if name == '--with-requirements' else name}={value}")
    installs = _added_by_uv(added, variables, read_file) if "--with" in " ".join(arguments) else []
    return [replace(each, environment=f"uv run --with {each.typed}") for each in installs]


def _handed_over(words: Sequence[str]) -> Iterator[Install]:
    """A script that cannot be read, such as another repository's, may be told which wheel of torch to install."""
    is_script = any(word.endswith((".sh", ".py")) for word in words[:2])
    for location in (word.rpartition("=")[2] for word in words[1:] if is_script and word.endswith(".whl")):
        name = unquote(posixpath.basename(location))
        if name.startswith(f"{TORCH}-") and (software := software_of_wheel_file(location)):
            yield Install(TORCH, name, software, doubt="it is given to a script that was not seen to install it")


def _synced_by_run(arguments: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> list[Install]:
    """`uv run` first installs what the project needs of its lock file, which may leave torch out."""
    if {"--no-sync", "--no-project", "--script"} & set(arguments) or variables.get("UV_NO_SYNC"):
        return []
    doubt = "`uv run` installs it only if the project needs it without extras"
    return [replace(each, is_forced=False, doubt=doubt) for each in _locked(read_file("uv.lock") or "", ())]


def _conda_installs(arguments: Sequence[str], variables: Mapping[str, str], read_file: ReadFile) -> Iterator[Install]:
    specs: list[tuple[str, str | None]] = []
    for before, word in zip(["", *arguments], arguments):
        if before in ("-f", "--file"):
            own, _, pip = re.sub(r"(?m)\s#.*", "", read_file(word) or "").partition("- pip:")
            specs += [(line.strip(" -\"'"), word) for line in own.splitlines()]
            wheels = "\n".join(line.strip()[1:].strip(" \"'") for line in pip.splitlines() if "- " in line)
            yield from installs_of(["pip", "install", "-r", word], variables, {word: wheels}.get)
        elif before not in ("-n", "--name", "-p", "--prefix", "-c", "--channel"):
            specs.append((word, None))
    for spec, file in specs:
        if "$" in spec:
            yield Install("", spec, None, unresolved=(spec,))
        elif software := software_of_conda(spec):
            name = re.split(r"[ =<>]", spec.rpartition(":")[2])[0]
            yield Install(TORCH if name.startswith("pytorch") else name, spec, software, is_forced=True, file=file)
