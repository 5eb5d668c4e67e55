"""Has moved."""

from ci_matrix.agent.job import (
    ENGINES,  # MOVED
    add_program,  # MOVED
    link_in_container,  # MOVED
)

__all__ = ["ENGINES", "add_program", "link_in_container"]
