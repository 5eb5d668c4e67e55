"""Reads the watched workflows' runs: running ones first, a step of each workflow in turn, and nothing twice."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from itertools import dropwhile, pairwise, takewhile

from ci_matrix.collect.examine import Case, Examination, Examiner, is_large
from ci_matrix.diagnosis.model import MARKED
from ci_matrix.diagnosis.timing import OVERRUN, QUEUE_LIMIT
from ci_matrix.github.model import Job, Run
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.ledger import Ledger
from ci_matrix.watchdog.rows_read import RowsRead
from ci_matrix.watchdog.statuses import STATUSES_OF_A_RUN
from ci_matrix.watchdog.watched import Watched
from ci_matrix.watchdog.watchlist import Watchlist

_ENDED_RUNS, _LOOK_BACK = 8, timedelta(days=7)  # of one workflow, behind the one that ended last
_ABANDONED = timedelta(days=35)  # GitHub's limit for a run; an older one only looks as if it were going on
_KEPT_FOR_WRITES = 4  # requests, besides those for each marked run
# What can wait is read only while the sweep, with its writes, stays under so many requests.
_FOR_MORE_EVIDENCE, _FOR_MARKED_RUNS, _FOR_RUNS_THAT_LOOK_WELL = 250, 44, 24
_FOR_ROWS_OF_A_NEW_RUN, _FOR_ROWS_LEFT_OVER = 200, 50
_NONE_TO_SPARE, _GOES_ON = "the sweep had no requests to spare", "the next sweep goes on"

Steps = Iterator[None]


class RunReader:
    def __init__(
        self,
        examiner: Examiner,
        watchlist: Watchlist,
        ledger: Ledger,
        rows_read: RowsRead,
        has_suspicion: Callable[[Run], bool],
    ) -> None:
        """`has_suspicion` says whether an earlier sweep has left a mark on a run that may have to be withdrawn."""
        self._examiner, self._watchlist, self._ledger, self._has_suspicion = examiner, watchlist, ledger, has_suspicion
        self._rows_read = rows_read
        self._archive, self._failures, self._now = examiner.archive, examiner.failures, examiner.now
        self._transport = self._archive.github.transport
        self._examinations: dict[Run, tuple[Watched, Examination]] = {}
        self._behind: dict[Watched, list[Run]] = {}  # the runs that have ended and may have news, the last first
        self._has_left_out: set[Watched] = set()  # an older run of these may hold the latest news of a job
        self._setbacks: Counter[Watched] = Counter()

    def read(self, every: Sequence[Watched]) -> None:
        """Reads what must be read. It can be called again, for workflows whose runs have only since been listed."""
        self._transport.reserve = max(self._transport.reserve, _KEPT_FOR_WRITES)
        for watched in every:
            watched.runs = self._watchlist.nightly_runs(watched)
        every = [each for each in every if each.runs and (each.workflow.state == "active" or each.stored)]
        self._in_turn((each, self._running(each)) for each in every)
        self._in_turn((each, self._ended(each)) for each in every)

    def read_more(self, every: Sequence[Watched], prepare: Callable[[Run], object]) -> None:
        """Spends what a sweep can spare. `prepare` reads what marking a run will need."""
        self._in_turn(((e, self._left_out(e)) for e in every if e in self._has_left_out), _FOR_MORE_EVIDENCE)
        self._read_on(lambda each: each.read_next(alike_too=True), _FOR_MORE_EVIDENCE)
        self._in_turn(((each, self._older(each)) for each in self._behind), _FOR_MORE_EVIDENCE)
        marked = [(each, run) for each in every for run in each.settled if not run.finished]
        marked.sort(key=lambda pair: short_hash([pair[1].id, str(self._now)]))  # so that each gets its turn
        well = sorted(((each, run) for each in every for run in each.unread), key=lambda pair: pair[1].began)
        for pairs, allowance in ((marked, _FOR_MARKED_RUNS), (well[::-1], _FOR_RUNS_THAT_LOOK_WELL)):
            for watched, run in pairs:
                if self._can_spare(allowance):
                    self._in_turn([(watched, self._run(watched, run, may_read_green_logs=True))])
                    prepare(run)
        self._read_on(lambda each: not each.is_resumed and each.read_beyond_samples(), _FOR_ROWS_OF_A_NEW_RUN)
        self._read_on(Examination.read_beyond_samples, _FOR_ROWS_LEFT_OVER)

    def _read_on(self, read: Callable[[Examination], bool], allowance: float) -> None:
        """Reads more jobs of the runs that have been listed, for as long as `read` finds one."""
        self._in_turn(((watched, self._jobs(each, read)) for watched, each in self._examinations.values()), allowance)

    def finish(self) -> None:
        """Gives each workflow its cases, and tells the ledger what no later sweep need read."""
        self._transport.reserve = 0
        costs: dict[Watched, dict[Run, int]] = defaultdict(dict)
        for run, (watched, examination) in self._examinations.items():
            cases = examination.cases()
            watched.cases += cases
            unread = examination.unread_cases()
            lacking = (*unread, *(case for case in cases if not case.complete))
            watched.unread_jobs += [case.job for case in lacking if case.job.conclusion not in ("success", None)]
            if unread:
                what = f"read {len(unread)} of the jobs of run {run.id} of {watched.name}"
                self._failures.add("too-many-logs", what, _NONE_TO_SPARE, f"{_GOES_ON}, if it has `statuses: write`")
            if examination.is_worth_remembering:
                self._rows_read.note(run, self._archive.jobs_of_all_attempts(run), examination.states)
            if not unread and run not in watched.unread and (run.finished or self._can_rest(cases)):
                # Issues remember marked jobs, but only each job's latest night.
                is_latest = not run.finished or run == _by_end(watched.runs)[0]
                again = examination.requests_for_unmarked if is_latest else examination.requests
                costs[watched][run] = len(cases) // 100 + 1 + again
        for watched in self._behind:
            has_waited = any(run not in watched.listed for run in self._to_read(watched))
            if watched in self._has_left_out or (has_waited and not watched.dropped and not self._setbacks[watched]):
                self._failures.add("not-reached", f"read the earlier runs of {watched.name}", _NONE_TO_SPARE, _GOES_ON)
        for watched, of_runs in costs.items():
            if not self._setbacks[watched]:
                self._settle(watched, of_runs)

    def _settle(self, watched: Watched, costs: dict[Run, int]) -> None:
        """Notes the runs that were read whole. The last to end stands for the earlier ones only if all of them were."""
        knows_every_run = self._archive.has_all_lists and watched in self._behind and watched not in self._has_left_out
        is_whole = knows_every_run and all(run in costs for run in self._to_read(watched))
        together = [run for run in costs if run.finished and is_whole]
        if together:
            self._ledger.settle(self._behind[watched][0], sum(map(costs.pop, together)), and_earlier=True)
        for run, cost in costs.items():
            self._ledger.settle(run, cost)

    def _can_rest(self, cases: Sequence[Case]) -> bool:
        """Whether a run that is going on has nothing more to be marked or done, until it changes."""
        going = [case for case in cases if not case.job.finished]
        may_be_cancelled = self._examiner.may_cancel and any(case.job.began for case in going)
        return bool(going) and all(case.diagnosis.verdict in MARKED for case in going) and not may_be_cancelled

    def _in_turn(self, work: Iterable[tuple[Watched, Steps]], allowance: float | None = None) -> None:
        """On a night too large for one sweep it ends by finishing workflows, so that the next has less to read."""
        queue = deque(work)
        while queue and (allowance is None or self._can_spare(allowance)):
            watched, steps = queue.popleft()
            before = self._failures.setbacks
            if not watched.dropped and next(steps, False) is None:
                is_late = self._transport.requests > _FOR_MORE_EVIDENCE
                queue.insert(0 if is_late else len(queue), (watched, steps))
            self._setbacks[watched] += self._failures.setbacks - before

    def _can_spare(self, allowance: float) -> bool:
        transport = self._transport
        spent = transport.requests + transport.reserve - _KEPT_FOR_WRITES
        return spent < allowance and transport.remaining > transport.reserve + _FOR_RUNS_THAT_LOOK_WELL

    def _running(self, watched: Watched) -> Steps:
        """A run can read `queued` while its jobs execute, so none is passed over for its status."""
        runs = [run for run in watched.runs if not run.finished and run.began > self._now - _ABANDONED]
        for run in sorted(runs, key=lambda run: (run.status != "in_progress", run.began)):
            if not watched.stored and not self._may_have_gone_wrong(watched, run):
                watched.unread.append(run)
            elif self._ledger.has_settled(run):
                watched.settled.append(run)
            else:
                yield from self._run(watched, run)

    def _ended(self, watched: Watched) -> Steps:
        """Reads the run that ended last and any that were run again, and keeps the others for `read_more`."""
        runs = _by_end(watched.runs)
        # The first release's issues do not say enough to be taken over, so their runs are read once more.
        taken_over = {hit.at for hit in watched.stored if not hit.cause}
        for run in (run for run in runs if run.began in taken_over):
            yield from self._run(watched, run)
        runs[1:] = [run for run in runs[1:_ENDED_RUNS] if run.ended > self._now - _LOOK_BACK]
        for run in runs:
            if run.conclusion == "success" and self._has_suspicion(run):  # once, since that settles the suspicion
                yield from self._run(watched, run)
        if not any(self._may_have_news(watched, run) for run in runs):
            watched.unread += runs[:1]
            return
        unsettled = list(takewhile(lambda run: not self._ledger.has_settled(run, and_earlier=True), runs))
        watched.settled += runs[len(unsettled) :] + [run for run in unsettled if self._ledger.has_settled(run)]
        behind = list(dropwhile(lambda run: not self._may_have_news(watched, run), reversed(unsettled)))[::-1]
        if not behind:
            watched.unread += unsettled[:1]
            return
        for run in behind:
            if (run is behind[0] or run.run_attempt > 1 or self._has_suspicion(run)) and run not in watched.settled:
                yield from self._run(watched, run)
        self._behind[watched] = behind
        if len(behind) > 1 and self._leaves_jobs_out(behind[0]):
            self._has_left_out.add(watched)

    def _left_out(self, watched: Watched) -> Steps:
        """Goes back for as long as the newer runs have left jobs out."""
        for newer, run in pairwise(self._behind[watched]):
            if not self._leaves_jobs_out(newer):
                break
            if run not in watched.settled:
                yield from self._run(watched, run)
        self._has_left_out.discard(watched)

    def _leaves_jobs_out(self, run: Run) -> bool:
        """A run that was not scheduled may have been asked for only some of the rows."""
        return run not in self._examinations or run.event != "schedule" or self._examinations[run][1].leaves_jobs_out

    def _older(self, watched: Watched) -> Steps:
        """Reads the runs behind the last. Those that earlier sweeps have begun are gone on with one at a time."""
        for run in self._to_read(watched):
            is_busy = any(each.is_resumed and each.has_untried_jobs for _, each in self._examinations.values())
            if not (is_busy and self._rows_read.has_begun(run)):
                yield from self._run(watched, run)

    def _to_read(self, watched: Watched) -> list[Run]:
        """Gives the workflow's ended runs that may have news, and that no earlier sweep has dealt with."""
        return [
            run for run in self._behind[watched] if run not in watched.settled and self._may_have_news(watched, run)
        ]

    def _may_have_news(self, watched: Watched, run: Run) -> bool:
        return any(run.ended > hit.at for hit in watched.stored) or self._may_have_gone_wrong(watched, run)

    def _may_have_gone_wrong(self, watched: Watched, run: Run) -> bool:
        archive, seconds = self._archive, run.seconds(self._now)
        if run.run_attempt > 1 or self._has_suspicion(run):
            return True
        if archive.knows_records(run) and any(stored.name.verdict in MARKED for stored in archive.records(run)):
            return True
        good = [other for other in watched.runs if other.conclusion == "success" and other is not run]
        usual = max((other.seconds(self._now) for other in good), default=0)
        if run.finished:  # it can be green around a job that hung under continue-on-error
            return run.conclusion != "success" or 0 < usual < seconds - OVERRUN
        return seconds > max(OVERRUN, min(usual, QUEUE_LIMIT))

    def _run(self, watched: Watched, run: Run, *, may_read_green_logs: bool = False) -> Steps:
        if run in watched.listed or not self._list(watched, run):
            return
        every = self._archive.jobs_of_all_attempts(run)
        read_before = self._rows_read.of(run, every) if is_large(every) else None
        jobs = self._jobs_to_judge(watched, run, is_begun=read_before is not None)
        is_cheap = self._can_spare(_FOR_RUNS_THAT_LOOK_WELL - 6 - 2 * len(jobs))
        green_logs = any(not hit.outcome for hit in watched.stored) or (may_read_green_logs and is_cheap)
        examination = Examination(self._examiner, run, jobs, green_logs, read_before)
        self._examinations[run] = watched, examination
        yield from self._jobs(examination, Examination.read_next)
        if any(case.job.finished for case in examination.newly_marked):  # a later night may have mended it
            for later in [other for other in watched.runs if other.finished and other.began > run.began][:_ENDED_RUNS]:
                yield from self._run(watched, later)

    def _list(self, watched: Watched, run: Run) -> bool:
        with self._failures.attempt(f"read run {run.id} of {watched.name}"):
            jobs = self._archive.jobs(run)
            self._watchlist.judge_jobs(watched, jobs)
            if not watched.dropped:
                watched.listed[run] = jobs
        if run not in watched.listed and run.conclusion != "success":
            watched.unlisted.append(run)
        return run in watched.listed

    def _jobs_to_judge(self, watched: Watched, run: Run, *, is_begun: bool) -> list[Job]:
        """Adds the jobs that went wrong before they were run again, and leaves out what later nights have mended."""
        later = (job for other, jobs in watched.listed.items() if other.began > run.began for job in jobs)
        # Only the very job that was suspected can show that it was a false alarm. A run that has been read in part is
        # read to its end, since a row may show the fault of a runner that the later night did not use.
        is_read_whole = is_begun or self._has_suspicion(run)
        mended = set() if is_read_whole else {job.name for job in later if job.conclusion == "success"}
        earlier = [job for job in self._archive.jobs_of_all_attempts(run) if job.conclusion != "success"]
        jobs = {job.execution: job for job in earlier if job.run_attempt < run.run_attempt}
        for job in watched.listed[run]:
            jobs.pop(job.execution, None)
        is_known = self._examiner.recalled.__contains__
        latest = [j for j in watched.listed[run] if not j.finished or j.name not in mended or is_known(j.execution)]
        return [*jobs.values(), *latest]

    def _jobs(self, examination: Examination, read: Callable[[Examination], bool]) -> Steps:
        """Each new mark keeps requests back for its status, and a run's first one for an issue too."""
        while True:
            before = len(examination.newly_marked)
            was_read = read(examination)
            if before < len(examination.newly_marked) <= STATUSES_OF_A_RUN:
                self._transport.reserve += 1 if before else 2
            if not was_read:
                return
            yield


def _by_end(runs: Iterable[Run]) -> list[Run]:
    return sorted((run for run in runs if run.finished), key=lambda run: (run.ended, run.id), reverse=True)
