"""Asks the CUDA driver's own library what a job would get, and reads CUDA_VISIBLE_DEVICES as that library does.

Its answers settle forward compatibility, and show faults that nvidia-smi does not.
"""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import numbers
from ci_matrix.vendors.cuda.compatibility import RULES
from ci_matrix.vendors.model import Device, DriverAnswer, Reading, Selection
from ci_matrix.vendors.tool_output import json_objects
from ci_matrix.vendors.vendor import RunProgram

_LOG = logging.getLogger(__name__)
_PROGRAM = Path(__file__).with_name("call_libcuda.py")
_ERRORS = RULES.compatibility["libcuda_errors"]
_IN_COMPAT_FOLDER = re.compile(r"/(?:cuda-)?compat/")
TOOLKITS_FOLDER = Path("/usr/local")

VARIABLE, ORDER_VARIABLE = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def ask_driver(run: RunProgram, reading: Reading) -> DriverAnswer:
    """Loads libcuda in a child, as the job's steps would load it, and returns what it said."""
    output, timed_out = run(_PROGRAM)
    facts = {name: fact for line in json_objects(output) for name, fact in line.get("libcuda", {}).items()}
    _LOG.debug("libcuda answered %s%s", facts, ", and then ran out of time" if timed_out else "")
    if "error" not in facts:
        return DriverAnswer(_unanswered(facts, timed_out), timed_out=timed_out)
    variables = {name: text for name, text in facts["variables"].items() if text is not None}
    if facts["error"]:
        return _failed(facts["error"], facts["path"], select_devices(reading.devices, variables), variables)
    version = facts["version"]
    supports = f"{version // 1000}.{version % 1000 // 10}" if version else None
    capabilities = {f"{major}.{minor}" for major, minor in facts["capabilities"] if major}
    capability = capabilities.pop() if len(capabilities) == 1 else None
    # A step can still put cuda-compat on its own library path, so the answer is not final while one lies unused.
    is_final = not _has_unused_compat(facts["path"], reading.host.driver)
    return DriverAnswer(None, facts["count"], capability, supports if is_final else None, variables)


def _unanswered(facts: Mapping[str, Any], timed_out: bool) -> Finding:
    if "path" not in facts:
        why = facts.get("unloaded") or "the program that loads libcuda did not start"
        return Finding.of("driver-not-asked", Verdict.OK, f"the driver's library was not asked ({why})")
    evidence = f"the library is {facts['path']}"
    if timed_out:
        fix = "read dmesg on the host, whose driver may be stuck; if it is only slow, turn on persistence mode"
        message = "libcuda did not return from cuInit in time"
        return Finding.of("driver-not-answering", Verdict.RUNNER_FAULT, message, fix, evidence=evidence)
    message, fix = "libcuda crashed the program that called cuInit", "check the library, and LD_PRELOAD"
    return Finding.of("cuda-init", Verdict.WARN, message, fix, evidence=evidence)


def _failed(code: int, path: str, selection: Selection | None, variables: Mapping[str, str]) -> DriverAnswer:
    error = _ERRORS.get(str(code), _ERRORS["other"])
    if _IN_COMPAT_FOLDER.search(path):
        error = {**error, **error.get("from_compat", {})}
    verdict, message = Verdict(error["verdict"]), f"cuInit failed with error {code}: {error['reason']}"
    if error.get("can_be_hidden") and selection and not selection.count:
        if selection.count == 0:
            return DriverAnswer(devices=0, variables=variables)
        verdict, message = Verdict.WARN, f"{message}, perhaps because of {VARIABLE}"
    problem = Finding.of("cuda-init", verdict, message, error["fix"], evidence=f"the library is {path}")
    return DriverAnswer(problem, variables=variables)


def _has_unused_compat(loaded: str, driver: str | None) -> bool:
    """Says whether a cuda-compat that is newer than the driver is installed, and was not the library loaded."""
    versions = (
        numbers(path.name[len("libcuda.so.") :]) for path in TOOLKITS_FOLDER.glob("cuda*/compat/**/libcuda.so.*.*")
    )
    return not _IN_COMPAT_FOLDER.search(loaded) and any(version[:1] > numbers(driver)[:1] for version in versions)


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES leaves. The list ends at a bad entry, and a repeat empties it."""
    text = environ.get(VARIABLE)
    if text is None or text.strip() == "all":  # `all` is not documented, so nothing is concluded from it
        return None
    entries = [entry.strip() for entry in text.split(",")]
    is_by_id = entries[0].startswith("GPU-")
    if entries[0].startswith("MIG-") or not devices or (is_by_id and not all(device.uuid for device in devices)):
        return Selection(VARIABLE)
    indices: list[str] = []
    for entry in entries:
        named = [device.index for device in devices if _is_named(device, entry)]
        if len(named) != 1:
            break
        if named[0] in indices:
            return Selection(VARIABLE, 0, ())
        indices += named
    # CUDA numbers the fastest GPU first, and nvidia-smi numbers by bus.
    models = {device.model for device in devices if device.model}
    is_tools_order = is_by_id or len(models) < 2 or environ.get(ORDER_VARIABLE) == "PCI_BUS_ID"
    return Selection(VARIABLE, len(indices), tuple(indices) if is_tools_order or not indices else None)


def _is_named(device: Device, entry: str) -> bool:
    if entry.startswith("GPU-"):
        return (device.uuid or "").startswith(entry)
    digits = re.match(r"\+?0*([0-9]{1,9})", entry)  # what follows the number is ignored
    return bool(digits and digits[1] == device.index)
