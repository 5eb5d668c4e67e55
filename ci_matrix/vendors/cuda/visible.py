"""CUDA_VISIBLE_DEVICES, as the CUDA driver reads it."""

from __future__ import annotations

import re
from typing import Mapping, Sequence

from ci_matrix.vendors.reading import Device
from ci_matrix.vendors.visibility import Selection

VARIABLE, ORDER_VARIABLE = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


def select_devices(devices: Sequence[Device], environ: Mapping[str, str]) -> Selection | None:
    """The list ends at its first bad entry, and a repeat empties it."""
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
