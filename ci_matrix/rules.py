"""The table of every rule that a finding can carry, and the manual's page that is written from it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ci_matrix.diagnosis.logs.messages import COMMON_MESSAGES
from ci_matrix.vendors.registry import VENDORS

_INTRODUCTION = """\
<!-- Written by scripts/write-rules from ci_matrix/rules.yaml and the rules files. -->
# Rules

Each finding names its rule: in brackets on the screen, and as `rule` in JSON. The finding's own message and fix are
more exact than these. [Verdicts](verdicts.md) says what stops a job.
"""


class Rule(NamedTuple):
    id: str
    section: str
    means: str
    fix: str = ""  # none, if the rule only informs


def rule_table() -> dict[str, Rule]:
    """Returns the rules by id. Where several sources describe one, the first is the most general."""
    table: dict[str, Rule] = {}
    for rule in _described():
        table.setdefault(rule.id, rule)
    return table


def rules_page() -> str:
    sections: dict[str, str] = {}
    for rule in rule_table().values():
        sections.setdefault(rule.section, f"\n## {rule.section}\n\n| Rule | Means | Fix |\n|---|---|---|\n")
        sections[rule.section] += f"| `{rule.id}` | {rule.means} | {rule.fix} |\n"
    return _INTRODUCTION + "".join(sections.values())


def _described() -> Iterator[Rule]:
    for section, rules in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()).items():
        yield from (Rule(name, section, **entry) for name, entry in rules.items())
    yield from _of_messages("Causes in a log", [*COMMON_MESSAGES["endings"], *COMMON_MESSAGES["tools"]])
    for kind, vendor in VENDORS.items():
        yield from (Rule(name, f"Only {kind}", **entry) for name, entry in vendor.rules.rule_ids.items())
        yield from _of_messages(f"Only {kind}", [*vendor.rules.faults, *vendor.rules.messages])


def _of_messages(section: str, entries: Sequence[Mapping[str, Any]]) -> Iterator[Rule]:
    return (Rule(each["rule"], section, each["reason"], each.get("fix", "")) for each in entries if "reason" in each)
