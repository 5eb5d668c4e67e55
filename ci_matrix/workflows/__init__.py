"""Reads a workflow and its scripts, to find its accelerator jobs, where each can run and what it requires."""
