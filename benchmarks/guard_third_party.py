"""The guard beside a no-output timer, on programs that other people wrote.

Tests: the three packages of the development environment that ship the most test files, and of each the three
subpackages with the most. Tools: a well-known one or two for each thing that a job does besides testing.
Their output takes each of ROUTES in turn. Each runs once as it is, and once more to be frozen beside a monitor.
"""

import contextlib
import http.server
import io
import itertools
import os
import select
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import CI_MATRIX, figure, finish, require

STALL, BUSY, EXIT = 4, 16, 2  # the default ratio of stall to busy
HEALTHY_SECONDS, FROZEN_AT, GIVE_UP = 30, 6, 6 + BUSY + 20
ROUTES = ("", "> job.log 2>&1", "2>&1 | tail -n 20", "2>&1 | tee job.log", "2>&1 | grep -v Warning")
MONITORS = ("vmstat 1", "top -b -d 1", "free -m -s 1", "vmstat 1 > monitor.log")
PYTHON = shlex.quote(sys.executable)
LIBRARY, PACKAGES = sysconfig.get_path("stdlib"), Path(sysconfig.get_path("purelib"))
WHEEL = "weights-1.0-py3-none-any.whl"
TRAINER = """import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
lightning.Trainer(accelerator="cpu", max_epochs=10_000).fit(BoringModel())"""

require("lightning", "benchmarks")


class SlowMirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        wheel = io.BytesIO()
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("weights.bin", os.urandom(20_000_000))
        self.send_response(200)
        self.send_header("Content-Length", str(wheel.tell()))
        self.end_headers()
        wheel.seek(0)
        with contextlib.suppress(OSError):
            while self.wfile.write(wheel.read(50_000)):
                time.sleep(0.1)

    def log_message(self, *arguments):
        pass


def suites():
    files = [path.relative_to(PACKAGES).parts for path in sorted(PACKAGES.glob("*/*/**/test_*.py"))]
    for package, _ in Counter(parts[0] for parts in files).most_common(3):
        largest = Counter(parts[1] for parts in files if parts[0] == package).most_common(3)
        for (name, _), flags in zip(largest, ("-q", "-v", "-p xdist -n 2"), strict=False):
            yield f"{package}.{name}", f"{PYTHON} -m pytest -p no:cacheprovider {flags} --pyargs {package}.{name}"


def tools(mirror):
    return {
        "pip download": f"{PYTHON} -m pip download --isolated --no-index --no-cache-dir --no-deps {mirror}/{WHEEL}",
        "curl": f"curl --noproxy '*' -sSO {mirror}/{WHEEL}",
        "wget": f"wget --no-proxy {mirror}/{WHEEL}",
        "Lightning": f"{PYTHON} -c {shlex.quote(TRAINER)}",
        "compileall": f"{PYTHON} -X pycache_prefix=$PWD/cache -m compileall -f {PACKAGES}",
        "mypy": f"{PYTHON} -m mypy -p torch",
        "tar and xz": f"tar -cJf library.tar.xz {LIBRARY}",
        "zstd": f"zstd -19 -r --output-dir-mirror packed {PACKAGES}/torch",
        "openssl speed": "openssl speed -seconds 1",
        "sqlite3": "sqlite3 :memory: 'with recursive n(i) as (select 1 union all select i + 1 from n) "
        "select i from n where i % 5000 = 0'",
    }.items()


def attempt(command, route, monitor=None):
    """Says whether the guard stopped it, whether a no-output timer would have, how long it ran, and if it froze."""
    script = f"{monitor or 'true'} &\nsh -c {shlex.quote(f'echo $$ > pid; exec {command}')} {route}"
    limits = f"--stall-timeout {STALL}s --busy-timeout {BUSY}s --exit-timeout {EXIT}s --evidence evidence".split()
    environ = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": environ}
    guarded = [*CI_MATRIX, "guard", *limits, "--", "bash", "-c", script]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        subprocess.Popen(guarded, cwd=folder, start_new_session=True, **options) as guard,
    ):
        pid, said, silence, was_frozen = Path(folder, "pid"), b"", 0, False
        while not pid.exists():
            time.sleep(0.05)
        began = heard = time.monotonic()
        while guard.poll() is None and time.monotonic() < began + (GIVE_UP if monitor else HEALTHY_SECONDS):
            if monitor and time.monotonic() > began + FROZEN_AT:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid.read_text()), signal.SIGSTOP)
                    was_frozen = True
            data = os.read(guard.stdout.fileno(), 1 << 20) if select.select([guard.stdout], [], [], 0.1)[0] else b""
            said, silence = (said + data)[-20_000:], max(silence, time.monotonic() - heard)
            heard = time.monotonic() if data.strip() and b"ci-matrix guard: " not in data else heard
        with contextlib.suppress(ProcessLookupError):
            os.killpg(guard.pid, signal.SIGKILL)
    reason = said.partition(b"ci-matrix guard: hung: ")[2].partition(b"\n")[0].decode()
    return reason, silence >= STALL, time.monotonic() - began, was_frozen


def judge(name, command, route, monitor):
    reason, timer_kills, seconds, _ = attempt(command, route)
    if seconds < 2 * FROZEN_AT and not reason:
        print(f"{name}: left out, since it ended after {seconds:.0f} s", flush=True)
        return None
    hang, timer_stops, _, was_frozen = attempt(command, route, monitor)
    if not (was_frozen or reason or hang):  # a second run finds its caches warm
        print(f"{name}: left out, since it ended before it could be frozen", flush=True)
        return None
    print(f"{name} {route}: {reason or 'spared'}; frozen beside `{monitor}`: {hang or 'missed'}", flush=True)
    return bool(reason), timer_kills, not hang, not timer_stops


with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowMirror) as server, ThreadPoolExecutor(2) as pool:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    programs = [*suites(), *tools(f"http://127.0.0.1:{server.server_port}")]
    plan = [(*program, *how) for program, *how in zip(programs, itertools.cycle(ROUTES), itertools.cycle(MONITORS))]
    plan = [each for each in plan if each[0] in sys.argv[1:] or not sys.argv[1:]]
    results = list(filter(None, pool.map(lambda each: judge(*each), plan)))
    server.shutdown()
killed, timer_killed, missed, timer_missed = map(sum, zip(*results, strict=True))
figure(f"guard: healthy runs killed, of {len(results)}", killed, 0)
figure(f"guard: hangs missed, of {len(results)}", missed, 0)
figure(f"no-output timer: healthy runs killed, of {len(results)}", timer_killed)
figure(f"no-output timer: hangs missed, of {len(results)}", timer_missed)
finish()
