"""Tells what differs between two records: versions, settings, packages and the machine. Pure."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ci_matrix.agent.record import FINAL, Record
from ci_matrix.core.findings import UNFIT, Verdict
from ci_matrix.core.labels import pool_pattern
from ci_matrix.diagnosis.model import node_of
from ci_matrix.vendors.model import Host
from ci_matrix.vendors.registry import is_vendor_package

# Likeliest first. What seldom changes says more than what changes every night, as the commit does.
_ORDER = (
    *("software", "driver", "firmware", "image", "digest", "runner", "model", "devices", "kernel"),
    *("setting", "stack package", "python", "commit", "package"),
)
_FIRST_ON_A_FAULT = ("runner", "devices", "driver", "kernel", "firmware", "model")
_FRAMEWORK = re.compile(
    r"(?:py)?torch|triton|jax|tensorflow|deepspeed|vllm|flash-?(?:attn|infer)|xformers|transformer-engine|apex"
    r"|mpi4py|numpy"
)
_SUBJECTS = {
    "software": "the image",
    "driver": "the host's driver",
    "firmware": "the host's firmware",
    "image": "the image's name",
    "digest": "the image's digest",
    "model": "the device model",
    "devices": "the number of devices",
    "python": "Python",
}


@dataclass(frozen=True)
class Difference:
    """One fact that two records both hold, with another value. What either lacks is never a difference."""

    kind: str  # one of _ORDER
    subject: str
    before: str | None  # None only for a package that was not installed
    after: str | None

    def __str__(self) -> str:
        if self.before is None or self.after is None:
            return f"{self.subject} {self.after or self.before} was {'added' if self.after else 'removed'}"
        return f"{self.subject} went from {self.before} to {self.after}"


def differences(good: Record, bad: Record) -> list[Difference]:
    """Returns what differs, the likeliest cause first. They are differences all the same, not causes."""
    found = [*_facts_that_differ(good, bad), *_settings_that_differ(good, bad), *_packages_that_differ(good, bad)]
    order = (*_FIRST_ON_A_FAULT, *_ORDER) if bad.verdict is Verdict.RUNNER_FAULT else _ORDER
    return sorted(found, key=lambda difference: order.index(difference.kind))


def version_changes(before: Record, after: Record) -> list[Difference]:
    """Returns the differences in software, driver and firmware."""
    return [found for found in _facts_that_differ(before, after) if found.kind in ("software", "driver", "firmware")]


def headline(good: Record, bad: Record) -> str:
    """Names the likeliest difference, and whichever of the image and the host stood still."""
    found = differences(good, bad)
    if not found:
        return "nothing that both records hold differs"
    kinds = {difference.kind for difference in found}
    before, after = _facts(good), _facts(bad)
    same = {kind: value for kind, value in after.items() if value and value == before[kind]}
    host = [f"{kind} {same[kind]}" for kind in ("driver", "firmware") if kind in same]
    parts = [str(found[0])]
    if "software" in same and not kinds & {"image", "digest"}:
        parts.append(f"the {'image' if bad.image else 'software'} stayed on {same['software']}")
    if host and not kinds & {"driver", "firmware"}:
        parts.append(f"the host stayed on {' and '.join(host)}")
    return "; ".join(parts)


def _facts(record: Record) -> dict[str, str | None]:
    host = record.host or Host("unknown")
    return {
        "software": record.software if " " in (record.software or "") else None,  # a bare kind has no release
        "driver": host.driver,
        "firmware": host.firmware,
        "image": record.image,
        "digest": record.image_digest and record.image_digest.rpartition("@")[2][:19],
        # A pod has a new name each night, and only its node tells the machine.
        "runner": node_of(record, ()) if record.node or pool_pattern(record.runner or "") else record.runner,
        "model": host.model,
        "devices": str(host.devices) if host.devices is not None else None,
        "kernel": record.kernel,
        "python": record.python,
        "commit": record.job.commit and record.job.commit[:12],
    }


def _facts_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    before, after = _facts(good), _facts(bad)
    if before["image"] != after["image"] and before["image"] and after["image"]:
        del after["digest"]  # it goes without saying
    for kind, new in after.items():
        old = before[kind]
        if old and new and old.lower() != new.lower():
            subject = "the software" if kind == "software" and not bad.image else _SUBJECTS.get(kind)
            yield Difference(kind, subject or f"the {kind}", old, new)


def _settings_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    for name, new in sorted(bad.settings.items()):
        old = good.settings.get(name)
        if old is not None and new is not None and old != new:
            before, after = (value if isinstance(value, str) else json.dumps(value) for value in (old, new))
            yield Difference("setting", f"the setting {name}", before, after)


def _packages_that_differ(good: Record, bad: Record) -> Iterator[Difference]:
    # A job that stopped at preflight has not installed its packages yet.
    if not good.packages or not bad.packages or not _got_past_preflight(bad):
        return
    names = good.packages.keys() | bad.packages.keys()
    pairs = [(name, good.packages.get(name), bad.packages.get(name)) for name in sorted(names)]
    for name, old, new in sorted(pairs, key=lambda pair: None in pair):
        if old != new:
            is_of_stack = _FRAMEWORK.match(name) or is_vendor_package(name)
            yield Difference("stack package" if is_of_stack else "package", name, old, new)


def _got_past_preflight(record: Record) -> bool:
    stopped = record.verdict is record.preflight and record.verdict in UNFIT
    return record.stage == FINAL and not stopped
