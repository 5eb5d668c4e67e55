"""A made-up sysfs with AMD GPUs in it, which plays the hardware beneath the real rocm-smi."""

import os
import shlex

from tests.support.cli import write_files

VBIOS, MODEL, MEMORY_MIB, USED_MIB = "113-M3000100-103", "AMD Instinct MI300X", 196592, 283

_NODES = "class/kfd/kfd/topology/nodes"
_SENSORS = {"name": "amdgpu", "in0_label": "vddgfx", "temp1_label": "edge", "power1_average": 140_000_000}


def write_sysfs(folder, module, gpus):
    """`module` is the amdgpu module's version, or None for the kernel's own driver, which has none."""
    files = {"module/amdgpu/initstate": "live\n", **({"module/amdgpu/version": f"{module}\n"} if module else {})}
    files |= _node(0, gpu_id=0, cpu_cores_count=2, simd_count=0, location_id=0, vendor_id=0)
    for index in range(gpus):
        files |= _gpu(index)
    write_files(folder, files)
    for empty in ("class/drm", "class/hwmon", "class/kfd/kfd/proc", "bus/pci/drivers/amdgpu"):
        (folder / empty).mkdir(parents=True)
    for index in range(gpus):
        for name in (f"card{index}", f"renderD{128 + index}"):
            place = f"{_pci_folder(index)}/drm/{name}"
            (folder / place).mkdir(parents=True)
            (folder / place / "device").symlink_to(f"/sys/{_pci_folder(index)}")
            (folder / "class/drm" / name).symlink_to(f"/sys/{place}")
    for node in (folder / _NODES).iterdir():
        for empty in ("io_links", "p2p_links"):
            (node / empty).mkdir()
    return folder


def over_sysfs(folder):
    """Returns the words before a command that is to see the folder as /sys."""
    as_root = [] if os.getuid() == 0 else ["--map-root-user"]
    mounts = f"mount --bind {shlex.quote(str(folder))} /sys && mount -t tmpfs tmpfs /dev/shm"
    return ["unshare", *as_root, "--mount", "--net", "sh", "-c", f'{mounts} && exec "$@"', "sh"]


def _pci_folder(index):
    return f"devices/pci0000:00/0000:{0x20 + index:x}:00.0"


def _gpu(index):
    facts = {
        "vendor": "0x1002",
        "device": "0x74a1",
        "subsystem_vendor": "0x1002",
        "subsystem_device": "0x74a1",
        "revision": "0x00",
        "unique_id": f"{index + 1:x}",
        "vbios_version": VBIOS,
        "product_name": MODEL,
        "mem_info_vram_total": MEMORY_MIB << 20,
        "mem_info_vram_used": USED_MIB << 20,
        "gpu_busy_percent": 42,
        **{f"hwmon/hwmon0/{name}": fact for name, fact in _SENSORS.items()},
    }
    shape = {"simd_count": 1216, "array_count": 32, "simd_arrays_per_engine": 1, "cu_per_simd_array": 10}
    identity = {"vendor_id": 0x1002, "device_id": 0x74A1, "gfx_target_version": 90402, "unique_id": index + 1}
    place = {"location_id": (0x20 + index) << 8, "drm_render_minor": 128 + index, "hive_id": 0}
    return {
        **{f"{_pci_folder(index)}/{name}": f"{fact}\n" for name, fact in facts.items()},
        **_node(index + 1, 1000 + index, cpu_cores_count=0, simd_per_cu=4, **shape, **identity, **place),
    }


def _node(number, gpu_id, **properties):
    """One processor, as the compute driver lists it."""
    lines = "".join(f"{name} {fact}\n" for name, fact in {"domain": 0, "mem_banks_count": 1, **properties}.items())
    files = {"gpu_id": f"{gpu_id}\n", "name": "node\n", "properties": lines}
    files["mem_banks/0/properties"] = f"size_in_bytes {MEMORY_MIB << 20}\n"
    return {f"{_NODES}/{number}/{name}": text for name, text in files.items()}
