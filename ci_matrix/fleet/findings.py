"""Moved."""

from ci_matrix.fleet.routing import routing_findings  # MOVED

__all__ = ["routing_findings"]
