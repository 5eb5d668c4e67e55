"""Words the watchdog's issues and its step summary. All that comes from a run stays text. Pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from ci_matrix.agent.record import Record
from ci_matrix.core.escape import markdown_block, markdown_code, markdown_link, markdown_text, one_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis.differences import differences, headline
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.github.model import Run
from ci_matrix.watchdog.occurrences import Action, Marker, Occurrence, Outcome, quoted
from ci_matrix.watchdog.recovery import awaits_runner, is_over

NOTHING_WATCHED = "No scheduled run of a workflow with a self-hosted job was found. `watchdog.include` adds others."

_TITLE_START = "ci-matrix: "
_TITLE_ENDS = _PROVEN, _SUSPECTED, _WITHDRAWN = "", " (suspected)", " (suspicion withdrawn)"
_TITLE_LIMIT, _BODY_LIMIT, _JOB_LIST_LIMIT = 200, 65_000, 14_000  # characters
_NIGHTS_LISTED, _DIFFERENCES_LISTED, _ACTIONS_LISTED, _WITHDRAWN_LISTED, _ROWS = 14, 10, 10, 10, 300
_OUTCOMES = {
    Outcome.PASSED: "it has passed since",
    Outcome.STARTED: "it has started since",
    Outcome.AGAIN: "it happened again later",
    Outcome.OTHER_CAUSE: "it now goes wrong for another cause",
    Outcome.REMOVED: "it has been removed or renamed",
    Outcome.UNWATCHED: "its workflow is gone, turned off or no longer watched",
}


def issue_title(marker: Marker) -> str:
    return _TITLE_START + heading(marker)


def issue_titles(cause: str) -> list[str]:
    """Returns every title that the watchdog may have given to the issue of a cause."""
    return [_TITLE_START + _shortened(cause) + end for end in _TITLE_ENDS]


def heading(marker: Marker) -> str:
    """Names an issue's cause, and says whether it is only suspected."""
    if marker.is_withdrawn:
        return _shortened(marker.title) + _WITHDRAWN
    return _shortened(marker.title) + (_SUSPECTED if marker.is_suspected else _PROVEN)


def _shortened(cause: str) -> str:
    return plain(cause)[: _TITLE_LIMIT - len(_TITLE_START)].rstrip()


def issue_body(marker: Marker, now: datetime, repository: str) -> str:
    """Returns an issue's marker and its text."""
    paragraphs = _withdrawn_text(marker, repository) if marker.is_withdrawn else _text(marker, now, repository)
    return (f"{marker}\n" + "\n\n".join(paragraphs))[:_BODY_LIMIT]


def _text(marker: Marker, now: datetime, repository: str) -> Iterator[str]:
    """Yields an issue's paragraphs, which lead with its first occurrence."""
    standing = [each for each in marker.occurrences if not each.is_withdrawn]
    withdrawn = [each for each in marker.occurrences if each.is_withdrawn]
    lead = standing[0]
    if is_over(standing, now):
        yield _over(standing)
    yield f"{_verdict(lead)}: {_prose(lead.reason)}"
    if lead.fix:
        yield f"**Fix**: {_prose(lead.fix)}"
    yield f"**Nights** (UTC): {_nights(marker)}"
    yield from _actions_section(marker.occurrences, repository)
    yield from ("### What it hit", _job_list(standing))
    if withdrawn:
        yield from ("### Withdrawn as false alarms", _withdrawn_list(withdrawn))
    if lead.lines:
        yield from ("### Evidence", markdown_block("\n".join(line[:500] for line in lead.lines)))
    if marker.comparison:
        yield marker.comparison
    ending = "This issue closes when all that it hit has recovered"
    if any(awaits_runner(each, now) for each in standing):
        ending += " and the runner has passed a job or been released"
    ending += ". If you close it, it stays closed until this happens again."
    if any(each.may_be_withdrawn for each in standing):
        ending += "\nA suspicion is withdrawn if its job passes, or if the one that waits is started."
    yield ending


def _withdrawn_text(marker: Marker, repository: str) -> Iterator[str]:
    yield "**The suspicion is withdrawn**: it was a false alarm."
    yield _withdrawn_list(marker.occurrences)
    if marker.nights:
        yield f"**Earlier nights** (UTC), which stand: {_nights(marker)}"
    yield from _actions_section(marker.occurrences, repository)


def retired_body(body: str, marker: Marker, moved_to: Sequence[int]) -> str:
    """Returns the issue's text under an empty marker, and under a line that says where it goes on."""
    _, _, text = body.partition("\n")
    pointer = f"**Continued in** {', '.join(f'#{number}' for number in moved_to)}, with all else of that cause. It was:"
    return f"{marker}\n{pointer if moved_to else '**Over**. It was:'}\n\n{text}"[:_BODY_LIMIT]


def comparison(run: Run, good: Record, bad: Record) -> str:
    """Returns the section on what differs from the record of the last good run."""
    lines = [f"### Since the last good run, {markdown_link(str(run.id), run.html_url)}", ""]
    lines += [f"{_prose(headline(good, bad))}. These are differences, not causes:", ""]
    return "\n".join(lines + [f"- {_prose(str(each))}" for each in differences(good, bad)[:_DIFFERENCES_LISTED]])


def step_summary(results: Sequence[JobResult], failures: Sequence[Finding], done: Sequence[str]) -> str:
    """Returns the Markdown for the sweep's own page on GitHub."""
    lines = ["### ci-matrix watchdog", ""]
    lines += [f"- **Note**: {_prose(failure.message)}; {_prose(failure.fix)}" for failure in failures]
    lines += [f"- {_prose(text)}" for text in done[:_ROWS]]
    lines += ["", "| Verdict | Workflow | Job | Why |", "| --- | --- | --- | --- |"] if results else [NOTHING_WATCHED]
    for each in results[:_ROWS]:
        workflow, job = markdown_code(each.workflow), markdown_link(each.name, each.url)
        lines.append(f"| {each.verdict} | {workflow} | {job} | {_prose(each.cause.reason)} |")
    if len(results) > _ROWS:
        lines += ["", f"And {len(results) - _ROWS} more, none of them worse."]
    return "\n".join([*lines, ""])


def _over(occurrences: Sequence[Occurrence]) -> str:
    outcomes = dict.fromkeys(
        _OUTCOMES[each.outcome] for each in occurrences if each.outcome not in (None, Outcome.AGAIN)
    )
    return f"**Over**: {'; '.join(outcomes)}. It was:"


def _verdict(occurrence: Occurrence) -> str:
    return f"**{occurrence.verdict}{_SUSPECTED if occurrence.suspected else ''}**"


def _nights(marker: Marker) -> str:
    more = len(marker.nights) - _NIGHTS_LISTED
    return ", ".join(map(str, marker.nights[-_NIGHTS_LISTED:])) + (f" and {more} earlier" if more > 0 else "")


def refutation(suspected: Verdict) -> str:
    """Says what showed a suspicion of this verdict to be a false alarm."""
    return "a runner took the job" if suspected is Verdict.STUCK_IN_QUEUE else "the job passed"


def _withdrawn_list(occurrences: Sequence[Occurrence]) -> str:
    lines = [f"- {_link(each)}: {refutation(each.verdict)}" for each in occurrences[:_WITHDRAWN_LISTED]]
    return _with_the_rest(lines, len(occurrences))


def _job_list(occurrences: Sequence[Occurrence]) -> str:
    """Lists as many jobs as there is room for."""
    lines, room = [], _JOB_LIST_LIMIT
    for each in occurrences:
        line = _job_line(each, occurrences[0])
        room -= len(line)
        if room < 0:
            break
        lines.append(line)
    return _with_the_rest(lines, len(occurrences))


def _job_line(job: Occurrence, lead: Occurrence) -> str:
    """Returns a job's line in the list, with its reason where that is not the one at the top."""
    place = f" on {markdown_code(job.result.place)}" if job.runner else ""
    line = f"- {_link(job)}{place}, {job.at:%Y-%m-%d %H:%M} UTC"
    if (job.cause.key, job.rule, job.suspected) != (lead.cause.key, lead.rule, lead.suspected):
        line += f": {_verdict(job)}, {_prose(job.reason[:120])}"
    if job.was_run_again and job.outcome is Outcome.PASSED:
        line += " (it passed when it was run again)"
    elif job.outcome:
        line += f" ({_OUTCOMES[job.outcome]})"
    elif job.was_run_again:
        line += " (it has been run again)"
    if job.is_inferred:
        line += " (not read; it ended like the others)"
    return line


def _with_the_rest(lines: list[str], jobs: int) -> str:
    return "\n".join([*lines, f"- and {jobs - len(lines)} more jobs"] if jobs > len(lines) else lines)


def _actions_section(occurrences: Sequence[Occurrence], repository: str) -> list[str]:
    actions = list(dict.fromkeys(_actions(occurrences, repository)))[:_ACTIONS_LISTED]
    return ["### What was done", "\n".join(actions)] if actions else []


def _actions(occurrences: Sequence[Occurrence], repository: str) -> Iterator[str]:
    for action in Action:
        for each in (each for each in occurrences if action in each.actions):
            runner, detail = markdown_code(each.runner), each.actions[action]
            undo = markdown_code(f"ci-matrix quarantine {shlex.quote(each.runner)} --release --repo {repository}")
            labels = f", by renaming its labels to {markdown_code(detail)}" if detail else ""
            yield {
                Action.CANCEL: f"- The watchdog has asked GitHub to cancel run {each.run_id}.",
                Action.FORCE_CANCEL: f"- Run {each.run_id} went on, so the watchdog has forced it to end.",
                Action.QUARANTINE: f"- The watchdog has quarantined {runner}{labels}. To undo that: {undo}",
                Action.SPARE: f"- {runner} was left in service{f': {_prose(detail)}' if detail else ''}.",
                Action.RETRY: f"- The watchdog has run {_link(each)} again, once.",
                Action.RELEASE: f"- {runner} has been released.",
            }[action]


def _link(occurrence: Occurrence) -> str:
    return markdown_link(
        f"{occurrence.workflow_name} / {occurrence.job}" if occurrence.job else occurrence.workflow_name, occurrence.url
    )


def _prose(text: str) -> str:
    return markdown_text(quoted(text))


def plain(text: str) -> str:
    """Makes text fit for a title or a status, which take no Markdown but can mention, and must have no emoji."""
    return re.sub("[\U00010000-\U0010ffff]", "?", one_line(text)).replace("@", "(at)").replace("#", "No.")
