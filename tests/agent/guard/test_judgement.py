"""The pure parts, with made-up clocks: hours cost nothing here."""

import pytest

from ci_matrix.agent.guard.activity import Process, Sample
from ci_matrix.agent.guard.hang import survivor_findings
from ci_matrix.agent.guard.judge import Judge
from ci_matrix.agent.guard.limits import Limits, resolve_limits
from ci_matrix.agent.guard.progress import Progress
from ci_matrix.agent.guard.stacks import Frame, Stack, Thread, group, name_group
from ci_matrix.agent.guard.stop import stop_all
from ci_matrix.core.durations import OFF

IN_A_COLLECTIVE = (
    Frame("/site-packages/torch/distributed/distributed_c10d.py", 9, "all_reduce"),
    Frame("t.py", 5, "main"),
)
IN_A_KERNEL = (Frame("/site-packages/torch/cuda/__init__.py", 9, "synchronize"), Frame("t.py", 3, "main"))


def stopped_after(process_at, limits=None, frames=None):
    judge, now = Judge(limits or Limits(), 0), 0
    while now < 6 * 3600:
        now += judge.interval
        judge.saw_sample(Sample(now, process_at(now)))
        if frames and judge.wants_stacks(now):
            judge.saw_stacks(now, {1: Stack(1, (Thread("MainThread", frames, True),))})
        stop = judge.verdict(now)
        if stop:
            return stop.limit, round(now / 60)
    return None


@pytest.mark.parametrize(
    ("process_at", "frames", "expected"),
    [
        (lambda now: [Process(1)], None, ("stall-timeout", 15)),
        (lambda now: [Process(1, cpu=0.01 * now)], None, ("stall-timeout", 15)),
        (
            lambda now: [Process(1, children_cpu=0.18 * now, children_faults=int(now), read=int(6e6 * now))],
            None,
            ("stall-timeout", 15),
        ),
        (lambda now: [Process(1, cpu=now)], None, ("busy-timeout", 60)),
        (lambda now: [Process(1, cpu=now)], IN_A_COLLECTIVE, ("stall-timeout", 16)),
        (lambda now: [Process(1, cpu=now)], IN_A_KERNEL, ("busy-timeout", 60)),
        (lambda now: [Process(1, written=int(655e3 * now))], None, ("busy-timeout", 60)),
        (lambda now: [Process(1, name="docker")], None, ("busy-timeout", 60)),
        (lambda now: None, None, ("busy-timeout", 60)),
    ],
)
def test_the_default_limits(process_at, frames, expected):
    assert stopped_after(process_at, frames=frames) == expected


def test_limits_that_are_off_never_fire():
    assert stopped_after(lambda now: [Process(1)], Limits(OFF, OFF, OFF)) is None


def test_a_flag_wins_over_the_step_which_wins_over_the_job():
    job = {"stall-timeout": "1m", "exit-timeout": "1m", "timeout": "9h"}
    limits = resolve_limits(
        {"exit-timeout": "3s"}, {"CI_MATRIX_STALL_TIMEOUT": "2m", "CI_MATRIX_EXIT_TIMEOUT": "2s"}, job, 3600
    )
    assert limits[:4] == (120, 480, 3, 3420)


def news_at_the_end(line_of):
    progress = Progress()
    return sum([progress.read(1, [line_of(index)]) for index in range(1, 60)][-20:])


@pytest.mark.parametrize(
    "template",
    [
        "Epoch 3, iter {i}/900, lr 1e-4\n",
        "tests/test_a.py::test_b[{i}] PASSED [ 10%]\n",
        "[{i}/4000] Building CUDA object a.cu.o\n",
        "Loading safetensors checkpoint shards: {i}% Completed | {i}/100 [00:{i:02}<00:10]\n",
        "Downloading: {i}.5MB / 900MB\r",
        '{{"time": "2026-01-01T00:00:{i:02}", "step": {i}, "gpu_util": 99}}\n',
        "processed {i} requests\n",
        "#",
    ],
)
def test_what_is_progress(template):
    assert news_at_the_end(lambda i: template.format(i=i)) == 20


@pytest.mark.parametrize(
    "template",
    [
        "[12:16:{i:02}Z] Mem: 2.{i}/30.7GB (8%) | CPU: {i}%\n",
        "INFO 03-01 00:10:{i:02} [shm_broadcast.py:466] "
        "No available shared memory broadcast block found in 60 seconds.\n",
        "Waiting for the server... attempt {i}\n",
        "Still running after {i} seconds\n",
        "2026-01-01 00:00:{i:02},123 HTTP Request: GET http://localhost:8000/v1/jobs/7 200 OK\n",
        "\r 40%|####      | 4/10 [01:{i:02}<00:30,  {i}.00s/it]",
        "Avg prompt throughput: 0.0 tokens/s, Running: 1 reqs, GPU KV cache usage: 0.{i}%\n",
    ],
)
def test_what_is_not_progress(template):
    assert news_at_the_end(lambda i: template.format(i=i)) == 0


def test_the_rank_that_is_not_waiting_comes_first():
    stacks = [
        Stack(10 + rank, (Thread("MainThread", IN_A_KERNEL if rank == 2 else IN_A_COLLECTIVE),), rank)
        for rank in range(6)
    ]
    assert list(map(name_group, group(stacks))) == ["rank 2", "ranks 0, 1, 3-5"]


def test_a_process_that_will_not_die_is_a_fault_and_is_not_waited_for():
    stuck = Process(2**22 + 1, name="python", state="D")  # above any real pid
    (finding,) = survivor_findings(stop_all(lambda: [stuck], lambda seconds: None, grace=0, patience=0.05))
    assert finding.verdict == "runner-fault" and "state D" in finding.message
