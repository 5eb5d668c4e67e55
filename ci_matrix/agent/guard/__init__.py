"""`ci-matrix guard` runs a command, passes its output on, and stops it with evidence if it hangs.

Running:        main > run > command, relay
Watching:       procfs, descriptors, files, reads, sockets, wakeups, waits, locks, monitors, outside > sampler
                sampler, listener, heartbeat, device_work, earlier_steps, wheel_watch > supervisor
Judging, pure:  patterns > lines > repeats > progress; activity, writes, summary, stacks > observer > signs > judge
After a hang:   dumps, environment, ranks, flight > evidence, stop > disclosure > report > publish > hang
"""
