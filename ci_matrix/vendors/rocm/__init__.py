"""AMD ROCm."""

from ci_matrix.vendors.base import Vendor
from ci_matrix.vendors.rocm import judging, smi

VENDOR = Vendor(
    judging.RULES,
    judging.judge,
    smi.probe,
    smi.parse,
    judging.same_driver,
    judge_architecture=judging.judge_architecture,
    select_devices=smi.select_devices,
    release_of_digits=judging.release_of_digits,
    known_drivers=tuple(judging.RULES.compatibility["supported_by_driver"]),
    read_usage=smi.read_usage,
)
