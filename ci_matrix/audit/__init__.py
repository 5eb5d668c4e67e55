"""Checks the accelerator jobs of hand-written workflows."""
