from dataclasses import replace
from datetime import timedelta

import pytest

from ci_matrix.collect.nightlies import UnreadRun
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.job_runs import from_record
from ci_matrix.diagnosis.model import Cause
from ci_matrix.report.standing import Standing, cause_key, standing_of
from tests.support.records import FIRST_NIGHT, night

VERDICTS = {"p": "passed", "f": "failed", "c": "cancelled", "r": "running"}


def job(day, verdict, workflow="nightly", **diagnosis):
    found = Cause(Verdict(verdict), **{"rule": "rule", "reason": "reason", **diagnosis})
    return replace(from_record(night(day)), diagnosis=found, passed=verdict == "passed", workflow=workflow)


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
    assert standing_of(runs, [UnreadRun("nightly", start, True, None) for start in starts], now) is standing


@pytest.mark.parametrize(
    ("verdict", "both", "other", "is_shared"),
    [
        ("hung", {}, {"reason": "after 16m"}, True),
        ("hung", {}, {"workflow": "other"}, False),
        ("failed", {"cause": "test_a"}, {"workflow": "other"}, True),
        ("failed", {"cause": "test_a"}, {"cause": "test_b"}, False),
        ("mismatch", {}, {"workflow": "other"}, True),
        ("mismatch", {}, {"reason": "other versions"}, False),
        ("runner-fault", {}, {"workflow": "other", "reason": "device 3"}, True),
        ("runner-fault", {}, {"rule": "other"}, False),
    ],
)
def test_which_jobs_share_a_cause(verdict, both, other, is_shared):
    assert (cause_key(job(0, verdict, **both)) == cause_key(job(0, verdict, **both | other))) is is_shared
