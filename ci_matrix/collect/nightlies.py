"""Moved."""

from ci_matrix.report.nights import Nightlies  # noqa: F401  # MOVED

__all__ = ["Nightlies"]
