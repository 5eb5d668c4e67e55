"""Tells which accelerator release a Python package brings: one that a command names, or one that is installed.

The patterns are in each vendor's rules file, under `wheels`. None means no accelerator, or one that cannot be told.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from ci_matrix.core.versions import Version, format_version, numbers
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import VENDORS, software_of_package

TORCH = "torch"

TORCH_FAMILY = (TORCH, "torchvision", "torchaudio")  # each of the others requires the torch that it was built for
_VISION_MINOR_OFFSET = {1: 1, 2: 15}  # by torch's major version: torchvision 0.14 goes with 1.13, and 0.15 with 2.0
_PYPI_OR_MIRROR = re.compile(r"pypi|/simple/?$", re.IGNORECASE)
_LONGEST_TEXT = 2000

_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py[0-9][^/]*)?\.(?:dist|egg)-info")
_ASSIGNMENT = re.compile(r"""^(\w+)(?: *:[^=\n]{0,80})? *= *(?:['"]([^'"\n]{1,200})['"]|None)""", re.MULTILINE)
_MOST_BYTES = 20_000  # of torch/version.py, which has a dozen lines


# A package that a command names


def normalise_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def software_of_wheel(
    name: str,
    version: str | None = None,
    *,
    extras: Sequence[str] = (),
    index: str | None = None,
    extra_indexes: Sequence[str] = (),
) -> Software | None:
    """Returns the software of the wheel that pip would choose.

    `version` is an exact pin, or one like `2.6.*`. `index` stands in for PyPI, and `extra_indexes` compete with it.
    A torch whose release can change from one night to the next has a kind and no release.
    """
    name = normalise_name(name)
    public, _, local = (version or "").lower().partition("+")
    if name not in TORCH_FAMILY:
        requirements = [f"{name}=={public}", *(f"{name}[{normalise_name(extra)}]" for extra in extras)]
        return _software_of_tag(local) or next(filter(None, map(_software_of_requirement, requirements)), None)
    series = _torch_series(name, public)
    if local:
        return _as_torch(_software_of_tag(local), series)
    if index and (_tag_of_index(index) or not _PYPI_OR_MIRROR.search(index)):
        return _as_torch(software_of_index(index), series)
    rivals = [extra for extra in extra_indexes if _tag_of_index(extra) and _may_hold(_tag_of_index(extra), series)]
    if not rivals:
        return _software_of_pypi(series)
    # Of equal versions pip takes the highest local one. Without a pin it takes the newest of any index, even PyPI.
    software = _as_torch(software_of_index(max(rivals, key=_tag_of_index)), series)
    return software if series or not software else replace(software, release=None)


def software_of_index(index: str) -> Software | None:
    """Returns the software of an index's wheels. `index` is a URL, or one of uv's backends, such as `cu126`."""
    own = software_of_package("indexes", index[:_LONGEST_TEXT])
    return own or _as_torch(_software_of_tag(_tag_of_index(index)), ())


def names_build(index: str) -> bool:
    """Says whether an index's URL ends like `/cu126` or `/cpu`."""
    return bool(_tag_of_index(index))


def software_of_wheel_file(location: str) -> Software | None:
    """Returns the software of the wheel at a path or a URL."""
    folder, file = posixpath.split(unquote(location[:_LONGEST_TEXT]))
    name, _, rest = file.partition("-")
    version = rest.partition("-")[0]
    # A torch with no local version may be the team's own build, so it is not taken for PyPI's.
    return software_of_wheel(name, version, index=folder or ".")


def software_of_conda(spec: str) -> Software | None:
    """Returns the software of a conda package, such as `pytorch-cuda=12.1` or `CHANNEL::cuda-toolkit`."""
    channel, _, package = spec[:_LONGEST_TEXT].lower().rpartition("::")
    return software_of_package("conda", f"{channel}::{re.sub(' *==? *| +', '=', package.strip())}")


def _software_of_requirement(requirement: str) -> Software | None:
    return software_of_package("frameworks", requirement) or software_of_package("runtimes", requirement)


def _software_of_tag(tag: str) -> Software | None:
    return software_of_package("tags", tag[:_LONGEST_TEXT])


def _tag_of_index(index: str) -> str:
    """Returns the last part of an index such as `.../whl/nightly/cu126`, if it names a build."""
    parts = re.sub(r"/(?:simple|torch(?:_\w+\.html)?)?/*$", "", index[:_LONGEST_TEXT].lower()).split("/")
    return parts[-1] if parts[-1] == "cpu" or _software_of_tag(parts[-1]) else ""


def _torch_series(name: str, version: str) -> Version:
    """Returns torch's major and minor version, or nothing where they are not pinned."""
    series = numbers(".".join(version.split(".")[:2]))
    if len(series) != 2:
        return ()
    if name != "torchvision":
        return series
    major = 2 if series[1] >= _VISION_MINOR_OFFSET[2] else 1
    return major, series[1] - _VISION_MINOR_OFFSET[major]


def _as_torch(software: Software | None, series: Version) -> Software | None:
    return software and replace(software, torch=format_version(series), is_torch_wheel=True)


def _may_hold(tag: str, series: Version) -> bool:
    """Says whether an index may hold this torch. That of an old release gets no new versions."""
    lasts = [vendor.rules.wheels.get("last_torch", {}).get(tag) for vendor in VENDORS.values()]
    return all(series <= numbers(last) for last in lasts if last)


def _software_of_pypi(series: Version) -> Software | None:
    for kind, vendor in VENDORS.items():
        releases = vendor.rules.wheels.get("pypi_torch")
        if releases:
            return _as_torch(Software(kind, releases.get(format_version(series))), series)
    return None


# The packages that are installed. They are read from their files, and never imported.


@dataclass(frozen=True)
class Package:
    """An installed distribution."""

    version: str
    metadata: Path  # its dist-info folder


@dataclass(frozen=True)
class Wheel:
    """An installed package that brings accelerator software."""

    name: str
    version: str
    software: Software
    folder: str = ""
    installed_at: float = 0
    is_runtime: bool = False  # a library that a framework brought, and that pip leaves behind when that is replaced
    is_default_build: bool = False  # the torch of PyPI, which any package may bring as a dependency

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def installed_packages(folders: Iterable[str]) -> dict[str, Package]:
    """Returns the packages by name. It reads folders' names alone, as metadata would take seconds in a large image."""
    packages: dict[str, Package] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, sorted(os.listdir(folder)))):  # noqa: PTH208
                packages.setdefault(normalise_name(match[1]), Package(match[2], Path(folder, match[0])))
    return packages


def installed_wheels(folders: Iterable[str]) -> list[Wheel]:
    """Returns the wheels that tell an environment's release, from folders in the order of `sys.path`.

    Runtime libraries count only where no framework tells it.
    """
    packages = installed_packages(folders)
    found = list(_other_wheels(packages))
    frameworks = [wheel for wheel in found if not wheel.is_runtime]
    runtimes = sorted((wheel for wheel in found if wheel.is_runtime), key=lambda wheel: -wheel.installed_at)
    if TORCH in packages:
        return [*_torch(packages[TORCH], runtimes), *frameworks]
    return frameworks or runtimes[:1]


def _other_wheels(packages: Mapping[str, Package]) -> Iterator[Wheel]:
    for name, package in packages.items():
        requirement = f"{name}=={package.version}"
        framework = software_of_package("frameworks", requirement)
        software = framework or software_of_package("runtimes", requirement)
        if software:
            yield replace(_wheel(name, package, software), is_runtime=not framework)


def _torch(package: Package, runtimes: list[Wheel]) -> Iterator[Wheel]:
    """Yields torch, unless it is for the CPU. It asks version.py, as PyPI's metadata does not name the build."""
    facts = _assignments(package.metadata.with_name(TORCH) / "version.py")
    version = facts.get("__version__") or package.version
    official = software_of_wheel(TORCH, version) if "+" in version else None
    stated = software_of_package("torch_version", "\n".join(f"{name}={fact}" for name, fact in facts.items()))
    software = official
    if stated and not (official and official.release):
        # NGC's, conda's and a team's own builds have other device code than PyTorch's.
        software = replace(stated, is_torch_wheel=True)
    if not facts and "+" not in version and runtimes:
        software = replace(runtimes[0].software, is_torch_wheel=True)
    if software:
        of_runtimes = (each.software.release for each in runtimes if each.software.kind == software.kind)
        release = software.release or next(of_runtimes, None)
        wheel = _wheel(TORCH, package, replace(software, release=release))
        yield replace(wheel, version=version, is_default_build="+" not in package.version)


def _assignments(path: Path) -> dict[str, str]:
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        return dict(_ASSIGNMENT.findall(file.read(_MOST_BYTES)))
    return {}


def _wheel(name: str, package: Package, software: Software) -> Wheel:
    installed_at = 0.0
    with contextlib.suppress(OSError):
        installed_at = package.metadata.stat().st_mtime  # not st_ctime, which a step's `chown -R` changes
    return Wheel(name, package.version, software, str(package.metadata.parent), installed_at)
