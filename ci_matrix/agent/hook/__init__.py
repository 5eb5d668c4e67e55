"""Checks and guards every job of a machine through the runner's job hooks, whatever the job's workflow says."""
