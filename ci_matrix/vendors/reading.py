from ci_matrix.vendors.model import (
    Device,  # MOVED
    Reading,  # MOVED
)
from ci_matrix.vendors.tool_output import (
    MAX_OUTPUT,  # MOVED
    blocks,  # MOVED
    commonest,  # MOVED
    csv_rows,  # MOVED
    dig,  # MOVED
    field,  # MOVED
    find,  # MOVED
    json_objects,  # MOVED
    known_faults,  # MOVED
    largest,  # MOVED
    make_reading,  # MOVED
    memory_errors,  # MOVED
    number,  # MOVED
    objects,  # MOVED
    table_devices,  # MOVED
    tool_output,  # MOVED
    value,  # MOVED
)

__all__ = [
    "MAX_OUTPUT",
    "blocks",
    "commonest",
    "csv_rows",
    "dig",
    "field",
    "find",
    "json_objects",
    "known_faults",
    "largest",
    "make_reading",
    "memory_errors",
    "number",
    "objects",
    "table_devices",
    "tool_output",
    "value",
]
__all__ += ["Device", "Reading"]
