"""Keeps the table of rules in step with the code that reports them, and with the manual."""

import re
from pathlib import Path

from ci_matrix.agent.guard.report import FIXES
from ci_matrix.rules import rule_table, rules_page
from tests.support.rule_ids import ids_in_code, ids_in_data

CHECKOUT = Path(__file__).parents[1]
REPORTED = {*ids_in_code(CHECKOUT / "ci_matrix"), *ids_in_data(CHECKOUT / "ci_matrix"), *FIXES}


def test_every_rule_that_can_be_reported_is_in_the_table():
    assert REPORTED - rule_table().keys() == set(), "describe these in ci_matrix/rules.yaml, or a vendor's rule_ids"


def test_every_rule_in_the_table_can_be_reported():
    assert rule_table().keys() - REPORTED == set()


def test_every_description_fits_in_a_cell_and_has_no_blank_to_fill():
    assert [rule.id for rule in rule_table().values() if re.search(r"[|\n]|\{\d\}", rule.means + rule.fix)] == []


def test_the_manual_is_up_to_date():
    assert (CHECKOUT / "docs/rules.md").read_text() == rules_page(), "run scripts/write-rules"
