"""Chooses which runs a sweep reads: running ones first, a step of each workflow in turn, and nothing twice."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise, takewhile

from ci_matrix.agent.record import short_hash
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.diagnosis.judge import OVERRUN, QUEUE_LIMIT
from ci_matrix.diagnosis.model import MARKED, JobResult
from ci_matrix.diagnosis.sampling import Examination, is_large
from ci_matrix.github import budget
from ci_matrix.github.budget import Task
from ci_matrix.github.model import LONGEST_RUN, Job, Run
from ci_matrix.watchdog.statuses import STATUSES_OF_A_RUN, Ledger
from ci_matrix.watchdog.watchlist import Watched, Watchlist

_ENDED_RUNS, _LOOK_BACK = 8, timedelta(days=7)  # of one workflow, behind the one that ended last
_KEPT_FOR_WRITES = 4  # requests, besides those for each marked run
_NONE_TO_SPARE, _GOES_ON = "the sweep had no requests to spare", "the next sweep goes on"


class SweepReading:
    """Fills each watched workflow with results: call `read`, then `read_more`, and then `finish`."""

    def __init__(
        self, examiner: Examiner, watchlist: Watchlist, ledger: Ledger, has_suspicion: Callable[[Run], bool]
    ) -> None:
        """`has_suspicion` says whether an earlier sweep has left a mark on a run that may have to be withdrawn."""
        self._examiner, self._watchlist, self._ledger, self._has_suspicion = examiner, watchlist, ledger, has_suspicion
        self._reader, self._now = examiner.reader, examiner.now
        self._failures, self._budget = self._reader.failures, self._reader.budget
        self._examinations: dict[Run, tuple[Watched, Examination]] = {}
        self._ended_runs: dict[Watched, list[Run]] = {}  # back to the oldest that may have news, the last first
        self._setbacks: Counter[Watched] = Counter()
        self._budget.hold_back(_KEPT_FOR_WRITES, limit=budget.SWEEP_LIMIT, margin=budget.QUIET_NIGHT)

    def read(self, every: Sequence[Watched]) -> None:
        """Reads what must be read. It can be called again, for workflows whose runs have only since been listed."""
        for watched in every:
            watched.runs = self._watchlist.nightly_runs(watched)
        every = [each for each in every if each.runs and (each.workflow.state == "active" or each.stored)]
        self._in_turn((each, self._running(each)) for each in every)
        self._in_turn((each, self._ended(each)) for each in every)

    def read_more(self, every: Sequence[Watched], prepare: Callable[[Run], object]) -> None:
        """Spends what a sweep can spare, on what matters most first. `prepare` reads what marking a run will need."""
        self._read_on(lambda each: each.read_sample(alike_too=True), budget.BAD_NIGHT)
        self._in_turn(((each, self._older(each)) for each in self._ended_runs), budget.BAD_NIGHT)
        marked = [(each, run) for each in every for run in each.settled if not run.finished]
        marked.sort(key=lambda pair: short_hash([pair[1].id, str(self._now)]))  # so that each gets its turn
        well = sorted(((each, run) for each in every for run in each.looking_well), key=lambda pair: pair[1].began)
        for pairs, ceiling in ((marked, budget.LATER_SWEEP), (well[::-1], budget.QUIET_NIGHT)):
            for watched, run in pairs:
                if self._budget.allows(ceiling):
                    self._in_turn([(watched, self._run(watched, run, may_read_green_logs=True))])
                    prepare(run)
        self._read_on(lambda each: not each.is_resumed and each.read_beyond_samples(), budget.BAD_NIGHT)
        self._read_on(Examination.read_beyond_samples, budget.LATER_SWEEP)

    def finish(self) -> None:
        """Gives each workflow its results, says what was not reached, and tells the ledger what is settled."""
        self._budget.hold_back(0)
        costs: dict[Watched, dict[Run, int]] = defaultdict(dict)  # of reading each run again that was read whole
        for run, (watched, examination) in self._examinations.items():
            latest = {job.id for job in watched.listed[run]}
            results = [
                replace(each, workflow=watched.name, was_run_again=each.job_id not in latest)
                for each in examination.results()
            ]
            unread = {each.job_id for each in examination.unread_results()}
            lacking = (each for each in results if each.job_id in unread or not each.is_complete)
            watched.results += results
            watched.unread += [each for each in lacking if each.conclusion not in ("success", None)]
            if examination.is_worth_remembering:
                self._ledger.note_rows(run, self._reader.jobs_of_all_attempts(run), examination.states)
            if unread:
                what = f"read {len(unread)} of the jobs of run {run.id} of {watched.name}"
                self._failures.add("too-many-logs", what, _NONE_TO_SPARE, f"{_GOES_ON}, if it has `statuses: write`")
            elif run not in watched.looking_well and (run.finished or self._needs_no_rereading(results)):
                # Issues remember marked jobs, but only each job's latest night.
                is_latest = not run.finished or run == _by_end(watched.runs)[0]
                again = examination.requests_for_unmarked if is_latest else examination.requests
                costs[watched][run] = len(results) // 100 + 1 + again
        for watched in self._ended_runs:
            has_waited = any(run not in watched.listed for run in self._to_read(watched))
            if has_waited and not watched.dropped and not self._setbacks[watched]:
                self._failures.add("not-reached", f"read the earlier runs of {watched.name}", _NONE_TO_SPARE, _GOES_ON)
        for watched, of_runs in costs.items():
            if not self._setbacks[watched]:
                self._settle(watched, of_runs)

    def _settle(self, watched: Watched, costs: dict[Run, int]) -> None:
        """Notes the runs that were read whole. The last to end stands for the earlier ones only if all of them were."""
        knows_all = self._watchlist.knows_every_run and watched in self._ended_runs
        is_whole = knows_all and all(run in costs for run in self._to_read(watched))
        together = [run for run in costs if run.finished and is_whole]
        if together:
            self._ledger.settle(self._ended_runs[watched][0], sum(map(costs.pop, together)), and_earlier=True)
        for run, cost in costs.items():
            self._ledger.settle(run, cost)

    def _needs_no_rereading(self, results: Sequence[JobResult]) -> bool:
        """Says whether a run that is going on has nothing more to be marked or done, until it changes."""
        going = [each for each in results if not each.ended]
        may_be_cancelled = self._examiner.may_cancel and any(each.has_left_queue for each in going)
        return bool(going) and all(each.verdict in MARKED for each in going) and not may_be_cancelled

    # Taking turns

    def _in_turn(self, tasks: Iterable[tuple[Watched, Task]], ceiling: float | None = None) -> None:
        self._budget.take_turns((self._of_workflow(*each) for each in tasks), ceiling, finish_after=budget.BAD_NIGHT)

    def _of_workflow(self, watched: Watched, task: Task) -> Task:
        """Runs a task for as long as its workflow is watched, and counts its setbacks as that workflow's."""
        while not watched.dropped:
            setbacks = self._failures.setbacks
            try:
                next(task)
            except StopIteration:
                return
            finally:
                self._setbacks[watched] += self._failures.setbacks - setbacks
            yield

    def _read_on(self, read: Callable[[Examination], bool], ceiling: float) -> None:
        """Reads more jobs of the runs that have been listed, for as long as `read` finds one."""
        self._in_turn(((watched, self._jobs(each, read)) for watched, each in self._examinations.values()), ceiling)

    # Which runs

    def _running(self, watched: Watched) -> Task:
        """Reads the runs that have not ended, whatever their status: one can read `queued` while its jobs execute."""
        runs = [run for run in watched.runs if not run.finished and run.began > self._now - LONGEST_RUN]
        for run in sorted(runs, key=lambda run: (run.status != "in_progress", run.began)):
            if not watched.stored and not self._may_have_gone_wrong(watched, run):
                watched.looking_well.append(run)
            elif self._ledger.has_settled(run):
                watched.settled.append(run)
            else:
                yield from self._run(watched, run)

    def _ended(self, watched: Watched) -> Task:
        """Reads the run that ended last and any that were run again, and keeps the others for `read_more`."""
        runs = _by_end(watched.runs)
        runs[1:] = [run for run in runs[1:_ENDED_RUNS] if run.ended > self._now - _LOOK_BACK]
        for run in runs:
            if run.conclusion == "success" and self._has_suspicion(run):  # once, since that settles the suspicion
                yield from self._run(watched, run)
        if not any(self._may_have_news(watched, run) for run in runs):
            watched.looking_well += runs[:1]
            return
        unsettled = list(takewhile(lambda run: not self._ledger.has_settled(run, and_earlier=True), runs))
        watched.settled += runs[len(unsettled) :] + [run for run in unsettled if self._ledger.has_settled(run)]
        ended = unsettled.copy()
        while ended and not self._may_have_news(watched, ended[-1]):
            ended.pop()
        if not ended:
            watched.looking_well += unsettled[:1]
            return
        for run in ended:
            if (run is ended[0] or run.run_attempt > 1 or self._has_suspicion(run)) and run not in watched.settled:
                yield from self._run(watched, run)
        self._ended_runs[watched] = ended

    def _older(self, watched: Watched) -> Task:
        """Reads the runs behind the last: those that may have news, and any while all newer ones have left jobs out."""
        lacks_a_job = True
        for newer, run in pairwise(self._ended_runs[watched]):
            lacks_a_job = lacks_a_job and self._leaves_jobs_out(newer)
            # The runs that earlier sweeps have begun are gone on with one at a time.
            is_busy = any(each.is_resumed and each.has_untried_jobs for _, each in self._examinations.values())
            is_due = run in self._to_read(watched) and not (is_busy and self._ledger.has_begun(run))
            if is_due or (lacks_a_job and run not in watched.settled):
                yield from self._run(watched, run)

    def _leaves_jobs_out(self, run: Run) -> bool:
        """Says whether a run may lack news of a job. One that was not scheduled may have had only some of the rows."""
        return run not in self._examinations or run.event != "schedule" or self._examinations[run][1].leaves_jobs_out

    def _to_read(self, watched: Watched) -> list[Run]:
        """Returns the workflow's ended runs that may have news, and that no earlier sweep has dealt with."""
        unsettled = (run for run in self._ended_runs[watched] if run not in watched.settled)
        return [run for run in unsettled if self._may_have_news(watched, run)]

    def _may_have_news(self, watched: Watched, run: Run) -> bool:
        return any(run.ended > each.at for each in watched.stored) or self._may_have_gone_wrong(watched, run)

    def _may_have_gone_wrong(self, watched: Watched, run: Run) -> bool:
        reader, seconds = self._reader, run.seconds(self._now)
        if run.run_attempt > 1 or self._has_suspicion(run):
            return True
        if reader.knows_records(run) and any(stored.name.verdict in MARKED for stored in reader.records(run)):
            return True
        good = [other for other in watched.runs if other.conclusion == "success" and other is not run]
        usual = max((other.seconds(self._now) for other in good), default=0)
        if run.finished:  # it can be green around a job that hung under continue-on-error
            return run.conclusion != "success" or 0 < usual < seconds - OVERRUN
        return seconds > max(OVERRUN, min(usual, QUEUE_LIMIT))

    # One run

    def _run(self, watched: Watched, run: Run, *, may_read_green_logs: bool = False) -> Task:
        """Lists a run's jobs and reads its samples, once."""
        if run in watched.listed or not self._list(watched, run):
            return
        every = self._reader.jobs_of_all_attempts(run)
        read_before = self._ledger.rows_read(run, every) if is_large(every) else None
        jobs = self._jobs_to_judge(watched, run, is_begun=read_before is not None)
        is_cheap = self._budget.allows(budget.QUIET_NIGHT - 6 - 2 * len(jobs))
        green_logs = any(not each.outcome for each in watched.stored) or (may_read_green_logs and is_cheap)
        examination = Examination(self._examiner, run, jobs, green_logs=green_logs, read_before=read_before)
        self._examinations[run] = watched, examination
        yield from self._jobs(examination, Examination.read_sample)
        if any(each.ended for each in examination.newly_marked):  # a later night may have mended it
            for later in [other for other in watched.runs if other.finished and other.began > run.began][:_ENDED_RUNS]:
                yield from self._run(watched, later)

    def _list(self, watched: Watched, run: Run) -> bool:
        with self._failures.attempt(f"read run {run.id} of {watched.name}"):
            jobs = self._reader.jobs(run)
            self._watchlist.judge_remote_file(watched, jobs)
            if not watched.dropped:
                watched.listed[run] = jobs
        if run not in watched.listed and run.conclusion != "success":
            watched.unanswered.append(run)
        return run in watched.listed

    def _jobs_to_judge(self, watched: Watched, run: Run, *, is_begun: bool) -> list[Job]:
        """Adds the jobs that went wrong before they were run again, and leaves out what later nights have mended."""
        later = (job for other, jobs in watched.listed.items() if other.began > run.began for job in jobs)
        # Only the very job that was suspected can show that it was a false alarm. A run that has been read in part is
        # read to its end, since a row may show the fault of a runner that the later night did not use.
        is_read_whole = is_begun or self._has_suspicion(run)
        mended = set() if is_read_whole else {job.name for job in later if job.conclusion == "success"}
        red = [job for job in self._reader.jobs_of_all_attempts(run) if job.conclusion != "success"]
        run_again = {job.execution: job for job in red if job.run_attempt < run.run_attempt}
        latest = []
        for job in watched.listed[run]:
            run_again.pop(job.execution, None)  # it was only carried over
            if not job.finished or job.name not in mended or job.execution in self._examiner.recalled:
                latest.append(job)
        return [*run_again.values(), *latest]

    def _jobs(self, examination: Examination, read: Callable[[Examination], bool]) -> Task:
        """Reads a job at each step. A new mark holds a request back for its status, and a run's first for an issue."""
        marks = len(examination.newly_marked)
        while read(examination):
            if marks < len(examination.newly_marked) <= STATUSES_OF_A_RUN:
                self._budget.promise(1 if marks else 2)
            marks = len(examination.newly_marked)
            yield


def _by_end(runs: Iterable[Run]) -> list[Run]:
    return sorted((run for run in runs if run.finished), key=lambda run: (run.ended, run.id), reverse=True)
