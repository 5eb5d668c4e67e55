"""`explain --log` on 500 MB: memory, and time beside `grep -E` with the same phrases."""

import json
import os
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci_matrix.watchdog import messages

SIZE = 500_000_000
MEMORY_TARGET_MB = 100
RATIO_TARGET = 10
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


def run(*command):
    """Output, CPU seconds and peak megabytes."""
    child = subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "LC_ALL": "C"})
    peak = 0
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        # The kernel's own count for a child starts from the size of this process.
        status = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = int(status[1]) if status else peak
        time.sleep(0.02)
    return child.stdout.read(), ended[2].ru_utime + ended[2].ru_stime, peak / 1000


def grep_pattern():
    data = json.loads(Path(messages.__file__).with_suffix(".json").read_bytes())
    phrases = [phrase for entry in data["tools"] + data["endings"] for phrase in entry["phrases"]]
    escaped = (re.sub(r"[\\*+()]", r"\\\g<0>", phrase) for phrase in phrases)
    return "|".join(escaped).replace("...", ".*").replace("<time>", "[0-9:.]+")


def explain(path):
    out, seconds, peak = run(sys.executable, "-m", "ci_matrix", "explain", "--log", path, "--format", "json")
    assert json.loads(out)["verdict"] == "runner-fault", out
    return seconds, peak


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        write(path, job_log())
        count, floor, _ = run("grep", "-Eic", grep_pattern(), path)
        assert count == b"1\n", count
        seconds, peak = explain(path)
        write(path, b"." * 1_000_000)
        endless_seconds, endless_peak = explain(path)
    print(f"grep -Ei          {floor:5.1f} s of CPU")
    print(f"explain --log     {seconds:5.1f} s, {seconds / floor:.1f} times grep, {peak:.0f} MB")
    print(f"one endless line  {endless_seconds:5.1f} s, {endless_peak:.0f} MB")
    return int(seconds > RATIO_TARGET * floor or max(peak, endless_peak) > MEMORY_TARGET_MB)


if __name__ == "__main__":
    sys.exit(main())
