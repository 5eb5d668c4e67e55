"""Reads a job's log for its host and its software, in one pass and in bounded memory.

The host comes from preflight's line or a vendor's tool, images from the runner and Docker, and wheels from what pip, uv
and conda say that they have installed. What the runner only echoes, such as a script, does not count.
"""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator

from ci_matrix.agent.workflow_commands import HOST_LINE
from ci_matrix.core.escape import strip_ansi
from ci_matrix.core.findings import Verdict
from ci_matrix.core.serialization import deserialize
from ci_matrix.diagnosis.logs.first_cause import judge_log
from ci_matrix.diagnosis.logs.windows import unstamped
from ci_matrix.project.observed import Origin, SeenSoftware
from ci_matrix.sync.sighting import (
    VERSION,
    Sighting,
    checked_host,
    host_differences,
    merged_host,
    seen_images,
    seen_toolkit,
    seen_wheels,
)
from ci_matrix.vendors.model import Host, Reading, Software
from ci_matrix.vendors.registry import VENDORS, kind_hinted, parse_output, software_of_image, stated_software
from ci_matrix.vendors.wheels import TORCH, listed_wheels, normalise_name, software_of_conda
from ci_matrix.workflows.scripts.calls import Call
from ci_matrix.workflows.scripts.docker import DockerRun, docker_commands

_LONGEST_LINE = 200_000  # bytes; pip names all that it has installed on one
_LONGEST_ECHO = 3000  # lines
_MOST_COMPLAINTS = 200  # lines
_MOST_NAMES = 5000  # of packages, or of images

_ECHO_STARTS = ("##[group]Run ", "##[group] Inputs")
_ECHO_PARTS = ("shell: ", "with:", "env:")


def read_log(chunks: Iterable[bytes]) -> Sighting:
    """Returns what a log tells."""
    tools, images, packages = _ToolOutput(), _Images(), _Packages()
    about_drivers: deque[str] = deque(maxlen=_MOST_COMPLAINTS)
    for line in _without_echoes(_lines(chunks)):
        tools.read(line)
        images.read(line)
        packages.read(line)
        if _BUILD_STEP.match(line):
            tools.has_listed_since_build = False
        if " driver " in line or "compatibility" in line:
            about_drivers.append(line[:1000])
    host, doubts = tools.host()
    # An image is taken to be one that the job runs, and not only pushes, if it looks at a device after building it.
    wheels = packages.wheels(with_built=bool(host) and tools.has_listed_since_build)
    is_refused = judge_log(["\n".join(about_drivers).encode()], failed=True).verdict is Verdict.MISMATCH
    software = [*images.seen(tools.installed), *seen_wheels(wheels)]
    return Sighting(
        host, tuple(software or seen_toolkit(tools.installed)), tuple(doubts), is_refused, packages.has_torch
    )


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yields each line as a terminal would have left it, without GitHub's time stamp."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest[:_LONGEST_LINE] + chunk).split(b"\n")
        yield from map(_as_text, whole)
    yield _as_text(rest)


def _as_text(line: bytes) -> str:
    return strip_ansi(unstamped(line[:_LONGEST_LINE]).decode(errors="replace")).rstrip().rpartition("\r")[2]


def _without_echoes(lines: Iterable[str]) -> Iterator[str]:
    """Leaves out the runner's echo of each step's script and inputs. A step's own group may have a like title."""
    held: list[str] = []
    for line in lines:
        if held and line.startswith("##[endgroup]"):
            is_echo = held[0] == _ECHO_STARTS[1] or any(each.startswith(_ECHO_PARTS) for each in held)
            yield from held[:1] if is_echo else held
            held = []
        elif len(held) == _LONGEST_ECHO:
            yield from (*held, line)
            held = []
        elif held or line.startswith(_ECHO_STARTS):
            held.append(line[:10_000])
        else:
            yield line
    yield from held


# The host

# A tool's output is looked for at the start of each step, and around these words.
_TOOLS_WORDS = re.compile(r"smi\b|driver|kmd|firmware|vbios|amdgpu|nvrm|(?:device|market).name|(?:nvidia|tesla) |\bhl-")
_BANNER = re.compile(r"\| *\w+-smi ")  # opens the table of any vendor's tool
_LINES_BEFORE, _LINES_AFTER, _LONGEST_EXCERPT = 30, 150, 5000
_MOST_PARSED = 8_000_000  # characters; a tool that runs in a loop says nothing new


class _ToolOutput:
    """Gives the vendors' parsers the stretches of a log that may be their tools' output, one at a time."""

    def __init__(self) -> None:
        self.installed: Software | None = None  # as preflight found it
        self.has_listed_since_build = False
        self._preflight: Host | None = None
        self._step = ""  # the title of the one that is being read
        self._readings: list[Reading] = []
        self._before: deque[str] = deque(maxlen=_LINES_BEFORE)
        self._excerpt: list[str] = []
        self._lines_wanted, self._allowance = 0, _MOST_PARSED

    def read(self, line: str) -> None:
        if line.startswith(HOST_LINE):
            self._read_preflight(line.removeprefix(HOST_LINE))
            return
        lowered = line[:2000].lower()
        is_new_step = line.startswith(_ECHO_STARTS)
        is_banner = bool(_BANNER.match(lowered))
        self.has_listed_since_build |= is_banner
        if is_new_step or is_banner or len(self._excerpt) > _LONGEST_EXCERPT:
            self._parse()
        if self._allowance > 0 and (is_new_step or _TOOLS_WORDS.search(lowered)):
            self._lines_wanted = _LINES_AFTER
        if is_new_step:  # its title quotes its script
            self._before.clear()
            self._step = line
            return
        if not self._lines_wanted:
            self._before.append(line[:1000])
            return
        self._excerpt += [*self._before, line]
        self._before.clear()
        self._allowance -= len(line) + 100
        self._lines_wanted -= 1
        if not self._lines_wanted or self._allowance <= 0:
            self._parse()

    def _parse(self) -> None:
        text = "\n".join(self._excerpt)
        reading = parse_output(text, "") if text else None
        if reading and (reading.host.model or _is_vendors_version(reading.host, f"{self._step}\n{text}")):
            self._readings.append(reading)
        self._excerpt, self._lines_wanted = [], 0

    def _read_preflight(self, text: str) -> None:
        with contextlib.suppress(ValueError, RecursionError):
            facts = json.loads(text)
            self._preflight, self.installed = deserialize(Host, facts), stated_software(facts.get("software"))

    def host(self) -> tuple[Host | None, list[str]]:
        """Returns the host on which all that was printed agrees, with the doubts about it."""
        self._parse()
        if self._preflight:
            return checked_host(self._preflight)
        with_devices = {each.host.kind for each in self._readings if each.devices}
        readings = [each for each in self._readings if each.host.kind in with_devices or not with_devices]
        if any(each.is_faulty and each.devices for each in readings[:1]):
            return None, ["the vendor's tool shows a fault"]
        if not readings:
            return None, []
        merged = readings[0].host
        for host in dict.fromkeys(each.host for each in readings):
            if drift := host_differences(merged, host):
                return None, [f"it shows hosts that differ in their {drift[0].subject}"]
            merged = merged_host([merged, host])
        return checked_host(merged)


def _is_vendors_version(host: Host, text: str) -> bool:
    """Says whether a version with no device beside it is the vendor's. Any program may print a `Driver Version`."""
    hints = VENDORS[host.kind].rules.hints
    return bool(host.has_versions and re.search(f"{hints['command']}|{hints['label']}", text, re.IGNORECASE))


# Images

_JOB_CONTAINER = "##[group]Starting job container"
_RUNNERS_PULL = re.compile(r"##\[command\]\S*docker(?: --config \S+)? pull (\S+)")
_RUNNERS_CREATE = re.compile(r'##\[command\]\S*docker create .* --entrypoint "tail" (\S+) "-f" "/dev/null"')
# A command as make or `set -x` prints it.
_RUN = re.compile(r"(?:\+{1,9} )?(?:sudo )?\S{0,40}(?:docker|podman) (?:container )?run ")
_PULLED = re.compile(r"Status: (?:Downloaded newer image|Image is up to date) for (\S+)")
_PULLED_TO_RUN = re.compile(r"Unable to find image '(\S+)' locally")
_LONGEST_COMMAND = 20_000


class _Images:
    """Gathers the job's container, and the accelerator images that its steps start or pull."""

    def __init__(self) -> None:
        self._found: dict[Origin, set[str]] = {origin: set() for origin in Origin}
        self._group = ""
        self._command = ""  # so far, of one that goes on in the next line

    def read(self, line: str) -> None:
        if line.startswith("##["):
            self._read_runners(line)
        elif self._command or _RUN.match(line):
            self._command += " " + line.removesuffix("\\")
            if not line.endswith("\\") or len(self._command) > _LONGEST_COMMAND:
                self._read_command(self._command[:_LONGEST_COMMAND])
                self._command = ""
        elif pulled := _PULLED_TO_RUN.fullmatch(line):
            self._add(Origin.IMAGE, pulled[1])
        elif (pulled := _PULLED.fullmatch(line)) and not self._group.startswith("##[group]Starting "):
            self._add(Origin.PULLED_IMAGE, pulled[1])

    def _read_runners(self, line: str) -> None:
        if line.startswith(("##[group]", "##[endgroup]")):
            self._group = line
        elif own := _RUNNERS_CREATE.match(line) or (self._group == _JOB_CONTAINER and _RUNNERS_PULL.match(line)):
            self._found[Origin.CONTAINER] = {own[1]}

    def _read_command(self, command: str) -> None:
        with contextlib.suppress(ValueError):
            for run in docker_commands(Call(shlex.split(command), {}), lambda _: None):
                if isinstance(run, DockerRun):
                    self._add(
                        Origin.IMAGE, run.subject, has_devices=bool(kind_hinted("options", " ".join(run.options)))
                    )

    def _add(self, origin: Origin, reference: str, has_devices: bool = False) -> None:
        if len(self._found[origin]) < _MOST_NAMES and (has_devices or software_of_image(reference[:300])):
            self._found[origin].add(reference[:301])

    def seen(self, installed: Software | None) -> list[SeenSoftware]:
        """Returns the images. `installed` is what preflight found where the steps run."""
        own = seen_images(Origin.CONTAINER, self._found[Origin.CONTAINER], installed)
        started = seen_images(Origin.IMAGE, self._found[Origin.IMAGE])
        is_told = any(each.release for each in (*own, *started))
        return [
            *own,
            *started,
            *([] if is_told else seen_images(Origin.PULLED_IMAGE, self._found[Origin.PULLED_IMAGE])),
        ]


# Packages

_NAME = r"[A-Za-z0-9][\w.-]{0,79}"
_BUILD_STEP = re.compile(r"#\d{1,4} \d{1,6}\.\d{1,3} ")  # BuildKit's, before what a Dockerfile's command prints
_PIP_PINS = re.compile(rf"(?<= )({_NAME})-({VERSION})(?= |$)")
_PIP_REMOVED = re.compile(rf" {{0,9}}Successfully uninstalled ({_NAME})-{VERSION}| - ({_NAME})=={VERSION}(?: .*)?")
_PIP_SATISFIED = re.compile(rf"Requirement already satisfied: ({_NAME}).{{0,2000}} \(({VERSION})\)")
_UV_ADDED = re.compile(rf"(?: [+~]|\[pip3\]) ({_NAME})==({VERSION})(?: \(from .*)?")  # or listed by torch's collect_env
_LIST_HEADER = re.compile(r"(?:Package|# Name) +Version(?: .*)?")  # of `pip list`, `uv pip list` and `conda list`
_LIST_ROW = re.compile(rf"-+(?: -+)+|({_NAME}) +({VERSION})(?: +(\S+)(?: +\S+)?)?")
# conda's plan has `  NAME  CHANNEL::NAME-VERSION-BUILD`, and mamba's `  + NAME  VERSION  BUILD  CHANNEL`.
_CONDA_PLAN = re.compile(rf"  ({_NAME}) {{1,80}}(?:\S{{1,200}} --> (?:\S+::\1-)?|\S{{1,200}}::\1-)({VERSION})-([\w.]+)")
_MAMBA_PLAN = re.compile(rf"  \+ ({_NAME}) +({VERSION}) +([\w.]+) .*")
_CONDA_REMOVED = re.compile(rf"  - ({_NAME}) +{VERSION} .*|  ({_NAME})-{VERSION}-[\w.]+")


class _Packages:
    """Follows what installers say that they install and remove, and so has the last version of each package."""

    def __init__(self) -> None:
        self._installed: dict[str, str] = {}
        self._built: dict[str, str] = {}  # into an image
        self._conda: dict[str, tuple[str, str]] = {}  # each one's version and build
        self._list = ""  # the header of the list that is being printed

    def read(self, line: str) -> None:
        build_step = _BUILD_STEP.match(line)
        versions, line = (self._built, line[build_step.end() :]) if build_step else (self._installed, line)
        if len(versions) + len(self._conda) > _MOST_NAMES:
            return
        if line.startswith("Successfully installed "):
            versions.update((normalise_name(name), version) for name, version in _PIP_PINS.findall(line))
        elif len(line) < 3000:
            self._read_one_package(line, versions)

    def _read_one_package(self, line: str, versions: dict[str, str]) -> None:
        if self._list and (row := _LIST_ROW.fullmatch(line)):
            if row[1] and self._list.startswith("#") and row[3] and not row[3].startswith("pypi"):
                self._conda[row[1]] = row[2], row[3]
            elif row[1]:
                versions[normalise_name(row[1])] = row[2]
            return
        self._list = line if _LIST_HEADER.fullmatch(line) else ""
        if added := _PIP_SATISFIED.fullmatch(line) or _UV_ADDED.fullmatch(line):
            versions[normalise_name(added[1])] = added[2]
        elif removed := _PIP_REMOVED.fullmatch(line):
            versions.pop(normalise_name(removed[1] or removed[2]), None)
        elif planned := _CONDA_PLAN.fullmatch(line) or _MAMBA_PLAN.fullmatch(line):
            self._conda[planned[1]] = planned[2], planned[3]
        elif removed := _CONDA_REMOVED.fullmatch(line):
            self._conda.pop(removed[1] or removed[2], None)

    @property
    def has_torch(self) -> bool:
        return TORCH in self._installed

    def wheels(self, *, with_built: bool) -> dict[str, Software]:
        """Returns the packages that tell a release, by `name==version`."""
        versions = {**(self._built if with_built else {}), **self._installed}
        told = (
            (f"{name}=={own}", software_of_conda(f"{name}={own}={build}")) for name, (own, build) in self._conda.items()
        )
        of_conda = {pin: software for pin, software in told if software}
        torch = {pin: software for pin, software in of_conda.items() if pin.startswith("pytorch==")}
        # pip lists conda's torch as its own, with a version that looks like PyPI's.
        if "pytorch" in self._conda and versions.get(TORCH) in (None, self._conda["pytorch"][0]):
            return torch or dict(sorted(of_conda.items())[-1:])
        return listed_wheels(versions) or dict(sorted(of_conda.items())[-1:])
