"""What libcuda's answers mean. They settle forward compatibility, and show faults that nvidia-smi does not."""

from __future__ import annotations

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.versions import numbers
from ci_matrix.vendors.base import RunProgram
from ci_matrix.vendors.cuda.judging import RULES
from ci_matrix.vendors.cuda.visible import VARIABLE, select_devices
from ci_matrix.vendors.model import DriverAnswer
from ci_matrix.vendors.reading import Reading, json_objects
from ci_matrix.vendors.visibility import Selection

_LOG = logging.getLogger(__name__)
_PROGRAM = Path(__file__).with_name("call_libcuda.py")
_ERRORS = RULES.compatibility["libcuda_errors"]
_IN_COMPAT_FOLDER = re.compile(r"/(?:cuda-)?compat/")
TOOLKITS_FOLDER = Path("/usr/local")


def ask_driver(run: RunProgram, reading: Reading) -> DriverAnswer:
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
    answer = DriverAnswer(None, facts["count"], capability, supports, variables)
    # A step can still put cuda-compat on its own library path, so the answer is not final while one lies unused.
    return replace(answer, supports=None) if _has_unused_compat(facts["path"], reading.host.driver) else answer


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
    versions = (
        numbers(path.name[len("libcuda.so.") :]) for path in TOOLKITS_FOLDER.glob("cuda*/compat/**/libcuda.so.*.*")
    )
    return not _IN_COMPAT_FOLDER.search(loaded) and any(version[:1] > numbers(driver)[:1] for version in versions)
