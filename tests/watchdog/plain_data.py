"""What a sweep has read, built by hand for the tests of its pure decisions. Times are hours before NOW."""

import itertools
from collections import namedtuple
from dataclasses import replace
from datetime import datetime, timedelta, timezone

from ci_matrix.agent.record import short_hash
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import Cause, JobResult
from ci_matrix.github.model import Job, RegisteredWorkflow, Run
from ci_matrix.watchdog.occurrences import Occurrence
from ci_matrix.watchdog.watchlist import Watched

NOW = datetime(2026, 3, 31, 12, tzinfo=timezone.utc)
Case = namedtuple("Case", "run job result")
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


def compared(value):
    """Returns the facts of a mismatch with this driver."""
    return ("subject", "driver"), ("actual", value)


def case(its_run, its_job, verdict, *, facts=(), sure=False, stalled=False, **fields):
    cause = Cause(Verdict(verdict), "rule", "reason", facts=facts, sure=sure, stalled=stalled)
    return Case(its_run, its_job, replace(JobResult.of_job(its_run, its_job, cause, NOW), **fields))


def watched(*cases, state="active", **fields):
    each = Watched(RegisteredWorkflow(id=1, state=state), results=[one.result for one in cases], **fields)
    for one in cases:
        each.listed.setdefault(one.run, []).append(one.job)
    each.runs = sorted(each.listed, key=lambda one: one.began, reverse=True)
    return each


def occurrence(verdict="hung", hours=9, name="tests", **fields):
    defaults = {"execution": f"{name}-{hours}", "workflow": 1, "at": before(hours), "ended": before(hours)}
    named = {"job": name, "job_key": name and short_hash(name), "runner": "x", "labels": ("gpu",), "rule": "rule"}
    return Occurrence(verdict=Verdict(verdict), **defaults | named | fields)
