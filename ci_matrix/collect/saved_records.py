"""Moved."""

from ci_matrix.diagnosis.saved_records import read_saved  # noqa: F401  # MOVED

__all__ = ["read_saved"]
