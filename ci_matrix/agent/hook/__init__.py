"""The runner's hook: preflight and the guard for every job of a machine, whatever its workflow says."""
