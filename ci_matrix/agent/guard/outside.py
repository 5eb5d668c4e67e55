"""Work that the command has started outside its own tree of processes, such as in a container."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence

from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.signs import Sign
from ci_matrix.agent.guard.stacks import Stack
from ci_matrix.core.findings import Finding


class OutsideActivity(NamedTuple):
    """What happened out there since the last sample."""

    clients: Collection[int] = ()  # the pids whose work this accounts for; any other client waits for unseen work
    signs: Sequence[Sign] = ()
    has_written: bool = False  # bytes that the guard cannot read, which are work unless `progress` is set


class OutsideProcess(NamedTuple):
    place: str
    pid: int
    program: str
    command: str = ""
    variables: Mapping[str, str] = {}  # they are never saved


class OutsideEvidence(NamedTuple):
    stacks: Sequence[Stack] = ()
    processes: Sequence[OutsideProcess] = ()
    absences: Sequence[str] = ()


class Outside:
    """Sees nothing; a subclass knows of one kind of place.

    The guard calls one method at a time, off its main thread, and records any exception. So a method may run
    other programs, each with a time limit.
    """

    def sample(self, processes: Sequence[Process], is_quiet: bool) -> OutsideActivity:
        """Is given the command's processes at each sample, which may be ten times a second."""
        return OutsideActivity()

    def evidence(self, seconds: float, may_harm: bool) -> OutsideEvidence:
        """`may_harm` is true only when `stop` follows."""
        return OutsideEvidence()

    def stop(self, grace: float) -> list[Finding]:
        """Ends that work when the guard stops the command or is cancelled, and gives what would not end."""
        return []
