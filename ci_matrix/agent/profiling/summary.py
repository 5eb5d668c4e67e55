"""Words what a profiled step left, for the job's summary and its log. Pure."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator
from urllib.parse import quote

from ci_matrix.agent.profiling.compile_logs import Passes, tally
from ci_matrix.agent.profiling.files import COMPILE, TRACE, ProfileFile
from ci_matrix.agent.profiling.metrics import Metrics
from ci_matrix.agent.profiling.search import Found
from ci_matrix.core.escape import markdown_block, markdown_code, markdown_text
from ci_matrix.records.artifacts import PROFILE
from ci_matrix.records.record import METRIC_TITLES, Record

NO_TRACE = (
    "no profiler trace was written; run torch.profiler for at least one active step, and export its trace "
    "below the working folder"
)
NO_COMPILE_LOG = (
    "no compile log was written: torch.compile did not run, or TORCH_TRACE did not reach it, as in a container "
    "that the step starts"
)

_MOST_LINES = 600  # of files; GitHub drops a step's summary that is over 1 MiB


@dataclass
class Collected:
    """What one step left in the profile."""

    root: Path  # the folder that is uploaded
    metrics: Metrics
    files: list[ProfileFile] = field(default_factory=list)
    links: dict[Path, str] = field(default_factory=dict)
    passes: dict[ProfileFile, Passes] = field(default_factory=dict)
    withheld: dict[Path, Path] = field(default_factory=dict)  # compile logs that stay out, by the place that each lacks
    notes: list[str] = field(default_factory=list)
    is_only_copies: bool = False  # of an earlier step's traces, as when it sends them to storage


def notes_on_missing(files: list[ProfileFile], found: Found) -> list[str]:
    """Says why a trace or a compile log is not there."""
    kinds = {file.kind for file in files}
    notes = [] if COMPILE in kinds else [NO_COMPILE_LOG]
    if TRACE in kinds:
        return notes
    doubts = [f"{folder} was too large to search whole" for folder in found.unfinished[:3]]
    if found.doubtful:
        return [
            f"{found.doubtful[0]} and any traces beside it were left out, since nothing shows that this command wrote "
            "them; write traces below the working folder, or name their folder on the command line",
            *notes,
        ]
    return [NO_TRACE, *doubts, *notes]


def divergence(metrics: Metrics) -> str | None:
    def at(values: dict[str, float], otherwise: str) -> str:
        return f"at step {values['step']}" if "step" in values else otherwise

    first, end, bad = metrics.first_bad, at(metrics.last, "at the end"), metrics.non_finite
    if first and "loss" in bad:
        since = f" It was first not finite at step {first['step']}." if "step" in first else ""
        return f"The loss is {bad['loss']} {end}.{since}"
    if first:
        return f"The loss was not finite {at(first, 'earlier')}, though it is {end}."
    if "grad_norm" in bad and metrics.last["loss"] == 0:
        return f"The loss is 0 and the gradient norm {bad['grad_norm']} {end}, which is how Transformers shows nan."
    return None


def download_command(record: Record) -> str:
    """The artifact's name will hold the job's verdict, which is not known yet, so a pattern stands for it."""
    job = record.job
    ending = f"job{job.check_run_id}" if job.check_run_id else "*"
    pattern = f"ci-matrix.{PROFILE}.*.{record.cell}.*.{job.attempt or 1}.{ending}"
    folder = f"profile-{job.check_run_id or job.run_id or 'run'}"
    host = (job.server_url or "").partition("://")[2].rstrip("/")
    repository = job.repository if host in ("", "github.com") else f"{host}/{job.repository}"
    words = ["gh", "run", "download", str(job.run_id or "RUN"), "-R", repository or "OWNER/NAME", "-p", pattern]
    return f"{shlex.join([*words, '-D', folder])} && {serve_command(folder)}"


def serve_command(folder: str) -> str:
    return shlex.join(["ci-matrix", "traces", folder, "--serve"])


def log_lines(collected: Collected, command: str) -> Iterator[str]:
    counts = Counter(file.kind for file in collected.files if file.path not in collected.withheld)
    if counts:
        kept = ", ".join(f"{count} {kind}{'' if count == 1 else 's'}" for kind, count in counts.items())
        yield f"the profile has {kept}; to open it: {command}"
    yield from dict.fromkeys(warning for passes in collected.passes.values() for warning in passes.warnings)
    yield from collected.notes


def step_summary(step: str, collected: Collected, command: str, is_artifact: bool) -> str:
    lines = [f"### Profile of {markdown_code(step)}", ""]
    metrics, warning = collected.metrics.last, divergence(collected.metrics)
    lines += [f"**{warning}**", ""] if warning else []
    if metrics:
        titles = [METRIC_TITLES[name] for name in metrics]
        rows = (titles, ["---"] * len(titles), [f"{value:,.10g}" for value in metrics.values()])
        lines += ["The last training step:", "", *(f"| {' | '.join(row)} |" for row in rows), ""]
    lines += [line for file in collected.files[:_MOST_LINES] for line in _file_lines(file, collected)]
    if len(collected.files) > _MOST_LINES:
        lines.append(f"- and {len(collected.files) - _MOST_LINES:,} more files")
    lines += [f"- **Note**: {markdown_text(note)}" for note in collected.notes]
    if collected.files:
        upload = "The `finish` step uploads these files as an artifact. " if is_artifact else ""
        lines += ["", f"{upload}To open them:", "", markdown_block(command)]
    return "\n".join([*lines, ""])


def _file_lines(file: ProfileFile, collected: Collected) -> Iterator[str]:
    def place(path: Path) -> str:
        return markdown_code(path.relative_to(collected.root).as_posix())

    link, passes = collected.links.get(file.path), collected.passes.get(file)
    if file.path in collected.withheld:
        yield f"- {file}: left out, since it quotes the program and its values; `upload-output: true` adds it"
    else:
        yield f"- {file}: " + (f"[{place(file.path)}]({quote(link, safe=':/#!?=%+@')})" if link else place(file.path))
    if not passes:
        return
    if passes.diffs:
        names = markdown_code(tally(name for name, _ in passes.diffs)[:600])
        yield f"  - passes that changed the graph: {names}, with diffs in {place(passes.diffs[0][1].parent)}"
    elif passes.unchanged and not passes.warnings:
        yield "  - no pass changed the graph"
    yield from (f"  - {markdown_text(warning)}" for warning in list(dict.fromkeys(passes.warnings))[:3])
    if passes.report:
        yield f"  - tlparse's report: {place(passes.report)}"
