from ci_matrix.diagnosis.logs.messages import COMMON_MESSAGES as COMMON_MESSAGES  # MOVED
from ci_matrix.diagnosis.logs.messages import ending_of as ending_of  # MOVED
