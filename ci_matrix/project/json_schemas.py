from ci_matrix.project.schema import json_schemas as json_schemas  # MOVED
