"""Converts the issues of earlier releases as they are loaded, so that no other code knows of them. Pure.

It reads ci-matrix's own English, since those releases stored less. tests/released/ has what each one wrote.

| Release | Differs in that it |
|---|---|
| 7a4290c | kept an issue for each job and verdict, and named the jobs only in its text |
| b518029 | stored no title and no suspicion; like 7a4290c, it quoted a job's unmasked words |
| c30ec3d | stored no facts, and keyed a mismatch or drift by the numbers in its reason |
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from pydantic import AwareDatetime, BaseModel

from ci_matrix.agent.record import short_hash
from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.grouping import CauseGroup, group_by_cause
from ci_matrix.diagnosis.judge import QUEUE_LIMIT, by_the_clock, unseen_runners
from ci_matrix.diagnosis.model import COMPARED, without_row
from ci_matrix.diagnosis.older_findings import facts_in
from ci_matrix.github.model import Issue
from ci_matrix.watchdog.occurrences import MARKER, OVERFLOW, Marker, Occurrence, pack_marker, read_marker, unpack_marker

_EVIDENCE = re.compile(
    r"^### Evidence\s+(?P<fence>`{3,})text\r?$(?P<lines>.*?)(?:^(?P=fence)\s*?$\s*|\Z)", re.MULTILINE | re.DOTALL
)
# With this line, an issue began to quote a step's script, commands and output.
_QUOTED_STEP = re.compile(r"^[Ss]tep: ", re.MULTILINE)

_FIRST_MARKER = re.compile(r"<!-- ci-matrix (\{[^\n]{1,8000}\}) -->")
_FIRST_LINK = r"\[`+ ?(?P<name>.+?) ?`+\]\((?P<url>[^)]+?(?:/runs/(?P<run>\d{1,18})(?:/job/(?P<job>\d{1,18}))?)?)\)"
_FIRST_WORKFLOW = re.compile(rf"^- Workflow: {_FIRST_LINK}", re.MULTILINE)
_FIRST_JOB = re.compile(rf"^- {_FIRST_LINK}(?: on `+ ?(?P<runner>.+?) ?`+,)?", re.MULTILINE)
_FIRST_RULES = {  # by words of the reason
    "stopped answering GitHub": "runner-lost",
    "and usually takes": "overdue",
    "it has waited": "queue-waiting",
    "no runner": "queue-expired",
    "GitHub ended the job": "job-timeout",
    "its schedule was due": "schedule-missed",
    "disabled": "schedule-disabled",
}


def converted(issue: Issue, save_body: Callable[[str], object]) -> Issue:
    """Returns the issue with the marker that this release would have given it.

    An open issue that quotes a job's unmasked words is saved without them at once. All else, and a closed issue, is
    saved only when the issue has news.
    """
    body = without_unmasked_text(issue.body)
    if body != issue.body and issue.state == "open":
        save_body(body)
    stored = unpack_marker(body)
    if marker := read_marker(body):
        if "version" not in stored:
            body = MARKER.sub(str(_from_packed(marker, stored)), body, count=1)
    elif found := _FIRST_MARKER.search(body):
        with contextlib.suppress(ValueError):
            marker = _from_first_release(_FirstMarker.model_validate_json(found[1]), issue, body)
            body = body.replace(found[0], str(marker), 1)
    return issue.model_copy(update={"body": body})


def without_unmasked_text(body: str) -> str:
    """Returns an issue's body without what it quotes of a job's own words, in its text and in its marker."""
    if marker := read_marker(body):
        stored = unpack_marker(body)
        if "version" in stored or stored.get("is_masked"):
            return body
        for occurrence, fields in zip(marker.occurrences, stored.get("hits", ()), strict=False):
            if any(map(_QUOTED_STEP.match, occurrence.lines)):
                del fields["lines"]
                stored["is_masked"] = True
        if stored.get("is_masked"):
            body = MARKER.sub(pack_marker(stored), body, count=1)
    elif not _FIRST_MARKER.search(body):
        return body
    return _EVIDENCE.sub(lambda section: "" if _QUOTED_STEP.search(section[0]) else section[0], body)


def _from_packed(marker: Marker, stored: dict[str, Any]) -> Marker:
    """Converts a marker of b518029 or c30ec3d."""
    occurrences = tuple(map(_completed, marker.occurrences, stored.get("hits", ())))
    if not occurrences:
        return marker
    group = OVERFLOW if marker.key == OVERFLOW.key else _group_of(occurrences, marker.key)
    key = group.key if occurrences[0].verdict in COMPARED else marker.key
    return marker.changed(key=key, occurrences=occurrences, title=marker.title or group.title)


def _completed(occurrence: Occurrence, stored: dict[str, Any]) -> Occurrence:
    """Adds what was not stored: an occurrence's facts, and that it is only suspected."""
    if occurrence.verdict in COMPARED:
        return occurrence.changed(facts=facts_in(occurrence.reason))
    key = str(stored.get("cause", ""))
    if key and key != occurrence.cause.key:
        occurrence = occurrence.changed(detail=key.partition(":")[2])
    if "suspected" not in stored and occurrence.rule == "overdue":
        reason = by_the_clock(occurrence.reason, has_ended=bool(occurrence.ended))
        return occurrence.changed(suspected=True, reason=reason)
    if "suspected" not in stored and occurrence.rule == "queue-waiting":
        reason, fix = unseen_runners(occurrence.labels, f"{format_duration(QUEUE_LIMIT)} or more")
        return occurrence.changed(suspected=True, reason=reason, fix=fix)
    return occurrence


def _group_of(occurrences: tuple[Occurrence, ...], key: str) -> CauseGroup:
    return group_by_cause([each.result for each in occurrences], [key])[0]


class _FirstMarker(BaseModel):
    key: str
    workflow: int
    verdict: Verdict
    at: AwareDatetime
    jobs: list[str] = []  # hashes of their names


def _from_first_release(first: _FirstMarker, issue: Issue, body: str) -> Marker:
    """Converts a marker of 7a4290c, with the help of the issue's text.

    An open issue keeps its old key, so the sweep moves its occurrences to their cause's, and renames it. A closed
    one gets that key now, so that it reopens when the cause returns.
    """
    reason, fix = _paragraph(first.verdict.value, body), _paragraph("Fix", body)
    workflow, evidence = _FIRST_WORKFLOW.search(body), _EVIDENCE.search(body)
    labels = re.search(r"with the labels (.+) took the job", reason)
    is_going = bool(re.search("is still running|has waited", reason))
    shared = Occurrence(
        execution=short_hash([first.workflow, first.verdict, str(first.at)]),
        workflow=first.workflow,
        verdict=first.verdict,
        at=first.at,
        workflow_name=workflow["name"] if workflow else "",
        url=workflow["url"] if workflow else "",
        labels=tuple(labels[1].split(", ")) if labels else (),
        ended=first.at if first.jobs and not is_going else None,
        rule=next((rule for words, rule in _FIRST_RULES.items() if words in reason), "run-record"),
        reason=reason,
        fix=fix,
        lines=tuple(evidence["lines"].strip().splitlines()) if evidence else (),
    )
    shared = _completed(shared, {})
    listed = {short_hash(found["name"]): found for found in _FIRST_JOB.finditer(body)}
    jobs = []
    for job_key in first.jobs:
        job = shared.changed(execution=short_hash([first.key, job_key]), job_key=job_key)
        if own := listed.get(job_key):
            ids = {"run_id": own["run"] and int(own["run"]), "job_id": own["job"] and int(own["job"])}
            job = job.changed(job=own["name"], url=own["url"], runner=own["runner"] or "", **ids)
        elif other := next(iter(listed.values()), None):  # only twenty rows were listed
            job = job.changed(job=f"{without_row(other['name'])} (...)", runner=other["runner"] or "", is_inferred=True)
        jobs.append(job)
    occurrences = tuple(jobs) or (shared,)
    key = first.key if issue.state == "open" else _group_of(occurrences, first.key).key
    # A title that does not start so is a person's, and then it differs from this one.
    title = issue.title.removeprefix("ci-matrix: ")
    return Marker(key=key, occurrences=occurrences, nights=(shared.night,), title=title).shortened()


def _paragraph(label: str, body: str) -> str:
    """Returns the plain text of the line that starts with `**LABEL**: `."""
    found = re.search(rf"^\*\*{label}\*\*: (.*?)\r?$", body, re.MULTILINE)
    return re.sub(r"\\(.)", r"\1", found[1]) if found else ""
