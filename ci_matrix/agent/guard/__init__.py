"""`ci-matrix guard` runs a command, passes its output on, and stops it with evidence if it hangs.

Running:        main > run > command, relay
Watching:       procfs, descriptors, files, reads, sockets, wakeups, waits, monitors, outside > sampler > supervisor
                listener, heartbeat, device_work, earlier_steps > supervisor
Judging, pure:  patterns > lines > repeats > progress; activity, writes, summary, stacks > observer > signs > judge
After a hang:   dumps, environment, ranks, flight > evidence, stop > disclosure > report > publish > hang
"""
