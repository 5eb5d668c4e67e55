"""What the page says of runners, and of the images that they can take. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.diagnosis.job_runs import JobRun
from ci_matrix.project.model import Project
from ci_matrix.vendors.fit import judge_software
from ci_matrix.vendors.model import Host, Software
from ci_matrix.vendors.registry import VENDORS, parse_software
from ci_matrix.workflows.runners import name_some

_LISTED_APART = 12  # runners; past this, like ones share a row
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Machines:
    names: Sequence[str]
    host: Host | None
    last_seen: datetime | None  # the earliest, of several
    note: str = ""

    @property
    def title(self) -> str:
        return name_some(self.names)


@dataclass(frozen=True)
class FitTable:
    """One vendor's releases against its hosts."""

    kind: str
    releases: list[tuple[Software, list[str]]]  # each with its images
    rows: list[tuple[Machines, list[Finding]]]

    @property
    def upgrades(self) -> list[tuple[Machines, Software, Finding]]:
        return [
            (machines, software, judgement)
            for machines, judgements in self.rows
            for (software, _), judgement in zip(self.releases, judgements, strict=True)
            if judgement.verdict is Verdict.MISMATCH
        ]


def machines_of(runs: Sequence[JobRun], project: Project) -> list[Machines]:
    """What preflight last saw wins over a runner file. `runs` are oldest first."""
    known = {
        runner.name.lower(): Machines(
            [runner.name],
            runner.host,
            None,
            f"in maintenance: {runner.maintenance}" if runner.maintenance else "from its runner file",
        )
        for runner in project.runners
    }
    for run in runs:
        name, host = run.record.runner, run.record.host
        if name and not name.startswith("GitHub Actions"):
            old = known.get(name.lower()) or Machines([name], None, None)
            is_live = host and (host.driver or host.firmware)
            note = "" if is_live and not old.note.startswith("in maintenance") else old.note
            known[name.lower()] = replace(
                old, host=host if is_live else old.host, last_seen=run.started or old.last_seen, note=note
            )
    machines = [known[name] for name in sorted(known)]
    return machines if len(machines) <= _LISTED_APART else _grouped(machines, by_day=True)


def fit_tables(
    machines: Sequence[Machines],
    runs: Sequence[JobRun],
    project: Project,
    wanted: Iterable[tuple[Software | None, str | None]],
) -> list[FitTable]:
    images: dict[Software, dict[str, None]] = {}
    seen = dict.fromkeys((run.record.software, run.record.image) for run in reversed(runs))
    for software, image in (*wanted, *((_software(text), image) for text, image in seen)):
        if software and software.release:
            images.setdefault(software, {}).update(dict.fromkeys(filter(None, [image])))
    tables = []
    for kind in VENDORS:
        chosen = [software for software in images if software.kind == kind][:_MOST_COLUMNS]
        releases = [(software, list(images[software])[:3]) for software in sorted(chosen, key=str)]
        hosts = _grouped([each for each in machines if each.host and each.host.kind == kind], by_day=False)
        rows = [
            (each, [judge_software(software, each.host, project.team_rules) for software, _ in releases])
            for each in hosts
            if each.host
        ]
        tables += [FitTable(kind, releases, rows)] if releases and rows else []
    return tables


def _software(text: str | None) -> Software | None:
    try:
        return parse_software(text or "")
    except ValueError:
        return None


def _grouped(machines: Sequence[Machines], by_day: bool) -> list[Machines]:
    groups: dict[object, list[Machines]] = {}
    for each in machines:
        groups.setdefault((each.host, by_day and (each.note, each.last_seen and each.last_seen.date())), []).append(
            each
        )
    return [
        replace(
            group[0],
            names=[name for each in group for name in each.names],
            last_seen=min(filter(None, (m.last_seen for m in group)), default=None),
        )
        for group in groups.values()
    ]
