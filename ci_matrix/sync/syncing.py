"""Runs a sync from end to end: reads the repositories, works out the files, and says what could not be learned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.labels import label_set
from ci_matrix.core.words import name_some
from ci_matrix.github.reader import RunReader
from ci_matrix.project.model import Project
from ci_matrix.project.observed import OBSERVED_FILE, ObservedJobs, dump_observed, is_own_workflow
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.sync.checkout import Checkout
from ci_matrix.sync.hosts import SeenRunner, runner_files, seen_runners
from ci_matrix.sync.observing import observed_jobs, with_lasting_labels
from ci_matrix.sync.reading import RECENT, Execution, OtherRepository, RepositoryReading
from ci_matrix.vendors.registry import VENDORS, kind_hinted
from ci_matrix.workflows.analyser import FoundJob, LocalAnalyser, path_on_github

_Key = tuple[str, str | None]  # a workflow's path, and a job's id


@dataclass(frozen=True)
class Synced:
    """What a sync has learned."""

    texts: dict[str, str]  # what each file should say, by its path
    findings: list[Finding]
    jobs: int
    runners: int


def sync(project: Project, workflows: Sequence[Node], readers: Sequence[RunReader], now: datetime) -> Synced:
    """Learns from each reader's repository. The first is the one whose `workflows` are checked out, if any are."""
    accelerator_jobs = LocalAnalyser(project).all_jobs(workflows)
    checkout = Checkout(project.root, workflows, accelerator_jobs)
    before = _still_written(project.observed or {}, checkout)
    executions, findings = [], []
    for reader in readers:
        finder = checkout if workflows and reader is readers[0] else OtherRepository(reader.github.name)
        reading = RepositoryReading(reader, finder, before, now)
        reading.read()
        executions += reading.executions
        findings += [*reader.failures.findings(), *([_cut_short(reader)] if reading.is_cut_short else [])]
    executions = with_lasting_labels(executions, "\n".join(each.source.text for each in workflows))
    runners = seen_runners(project, executions)
    runner_of = {one: seen for seen in runners for one in seen.executions}
    on_cpus = {one.key for one in executions if runner_of[one].is_cpu}
    executions = [one for one in executions if not runner_of[one].is_cpu]
    observed = observed_jobs(executions, before, lambda one: runner_of[one].recorded_host)
    if observed != project.observed:  # a job may show only by its run that it uses an accelerator
        accelerator_jobs = LocalAnalyser(replace(project, observed=observed)).all_jobs(workflows)
    found: dict[_Key, FoundJob] = {(path_on_github(job.workflow), job.id): job for job in accelerator_jobs}
    for key in on_cpus - {one.key for one in executions}:
        found.pop(key, None)
    files = runner_files(project, runners, lambda one: _kind_of(one, found.get(one.key)))
    findings += [*files.findings, *_what_is_missing(executions, observed, runner_of, found, checkout)]
    jobs = len({one.key for one in executions if one.job_id and one.sighting})
    return Synced({**files.texts, OBSERVED_FILE: dump_observed(observed)}, findings, jobs, len(runners))


def _still_written(observed: ObservedJobs, checkout: Checkout) -> ObservedJobs:
    """Returns the entries without those of jobs that are gone from this checkout."""

    def is_gone(path: str, job_id: str) -> bool:
        workflow = checkout.workflows.get(path)
        return (
            is_own_workflow(path)
            and not checkout.has_unreadable(path)
            and not (workflow and workflow.get("jobs", job_id))
        )

    kept = {
        path: {job: runs for job, runs in jobs.items() if not is_gone(path, job)} for path, jobs in observed.items()
    }
    return {path: jobs for path, jobs in kept.items() if jobs}


def _kind_of(one: Execution, job: FoundJob | None) -> str | None:
    """Returns the vendor that the files give an accelerator job on these labels."""
    labels = label_set(one.labels)
    variants = [each for each in (job.variants if job else ()) if each.selector]
    kinds = (each.kind for each in variants if each.selector and label_set(each.selector.labels) == labels)
    return next(filter(None, kinds), None)


def _cut_short(reader: RunReader) -> Finding:
    message = (
        f"not all jobs of {reader.github.name} were read in {reader.budget.spent} requests; the rest are as before"
    )
    return Finding.of(
        "not-reached", Verdict.UNKNOWN, message, "sync daily: new jobs come first, and the rows take turns by day"
    )


# What could not be learned


def _what_is_missing(
    executions: Sequence[Execution],
    observed: ObservedJobs,
    runner_of: dict[Execution, SeenRunner],
    found: dict[_Key, FoundJob],
    checkout: Checkout,
) -> Iterator[Finding]:
    by_job: dict[_Key, list[Execution]] = defaultdict(list)
    for one in executions:
        by_job[one.key].append(one)
    for (path, job_id), own in sorted(by_job.items(), key=lambda pair: str(pair[0])):
        workflow = checkout.workflows.get(path)
        line = workflow.entries_at("jobs")[job_id][0].line if workflow and job_id else None
        if job_id:
            has_software = any(each.release for run in observed.get(path, {}).get(job_id, ()) for each in run.software)
            about = _about_job(job_id, own, runner_of, found.get((path, job_id)), has_software)
        else:
            about = iter([_unmatched(own)])
        yield from (replace(each, file=path, line=line) for each in about)
    unseen = [job.id for key, job in found.items() if key not in by_job and job.id not in observed.get(key[0], {})]
    if unseen:
        message = f"no run of the last {RECENT.days} days shows {name_some(unseen, 10)} on one of your runners"
        yield Finding.of("no-recent-run", Verdict.OK, message, "run each once on the default branch, and sync again")


def _about_job(
    job_id: str,
    own: Sequence[Execution],
    runner_of: dict[Execution, SeenRunner],
    job: FoundJob | None,
    has_software: bool,
) -> Iterator[Finding]:
    read = [one for one in own if one.sighting]
    doubts = {doubt: one for one in reversed(read) if one.sighting for doubt in one.sighting.doubts}
    for doubt, one in doubts.items():
        message = f"the log of {job_id} in run {one.run.id} was not believed in full: {doubt}"
        yield Finding.of("not-recorded", Verdict.WARN, message, "look at what that job printed")
    is_told = bool(job and any(each.has_release for variant in job.variants for each in variant.requirements))
    lacks_host = any(not _has_versions(runner_of[one]) for one in read)
    lacks_software = bool(read) and not has_software and not is_told
    if lacks_host or lacks_software:
        kind = next(
            filter(None, (_kind_of(one, job) or kind_hinted("label", " ".join(one.labels)) for one in own)), None
        )
        yield _silent(job_id, kind, lacks_host, lacks_software, is_accelerator=bool(job))


def _has_versions(seen: SeenRunner) -> bool:
    hosts = [seen.recorded_host, *(one.host for one in seen.executions)]
    return any(host and host.has_versions for host in hosts)


def _silent(job_id: str, kind: str | None, lacks_host: bool, lacks_software: bool, *, is_accelerator: bool) -> Finding:
    """Returns the finding on a job whose logs do not tell its host or its software, with the step that would."""
    commands = VENDORS[kind].rules.version_commands if kind else ()
    missing, steps = [], []
    if lacks_host:
        missing.append("its host")
        steps.append(f"`run: {commands[0]}`" if commands else "one that runs the vendor's tool, such as `nvidia-smi`")
    if lacks_software:
        missing.append("its software")
        steps.append("`run: pip list` after its installs")
    fix = f"add ci-matrix's action as its first step, or {' and '.join(steps)}"
    if not is_accelerator:
        fix += "; if its runner has no accelerator, give that a file with `kind: cpu`"
    return Finding.of(
        "silent-log", Verdict.UNKNOWN, f"the logs of {job_id} tell nothing of {' or '.join(missing)}", fix
    )


def _unmatched(executions: Sequence[Execution]) -> Finding:
    names = name_some(list(dict.fromkeys(one.job.name for one in executions)))
    message = f"no one job of this file has the name {names}, so only its runner was noted"
    return Finding.of("unmatched-job", Verdict.OK, message, "if the job still exists, give it a `name:` of its own")
