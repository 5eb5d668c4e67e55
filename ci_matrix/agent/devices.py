"""Which of a machine's devices are this job's, and whether something holds their memory. Pure."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from ci_matrix.vendors.reading import Device, Reading
from ci_matrix.vendors.registry import VENDORS

# The container runtimes show the vendor's tool only the devices that these name.
_RUNTIME_VISIBILITY = ("NVIDIA_VISIBLE_DEVICES", "HABANA_VISIBLE_DEVICES")
# These leave the tool's view whole, and say that other jobs have the other devices.
_PROCESS_VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "HABANA_VISIBLE_MODULES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
# A display server or a monitoring agent takes less than this above a device's idle level.
_SPARE_MIB = 1024
_SPARE_SHARE = 0.05


def shares_machine(environ: Mapping[str, str]) -> bool:
    return _names_devices(environ, _PROCESS_VISIBILITY)


def sees_a_part(environ: Mapping[str, str]) -> bool:
    return _names_devices(environ, _RUNTIME_VISIBILITY + _PROCESS_VISIBILITY)


def held_devices(reading: Reading, environ: Mapping[str, str], before: Reading | None = None) -> list[Device]:
    """Those of this job's on which more memory is in use than when idle, and than `before`."""
    idle = VENDORS[reading.host.kind].RULES.idle_memory_mib
    earlier = {device.index: device.memory_used or 0 for device in (before.devices if before else ())}
    # Only CUDA's numbers are known to be those of the tool.
    ours = environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    return [
        device
        for device in reading.devices
        if (device.memory_used or 0) > max(idle, earlier.get(device.index, 0)) + _spare(device)
        and (device.index in ours or not shares_machine(environ))
    ]


def name_held(devices: Sequence[Device]) -> str:
    return ", ".join(f"device {device.index} ({device.memory_used:,} MiB)" for device in devices)


def _spare(device: Device) -> float:
    return max(_SPARE_MIB, _SPARE_SHARE * (device.memory_total or 0))


def _names_devices(environ: Mapping[str, str], variables: Iterable[str]) -> bool:
    return any(environ.get(variable, "") not in ("", "all", "void") for variable in variables)
