"""Turns a job, its log and its record into a verdict and a cause, as pure functions."""
