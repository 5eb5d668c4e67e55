"""Runs in a job, on the accelerator machine, with only the standard library of Python 3.8.

The job's start:  setup.sh and launcher.sh > start (or hook/main) > preflight > probe, devices, pythons
Each step:        launcher.sh > guard/ and profiling/ > steps > recheck
In its pytest:    pytest_plugin/
The job's end:    finish (or hook/main)
Shared by all:    job, record, workflow_commands, docker, redact, debugging
"""
