"""`--inspect`, for the commands that have it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ci_matrix.cli.output import with_progress
from ci_matrix.core.findings import Finding
from ci_matrix.fleet.wants import Want
from ci_matrix.project.model import Runner
from ci_matrix.registry.client import Inspection, inspect_image

_AT_ONCE = 8


def inspect_all(references: Iterable[str | None]) -> dict[str, Inspection]:
    wanted = sorted({reference for reference in references if reference and "$" not in reference})
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return {one.reference: one for one in with_progress(pool.map(inspect_image, wanted), len(wanted), "Inspecting")}


def inspected_wants(wants: Mapping[Runner, tuple[Want, ...]]) -> tuple[dict[Runner, tuple[Want, ...]], list[Finding]]:
    distinct = {id(own): own for own in wants.values()}  # like runners go on sharing one tuple
    every = dict.fromkeys(want for own in distinct.values() for want in own)
    inspected = inspect_all(want.image for want in every)
    changed, findings = {}, []
    for want in every:
        if inspection := inspected.get(want.image or ""):
            changed[want] = inspection.applied_to(want)
            if said := inspection.judgement(want.software):
                file, line = (want.place.source.name, want.place.line) if want.place else (None, None)
                findings.append(replace(said, file=file, line=line, image=want.image))
    distinct = {key: tuple(changed.get(want, want) for want in own) for key, own in distinct.items()}
    return {runner: distinct[id(own)] for runner, own in wants.items()}, list(dict.fromkeys(findings))
