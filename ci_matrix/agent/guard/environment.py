from ci_matrix.agent.guard.procfs import initial_variables  # MOVED

__all__ = ["initial_variables"]
