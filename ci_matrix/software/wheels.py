"""Moved."""

from ci_matrix.vendors.wheels import (
    TORCH,  # MOVED
    TORCH_FAMILY,  # MOVED
    names_build,  # MOVED
    normalise_name,  # MOVED
    software_of_conda,  # MOVED
    software_of_index,  # MOVED
    software_of_wheel,  # MOVED
    software_of_wheel_file,  # MOVED
)

__all__ = [
    "TORCH",
    "TORCH_FAMILY",
    "names_build",
    "normalise_name",
    "software_of_conda",
    "software_of_index",
    "software_of_wheel",
    "software_of_wheel_file",
]
