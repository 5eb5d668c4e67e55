"""Moved."""

from ci_matrix.diagnosis.model import is_open_to_record  # noqa: F401  # MOVED

__all__ = ["is_open_to_record"]
