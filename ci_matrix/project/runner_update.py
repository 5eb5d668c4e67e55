"""Records what a live machine has in its runner file, leaving the rest of the file as it is."""

from __future__ import annotations

from ci_matrix.core.escape import one_line
from ci_matrix.project.model import Runner
from ci_matrix.project.yaml_edit import apply_splices, scalar, set_values
from ci_matrix.vendors.fit import is_cut_short, is_vague, same_model, same_version
from ci_matrix.vendors.model import Host


def facts_to_record(recorded: Host, live: Host) -> dict[str, str]:
    """What is new or has changed. Fewer devices are a fault, which a person must accept by hand."""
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


def updated_text(runner: Runner, facts: dict[str, str]) -> str:
    def typed(name: str, text: str) -> str:
        old = runner.node.get(name)
        if old and old.style in ("'", '"') and not set(text) & set("'\"\\"):
            return f"{old.style}{text}{old.style}"
        return text if name == "devices" else scalar(text, in_flow=runner.node.style == "flow")

    values = {name: typed(name, text) for name, text in facts.items()}
    return apply_splices(runner.node.source.text, set_values(runner.node, values))
