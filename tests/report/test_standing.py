from dataclasses import replace
from datetime import timedelta

import pytest

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.grouping import group_by_cause
from ci_matrix.diagnosis.model import Cause
from ci_matrix.diagnosis.saved_records import result_of
from ci_matrix.github.model import Run
from ci_matrix.report.cells import Standing, standing_of
from tests.support.records import FIRST_NIGHT, night

VERDICTS = {"p": "passed", "f": "failed", "c": "cancelled", "r": "running"}


def job(day, verdict, workflow="nightly", runner="runner-x", **cause):
    found = Cause(Verdict(verdict), **{"rule": "rule", "reason": "reason", **cause})
    return replace(result_of(night(day)), cause=found, passed=verdict == "passed", workflow=workflow, runner=runner)


@pytest.mark.parametrize(
    ("nights", "hours_later", "standing"),
    [
        ("ppp.", 12, Standing.PASSING),
        ("ppp.", 14, Standing.STOPPED),
        ("ppf..", 0, Standing.STOPPED),
        ("ppppp..ppppp..ppppp...", 12, Standing.PASSING),
        ("ppppp..ppppp...", 12, Standing.PASSING),
        ("ppppp..ppppp..ppppp....", 0, Standing.STOPPED),
        ("pppppp........ppppp..", 0, Standing.STOPPED),
        ("p......p.......", 12, Standing.PASSING),
        ("p......p........", 0, Standing.STOPPED),
        ("p.......", 0, Standing.PASSING),
        ("p........", 0, Standing.STOPPED),
        ("pf", 0, Standing.BROKEN),
        ("fp", 0, Standing.PASSING),
        ("fc", 0, Standing.BROKEN),
        ("fr", 0, Standing.BROKEN),
        ("pr", 0, Standing.PASSING),
        ("pc", 0, Standing.UNSETTLED),
        ("r", 0, Standing.UNSETTLED),
        ("pp???", 0, Standing.UNSETTLED),
        ("p???p", 0, Standing.PASSING),
        ("pp?..", 0, Standing.STOPPED),
    ],
)
def test_where_a_cell_stands(nights, hours_later, standing):
    """Each letter is a night's verdict, up to today's. A dot is no run, and a question mark one that was not read."""
    runs = [job(day, VERDICTS[sign]) for day, sign in enumerate(nights) if sign in VERDICTS]
    starts = [FIRST_NIGHT + timedelta(days=day) for day, sign in enumerate(nights) if sign == "?"]
    now = FIRST_NIGHT + timedelta(days=len(nights) - 1, hours=hours_later)
    unread = [Run(id=1, workflow_id=1, head_sha="a", created_at=start) for start in starts]
    assert standing_of(runs, unread, now) is standing


@pytest.mark.parametrize(
    ("verdict", "both", "other", "is_shared"),
    [
        ("hung", {}, {"reason": "after 16m"}, True),
        ("hung", {}, {"workflow": "other"}, False),
        ("failed", {"detail": "test_a"}, {"workflow": "other"}, True),
        ("failed", {"detail": "test_a"}, {"detail": "test_b"}, False),
        ("mismatch", {}, {"workflow": "other"}, True),
        ("mismatch", {"facts": (("software", "gaudi 1.20.0"),)}, {"facts": (("software", "gaudi 1.21.0"),)}, False),
        ("runner-fault", {}, {"workflow": "other", "reason": "device 3"}, True),
        ("runner-fault", {}, {"rule": "other"}, True),
        ("runner-fault", {}, {"runner": "runner-y"}, False),
        ("failed", {}, {"workflow": "other"}, False),
    ],
)
def test_which_jobs_share_a_cause(verdict, both, other, is_shared):
    one, another = group_by_cause([job(0, verdict, **both), job(0, verdict, **both | other)])
    assert (one.key == another.key) is is_shared
