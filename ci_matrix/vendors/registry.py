"""Lists the vendors, and tells whose software an image, a package or a tool's output is."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Iterable, Mapping

from ci_matrix.core.errors import InvalidValueError
from ci_matrix.vendors import ascend, cuda, gaudi, rocm, xpu
from ci_matrix.vendors.model import Reading, Software
from ci_matrix.vendors.tool_output import tool_output
from ci_matrix.vendors.vendor import Rules, Vendor

_OTHER = Vendor(Rules.load("other"))  # any other accelerator, such as a TPU: it has no rules and no probe
VENDORS = {v.rules.kind: v for v in (gaudi.VENDOR, cuda.VENDOR, rocm.VENDOR, xpu.VENDOR, ascend.VENDOR, _OTHER)}

_LONGEST_REFERENCE = 1000
_COMPAT_MARKS = re.compile("|".join(vendor.rules.compat_marks for vendor in VENDORS.values()))


def parse_software(text: str) -> Software:
    """Reads software as users write it: `cuda 12.4`, or only `cuda`."""
    match = re.fullmatch(r"([a-z]{1,20})[ :=_-]{0,9}(.*)", text.strip().lower())
    if not match or match[1] not in VENDORS:
        fix = f"write one of {', '.join(VENDORS)} and a release, like cuda 12.4"
        raise InvalidValueError(f"{text!r} is not accelerator software", fix)
    kind, release = match.groups()
    if release:
        VENDORS[kind].rules.check_version("software", release)
    return Software(kind, VENDORS[kind].rules.comparable("software", release))


def stated_software(text: object) -> Software | None:
    """Returns the software that a record or a log states, such as `cuda 12.4`, or None for anything else."""
    with contextlib.suppress(ValueError):
        return parse_software(text) if isinstance(text, str) else None
    return None


@functools.lru_cache(maxsize=4096)
def software_of_image(reference: str) -> Software | None:
    """Returns the software that an image's name tells of."""
    name = reference[:_LONGEST_REFERENCE].partition("@")[0]
    return _likeliest(_first_match(vendor, vendor.rules.images, name) for vendor in VENDORS.values())


def software_of_package(part: str, text: str) -> Software | None:
    """Returns the software that a package brings, by one part of the rules' `wheels`."""
    if not _any_wheel_pattern(part).search(text):
        return None
    patterns = {
        kind: [f"(?m)^(?:{pattern})" for pattern in v.rules.wheels.get(part, ())] for kind, v in VENDORS.items()
    }
    return _likeliest(_first_match(vendor, patterns[kind], text) for kind, vendor in VENDORS.items())


@functools.lru_cache(maxsize=None)
def _any_wheel_pattern(part: str) -> re.Pattern[str]:
    """Returns one pattern for all vendors, which quickly turns away the hundreds of other installed packages."""
    patterns = "|".join(pattern for vendor in VENDORS.values() for pattern in vendor.rules.wheels.get(part, ()))
    return re.compile(re.sub(r"\?P<\w+>", "", f"(?m)^(?:{patterns})"), re.IGNORECASE | re.ASCII)


def software_of_config(settings: Mapping[str, str]) -> Software | None:
    """Returns the software that an image's variables and labels tell of."""
    return _likeliest(_configured(vendor.rules, settings) for vendor in VENDORS.values())


def kind_hinted(place: str, text: str) -> str | None:
    """Returns the vendor that a runner's `label`, container `options` or a `command` points to."""
    hinted = (kind for kind, v in VENDORS.items() if re.search(v.rules.hints[place], text, re.IGNORECASE))
    return next(hinted, None)


def shows_compat(text: str) -> bool:
    """Says whether a command or a library path installs or loads a vendor's forward compatibility."""
    return bool(_COMPAT_MARKS.search(text))


def is_vendor_package(name: str) -> bool:
    return any(re.match(vendor.rules.packages, name) for vendor in VENDORS.values())


def parse_output(text: str, expected: str) -> Reading | None:
    """Reads saved or pasted output of any vendor's tool. The vendor that finds versions wins, then the expected one."""
    text = tool_output(text)
    readings = [VENDORS[kind].parse(text) for kind in sorted(VENDORS, key=lambda kind: kind != expected)]
    telling = (found for found in readings if found and found.host.has_versions)
    return next(telling, None) or next(filter(None, readings), None)


def _first_match(vendor: Vendor, patterns: Iterable[str], text: str) -> Software | None:
    """Returns the software in the first pattern that matches.

    A pattern's groups are `release`, `major` and `minor`, `digits`, or the `name` of a release; and `torch`.
    """
    match = next(filter(None, (re.search(pattern, text, re.IGNORECASE | re.ASCII) for pattern in patterns)), None)
    if not match:
        return None
    parts = match.groupdict()
    if parts.get("major"):
        release: str | None = f"{parts['major']}.{parts['minor']}"
    elif parts.get("digits"):
        release = vendor.release_of_digits(parts["digits"])
    else:
        release = parts.get("release") or vendor.rules.named_releases.get(parts.get("name", ""))
    return Software(vendor.rules.kind, release and release.lower(), parts.get("torch"))


def _configured(rules: Rules, settings: Mapping[str, str]) -> Software | None:
    if not any(mark in settings for mark in rules.config_marks):
        return None
    matches = (re.match(pattern, settings.get(key, ""), re.ASCII) for key, pattern in rules.config_releases.items())
    return Software(rules.kind, next((match[1] for match in matches if match), None))


def _likeliest(candidates: Iterable[Software | None]) -> Software | None:
    """Returns the one vendor's software that has the best claim. None for a tie, since a wrong guess is a mismatch."""
    found = list(filter(None, candidates))
    best = [software for software in found if software.release] or found
    return best[0] if len(best) == 1 else None
