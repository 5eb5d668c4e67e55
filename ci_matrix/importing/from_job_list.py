"""A TOML list of GPU jobs as a source for render."""

from __future__ import annotations

import math
import posixpath
import re
import unicodedata
from collections.abc import Sequence

from ci_matrix.core.escape import one_line
from ci_matrix.importing.from_workflow import Imported
from ci_matrix.importing.job_list import ListedJob
from ci_matrix.project.model import Project
from ci_matrix.render.pins import UPLOAD, pin_of
from ci_matrix.render.yaml_text import Entries, Placed, write
from ci_matrix.workflows.runners import Fleet, Selector

_DURATION = r"(\d{1,9}(?:\.\d{1,9})?)([smhd]?)"
_TIMEOUT = re.compile(
    rf"(?<![\w.-])timeout((?: {{1,9}}(?:(?:-[sk]|--signal|--kill-after) {{1,9}}\S{{1,20}}|-\S{{1,40}})){{0,6}})"
    rf" {{1,9}}{_DURATION}(?!\S)"
)
_KILL_AFTER = re.compile(rf"(?:-k|--kill-after)[= ]*{_DURATION}")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MARGIN_MINUTES = 10  # for set-up, and for the guard, which ends a step three minutes early


def import_job_list(name: str, listed: Sequence[ListedJob], project: Project) -> Imported:
    fleet = Fleet(project.runners)
    jobs: Entries = {}
    notes = ["the list names no trigger, so the workflow runs on workflow_dispatch"]
    for job in listed:
        plain = unicodedata.normalize("NFKD", job.name).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^A-Za-z0-9_-]+", "-", plain).strip("-")[:90]
        stem = stem if re.match("[A-Za-z_]", stem) else f"job-{stem}".rstrip("-")
        taken = {other.lower() for other in jobs}
        job_id = next(
            each for n in range(len(jobs) + 1) if (each := f"{stem}-{n + 1}" if n else stem).lower() not in taken
        )
        jobs[job_id] = Placed(_job(job, job_id, project, fleet, notes), above=[""] if jobs else [])
    tree = {
        "name": _as_text(one_line(name)),
        "on": "workflow_dispatch",
        "permissions": {"contents": "read"},
        "jobs": Placed(jobs, above=[""]),
    }
    return Imported(write(tree).replace('\n"on":', "\non:", 1), list(jobs), list(dict.fromkeys(notes)))


def _job(job: ListedJob, job_id: str, project: Project, fleet: Fleet, notes: list[str]) -> Entries:
    steps: list[Entries] = [{"name": "Run", "run": _as_text(job.command)}]
    if job.artifacts:
        paths = "".join(f"{_as_text(_artifact_path(job, path, notes))}\n" for path in job.artifacts)
        inputs = {"name": f"{job_id}-${{{{ github.run_attempt }}}}", "path": paths, "include-hidden-files": True}
        steps.append(
            {"name": "Upload the artifacts", "if": "always()", "uses": pin_of(project, UPLOAD).placed, "with": inputs}
        )
    tree = {
        "name": _as_text(job.name) if job.name != job_id else None,
        "runs-on": _labels(job.hosts, fleet, notes),
        "timeout-minutes": _minutes(job, notes),
        "accelerator": {key: value for key, value in (("devices", job.gpus), ("model", job.gpu_model)) if value},
        "env": {name: _as_text(text) for name, text in job.env.items()} or None,
        "steps": steps,
    }
    return {key: value for key, value in tree.items() if value is not None}


def _labels(hosts: Sequence[str], fleet: Fleet, notes: list[str]) -> tuple[str, ...]:
    """A runner's name is not a label, and `runs-on` has no OR."""
    if not hosts:
        return ("self-hosted",)
    named = [runner for runner in fleet.runners if any(map(runner.answers_to, hosts))]
    shared = tuple(label for label in (named[0].labels if named else ()) if all(label in r.labels for r in named))
    if shared and len(named) >= len(set(hosts)) and set(fleet.matching(Selector(shared))) == set(named):
        notes.append(f"the labels [{', '.join(shared)}] select exactly the hosts {', '.join(hosts)} in runners/")
        return shared
    label = "-or-".join(dict.fromkeys(hosts))
    notes.append(
        f"a job runs on any one of its `hosts`; give {', '.join(hosts)} the label {label} on GitHub and in runners/"
    )
    return ("self-hosted", label)


def _minutes(job: ListedJob, notes: list[str]) -> int | None:
    timeouts = _TIMEOUT.findall(job.command.replace("\\\n", " "))
    durations = [(count, unit) for options, *own in timeouts for count, unit in (own, *_KILL_AFTER.findall(options))]
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in durations)
    if not seconds or any(float(count) == 0 for _, count, _ in timeouts):
        notes.append(f"{job.name} has no `timeout` in its command, so GitHub's 360 minutes hold")
        return None
    minutes = math.ceil(seconds / 60) + _MARGIN_MINUTES
    notes.append(f"a command whose own `timeout` is {seconds:g} s, with its kill-after, got timeout-minutes: {minutes}")
    return minutes


def _artifact_path(job: ListedJob, path: str, notes: list[str]) -> str:
    """The list does not name the root that they are relative to."""
    if posixpath.isabs(path):
        return path
    ending = "/" + posixpath.normpath(path)
    for name, value in job.env.items():
        if value.rstrip("/").endswith(ending) and value.isprintable():
            notes.append(f"an artifact whose path ends {name} is taken from there")
            return value
    folder = re.match(r"\s*cd +([\w./-]+) *(?:&&|;)", job.command)
    notes.append(
        f"other artifacts are taken from {f'{folder[1]}, where the command runs' if folder else 'the workspace'}"
    )
    return posixpath.normpath(posixpath.join(folder[1], path)) if folder else path


def _as_text(text: str) -> str:
    """GitHub would evaluate `${{`, and this is how it is spelt as text."""
    return text.replace("${{", "${{ '${{' }}")
