from ci_matrix.core.serialization import (
    ITEM_LIMIT,  # MOVED
    TEXT_LIMIT,  # MOVED
    T,  # MOVED
    deserialize,  # MOVED
    serialize,  # MOVED
)

__all__ = ["ITEM_LIMIT", "TEXT_LIMIT", "T", "deserialize", "serialize"]
