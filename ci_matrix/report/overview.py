"""Sorts the cells into the page's sections, and adds up what the bad nights cost. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.job_runs import JobRun
from ci_matrix.report.cell_view import CellView, Night
from ci_matrix.report.standing import Standing, cause_key


@dataclass(frozen=True)
class CauseView:
    """The cells that one cause keeps red."""

    cells: list[CellView]
    example: JobRun  # with the commonest wording of the reason
    changed: str | None  # since they last passed, where all their records tell the same
    workflows: list[str]
    runners: list[str]
    last_passed: date | None  # the last day on which any of them did


@dataclass(frozen=True)
class Overview:
    cells: int
    causes: list[CauseView]
    broken: list[CellView]
    stopped: list[CellView]
    warned: list[CellView]
    unsettled: list[CellView]
    passing: list[CellView]


@dataclass(frozen=True)
class Loss:
    verdict: Verdict
    runs: int
    hours: float
    uncounted: int  # runs whose number of devices is unknown, and is taken as one
    suspected: bool


def overview(cells: Sequence[CellView]) -> Overview:
    def that_are(standing: Standing) -> list[CellView]:
        return [cell for cell in cells if cell.standing is standing]

    return Overview(
        cells=len(cells),
        causes=_causes(that_are(Standing.BROKEN)),
        broken=that_are(Standing.BROKEN),
        stopped=sorted(that_are(Standing.STOPPED), key=lambda cell: cell.latest.day, reverse=True),
        warned=sorted(
            (cell for cell in that_are(Standing.PASSING) if cell.doubts or cell.suggestions),
            key=lambda cell: not cell.doubts,
        ),
        unsettled=that_are(Standing.UNSETTLED),
        passing=[cell for cell in that_are(Standing.PASSING) if not (cell.doubts or cell.suggestions)],
    )


def losses(runs: Sequence[JobRun]) -> list[Loss]:
    """Adds up the bad runs by their verdicts, and keeps what is only suspected apart."""
    groups: dict[tuple[Verdict, bool], list[JobRun]] = defaultdict(list)
    for run in runs:
        if run.went_wrong:
            groups[run.verdict, run.diagnosis.suspected].append(run)
    found = []
    for (verdict, suspected), group in groups.items():
        hours = sum((run.seconds or 0) / 3600 * (_devices(run) or 1) for run in group)
        uncounted = sum(bool(run.seconds and not _devices(run)) for run in group)
        found.append(Loss(verdict, len(group), hours, uncounted, suspected))
    return sorted(found, key=lambda loss: -loss.hours)


def _devices(run: JobRun) -> int:
    return max(run.record.host.devices or 0, 0) if run.record.host else 0


def _causes(broken: Sequence[CellView]) -> list[CauseView]:
    """Puts the fleet's faults before ordinary test failures, and within each the cause that hits most cells."""
    groups: dict[tuple[str, str], list[tuple[CellView, Night, JobRun]]] = defaultdict(list)
    for cell in broken:
        assert cell.result and cell.result.run
        groups[cause_key(cell.result.run)].append((cell, cell.result, cell.result.run))
    ordered = sorted(groups.values(), key=lambda group: (group[0][2].verdict is Verdict.FAILED, -len(group)))
    return [_cause(group) for group in ordered]


def _cause(group: Sequence[tuple[CellView, Night, JobRun]]) -> CauseView:
    cells, runs = [cell for cell, _, _ in group], [run for _, _, run in group]
    ((reason, _),) = Counter(run.diagnosis.reason for run in runs).most_common(1)
    changes = {night.changed for _, night, run in group if night.changed and (run.record.host or run.record.software)}
    return CauseView(
        cells=cells,
        example=next(run for run in runs if run.diagnosis.reason == reason),
        changed=min(changes) if len(changes) == 1 else None,
        workflows=sorted({run.workflow for run in runs if run.workflow}),
        runners=sorted({run.record.runner for run in runs if run.record.runner}),
        last_passed=max((cell.last_passed for cell in cells if cell.last_passed), default=None),
    )
