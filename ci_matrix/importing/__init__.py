# MOVED: to ci_matrix.render
