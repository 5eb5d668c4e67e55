"""Words the watchdog's issues and its step summary. All that comes from a run stays text. Pure."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from ci_matrix.agent.record import Record
from ci_matrix.core.escape import markdown_block, markdown_code, markdown_link, markdown_text, one_line
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis.changes import differences, headline
from ci_matrix.diagnosis.model import JobResult
from ci_matrix.github.model import Run
from ci_matrix.watchdog.occurrences import Action, Marker, Occurrence, Outcome, quoted
from ci_matrix.watchdog.recovery import awaits_runner, is_over

NOTHING_WATCHED = "No scheduled run of a workflow with a self-hosted job was found. `watchdog.include` adds others."
TITLE_START = "ci-matrix: "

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
    if marker.is_withdrawn:
        return _title(marker.title, _WITHDRAWN)
    return _title(marker.title, _SUSPECTED if marker.is_suspected else _PROVEN)


def issue_titles(cause: str) -> list[str]:
    """Returns every title that the watchdog may have given to the issue of a cause."""
    return [_title(cause, end) for end in _TITLE_ENDS]


def _title(cause: str, end: str) -> str:
    return plain(TITLE_START + cause)[:200].rstrip() + end


def issue_body(marker: Marker, now: datetime, repository: str) -> str:
    """Returns an issue's marker and text, which leads with its first occurrence."""
    occurrences = [each for each in marker.occurrences if not each.is_withdrawn]
    withdrawn = [each for each in marker.occurrences if each.is_withdrawn]
    if not occurrences:
        return _withdrawn_body(marker, repository)
    lead = occurrences[0]
    lines = [str(marker), *([_over(occurrences), ""] if is_over(occurrences, now) else [])]
    lines += [f"{_verdict(lead)}: {_prose(lead.reason)}", ""]
    lines += [f"**Fix**: {_prose(lead.fix)}", ""] if lead.fix else []
    lines += [f"**Nights** (UTC): {_nights(marker)}", "", *_actions_section(marker.occurrences, repository)]
    lines += ["### What it hit", "", *_job_list(occurrences), ""]
    lines += ["### Withdrawn as false alarms", "", *_withdrawn_list(withdrawn), ""] if withdrawn else []
    if lead.lines:
        lines += ["### Evidence", "", markdown_block("\n".join(line[:500] for line in lead.lines)), ""]
    lines += [marker.comparison, ""] if marker.comparison else []
    runners = (
        " and the runner has passed a job or been released"
        if any(awaits_runner(each, now) for each in occurrences)
        else ""
    )
    lines.append(
        f"This issue closes when all that it hit has recovered{runners}. "
        "If you close it, it stays closed until this happens again."
    )
    if any(each.may_be_withdrawn for each in occurrences):
        lines.append("A suspicion is withdrawn if its job passes, or if the one that waits is started.")
    return "\n".join(lines)[:_BODY_LIMIT]


def _withdrawn_body(marker: Marker, repository: str) -> str:
    lines = [
        str(marker),
        "**The suspicion is withdrawn**: it was a false alarm.",
        "",
        *_withdrawn_list(marker.occurrences),
        "",
    ]
    lines += [f"**Earlier nights** (UTC), which stand: {_nights(marker)}", ""] if marker.nights else []
    return "\n".join([*lines, *_actions_section(marker.occurrences, repository)])[:_BODY_LIMIT]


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
        cells = (
            each.verdict,
            markdown_code(each.workflow),
            markdown_link(each.name, each.url),
            _prose(each.cause.reason),
        )
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", f"And {len(results) - _ROWS} more, none of them worse."] if len(results) > _ROWS else []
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


def _withdrawn_list(occurrences: Sequence[Occurrence]) -> list[str]:
    lines = [f"- {_link(each)}: {refutation(each.verdict)}" for each in occurrences[:_WITHDRAWN_LISTED]]
    return [*lines, f"- and {len(occurrences) - len(lines)} more jobs"] if len(occurrences) > len(lines) else lines


def _job_list(occurrences: Sequence[Occurrence]) -> Iterator[str]:
    """Lists as many as there is room for. A reason is given where it is not the one at the top."""
    room = _JOB_LIST_LIMIT
    for count, each in enumerate(occurrences):
        line = (
            f"- {_link(each)}{f' on {markdown_code(each.runner)}' if each.runner else ''}, {each.at:%Y-%m-%d %H:%M} UTC"
        )
        is_alike = each.cause.is_like(occurrences[0].cause) and (each.rule, each.suspected) == (
            occurrences[0].rule,
            occurrences[0].suspected,
        )
        line += "" if is_alike else f": {_verdict(each)}, {_prose(each.reason[:120])}"
        if each.outcome:
            is_mended = each.was_run_again and each.outcome is Outcome.PASSED
            line += f" ({'it passed when it was run again' if is_mended else _OUTCOMES[each.outcome]})"
        elif each.was_run_again:
            line += " (it has been run again)"
        line += " (not read; it ended like the others)" if each.is_inferred else ""
        room -= len(line)
        if room < 0:
            yield f"- and {len(occurrences) - count} more jobs"
            return
        yield line


def _actions_section(occurrences: Sequence[Occurrence], repository: str) -> list[str]:
    actions = list(dict.fromkeys(_actions(occurrences, repository)))
    return ["### What was done", "", *actions[:_DIFFERENCES_LISTED], ""] if actions else []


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
