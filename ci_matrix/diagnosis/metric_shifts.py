"""Whether a night's throughput, memory or loss lies outside the usual spread of its cell's earlier nights."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ci_matrix.core.findings import Verdict
from ci_matrix.records.record import Record

NIGHTS, LEAST_NIGHTS = 14, 3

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
class Spread:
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
    """`earlier` are the cell's good nights, oldest first."""
    found = []
    for subject, metric in _measured(record):
        values = _comparable(record, metric, earlier)
        if len(values) >= LEAST_NIGHTS and not (usual := Spread.of(values)).holds(record.metrics[metric]):
            found.append(Shift(subject, metric, record.metrics[metric], usual))
    return found


def is_usual(record: Record, found: Sequence[Shift]) -> bool:
    """Whether an earlier night still had the usual value of all that has shifted."""
    return all(shift.metric in record.metrics and shift.usual.holds(record.metrics[shift.metric]) for shift in found)


def metric_notes(record: Record, earlier: Sequence[Record]) -> list[str]:
    """Says what has no value, or too few nights, to be compared."""
    notes = [f"its loss is {loss}"] if (loss := record.non_finite_metrics.get("loss")) else []
    few = [subject for subject, metric in _measured(record) if len(_comparable(record, metric, earlier)) < LEAST_NIGHTS]
    if few:
        notes.append(f"not compared, for lack of {LEAST_NIGHTS} like nights that passed: {', '.join(few)}")
    return notes


def _measured(record: Record) -> list[tuple[str, str]]:
    firsts = ((subject, next(filter(record.metrics.__contains__, keys), None)) for subject, keys in _MEASURES.items())
    return [(subject, metric) for subject, metric in firsts if metric]


def _comparable(record: Record, metric: str, earlier: Sequence[Record]) -> list[float]:
    """The loss falls from step to step, and a run that ended early may not have warmed up."""
    step = record.metrics.get("step")
    is_tied_to_step = metric == "loss" or record.verdict is not Verdict.PASSED
    like = (old for old in earlier if not is_tied_to_step or old.metrics.get("step") == step)
    return [old.metrics[metric] for old in like if metric in old.metrics][-NIGHTS:]
