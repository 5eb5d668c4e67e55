"""Holds what one job's log or run record tells of its host and its software. Pure.

A job can print anything, and these facts go into files that are committed. So each must look like what it claims to be.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ci_matrix.agent.record import Record
from ci_matrix.core.findings import Finding
from ci_matrix.project.observed import Origin, SeenSoftware
from ci_matrix.vendors.fit import find_drift, is_cut_short
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import VENDORS, software_of_image, stated_software
from ci_matrix.vendors.wheels import listed_wheels

VERSION = r"[0-9][0-9A-Za-z.+!_]{0,79}"  # of a package

_MODEL = re.compile(r"\w[\w .,/+()\[\]-]{0,79}", re.ASCII)
_IMAGE = re.compile(r"[\w*][\w*./:@-]{0,299}", re.ASCII)  # GitHub puts `***` for a part that is a secret
_PIN = re.compile(rf"[a-z0-9-]{{1,80}}=={VERSION}")
_BUILD_ID = re.compile(r"(?<![0-9a-z])(?=[a-f]*[0-9])[0-9a-f]{7,64}(?![0-9a-z])(?=[^/]*$)")
_NIGHTLY = re.compile(r"(?<=\.dev)[0-9]+")
_MOST_DEVICES = 1024
_MOST_SOFTWARE = 10  # of one origin


@dataclass(frozen=True)
class Sighting:
    """What one job was seen to run on, and to run."""

    host: Host | None = None
    software: tuple[SeenSoftware, ...] = ()
    doubts: tuple[str, ...] = ()  # what was left out, and why
    is_refused: bool = False  # a library said that the driver does not fit it, though the job may have passed
    lists_torch: bool = False  # which may be a build that needs no accelerator, and so is not among `software`

    @property
    def has_wheels(self) -> bool:
        """Says whether it tells which wheels the job has, even if that is none for an accelerator."""
        return self.lists_torch or any(each.origin is Origin.WHEEL for each in self.software)

    @property
    def images(self) -> set[str]:
        return {each.name for each in self.software if each.is_image}


def checked_host(host: Host) -> tuple[Host | None, list[str]]:
    """Returns the facts of a host that can go into a runner file, and a doubt about each that cannot."""
    if host.kind not in VENDORS:
        return None, ["it names a vendor that is not known"]
    rules = VENDORS[host.kind].rules
    checked = Host(
        host.kind,
        model=host.model if _MODEL.fullmatch(host.model or "") else None,
        devices=host.devices if 0 < (host.devices or 0) <= _MOST_DEVICES else None,
        driver=rules.comparable("driver", host.driver),
        firmware=rules.comparable("firmware", host.firmware),
    )
    names = ("model", "devices", "driver", "firmware")
    doubts = [
        f"its {name} cannot be a real one" for name in names if getattr(host, name) and not getattr(checked, name)
    ]
    return checked if checked.model or checked.has_versions else None, doubts


def host_differences(one: Host, other: Host) -> list[Finding]:
    """Returns what shows two hosts to be unlike. The number of devices does not, since a job may see only some."""
    return find_drift(replace(one, devices=None), other)


def merged_host(hosts: Sequence[Host]) -> Host:
    """Joins what was seen of like hosts: the first whole value of each fact, and the most devices."""
    models = sorted((host.model for host in hosts if host.model), key=is_cut_short)
    return Host(
        hosts[0].kind,
        model=next(iter(models), None),
        devices=max((host.devices for host in hosts if host.devices), default=None),
        driver=next((host.driver for host in hosts if host.driver), None),
        firmware=next((host.firmware for host in hosts if host.firmware), None),
    )


def seen_images(origin: Origin, references: Iterable[str], holds: Software | None = None) -> list[SeenSoftware]:
    """Returns the images that have a well-formed name. `holds` is what preflight found in them."""
    found = {}
    for name in sorted(filter(_IMAGE.fullmatch, set(references)))[:_MOST_SOFTWARE]:
        named = software_of_image(name)
        # Where the rest of the name tells the release, the hash or date of tonight's build is no news.
        lasting = _BUILD_ID.sub("*", name) if named and named.release else name
        found[lasting] = holds if holds and holds.release else named
    return [SeenSoftware(origin=origin, name=name, release=_as_text(software)) for name, software in found.items()]


def seen_wheels(wheels: Mapping[str, Software]) -> list[SeenSoftware]:
    """Returns the wheels, given by `name==version`, that are well-formed. A nightly build loses its date."""
    pins = sorted(filter(_PIN.fullmatch, wheels))[:_MOST_SOFTWARE]
    return [
        SeenSoftware(origin=Origin.WHEEL, name=_NIGHTLY.sub("", pin), release=_as_text(wheels[pin])) for pin in pins
    ]


def seen_toolkit(software: Software | None) -> Iterator[SeenSoftware]:
    if software and software.release:
        yield SeenSoftware(origin=Origin.TOOLKIT, release=_as_text(software))


def _as_text(software: Software | None) -> str | None:
    """Returns software as the observed file can read it back: with its release, or else by its vendor alone."""
    return str(stated_software(str(software)) or software.kind) if software else None


def read_record(record: Record) -> Sighting:
    """Returns what a run record tells."""
    host, doubts = checked_host(record.host) if record.host and not record.faults else (None, [])
    installed = stated_software(record.software)
    software = seen_images(Origin.IMAGE, [record.image] if record.image else [], installed)
    software += seen_wheels(listed_wheels(record.packages))
    return Sighting(host, tuple(software or seen_toolkit(installed)), tuple(doubts))
