"""Records what a live machine has in its runner file, leaving the rest of the file as it is."""

from __future__ import annotations

from ci_matrix.core.escape import one_line
from ci_matrix.project.model import Runner
from ci_matrix.project.yaml_edit import apply_splices, scalar, set_values
from ci_matrix.vendors.fit import is_vague, same_model, same_version
from ci_matrix.vendors.model import Host


def facts_to_record(recorded: Host, live: Host) -> dict[str, str]:
    """What is new or has changed. Fewer devices are a fault, which a person must accept by hand."""
    facts = {}
    is_renamed = live.model and (not recorded.model or same_model(live.kind, recorded.model, live.model) is False)
    if live.model and is_renamed and not is_vague(live.model):
        facts["model"] = one_line(live.model).replace("${{", "")[:200]
    if live.devices and (recorded.devices or 0) < live.devices < 10**6:
        facts["devices"] = str(live.devices)
    for field in ("driver", "firmware"):
        old, new = getattr(recorded, field), getattr(live, field)
        is_more_exact = old and new and new.startswith(f"{old}.")
        if new and (not old or is_more_exact or not same_version(live.kind, field, old, new)):
            facts[field] = new
    return facts


def updated_text(runner: Runner, facts: dict[str, str]) -> str:
    def typed(name: str, text: str) -> str:
        old = runner.node.get(name)
        if old and old.style in ("'", '"') and not set(text) & set("'\"\\"):
            return f"{old.style}{text}{old.style}"
        return text if name == "devices" else scalar(text, in_flow=runner.node.style == "flow")

    values = {name: typed(name, text) for name, text in facts.items()}
    return apply_splices(runner.node.source.text, set_values(runner.node, values))
