"""Tells which of a machine's devices are the job's, and what is wrong with them after a step."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Collection, Iterator, Mapping, Sequence

from ci_matrix.agent.probe import ask_driver, read_usage
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.model import Device, DriverAnswer, Host, Reading, Selection, listed_ids
from ci_matrix.vendors.registry import VENDORS
from ci_matrix.vendors.tool_output import commonest, largest

_VISIBILITY = [name for v in VENDORS.values() for name in (*v.rules.container_visibility, *v.rules.process_visibility)]
_SCHEDULED = ("KUBERNETES_SERVICE_HOST", "SLURM_JOB_ID")  # the runner itself has what a scheduler gave it
_OF_ONE_DEVICE = ("device-missing", "device-error")  # the rules for faults that leave other devices working
# A display server or a monitoring agent takes less than this above a device's idle level.
_SPARE_MIB = 1024
_SPARE_SHARE = 0.05
_RELEASE_SECONDS = 2  # for a driver to take a dead process's memory back


# --- The check after a step ---


def check_devices(before: Reading, now: Reading | None, seconds: float) -> list[Finding]:
    """Returns what has gone wrong with the devices since preflight. Only one of the job's own is a fault.

    The readings are the vendor's tool's, and `seconds` limits the question to the driver.
    """
    if not now or now.host.kind != before.host.kind:
        return []
    if now.timed_out:  # this limit is shorter than preflight's, so it proves nothing
        return [now.problems[0].with_verdict(Verdict.WARN, fix="read dmesg on the host, whose driver may be stuck")]
    answer = ask_driver(now, os.environ, seconds)
    environ = {**os.environ, **(answer.variables or {})}
    new = replace(now, problems=tuple(problem for problem in now.problems if not _was_known(problem, before)))
    problems = [*visible_problems(new, environ, answer), *_lost_devices(before, now, environ)]
    if answer.problem and not _was_known(answer.problem, before):
        problems.append(answer.problem.with_verdict(Verdict.WARN) if answer.timed_out else answer.problem)
    return [
        replace(problem, message=f"since preflight, {problem.message}")
        for problem in problems
        if problem.verdict not in (Verdict.OK, Verdict.UNKNOWN)
    ]


def _was_known(problem: Finding, before: Reading) -> bool:
    """Says whether an earlier reading had this problem, on all of its devices.

    The evidence is not compared, since it quotes the tool, whose figures may have moved.
    """
    for known in before.problems:
        is_same = problem == replace(known, evidence=problem.evidence, devices=problem.devices)
        if is_same and set(problem.devices or ()) <= set(known.devices or ()):
            return True
    return False


def _lost_devices(before: Reading, now: Reading, environ: Mapping[str, str]) -> list[Finding]:
    """Returns a fault if the tool lists fewer devices than it did. With none listed, its own problem says why."""
    if not 0 < len(now.devices) < len(before.devices):
        return []
    present = {device.uuid or device.index for device in now.devices}
    lost = [device.index for device in before.devices if (device.uuid or device.index) not in present]
    message = f"device {', '.join(lost)} has gone: {len(now.devices)} of {len(before.devices)} are left"
    fix = "take the runner out of service, and read dmesg on the host"
    fault = Finding.of("device-missing", Verdict.RUNNER_FAULT, message, fix, devices=tuple(lost))
    selection = selection_of(before, environ)
    if selection and not any(_is_visible(index, before, environ) for index in lost):
        return [_as_hidden(fault, selection)]
    return [fault]


def memory_still_held(reading: Reading | None, stopped: Collection[int], seconds: float) -> list[Finding]:
    """Returns a finding on memory that stays in use once the driver has had its time to take it back.

    `reading` was taken before the guard ended the `stopped` pids, and `seconds` limits each question to the tool.
    """
    if not reading or is_without_devices(reading, os.environ):
        return []
    if not held_devices(reading, os.environ) or not _memory_held(reading, stopped, seconds):
        return []
    time.sleep(_RELEASE_SECONDS)
    return _memory_held(reading, stopped, seconds)


def _memory_held(reading: Reading, stopped: Collection[int], seconds: float) -> list[Finding]:
    """Asks the tool whose memory is in use. It is a fault only if the tool names a stopped process."""
    _, usages = read_usage(reading.host.kind, seconds) or ("", [])
    held = held_devices(replace(reading, devices=tuple(usage.device for usage in usages)), os.environ)
    ours = [usage.device for usage in usages if usage.device in held and set(usage.holders or ()) & set(stopped)]
    unknown = [usage.device for usage in usages if usage.device in held and not usage.holders]
    if ours:
        message = f"after the command was stopped, one of its processes still holds memory on {name_held(ours)}"
        return [Finding.of("memory-held", Verdict.RUNNER_FAULT, message, "have the host's owner reset the device")]
    if unknown:
        message = f"memory is in use on {name_held(unknown)}, and the tool does not say whose it is"
        fix = "unless it is another step's or job's, end what holds it"
        return [Finding.of("memory-held", Verdict.WARN, message, fix)]
    return []


# --- Which devices are the job's. These functions are pure. ---


def selection_of(reading: Reading, environ: Mapping[str, str]) -> Selection | None:
    """Returns the devices that these variables leave to a program, or None if it sees all that the tool does."""
    return VENDORS[reading.host.kind].select_devices(reading.devices, environ)


def is_without_devices(reading: Reading, environ: Mapping[str, str]) -> bool:
    """Says whether the job's variables hide every device, so that nothing about devices concerns it."""
    return bool(VENDORS[reading.host.kind].rules.hiding_variable(environ))


def sees_a_part(environ: Mapping[str, str]) -> bool:
    """Says whether a variable of any vendor lists particular devices for the job."""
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
    """Yields the tool's problems. A fault is only a warning where it may be on a device that the job cannot see."""
    selection = selection_of(reading, environ)
    for problem in reading.problems:
        if problem.rule == "tool-not-starting" and answer.devices:
            yield problem.with_verdict(Verdict.WARN, message=f"{problem.message}, but the driver itself answers")
        elif not selection or problem.verdict is not Verdict.RUNNER_FAULT:
            yield problem
        elif problem.devices:
            is_seen = any(_is_visible(index, reading, environ) for index in problem.devices)
            yield problem if is_seen else _as_hidden(problem, selection)
        else:
            # The tool does not say which device it has lost, but the job's own are all there.
            has_its_own = (answer.devices or selection.count) == len(listed_ids(selection.variable, environ))
            yield _as_hidden(problem, selection) if has_its_own and problem.rule in _OF_ONE_DEVICE else problem


def _is_visible(index: str, reading: Reading, environ: Mapping[str, str]) -> bool:
    """Says whether the job is known to see a device, which may be one that the tool has lost."""
    selection = selection_of(reading, environ)
    if not selection:
        return True
    if index not in (device.index for device in reading.devices):
        return index in listed_ids(selection.variable, environ)
    if selection.indices is None:
        return selection.count == len(reading.devices)
    return index in selection.indices


def _as_hidden(fault: Finding, selection: Selection) -> Finding:
    """Lowers a fault to a warning, since its device is not known to be one of the job's."""
    doubt = "hides that device from" if selection.indices is not None else "may hide that device from"
    return fault.with_verdict(Verdict.WARN, message=f"{fault.message}, but {selection.variable} {doubt} this job")


def held_devices(reading: Reading, environ: Mapping[str, str]) -> list[Device]:
    """Returns those of this job's devices on which more memory is in use than when idle."""
    idle = VENDORS[reading.host.kind].rules.idle_memory_mib
    return [
        device
        for device in reading.devices
        if (device.memory_used or 0) > idle + _spare_memory(device) and _is_visible(device.index, reading, environ)
    ]


def name_held(devices: Sequence[Device]) -> str:
    """Names devices with their memory in use, as in `device 0 (18,000 MiB)`."""
    return ", ".join(f"device {device.index} ({device.memory_used:,} MiB)" for device in devices)


def _spare_memory(device: Device) -> float:
    return max(_SPARE_MIB, _SPARE_SHARE * (device.memory_total or 0))
