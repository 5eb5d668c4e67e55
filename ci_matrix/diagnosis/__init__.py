"""Turns a job, its log and its record into its one result, and compares that with earlier nights."""
