from ci_matrix.render.output import WATCHDOG_FILE as WATCHDOG_FILE  # MOVED
from ci_matrix.render.output import hand_written as hand_written  # MOVED
