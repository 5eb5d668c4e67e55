from ci_matrix.workflows.analyser import JobVariant
from ci_matrix.workflows.requirements import Requirement as Want  # MOVED

__all__ = ["Want", "wants_of"]


def wants_of(variant: JobVariant) -> tuple[Want, ...]:  # MOVED: it is `variant.requirements`
    return variant.requirements
