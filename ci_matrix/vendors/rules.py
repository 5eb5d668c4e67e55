from ci_matrix.vendors.vendor import Rules  # MOVED

__all__ = ["Rules"]
