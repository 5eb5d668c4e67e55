"""Tells which of a job's numbers lie outside their usual spread: its training's, and its own. Pure."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ci_matrix.agent.record import METRIC_TITLES, Record
from ci_matrix.core.findings import Verdict
from ci_matrix.core.words import name_some
from ci_matrix.diagnosis.model import NIGHTS

_LEAST_NIGHTS = 3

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

    subject: str  # throughput, memory, loss, or the name of a job's own number
    metric: str  # its key in the record
    value: float
    usual: Spread

    def __str__(self) -> str:
        median, unit = self.usual.median, _MEASURES.get(self.subject, {}).get(self.metric, "")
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
    notes = [f"its {name} is {value}" for name, value in not_finite(record).items()]
    few = [
        subject for subject, metric in _measured(record) if len(_comparable(record, metric, earlier)) < _LEAST_NIGHTS
    ]
    if few:
        notes.append(f"not compared, for lack of {_LEAST_NIGHTS} like nights that passed: {name_some(few, 10)}")
    return notes


def not_finite(record: Record) -> dict[str, str]:
    """Returns the loss and the job's own numbers, where they are nan or infinite."""
    return {
        name: text for name, text in record.non_finite_metrics.items() if name == "loss" or name not in METRIC_TITLES
    }


def _measured(record: Record) -> list[tuple[str, str]]:
    """Returns each subject that the record has measured, with the first of its metrics, and the job's own numbers."""
    found = []
    for subject, metrics in _MEASURES.items():
        found += [(subject, metric) for metric in metrics if metric in record.metrics][:1]
    return found + [(name, name) for name in record.metrics if name not in METRIC_TITLES]


def _comparable(record: Record, metric: str, earlier: Sequence[Record]) -> list[float]:
    """Returns the metric's values on like nights. The loss falls with each step, and a short run may not warm up."""
    step = record.metrics.get("step")
    is_tied_to_step = metric == "loss" or (metric in METRIC_TITLES and record.verdict is not Verdict.PASSED)
    like = (old for old in earlier if not is_tied_to_step or old.metrics.get("step") == step)
    return [old.metrics[metric] for old in like if metric in old.metrics][-NIGHTS:]
