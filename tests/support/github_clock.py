"""A clock for the code that talks to GitHub, on which waits take no time."""

import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from ci_matrix.github import transport
from ci_matrix.watchdog import sweep


class Clock:
    """Stands in for the module `time`. It moves only when someone sleeps."""

    def __init__(self):
        self.now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now

    def time(self):
        return time.time()


@contextmanager
def skipping_waits():
    clock = Clock()
    with ExitStack() as patches:
        for module in (transport, sweep):
            patches.enter_context(patch.object(module, "time", clock))
        yield clock
