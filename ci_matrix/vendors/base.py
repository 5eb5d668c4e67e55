from ci_matrix.vendors.vendor import (
    Run,  # MOVED
    RunProgram,  # MOVED
    Vendor,  # MOVED
)

__all__ = ["Run", "RunProgram", "Vendor"]
