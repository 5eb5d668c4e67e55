"""`explain --log` on 500 MB: memory, and time beside `grep -E` with a fixed list of phrases."""

import json
import os
import random
import string
import tempfile
from pathlib import Path

from measuring import CI_MATRIX, figure, finish, run

SIZE = 500_000_000
# The floor keeps to these few, so that it does not rise as the lists of errors grow.
GREP_PHRASES = Path(__file__).with_name("explain_log_phrases.txt")
LAST_WORDS = b"RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
# Much of it has the messages' own words, as the log of an accelerator job does.
LINES = [
    "tests/unit/runtime/test_zero.py::TestStage{n}::test_timeout[{name}-{n}] \x1b[32mPASSED\x1b[0m [ 41%]",
    "[rank{r}]:[titan] INFO - \x1b[31mstep: {n} \x1b[32mloss: 7.{n} \x1b[36mmemory: 51.20GiB(64.7%)\x1b[39m",
    "{name}:{n}:{n} [{r}] NCCL INFO Channel 0{r}/0 : {r}[{r}] -> 1[1] via P2P/CUMEM, timeout 600 on device {r}",
    "\x1b[1;36m(Worker pid={n})\x1b[0;0m INFO Loading weights took 3.{n} s; free memory on device is 61 GiB",
    "[{n}/9000] Building CUDA object kernels/CMakeFiles/ops.dir/{name}_{n}.cu.o",
    "Epoch {r}:  41%|████      | {n}/9000 [01:12<01:40,  5.{r}it/s]",
    "UserWarning: the CUDA driver version has no entry in the table; no error was raised for operation {n}",
    "Collecting nvidia-cublas-cu12==12.{r} (from torch), which was found in {r}.{n}s",
]


def job_log():
    rng = random.Random(1)
    names = ("".join(rng.choices(string.ascii_lowercase, k=12)) for _ in range(50_000))
    lines = (rng.choice(LINES).format(name=name, n=rng.randrange(9000), r=rng.randrange(8)) for name in names)
    return "".join(f"2026-03-04T00:23:00.{rng.randrange(10**7):07}Z {line}\n" for line in lines).encode()


def write(path, block):
    with path.open("wb") as file:
        for _ in range(SIZE // len(block) + 1):
            file.write(block)
        file.write(LAST_WORDS)


def explain(path):
    with tempfile.TemporaryFile() as out:
        done = run(*CI_MATRIX, "explain", "--log", path, "--format", "json", stdout=out)
        out.seek(0)
        assert json.load(out)["verdict"] == "runner-fault"
    return done


with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as count:
    path = Path(folder, "job.log")
    write(path, job_log())
    floor = run("grep", "-Eicf", GREP_PHRASES, path, stdout=count, env={**os.environ, "LC_ALL": "C"})
    assert floor.code == 0
    done = explain(path)
    figure("a log of 500 MB, times `grep -Ei`", done.cpu / floor.cpu, 10, f"{done.cpu:.1f} s, {floor.cpu:.1f} s")
    figure("a log of 500 MB, MB", done.megabytes, 100)
    write(path, b"." * 1_000_000)
    figure("one line of 500 MB, MB", explain(path).megabytes, 100)
finish()
