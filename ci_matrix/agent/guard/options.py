"""The guard's flags, for both of its front ends: the installed command, and the action's."""

ON_HANG = ("stop", "warn")

OPTIONS = {
    "stall-timeout": ("DURATION", "No progress while blocked or in a known wait. Default 15m; or off."),
    "busy-timeout": ("DURATION", "No progress while it spins, polls or repeats. Default 4 x stall; or off."),
    "exit-timeout": ("DURATION", "No exit after a test summary. Default 2m; or off."),
    "timeout": ("DURATION", "The overall limit. Default off."),
    "progress": ("REGEX", "Only output that matches this is progress."),
    "on-hang": ("stop|warn", "With warn, a hang is reported and the command goes on. Default stop."),
    "evidence": ("DIR", "Where a hang's evidence goes. Default: the job's artifact, or a temporary folder."),
    "profile": ("DIR", "Collect the log, traces, memory snapshots and compile logs there."),
}
