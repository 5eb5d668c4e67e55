"""The plain data that judging works on, the same on a laptop and on the runner."""

from __future__ import annotations

from dataclasses import dataclass

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound


@dataclass(frozen=True)
class Software:
    """The accelerator stack inside an image. The release is None where only the vendor can be told."""

    kind: str
    release: str | None = None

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
    capability: str | None = None  # CUDA's compute capability, where a probe gave it


@dataclass(frozen=True)
class Needs:
    """What a job asks of the machine that it lands on."""

    software: Software | None = None
    devices: int | None = None
    model: str | None = None
    driver: tuple[Bound, ...] = ()
    firmware: tuple[Bound, ...] = ()


@dataclass(frozen=True)
class TeamRule:
    """A line of `compatibility:`, which wins over the built-in rules."""

    software: Software  # a release with fewer parts covers its series: 1.21 covers 1.21.3
    host: tuple[Bound, ...]
    verdict: Verdict
    reason: str
    source: str  # where the team wrote it


@dataclass(frozen=True)
class Judgement:
    """One verdict on a host. Its texts name neither the runner nor the image: the caller knows those."""

    rule: str
    verdict: Verdict
    reason: str
    evidence: str | None = None
    fix: str = ""
