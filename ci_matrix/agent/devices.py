"""Which of a machine's devices are this job's, whose faults concern it, and whether their memory is held. Pure."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import DriverAnswer, Host
from ci_matrix.vendors.reading import Device, Reading, commonest, largest
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.visibility import Selection, listed_ids

_VISIBILITY = [name for v in VENDORS.values() for name in (*v.rules.container_visibility, *v.rules.process_visibility)]
_SCHEDULED = ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID")  # the runner itself has what a scheduler gave it
_OF_ONE_DEVICE = ("device-missing", "device-error")  # the rules for faults that leave other devices working
# A display server or a monitoring agent takes less than this above a device's idle level.
_SPARE_MIB = 1024
_SPARE_SHARE = 0.05


def selection_of(reading: Reading, environ: Mapping[str, str]) -> Selection | None:
    """Gives None where the job's programs see every device that the tool does."""
    return VENDORS[reading.host.kind].select_devices(reading.devices, environ)


def is_without_devices(reading: Reading, environ: Mapping[str, str]) -> bool:
    """Says whether the job's variables hide every device, so that nothing about devices concerns it."""
    return bool(VENDORS[reading.host.kind].rules.hiding_variable(environ))


def sees_a_part(environ: Mapping[str, str]) -> bool:
    return any(listed_ids(variable, environ) for variable in _VISIBILITY)


def may_have_a_share(kind: str, environ: Mapping[str, str], in_container: bool) -> bool:
    """Says whether the tool may have been shown only some of the host's devices, in a way that no variable lists.

    CDI sets NVIDIA_VISIBLE_DEVICES to `void` whatever it gives, and `--device` and cgroups set nothing.
    """
    given = {environ[variable].strip() for variable in VENDORS[kind].rules.container_visibility if variable in environ}
    return "all" not in given and (in_container or bool(given) or any(name in environ for name in _SCHEDULED))


def visible_host(reading: Reading, environ: Mapping[str, str], answer: DriverAnswer) -> Host:
    """Describes the machine as the job's programs see it. The driver's own answer wins over the variables."""
    host, selection = reading.host, selection_of(reading, environ)
    ours = largest([device for device in reading.devices if selection and device.index in (selection.indices or ())])
    devices = selection.count if selection else host.devices
    return replace(
        host,
        model=commonest(device.model for device in ours) or host.model,
        devices=devices if answer.devices is None else answer.devices,
        capability=answer.capability or commonest(device.capability for device in ours) or host.capability,
    )


def visible_problems(reading: Reading, environ: Mapping[str, str], answer: DriverAnswer) -> Iterator[Finding]:
    """Gives the tool's problems. A fault is only a warning where it may be on a device that the job cannot see."""
    selection = selection_of(reading, environ)
    for problem in reading.problems:
        if problem.rule == "tool-not-starting" and answer.devices:
            yield problem.with_verdict(Verdict.WARN, message=f"{problem.message}, but the driver itself answers")
        elif not selection or problem.verdict is not Verdict.RUNNER_FAULT:
            yield problem
        elif problem.devices:
            is_seen = any(is_visible(index, reading, environ) for index in problem.devices)
            yield problem if is_seen else spared(problem, selection)
        else:
            # The tool does not say which device it has lost, but the job's own are all there.
            has_its_own = (answer.devices or selection.count) == len(listed_ids(selection.variable, environ))
            yield spared(problem, selection) if has_its_own and problem.rule in _OF_ONE_DEVICE else problem


def is_visible(index: str, reading: Reading, environ: Mapping[str, str]) -> bool:
    """Says whether the job is known to see a device, which may be one that the tool has lost."""
    selection = selection_of(reading, environ)
    if not selection:
        return True
    if index not in (device.index for device in reading.devices):
        return index in listed_ids(selection.variable, environ)
    return index in selection.indices if selection.indices is not None else selection.count == len(reading.devices)


def spared(fault: Finding, selection: Selection) -> Finding:
    doubt = "hides that device from" if selection.indices is not None else "may hide that device from"
    return fault.with_verdict(Verdict.WARN, message=f"{fault.message}, but {selection.variable} {doubt} this job")


def held_devices(reading: Reading, environ: Mapping[str, str]) -> list[Device]:
    """Gives those of this job's devices on which more memory is in use than when idle."""
    idle = VENDORS[reading.host.kind].rules.idle_memory_mib
    return [
        device
        for device in reading.devices
        if (device.memory_used or 0) > idle + _spare_memory(device) and is_visible(device.index, reading, environ)
    ]


def name_held(devices: Sequence[Device]) -> str:
    return ", ".join(f"device {device.index} ({device.memory_used:,} MiB)" for device in devices)


def _spare_memory(device: Device) -> float:
    return max(_SPARE_MIB, _SPARE_SHARE * (device.memory_total or 0))
