"""Reads a job's shell scripts for the images that they start and the packages that they install. Nothing is run.

`syntax` parses a script, `shell` follows it, and `reader` hands each program to `docker` or `installers`.
A `$` in a text marks a part that only the run can tell. Whatever is not understood gives doubt, never a mismatch.
"""
