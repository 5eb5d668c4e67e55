"""`ci-matrix guard` runs a command, passes its output on, and stops it with evidence if it hangs. Start at `run`.

Running:       run > command, relay, containers
Watching:      supervisor > sampler > procfs, descriptors, transfers, hidden_output, waits, container_watch
               supervisor > stacks, device_work, wheels
Judging:       patterns > progress, signs > judge
After a hang:  hang > evidence > stacks, ranks > report
Resuming:      resume/, under `resume-tests`

Every step pays for what `run` imports. So the sampler and all that looks closer are imported when they are first
needed, and `hang` once the step has run for a second.
"""

from ci_matrix.core.limits import LIMITS

# The metavar, which is empty for a switch, and the help of each flag, for the installed command and for the action's.
FLAGS = {
    **{name: (limit.metavar, limit.help) for name, limit in LIMITS.items()},
    "evidence": ("DIR", "Where a hang's evidence goes. Default: the job's artifact, or a temporary folder."),
    "profile": ("DIR", "Collect the log, traces, memory snapshots and compile logs there."),
}
