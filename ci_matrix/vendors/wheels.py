"""Tells which accelerator release a Python package brings: one that a command names, or one that is installed.

The patterns are in each vendor's rules file, under `wheels`, and packages.py says what depends on what.
None means no accelerator, or one that cannot be told.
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

from ci_matrix.core.versions import Version, format_version, numbers, same_series
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.packages import dependency_of
from ci_matrix.vendors.registry import VENDORS, software_of_package

TORCH = "torch"

_PYPI_OR_MIRROR = re.compile(r"pypi|/simple/?$", re.IGNORECASE)
_LONGEST_TEXT = 2000

_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py[0-9][^/]*)?\.(?:dist|egg)-info")
_ASSIGNMENT = re.compile(r"""^(\w+)(?: *:[^=\n]{0,80})? *= *(?:['"]([^'"\n]{1,200})['"]|None)""", re.MULTILINE)
_MOST_BYTES = 20_000  # of torch/version.py, which has a dozen lines


# A package that a command names


def normalise_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def brings_torch(name: str) -> bool:
    """Says whether a package is torch, or requires the torch that it was built for, as torchvision and vllm do."""
    dependency = dependency_of(name)
    return name == TORCH or bool(dependency and dependency.name == TORCH)


def is_accelerator_package(name: str) -> bool:
    """Says whether a package is made for an accelerator, whether or not its release can be told."""
    return name != TORCH and bool(dependency_of(name) or software_of_package("unjudged", f"{name}=="))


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
    extras = [normalise_name(extra) for extra in extras]
    dependency = dependency_of(name, public, extras)
    if not brings_torch(name):
        requirements = [f"{name}=={public}", *(f"{name}[{extra}]" for extra in extras)]
        named = next(filter(None, map(_software_of_requirement, requirements)), None)
        return _software_of_tag(local) or (Software(dependency.name, dependency.version) if dependency else named)
    series = _series(dependency.version if dependency and name != TORCH else public)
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
    found = (software_of_package(part, requirement) for part in ("frameworks", "runtimes", "named"))
    return next(filter(None, found), None)


def _software_of_tag(tag: str) -> Software | None:
    return software_of_package("tags", tag[:_LONGEST_TEXT])


def _tag_of_index(index: str) -> str:
    """Returns the last part of an index such as `.../whl/nightly/cu126`, if it names a build."""
    parts = re.sub(r"/(?:simple|torch(?:_\w+\.html)?)?/*$", "", index[:_LONGEST_TEXT].lower()).split("/")
    return parts[-1] if parts[-1] == "cpu" or _software_of_tag(parts[-1]) else ""


def _series(version: str | None) -> Version:
    """Returns torch's major and minor version, or nothing where they are not pinned."""
    series = numbers(".".join((version or "").split(".")[:2]))
    return series if len(series) == 2 else ()


def _as_torch(software: Software | None, series: Version) -> Software | None:
    return software and replace(software, torch=format_version(series), is_torch_wheel=True)


def _may_hold(tag: str, series: Version) -> bool:
    """Says whether an index may hold this torch. That of an old release gets no new versions."""
    lasts = [vendor.rules.wheels.get("last_torch", {}).get(tag) for vendor in VENDORS.values()]
    return all(series <= numbers(last) for last in lasts if last)


def _software_of_pypi(series: Version) -> Software | None:
    dependency = dependency_of(TORCH, f"{format_version(series)}.*")
    return _as_torch(dependency and Software(dependency.name, dependency.version), series)


# The packages that a log or a run record lists


def listed_wheels(versions: Mapping[str, str]) -> dict[str, Software]:
    """Returns those of these installed packages that tell a release, by `name==version`.

    Frameworks decide. Without one, any other accelerator package does, and runtime libraries come last.
    """
    frameworks: dict[str, Software] = {}
    runtimes: dict[str, Software] = {}
    others: dict[str, Software] = {}
    for name, version in sorted(versions.items()):
        pin, software = f"{name}=={version}", software_of_wheel(name, version)
        if not software:
            continue
        if name == TORCH or software_of_package("frameworks", pin):
            frameworks[pin] = software
        elif software_of_package("runtimes", pin):
            runtimes[pin] = software
        elif not (TORCH in versions and brings_torch(name)):  # the torch that is there tells more
            others[pin] = software
    for pin, software in frameworks.items():
        told = {runtime.release for runtime in runtimes.values() if runtime.kind == software.kind}
        if not software.release and len(told) == 1:
            frameworks[pin] = replace(software, release=told.pop())
    return frameworks or others or ({} if TORCH in versions else runtimes)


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
        frameworks = [*_torch(packages[TORCH], runtimes), *frameworks]
    frameworks = _with_libraries(frameworks, packages, runtimes)
    return frameworks if frameworks or TORCH in packages else runtimes[:1]


def _with_libraries(wheels: list[Wheel], packages: Mapping[str, Package], runtimes: list[Wheel]) -> list[Wheel]:
    """Returns the wheels with what their libraries say, and the other packages whose libraries name a release."""
    found = {wheel.name: wheel for wheel in wheels}
    for name, stated in _library_statements(packages):
        if name in found:
            found[name] = replace(found[name], software=replace(found[name].software, code=stated.code))
        elif stated.release:  # the minor version is in no header, so it is that of what brings the runtime
            others = (each.software for each in (*wheels, *runtimes) if each.software.kind == stated.kind)
            exact = (each.release for each in others if each.release and same_series(each.release, stated.release))
            found[name] = _wheel(name, packages[name], replace(stated, release=next(exact, stated.release)))
    return list(found.values())


def _library_statements(packages: Mapping[str, Package]) -> Iterator[tuple[str, Software]]:
    for vendor in VENDORS.values():
        for name, library in vendor.rules.libraries.items():
            paths = sorted(packages[name].metadata.parent.glob(library["files"])) if name in packages else []
            stated = list(filter(None, (vendor.read_library(path, library.get("containers")) for path in paths)))
            if stated:
                code = sorted({each for software in stated for each in software.code or ()})
                release = next((software.release for software in stated if software.release), None)
                yield name, Software(vendor.rules.kind, release, code=tuple(code) or None)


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
