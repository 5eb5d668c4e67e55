"""Moved."""

from ci_matrix.diagnosis import observations  # noqa: F401  # MOVED

__all__ = ["observations"]
