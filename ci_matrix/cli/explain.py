"""`ci-matrix explain`"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from ci_matrix.cli.options import directory_option, format_option, repo_option, strict_option
from ci_matrix.cli.output import say, show_findings
from ci_matrix.core.errors import CannotTellError, Problem
from ci_matrix.core.findings import Finding, exit_code, rank
from ci_matrix.core.words import count
from ci_matrix.diagnosis.history import JobHistory, compare_latest
from ci_matrix.diagnosis.logs.saved import judge_log_file
from ci_matrix.diagnosis.test_history.comparing import TestHistory, alike, is_explained_by_tests
from ci_matrix.diagnosis.test_history.suspects import commits_in_checkout
from ci_matrix.github.errors import UNANSWERED_RULES

_DIFFERENCES_SHOWN, _PASSES_SHOWN = 12, 5
_GROUPS_SHOWN, _TESTS_SHOWN = 12, 10  # of alike tests, and of each such group


@click.command("explain")
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--log", metavar="FILE", help="A job's log or GitHub's zip of logs; - is stdin. Needs no network.")
@click.option(
    "--exit-code",
    "ended_with",
    metavar="N",
    type=click.IntRange(0, 255),
    help="How the job ended, where its log does not say.",
)
@repo_option
@directory_option
@format_option
@strict_option
def command(
    runs: tuple[str, ...], log: str | None, ended_with: int | None, repo: str | None, output_format: str, strict: bool
) -> None:
    """Say why a run ended as it did, and what changed since the last good one.

    RUN is a run's id or URL, a job's URL, or downloaded records: files, zips or folders. The latest
    record of each cell is compared with the earlier ones that are given, or that lie beside it.
    """
    if bool(runs) == bool(log):
        raise click.UsageError("give a RUN, or --log FILE")
    if ended_with is not None and not log:
        raise click.UsageError("--exit-code goes with --log FILE; a run tells how its jobs ended")
    failures: list[Finding] = []
    if log:
        histories = [JobHistory.of_log(log, job, cause) for job, cause in judge_log_file(log, ended_with)]
    elif len(runs) == 1 and not os.path.exists(runs[0]) and (runs[0].isdecimal() or "://" in runs[0]):  # noqa: PTH110
        from ci_matrix.diagnosis.explain import explain_run  # it loads PyGithub

        histories, failures = explain_run(runs[0], repo)
    else:
        histories, failures = _from_records(list(map(Path, runs)))
    if not histories:
        raise CannotTellError(
            Problem("there is no job to explain", "give a run in which a job has started, or its records")
        )
    histories.sort(key=lambda each: -rank(each.result.verdict))
    findings = [*(each.finding() for each in histories), *failures]
    if output_format == "text":
        _show(histories)
    show_findings(
        failures if output_format == "text" else findings, output_format, jobs=[each.to_json() for each in histories]
    )
    is_cut_short = any(failure.rule in UNANSWERED_RULES for failure in failures)
    sys.exit(exit_code(findings, strict=strict) or (CannotTellError.exit_code if is_cut_short else 0))


def _from_records(paths: list[Path]) -> tuple[list[JobHistory], list[Finding]]:
    from ci_matrix.agent.record import RECORD_FILE
    from ci_matrix.diagnosis.saved_records import read_folder, read_neighbours, read_saved, results_of, trusted

    asked, beside, skipped = [], [], []
    for path in paths:
        if path.is_dir() and not (path / RECORD_FILE).exists():
            records, unread = read_folder(path)
            asked += records
            skipped += unread
        else:
            asked.append(read_saved(path))
            beside += read_neighbours(path) if len(paths) == 1 else []
    return compare_latest(results_of(asked), trusted(results_of([*beside, *asked])), commits_in_checkout), skipped


def _show(histories: list[JobHistory]) -> None:
    passes = [each for each in histories if each.is_plain_pass]
    is_brief = len(passes) > _PASSES_SHOWN
    for each in histories:
        if not (is_brief and each.is_plain_pass):
            for line in _lines(each):
                say(line)
    if is_brief:
        say(f"{count(len(passes), 'job')} passed.")


def _lines(each: JobHistory) -> Iterator[str]:
    """Yields one job's text. The first lines are the story: what happened, what changed, what to do."""
    result, cause, good = each.result, each.result.cause, each.last_good
    line_number = f":{each.line}" if each.line else ""
    place = f" on {result.runner}" if result.runner else line_number
    yield f"{result.name}{place}: {cause.verdict}: {cause.heading}"
    yield from (f"  moved: {shift}" for shift in each.shifts)
    labelled = [("since the last good run", each.changed), ("next", cause.fix), ("pattern", each.machine)]
    yield from (f"  {label}: {text}" for label, text in labelled if text)
    groups = alike(each.tests)
    yield from (line for group in groups[:_GROUPS_SHOWN] for line in _test_lines(group))
    if len(groups) > _GROUPS_SHOWN:
        yield f"  and {count(sum(map(len, groups[_GROUPS_SHOWN:])), 'more test')}, which --format json lists"
    yield from (f"  | {line}" for line in cause.lines)
    yield from (f"  note: {note}" for note in each.notes)
    if is_explained_by_tests(result, each.tests):
        return
    if good and (each.differences or each.shifts or not result.passed):
        yield f"  last good run: {good.day} {good.link or ''}".rstrip()
        yield (
            "  differences, likeliest first (none is shown to be the cause):"
            if each.differences
            else "  no recorded fact differs"
        )
        yield from (f"    {difference}" for difference in each.differences[:_DIFFERENCES_SHOWN])
        if len(each.differences) > _DIFFERENCES_SHOWN:
            yield f"    and {len(each.differences) - _DIFFERENCES_SHOWN} more, which --format json lists"
        if each.commits_url:
            yield f"  commits: {each.commits_url}"
    elif result.went_wrong and not each.file:
        yield "  no earlier good run of it was found to compare with"


def _test_lines(tests: list[TestHistory]) -> Iterator[str]:
    """Yields the text for tests of which all the same is to be said."""
    first = tests[0]
    yield from (f"  {first.heading}: {test.id}" for test in tests[:_TESTS_SHOWN])
    if len(tests) > _TESTS_SHOWN:
        yield f"    and {len(tests) - _TESTS_SHOWN:,} more like them"
    if first.pattern:
        yield f"    pattern: {first.pattern.words}"
    if first.last_pass:
        yield f"    last passed: {first.last_pass.day} {first.last_pass.link or ''}".rstrip()
    if first.suspects:
        yield "    suspects, likeliest first (none is shown to be the cause):"
        yield from (f"      {suspect.text}" for suspect in first.suspects[:_DIFFERENCES_SHOWN])
    if len(first.suspects) > _DIFFERENCES_SHOWN:
        yield f"      and {len(first.suspects) - _DIFFERENCES_SHOWN} more"
