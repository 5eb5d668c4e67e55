"""Whether failures follow one machine. It sends someone to the lab, so one failure is never enough."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from ci_matrix.diagnosis.job_runs import JobRun
from ci_matrix.workflows.runners import name_some

_NIGHTS_OF_ONE_CELL = 2
_CELLS_OF_ONE_JOB = 3  # two broken rows of a matrix often land on one runner by chance


def failures_follow(failure: JobRun, others: Sequence[JobRun]) -> str | None:
    """A sentence, if the job keeps failing on this runner while it passes on others."""
    if not failure.went_wrong or not _tells(failure):
        return None
    runs = sorted((run for run in {failure, *others} if _tells(run)), key=lambda run: run.order)
    streak, passes = _streak(failure, [run for run in runs if run.cell == failure.cell])
    if len(streak) >= _NIGHTS_OF_ONE_CELL and passes:
        return _sentence(failure, f"its last {len(streak)} runs there went wrong", passes)
    streak, passes = _streak(failure, [run for run in runs if _job_of(run) == _job_of(failure)])
    cells = {run.cell for run in streak}
    if len(cells) >= _CELLS_OF_ONE_JOB and len(passes) >= _CELLS_OF_ONE_JOB:
        return _sentence(failure, f"{len(cells)} rows of the matrix went wrong there", passes)
    return None


def _tells(run: JobRun) -> bool:
    return bool(run.record.runner) and (run.passed or run.went_wrong)


def _job_of(run: JobRun) -> tuple[str, str]:
    return run.workflow, run.name.partition(" (")[0]


def _streak(failure: JobRun, runs: Sequence[JobRun]) -> tuple[list[JobRun], list[JobRun]]:
    """The runner's unbroken failures around this one, and the passes elsewhere that set them apart."""
    there = [run for run in runs if run.record.runner == failure.record.runner]
    place = there.index(failure)
    before, after = (
        list(takewhile(lambda run: run.went_wrong, part)) for part in (there[place::-1], there[place + 1 :])
    )
    streak = [*reversed(before), *after]
    # A pass from before the failures counts only if it tested the same, and one from after them may be of a fix.
    tested = {_tested(run) for run in streak if run.record.job.commit}
    elsewhere = [
        run
        for run in runs
        if run.record.runner != failure.record.runner
        and (streak[0].order <= run.order <= streak[-1].order or _tested(run) in tested)
    ]
    return streak, [] if any(run.went_wrong for run in elsewhere) else elsewhere


def _tested(run: JobRun) -> tuple[str | None, ...]:
    return run.record.job.commit, run.record.image, run.record.image_digest


def _sentence(failure: JobRun, what: str, passes: Sequence[JobRun]) -> str:
    runners = name_some(sorted({run.record.runner or "" for run in passes}))
    return f"failures follow {failure.record.runner}: {what}, while {len(passes)} passed on {runners}"
