"""Asks the step's devices whether they work. Readings that move are work.

A device at 100% proves nothing: a collective that waits keeps a kernel running, with flat power and memory.
"""

from __future__ import annotations

import os
from typing import Collection, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard import patterns, procfs
from ci_matrix.agent.guard.procfs import Process, initial_variables
from ci_matrix.agent.guard.signs import Activity, Sign
from ci_matrix.agent.job import job_identity
from ci_matrix.agent.probe import read_usage
from ci_matrix.vendors.model import Usage
from ci_matrix.vendors.registry import VENDORS

# Readings wobble by less than these while a kernel waits.
_MEMORY_MIB, _UTILIZATION, _WATTS, _POWER_SHARE = 32, 10, 20, 0.05
_MOST_PROCESSES = 64


class DeviceSigns(NamedTuple):
    """Holds what one look at the devices found."""

    signs: Sequence[Sign] = ()
    has_tool: bool = True
    has_answered: bool = True


class DeviceWork:
    """Asks the vendor's tool for the devices' readings again and again, and says whether they move."""

    def __init__(self, kind: str | None, seconds: float) -> None:
        """Takes the vendor, if it is known, and the time limit of each look."""
        self._kind, self._seconds = kind, seconds
        self._last: dict[str, Usage] = {}

    def look(self, processes: Sequence[Process], continues: bool) -> DeviceSigns:
        """Compares the readings with those of the last look, if this one `continues` the same silence."""
        found = read_usage(self._kind, self._seconds)
        if not found:
            return DeviceSigns(has_tool=False)
        self._kind, usages = found
        earlier, self._last = self._last if continues else {}, {usage.device.index: usage for usage in usages}
        moving = [now for now in usages if now.device.index in earlier and has_moved(earlier[now.device.index], now)]
        ours = self._of_the_step(usages, processes) if moving else set()
        indices = [usage.device.index for usage in moving if usage.device.index in ours]
        signs = [Sign(Activity.WORK, f"the readings of device {indices[0]} move")] if indices else []
        return DeviceSigns(signs, has_answered=bool(usages))

    def _of_the_step(self, usages: Sequence[Usage], processes: Sequence[Process]) -> set[str]:
        programs = [p for p in processes if p.name not in patterns.SHELLS and p.has_readable_memory][:_MOST_PROCESSES]
        environments = [each for each in (initial_variables(process.pid) for process in programs) if each]
        pids = {process.pid for process in processes}
        neighbours = {
            pid for usage in usages for pid in usage.holders or () if pid not in pids and _is_a_neighbour(pid)
        }
        return devices_of_step(str(self._kind), usages, environments or [os.environ], neighbours)


def has_moved(before: Usage, now: Usage) -> bool:
    """Says whether a device's memory, utilization or power has changed by more than a wobble."""

    def change(one: float | None, other: float | None) -> float:
        return 0 if one is None or other is None else abs(one - other)

    # Being asked wakes an idle device, whose power then jumps.
    is_idle = before.utilization == 0 and now.utilization == 0
    return (
        change(before.device.memory_used, now.device.memory_used) >= _MEMORY_MIB
        or change(before.utilization, now.utilization) >= _UTILIZATION
        or (not is_idle and change(before.power, now.power) >= max(_WATTS, _POWER_SHARE * (now.power or 0)))
    )


def devices_of_step(
    kind: str, usages: Sequence[Usage], environments: Sequence[Mapping[str, str]], neighbours: Collection[int]
) -> set[str]:
    """Returns the devices that a step's programs may be using: all but those hidden from them, or only neighbours'."""
    vendor, devices = VENDORS[kind], [usage.device for usage in usages]
    visible: set[str] = set()
    for environ in (each for each in environments if not vendor.rules.hiding_variable(each)):
        selection = vendor.select_devices(devices, environ)
        visible.update(selection.indices if selection and selection.indices is not None else (d.index for d in devices))
    taken = {usage.device.index for usage in usages if usage.holders and set(usage.holders) <= set(neighbours)}
    return visible - taken


def _is_a_neighbour(pid: int) -> bool:
    """Says whether a process is known not to be this job's. One in a container may have been started by the job."""
    process = procfs.stat(pid)
    if not process or process.state == "D":
        return False
    job = job_identity(initial_variables(pid))
    if job:
        return job != job_identity(os.environ)
    return procfs.link(pid, "ns/mnt") == procfs.link(os.getpid(), "ns/mnt")
