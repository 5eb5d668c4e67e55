"""Has moved."""

from ci_matrix.agent.recheck import (
    Baseline,  # MOVED
    load_baseline,  # MOVED
)

__all__ = ["Baseline", "load_baseline"]
