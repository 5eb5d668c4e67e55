"""The plain data that judging works on, the same on a laptop and on the runner.

Every guarded step loads this module, and a dataclass takes several times as long to make as a named tuple.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, NamedTuple, Tuple

from ci_matrix.core.findings import UNFIT, Finding, Verdict
from ci_matrix.core.versions import Bound

# These are named, so that Python 3.8 can read them back from a file.
Bounds = Tuple[Bound, ...]
Slices = Tuple[str, ...]
DeviceCode = Tuple[str, ...]
Findings = Tuple[Finding, ...]


@dataclass(frozen=True)
class Software:
    """The accelerator stack of an image or a wheel. The release is None where only the vendor can be told."""

    kind: str
    release: str | None = None
    # Set for one of PyTorch's own builds, whose device code is known: its version, or "" where that is not pinned.
    torch: str | None = None
    is_torch_wheel: bool = False  # that build alone, and not an image that was made around it
    code: DeviceCode | None = None  # what an installed library says that it holds, such as `sm_90` or `compute_90`

    def __str__(self) -> str:
        return f"{self.kind} {self.release}" if self.release else self.kind


@dataclass(frozen=True)
class Host:
    """A machine, as its runner file or a probe describes it. None is unknown."""

    kind: str
    model: str | None = None
    devices: int | None = None
    driver: str | None = None
    firmware: str | None = None
    capability: str | None = None  # the devices' architecture, such as 9.0 or gfx942, where a probe gave it
    driver_supports: str | None = None  # the newest release of the driver's library, as the job's steps load it
    slices: Slices | None = None  # what MIG has split its GPUs into, as the tool says: `1g.10gb` or `9728 MiB`

    @property
    def has_versions(self) -> bool:
        return bool(self.driver or self.firmware)


@dataclass(frozen=True)
class Device:
    """One device, as its vendor's tool lists it. None is what the tool does not say."""

    index: str
    model: str | None = None
    driver: str | None = None
    firmware: str | None = None
    memory_used: int | None = None  # MiB
    memory_total: int | None = None
    capability: str | None = None
    uuid: str | None = None


Devices = Tuple[Device, ...]


@dataclass(frozen=True)
class Reading:
    """What a vendor's tool said of a machine."""

    host: Host
    devices: Devices = ()
    problems: Findings = ()  # faults, and warnings
    timed_out: bool = False  # the tool did not answer, which the first problem says

    @property
    def is_faulty(self) -> bool:
        return any(problem.verdict in UNFIT for problem in self.problems)


class Usage(NamedTuple):
    """What a device is doing at one moment, from which the guard tells whether it works. None is unknown."""

    device: Device
    utilization: float | None = None  # percent
    power: float | None = None  # watts
    holders: tuple[int, ...] | None = None  # the pids that hold its memory, as the tool numbers them


class Selection(NamedTuple):
    """The devices that a variable such as CUDA_VISIBLE_DEVICES leaves to a program. The vendors' tools ignore these.

    None is unknown, since a variable need not number the devices as the tool does.
    """

    variable: str
    count: int | None = None  # type: ignore[assignment]
    indices: tuple[str, ...] | None = None  # as the tool numbers them


def listed_ids(variable: str, environ: Mapping[str, str]) -> list[str]:
    """Returns each entry of a variable's list once, and none where the variable selects nothing in particular."""
    entries = (entry.strip() for entry in environ.get(variable, "").split(","))
    return [entry for entry in dict.fromkeys(entries) if entry not in ("", "all", "void")]


class DriverAnswer(NamedTuple):
    """What the driver's library said when it was loaded as the job's steps would load it. None is unknown."""

    problem: Finding | None = None
    devices: int | None = None
    capability: str | None = None
    supports: str | None = None  # see Host.driver_supports
    variables: Mapping[str, str] | None = None  # those that select devices, after the shell's start-up file
    timed_out: bool = False


@dataclass(frozen=True)
class Needs:
    """What a job asks of the machine that it lands on."""

    software: Software | None = None
    devices: int | None = None
    model: str | None = None
    driver: Bounds = ()
    firmware: Bounds = ()
    lacks_compat: bool = False  # nothing in the job brings a newer library than the driver's own, as cuda-compat is


@dataclass(frozen=True)
class TeamRule:
    """A line of `compatibility:`, which wins over the built-in rules."""

    software: Software  # a release with fewer parts covers its series: 1.21 covers 1.21.3
    host: Bounds
    verdict: Verdict
    reason: str
    source: str  # where the team wrote it
