from ci_matrix.project.schema import choose_from as choose_from  # MOVED
from ci_matrix.project.schema import parse_count as parse_count  # MOVED
from ci_matrix.project.workflow_syntax import is_computed as is_computed  # MOVED
from ci_matrix.project.workflow_syntax import step_minutes_problem as step_minutes_problem  # MOVED
