"""Uses what preflight saw on the machine to settle a log's error that the code or the machine could have caused.

A device that has gone since preflight needs nothing here: the record then says `runner-fault` itself.
"""

from __future__ import annotations

from dataclasses import replace

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import Cause
from ci_matrix.records.record import Record

_MEMORY_HELD = "memory-held"  # preflight's rule
_DEVICE_TAKEN = ("device-memory-held", "device-busy")
_OUT_OF_MEMORY, _NO_DEVICE = "out-of-device-memory", "no-device"


def is_open_to_record(log: Cause) -> bool:
    """Whether what preflight and the guard saw could change it, so that the whole record is worth fetching."""
    return log.unsettled or log.rule in (_OUT_OF_MEMORY, _NO_DEVICE)


def settle(log: Cause, record: Record | None) -> Cause:
    if not record:
        return log
    held = next((finding for finding in record.findings if finding.rule == _MEMORY_HELD), None)
    if held and log.rule in (*_DEVICE_TAKEN, _OUT_OF_MEMORY):
        reason = f"{log.reason}; before the job began, {held.message}"
        return replace(log, verdict=Verdict.RUNNER_FAULT, rule="device-memory-held", reason=reason, fix=held.fix)
    if record.preflight is not Verdict.OK:
        return log
    if log.rule in _DEVICE_TAKEN:
        reason = "the device was in use, but preflight had found it free when the job began"
        fix = "end the processes of the job's earlier tests before the next begins, and give each rank its own device"
        return replace(log, verdict=Verdict.FAILED, reason=reason, fix=fix)
    # After a guarded step fails, the devices are asked again, and whatever is amiss is among its findings.
    if log.rule == _NO_DEVICE and any(step.verdict is Verdict.FAILED and not step.findings for step in record.steps):
        reason = "the program found no device, but the devices were in order before the job and after the step"
        fix = "check the variables that hide devices, and the options with which the job starts its containers"
        return replace(log, verdict=Verdict.FAILED, rule="device-not-found", reason=reason, fix=fix)
    if log.unsettled and log.verdict is Verdict.FAILED and log.rule != _OUT_OF_MEMORY:
        reason = f"{log.reason}; preflight had found the devices in order, which points to the code"
        fix = "run the failing test alone; suspect the machine only if it passes on another runner"
        return replace(log, reason=reason, fix=fix)
    return log
