"""Which of the packages that a job installs are still there when its tests run."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Sequence

from ci_matrix.software.installs import TESTS_RUN, Install
from ci_matrix.software.virtual_environments import is_same
from ci_matrix.software.wheels import TORCH
from ci_matrix.vendors.registry import VENDORS, software_of_image

_MAY_BE_REPLACED = "a later command may replace it"
_MAY_BE_MET = "an earlier command may have installed another build in the same environment"
_MAY_BE_THERE = "the image may already hold another build of that version"
# Images that hold an operating system, Python or a toolkit, and no torch.
_TOOLKITS = "|".join(vendor.rules.bare_images for vendor in VENDORS.values())
_BARE_IMAGE = re.compile(rf"(?:(?:docker\.io/)?(?:library/)?[\w.-]+|.*manylinux[^:]*|{_TOOLKITS})(?::.*)?")


def lasting_installs(installs: Sequence[Install], image: str | None) -> list[tuple[Install, str | None]]:
    """Those in one image, or on the host. Each comes with the reason to doubt it, if there is one."""
    kept: list[tuple[Install, str | None]] = []
    tested: list[tuple[Install, str | None]] = []  # a job may test one build, and then install the next
    was_touched = False  # whether the image's own torch may be gone
    for install in installs:
        if install is TESTS_RUN:
            tested += [pair for pair in kept if pair not in tested]
        rivals = {
            id(each): is_same(each.environment, install.environment)
            for each, _ in kept
            if each.package == install.package
        }
        earlier = [each for each, _ in kept if rivals.get(id(each))]
        maybe_earlier = [each for each, _ in kept if rivals.get(id(each), False) is None]
        in_image = image if install.package == TORCH and not was_touched else None
        if not install.package or _is_satisfied(install, earlier, in_image):
            continue
        doubt = install.doubt or (_MAY_BE_THERE if _may_be_satisfied(install, in_image) else None)
        is_met = _is_satisfied(install, maybe_earlier, None)
        kept = [
            (each, own if rivals.get(id(each), False) is False or is_met else own or _MAY_BE_REPLACED)
            for each, own in kept
            if not rivals.get(id(each)) or doubt
        ]
        kept.append((install, doubt or (_MAY_BE_MET if is_met else None)))
        was_touched |= install.package == TORCH
    kept = tested + [pair for pair in kept if not any(pair[0] is each for each, _ in tested)]
    return [(install, doubt) for install, doubt in kept if install.software or install.is_unknown]


def _is_satisfied(install: Install, earlier: Sequence[Install], image: str | None) -> bool:
    """pip leaves alone a package that meets the requirement, whichever index it came from."""
    if install.is_forced or "+" in (install.version or ""):
        return False
    if earlier:
        return any(each.is_installed and not each.doubt and _meets(each.version, install.version) for each in earlier)
    if not image or _BARE_IMAGE.fullmatch(image):
        return False
    if install.version:
        return TORCH in image and bool(re.search(rf"(?<![\d.]){re.escape(install.version.rstrip('.*'))}(?!\d)", image))
    # An image that was made for an accelerator has its torch, unless a command asks for a certain build.
    return TORCH in image or (install.is_default_build and software_of_image(image) is not None)


def _meets(installed: str | None, wanted: str | None) -> bool:
    return not wanted or fnmatchcase((installed or "").partition("+")[0], wanted)


def _may_be_satisfied(install: Install, image: str | None) -> bool:
    """Teams build their images from the same requirements that their jobs install again."""
    is_listed = install.is_default_build and not install.is_forced and (install.file or "").endswith((".txt", ".in"))
    return bool(image and is_listed and not _BARE_IMAGE.fullmatch(image) and not re.search(r"torch\S*[:-]\d", image))
