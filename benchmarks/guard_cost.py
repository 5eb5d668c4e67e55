"""What the guard costs: on a flood beside `| cat`, on one endless line, and beside a quiet command."""

import os
import subprocess
import sys
import time
from pathlib import Path

from measuring import CI_MATRIX, best, figure, finish

GUARD = [*CI_MATRIX, "guard", "--"]
LINES = "for i in range(2_000_000): print(f'step {i} loss 7.5341 tokens 7282')"
ENDLESS = "import sys\nfor i in range(2_000_000): sys.stdout.write(f'step {i} loss 7.5341 tokens 7282')"


def beside_cat(what, program, target, unbuffered):
    env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    floor = best(3, "sh", "-c", '"$@" | cat', "sh", sys.executable, "-c", program, env=env)
    guard = best(3, *GUARD, sys.executable, "-c", program, env=env)
    figure(
        f"{what}, times `| cat`", guard.seconds / floor.seconds, target, f"{guard.seconds:.2f} s, {floor.seconds:.2f} s"
    )
    figure(f"{what}, MB", guard.megabytes, 40)
    return guard, floor


unbuffered, _ = beside_cat("two million lines, unbuffered", LINES, 1.3, "1")
_, buffered = beside_cat("two million lines, buffered", LINES, 1.3, "")
beside_cat("one endless line", ENDLESS, 1.3, "1")
figure("the guard's unbuffered Python, times a buffered one under `| cat`", unbuffered.seconds / buffered.seconds)


def cpu_seconds(pid):
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


with subprocess.Popen([*GUARD, "sh", "-c", "for i in $(seq 63); do sleep 65 & done; wait"]) as quiet:
    time.sleep(2)
    before = cpu_seconds(quiet.pid)
    time.sleep(60)
    figure("beside 64 quiet processes, % of a core", (cpu_seconds(quiet.pid) - before) / 60 * 100, 1)
finish()
