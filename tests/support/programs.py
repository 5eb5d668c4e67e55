"""Hung and healthy programs, for the guard's tests and its benchmark. Runs on Python 3.8.

They are written for a stall limit of STALL seconds: a healthy one takes well over twice that.
"""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.machines import path_with

STALL, BUSY, EXIT = 2, 12, 2
CHECKOUT = Path(__file__).parents[2]

PRELUDE = """
import ctypes, itertools, os, random, socket, subprocess, sys, threading, time, uuid
def ticks(count=None, pause=0.25):
    for index in itertools.count() if count is None else range(count):
        yield index
        time.sleep(pause)
def spin(seconds):
    end = time.time() + seconds
    while time.time() < end:
        pass
"""

HUNG = {
    "deadlock": "lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "deadlock holding the GIL": """
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex); libc.pthread_mutex_lock(mutex)
    """,
    "polling for a file": "while not os.path.exists('never'): time.sleep(0.01)",
    "polling in a shell": "subprocess.run('until test -e never; do sleep 0.2; done', shell=True)",
    "a child that hangs": "subprocess.run(['sleep', '1000'])",
    "a peer that never writes": "ends = socket.socketpair(); ends[0].recv(1)",
    "spin": "spin(1000)",
    "no exit after the summary": """
        print('===== 12 passed in 3.21s =====')
        threading.Thread(target=time.sleep, args=(1000,)).start()
    """,
    "wait notice": "for i in ticks(): print(f'No available shared memory broadcast block found in {60 * i} seconds')",
    "barrier notice": "for i in ticks(): print(time.ctime(), f'Waiting in store based barrier, elapsed {i}s')",
    "resource monitor": """
        for i in ticks():
            print(time.strftime('[%H:%M:%SZ]'), f'Mem: {2 + random.random():.1f}/30.7GB ({i % 9}%) | CPU: {i % 7}%')
    """,
    "health polling": """
        for i in ticks():
            print(f'INFO: 127.0.0.1:{40000 + i} - "GET /health HTTP/1.1" 200 OK request_id={uuid.uuid4()}')
    """,
    "a heartbeat in a log file": """
        with open('train.log', 'w', buffering=1) as log:
            for i in ticks(): print(time.ctime(), 'heartbeat', file=log)
    """,
    "a bar that stands": """
        for i in ticks():
            sys.stderr.write(f'\\r 40%|####      | 4/10 [00:{i % 60:02}<00:30, {1 / (i + 1):.2f}it/s]')
    """,
}

HEALTHY = {
    "training steps": """
        for i in ticks(20): print(time.ctime(), f'step: {i} loss: {9 - i / 7:.4f} memory: 51.2GiB(64%)')
    """,
    "a bare counter": "for i in ticks(20): print(i)",
    "test dots": "for i in ticks(20): print('.', end='')",
    "a bar": "for i in ticks(20): sys.stderr.write(f'\\r{5 * i}%|{\"#\" * i:20}| {i}/20 [00:{i:02}<00:09]')",
    "prints behind a pipe": """
        counter = 'import time\\nfor i in range(20): print(i); time.sleep(0.25)'
        subprocess.run(f'{sys.executable} -c "{counter}" | tail -1', shell=True)
    """,
    "a log file": """
        counter = 'import time\\nfor i in range(20): print(i); time.sleep(0.25)'
        subprocess.run(f'{sys.executable} -c "{counter}" > train.log', shell=True)
    """,
    "a file that is opened for each row": """
        for i in ticks(20):
            with open('metrics.csv', 'a') as file: file.write(f'{i},0.5\\n')
    """,
    "the heartbeat file": "for i in ticks(20): os.utime(os.environ.get('CI_MATRIX_HEARTBEAT', '.'))",
    "a silent computation": "spin(5)",
    "a silent compile": """
        end = time.time() + 5
        while time.time() < end: subprocess.run(['sh', '-c', 'i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done'])
    """,
    "a silent download to disk": """
        with open('weights', 'wb', buffering=0) as file:
            for i in ticks(50, 0.1): file.write(bytes(60000))
    """,
    "a silent download to memory": """
        server = socket.create_server(('127.0.0.1', 0))
        client, peer = socket.create_connection(server.getsockname()), server.accept()[0]
        for i in ticks(50, 0.1): peer.send(bytes(9000)); client.recv(99999)
    """,
    "new work after a summary": """
        print('===== 12 passed in 3.21s =====')
        for i in ticks(20): print('building page', i)
    """,
    "silent work after a summary": "print('===== 12 passed in 3.21s ====='); spin(5)",
    "steps among a flood of warnings": """
        noise = 'UserWarning: this is deprecated\\n' * 3000
        for i in ticks(20): sys.stdout.write(f'{noise}step {i}\\n{noise}')
    """,
}


class Guarded(NamedTuple):
    code: int
    out: str
    err: str
    seconds: float


def python(folder, body, name="program.py"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(PRELUDE + textwrap.dedent(body))
    return [sys.executable, str(folder / name)]


def guard_command(command, *flags):
    limits = ["--stall-timeout", f"{STALL}s", "--busy-timeout", f"{BUSY}s", "--exit-timeout", f"{EXIT}s"]
    return [sys.executable, "-m", "ci_matrix.agent", "guard", *limits, "--evidence", "evidence", *flags, "--", *command]


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))}
    path = f"{os.environ['PATH']}:{CHECKOUT}/.venv/bin"  # py-spy is there, whichever Python runs the tests
    return {**inherited, "PATH": path, "PYTHONPATH": str(CHECKOUT), **extra}


def guarded(folder, command, *flags, env=None, stdin=""):
    began = time.monotonic()
    done = subprocess.run(
        guard_command(command, *flags),
        cwd=folder,
        env=environment(**(env or {})),
        input=stdin,
        capture_output=True,
        errors="replace",
        timeout=200,
    )
    return Guarded(done.returncode, done.stdout, done.stderr, time.monotonic() - began)


def without_py_spy(folder):
    """An environment in which py-spy is refused, as it is in a container with no SYS_PTRACE."""
    return {"PATH": path_with(folder, {"py-spy": "#!/bin/sh\necho Permission denied; exit 1\n"})}


def evidence_text(folder):
    return "\n".join(
        path.read_text(errors="replace") for path in sorted(folder.glob("evidence/**/*")) if path.is_file()
    )
