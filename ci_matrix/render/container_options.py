"""The options of a target's container. Whatever else the user sets, the job keeps its way to the devices."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from ci_matrix.fleet.cells import Cell
from ci_matrix.fleet.routing import Route
from ci_matrix.project.fields import is_computed
from ci_matrix.render.per_row import per_row
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.rules import Rules
from ci_matrix.workflows.expressions import substitute

_WORD = r"""(?:\$\{\{.{0,1000}?\}\}|"[^"]*"|'[^']*'|\S)+"""
_OPTION = re.compile(rf"(--?[a-z][\w-]*)(?:(?:=|\s+)(?![-\s])({_WORD}))?(?!\S)|{_WORD}", re.DOTALL)
_REPEATABLE = {"-e", "-v", "--device", "--cap-add", "--group-add", "--security-opt"}
_DEVICE_FLAGS = {"--device", "--group-add", "--privileged", "--runtime"}
_SHORT_FORMS = {"--env": "-e", "--volume": "-v"}


def container_options(cells: Sequence[Cell], routes: Mapping[Cell, Route]) -> str:
    return per_row(cells, lambda cell: _options(cell, routes[cell]))


def _options(cell: Cell, route: Route) -> str:
    """The target's options replace the job's, but for those by which the job reaches its devices."""
    job, keys, software = cell.job.node, cell.target.keys, cell.needs.software
    typed = (job.text_at("container", "options") or "").strip()
    ours = [VENDORS[software.kind].rules] if software else [vendor.rules for vendor in VENDORS.values()]
    options = _without_other_vendors(typed, ours)
    if keys.options:
        options = _only(options, lambda option: option[1] in _DEVICE_FLAGS or _belongs_to(ours, option))
    # Devices can be asked for in the container's `env` too, and an expression may hide them.
    asked = " ".join([substitute(options, {"matrix": cell.row}), *job.entries_at("container", "env")])
    if keys.image and software and not is_computed(asked) and not _gives_devices(ours[0], asked):
        # Where each device is named, only those that every runner has can be asked for.
        fewest = min((runner.host.devices or 0 for runner in route.reached), default=0)
        options = _over(ours[0].options_for(fewest or cell.needs.devices or 1), options)
    return _over(options, keys.options.strip()) if keys.options else options


def _without_other_vendors(options: str, ours: Sequence[Rules]) -> str:
    """Docker refuses to start a container that asks for another vendor's runtime or devices."""
    asked_for = [vendor.rules for vendor in VENDORS.values() if _gives_devices(vendor.rules, options)]
    return _only(options, lambda option: _belongs_to(ours, option) or not _belongs_to(asked_for, option))


def _gives_devices(rules: Rules, options: str) -> bool:
    return bool(re.search(rules.hints["options"], options, re.IGNORECASE))


def _belongs_to(vendors: Sequence[Rules], option: re.Match[str]) -> bool:
    usual = (each for rules in vendors for each in _OPTION.finditer(rules.container_options))
    return any(_gives_devices(rules, option[0]) for rules in vendors) or _spelt(option) in map(_spelt, usual)


def _over(base: str, chosen: str) -> str:
    """Puts first those of the base's options that the chosen ones do not set."""
    taken = set(map(_setting, _OPTION.finditer(chosen)))
    return f"{_only(base, lambda option: _setting(option) not in taken)} {chosen}".strip()


def _only(options: str, is_kept: Callable[[re.Match[str]], bool]) -> str:
    """Gives the text as typed if every option is kept."""
    every = list(_OPTION.finditer(options))
    kept = [option[0] for option in every if is_kept(option)]
    return options if len(kept) == len(every) else " ".join(kept)


def _spelt(option: re.Match[str]) -> tuple[str, str]:
    """The flag and its value, in one spelling."""
    return _SHORT_FORMS.get(option[1], option[1]) or option[0], (option[2] or "").strip("'\"").lower()


def _setting(option: re.Match[str]) -> tuple[str, str]:
    """What an option sets, so that a later one can take its place."""
    flag, value = _spelt(option)
    return flag, re.split("[=:]", value)[0] if flag in _REPEATABLE else ""
