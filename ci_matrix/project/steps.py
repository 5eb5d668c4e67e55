from ci_matrix.project.workflow_syntax import can_have_scripts as can_have_scripts  # MOVED
from ci_matrix.project.workflow_syntax import steps_in_groups as steps_in_groups  # MOVED
from ci_matrix.project.workflow_syntax import steps_of as steps_of  # MOVED
