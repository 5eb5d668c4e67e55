"""`ci-matrix guard`: runs a command, passes its output on, and stops it with evidence if it hangs.

Judging is pure:  patterns (data) > lines > progress, activity, stacks > judge
Watching:         command, relay, listener, procfs, sockets > supervisor
After a hang:     dumps, flight > evidence, stop > report > hang
"""
