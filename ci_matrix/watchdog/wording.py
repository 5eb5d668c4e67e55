"""What the watchdog writes: issues, statuses and its summary. All that comes from a run stays text. Pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from ci_matrix.collect.examine import Case
from ci_matrix.core.escape import markdown_block, markdown_code, markdown_link, markdown_text, one_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis.changes import differences, headline
from ci_matrix.github.model import Run, Status
from ci_matrix.records.record import Record
from ci_matrix.watchdog.hits import Deed, Hit, Outcome, quoted
from ci_matrix.watchdog.markers import Marker
from ci_matrix.watchdog.recovery import awaits_runner, is_over
from ci_matrix.watchdog.watched import Watched

NOTHING_WATCHED = "No scheduled run of a workflow with a self-hosted job was found. `watchdog.include` adds others."
TITLE_START = "ci-matrix: "
SUSPECTED = "suspected"  # in a status, where it is read back

_TITLE_ENDS = _PROVEN, _SUSPECTED, _WITHDRAWN = "", " (suspected)", " (suspicion withdrawn)"
_BODY_LIMIT, _JOB_LIST_LIMIT = 65_000, 14_000  # characters
_NIGHTS_LISTED, _DIFFERENCES_LISTED, _WITHDRAWN_LISTED, _ROWS = 14, 10, 10, 300
_OUTCOMES = {
    Outcome.PASSED: "it has passed since",
    Outcome.STARTED: "it has started since",
    Outcome.AGAIN: "it happened again later",
    Outcome.OTHER_CAUSE: "it now goes wrong for another cause",
    Outcome.REMOVED: "it has been removed or renamed",
    Outcome.UNWATCHED: "its workflow is gone, turned off or no longer watched",
}


def issue_title(marker: Marker) -> str:
    return _title(marker.title, _WITHDRAWN if marker.is_withdrawn else _SUSPECTED if marker.is_suspected else _PROVEN)


def issue_titles(cause: str) -> list[str]:
    """Gives every title that the watchdog may have given to the issue of a cause."""
    return [_title(cause, end) for end in _TITLE_ENDS]


def _title(cause: str, end: str) -> str:
    return _plain(TITLE_START + cause)[:200].rstrip() + end


def issue_body(marker: Marker, now: datetime, repository: str) -> str:
    hits = [hit for hit in marker.hits if not hit.is_withdrawn]
    withdrawn = [hit for hit in marker.hits if hit.is_withdrawn]
    if not hits:
        return _withdrawn_body(marker, repository)
    lead = hits[0]
    lines = [str(marker), *([_over(hits), ""] if is_over(hits, now) else [])]
    lines += [f"{_verdict(lead)}: {_prose(lead.reason)}", ""]
    lines += [f"**Fix**: {_prose(lead.fix)}", ""] if lead.fix else []
    lines += [f"**Nights** (UTC): {_nights(marker)}", "", *_deeds_section(marker.hits, repository)]
    lines += ["### What it hit", "", *_hit_list(hits), ""]
    lines += ["### Withdrawn as false alarms", "", *_withdrawn_list(withdrawn), ""] if withdrawn else []
    if lead.lines:
        lines += ["### Evidence", "", markdown_block("\n".join(line[:500] for line in lead.lines)), ""]
    lines += [marker.comparison, ""] if marker.comparison else []
    runners = " and the runner has passed a job or been released" if any(awaits_runner(h, now) for h in hits) else ""
    lines.append(
        f"This issue closes when all that it hit has recovered{runners}. "
        "If you close it, it stays closed until this happens again."
    )
    if any(hit.may_be_withdrawn for hit in hits):
        lines.append("A suspicion is withdrawn if its job passes, or if the one that waits is started.")
    return "\n".join(lines)[:_BODY_LIMIT]


def _withdrawn_body(marker: Marker, repository: str) -> str:
    lines = [
        str(marker),
        "**The suspicion is withdrawn**: it was a false alarm.",
        "",
        *_withdrawn_list(marker.hits),
        "",
    ]
    lines += [f"**Earlier nights** (UTC), which stand: {_nights(marker)}", ""] if marker.nights else []
    return "\n".join([*lines, *_deeds_section(marker.hits, repository)])[:_BODY_LIMIT]


def retired_body(body: str, marker: Marker, moved_to: Sequence[int]) -> str:
    """Keeps the issue's text, under a line that says where it goes on, or why it is over."""
    own_marker, _, rest = body.partition("\n")
    pointer = f"**Continued in** {', '.join(f'#{number}' for number in moved_to)}, with all else of that cause. It was:"
    first_line = own_marker if marker.is_first_release else str(marker)
    return f"{first_line}\n{pointer if moved_to else _over(marker.hits)}\n\n{rest}"[:_BODY_LIMIT]


def comparison(run: Run, good: Record, bad: Record) -> str:
    lines = [f"### Since the last good run, {markdown_link(str(run.id), run.html_url)}", ""]
    lines += [f"{_prose(headline(good, bad))}. These are differences, not causes:", ""]
    return "\n".join(lines + [f"- {_prose(str(each))}" for each in differences(good, bad)[:_DIFFERENCES_LISTED]])


def status_context(watched: Watched, case: Case) -> str:
    return _plain(f"ci-matrix / {watched.name[:80]} / {quoted(case.job.name)}")[:250]


def status_of(watched: Watched, case: Case, deeds: Iterable[Deed]) -> Status:
    verdict = case.diagnosis.verdict
    suspicion = [SUSPECTED] if case.diagnosis.suspected else []
    lead = ", ".join([verdict.value, *suspicion, *(deed.value for deed in deeds)])
    return Status(
        context=status_context(watched, case),
        state="success" if verdict in (Verdict.PASSED, Verdict.RUNNING) else "failure",
        description=_plain(f"{lead}: {quoted(case.diagnosis.reason)}")[:140],
        target_url=case.url,
    )


def withdrawal(watched: Watched, case: Case, suspected: Verdict) -> Status:
    """Gives the status that takes the place of a suspicion which its job has refuted."""
    description = f"withdrawn: the suspicion was a false alarm, as {_refutation(suspected)}"
    return Status(context=status_context(watched, case), state="success", description=description, target_url=case.url)


def summary(rows: Sequence[tuple[str, str, str, str, str]], failures: Sequence[Finding], done: Sequence[str]) -> str:
    """Each row is a verdict, a workflow, a job, its address and the reason."""
    lines = ["### ci-matrix watchdog", ""]
    lines += [f"- **Note**: {_prose(failure.message)}; {_prose(failure.fix)}" for failure in failures]
    lines += [f"- {_prose(deed)}" for deed in done[:_ROWS]]
    lines += ["", "| Verdict | Workflow | Job | Why |", "| --- | --- | --- | --- |"] if rows else [NOTHING_WATCHED]
    for verdict, workflow, job, url, reason in rows[:_ROWS]:
        lines.append(f"| {verdict} | {markdown_code(workflow)} | {markdown_link(job, url)} | {_prose(reason)} |")
    lines += ["", f"And {len(rows) - _ROWS} more, none of them worse."] if len(rows) > _ROWS else []
    return "\n".join([*lines, ""])


def _over(hits: Sequence[Hit]) -> str:
    outcomes = dict.fromkeys(_OUTCOMES[hit.outcome] for hit in hits if hit.outcome not in (None, Outcome.AGAIN))
    return f"**Over**: {'; '.join(outcomes)}. It was:"


def _verdict(hit: Hit) -> str:
    return f"**{hit.verdict}{_SUSPECTED if hit.suspected else ''}**"


def _nights(marker: Marker) -> str:
    more = len(marker.nights) - _NIGHTS_LISTED
    return ", ".join(map(str, marker.nights[-_NIGHTS_LISTED:])) + (f" and {more} earlier" if more > 0 else "")


def _refutation(suspected: Verdict) -> str:
    return "a runner took the job" if suspected is Verdict.STUCK_IN_QUEUE else "the job passed"


def _withdrawn_list(hits: Sequence[Hit]) -> list[str]:
    lines = [f"- {_link(hit)}: {_refutation(hit.verdict)}" for hit in hits[:_WITHDRAWN_LISTED]]
    return [*lines, f"- and {len(hits) - len(lines)} more jobs"] if len(hits) > len(lines) else lines


def _hit_list(hits: Sequence[Hit]) -> Iterator[str]:
    """Lists as many as there is room for. A reason is given where it is not the one at the top."""
    room = _JOB_LIST_LIMIT
    for count, hit in enumerate(hits):
        line = f"- {_link(hit)}{f' on {markdown_code(hit.runner)}' if hit.runner else ''}, {hit.at:%Y-%m-%d %H:%M} UTC"
        is_alike = (hit.cause, hit.rule, hit.suspected) == (hits[0].cause, hits[0].rule, hits[0].suspected)
        line += "" if is_alike else f": {_verdict(hit)}, {_prose(hit.reason[:120])}"
        if hit.outcome:
            is_mended = hit.was_run_again and hit.outcome is Outcome.PASSED
            line += f" ({'it passed when it was run again' if is_mended else _OUTCOMES[hit.outcome]})"
        elif hit.was_run_again:
            line += " (it has been run again)"
        line += " (not read; it ended like the others)" if hit.is_inferred else ""
        room -= len(line)
        if room < 0:
            yield f"- and {len(hits) - count} more jobs"
            return
        yield line


def _deeds_section(hits: Sequence[Hit], repository: str) -> list[str]:
    deeds = list(dict.fromkeys(_deeds(hits, repository)))
    return ["### What was done", "", *deeds[:_DIFFERENCES_LISTED], ""] if deeds else []


def _deeds(hits: Sequence[Hit], repository: str) -> Iterator[str]:
    for deed in Deed:
        for hit in (hit for hit in hits if deed in hit.deeds):
            runner, detail = markdown_code(hit.runner), hit.deeds[deed]
            undo = markdown_code(f"ci-matrix quarantine {shlex.quote(hit.runner)} --release --repo {repository}")
            labels = f", by renaming its labels to {markdown_code(detail)}" if detail else ""
            yield {
                Deed.CANCEL: f"- The watchdog has asked GitHub to cancel run {hit.run_id}.",
                Deed.FORCE_CANCEL: f"- Run {hit.run_id} went on, so the watchdog has forced it to end.",
                Deed.QUARANTINE: f"- The watchdog has quarantined {runner}{labels}. To undo that: {undo}",
                Deed.SPARE: f"- {runner} was left in service{f': {_prose(detail)}' if detail else ''}.",
                Deed.RETRY: f"- The watchdog has run {_link(hit)} again, once.",
                Deed.RELEASE: f"- {runner} has been released.",
            }[deed]


def _link(hit: Hit) -> str:
    return markdown_link(" / ".join(filter(None, (hit.workflow_name, hit.job))), hit.url)


def _prose(text: str) -> str:
    return markdown_text(quoted(text))


def _plain(text: str) -> str:
    """Makes text fit for a title or a status, which take no Markdown but can mention, and must have no emoji."""
    return re.sub("[\U00010000-\U0010ffff]", "?", one_line(text)).replace("@", "(at)").replace("#", "No.")
