"""The plug-in of `resume-tests`, which runs inside the job's own pytest.

Getting in:   ci-matrix-site/sitecustomize > loader > plugin
A session:    plugin > keeper (waits, and forks the process that tests) > recorder > journal
After a loss: keeper > replay, or under xdist, workers

The guard reads the journal, and answers in it. It does all that needs to know processes and devices.

The job's Python loads this package under the name `_ci_matrix_pytest`, without the rest of ci-matrix. So its imports
are relative, and it uses only Python 3.8's standard library and pytest 7.
"""
