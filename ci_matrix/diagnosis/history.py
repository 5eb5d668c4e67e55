"""Compares a job's result with its earlier nights: what differs, what has moved, and which machine failures follow."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

from ci_matrix.agent.record import FINAL, Record
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.model import Cause, JobResult, without_row
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import is_vendor_package

_NIGHTS_OF_ONE_CELL = 2
_CELLS_OF_ONE_JOB = 3  # two broken rows of a matrix often land on one runner by chance

# Likeliest first. What seldom changes says more than what changes every night, as the commit does.
_ORDER = (
    *("software", "driver", "firmware", "image", "digest", "runner", "model", "devices", "kernel"),
    *("setting", "stack package", "python", "commit", "package"),
)
_FIRST_ON_A_FAULT = ("runner", "devices", "driver", "kernel", "firmware", "model")
_FRAMEWORK = re.compile(
    r"(?:py)?torch|triton|jax|tensorflow|deepspeed|vllm|flash-?(?:attn|infer)|xformers|transformer-engine|apex"
    r"|mpi4py|numpy"
)
_SUBJECTS = {
    "software": "the image",
    "driver": "the host's driver",
    "firmware": "the host's firmware",
    "image": "the image's name",
    "digest": "the image's digest",
    "model": "the device model",
    "devices": "the number of devices",
    "python": "Python",
}

NIGHTS, _LEAST_NIGHTS = 14, 3

# Tukey's fences for a value that is "far out": three interquartile ranges beyond a quartile. One odd night among
# many does not move them, and they are wide where there are few nights.
_FENCE = 3
_LEAST_CHANGE = 0.02  # of the median; memory and a seeded loss can be the same every night
# The measures of throughput move together, so only the first that a record has is compared.
_MEASURES = {
    "throughput": {"tokens_per_second": " tokens/s", "tflops": " TFLOPS", "mfu_percent": "% MFU"},
    "memory": {"memory_gib": " GiB"},
    "loss": {"loss": ""},
}


@dataclass(frozen=True)
class JobHistory:
    """A job's result beside its earlier nights, as `explain` shows it. A saved log has none."""

    result: JobResult
    notes: Sequence[str] = ()  # what else was seen, and decides nothing
    last_good: JobResult | None = None
    changed: str | None = None  # the likeliest difference, beside what stood still
    differences: Sequence[Difference] = ()
    machine: str | None = None
    shifts: Sequence[Shift] = ()  # metrics outside their usual spread
    file: str | None = None  # the saved log

    @classmethod
    def of_log(cls, file: str, job: str | None, cause: Cause) -> JobHistory:
        """Returns what is known of a job from its log alone. A log that is a file by itself names no job."""

        def note(lead: str, seen: Cause) -> str:
            return f"{lead} (line {seen.line}): {seen.reason}" if seen.line else f"{lead}: {seen.reason}"

        notes = [note("also", each) for each in cause.also]
        notes += [note("the job got over this", each) for each in cause.survived]
        return cls(JobResult(job or file, cause), notes, file=file)

    @property
    def is_plain_pass(self) -> bool:
        return self.result.verdict is Verdict.PASSED and not self.notes and not self.shifts

    @property
    def line(self) -> int | None:
        """Returns the line that shows the cause, if it is in a saved log that a reader can open."""
        return self.result.cause.line if self.file else None

    @property
    def commits_url(self) -> str | None:
        """Returns the address of the commits since the last good run, if there are any."""
        if not self.result.link or not self.last_good:
            return None
        old, new = self.last_good.commit, self.result.commit
        if old == new or not all(commit.isascii() and commit.isalnum() for commit in (old, new)):
            return None
        return f"{self.result.link.partition('/actions/runs/')[0]}/compare/{old}...{new}"

    def finding(self) -> Finding:
        result = self.result
        is_whole_file = result.name == self.file
        finding = result.cause.finding(
            "" if is_whole_file else result.name,
            file=self.file,
            line=self.line if is_whole_file else None,  # a line of a job's log is not a line of the zip
            runner=result.record.runner,
            image=result.record.image,
        )
        parts = (finding.message, *map(str, self.shifts), self.changed, self.machine)
        return replace(finding, message="; ".join(part for part in parts if part))

    def to_json(self) -> dict[str, Any]:
        result, cause, good = self.result, self.result.cause, self.last_good
        return {
            "workflow": None if self.file else result.workflow,
            "run_id": result.run_id,
            "job_id": result.job_id,
            "name": result.name,
            "verdict": cause.verdict,
            "suspected": cause.suspected,
            "reason": cause.reason,
            "fix": cause.fix,
            "lines": cause.lines,
            "line": self.line,
            "rule": cause.rule,
            "failed_tests": cause.tests,
            "notes": self.notes,
            "runner": result.record.runner,
            "url": result.link,
            "last_good": good and {"run_id": good.run_id, "url": good.link},
            "differences": [asdict(difference) for difference in self.differences],
            "machine": self.machine,
            "shifts": [asdict(shift) for shift in self.shifts],
        }


def compare(result: JobResult, passes: Sequence[JobResult] = (), others: Sequence[JobResult] = ()) -> JobHistory:
    """Compares a result with its cell's earlier `passes`, which are oldest first.

    `others` are results of the same workflow, among which a pattern by machine may show.
    """
    earlier = [old.record for old in passes]
    shifted = shifts(result.record, earlier)
    # What moved a metric two nights ago is no difference from last night, so a pass is set against a usual night.
    usual = (old for old in reversed(passes) if not result.passed or is_usual(old.record, shifted))
    last_good = next(usual, passes[-1] if passes else None)
    found = differences(last_good.record, result.record) if last_good else []
    return JobHistory(
        result,
        notes=[*_warnings_of_preflight(result), *metric_notes(result.record, earlier)],
        last_good=last_good,
        changed=headline(last_good.record, result.record) if last_good and found else None,
        differences=found,
        machine=_failures_follow(result, others),
        shifts=shifted,
    )


def compare_latest(asked: Iterable[JobResult], trusted: Iterable[JobResult]) -> list[JobHistory]:
    """Compares the latest result of each cell that is asked about with the trusted ones. Both are oldest first."""
    latest = {result.cell: result for result in asked}
    by_cell: dict[str, list[JobResult]] = defaultdict(list)
    by_workflow: dict[str, list[JobResult]] = defaultdict(list)
    for known in {(each.cell, each.order): each for each in trusted}.values():
        own = latest.get(known.cell)
        result = own if own and own.order == known.order else known  # so that no night counts twice
        by_cell[result.cell].append(result)
        by_workflow[result.workflow].append(result)
    histories = []
    for result in latest.values():
        passes = [old for old in by_cell[result.cell] if old.passed and old.order < result.order]
        histories.append(compare(result, passes, by_workflow[result.workflow]))
    return histories


def _warnings_of_preflight(result: JobResult) -> list[str]:
    """Returns what preflight let through, once the job has not passed, less what its cause quotes already."""
    quoted = " ".join((result.cause.reason, *result.cause.lines))
    return [
        f"preflight warned: {finding.message}" + (f"; {finding.fix}" if finding.fix else "")
        for finding in result.record.findings
        if not result.passed and finding.level is not Level.NOTE and finding.message not in quoted
    ]


def _failures_follow(failure: JobResult, others: Sequence[JobResult]) -> str | None:
    """Says so if the job keeps failing on this runner while it passes on others.

    That sends someone to the lab, so one failure is never enough.
    """
    if not failure.went_wrong or not failure.runner:
        return None
    telling = (each for each in {failure, *others} if each.runner and (each.passed or each.went_wrong))
    results = sorted(telling, key=lambda each: each.order)
    streak, passes = _streak(failure, [each for each in results if each.cell == failure.cell])
    if len(streak) >= _NIGHTS_OF_ONE_CELL and passes:
        return _sentence(failure, f"its last {len(streak)} runs there went wrong", passes)
    job = failure.workflow, without_row(failure.name)
    streak, passes = _streak(failure, [each for each in results if (each.workflow, without_row(each.name)) == job])
    cells = {each.cell for each in streak}
    if len(cells) >= _CELLS_OF_ONE_JOB and len(passes) >= _CELLS_OF_ONE_JOB:
        return _sentence(failure, f"{len(cells)} rows of the matrix went wrong there", passes)
    return None


def _streak(failure: JobResult, results: Sequence[JobResult]) -> tuple[list[JobResult], list[JobResult]]:
    """Returns the runner's unbroken failures around this one, and the passes elsewhere that set them apart."""
    there = [each for each in results if each.runner == failure.runner]
    place = there.index(failure)
    before = list(takewhile(lambda each: each.went_wrong, reversed(there[:place])))
    streak = [*reversed(before), *takewhile(lambda each: each.went_wrong, there[place:])]
    # A pass from before the failures counts only if it tested the same, and one from after them may be of a fix.
    tested = {_tested(each) for each in streak if each.commit}
    elsewhere = [
        each
        for each in results
        if each.runner != failure.runner
        and (streak[0].order <= each.order <= streak[-1].order or _tested(each) in tested)
    ]
    return streak, [] if any(each.went_wrong for each in elsewhere) else elsewhere


def _tested(result: JobResult) -> tuple[str | None, ...]:
    return result.commit, result.record.image, result.record.image_digest


def _sentence(failure: JobResult, what: str, passes: Sequence[JobResult]) -> str:
    from ci_matrix.workflows.runners import name_some  # it loads pydantic, which a log does not need

    runners = name_some(sorted({each.runner for each in passes}))
    return f"failures follow {failure.runner}: {what}, while {len(passes)} passed on {runners}"


# What differs between two records


@dataclass(frozen=True)
class Difference:
    """One fact that two records both hold, with another value. What either lacks is never a difference."""

    kind: str  # one of _ORDER
    subject: str
    before: str | None  # None only for a package that was not installed
    after: str | None

    def __str__(self) -> str:
        if self.before is None or self.after is None:
            return f"{self.subject} {self.after or self.before} was {'added' if self.after else 'removed'}"
        return f"{self.subject} went from {self.before} to {self.after}"


def differences(good: Record, bad: Record) -> list[Difference]:
    """Returns what differs, the likeliest cause first. They are differences all the same, not causes."""
    found = [*_facts_that_differ(good, bad), *_settings_that_differ(good, bad), *_packages_that_differ(good, bad)]
    order = (*_FIRST_ON_A_FAULT, *_ORDER) if bad.verdict is Verdict.RUNNER_FAULT else _ORDER
    return sorted(found, key=lambda difference: order.index(difference.kind))


def version_changes(before: Record, after: Record) -> list[Difference]:
    """Returns the differences in software, driver and firmware."""
    return [found for found in _facts_that_differ(before, after) if found.kind in ("software", "driver", "firmware")]


def headline(good: Record, bad: Record) -> str:
    """Names the likeliest difference, and whichever of the image and the host stood still."""
    found = differences(good, bad)
    if not found:
        return "nothing that both records hold differs"
    kinds = {difference.kind for difference in found}
    before, after = _facts(good), _facts(bad)
    same = {kind: value for kind, value in after.items() if value and value == before[kind]}
    host = [f"{kind} {same[kind]}" for kind in ("driver", "firmware") if kind in same]
    parts = [str(found[0])]
    if "software" in same and not kinds & {"image", "digest"}:
        parts.append(f"the {'image' if bad.image else 'software'} stayed on {same['software']}")
    if host and not kinds & {"driver", "firmware"}:
        parts.append(f"the host stayed on {' and '.join(host)}")
    return "; ".join(parts)


def _facts(record: Record) -> dict[str, str | None]:
    host = record.host or Host("unknown")
    return {
        "software": record.software if " " in (record.software or "") else None,  # a bare kind has no release
        "driver": host.driver,
        "firmware": host.firmware,
        "image": record.image,
        "digest": record.image_digest and record.image_digest.rpartition("@")[2][:19],
        "runner": record.runner,
        "model": host.model,
        "devices": str(host.devices) if host.devices is not None else None,
        "kernel": record.kernel,
        "python": record.python,
        "commit": record.job.commit and record.job.commit[:12],
    }


def _facts_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    before, after = _facts(good), _facts(bad)
    if before["image"] != after["image"] and before["image"] and after["image"]:
        del after["digest"]  # it goes without saying
    for kind, new in after.items():
        old = before[kind]
        if old and new and old.lower() != new.lower():
            subject = "the software" if kind == "software" and not bad.image else _SUBJECTS.get(kind)
            yield Difference(kind, subject or f"the {kind}", old, new)


def _settings_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    for name, new in sorted(bad.settings.items()):
        old = good.settings.get(name)
        if old is not None and new is not None and old != new:
            before, after = (value if isinstance(value, str) else json.dumps(value) for value in (old, new))
            yield Difference("setting", f"the setting {name}", before, after)


def _packages_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    # A job that stopped at preflight has not installed its packages yet.
    if not good.packages or not bad.packages or not _got_past_preflight(bad):
        return
    names = good.packages.keys() | bad.packages.keys()
    pairs = [(name, good.packages.get(name), bad.packages.get(name)) for name in sorted(names)]
    for name, old, new in sorted(pairs, key=lambda pair: None in pair):
        if old != new:
            is_of_stack = _FRAMEWORK.match(name) or is_vendor_package(name)
            yield Difference("stack package" if is_of_stack else "package", name, old, new)


def _got_past_preflight(record: Record) -> bool:
    stopped = record.verdict is record.preflight and record.verdict in (Verdict.MISMATCH, Verdict.RUNNER_FAULT)
    return record.stage == FINAL and not stopped


# Throughput, memory and loss


@dataclass(frozen=True)
class Spread:
    """The range in which a metric usually lies."""

    median: float
    lowest: float  # this and the next are the fences
    highest: float
    nights: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        lower, median, upper = statistics.quantiles(values)
        reach, least = _FENCE * (upper - lower), _LEAST_CHANGE * abs(median)
        return cls(median, min(lower - reach, median - least), max(upper + reach, median + least), len(values))

    def holds(self, value: float) -> bool:
        return self.lowest <= value <= self.highest


@dataclass(frozen=True)
class Shift:
    """A metric that lies outside its usual spread."""

    subject: str  # throughput, memory or loss
    metric: str  # its key in the record
    value: float
    usual: Spread

    def __str__(self) -> str:
        median, unit = self.usual.median, _MEASURES[self.subject][self.metric]
        share = f" {abs(self.value / median - 1):.1%}" if median else ""
        return (
            f"{self.subject} {'rose' if self.value > median else 'fell'}{share} to {self.value:,.6g}{unit}, "
            f"beyond the usual spread around {median:,.6g} over {self.usual.nights} nights"
        )


def shifts(record: Record, earlier: Sequence[Record]) -> list[Shift]:
    """Returns the metrics that have moved. `earlier` are the cell's good nights, oldest first."""
    found = []
    for subject, metric in _measured(record):
        values = _comparable(record, metric, earlier)
        usual = Spread.of(values) if len(values) >= _LEAST_NIGHTS else None
        if usual and not usual.holds(record.metrics[metric]):
            found.append(Shift(subject, metric, record.metrics[metric], usual))
    return found


def is_usual(record: Record, found: Sequence[Shift]) -> bool:
    """Says whether an earlier night still had the usual value of all that has shifted."""
    return all(shift.metric in record.metrics and shift.usual.holds(record.metrics[shift.metric]) for shift in found)


def metric_notes(record: Record, earlier: Sequence[Record]) -> list[str]:
    """Says what has no value, or too few nights, to be compared."""
    notes = [f"its loss is {loss}"] if (loss := record.non_finite_metrics.get("loss")) else []
    few = [
        subject for subject, metric in _measured(record) if len(_comparable(record, metric, earlier)) < _LEAST_NIGHTS
    ]
    if few:
        notes.append(f"not compared, for lack of {_LEAST_NIGHTS} like nights that passed: {', '.join(few)}")
    return notes


def _measured(record: Record) -> list[tuple[str, str]]:
    """Returns each subject that the record has measured, with the first of its metrics."""
    found = []
    for subject, metrics in _MEASURES.items():
        found += [(subject, metric) for metric in metrics if metric in record.metrics][:1]
    return found


def _comparable(record: Record, metric: str, earlier: Sequence[Record]) -> list[float]:
    """Returns the metric's values on like nights. The loss falls with each step, and a short run may not warm up."""
    step = record.metrics.get("step")
    is_tied_to_step = metric == "loss" or record.verdict is not Verdict.PASSED
    like = (old for old in earlier if not is_tied_to_step or old.metrics.get("step") == step)
    return [old.metrics[metric] for old in like if metric in old.metrics][-NIGHTS:]
