"""Has moved."""

from ci_matrix.agent.profiling.settings import (
    SETTING_NAMES,  # MOVED
    read_settings,  # MOVED
)

__all__ = ["SETTING_NAMES", "read_settings"]
