"""What the supervisor makes of the screen, files and samples. The command and the clock are made up."""

import re
from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard import stacks, supervisor
from ci_matrix.agent.guard.errors import Errors
from ci_matrix.agent.guard.hidden_output import FileChange
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.signs import Activity, Sample, Sign
from ci_matrix.agent.guard.stacks import StackSample
from ci_matrix.core.durations import OFF
from ci_matrix.core.limits import Limits

EPOCH, ENDS_AT = 5000, 60
SUMMARY, SESSION = b"=== 3 passed in 0.12s ===\n", b"=== test session starts ===\n"


class FinishedTask:
    def __init__(self, errors, doing, function):
        self.result = None
        with errors.caught(doing):
            self.result = function()

    def has_ended(self, within=0):
        return True


class SlowTask(FinishedTask):
    """Has ended only by the supervisor's next look."""

    is_first_wait = True

    def has_ended(self, within=0):
        has_ended, self.is_first_wait = not self.is_first_wait, False
        return has_ended


class World:
    """Stands for the command, its output, its heartbeat and the sampler. Each behaviour is a function of the time."""

    pid, code, cancelled_by, is_blocked = 2**22 + 1, None, None, False
    witness = SimpleNamespace(pids=())

    def __init__(self, **behaviours):
        self.now = self.last_write_at = 0.0
        self.errors, self.streams, self.said, self.written = Errors(), [self], [], 0
        self._behaviours, self.notes = behaviours, []

    def _does(self, name):
        return self._behaviours.get(name, lambda now: None)(self.now)

    def wait(self, seconds, reaps_all=True):
        self.now += seconds + (self._does("suspension") or 0)
        self.code, self.is_blocked = 0 if self.now >= ENDS_AT else None, self._does("blocked")

    def take(self):
        text = self._does("screen")
        if text:
            self.last_write_at, self.written = self.now, self.written + len(text)
        return [text] if text else [], False

    def look(self, is_quiet, counts_captured_output):
        processes, signs = [Process(1, written_itself=self.written)], self._does("signs") or ()
        changes, has_unread_output = self._does("files") or [], bool(self._does("unread"))
        return Sample(self.now, processes, signs, changes, has_unread_output, *self._does("monitors") or ())

    def was_touched(self):
        return self._does("heartbeat")

    def touch_outer(self):
        self.outer_touched_at = self.now

    def say(self, descriptor, text, seconds):
        self.said.append(text)


@pytest.fixture
def ending(monkeypatch):
    def watch(world, progress=None, until_cancelled=True, task=FinishedTask, stall=20, **limits):
        clock = SimpleNamespace(monotonic=lambda: world.now, time=lambda: EPOCH + world.now, thread_time=lambda: 0)
        monkeypatch.setattr(supervisor, "time", clock)
        monkeypatch.setattr(supervisor, "Task", task)
        monkeypatch.setattr(
            stacks, "sample_stacks", lambda *args: StackSample({1: None}, args[2] and world._does("testing"))
        )
        limits = Limits(stall, 40, 10, progress=progress and re.compile(progress), **limits)
        watcher = supervisor.Supervisor(world, world, limits, world, None)
        watcher.sampler = world
        watcher.observer.saw_no_devices()
        while (stop := watcher.watch(until_cancelled)) and stop.verdict == "ok":
            world.notes.append((stop.rule, round(world.now)))
        return stop and stop.rule

    return watch


def steps(now):
    return b"step %d\n" % (2 * now)


def beats(now):
    return b"heartbeat 10:00:%02d\n" % now


def file(text, new_name=None, is_rewritten=False, key=(0, 0)):
    def changes(now):
        data = text(now)
        return [FileChange(key, EPOCH + now, len(data or b"?"), data, is_rewritten, new_name and new_name(now))]

    return changes


def at(**texts):
    return lambda now: texts.get(f"second_{now:g}")


def always(now):
    return True


@pytest.mark.parametrize(
    ("behaviours", "expected"),
    [
        ({}, "stall-timeout"),
        ({"screen": steps}, None),
        ({"screen": beats}, "busy-timeout"),
        ({"files": file(steps)}, None),
        ({"files": file(beats)}, "busy-timeout"),
        ({"files": file(beats, lambda now: "beat.log")}, "busy-timeout"),
        ({"files": file(beats, lambda now: f"case-{now:.0f}.log")}, None),
        ({"files": file(lambda now: b"alive", is_rewritten=True)}, "busy-timeout"),
        ({"files": file(lambda now: None)}, None),
        ({"files": lambda now: [file(beats if key else steps, key=key)(now)[0] for key in range(20)]}, None),
        ({"unread": always}, None),
        ({"screen": steps, "monitors": lambda now: (True, True)}, None),
        ({"screen": steps, "monitors": lambda now: (True, False)}, "busy-timeout"),
        ({"heartbeat": always}, None),
        ({"blocked": always}, None),
        ({"suspension": lambda now: 30 * (now == 15)}, None),
    ],
)
def test_what_is_progress(ending, behaviours, expected):
    world = World(**behaviours)
    assert ending(world) == expected and not world.errors.text()
    assert len(world.said) == 1 or not expected


@pytest.mark.parametrize(
    ("behaviours", "expected"),
    [
        ({"screen": beats}, None),
        ({"files": file(beats)}, None),
        ({"heartbeat": always}, None),
        ({"screen": steps}, "stall-timeout"),
        ({"unread": always}, "stall-timeout"),
        ({"files": file(lambda now: None)}, "busy-timeout"),
    ],
)
def test_what_is_progress_under_the_users_pattern(ending, behaviours, expected):
    assert ending(World(**behaviours), progress="heartbeat") == expected


@pytest.mark.parametrize(
    ("behaviours", "expected"),
    [
        ({}, "exit-timeout"),
        ({"screen": at(second_5=SUMMARY, second_9=b"ResourceWarning\n")}, "exit-timeout"),
        ({"screen": at(second_5=SUMMARY, second_9=b"uploading\n")}, "stall-timeout"),
        ({"screen": at(second_5=SESSION * 2 + SUMMARY)}, "stall-timeout"),
        ({"testing": always}, "stall-timeout"),
        ({"heartbeat": lambda now: now == 9}, "stall-timeout"),
        ({"unread": lambda now: 7 < now < 9}, "stall-timeout"),
        ({"files": lambda now: 7 < now < 9 and file(steps)(now)}, "stall-timeout"),
    ],
)
def test_a_summary_starts_the_exit_limit_only_as_the_last_word(ending, behaviours, expected):
    assert ending(World(**{"screen": at(second_5=SUMMARY), **behaviours})) == expected


@pytest.mark.parametrize("during", ["wait", "take", "look", "say"])
@pytest.mark.parametrize(("stall", "pause"), [(20, 22), (2, 1.9)])
@pytest.mark.parametrize(("goes_on", "expected"), [(True, None), (False, "stall-timeout")])
def test_a_pause_of_the_whole_machine_is_not_the_commands_silence(ending, during, stall, pause, goes_on, expected):
    """The command is silent for over half of its limit, the machine pauses, and the command takes a moment to wake."""
    woke_at = []
    world = World(screen=lambda now: goes_on and woke_at and now > woke_at[0] + stall / 4 and b"step %d\n" % (now * 99))
    method = getattr(world, during)

    def pausing(*args, **keywords):
        if not woke_at and world.now >= stall / 2:
            world.now += pause
            woke_at.append(world.now)
        return method(*args, **keywords)

    setattr(world, during, pausing)
    assert ending(world, stall=stall) == expected and world.now >= woke_at[0] + stall


def test_slow_samples_leave_a_turn_to_the_stacks(ending):
    assert ending(World(screen=at(second_5=SUMMARY)), task=SlowTask) == "exit-timeout"


def test_stacks_that_cannot_be_read_leave_a_turn_to_the_samples(ending):
    taken = []
    world = World(screen=at(second_5=SUMMARY), testing=lambda now: 1 / 0, unread=taken.append)
    ending(world, task=SlowTask)
    assert "While reading stacks" in world.errors.text() and taken[-1] > world.now - 2


@pytest.mark.parametrize("part", ["screen", "unread"])
def test_a_fault_of_the_guards_spares_the_command_and_is_kept(ending, part):
    world = World(**{part: lambda now: 1 / 0})
    assert ending(world) is None and "ZeroDivisionError" in world.errors.text()


def test_a_fault_in_judging_a_sample_spares_the_command(ending):
    world = World(files=lambda now: ["no change"])
    assert ending(world) is None and "AttributeError" in world.errors.text()


def test_a_command_that_ends_at_the_last_moment_has_not_hung(ending):
    first = World()
    ending(first)
    assert ending(World(suspension=lambda now: ENDS_AT * (now == first.now))) is None


def test_a_cancel_ends_the_watch(ending):
    world = World()
    world.cancelled_by = 2
    assert ending(world) is None and world.now == 0
    assert ending(world, until_cancelled=False) == "stall-timeout"


def test_nothing_counts_as_idle_while_a_task_keeps_the_guard_from_looking(ending):
    world = World()
    limit = ending(world, task=lambda *_: SimpleNamespace(has_ended=lambda seconds: False))
    assert (limit, round(world.now + 0.1)) == ("busy-timeout", 55) and not world.errors.text()


def test_each_note_comes_once_and_stops_nothing(ending):
    world = World(signs=lambda now: [Sign(Activity.WORK, "it reads")])
    assert ending(world, github_timeout=60) is None
    assert [(rule, at // 5 * 5) for rule, at in world.notes] == [("long-silence", 40), ("near-timeout", 45)]


@pytest.mark.parametrize(("timeout", "expected"), [(OFF, None), (50, "timeout")])
def test_a_step_in_the_background_is_stopped_only_by_the_overall_limit(ending, monkeypatch, timeout, expected):
    monkeypatch.setattr(supervisor.steps, "next_step_began", lambda began: 1)
    world = World()
    assert ending(world, timeout=timeout) == expected
    assert len(world.said) == 1 and "runs in the background" in world.said[0]


def test_a_guard_around_this_one_is_told_to_stand_down(ending):
    world = World()
    ending(world)
    assert world.outer_touched_at == world.now


@pytest.mark.parametrize("shift", [-EPOCH, EPOCH])
def test_a_file_counts_when_it_is_seen_whatever_time_it_bears(ending, shift):
    world = World(files=lambda now: now < 30 and [FileChange((0, 0), EPOCH + now + shift, 9, None)])
    assert ending(world) == "stall-timeout" and 48 < world.now < 52


def test_the_end_of_a_flood_in_a_file_is_read(ending):
    assert ending(World(files=lambda now: [FileChange((0, 0), EPOCH + now, 10**6, b"\n" + steps(now))])) is None


@pytest.mark.parametrize(("is_rewritten", "expected"), [(False, "stall-timeout"), (True, "exit-timeout")])
def test_tests_that_began_in_a_file_go_on_until_it_is_written_anew(ending, is_rewritten, expected):
    def files(now):
        return now < 4 and file(lambda now: SESSION if now < 2 else steps(now), is_rewritten=is_rewritten)(now)

    assert ending(World(screen=at(second_5=SUMMARY), files=files)) == expected


def test_processes_that_cannot_be_read_get_the_busy_limit(ending):
    world = World()
    world.look = lambda *_: Sample(world.now, None)
    assert ending(world) == "busy-timeout" and not world.errors.text()


@pytest.mark.parametrize(("cost", "samples"), [(0, 40), (1, 14)])
def test_samples_that_cost_much_are_taken_less_often(ending, cost, samples):
    world, taken = World(screen=steps), []
    world.look = lambda *_: taken.append(world.now) or Sample(world.now, [Process(1)], cost=cost)
    assert ending(world) is None and sum(now <= 20 for now in taken) == samples
