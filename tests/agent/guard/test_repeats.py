"""Which lines say something new. In a template, `i` climbs, `r` wobbles, `c` runs in rounds and `id` is random."""

import random
import uuid

import pytest

from ci_matrix.agent.guard.progress import RecentMap, Repeats, shorten


def new_among_the_last_twenty(template, header=""):
    repeats, noise = Repeats(), random.Random(1)
    for line in header.splitlines():
        repeats.is_new(line)
    values = (
        {"i": i, "r": noise.randint(10, 99), "c": i % 10 + 1, "id": uuid.UUID(int=noise.getrandbits(128))}
        for i in range(1, 60)
    )
    return sum([repeats.is_new(template.format(**each)) for each in values][-20:])


@pytest.mark.parametrize(
    "template",
    [
        "Epoch 3, iter {i}/900, lr 1e-4",
        "tests/test_a.py::test_b PASSED [ 10%]",
        "[{i}/4000] Building CUDA object a.cu.o",
        "Loading safetensors checkpoint shards: {i}% Completed | {i}/100 [00:{i:02}<00:10]",
        "Downloading: {i}.5MB / 900MB",
        "received {i} MB",
        '{{"time": "2026-01-01T00:00:{i:02}", "step": {i}, "gpu_util": 99}}',
        "processed {i} requests",
        "loss: 0.{i}{r}",
        "{i}",
        "2026-01-01 00:00:{i:02},{i},0.5",
        # No word erases a number that climbs toward a total.
        "retrying flaky test {i}/400",
        "retry {i}/400",
        "attempt {i} of 400",
        "heartbeat: {i} out of 400",
        "still waiting ({i}%)",
        "health check {i}/400 on GPU 0",
        "GPU memory test: {i}%",
        "free {i}/400",
        "Tasks: 400 total, 1 running, {i} done",
        "/dev/sda1  1.8T  {r}G  {r}G  {c}% /data shard {i}",
        "Mem:   24102   {r}   22519 after building target {i}",
        "Total: 400 {i} 0",
        "built target {i} at 8.{r} 3.49 3.01 4/162 28{r}",
        "step {i}/100 load average 0.5",
        "warm up batch {i}, load average: 0.{r}, 0.{r}, 0.10",
        "compiled kernel_{i}, load average 0.{r}",
        "shard {i}/400: 10:00:{i:02} up 3 days,  1 user,  load average: 0.{r}, 0.{r}, 0.10",
        "disk: {i}.0/80 GB",
        "Filling GPU memory {i} GB of 80 GB at 64C",
        "request id={i}/400",
        "elapsed: {i}/400",
        "GPU0 {i}%|###   | 64C",
        # Another case each time.
        "attention[seq={i}]  0.{r} ms",
        "test_timeout[{i}s] 0.{r} s",
        "seq={i} 0.{r} ms",
        "threads={i}: {r} ms",
        "batch_size={i} peak GPU memory {r} MiB",
        "GPU copy of {i} MB",
        "Waiting for shard {i}",
        "retrying test_case_{i}",
        "finished request id={i}",
        "waiting for {i} more files",
        "mem 3 GB, accuracy {r}.{i}%",
        "GPU 0 copied {i} MB at 1 GB/s",
        "step time: 0.{i}{r} s",
        "throughput {i}{r} tokens/s",
        "Attempt {i}: passed",
        "Testing commit {id.hex} ... ok",
        "run {id} PASS",
        "GPU buffer of {r}{i} MB verified",
        "Processed data/20{i:02}-03-01.parquet",
        "wrote /cache/{id.hex}.cubin",
        "wrote /cache/{id.hex}/kernel",
        "Copying blob sha256:{id.hex}",
        "consumed tokens: 17000000{i:02}",
        "{i}000 bytes ({i} MB, {i} MiB) copied, {i} s, 105 MB/s",
    ],
)
def test_what_is_new(template):
    assert new_among_the_last_twenty(template) == 20


@pytest.mark.parametrize(
    "template",
    [
        "",
        "[12:16:{i:02}Z] Mem: 2.{r}/30.7GB ({c}%) | CPU: {r}%",
        "Mem: 2.{r}/30.7GB",
        "GPU0 {r}% | {r}C | 30{i:02}MiB",
        "{r}% | {r}00MiB",
        "rss={i}MB threads: {r}",
        "cpu {r}.{c} mem {r}.{i}",
        "busy {r}.{i}% CPU",
        '{{"ts": 17600000{i:02}.5, "gpu_util": {r}, "mem_used_mb": {i}}}',
        "INFO 03-01 00:10:{i:02} [shm.py:466] No available shared memory broadcast block found in 60 seconds.",
        "Waiting for the server... attempt {i}",
        "Waiting for the server... {i}",
        "Waiting for the server ({i})",
        "Waiting for workers: 3/4 ready after {i}s",
        "heartbeat {i}",
        "heartbeat seq={i} latency={r}ms",
        "[{i}] still alive",
        "Still running after {i} seconds",
        "lease renewed, elapsed={i}.{r}",
        "2026-01-01 00:00:{i:02},123 HTTP Request: GET http://localhost:8000/v1/jobs/7 200 OK",
        'INFO: 127.0.0.1:400{i:02} - "GET /health?t={i} HTTP/1.1" 200 OK request_id={id}',
        "checked the queue as {id.hex}, pid {i}",
        " 40%|####      | 4/10 [01:{i:02}<00:30,  {i}.00s/it]",
        "17it [01:{i:02},  {i}.00s/it]",
        "Avg prompt throughput: 0.0 tokens/s, Running: 1 reqs, GPU KV cache usage: 0.{r}%",
        " 10:00:{i:02} up 3 days,  1 user,  load average: 0.{r}, 0.{i}, 0.10",
        " 10:00:{i:02} up {i} min,  load average: 0.{r}, 0.{i}, 0.10",
        "[host] 10:00:{i:02} up  2:{i:02},  {c} users,  load average: 0,{r}, 0,{i}, 0,10",
        "load average: 0.{r}, 0.{i}, 0.10",
        "step 7/100 load average 0.{r}",
        "8.{r} 3.49 3.01 {c}/162 28{i:03}",
        "[mon] Mem:           24102        1{r}       225{i:02}           0         542       23060",
        "Total:         24102        1{r}       225{i:02}",
        "Low:            23Gi       1.{r}Gi        {i}Gi",
        "top - 10:00:{i:02} up 3 days,  2:{i:02},  1 user,  load average: 0.{r}, 0.{i}, 0.10",
        "Tasks: {i} total, {c} running, {r} sleep, 0 d-sleep, {c} stopped, 0 zombie",
        "%Cpu(s): {r}.0 us,  {i}.0 sy,  0.0 ni",
        "MiB Mem :  24102.0 total,  225{r}.1 free,   1{i}.4 used",
        "GPU 0 peak {r} MB",
        "health probe {i} passed",
        "00:00:{i:02} self-check passed",
        "passed: 40%|####      | 4/10 [01:{i:02}<00:30,  {i}.00s/it]",
        "20{i:02}-01-01 00:00:00 lease renewed",
        "ts: 17000000{i:02} lease renewed",
        "/dev/sda1  1.8T  {r}G  {i}G  {c}% /data",
        "Tasks: {i} total,   {c} running, {r} sleeping",
        "still waiting, last poll took 0.{i} s",
        "64 bytes from 127.0.0.1: icmp_seq={i} ttl=64 time=0.0{r} ms",
    ],
)
def test_what_is_a_repeat(template):
    assert new_among_the_last_twenty(template) == 0


@pytest.mark.parametrize("template", ["{c}/10", "step {c}", "{c}0%|## | {c}/10 [00:{i:02}]", "GPU memory test {c}0%"])
def test_a_later_round_counts_although_its_lines_are_known(template):
    assert new_among_the_last_twenty(template) >= 16


@pytest.mark.parametrize(("lines", "is_new"), [(["0/1", "1/1"], True), (["4/50", "7/50"], False), (["9/9"], False)])
def test_bars_that_finish_are_new_and_bars_that_stand_are_not(lines, is_new):
    repeats = Repeats()
    assert any([repeats.is_new(line) for line in lines * 9][-4:]) == is_new


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("# gpu pwr gtemp sm", "0 {r} {i} {r}", 0),
        ("time,gpu_util,mem_used", "{i},{r},{r}", 0),
        ("step,gpu_util,mem_used", "{i},{r},{r}", 20),
        ("# gpu pwr gtemp sm", "0 - x n{i}", 0),
        ("time,gpu_util", "{i},{r}", 0),
        ("memory", "{i}", 20),
        ("gpu0_mem,gpu1_mem", "{i},{r}", 20),
        ("time,gpu_util,mem_used", "time,gpu_util,mem_used", 0),
        ("time,date,device", "{i},{r},{r}", 20),
        ("time,gpu_util,mem_used", "{i},{r}", 20),
        ("time,gpu_util,mem_used", "{i}/900 {r} {r}", 20),
        ("time,gpu_util,mem_used", "built target {i}", 20),
    ],
)
def test_rows_are_readings_only_under_a_monitors_header(header, row, expected):
    assert new_among_the_last_twenty(row, header) == expected


@pytest.mark.parametrize(
    ("below", "row", "expected"),
    [
        ("3 MiB, 81559 MiB", "trial {i}", 20),
        ("3 MiB, 81559 MiB", "{i} 0.{r}", 20),
        ("3, 81559", "trial {i}", 20),
        ("3, 81559", "{i}, 81559", 0),
        ("MiB, MiB", "{i}, 81559", 0),
        ("3, 81559", "{i}/900 0.{r}", 20),
        ("1/900 0.5", "{i} 0.{r}", 20),
    ],
)
def test_a_header_speaks_only_for_rows_like_its_first(below, row, expected):
    assert new_among_the_last_twenty(row, f"memory.used [MiB], memory.total [MiB]\n{below}") == expected


def test_a_row_of_top_is_one_whatever_its_user_and_priority():
    table = "PID USER PR NI VIRT RES SHR S %CPU %MEM TIME+ COMMAND\n1 root 20 0 9 9 9 S 0.0 0.1 0:01.00 init"
    assert new_among_the_last_twenty("{i} 1001 rt -10 2.4g {r} 9 R {r}.0 0.4 0:02.41 python", table) == 0


@pytest.mark.parametrize(("line", "is_new"), [("loading", True), ("still alive", False)])
def test_a_known_phase_is_new_again_for_the_next_model(line, is_new):
    repeats = Repeats()
    assert [repeats.is_new(each) for each in ("bert", line, "llama", line, line)] == [True, True, True, is_new, False]


@pytest.mark.parametrize("notice", ["still waiting for {}", "{} rss=9MB", "Tasks: 9 total, 1 running, 8 sleeping, {}"])
def test_a_notice_does_not_make_known_lines_new_again(notice):
    repeats = Repeats()
    assert [repeats.is_new(each) for each in ("tick", notice.format("a"), "tick", " ")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("shares", "is_new"),
    [
        ((10, 50, 90, 25, 30), True),  # the next round of the work
        ((50, 90, 25, 30), False),
        ((10, 50, 89, 25, 30), False),
        ((10, 50, 90, 26, 30), False),
        ((50, 40, 60, 95, 5, 30), False),
    ],
)
def test_a_share_among_readings_is_work_only_while_it_has_never_wobbled(shares, is_new):
    repeats = Repeats()
    assert [repeats.is_new(f"GPU0 {share}% | 64C") for share in shares][-1] == is_new


def test_a_size_climbs_across_its_units():
    repeats = Repeats()
    assert all(repeats.is_new(f"disk: {size} of 8 GB") for size in ("900 kB", "1 MB", "999 MB", "1 GB", "2", "3"))


def test_memory_is_bounded_and_keeps_what_came_last():
    recent = RecentMap()
    for key in [*range(10_000), 0, 10_000]:
        recent.put(key, True)
    assert [recent.get(key) for key in (0, 1, 2)] == [True, None, True]
    assert shorten("a" * 9000 + "z") == "a" * 1999 + "z"


def test_a_known_count_is_new_again_for_the_next_model_whatever_readings_stand_beside_it():
    repeats = Repeats()
    assert all(repeats.is_new(each) for each in ("bert", "step 1 rss=9MB", "llama", "step 1 rss=9MB"))
