"""What the benchmarks share. Each prints its figures, and exits 1 if one misses its target."""

import compileall
import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[1]
CI_MATRIX = [sys.executable, "-m", "ci_matrix"]

sys.path.insert(0, str(CHECKOUT))  # for tests.support
compileall.compile_dir(CHECKOUT / "ci_matrix", quiet=2)  # as pip does on install
_missed = []


class Run(NamedTuple):
    code: int
    seconds: float
    cpu: float
    megabytes: float


def require(module, extra):
    if not importlib.util.find_spec(module):
        install = f"{sys.executable} -m pip install --editable '.[{extra}]'"
        print(f"This benchmark needs {module}, from the extra `{extra}`. In the checkout: {install}", file=sys.stderr)
        sys.exit(2)


def run(*command, stdout=subprocess.DEVNULL, **options):
    began = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=stdout, **options)
    peak = 0
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        # The kernel's own count for a child starts from the size of this process.
        status = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = int(status[1]) if status else peak
        time.sleep(min(0.02, 0.001 + (time.perf_counter() - began) / 100))
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    return Run(child.returncode, time.perf_counter() - began, ended[2].ru_utime + ended[2].ru_stime, peak / 1000)


def best(times, *command, **options):
    return min((run(*command, **options) for _ in range(times)), key=lambda each: each.seconds)


def figure(what, value, target=None, detail=""):
    is_missed = target is not None and value > target
    _missed.extend([what] * is_missed)
    limit = "" if target is None else f"{'MISSES' if is_missed else 'within'} {target:g}"
    print(f"{what:<68}{value:>9.3g}  {limit:<12}{detail}", flush=True)


def finish():
    sys.exit(int(bool(_missed)))
