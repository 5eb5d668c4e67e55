"""The scripts that the guard runs inside a container, and what their output says. Reading it is pure.

A runner's user may use the engine, but may neither read nor signal a container's processes from outside.
"""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from typing import Collection, Iterable, Mapping, NamedTuple, Sequence, Tuple

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.activity import Process
from ci_matrix.agent.guard.monitors import monitors_among
from ci_matrix.agent.guard.procfs import parse_stat
from ci_matrix.agent.guard.ranks import own_ranks, rank_of
from ci_matrix.agent.guard.wakeups import Sleeps, parse_sleeps

# Takes the step's mark, or nothing where every process is the step's. Each line is `PID/WHAT:VALUE`.
# Under `--pid=host` /proc lists the whole machine, and only its mounts tell that a process is the container's.
LOOK = r"""cd /proc || exit
grep -s '' [0-9]*/stat [0-9]*/io
grep -s SigCgt [0-9]*/status
grep -s -m 1 '' [0-9]*/mountinfo
for pid in $(grep -ls "$1" [0-9]*/environ); do
  pid=${pid%/*}; [ -n "$1" ] || [ "$pid/ns/mnt" -ef $$/ns/mnt ] || continue
  echo "$pid/marked:"
  stat -L -c "$pid/fd:%n %A %i %s" "$pid"/fd/* 2>/dev/null
  ls -l "$pid/fd" 2>/dev/null | sed -n "s|^l.w.* \([0-9][0-9]*\) -> .*|$pid/writes:\1|p"
  program=$(readlink "$pid/exe"); echo "$pid/program:${program##*/}"
  { echo "$pid/command:$(cksum <"$pid/cmdline")"
    tr '\0' '\n' <"$pid/environ" | sed -nE "s,^[A-Z_]*RANK=,$pid/variable:&,p"
    sed -nE "s,^(Name|Pid|voluntary_ctxt_switches):,$pid/thread:&,p" "$pid"/task/*/status; } 2>/dev/null
done; echo "$$/done:"
"""
# Takes pids.
DESCRIBE = r"""cd /proc; for pid; do
  echo "$pid/command:$(tr '\0\n' '  ' <"$pid/cmdline")"; echo "$pid/program:$(readlink "$pid/exe")"
  tr '\0\n' '\n ' <"$pid/environ" | sed "s|^|$pid/variable:|"
done 2>/dev/null
"""
# Takes a signal's name and a pid, and prints the ends of the files to which its stack may have gone.
# A rank's core would be many gigabytes.
END = r"""exec 2>/dev/null; name=$1 pid=$2; set --
for fd in /proc/$pid/fd/*; do [ ! -f "$fd" ] || set -- "$@" "$(readlink "$fd")"; done
echo 0 >/proc/$pid/coredump_filter; kill -s "$name" $pid; kill -CONT $pid; sleep 0.3
for file; do tail -c 65536 "$file"; done; true
"""
# Takes a signal's name, and pids.
SIGNAL = 'name=$1; shift; kill -s "$name" "$@" 2>/dev/null; true'

_Facts = Mapping[int, Mapping[str, Sequence[str]]]
_Opened = Mapping[Tuple[int, str], Tuple[str, str, int]]  # a kind, an inode and a size, by pid and descriptor


class View(NamedTuple):
    """A container at one moment."""

    processes: Sequence[Process]  # all of the container's, since a step's client may be waiting for a server there
    own: Sequence[Process]  # those that this step started
    catch_abort: Collection[int]
    written: Mapping[str, int]  # counters of the step's output that does not reach the screen
    captured: Mapping[str, int]  # counters of that which a parent reads
    sleeps: Mapping[int, Sleeps]
    ranks: Collection[int]


class Description(NamedTuple):
    command: str
    is_python: bool
    variables: Mapping[str, str]


def read_view(text: str) -> View | None:
    """From LOOK's output. None if the script did not run to its end, as in an image with no shell."""
    facts = _facts(text)
    probe = {pid for pid in facts if "done" in facts[pid]}
    everyone = [process for pid in facts for process in _process(facts[pid]) if process.state not in "ZX"]
    if not probe or not everyone:
        return None
    mounts = {pid: said.get("mountinfo") for pid, said in facts.items()}
    within = {pid for pid in facts if mounts[pid] == mounts[min(probe)] or "marked" in facts[pid]}
    within = _with_descendants(within, everyone) - _with_descendants(probe, everyone)
    processes = [process for process in everyone if process.pid in within]
    own = _with_descendants({process.pid for process in processes if "marked" in facts[process.pid]}, processes)
    masks = ((pid, int(line.split()[-1], 16)) for pid in own for line in facts[pid].get("status", ()))
    of_step = [process for process in processes if process.pid in own]
    of_job = {process.pid: facts[process.pid] for process in without_monitors(of_step)}
    opened = _opened(of_job)
    threaded = {pid: said for pid, said in of_job.items() if "thread" in said}
    return View(
        processes,
        of_step,
        {pid for pid, mask in masks if mask >> (signal.SIGABRT - 1) & 1},
        dict(_output_counters(of_job, opened)),
        dict(_captured_counters(of_job, opened)),
        {pid: parse_sleeps(pid, said["program"][0], "\n".join(said["thread"])) for pid, said in threaded.items()},
        own_ranks(of_step, {pid: rank_of(_variables(facts[pid])) for pid in own}),
    )


def without_monitors(processes: Sequence[Process]) -> list[Process]:
    monitors = monitors_among(processes)
    return [process for process in processes if process.pid not in monitors]


def has_written(before: View, after: View) -> bool:
    """Says whether output has grown off the screen. A newly captured program may be one turn of a poll."""
    has_captured = any(count > before.captured.get(name, count) for name, count in after.captured.items())
    return has_captured or any(count > before.written.get(name, 0) for name, count in after.written.items())


def read_descriptions(text: str) -> dict[int, Description]:
    """From DESCRIBE's output."""
    described = {}
    for pid, said in _facts(text).items():
        command, program = ("".join(said.get(key, ())).strip() for key in ("command", "program"))
        name = (program or command).partition(" ")[0].rpartition("/")[2]
        described[pid] = Description(command, bool(re.fullmatch(patterns.PYTHONS, name)), _variables(said))
    return described


def _variables(said: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in said.get("variable", ()))


def _facts(text: str) -> _Facts:
    facts: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for pid, what, value in re.findall(r"(?m)^([0-9]{1,9})/(\w+):(.*)$", text):
        facts[int(pid)].setdefault(what, []).append(value)
    return dict(facts)


def _counters(said: Mapping[str, Sequence[str]]) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(\w+): ([0-9]+)", " ".join(said.get("io", ())))}


def _process(said: Mapping[str, Sequence[str]]) -> Iterable[Process]:
    process, io = parse_stat("".join(said.get("stat", ())).encode()), _counters(said)
    if process:
        yield process._replace(
            executable="".join(said.get("program", ())),
            command=hash(tuple(said.get("command") or [process.name])),
            is_runnable=process.state in "RD",
            new_input=io.get("rchar", 0),  # where it reads cannot be seen from here, and doubt spares
        )


def _with_descendants(pids: set[int], processes: Sequence[Process]) -> set[int]:
    children = {process.pid for process in processes if process.parent in pids} - pids
    return _with_descendants(pids | children, processes) if children else pids


def _opened(facts: _Facts) -> _Opened:
    return {
        (pid, number): (kind, inode, int(size))
        for pid, said in facts.items()
        for number, kind, inode, size in re.findall(r"/(\d+) (.)\S* (\d+) (\d+)", " ".join(said.get("fd", ())))
    }


def _captured_counters(facts: _Facts, opened: _Opened) -> Iterable[tuple[str, int]]:
    """Yields, for each process whose output another reads, what it has written and that one has not passed on."""
    pipes = {place: inode for place, (kind, inode, _) in opened.items() if kind == "p"}
    readers = {inode: pid for (pid, fd), inode in pipes.items() if fd not in ("0", *facts[pid].get("writes", ()))}
    for (pid, fd), inode in pipes.items():
        if fd in ("1", "2") and inode in readers:
            writer, reader = (_counters(facts[each]) for each in (pid, readers[inode]))
            yield f"{pid} {inode}", min(writer.get("wchar", 0) - reader.get("wchar", 0), reader.get("rchar", 0))


def _output_counters(facts: _Facts, opened: _Opened) -> Iterable[tuple[str, int]]:
    """The size of each file being written, the bytes sent to disks, and those fed into a shell's pipeline."""
    read_pipes = {inode for (_, number), (kind, inode, _) in opened.items() if (number, kind) == ("0", "p")}
    for (pid, number), (kind, inode, size) in opened.items():
        if kind == "-" and number in facts[pid].get("writes", ()):
            yield f"file {inode}", size
        elif number == "1" and kind == "p" and inode in read_pipes:
            yield f"pipe of {pid}", _counters(facts[pid]).get("wchar", 0)
    for pid, said in facts.items():
        yield f"disk of {pid}", _counters(said).get("write_bytes", 0)
