"""Tells which Python environment each install goes into, and which installs are still there when the tests run.

An environment is named by its absolute folder, or by conda's name for it. The empty name is whichever comes first on
`PATH`, which may be any of the others.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise

from ci_matrix.vendors.registry import VENDORS, software_of_image
from ci_matrix.vendors.wheels import TORCH
from ci_matrix.workflows.scripts.calls import Call
from ci_matrix.workflows.scripts.installers import ACTIVE, CONDA, Install

# Among a job's installs, these mark where its tests run, a script that may install what was not seen, and a command
# that may remove a package or its environment.
TESTS_RUN = Install("", "tests", None)
UNREAD = Install("", "unread", None)
MAY_REMOVE = Install("", "removal", None)
COMPAT = Install("", "compat", None)  # a command installs or loads a vendor's forward compatibility

_MOST_KEPT = 50  # builds of one package that may be there at once
_PROGRAM = re.compile(r"(.{1,300})/bin/(?:pip|python)[\d.]*")
_SYSTEM = ("/", "/usr", "/usr/local", "/opt/conda", "base")
# Images that hold an operating system, Python or a toolkit, and no torch.
_TOOLKITS = "|".join(vendor.rules.bare_images for vendor in VENDORS.values())
_BARE_IMAGE = re.compile(rf"(?:(?:docker\.io/)?(?:library/)?[\w.-]+|.*manylinux[^:]*|{_TOOLKITS})(?::.*)?")


# Where an install goes


def activated_by(call: Call) -> str | None:
    """Returns the environment that is active after a call, if it changes that."""
    match [call.program, *call.words[1:]]:
        case ["deactivate", *_]:
            return ""
        case [tool, "deactivate", *_] if tool in CONDA:
            return ""
        case [tool, script, *names] if tool in (*CONDA, "source", ".") and posixpath.basename(script) == "activate":
            return _named(names[0] if names else re.sub("(?:bin/)?activate$", "", script), call)
    return None


def environment_of(call: Call) -> str:
    """Returns the environment that a pip, uv or conda command installs into."""
    parts = [part for word in call.words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    tools, after = {posixpath.basename(part) for part in parts}, dict(pairwise(parts))
    active = call.variables.get(ACTIVE, "")
    for part in parts:
        if program := _PROGRAM.fullmatch(part):
            return _named(f"{program[1]}/", call)
    if tools.intersection(CONDA):
        name = next((after[option] for option in ("-n", "--name", "-p", "--prefix") if option in after), "")
        return _named(name, call) if name or "create" in parts else active
    if "uv" not in tools:
        return active
    own = call.in_folder(after.get("--directory", "")).in_folder(after.get("--project", ""))
    if "pip" not in tools:
        return own.absolute(call.variables.get("UV_PROJECT_ENVIRONMENT") or ".venv")
    if python := after.get("--python") or after.get("-p"):
        return _named(f"{python}/", call) if re.match(r"[./$]|\w*env", python) else ""
    is_system = "--system" in parts or "UV_SYSTEM_PYTHON" in call.variables
    return active or ("" if is_system else own.absolute(".venv"))


def _named(text: str, call: Call) -> str:
    name = call.absolute(text).rpartition("/envs/")[2] if "/" in text else text
    return "" if name in _SYSTEM else name


def _is_same_environment(one: str, other: str) -> bool | None:
    """Says whether two names are of one environment. None is what only the run can tell."""
    if one == other:
        return True
    return False if one and other and "$" not in one + other else None


def is_bare_image(image: str) -> bool:
    """Says whether an image holds only an operating system, Python or a vendor's toolkit."""
    return bool(_BARE_IMAGE.fullmatch(image))


# Which installs last


def lasting_installs(installs: Sequence[Install], image: str | None) -> list[Install]:
    """Returns the accelerator packages that are in place when tests run or the job ends, in one image or on the host.

    One that may have been replaced, or may not have been needed, gets a doubt.
    """
    kept: dict[str, list[tuple[Install, str | None]]] = {}  # by package, each with its doubt
    tested: dict[Install, str | None] = {}  # a job may test one build, and then install the next
    may_be_gone: set[str] = set()  # packages
    is_complete = UNREAD not in installs
    for install in installs:
        if install is TESTS_RUN:
            tested = dict(pair for pairs in kept.values() for pair in pairs) | tested
        elif install is MAY_REMOVE:
            may_be_gone.update(kept)
        elif install.package and not install.is_unjudged:
            earlier = kept.get(install.package, [])
            is_complete &= len(earlier) <= _MOST_KEPT
            in_image = image if install.package == TORCH and not earlier else None
            kept[install.package] = _after(install, earlier[-_MOST_KEPT:], in_image, install.package in may_be_gone)
    lasting = tested | {each: doubt for pairs in kept.values() for each, doubt in pairs if each not in tested}
    otherwise = None if is_complete else "a script that may install another build was not understood"
    return [
        replace(each, doubt=doubt or otherwise) for each, doubt in lasting.items() if each.software or each.is_unknown
    ]


def _after(
    install: Install, kept: list[tuple[Install, str | None]], image: str | None, may_be_gone: bool
) -> list[tuple[Install, str | None]]:
    """Returns a package's builds after one more install. `image` is given while its own torch is untouched."""
    rivals = [(each, _is_same_environment(each.environment, install.environment)) for each, _ in kept]
    surely_there = [each for each, is_same in rivals if is_same]
    if any(_is_repeated(install, each) for each in surely_there):
        return kept
    doubt = install.doubt
    if _is_satisfied(install, surely_there, image):
        asks_for_another = not install.is_default_build and all(
            each.software != install.software for each in surely_there
        )
        if not (may_be_gone and asks_for_another):
            return kept
        doubt = doubt or "it is installed only if the earlier build was removed"
    if not doubt and _may_be_in_image(install, image):
        doubt = "the image may already hold another build of that version"
    may_be_met = _is_satisfied(install, [each for each, is_same in rivals if is_same is None], None)
    after = []
    for (each, own_doubt), (_, is_same) in zip(kept, rivals, strict=True):
        if is_same and not doubt:
            continue
        is_safe = is_same is False or may_be_met
        after.append((each, own_doubt if is_safe else own_doubt or "a later command may replace it"))
    if not doubt and may_be_met:
        doubt = "an earlier command may have installed another build in the same environment"
    return [*after, (install, doubt)]


def _is_repeated(install: Install, earlier: Install) -> bool:
    """Says whether an install that may not run only tries an earlier one again."""
    is_alike = (install.typed, install.software, install.is_installed) == (earlier.typed, earlier.software, True)
    return bool(install.doubt) and is_alike and earlier.is_installed and not earlier.doubt


def _is_satisfied(install: Install, earlier: Sequence[Install], image: str | None) -> bool:
    """Says whether pip would leave alone what is there, as it does whichever index that came from."""
    has_unknown_version = "$" in install.typed
    if install.is_forced or has_unknown_version or "+" in (install.version or ""):
        return False
    if earlier:
        return any(each.is_installed and not each.doubt and _meets(each.version, install.version) for each in earlier)
    if not image or is_bare_image(image):
        return False
    if install.version:
        return TORCH in image and bool(re.search(rf"(?<![\d.]){re.escape(install.version.rstrip('.*'))}(?!\d)", image))
    # An image that was made for an accelerator has its torch, unless a command asks for a certain build.
    return TORCH in image or (install.is_default_build and software_of_image(image) is not None)


def _meets(installed: str | None, wanted: str | None) -> bool:
    return not wanted or fnmatchcase((installed or "").partition("+")[0], wanted)


def _may_be_in_image(install: Install, image: str | None) -> bool:
    """Says whether the image may hold it, as teams build theirs from the requirements that their jobs install again."""
    is_listed = install.is_default_build and not install.is_forced and (install.file or "").endswith((".txt", ".in"))
    return bool(image and is_listed and not is_bare_image(image) and not re.search(r"torch\S*[:-]\d", image))
