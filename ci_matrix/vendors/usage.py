from ci_matrix.vendors.model import Usage  # MOVED
from ci_matrix.vendors.tool_output import (
    amount,  # MOVED
    pids,  # MOVED
    table_processes,  # MOVED
    table_usage,  # MOVED
)

__all__ = ["amount", "pids", "table_processes", "table_usage"]
__all__ += ["Usage"]
