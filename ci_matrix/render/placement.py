"""Writes where a rendered job runs: its `runs-on`, its image, and its container with the options that reach devices.

`cells` are the rows of one target. Where they need different values, `per_row` writes an expression that chooses.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ci_matrix.fleet.cells import Cell, image_node, runs_on_node
from ci_matrix.fleet.routing import Route
from ci_matrix.project.model import Project
from ci_matrix.project.workflow_syntax import is_computed, replace_expressions, split_expressions
from ci_matrix.render.yaml_text import Entries, Placed, entries, put
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.vendor import Rules
from ci_matrix.workflows.expressions import is_known, literal, sole_expression, substitute

_NO_LABEL = "${{ fromJSON('[]') }}"  # GitHub splices a list into the list around it
_WORD = r"""(?:"[^"]*"|'[^']*'|\S)+"""
_OPTION = re.compile(rf"(--?[a-z][\w-]*)(?:(?:=|\s+)(?![-\s])({_WORD}))?(?!\S)|{_WORD}")
_REPEATABLE = {"-e", "-v", "--device", "--cap-add", "--group-add", "--security-opt"}
_DEVICE_FLAGS = {"--device", "--group-add", "--privileged", "--runtime"}
_SHORT_FORMS = {"--env": "-e", "--volume": "-v"}

_Scalar = str | float | None


def runs_on(cells: Sequence[Cell], routes: Mapping[Cell, Route]) -> Any:
    """Returns a target's `runs-on` as typed, with the label that routing added."""
    typed = runs_on_node(cells[0].job, cells[0].target)
    assert typed
    if not any(routes[cell].label for cell in cells):
        return typed

    def as_json(cell: Cell) -> str:
        routed = routes[cell].runs_on
        return json.dumps(routed.to_value()) if routed else f"${{{{ toJSON({_as_expression(typed.text or '')}) }}}}"

    def label(cell: Cell) -> str:
        # A row that needs no label asks again for one that it has.
        return routes[cell].label or next(iter(cell.runs_on.labels if cell.runs_on else ()), _NO_LABEL)

    if typed.text and any(cell.runs_on and cell.runs_on.group for cell in cells):  # an expression gives a map
        return f"${{{{ fromJSON({_as_expression(per_row(cells, as_json))}) }}}}"
    if not typed.entries:
        return (*typed.texts(), per_row(cells, label))
    tree, labels = entries(typed), typed.get("labels")
    put(tree, "labels", (*(labels.texts() if labels else ()), per_row(cells, label)))
    return tree


def control_runs_on(project: Project) -> str | tuple[str, ...] | Entries:
    """Returns the `runs-on` of the jobs that need no accelerator: the watchdog and the aggregates."""
    chosen = project.settings.control_runs_on
    if not chosen or not (chosen.group or chosen.labels):
        return "ubuntu-latest"
    if chosen.group:
        return {"group": chosen.group, "labels": chosen.labels} if chosen.labels else {"group": chosen.group}
    return chosen.labels if len(chosen.labels) > 1 else chosen.labels[0]


def image_of(cells: Sequence[Cell]) -> str:
    """Returns the image's reference, or an expression for it. It is empty where there is none, or it may be a map."""
    job = cells[0].job
    node = image_node(job, cells[0].target)
    typed = (node.text or "").strip() if node else ""
    may_be_a_map = node is job.node.get("container") and sole_expression(typed) is not None
    if not may_be_a_map and not any(cell.image and cell.image.alias for cell in cells):
        return typed

    def reference(cell: Cell) -> str:
        text = (cell.image.reference if cell.image else None) or ""
        return "" if may_be_a_map and is_computed(text) else text

    return per_row(cells, reference)


def container(cells: Sequence[Cell], routes: Mapping[Cell, Route]) -> Any:
    """Returns a target's `container:`, or None where its steps run on the host."""
    keys, own = cells[0].target.keys, cells[0].job.node.get("container")
    image = image_of(cells) if keys.image else ""
    if not keys.container or not (image or (own and not own.is_null)):
        return None
    if not image and not keys.options:
        return own
    tree: Entries = entries(own) if own and own.entries else {"image": own}
    if image:
        # The choice of image is made in the sources, and some vendors publish no tag but `latest`.
        is_floating = is_computed(image) or image.endswith(":latest") or ":" not in image.rpartition("/")[2]
        tree.pop("image", None)
        tree = {"image": Placed(image, beside="# zizmor: ignore[unpinned-images]" if is_floating else ""), **tree}
    if options := per_row(cells, lambda cell: _container_options(cell, routes[cell])):
        put(tree, "options", options)
    else:
        tree.pop("options", None)
    return tree


# A container's options


def _container_options(cell: Cell, route: Route) -> str:
    """Returns the target's options, or else the job's, and in either case those by which it reaches its devices."""
    job, keys, software = cell.job.node, cell.target.keys, cell.needs.software
    every_vendor = [vendor.rules for vendor in VENDORS.values()]
    ours = [VENDORS[software.kind].rules] if software else every_vendor
    typed = (job.text_at("container", "options") or "").strip()
    # Docker refuses to start a container that asks for another vendor's runtime or devices.
    asked_for = [rules for rules in every_vendor if _asks_for_devices(rules, typed)]
    options = _keep(typed, lambda option: option.belongs_to(ours) or not option.belongs_to(asked_for))
    if keys.options:
        options = _keep(options, lambda option: option.flag in _DEVICE_FLAGS or option.belongs_to(ours))
    # Devices can be asked for in the container's `env` too, and an expression may hide them.
    asked = " ".join([substitute(options, {"matrix": cell.row}), *job.entries_at("container", "env")])
    if keys.image and software and not is_computed(asked) and not _asks_for_devices(ours[0], asked):
        # Where each device is named, only those that every runner has can be asked for.
        fewest = min((runner.host.devices or 0 for runner in route.reached), default=0)
        options = _override(ours[0].options_for(fewest or cell.needs.devices or 1), options)
    return _override(options, keys.options.strip()) if keys.options else options


@dataclass(frozen=True)
class _Option:
    """One option of `docker create`. Two are equal if they differ only in spelling."""

    typed: str = field(compare=False)
    flag: str  # the whole word, for one that is no flag
    value: str

    @property
    def setting(self) -> tuple[str, str]:
        """Returns what it sets, so that a later option for the same thing can take its place."""
        return self.flag, re.split("[=:]", self.value)[0] if self.flag in _REPEATABLE else ""

    def belongs_to(self, vendors: Sequence[Rules]) -> bool:
        """Says whether it asks for one of these vendors' devices, or is among their usual options."""
        return any(_asks_for_devices(rules, self.typed) or self in _parse(rules.container_options) for rules in vendors)


def _parse(options: str) -> list[_Option]:
    """Splits a text into its options. An expression is masked first, so that it stays in one word."""
    masked = replace_expressions(options, lambda inside: "$" * len("${{" + inside + "}}"))
    parsed = []
    for match in _OPTION.finditer(masked):
        typed, flag, value = (options[match.start(group) : match.end(group)] for group in range(3))
        parsed.append(_Option(typed, _SHORT_FORMS.get(flag, flag) or typed, value.strip("'\"").lower()))
    return parsed


def _asks_for_devices(rules: Rules, options: str) -> bool:
    return bool(re.search(rules.hints["options"], options, re.IGNORECASE))


def _override(base: str, chosen: str) -> str:
    """Returns the chosen options, after those of the base that they do not set."""
    taken = {option.setting for option in _parse(chosen)}
    return f"{_keep(base, lambda option: option.setting not in taken)} {chosen}".strip()


def _keep(options: str, is_kept: Callable[[_Option], bool]) -> str:
    """Returns the options that pass a test. If all do, the text stays as typed."""
    every = _parse(options)
    kept = [option.typed for option in every if is_kept(option)]
    return options if len(kept) == len(every) else " ".join(kept)


# One value for all rows of a matrix


def per_row(cells: Sequence[Cell], value_of: Callable[[Cell], str]) -> str:
    """Returns one value that is right for each row: plain text if they agree, or an expression that reads `matrix`."""
    values = [value_of(cell) for cell in cells]
    if len(set(values)) == 1:
        return values[0]
    rows = [dict(_leaves("matrix", cell.row)) for cell in cells]
    paths = _deciding_paths(rows, values)
    conditions: dict[str, dict[str, None]] = {}
    for row, value in zip(rows, values, strict=True):
        tests = [f"{path} == {literal(row.get(path))}" for path in paths]
        conditions.setdefault(value, {})[" && ".join(tests)] = None
    # Last comes what no test can select: the value of a row known only at run time, or one that is falsy.
    unknown = [value for cell, value in zip(cells, values, strict=True) if not is_known(cell.row)]
    fallback = "" if "" in conditions else (unknown or values)[-1]
    choices = [
        f"({' || '.join(tests) or 'false'}) && {_as_expression(value)}"
        for value, tests in conditions.items()
        if value != fallback
    ]
    return "${{ " + " || ".join([*choices, _as_expression(fallback)]) + " }}"


def _leaves(path: str, value: Any) -> Iterator[tuple[str, _Scalar]]:
    """Yields each known scalar within a value, with the path that reads it, such as `matrix.gpu.name`."""
    if isinstance(value, dict):
        for name, part in value.items():
            is_plain = name.replace("-", "_").isidentifier() and name.isascii()
            yield from _leaves(f"{path}.{name}" if is_plain else f"{path}[{literal(name)}]", part)
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from _leaves(f"{path}[{index}]", part)
    elif is_known(value):
        yield path, value


def _deciding_paths(rows: Sequence[dict[str, _Scalar]], values: Sequence[str]) -> list[str]:
    """Returns as few of the rows' paths as still tell apart every two rows whose values differ."""

    def suffice(paths: list[str]) -> bool:
        seen: dict[tuple[str, ...], str] = {}
        keys = (tuple(literal(row.get(path)).lower() for path in paths) for row in rows)
        return all(seen.setdefault(key, value) == value for key, value in zip(keys, values, strict=True))

    kept = every = list(dict.fromkeys(path for row in rows for path in row))
    for path in reversed(every):
        fewer = [other for other in kept if other != path]
        if suffice(fewer):
            kept = fewer
    return kept


def _as_expression(text: str) -> str:
    """Returns the expression, without braces, whose value is what GitHub makes of `text`."""
    if (expression := sole_expression(text)) is not None:
        return f"({expression.strip()})"
    parts = list(split_expressions(text))
    if len(parts) == 1:
        return literal(text)
    template = "".join(
        plain.replace("{", "{{").replace("}", "}}") + ("" if inside is None else f"{{{index}}}")
        for index, (plain, inside) in enumerate(parts)
    )
    return f"format({literal(template)}, {', '.join(inside.strip() for _, inside in parts if inside)})"
