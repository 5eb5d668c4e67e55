# MOVED: to ci_matrix.fleet.registries
