"""Learns from recent runs on GitHub where each job runs and with what, for `ci-matrix sync`.

`reading` chooses the jobs to read, and `job_log` and `sighting` take the facts from a log or a run record. `observing`
makes ci-matrix.observed.json of them, and `hosts` the runner files.
"""
