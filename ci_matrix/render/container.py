"""Where a target's job runs: its `runs-on`, its image and its container."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ci_matrix.fleet.cells import Cell, image_node, runs_on_node
from ci_matrix.fleet.routing import Route
from ci_matrix.project.fields import is_computed
from ci_matrix.render.container_options import container_options
from ci_matrix.render.per_row import as_expression, per_row
from ci_matrix.render.yaml_text import Entries, Placed, entries, put
from ci_matrix.workflows.expressions import sole_expression

_NO_LABEL = "${{ fromJSON('[]') }}"  # GitHub splices a list into the list around it


def runs_on(cells: Sequence[Cell], routes: Mapping[Cell, Route]) -> Any:
    """As typed, with the label that routing added."""
    typed = runs_on_node(cells[0].job, cells[0].target)
    assert typed
    if not any(routes[cell].label for cell in cells):
        return typed
    if typed.text and any(cell.runs_on and cell.runs_on.group for cell in cells):  # an expression gives a map
        as_typed = f"${{{{ toJSON({as_expression(typed.text)}) }}}}"
        chosen = per_row(cells, lambda c: json.dumps(to.to_value()) if (to := routes[c].runs_on) else as_typed)
        return f"${{{{ fromJSON({as_expression(chosen)}) }}}}"

    def label(cell: Cell) -> str:
        # A row that needs no label asks again for one that it has.
        return routes[cell].label or next(iter(cell.runs_on.labels if cell.runs_on else ()), _NO_LABEL)

    labels = typed.get("labels") if typed.entries else typed
    extended = (*(labels.texts() if labels else ()), per_row(cells, label))
    if not typed.entries:
        return extended
    tree = entries(typed)
    put(tree, "labels", extended)
    return tree


def image_of(cells: Sequence[Cell]) -> str:
    """The reference, or an expression for it. Empty where there is none, or it may not be text."""
    cell = cells[0]
    node = image_node(cell.job, cell.target)
    typed = (node.text or "").strip() if node else ""
    may_be_a_map = node is cell.job.node.get("container") and sole_expression(typed) is not None
    if not may_be_a_map and not any(each.image and each.image.alias for each in cells):
        return typed

    def reference(each: Cell) -> str:
        text = (each.image.reference if each.image else None) or ""
        return "" if may_be_a_map and is_computed(text) else text

    return per_row(cells, reference)


def container(cells: Sequence[Cell], routes: Mapping[Cell, Route]) -> Any:
    """None where the steps run on the host."""
    job, keys = cells[0].job, cells[0].target.keys
    own = job.node.get("container")
    image = image_of(cells) if keys.image else ""
    if not keys.container or not (image or (own and not own.is_null)):
        return None
    if own and not image and not keys.options:
        return own
    tree: Entries = entries(own) if own and own.entries else {"image": own}
    if image:
        # The choice of image is made in the sources, and some vendors publish no tag but `latest`.
        is_floating = is_computed(image) or image.endswith(":latest") or ":" not in image.rpartition("/")[2]
        tree.pop("image", None)
        tree = {"image": Placed(image, beside="# zizmor: ignore[unpinned-images]" * is_floating), **tree}
    if options := container_options(cells, routes):
        put(tree, "options", options)
    else:
        tree.pop("options", None)
    return tree
