"""Has moved."""

from ci_matrix.agent.hook.install import (
    FOLDER,  # MOVED
    HookSettings,  # MOVED
    read_settings,  # MOVED
)

__all__ = ["FOLDER", "HookSettings", "read_settings"]
