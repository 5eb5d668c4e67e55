"""Any other accelerator, such as a TPU. It has inventory, routing and the guard, but no rules and no probe."""

from __future__ import annotations

from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.vendor import Rules, Vendor

RULES = Rules.load("other")


def judge(release: str, host: Host) -> Finding:
    """Says that nothing was compared. It is only a note, since the team chose the kind and can do nothing about it."""
    message = "ci-matrix has no rules for `kind: other`, so the job's software was not compared with it"
    fix = "say what you have seen under `compatibility:`, or pin a driver with `requires:`"
    return Finding("no-rules", Level.NOTE, Verdict.UNKNOWN, message, fix)


VENDOR = Vendor(RULES, judge)
