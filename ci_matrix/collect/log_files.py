from ci_matrix.diagnosis.logs.saved import judge_log_file as judge_log_file  # MOVED
