"""Reads the runs, logs and records that a diagnosis needs, from GitHub and from disk."""
