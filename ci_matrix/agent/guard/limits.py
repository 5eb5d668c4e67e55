from ci_matrix.core.limits import resolve_limits  # MOVED

__all__ = ["resolve_limits"]
