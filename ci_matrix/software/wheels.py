"""The accelerator release that a Python package brings, from its name, its version and the index that it comes from.

The patterns are in each vendor's rules file, under `wheels`. None means no accelerator, or one that cannot be told.
"""

from __future__ import annotations

import posixpath
import re
from dataclasses import replace
from typing import Sequence
from urllib.parse import unquote

from ci_matrix.core.versions import Version, format_version, numbers
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import VENDORS, software_of_package

TORCH = "torch"

TORCH_FAMILY = (TORCH, "torchvision", "torchaudio")  # each of the others requires the torch that it was built for
_VISION_MINOR_OFFSET = {1: 1, 2: 15}  # by torch's major version: torchvision 0.14 goes with 1.13, and 0.15 with 2.0
_PYPI_OR_MIRROR = re.compile(r"pypi|/simple/?$", re.IGNORECASE)
_LONGEST_TEXT = 2000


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
    """`version` is an exact pin, or one like `2.6.*`. `index` stands in for PyPI, and `extra_indexes` compete with it.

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
    """`index` is a URL, or the name of one of uv's backends, such as `cu126`."""
    own = software_of_package("indexes", index[:_LONGEST_TEXT])
    return own or _as_torch(_software_of_tag(_tag_of_index(index)), ())


def names_build(index: str) -> bool:
    """Whether the URL ends like `/cu126` or `/cpu`."""
    return bool(_tag_of_index(index))


def software_of_wheel_file(location: str) -> Software | None:
    """`location` is a path or a URL."""
    folder, file = posixpath.split(unquote(location[:_LONGEST_TEXT]))
    name, _, rest = file.partition("-")
    version = rest.partition("-")[0]
    # A torch with no local version may be the team's own build, so it is not taken for PyPI's.
    return software_of_wheel(name, version, index=folder or ".")


def software_of_conda(spec: str) -> Software | None:
    """`spec` is like `pytorch-cuda=12.1` or `nvidia/label/cuda-12.4.0::cuda-toolkit`."""
    channel, _, package = spec[:_LONGEST_TEXT].lower().rpartition("::")
    return software_of_package("conda", f"{channel}::{re.sub(' *==? *| +', '=', package.strip())}")


def _software_of_requirement(requirement: str) -> Software | None:
    return software_of_package("frameworks", requirement) or software_of_package("runtimes", requirement)


def _software_of_tag(tag: str) -> Software | None:
    return software_of_package("tags", tag[:_LONGEST_TEXT])


def _tag_of_index(index: str) -> str:
    """Gives the last part of an index such as `.../whl/nightly/cu126`, if it names a build."""
    parts = re.sub(r"/(?:simple|torch(?:_\w+\.html)?)?/*$", "", index[:_LONGEST_TEXT].lower()).split("/")
    return parts[-1] if parts[-1] == "cpu" or _software_of_tag(parts[-1]) else ""


def _torch_series(name: str, version: str) -> Version:
    """Gives torch's major and minor version, or nothing where they are not pinned."""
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
    """An index for an old release gets no new versions of torch."""
    lasts = [vendor.rules.wheels.get("last_torch", {}).get(tag) for vendor in VENDORS.values()]
    return all(series <= numbers(last) for last in lasts if last)


def _software_of_pypi(series: Version) -> Software | None:
    for kind, vendor in VENDORS.items():
        releases = vendor.rules.wheels.get("pypi_torch")
        if releases:
            return _as_torch(Software(kind, releases.get(format_version(series))), series)
    return None
