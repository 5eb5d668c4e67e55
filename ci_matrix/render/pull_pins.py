"""Carries a bot's bumps of actions from the rendered files back to where they are set, for `render --pull-pins`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ci_matrix.core.errors import BadInputError
from ci_matrix.project.model import Project, Workflow
from ci_matrix.project.workflow_syntax import steps_of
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
from ci_matrix.render.actions import ACTION_COPY, DEFAULT_PINS, Pin, own_action, pin_of, watchdog_action
from ci_matrix.render.changes import Change
from ci_matrix.render.output import is_rendered, output_path


class _Bump(NamedTuple):
    job: str  # its id in the rendered file
    old: str  # the `uses:` that render would write
    new: Pin  # what the file has instead


def pulled_sources(project: Project, changes: list[Change]) -> dict[str, str]:
    """Returns the new text of each of the project's files that has a pin to take over."""
    workflows = {output_path(project, workflow): workflow for workflow in project.workflows}
    edited: dict[str, str] = {}
    bumped: dict[str, Pin] = {}
    for change in changes:
        bumps = list(_bumps(change))
        bumped |= {bump.old: bump.new for bump in bumps}
        workflow = workflows.get(change.path)
        if workflow and (splices := list(_source_splices(workflow, bumps))):
            edited[workflow.file] = apply_splices(workflow.node.source.text, splices)
    settings, text = project.settings_node.source, _edited_settings(project, bumped)
    if text != settings.text:
        edited[settings.name] = text
    return edited


def differ_only_in_pins(project: Project, changes: list[Change]) -> bool:
    """Says whether the files on disk differ from render's only by bumps that can be carried back."""

    def without_pins(text: str) -> list[str]:
        return [line.partition("uses:")[0] for line in text.split("\n")]

    is_alike = all(
        c.old and c.new and without_pins(c.old) == without_pins(c.new.decode(errors="replace")) for c in changes
    )
    return is_alike and bool(pulled_sources(project, changes))


def _bumps(change: Change) -> Iterator[_Bump]:
    """Yields each action of which a rendered file on disk has another version than render would write."""
    is_comparable = change.path == f"{ACTION_COPY}/action.yml" or is_rendered(change.path, change.old or "")
    if not change.old or not change.new or not is_comparable:
        return
    try:
        found = _uses(parse_yaml(change.old, change.path))
    except BadInputError:
        return
    for place, ours in _uses(parse_yaml(change.new.decode(), change.path)).items():
        if place in found:
            old, new = ours.text or "", found[place].text or ""
            if old != new and _without_version(old) == _without_version(new) and new.isprintable():
                yield _Bump(place[0], old, Pin(new, comment_after(found[place])))


def _uses(root: Node) -> dict[tuple[str, int], Node]:
    """Returns each `uses:` of a workflow or an action, by its job's id and its step's index; -1 is the job itself."""
    owners = root.values_at("jobs") or {"runs": root.get("runs") or root}
    found = {}
    for name, owner in owners.items():
        for index, step in enumerate([owner, *steps_of(owner)], -1):
            if node := step.get("uses"):
                found[name, index] = node
    return found


def _without_version(uses: str) -> str:
    name = uses.partition("@")[0]
    return name.rsplit(":", 1)[0] if name.count(":") > 1 else name  # docker://IMAGE:TAG


def _source_splices(workflow: Workflow, bumps: list[_Bump]) -> Iterator[Splice]:
    """Yields the edits that take bumps into a source. A value with several aliases is edited once, at its anchor."""
    edited: set[Node] = set()
    for (job, _), node in _uses(workflow.node).items():
        written = node.origin or node
        for bump in bumps:
            is_same_job = job in (bump.job, bump.job.rpartition("--")[0])  # a target's job is JOB--TARGET
            if is_same_job and bump.old == node.text and written not in edited:
                edited.add(written)
                yield from _repinned(written, bump.new.uses, bump.new.comment)


def _repinned(node: Node, value: str, comment: str) -> Iterator[Splice]:
    """Yields the edits that set a value, and its comment if nothing else follows on its line."""
    yield replace_value(node, scalar(value, in_flow=node.in_flow, like=node))
    end = line_end(node.source.text, node.end)
    rest = node.source.text[node.end : end].strip()
    if comment and comment != comment_after(node) and (not rest or rest.startswith("#")):
        yield Splice(node.end, end, f" {comment}")


def _edited_settings(project: Project, bumped: Mapping[str, Pin]) -> str:
    """Returns the text of ci-matrix.yaml with the bumps of the actions that render itself adds."""
    source, node = project.settings_node.source, project.settings_node.get("action")
    text, action = source.text, own_action(project).uses
    if node and (new := bumped.get(action) or bumped.get(watchdog_action(project).uses)):
        value = f"{action.partition('@')[0]}@{new.uses.partition('@')[2]}"
        text = apply_splices(text, _repinned(node, value, new.comment))
    for name in DEFAULT_PINS:
        if new := bumped.get(pin_of(project, name).uses):
            text = _with_pin(text, source.name, name, new)
    return text


def _with_pin(text: str, file: str, name: str, pin: Pin) -> str:
    """Returns the settings' text with one entry of `pins:` set. A missing one is first added with a placeholder."""
    root = parse_yaml(text, file)
    pins = root.get("pins")
    if not pins or pins.shape != "map":
        value = f"{{{name}: x}}" if root.style == "flow" else f"\n{' ' * (root.column + 2)}{name}: x"
        text = apply_splices(text, set_values(root, {"pins": value})).replace("pins: \n", "pins:\n")
    elif name not in pins.entries:
        text = apply_splices(text, set_values(pins, {name: "x"}))
    node = parse_yaml(text, file).get("pins", name)
    assert node
    return apply_splices(text, _repinned(node, pin.uses.partition("@")[2], pin.comment))
