from ci_matrix.agent.guard.progress import Repeats  # MOVED

__all__ = ["Repeats"]
