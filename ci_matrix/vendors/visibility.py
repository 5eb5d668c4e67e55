from ci_matrix.vendors.model import (
    Selection,  # MOVED
    listed_ids,  # MOVED
)

__all__ = ["Selection", "listed_ids"]
