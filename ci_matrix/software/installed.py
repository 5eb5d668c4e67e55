"""The accelerator packages in a Python environment, read from its files. Nothing is imported."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterable, Iterator, Mapping

from ci_matrix.software.wheels import TORCH, normalise_name, software_of_wheel
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import software_of_package

_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py[0-9][^/]*)?\.(?:dist|egg)-info")
_ASSIGNMENT = re.compile(r"""^(\w+)(?: *:[^=\n]{0,80})? *= *(?:['"]([^'"\n]{1,200})['"]|None)""", re.MULTILINE)
_MOST_BYTES = 20_000  # of torch/version.py, which has a dozen lines


@dataclass(frozen=True)
class Package:
    version: str
    metadata: Path  # its dist-info folder


@dataclass(frozen=True)
class Wheel:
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
    """Reads folders' names alone, since each package's metadata would take seconds in a large image."""
    packages: dict[str, Package] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_DISTRIBUTION.fullmatch, sorted(os.listdir(folder)))):  # noqa: PTH208
                packages.setdefault(normalise_name(match[1]), Package(match[2], Path(folder, match[0])))
    return packages


def installed_wheels(folders: Iterable[str]) -> list[Wheel]:
    """`folders` are in the order of `sys.path`. Runtime libraries count only where no framework tells the release."""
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
    """version.py is the best source, since the metadata of PyPI's torch does not name its build."""
    facts = _assignments(package.metadata.with_name(TORCH) / "version.py")
    version = facts.get("__version__") or package.version
    official = software_of_wheel(TORCH, version) if "+" in version else None
    stated = software_of_package("torch_version", "\n".join(f"{name}={fact}" for name, fact in facts.items()))
    # NGC's, conda's and a team's own builds have other device code than PyTorch's.
    software = (
        official if official and official.release else (stated and replace(stated, is_torch_wheel=True)) or official
    )
    if not facts and "+" not in version and runtimes:
        software = replace(runtimes[0].software, is_torch_wheel=True)
    if software:
        release = software.release or next(
            (r.software.release for r in runtimes if r.software.kind == software.kind), None
        )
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
