"""Completes what the files tell of one row of a job with what `sync` saw of its last run. Pure.

The files win wherever they tell, so that a bump is judged in its pull request, before any run has had it.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from ci_matrix.core.labels import label_set
from ci_matrix.project.model import Images
from ci_matrix.project.observed import ObservedRun, Origin, SeenSoftware
from ci_matrix.project.yaml_nodes import Node
from ci_matrix.vendors.model import Software
from ci_matrix.vendors.registry import parse_software
from ci_matrix.vendors.wheels import TORCH, software_of_wheel
from ci_matrix.workflows.expressions import Contexts
from ci_matrix.workflows.job_names import may_be_row
from ci_matrix.workflows.repository import Place
from ci_matrix.workflows.requirements import Requirement, may_bring_compat
from ci_matrix.workflows.runners import Selector
from ci_matrix.workflows.scripts.installers import Install


class Placement(NamedTuple):
    """Where a row runs, and what it requires there."""

    selector: Selector | None
    requirements: Sequence[Requirement]
    seen_on: datetime.date | None = None  # set where the selector is an observed one
    seen_kind: str | None = None  # the vendor whose devices it was seen to list


@dataclass(frozen=True)
class ObservedRow:
    """One row of a job, with all the ways in which the job was seen to run."""

    job_id: str
    job: Node
    contexts: Contexts
    runs: Sequence[ObservedRun]
    images: Images
    place: Place  # where a finding about observed software points

    def placements(self, selector: Selector | None, found: Sequence[Requirement]) -> Iterator[Placement]:
        """Yields what the files tell, completed by each observed run that may be this row's."""
        runs = self._runs_on(selector)
        if not runs:
            yield Placement(selector, found)
        # Where the run chooses among several places, it may choose the software with them.
        is_same_everywhere = len({run.software for run in runs}) == 1 and bool(runs[0].software)
        may_be_crossed = not selector and not is_same_everywhere and len({run.place for run in runs}) > 1
        for run in runs:
            gone = (
                "the files no longer give it the container that it had"
                if self._has_lost_container(run, found)
                else None
            )
            seen = [each.in_doubt(gone) for each in observed_requirements(run, self.images, self.place)]
            releases = {each.software for each in seen}
            doubt = "it may not be what the job runs on these runners" if may_be_crossed else None
            told = [each if each.software in releases else each.in_doubt(doubt) for each in found]
            requirements = [
                replace(each, passed_with=run.forward_compatible) if _is_of_major(each.software, releases) else each
                for each in (told if self._is_outdated(run, told) else _completed(told, seen))
            ]
            yield Placement(selector or selector_of(run), requirements, None if selector else run.date, run.kind)

    def without_torch(self) -> ObservedRow:
        """Returns it for a job whose files install a torch that needs no accelerator, whatever its runs had."""
        kept = (tuple(each for each in run.software if not each.name.startswith(f"{TORCH}==")) for run in self.runs)
        runs = [run.model_copy(update={"software": own}) for run, own in zip(self.runs, kept, strict=True)]
        return replace(self, runs=runs)

    def _runs_on(self, selector: Selector | None) -> list[ObservedRun]:
        """Returns the runs of this row's name, or else of any, that asked for these runners."""
        runs = list(self.runs)
        has_rows = "strategy" in self.job.entries or len(runs) > 1  # else new labels leave its software as it is
        if selector and has_rows:
            runs = [run for run in runs if run.place[0] >= label_set(selector.labels)]
        own = [run for run in runs if any(may_be_row(name, self.job_id, self.job, self.contexts) for name in run.names)]
        return own or runs

    def _has_lost_container(self, run: ObservedRun, found: Sequence[Requirement]) -> bool:
        had_one = any(each.origin is Origin.CONTAINER for each in run.software)
        return had_one and not any(each.image for each in found) and "uses" not in self.job.entries

    def _is_outdated(self, run: ObservedRun, found: Sequence[Requirement]) -> bool:
        """Says whether the files give the job another image than the run had, which then tells nothing of it."""
        seen = {each.name: each for each in run.software if each.is_image}
        written = [each for each in found if each.image and not each.doubt]
        releases = {str(_software(each, self.images)) for each in seen.values()}

        def may_be_seen(one: Requirement) -> bool:
            if "$" in (one.image or ""):
                return not one.has_release or str(one.software) in releases
            return any(fnmatchcase(one.image or "", name) for name in seen)

        return bool(seen and written) and not any(map(may_be_seen, written))


def _completed(found: Sequence[Requirement], seen: Sequence[Requirement]) -> list[Requirement]:
    """Returns the files' images if one tells a release, or else the run's. So too for torch, and for other wheels."""
    completed = []
    for part in dict.fromkeys(map(_part_of, (*found, *seen))):
        written, observed = ([each for each in some if _part_of(each) == part] for some in (found, seen))
        if any(each.has_release for each in written) or not any(each.has_release for each in observed):
            completed += written or observed
            continue
        follows_host = any(each.wheel and each.wheel.follows_host for each in written)
        doubt = "its installer chooses a build for each machine" if follows_host else None
        completed += [*(each for each in written if each.unpinned), *(each.in_doubt(doubt) for each in observed)]
    return completed


def _part_of(one: Requirement) -> str:
    if not one.wheel:
        return "image"
    return TORCH if one.wheel.package == TORCH or (one.software and one.software.is_torch_wheel) else "wheel"


def selector_of(run: ObservedRun) -> Selector | None:
    return Selector(run.labels, run.group) if run.labels or run.group else None


def observed_requirements(run: ObservedRun, images: Images, place: Place | None = None) -> list[Requirement]:
    """Returns a run's software as requirements."""
    common = Requirement(seen_on=run.date, passed_with=run.forward_compatible, place=place)
    found: list[Requirement] = []
    for seen in run.software:
        software = _software(seen, images)
        if seen.origin is Origin.WHEEL:
            has_compat = any(may_bring_compat(each.image, each.software, software) for each in found if each.image)
            # A build that nothing chose may have come as a dependency, and may never touch a device.
            is_default = bool(software and software.is_torch_wheel and "+" not in seen.name)
            package = re.sub(r"^pytorch.*", TORCH, seen.name.partition("=")[0])  # which is conda's name for it
            wheel = Install(package, seen.name, software, is_default_build=is_default)
            doubt = "the job passed with another build on another driver" if run.differs_by_host else None
            found.append(replace(common, software=software, wheel=wheel, lacks_compat=not has_compat, doubt=doubt))
        else:
            doubt = "the job pulled it, and was not seen to start it" if seen.origin is Origin.PULLED_IMAGE else None
            found.append(replace(common, software=software, image=seen.name or None, doubt=doubt))
    return found


def _software(seen: SeenSoftware, images: Images) -> Software | None:
    """Returns the release that was seen, with what else its name tells, such as whose build of torch it is."""
    name, _, version = seen.name.partition("==")
    named = images.resolve(seen.name).software if seen.is_image else software_of_wheel(name, version)
    software = parse_software(seen.release) if seen.release else None
    if named and software and named.kind == software.kind:
        return replace(named, release=software.release or named.release)
    return software or named


def _is_of_major(software: Software | None, others: set[Software | None]) -> bool:
    """Says whether one of the others has its major version. A run shows forward compatibility only for that."""
    return any(each and software and _major(each) == _major(software) for each in others)


def _major(software: Software) -> str:
    return str(software).partition(".")[0]
