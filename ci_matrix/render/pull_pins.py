"""Carries a bot's bumps of actions from the rendered files back to where they are set."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.model import Project, Workflow
from ci_matrix.project.steps import steps_of
from ci_matrix.project.yaml_edit import (
    Splice,
    apply_splices,
    comment_after,
    line_end,
    replace_value,
    scalar,
    set_values,
)
from ci_matrix.project.yaml_nodes import Node, parse_yaml
from ci_matrix.render.changes import Change
from ci_matrix.render.files import is_rendered, output_path
from ci_matrix.render.pins import ACTION_COPY, DEFAULT_PINS, Pin, own_action, pin_of

_Place = tuple[str, int]  # a job's id, and a step's index in it; -1 for the job itself


def pulled_sources(project: Project, changes: list[Change]) -> dict[str, str]:
    """The new text of each of the project's files that has a pin to take over."""
    workflows = {output_path(project, workflow): workflow for workflow in project.workflows}
    edited: dict[str, str] = {}
    own: dict[str, Pin] = {}
    for change in changes:
        bumps = list(_bumps(change))
        own |= {old: new for _, old, new in bumps}
        if (workflow := workflows.get(change.path)) and (splices := list(_source_splices(workflow, bumps))):
            edited[workflow.file] = apply_splices(workflow.node.source.text, splices)
    settings = project.settings_node
    text = _edited_settings(project, own)
    return edited if text == settings.source.text else {**edited, settings.source.name: text}


def _bumps(change: Change) -> Iterator[tuple[str, str, Pin]]:
    """The job, what render would write, and what the file has instead."""
    is_comparable = change.path == f"{ACTION_COPY}/action.yml" or is_rendered(change.path, change.old or "")
    if not change.old or not change.new or not is_comparable:
        return
    try:
        found = _uses(parse_yaml(change.old, change.path))
    except BadInputError:
        return
    for place, ours in _uses(parse_yaml(change.new.decode(), change.path)).items():
        old, new = ours.text or "", (found[place].text if place in found else None) or ""
        if old != new and _action_name(old) == _action_name(new) and new.isprintable():
            yield place[0], old, Pin(new, comment_after(found[place]))


def _uses(root: Node) -> dict[_Place, Node]:
    owners = {name: job for name, (_, job) in root.entries_at("jobs").items()} or {"runs": root.get("runs") or root}
    return {
        (name, index): node
        for name, owner in owners.items()
        for index, step in enumerate([owner, *steps_of(owner)], -1)
        if (node := step.get("uses"))
    }


def _action_name(uses: str) -> str:
    name = uses.partition("@")[0]
    return name.rsplit(":", 1)[0] if name.count(":") > 1 else name  # docker://IMAGE:TAG


def _source_splices(workflow: Workflow, bumps: list[tuple[str, str, Pin]]) -> Iterator[Splice]:
    taken: set[int] = set()
    for (job, _), node in _uses(workflow.node).items():
        written = node.origin or node
        for rendered_job, old, new in bumps:
            if (
                old == node.text
                and job in (rendered_job, rendered_job.rpartition("--")[0])
                and written.start not in taken
            ):
                taken.add(written.start)
                yield from _repinned(written, new.uses, new.comment)


def _repinned(node: Node, value: str, comment: str) -> Iterator[Splice]:
    quote = node.style if node.style in ("'", '"') and not set(value) & set("'\"\\") else ""
    yield replace_value(node, f"{quote}{value}{quote}" if quote else scalar(value, in_flow=node.in_flow))
    end = line_end(node.source.text, node.end)
    rest = node.source.text[node.end : end].strip()
    if comment and comment != comment_after(node) and (not rest or rest.startswith("#")):
        yield Splice(node.end, end, f" {comment}")


def _edited_settings(project: Project, bumps: Mapping[str, Pin]) -> str:
    node = project.settings_node
    splices: list[Splice] = []
    place, _, ref = own_action(project).uses.partition("@")
    bumped = bumps.get(f"{place}@{ref}") or bumps.get(f"{place}/watchdog@{ref}")
    if bumped and (action := node.get("action")):
        splices += _repinned(action, f"{place}@{bumped.uses.partition('@')[2]}", bumped.comment)
    text = apply_splices(node.source.text, splices)
    for name in DEFAULT_PINS:
        if new := bumps.get(pin_of(project, name).uses):
            text = _with_pin(text, node.source.name, name, new)
    return text


def _with_pin(text: str, file: str, name: str, pin: Pin) -> str:
    """First the key with a placeholder, and then its value and comment as for any other."""
    root = parse_yaml(text, file)
    pins = root.get("pins")
    if pins and pins.shape == "map":
        text = apply_splices(text, set_values(pins, {} if name in pins.entries else {name: "x"}))
    else:
        value = f"{{{name}: x}}" if root.style == "flow" else f"\n{' ' * (root.column + 2)}{name}: x"
        text = apply_splices(text, set_values(root, {"pins": value})).replace("pins: \n", "pins:\n")
    node = parse_yaml(text, file).get("pins", name)
    assert node
    return apply_splices(text, _repinned(node, pin.uses.partition("@")[2], pin.comment))
