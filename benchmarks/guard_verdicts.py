"""The guard beside a no-output timer and pytest-timeout, on the same hung and healthy programs.

Each gets the stall limit as its own, and pytest-timeout also the busy limit, which no healthy program reaches.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import figure, finish

from tests.support.programs import BUSY, HEALTHY, HUNG, PRELUDE, STALL, environment, guarded, python

GIVE_UP = BUSY + 6


@contextlib.contextmanager
def started(command, folder, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, cwd=folder, env=environment(**variables), **options) as process:
        yield process
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def by_guard(folder, body):
    return guarded(folder, python(folder, body)).code == 124


def by_silence(folder, body):
    deadline = time.monotonic() + GIVE_UP
    with started(python(folder, body), folder, PYTHONUNBUFFERED="1") as process:
        while time.monotonic() < deadline:
            if not select.select([process.stdout], [], [], STALL)[0]:
                return True
            if not os.read(process.stdout.fileno(), 1 << 20):
                break
    return False


def by_pytest_timeout(seconds):
    def stops(folder, body):
        (folder / "test_it.py").write_text(f"{PRELUDE}def test_it():\n{textwrap.indent(textwrap.dedent(body), '    ')}")
        command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", f"--timeout={seconds}"]
        with started(command, folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1") as process:
            try:
                return b"Timeout" in process.communicate(timeout=GIVE_UP)[0]
            except subprocess.TimeoutExpired:
                return False

    return stops


def stopped(by, programs):
    def one(body):
        with tempfile.TemporaryDirectory() as folder:
            return by(Path(folder), body)

    with ThreadPoolExecutor(4) as pool:
        return sum(pool.map(one, programs.values()))


rivals = {
    "guard": by_guard,
    "no-output timer": by_silence,
    f"pytest-timeout at {STALL} s": by_pytest_timeout(STALL),
    f"pytest-timeout at {BUSY} s": by_pytest_timeout(BUSY),
}
for name, by in rivals.items():
    target = 0 if by is by_guard else None
    figure(f"{name}: hangs missed, of {len(HUNG)}", len(HUNG) - stopped(by, HUNG), target)
    figure(f"{name}: healthy runs killed, of {len(HEALTHY)}", stopped(by, HEALTHY), target)
finish()
