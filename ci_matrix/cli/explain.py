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
from ci_matrix.collect.log_files import judge_log_file
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.findings import Finding, exit_code
from ci_matrix.diagnosis.explanation import Explanation, explain_log, worst_first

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
    failures: list[Finding] = []
    if log:
        explanations = [explain_log(log, job, verdict) for job, verdict in judge_log_file(log)]
    elif len(runs) == 1 and not os.path.exists(runs[0]) and (runs[0].isdecimal() or "://" in runs[0]):  # noqa: PTH110
        explanations, failures = _from_github(runs[0], repo)
    else:
        explanations, failures = _from_records(list(map(Path, runs)))
    if not explanations:
        raise CannotTellError(
            Problem("there is no job to explain", "give a run in which a job has started, or its records")
        )
    explanations = worst_first(explanations)
    findings = [*(each.finding() for each in explanations), *failures]
    if output_format == "text":
        _show(explanations)
    show_findings(
        failures if output_format == "text" else findings, output_format, jobs=[each.to_json() for each in explanations]
    )
    is_cut_short = any(failure.rule in ("not-reached", "rate-limit") for failure in failures)
    sys.exit(exit_code(findings, strict=strict) or (CannotTellError.exit_code if is_cut_short else 0))


def _from_github(text: str, repository: str | None) -> tuple[list[Explanation], list[Finding]]:
    from ci_matrix.collect.archive import Archive
    from ci_matrix.collect.failures import PartialFailures
    from ci_matrix.collect.from_github import History, RunName
    from ci_matrix.collect.sources import Sources
    from ci_matrix.github.client import connect
    from ci_matrix.project.load import load_project
    from ci_matrix.records.record import now

    name = RunName.parse(text)
    if not name:
        raise BadInputError(Problem(f"{text!r} names no run", "give its id, or an address with /actions/runs/ID"))
    github, failures, project = connect(name.repository or repository), PartialFailures(), None
    with contextlib.suppress(BadInputError):  # runner files only add to what can be told
        project = load_project(Path(), workflows=False)
    history = History(Archive(github), failures, now(), Sources(github, project, failures).misfit)
    return history.explain(name), failures.findings()


def _from_records(paths: list[Path]) -> tuple[list[Explanation], list[Finding]]:
    from ci_matrix.collect.saved_records import read_folder, read_neighbours, read_saved
    from ci_matrix.diagnosis.explain import explain_latest
    from ci_matrix.diagnosis.job_runs import from_records
    from ci_matrix.records.record import RECORD_FILE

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
    passes = [each for each in explanations if each.is_plain_pass]
    is_brief = len(passes) > _PASSES_SHOWN
    for each in explanations:
        if not (is_brief and each.is_plain_pass):
            for line in _lines(each):
                say(line)
    if is_brief:
        say(f"{count(len(passes), 'job')} passed.")


def _lines(each: Explanation) -> Iterator[str]:
    """The first lines are the story: what happened, what changed, what to do."""
    run, diagnosis, good = each.run, each.diagnosis, each.last_good
    place = f" on {run.record.runner}" if run and run.record.runner else f":{each.line}" if each.line else ""
    yield f"{each.name}{place}: {diagnosis.verdict}: {diagnosis.reason}"
    yield from (f"  moved: {shift}" for shift in each.shifts)
    labelled = [("since the last good run", each.changed), ("next", diagnosis.fix), ("pattern", each.machine)]
    yield from (f"  {label}: {text}" for label, text in labelled if text)
    yield from (f"  | {line}" for line in diagnosis.lines)
    yield from (f"  note: {note}" for note in each.notes)
    if good and (each.differences or each.shifts or not (run and run.passed)):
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
