"""A program that loads libcuda and prints what it answers. It runs in a child, since a driver can hang or crash it.

It creates no context, so it takes no device memory, and does not disturb a GPU that is in exclusive use.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


def _say(**facts: object) -> None:
    """Starts a line of its own, since a shell's start-up file may have printed part of one."""
    print(f"\n{json.dumps({'libcuda': facts})}", flush=True)  # noqa: T201


def main() -> None:
    import ctypes  # here, since some Pythons are built without it

    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        _say(unloaded=str(error))
        return

    def ask(function: str, *arguments: int | None) -> int | None:
        answer = ctypes.c_int()
        has_failed = not hasattr(library, function) or library[function](ctypes.byref(answer), *arguments)
        return None if has_failed else answer.value

    mapped = (line.split(None, 5)[-1] for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines())
    path = next((path for path in mapped if Path(path).name.startswith("libcuda.so")), "libcuda.so.1")
    _say(path=path, variables={name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")})
    error_code = library.cuInit(0)
    count = None if error_code else ask("cuDeviceGetCount")
    capabilities = [
        [ask("cuDeviceGetAttribute", attribute, device) for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)]
        for device in range(count or 0)
    ]
    _say(error=error_code, version=ask("cuDriverGetVersion"), count=count, capabilities=capabilities)


if __name__ == "__main__":
    main()
