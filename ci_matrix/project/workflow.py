from ci_matrix.project.model import unknown_alias as unknown_alias  # MOVED
from ci_matrix.project.workflow_syntax import triggers_of as triggers_of  # MOVED
