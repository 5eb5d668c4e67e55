"""What the guard costs: on a flood beside `| cat`, on one endless line, and beside 64 processes."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import CI_MATRIX, best, figure, finish

GUARD = [*CI_MATRIX, "guard", "--"]
LINES = "for i in range(2_000_000): print(f'step {i} loss 7.5341 tokens 7282')"
ENDLESS = "import sys\nfor i in range(2_000_000): sys.stdout.write(f'step {i} loss 7.5341 tokens 7282')"
SECONDS = 40
HOLDER = """
files = [open(f"shard-{index}", "ab", buffering=0) for index in range(1000)]
while time.time() < end:
    files[os.getpid() % 1000].write(b"rank %d at %f\\n" % (os.getpid(), time.time()))
    time.sleep(1)
"""
WRITER = """
block, file = {block}, open(f"out-{{os.getpid()}}", "wb", buffering=0)
while time.time() < end:
    if file.tell() > 8 << 20:
        file.truncate(file.seek(0))
    file.write(block)
    time.sleep(1)
"""


def beside_cat(what, program, target, unbuffered):
    env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    floor = best(3, "sh", "-c", '"$@" | cat', "sh", sys.executable, "-c", program, env=env)
    guard = best(3, *GUARD, sys.executable, "-c", program, env=env)
    figure(
        f"{what}, times `| cat`", guard.seconds / floor.seconds, target, f"{guard.seconds:.2f} s, {floor.seconds:.2f} s"
    )
    figure(f"{what}, MB", guard.megabytes, 40)


beside_cat("two million lines, unbuffered", LINES, 1.3, "1")
beside_cat("two million lines, buffered", LINES, 1.3, "")
beside_cat("one endless line", ENDLESS, 1.3, "1")


def cpu_seconds(pid):
    """Counts threads that have ended too, since each sample runs in one of its own."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:17])) / os.sysconf("SC_CLK_TCK")


def beside_64(what, body):
    program = f"import os, time\nany(os.fork() == 0 for _ in range(63))\nend = time.time() + {SECONDS + 10}\n{body}"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*GUARD, sys.executable, "-c", program], cwd=folder) as guard,
    ):
        time.sleep(4)
        before = cpu_seconds(guard.pid)
        time.sleep(SECONDS)
        figure(f"beside 64 processes that {what}, % of a core", (cpu_seconds(guard.pid) - before) / SECONDS * 100, 1)
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{guard.pid}/status").read_text())
        figure(f"beside 64 processes that {what}, MB", int(peak[1]) / 1000, 40)


beside_64("are quiet", "time.sleep(end - time.time())")
beside_64("each hold 1,000 files", HOLDER)
beside_64("write gigabytes of checkpoints", WRITER.format(block="os.urandom(1 << 20)"))
beside_64(
    "write gigabytes of logs", WRITER.format(block="b''.join(b'step %d loss 7.53\\n' % i for i in range(50_000))")
)
finish()
