"""Has moved."""

from ci_matrix.agent.steps import (
    STEP_NAME,  # MOVED
    StepName,  # MOVED
    name_step,  # MOVED
    script_key,  # MOVED
)

__all__ = ["STEP_NAME", "StepName", "name_step", "script_key"]
