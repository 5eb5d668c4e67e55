"""Moved."""

from ci_matrix.diagnosis.saved_records import results_of as from_records  # noqa: F401  # MOVED

__all__ = ["from_records"]
