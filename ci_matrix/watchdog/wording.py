"""What the watchdog writes: issues, statuses and its summary. All that comes from a run stays text. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ci_matrix.agent.record import Record
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.escape import markdown_block, markdown_code, markdown_link, markdown_text, one_line
from ci_matrix.core.findings import Finding
from ci_matrix.github.model import Run, Status
from ci_matrix.watchdog.changes import differences, headline
from ci_matrix.watchdog.examine import Case
from ci_matrix.watchdog.judge import MARKED
from ci_matrix.watchdog.problems import Marker, Trouble
from ci_matrix.watchdog.sweep import Watched

CANCEL_ASKED = "cancel requested"

_JOBS_LISTED, _LINES_QUOTED, _DIFFERENCES_LISTED, _ROWS = 20, 15, 10, 300
_redact = Redactor({})


def issue_title(trouble: Trouble) -> str:
    subject = " / ".join(filter(None, (trouble.watched.name, trouble.subject)))
    return _plain(f"ci-matrix: {trouble.ruling.verdict}: {subject}")[:200]


def issue_body(trouble: Trouble, marker: Marker, comparison: tuple[Run, Record, Record] | None) -> str:
    ruling, watched = trouble.ruling, trouble.watched
    lines = [str(marker), f"**{ruling.verdict}**: {_prose(ruling.reason)}", ""]
    lines += [f"**Fix**: {_prose(ruling.fix)}", ""] if ruling.fix else []
    lines += [f"- Workflow: {markdown_link(watched.name, watched.workflow.html_url)}"]
    for case in trouble.cases[:_JOBS_LISTED]:
        where = f"on {markdown_code(case.job.runner_name)}" if case.job.runner_name else "on no runner"
        lines.append(f"- {markdown_link(case.job.name, case.url)} {where}, {case.run.began:%Y-%m-%d %H:%M} UTC")
    if len(trouble.cases) > _JOBS_LISTED:
        lines.append(f"- and {len(trouble.cases) - _JOBS_LISTED} more jobs")
    if ruling.lines:
        lines += [
            "",
            "### Evidence",
            "",
            markdown_block("\n".join(_redact(line[:4096])[:500] for line in ruling.lines[:_LINES_QUOTED])),
        ]
    if comparison:
        lines += ["", *_comparison(*comparison)]
    if marker.cancelled:
        lines += ["", "The watchdog has asked GitHub to cancel the run."]
    lines += ["", "This issue closes when the job recovers. If you close it, it stays closed until this happens again."]
    return "\n".join(lines)


def recovered_body(body: str, watched: Watched | None) -> str:
    marker, _, rest = body.partition("\n")
    run = watched.examined[0] if watched and watched.examined else None
    return (
        f"{marker}\n**Over**{f', as of {markdown_link(str(run.id), run.html_url)}' if run else ''}. It was:\n\n{rest}"[
            :65_000
        ]
    )


def status_of(watched: Watched, case: Case, is_cancelled: bool) -> Status:
    verdict = case.ruling.verdict
    lead = f"{verdict}, {CANCEL_ASKED}" if is_cancelled else verdict
    return Status(
        context=_plain(f"ci-matrix / {watched.name[:80]} / {case.job.name}")[:250],
        state="failure" if verdict in MARKED else "success",
        description=_plain(f"{lead}: {_redact(case.ruling.reason)}")[:140],
        target_url=case.url,
    )


def summary(rows: Sequence[tuple[str, str, str, str, str]], gaps: Sequence[Finding], done: Sequence[str]) -> str:
    """Each row is a verdict, a workflow, a job, its address and the reason."""
    lines = ["### ci-matrix watchdog", ""]
    lines += [f"- **Not known**: {_prose(gap.message)}; {_prose(gap.fix)}" for gap in gaps]
    lines += [f"- {_prose(deed)}" for deed in done[:_ROWS]]
    lines += (
        ["", "| Verdict | Workflow | Job | Why |", "| --- | --- | --- | --- |"]
        if rows
        else ["No scheduled run was found."]
    )
    for verdict, workflow, job, url, reason in rows[:_ROWS]:
        lines.append(f"| {verdict} | {markdown_code(workflow)} | {markdown_link(job, url)} | {_prose(reason)} |")
    return "\n".join([*lines, ""])


def _comparison(run: Run, good: Record, bad: Record) -> Iterator[str]:
    yield from (f"### Since the last good run, {markdown_link(str(run.id), run.html_url)}", "")
    yield from (f"{_prose(headline(good, bad))}. These are differences, not causes:", "")
    yield from (f"- {_prose(str(difference))}" for difference in differences(good, bad)[:_DIFFERENCES_LISTED])


def _prose(text: str) -> str:
    return markdown_text(_redact(text[:4096])[:600])


def _plain(text: str) -> str:
    """For a title or a status, which take no Markdown but can mention, and in which GitHub refuses emoji."""
    return re.sub("[\U00010000-\U0010ffff]", "?", one_line(text)).replace("@", "(at)").replace("#", "No.")
