"""The plain data that judging works on, the same on a laptop and on the runner."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Tuple

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import Bound

# These are named, so that Python 3.8 can read them back from a file.
Bounds = Tuple[Bound, ...]
Slices = Tuple[str, ...]


@dataclass(frozen=True)
class Software:
    """The accelerator stack of an image or a wheel. The release is None where only the vendor can be told."""

    kind: str
    release: str | None = None
    # Set for one of PyTorch's own builds, whose device code is known: its version, or "" where that is not pinned.
    torch: str | None = None
    is_torch_wheel: bool = False  # that build alone, and not an image that was made around it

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


@dataclass(frozen=True)
class DriverAnswer:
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


@dataclass(frozen=True)
class TeamRule:
    """A line of `compatibility:`, which wins over the built-in rules."""

    software: Software  # a release with fewer parts covers its series: 1.21 covers 1.21.3
    host: Bounds
    verdict: Verdict
    reason: str
    source: str  # where the team wrote it
