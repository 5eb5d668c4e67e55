"""The guard's side of `resume-tests`, by which a hang, a crash or a poisoned device costs one pytest test.

Before the command:  way_in
While it runs:       sessions > losses, unresumed
If it is cut short:  junit

`agent/pytest_plugin` is the other side.
"""
