"""What a sweep has read, built by hand for the tests of its pure decisions. Times are hours before NOW."""

import itertools
from datetime import datetime, timedelta, timezone

from ci_matrix.collect.examine import Case
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github.model import Job, RegisteredWorkflow, Run
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.hits import Hit
from ci_matrix.watchdog.watched import Watched

NOW = datetime(2026, 3, 31, 12, tzinfo=timezone.utc)
_ids = itertools.count(1)


def before(hours):
    return NOW - timedelta(hours=hours)


def run(hours=3, conclusion="failure", event="schedule"):
    status = "completed" if conclusion else "in_progress"
    facts = {"event": event, "status": status, "conclusion": conclusion, "created_at": before(hours)}
    return Run(id=next(_ids), workflow_id=1, head_sha="a", **facts)


def job(name="tests", conclusion="failure", hours=3, runner="x", labels=("gpu",)):
    times = {"created_at": before(hours), "started_at": before(hours)}
    return Job(id=next(_ids), name=name, conclusion=conclusion, runner_name=runner, labels=labels, **times)


def case(its_run, its_job, verdict, *, cause="", sure=False, stalled=False, **fields):
    diagnosis = Cause(Verdict(verdict), "rule", "reason", cause=cause, sure=sure, stalled=stalled)
    return Case(its_run, its_job, diagnosis, **fields)


def watched(*cases, state="active", **fields):
    each = Watched(RegisteredWorkflow(id=1, state=state), cases=list(cases), **fields)
    for one in cases:
        each.listed.setdefault(one.run, []).append(one.job)
    each.runs = sorted(each.listed, key=lambda one: one.began, reverse=True)
    return each


def hit(verdict="hung", hours=9, name="tests", **fields):
    defaults = {"execution": f"{name}-{hours}", "workflow": 1, "at": before(hours), "ended": before(hours)}
    named = {"job": name, "job_key": name and short_hash(name), "runner": "x", "labels": ("gpu",)}
    return Hit(verdict=Verdict(verdict), **defaults | named | fields)
