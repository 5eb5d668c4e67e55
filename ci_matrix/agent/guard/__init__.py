"""`ci-matrix guard` runs a command, passes its output on, and stops it with evidence if it hangs.

Running:        main > run > command, relay
Watching:       procfs, descriptors, files, sockets, wakeups, outside > sampler > supervisor < listener, heartbeat
Judging, pure:  patterns > lines > repeats > progress; activity, writes, summary, stacks > judge
After a hang:   dumps, environment, ranks, flight > evidence, stop > disclosure > report > publish > hang
"""
