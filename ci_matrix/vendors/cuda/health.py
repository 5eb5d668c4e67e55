"""Judges a GPU by its row of nvidia-smi's output. One that fails every call still has a row, and exit code 0."""

from __future__ import annotations

import re
from typing import Iterator

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.vendors.cuda.judging import RULES
from ci_matrix.vendors.cuda.smi_formats import ECC_ERRORS, ERROR_CELL, Row
from ci_matrix.vendors.reading import known_faults, memory_errors, number, value

_CELLS = RULES.compatibility["cells"]
_NOT_OFFERED, _NOT_ASKED = re.compile(_CELLS["not_offered"]), re.compile(_CELLS["not_asked"])
_SENSORS = ("temperature.", "utilization.", "power.draw")  # the driver may remember other fields of a GPU that is dead
_RESET = "have the host's owner reset the GPU"


def answer(row: Row, field: str) -> str | None:
    """Returns a cell, or None where it holds an error or no value."""
    cell = row.get(field, "")
    return None if ERROR_CELL.fullmatch(cell) else value(cell)


def judge_row(row: Row) -> Iterator[Finding]:
    """Yields what is wrong with one GPU."""
    gpu = f"GPU {row['index']}"
    errors = {
        field: cell for field, cell in row.items() if ERROR_CELL.fullmatch(cell) and not _NOT_OFFERED.fullmatch(cell)
    }
    if errors:
        known = [fault for _, fault in known_faults(RULES, ", ".join(errors.values()))]
        yield from known or _unanswered(gpu, row, errors)
    action = answer(row, "gpu_recovery_action")
    if action:  # while it is only to be drained, it still works
        verdict = Verdict.WARN if "drain" in action.lower() else Verdict.RUNNER_FAULT
        yield Finding.of("device-error", verdict, f"{gpu} asks for the recovery action {action}", _RESET)
    elif number(row.get(ECC_ERRORS)):
        yield memory_errors(row["index"])


def without_slices(index: str) -> Finding:
    """Returns the finding on a GPU that is in MIG mode and has no instance."""
    message = f"GPU {index} is in MIG mode with no instance, so nothing can run on it"
    fix = "have the host's owner create instances with `nvidia-smi mig`, or turn MIG off"
    return Finding.of("device-warning", Verdict.WARN, message, fix)


def _unanswered(gpu: str, row: Row, errors: Row) -> Iterator[Finding]:
    """A GPU is broken if it cannot tell its name, or if several readings fail and no sensor answers."""
    failed = [field for field, cell in errors.items() if not _NOT_ASKED.fullmatch(cell)]
    failed_readings = [field for field in failed if field.startswith(("memory.", *_SENSORS))]
    has_a_sensor = any(answer(row, field) for field in row if field.startswith(_SENSORS))
    if "name" in failed or (len(failed_readings) > 1 and not has_a_sensor):
        fix = f"read dmesg on the host for Xid errors, and {_RESET}"
        yield Finding.of("device-error", Verdict.RUNNER_FAULT, f"{gpu} reads {errors[failed[0]]}", fix)
    elif failed:
        message = f"{gpu} reads {errors[failed[0]]} for {failed[0]}"
        yield Finding.of("device-warning", Verdict.WARN, message, "tell the host's owner")
    elif "name" in errors:
        message, fix = f"{gpu} was not checked, since it reads {errors['name']}", "run nvidia-smi there to see why"
        yield Finding.of("unreadable-output", Verdict.UNKNOWN, message, fix)
