from ci_matrix.render.importing import read_job_list as read_job_list  # MOVED
