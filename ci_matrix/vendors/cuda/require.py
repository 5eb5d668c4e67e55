from ci_matrix.vendors.cuda.compatibility import (
    evaluate,  # MOVED
    judge_requirements,  # MOVED
)

__all__ = ["evaluate", "judge_requirements"]
