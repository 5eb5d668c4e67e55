"""NVIDIA CUDA."""

from ci_matrix.vendors.base import Vendor
from ci_matrix.vendors.cuda import architecture, judging, libcuda, require, smi, visible

VENDOR = Vendor(
    judging.RULES,
    judging.judge,
    smi.probe,
    smi.parse,
    judge_image_settings=require.judge_requirements,
    judge_architecture=architecture.judge_architecture,
    select_devices=visible.select_devices,
    ask_driver=libcuda.ask_driver,
    known_drivers=tuple(judging.RULES.compatibility["drivers"]["by_release"].values()),
    read_usage=smi.read_usage,
)
