"""Moved."""

from ci_matrix.workflows.analyser import LocalAnalyser  # MOVED
from ci_matrix.workflows.repository import (
    GITHUB_WORKFLOWS,  # MOVED
    read_workflows,  # MOVED
)

__all__ = ["GITHUB_WORKFLOWS", "LocalAnalyser", "read_workflows"]
