"""`ci-matrix guard`: runs a command, passes its output on, and stops it with evidence if it hangs.

Judging is pure:  patterns (data) > lines > progress, activity, stacks > judge
Watching:         command, relay, output, procfs, sockets > supervisor
After a hang:     dumps, flight, devices > evidence > stop > report, with redact
"""
