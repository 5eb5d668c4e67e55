"""`ci-matrix guard` runs a command, passes its output on, and stops it with evidence if it hangs.

Running:        main > run > command, relay
Watching:       procfs, descriptors, files, reads, sockets, wakeups, waits, locks, monitors, outside > sampler
                sampler, listener, heartbeat, device_work, earlier_steps, wheel_watch > supervisor
Judging, pure:  patterns > lines > repeats > progress; activity, writes, summary, stacks > observer > signs > judge
After a hang:   dumps, environment, ranks, flight > evidence, stop > disclosure > report > publish > hang
"""

from ci_matrix.core.limits import LIMITS

# The metavar and the help of each flag, for the installed command and for the action's.
FLAGS = {
    **{name: (limit.metavar, limit.help) for name, limit in LIMITS.items()},
    "evidence": ("DIR", "Where a hang's evidence goes. Default: the job's artifact, or a temporary folder."),
    "profile": ("DIR", "Collect the log, traces, memory snapshots and compile logs there."),
}
