from ci_matrix.fleet.registries import Inspection as Inspection  # noqa: F401  # MOVED
