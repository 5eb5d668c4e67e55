"""`ci-matrix explain`"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, repo_option, strict_option
from ci_matrix.cli.output import count, say, show_findings
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Finding, Verdict, exit_code
from ci_matrix.history.explain import Explanation, explain_latest, explain_log, worst_first
from ci_matrix.history.log_files import judge_log_file

_DIFFERENCES_SHOWN, _PASSES_SHOWN = 12, 5


@click.command("explain")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--log", metavar="FILE", help="A job's log or GitHub's zip of logs; - is stdin. Needs no network.")
@repo_option
@directory_option
@format_option
@strict_option
def command(runs: tuple[str, ...], log: str | None, repo: str | None, output_format: str, strict: bool) -> None:
    """Say why a run ended as it did, and what changed since the last good one.

    RUN is a run's id or URL, a job's URL, or downloaded records: files, zips or folders. The latest
    record of each cell is compared with the earlier ones that are given, or that lie beside it.
    """
    if bool(runs) == bool(log):
        raise click.UsageError("give a RUN, or --log FILE")
    gaps: list[Finding] = []
    if log:
        explanations = [explain_log(log, job, verdict) for job, verdict in judge_log_file(log)]
    elif len(runs) == 1 and not os.path.exists(runs[0]) and (runs[0].isdecimal() or "://" in runs[0]):  # noqa: PTH110
        explanations, gaps = _from_github(runs[0], repo)
    else:
        explanations, gaps = _from_records(list(map(Path, runs)))
    if not explanations:
        raise CannotTellError(
            Problem("there is no job to explain", "give a run in which a job has started, or its records")
        )
    explanations = worst_first(explanations)
    findings = [*(each.finding() for each in explanations), *gaps]
    if output_format == "text":
        _show(explanations)
    show_findings(
        gaps if output_format == "text" else findings, output_format, jobs=[each.to_json() for each in explanations]
    )
    is_cut_short = any(gap.rule in ("not-reached", "rate-limit") for gap in gaps)
    sys.exit(exit_code(findings, strict=strict) or (CannotTellError.exit_code if is_cut_short else 0))


def _from_github(text: str, repository: str | None) -> tuple[list[Explanation], list[Finding]]:
    from ci_matrix.agent.record import now
    from ci_matrix.github.client import connect
    from ci_matrix.history.from_github import History, RunName
    from ci_matrix.project.load import load_project
    from ci_matrix.watchdog.archive import Archive
    from ci_matrix.watchdog.gaps import Gaps
    from ci_matrix.watchdog.sources import Sources

    name = RunName.parse(text)
    if not name:
        raise BadInputError(Problem(f"{text!r} names no run", "give its id, or an address with /actions/runs/ID"))
    github, gaps, project = connect(name.repository or repository), Gaps(), None
    with contextlib.suppress(BadInputError):  # runner files only add to what can be told
        project = load_project(Path(), workflows=False)
    history = History(Archive(github), gaps, now(), Sources(github, project, gaps).misfit)
    return history.explain(name), gaps.findings()


def _from_records(paths: list[Path]) -> tuple[list[Explanation], list[Finding]]:
    from ci_matrix.agent.record import RECORD_FILE
    from ci_matrix.history.job_runs import from_records
    from ci_matrix.history.saved_records import read_folder, read_neighbours, read_saved

    asked, beside, skipped = [], [], []
    for path in paths:
        if path.is_dir() and not (path / RECORD_FILE).exists():
            records, unread = read_folder(path)
            asked += records
            skipped += unread
        else:
            asked.append(read_saved(path))
            beside += read_neighbours(path) if len(paths) == 1 else []
    return explain_latest(from_records(asked), from_records([*beside, *asked])), skipped


def _show(explanations: list[Explanation]) -> None:
    passes = [each for each in explanations if each.verdict is Verdict.PASSED and not each.notes]
    is_brief = len(passes) > _PASSES_SHOWN
    for each in explanations:
        if not is_brief or each.verdict is not Verdict.PASSED or each.notes:
            for line in _lines(each):
                say(line)
    if is_brief:
        say(f"{count(len(passes), 'job')} passed.")


def _lines(each: Explanation) -> Iterator[str]:
    """The first three are the story: what happened, what changed, what to do."""
    run, ruling, good = each.run, each.ruling, each.last_good
    place = f" on {run.record.runner}" if run and run.record.runner else f":{each.line}" if each.line else ""
    yield f"{each.name}{place}: {ruling.verdict}: {ruling.reason}"
    labelled = [("since the last good run", each.changed), ("next", ruling.fix), ("pattern", each.machine)]
    yield from (f"  {label}: {text}" for label, text in labelled if text)
    yield from (f"  | {line}" for line in ruling.lines)
    yield from (f"  note: {note}" for note in each.notes)
    if good and (each.differences or not (run and run.passed)):
        when = f"{good.started:%Y-%m-%d}" if good.started else "an unknown day"
        yield f"  last good run: {when} {good.url or ''}".rstrip()
        yield (
            "  differences, likeliest first (none is shown to be the cause):"
            if each.differences
            else "  no recorded fact differs"
        )
        yield from (f"    {difference}" for difference in each.differences[:_DIFFERENCES_SHOWN])
        if len(each.differences) > _DIFFERENCES_SHOWN:
            yield f"    and {len(each.differences) - _DIFFERENCES_SHOWN} more, which --format json lists"
        yield from (f"  commits: {url}" for url in filter(None, [each.commits_url]))
    elif run and run.went_wrong:
        yield "  no earlier good run of it was found to compare with"
