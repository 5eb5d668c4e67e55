"""Has moved."""

from ci_matrix.agent.workflow_commands import (
    add_summary,  # MOVED
    set_outputs,  # MOVED
)
from ci_matrix.agent.workflow_commands import show_step_findings as show_after_step  # MOVED

__all__ = ["add_summary", "set_outputs", "show_after_step"]
