from ci_matrix.agent.guard import FLAGS as OPTIONS  # MOVED
from ci_matrix.core.limits import ON_HANG_CHOICES as ON_HANG  # MOVED

__all__ = ["ON_HANG", "OPTIONS"]
