"""Makes the text of a new runner file, or of one with newer facts. A text that would not load is never returned."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.escape import one_line
from ci_matrix.project.load import read_runner
from ci_matrix.project.model import Runner
from ci_matrix.project.yaml_edit import append_items, apply_splices, flow_list, scalar, set_values
from ci_matrix.project.yaml_nodes import parse_yaml
from ci_matrix.vendors.fit import is_cut_short, is_vague, same_model, same_version
from ci_matrix.vendors.model import Host
from ci_matrix.workflows.runners import Selector

RUNNER_NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)  # one that can be its file's name anywhere


def new_runner_text(host: Host, selector: Selector, match: str | None = None) -> str:
    """Returns the file of a runner with this host, these labels and this group."""
    texts = {"kind": host.kind, **facts_to_record(Host(host.kind), host), "group": selector.group, "match": match}
    values = {name: text if name == "devices" else scalar(text) for name, text in texts.items() if text}
    if selector.labels:
        values["labels"] = flow_list(selector.labels)
    return _checked("".join(f"{name}: {value}\n" for name, value in values.items()), "a new runner file")


def updated_text(runner: Runner, facts: Mapping[str, str], more_labels: Sequence[str] = ()) -> str:
    """Returns the runner's file with these facts and labels, and the rest of it as it is."""
    in_flow, labels = runner.node.style == "flow", runner.node.get("labels")
    values, splices = {}, []
    for name, text in facts.items():
        old = runner.node.get(name)
        is_bare_number = name == "devices" and not (old and old.style in ("'", '"'))
        values[name] = text if is_bare_number else scalar(text, in_flow=in_flow, like=old)
    if more_labels and labels and labels.items:
        splices.append(append_items(labels, more_labels))
    elif more_labels:
        values["labels"] = flow_list([*runner.labels, *more_labels])
    # One after the other, since the list may end where new keys go.
    node = parse_yaml(apply_splices(runner.node.source.text, splices), runner.file)
    return _checked(apply_splices(node.source.text, set_values(node, values)), runner.file)


def _checked(text: str, file: str) -> str:
    problems: list[Problem] = []
    read_runner(parse_yaml(text, file), problems)
    if problems:
        raise BadInputError(*problems)
    return text


def facts_to_record(recorded: Host, live: Host) -> dict[str, str]:
    """Returns what is new or has changed. Fewer devices are a fault, which a person must accept by hand."""
    facts = {}
    if live.model and _says_more(live.kind, live.model, recorded.model):
        facts["model"] = one_line(live.model).replace("${{", "")[:200]
    if live.devices and (recorded.devices or 0) < live.devices < 10**6:
        facts["devices"] = str(live.devices)
    for field in ("driver", "firmware"):
        old, new = getattr(recorded, field), getattr(live, field)
        is_more_exact = old and new and new.startswith(f"{old}.")
        if new and (not old or is_more_exact or not same_version(live.kind, field, old, new)):
            facts[field] = new
    return facts


def _says_more(kind: str, model: str, recorded: str | None) -> bool:
    """Says whether a live model is worth recording. One that is cut short tells the family, until a whole one comes."""
    if is_vague(model) and not is_cut_short(model):
        return False
    is_completed = bool(recorded and is_cut_short(recorded)) and not is_cut_short(model)
    return not recorded or is_completed or same_model(kind, recorded, model) is False
