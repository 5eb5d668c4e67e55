"""Moved."""

from ci_matrix.project.dockerfile import (
    base_image,  # MOVED
    software_of_dockerfile,  # MOVED
)

__all__ = ["base_image", "software_of_dockerfile"]
