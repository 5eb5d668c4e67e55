"""NVIDIA: backward, minor-version and forward compatibility, and the architectures that CUDA has dropped."""

from __future__ import annotations

import re
from typing import Iterator

from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Version, compare, format_version, numbers, parse_version, same_series
from ci_matrix.vendors import reading
from ci_matrix.vendors.base import Rules, Run
from ci_matrix.vendors.model import Host, Judgement
from ci_matrix.vendors.reading import Device, Reading, field, find, number, value

RULES = Rules.beside(__file__)

_RULE = "cuda-driver"
_DRIVERS, _MINOR, _FORWARD, _ARCHITECTURES = (
    RULES.compatibility[name] for name in ("drivers", "minor_version", "forward", "architectures")
)
_SHIPPED = {numbers(release): driver for release, driver in _DRIVERS["by_release"].items()}

_BASIC_FIELDS = "index,name,driver_version,vbios_version,memory.used,memory.total,temperature.gpu"
_NEWER_FIELDS = "compute_cap,ecc.errors.uncorrected.volatile.total,gpu_recovery_action"
_MARKS = re.compile(r"NVIDIA|nvidia|NVSMI|NVML|Tesla|Quadro|vbios_version")
_DRIVER = r"(\d{3,4}\.\d{1,3}(?:\.\d{1,3})?)\b"
# From R610 the driver is the KMD. `NVML library version` is not the loaded driver's, and is left alone.
_DRIVER_LINES = (
    rf"(?i)(?:KMD|Driver) Version {{0,80}}: {{0,9}}{_DRIVER}",
    rf"<(?:kmd|driver)_version>{_DRIVER}",
    rf"NVRM version: .{{0,80}}? {_DRIVER}",
    rf"don't match with driver version {_DRIVER}",
    rf"version {_DRIVER} was detected",
    rf"\A\s{{0,9}}{_DRIVER}$",
)

same_driver = same_series


def probe(run: Run) -> str:
    # An older driver refuses a whole query for one field that it lacks.
    for fields in (f"{_BASIC_FIELDS},{_NEWER_FIELDS}", _BASIC_FIELDS):
        text = run("nvidia-smi", f"--query-gpu={fields}", "--format=csv")
        found = parse(text)
        if not text or (found and (found.host.driver or found.is_faulty)):
            return text
    return run("nvidia-smi")


def parse(text: str) -> Reading | None:
    table, rows = list(reading.table_devices(text)), list(_csv_rows(text))
    driver = next(filter(None, (find(line, text) for line in _DRIVER_LINES)), None)
    if not (driver or _MARKS.search(text) or any(reading.known_faults(RULES, text))):
        return None
    counted = [device for device, _ in table] + [_csv_device(row) for row in rows]
    counted += [Device(*match) for match in re.findall(r"(?m)^GPU (\d{1,3}): (.{1,80}) \(UUID", text)]
    detailed = [*_query_devices(text), *_xml_devices(text)]
    attached = number(field("Attached GPUs", text) or find(r"<attached_gpus>(\d{1,9})<", text))
    problems = [*_table_errors(table), *_csv_errors(rows)]
    is_whole = bool(counted) or attached == len({device.index for device in detailed})
    return reading.make_reading(RULES, text, counted + detailed, driver, problems, is_whole)


def _csv_rows(text: str) -> Iterator[dict[str, str]]:
    rows = list(reading.csv_rows(text, ("name", "driver_version", "kmd_version", "memory.used")))
    yield from rows
    # With `noheader`, a model and a driver are still known by their looks.
    lines = () if rows else re.finditer(r"(?m)^(?:\d{1,3}, )?((?:NVIDIA|Tesla|Quadro) [^,\n]{1,60}), .*", text)
    for index, line in enumerate(lines):
        yield {"index": str(index), "name": line[1], "driver_version": find(f", {_DRIVER}(?:,|$)", line[0]) or ""}


def _csv_device(row: dict[str, str]) -> Device:
    drivers = (RULES.comparable("driver", value(row.get(key))) for key in ("kmd_version", "driver_version"))
    return Device(
        row["index"],
        value(row.get("name")),
        next(filter(None, drivers), None),
        value(row.get("vbios_version")),
        number(row.get("memory.used")),
        number(row.get("memory.total")),
        value(row.get("compute_cap")),
    )


def _query_devices(text: str) -> Iterator[Device]:
    """From `nvidia-smi -q`."""
    found = dict(reading.blocks(r"^GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7})$", text))
    for index, block in enumerate(found.values()):
        memory = block.rpartition("FB Memory Usage")[2]  # the GPU's own comes after its MIG devices'
        used, total = number(field("Used", memory)), number(field("Total", memory))
        yield Device(str(index), field("Product Name", block), None, field("VBIOS Version", block), used, total)


def _xml_devices(text: str) -> Iterator[Device]:
    """From `nvidia-smi -q -x`. No XML parser: pasted text is seldom a whole document."""

    def element(name: str, within: str) -> str | None:
        return find(f"<{name}>([^<]{{0,200}})<", within)

    for index, block in enumerate(dict(reading.blocks(r'<gpu id="([^"]{1,40})"', text)).values()):
        memory = block.rpartition("<fb_memory_usage>")[2]
        used, total = number(element("used", memory)), number(element("total", memory))
        yield Device(str(index), element("product_name", block), None, element("vbios_version", block), used, total)


def _table_errors(table: list[tuple[Device, str]]) -> Iterator[Judgement]:
    for device, rows in table:
        if "ERR!" in rows and not device.model:
            fix = "read dmesg on the host for Xid errors, and have its owner reset the GPU"
            yield Judgement("device-error", Verdict.RUNNER_FAULT, f"GPU {device.index} reads ERR!", fix=fix)
        elif "ERR!" in rows:
            reason = f"a sensor of GPU {device.index}, such as its fan's, reads ERR!"
            yield Judgement("device-warning", Verdict.WARN, reason, fix="tell the host's owner")


def _csv_errors(rows: list[dict[str, str]]) -> Iterator[Judgement]:
    for row in rows:
        gpu, action = f"GPU {row['index']}", value(row.get("gpu_recovery_action"))
        fix = "have the host's owner reset the GPU"
        if action:  # while it is only to be drained, it still works
            verdict = Verdict.WARN if "drain" in action.lower() else Verdict.RUNNER_FAULT
            yield Judgement("device-error", verdict, f"{gpu} asks for the recovery action {action}", fix=fix)
        elif "ERR!" in row.get("name", ""):
            yield Judgement("device-error", Verdict.RUNNER_FAULT, f"{gpu} reads ERR!", fix=fix)
        elif number(row.get("ecc.errors.uncorrected.volatile.total")):
            reason = f"{gpu} has had uncorrected memory errors since the driver was loaded"
            yield Judgement("device-warning", Verdict.WARN, reason, fix=fix)


def judge(release: str, host: Host) -> Judgement:
    software, driver = numbers(release), RULES.comparable("driver", host.driver)
    dropped = _dropped_architecture(release, host)
    if dropped:
        return dropped
    if not driver:
        reason = f"its driver is unknown, so cuda {release} could not be checked"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, fix="record it with `check-firmware --probe --update`")
    what, on = f"cuda {release}", f"its driver {driver}"
    needed, floor = _driver_for(software), _MINOR["by_major"].get(str(software[0]))
    if needed and _reaches(driver, needed):
        return Judgement(_RULE, Verdict.OK, f"{what} runs on {on}", _DRIVERS["source"])
    fix = f"install driver {needed} or later" if needed else "install the driver that NVIDIA names for it"
    if floor and not _reaches(driver, floor):
        return _forward(f"{what} needs driver {floor} or later, and does not fit {on}", host.model, fix)
    if not needed or not floor:
        reason = f"ci-matrix's data of {RULES.updated} does not say whether {what} runs on {on}"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, fix="once it has passed, say so under `compatibility:`")
    if len(software) == 1:
        reason = f"{on} runs {what} in full only up to some minor version, and the image's is not known"
        return Judgement(_RULE, Verdict.UNKNOWN, reason, _MINOR["source"], f"set `software: {what}.N`")
    reason = f"{what} is newer than {on}: most programs run, but new features and compiling PTX do not"
    return Judgement(_RULE, Verdict.WARN, reason, _MINOR["source"], fix)


def capability_of(host: Host) -> str | None:
    """From a model's name only for the old architectures that a release has dropped."""
    patterns = _ARCHITECTURES["by_model"].items()
    return host.capability or next((known for known, pattern in patterns if _is(host.model, pattern)), None)


def newest_release_for(driver: str) -> str | None:
    """What nvidia-smi calls `CUDA Version`. None for a driver outside the data."""
    branch = numbers(driver)[0]
    releases = [release for release, first in _SHIPPED.items() if numbers(first)[0] <= branch]
    is_known = releases and branch <= numbers(_SHIPPED[max(_SHIPPED)])[0]
    return format_version(max(releases)) if is_known else None


def _driver_for(software: Version) -> str | None:
    """The first that is sure to run it in full: the one that ships with it, or with the next in the data."""
    series = software[:2] if len(software) > 1 else max((r for r in _SHIPPED if r[0] <= software[0]), default=())
    later = [release for release in _SHIPPED if release >= series and release[0] >= software[0]]
    return _SHIPPED[min(later)] if later else None


def _reaches(driver: str, needed: str) -> bool:
    """A runner file that gives only the branch, such as 550, is compared by branch."""
    return compare(numbers(driver), numbers(needed)[: len(numbers(driver))]) >= 0


def _forward(reason: str, model: str | None, fix: str) -> Judgement:
    if _is(model, _FORWARD["lacks"]):
        reason += f"; {model} has no forward compatibility"
        return Judgement(_RULE, Verdict.MISMATCH, reason, _FORWARD["source"], f"{fix}, or use an older image")
    reason = reason.replace("and does not fit", "so only forward compatibility can run it on")
    if _is(model, _FORWARD["has"]):
        reason += f"; {model} has that, if the image holds cuda-compat and accepts this driver's branch"
        return Judgement(_RULE, Verdict.WARN, reason, _FORWARD["source"], fix)
    reason += f", and it is not known whether {model or 'its GPU'} has that"
    return Judgement(_RULE, Verdict.UNKNOWN, reason, _FORWARD["source"], fix if model else f"{fix}, or record `model`")


def _dropped_architecture(release: str, host: Host) -> Judgement | None:
    floors = [floor for major, floor in _ARCHITECTURES["floor_by_major"].items() if int(major) <= numbers(release)[0]]
    capability = parse_version(capability_of(host) or "")
    if not floors or not capability or compare(capability, numbers(floors[-1])) >= 0:
        return None
    reason = (
        f"cuda {release} needs compute capability {floors[-1]}, "
        f"and its {host.model or 'GPU'} has {format_version(capability)}"
    )
    fix = "use an image of an earlier major version on this GPU; no driver helps"
    return Judgement("cuda-architecture", Verdict.MISMATCH, reason, _ARCHITECTURES["source"], fix)


def _is(model: str | None, pattern: str) -> bool:
    return bool(re.search(pattern, model or "", re.IGNORECASE))
