"""Has moved."""

from ci_matrix.agent.job import job_facts  # MOVED
from ci_matrix.agent.probe import runner_name  # MOVED

__all__ = ["job_facts", "runner_name"]
