"""What the guard stops in containers, against an engine in memory. Real engines are in e2e/."""

from types import SimpleNamespace

import pytest

from ci_matrix.agent.guard import container_watch
from ci_matrix.agent.guard.containers import EngineCall, Shim
from ci_matrix.agent.guard.procfs import Process
from ci_matrix.agent.guard.stacks import Stack, Thread

OWN, OTHERS, FAR = "a" * 64, "b" * 64, "c" * 64
NEAR_ENGINE, FAR_ENGINE = ("near",), ("far",)
GRACE = 3


class Engines:
    """Each answer takes a second on their own clock."""

    def __init__(self, mark):
        self.now, self.asked, self.signals, self.stopped = 0.0, [], [], []
        self.ends_by, self.stops, self.caught = "TERM", True, "00"
        self.stored = self.cpu = 0
        # Each container has its engine, its label, and its processes as {pid: (parent, has the step's mark)}.
        self.containers = {
            OWN: ("near", f"{mark}=100", {1: (0, True)}),
            FAR: ("far", f"{mark}=101", {1: (0, True)}),
            OTHERS: ("near", "CI_MATRIX_STEP_other=100", {1: (0, False)}),
            "shared": ("near", "", {1: (0, False), 5: (0, True), 6: (5, False), 7: (1, False)}),
        }

    def answer(self, command, seconds):
        self.now += 1
        engine, verb, *words = command
        return SimpleNamespace(output=getattr(self, verb)(engine, words) or "")

    def ps(self, engine, words):
        wanted = words[-1].partition("=")[2]
        listed = (name for name, (at, label, _) in self.containers.items() if at == engine and label.startswith(wanted))
        return "\n".join(listed)

    def stop(self, engine, words):
        self.stopped.append((engine, *words))
        for name in words[2:] if self.stops else ():
            del self.containers[name]

    def exec(self, engine, words):
        *target, _, _, script, _ = words[: words.index("-c") + 3]
        self.asked.append(target)
        processes = self.containers[target[-1]][2]
        if script == container_watch.DESCRIBE:
            return "5/program:/usr/bin/python3\n5/variable:RANK=0\n5/variable:WORLD_SIZE=2\n6/program:/bin/cat"
        if script in (container_watch.SIGNAL, container_watch.END):
            name, *pids = words[len(target) + 4 :]
            self.signals.append((target[-1], name, sorted(map(int, pids)), self.now))
            for pid in pids if name == self.ends_by else ():
                del processes[int(pid)]
            return ""
        listed = {**processes, 99: (0, False)}
        rest = f"{' 0' * 9} {self.cpu}{' 0' * 19} {int(self.caught, 16)}{' 0' * 19}"
        lines = [f"{pid}/stat:{pid} (python) S {parent}{rest}" for pid, (parent, _) in listed.items()]
        lines += [f"5/io:write_bytes: {self.stored}"] * (5 in listed)
        return "\n".join([*lines, *(f"{pid}/marked:" for pid in listed if listed[pid][1]), "99/done:"])


@pytest.fixture
def engines(tmp_path, monkeypatch):
    shim = Shim(tmp_path)
    engines = Engines(shim.mark)
    monkeypatch.setattr(container_watch, "run_bounded", engines.answer)
    monkeypatch.setattr(container_watch, "time", SimpleNamespace(monotonic=lambda: engines.now))
    engines.watch = container_watch.ContainerWatch(shim.mark, None, 900)
    return engines


def started(client=100, engine=NEAR_ENGINE):
    return EngineCall(client, "run", "", "", engine)


def entered(name="shared", user=""):
    return EngineCall(200, "exec", user, name, NEAR_ENGINE)


def test_only_the_containers_that_the_step_started_are_stopped_each_on_its_own_engine(engines):
    engines.watch.note([started(), started(101, FAR_ENGINE)])
    assert engines.watch.stop(GRACE) == []
    assert sorted(engines.stopped) == [("far", "-t", "3", FAR), ("near", "-t", "3", OWN)]
    assert {target[-1] for target in engines.asked} == {OWN, FAR}


def test_in_an_earlier_steps_container_only_this_steps_processes_are_ended_as_their_user(engines):
    engines.watch.note([entered(user="ci")])
    assert engines.watch.stop(GRACE) == []
    assert [signal[:3] for signal in engines.signals] == [("shared", "TERM", [5, 6]), ("shared", "CONT", [5, 6])]
    assert (engines.stopped, engines.asked[0]) == ([], ["--user", "ci", "shared"])


def test_a_container_in_which_the_step_has_nothing_left_is_not_signalled_or_entered_again(engines):
    engines.watch.note([entered(OTHERS)])
    engines.watch.sample([Process(200)], is_quiet=True)
    assert engines.watch.stop(GRACE) == [] and engines.signals == []
    engines.watch.sample([], is_quiet=True)
    engines.asked.clear()
    assert engines.watch.stop(GRACE) == [] and engines.asked == []


def test_work_that_outlives_its_client_is_still_ended(engines):
    engines.watch.note([entered(), started()])
    engines.watch.sample([], is_quiet=True)
    engines.watch.stop(GRACE)
    assert (list(engines.containers["shared"][2]), OWN in engines.containers) == ([1, 7], False)


@pytest.mark.parametrize("has_own_container", [False, True])
def test_a_process_that_ignores_the_signal_is_killed_after_one_grace(engines, has_own_container):
    engines.ends_by = "KILL"
    engines.watch.note([entered(), *[started()] * has_own_container])
    assert engines.watch.stop(20) == []
    *_, (_, _, _, warned_at), (container, name, pids, killed_at) = engines.signals
    assert (container, name, pids) == ("shared", "KILL", [5, 6])
    # The engine's `stop` has spent the grace, though this one takes no time.
    assert (20 <= killed_at - warned_at < 25) is not has_own_container


def test_work_that_will_not_end_is_named_within_a_limit(engines):
    engines.ends_by, engines.stops = None, False
    engines.watch.note([entered(), started()])
    messages = sorted(finding.message for finding in engines.watch.stop(GRACE))
    assert messages == [
        f"the step's work in {name} would not end"
        for name in ("a container that the step entered", f"container {OWN[:12]}")
    ]
    assert engines.now < 60


@pytest.mark.parametrize(
    ("may_harm", "dumps", "signal"), [(True, True, "ABRT"), (False, True, None), (True, False, "INT")]
)
def test_a_process_is_ended_for_its_stack_only_if_it_may_be_harmed(engines, monkeypatch, may_harm, dumps, signal):
    monkeypatch.setattr(container_watch, "catch_dump", lambda output, clients, abort: abort(None) or "")
    engines.caught = "20" if dumps else "00"
    engines.watch.note([entered()])
    engines.watch.evidence(30, may_harm)
    assert [each[1:3] for each in engines.signals] == [("STOP", [5, 6]), (signal, [5])] * may_harm


def test_a_client_is_accounted_for_only_once_its_container_was_seen_twice(engines):
    processes = [Process(100), Process(110, parent=100), Process(120), Process(300)]
    engines.watch.note([started(), started(101, FAR_ENGINE), started(300)])  # 101 has ended, and 300 still pulls
    seen = []
    for _ in range(2):
        engines.now += 1
        seen.append(engines.watch.sample(processes, is_quiet=True).clients)
    assert seen == [set(), {100, 110}]


def test_output_in_any_container_counts_once(engines):
    engines.watch.note([started(), entered()])

    def has_written(after):
        engines.now += after
        return engines.watch.sample([Process(100), Process(200)], is_quiet=True).has_written

    assert [has_written(1), has_written(1)] == [False, False]
    engines.stored = 4096
    assert has_written(1)
    engines.asked.clear()
    assert not has_written(0) and engines.asked == []  # it is too soon for another look


@pytest.mark.parametrize(("calls", "is_missed"), [([entered()], True), ([entered(), started()], False)])
def test_a_rank_is_missing_only_where_no_other_container_could_hold_it(engines, calls, is_missed):
    engines.watch.note(calls)
    engines.watch.sample([Process(100), Process(200)], is_quiet=True)
    evidence = engines.watch.evidence(30, may_harm=False)
    assert any("rank 1" in absence for absence in evidence.absences) is is_missed
    assert 5 in [process.pid for process in evidence.in_containers]


def test_work_in_a_container_is_named_and_one_that_cannot_be_seen_into_is_not_accounted_for(engines, monkeypatch):
    engines.watch.note([entered()])

    def look():
        engines.now += 1
        return engines.watch.sample([Process(200)], is_quiet=True)

    assert [look().signs, look().signs] == [[], []]
    engines.cpu = 500
    (sign, *_) = look().signs
    assert sign.what.endswith("keeps using the CPU, in a container that the step entered") and sign.pid is None
    monkeypatch.setattr(container_watch, "read_view", lambda text: None)
    assert look().clients == set()


@pytest.mark.parametrize(("call", "alive"), [(entered(), [Process(200)]), (started(), [])], ids=["exec", "run -d"])
def test_work_that_a_look_missed_is_still_ended(engines, monkeypatch, call, alive):
    engines.watch.note([call])
    with monkeypatch.context() as unseen:
        unseen.setattr(container_watch, "read_view", lambda text: None)
        engines.watch.sample(alive, is_quiet=True)
    engines.watch.stop(GRACE)
    assert "TERM" in [signal[1] for signal in engines.signals]


def test_a_process_whose_stack_py_spy_has_read_is_not_aborted(engines, monkeypatch):
    monkeypatch.setattr(container_watch, "parse_py_spy", lambda pid, text: Stack(pid, (Thread("main", ()),)))
    engines.caught = "20"
    engines.watch.note([entered()])
    assert [stack.pid for stack in engines.watch.evidence(30, may_harm=True).stacks] == [5]
    assert engines.signals == []
