"""Moved."""

from ci_matrix.vendors.wheels import (
    Wheel,  # MOVED
    installed_packages,  # MOVED
    installed_wheels,  # MOVED
)

__all__ = ["Wheel", "installed_packages", "installed_wheels"]
