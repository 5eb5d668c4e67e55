"""NVIDIA CUDA."""

from ci_matrix.vendors.cuda import compatibility, libcuda, libraries, smi
from ci_matrix.vendors.vendor import Vendor

VENDOR = Vendor(
    compatibility.RULES,
    compatibility.judge,
    smi.probe,
    smi.parse,
    judge_image_settings=compatibility.judge_requirements,
    judge_architecture=compatibility.judge_architecture,
    judge_without_compat=compatibility.judge_without_compat,
    read_library=libraries.read_library,
    select_devices=libcuda.select_devices,
    ask_driver=libcuda.ask_driver,
    known_drivers=tuple(compatibility.RULES.compatibility["drivers"]["by_release"].values()),
    read_usage=smi.read_usage,
)
