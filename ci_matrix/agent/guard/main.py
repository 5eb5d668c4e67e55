from ci_matrix.agent.guard.run import main  # MOVED

__all__ = ["main"]
