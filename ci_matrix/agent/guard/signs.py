"""The typed observations from which the judge decides: what a step was seen to do."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Activity(Enum):
    PROGRESS = auto()  # new output, another test, the heartbeat
    WORK = auto()  # something that a hang does not do, such as reading further or making its device's readings move
    OUTSIDE_WAIT = auto()  # for a remote client, a lock that another holds, or an earlier step that gets on
    POLL = auto()  # starts programs or talks, with nothing to show for it
    REPEAT = auto()  # writes what it has written before
    SPIN = auto()  # uses the CPU
    WAKE = auto()  # a main thread sleeps and wakes
    SIDE_WAKE = auto()  # another thread does
    AWAITED_REPLY = auto()  # is blocked on a connection that leads out of the step, to a peer that may be dead


class Sign(NamedTuple):
    activity: Activity
    what: str = ""  # a clause for a message; it is published, so it holds none of the job's own words
    pid: int | None = None  # of the process that shows it, if that is one of the command's tree


PROGRESS = Sign(Activity.PROGRESS)
REPEAT = Sign(Activity.REPEAT, "the output only repeats itself")
