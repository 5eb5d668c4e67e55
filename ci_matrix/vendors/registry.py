"""The vendors, and which one's software an image holds."""

from __future__ import annotations

import functools
import re
from typing import Iterable, Mapping

from ci_matrix.vendors import cuda, gaudi, rocm, xpu
from ci_matrix.vendors.base import Rules, Vendor
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.reading import Reading, tool_output

_MODULES: tuple[Vendor, ...] = (gaudi, cuda, rocm, xpu)
VENDORS: Mapping[str, Vendor] = {vendor.RULES.kind: vendor for vendor in _MODULES}

_LONGEST_REFERENCE = 1000


def parse_software(text: str) -> Software:
    """`cuda 12.4`, or only `cuda`. The ValueError reads `cause; fix`."""
    match = re.fullmatch(r"([a-z]{1,20})[ :=_-]{0,9}(.*)", text.strip().lower())
    if not match or match[1] not in VENDORS:
        fix = f"write one of {', '.join(VENDORS)} and a release, like cuda 12.4"
        raise ValueError(f"{text!r} is not accelerator software; {fix}")
    kind, release = match.groups()
    if release:
        VENDORS[kind].RULES.check_version("software", release)
    return Software(kind, VENDORS[kind].RULES.comparable("software", release))


@functools.lru_cache(maxsize=4096)
def software_of_image(reference: str) -> Software | None:
    """From its name. A pattern's groups are `release`, or `major` and `minor`, or the `name` of a release."""
    name = reference[:_LONGEST_REFERENCE].partition("@")[0]
    return _likeliest(_named(vendor.RULES, name) for vendor in VENDORS.values())


def software_of_config(settings: Mapping[str, str]) -> Software | None:
    """From an image's variables and labels."""
    return _likeliest(_configured(vendor.RULES, settings) for vendor in VENDORS.values())


def kind_hinted(place: str, text: str) -> str | None:
    """The vendor that a runner's `label`, container `options` or a `command` points to."""
    hinted = (kind for kind, v in VENDORS.items() if re.search(v.RULES.hints[place], text, re.IGNORECASE))
    return next(hinted, None)


def parse_output(text: str, expected: str) -> Reading | None:
    """Saved or pasted output of a vendor's tool. The vendor that gives versions wins, then the expected one."""
    text = tool_output(text)
    readings = [VENDORS[kind].parse(text) for kind in sorted(VENDORS, key=lambda kind: kind != expected)]
    telling = (found for found in readings if found and (found.host.driver or found.host.firmware))
    return next(telling, None) or next(filter(None, readings), None)


def _named(rules: Rules, name: str) -> Software | None:
    for pattern in rules.images:
        match = re.search(pattern, name, re.IGNORECASE | re.ASCII)
        if match:
            parts = match.groupdict()
            if "major" in parts:
                return Software(rules.kind, f"{parts['major']}.{parts['minor']}")
            return Software(rules.kind, parts.get("release") or rules.named_releases.get(parts.get("name", "")))
    return None


def _configured(rules: Rules, settings: Mapping[str, str]) -> Software | None:
    if not any(mark in settings for mark in rules.config_marks):
        return None
    matches = (re.match(pattern, settings.get(key, ""), re.ASCII) for key, pattern in rules.config_releases.items())
    return Software(rules.kind, next((match[1] for match in matches if match), None))


def _likeliest(candidates: Iterable[Software | None]) -> Software | None:
    """None where two vendors have as good a claim: a wrong guess would be called a mismatch."""
    found = list(filter(None, candidates))
    best = [software for software in found if software.release] or found
    return best[0] if len(best) == 1 else None
