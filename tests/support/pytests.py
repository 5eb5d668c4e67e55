"""Suites that go wrong in each way, and real pytest under `guard --resume-tests`. Runs on Python 3.8."""

import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from tests.support.programs import environment, guard_command

# Its fixture notes each test that starts, and stands in for a device whose context can be lost.
PRELUDE = """\
import ctypes, os, pathlib, signal, subprocess, sys, threading, time
import pytest

ILLEGAL = "CUDA error: an illegal memory access was encountered"
device = {"is_poisoned": False}

@pytest.fixture(autouse=True)
def use_the_device(request):
    with open("ran", "a") as file:
        print(request.node.name, file=file)
    if device["is_poisoned"]:
        raise RuntimeError(ILLEGAL)

def wait_in_native_code():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)  # which holds the GIL
    libc.pthread_mutex_lock(mutex); libc.pthread_mutex_lock(mutex)

def launch_a_bad_kernel():
    device["is_poisoned"] = True
    raise RuntimeError(ILLEGAL)
"""

TROUBLES = {
    "hang in Python": "threading.Event().wait()",
    "hang in native code": "wait_in_native_code()",
    "hang in a child": "subprocess.run([sys.executable, '-c', 'import time\\ndef serve(): time.sleep(999)\\nserve()'])",
    "segmentation fault": "ctypes.string_at(0)",
    "abort": "os.abort()",
    "SIGKILL": "os.kill(os.getpid(), signal.SIGKILL)",
    "poisoned device": "launch_a_bad_kernel()",
}
HANG, CRASH, POISON = TROUBLES["hang in native code"], TROUBLES["segmentation fault"], TROUBLES["poisoned device"]
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--junitxml=junit.xml"]


def write_suite(folder, *bodies, before="", name="test_it.py"):
    """Writes the tests test_0, test_1 and so on."""
    tests = (f"def test_{number}():\n    {body}\n" for number, body in enumerate(bodies))
    (folder / name).write_text("\n".join([PRELUDE, textwrap.dedent(before), *tests]))


def outcomes_in(junit):
    """Lists each test's name with `passed`, or with the tags of what went wrong."""
    cases = ElementTree.parse(junit).iter("testcase")
    tags = ("failure", "error", "skipped")
    return [(case.get("name"), "+".join(each.tag for each in case if each.tag in tags) or "passed") for case in cases]


class PytestRun(NamedTuple):
    folder: Path
    code: int
    out: str
    err: str

    @property
    def outcomes(self):
        """The outcomes in the JUnit file, by the tests' names. No test may be there twice."""
        listed = outcomes_in(self.folder / "junit.xml")
        assert len(dict(listed)) == len(listed), listed
        return [outcome for _, outcome in sorted(listed)]

    @property
    def ran(self):
        return sorted((self.folder / "ran").read_text().split())

    @property
    def summary(self):
        return self.out.splitlines()[-1].strip("= ").rpartition(" in ")[0]

    def failure(self, name):
        (detail, *_) = ElementTree.parse(self.folder / "junit.xml").find(f".//testcase[@name='{name}']")
        return f"{detail.get('message')}\n{detail.text}"


def start(folder, command, *flags, env=None, resumes=True):
    """Starts a command under the guard. It has no PYTHONPATH, and only the plug-ins that it names."""
    guard = guard_command(command, *(["--resume-tests"] if resumes else []), *flags)
    checkout = environment()["PYTHONPATH"]
    guard[1:3] = [
        "-c",
        f"import sys; sys.path.insert(0, {checkout!r}); from ci_matrix.agent.__main__ import run; run()",
    ]
    variables = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    variables.update({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200", **(env or {})})
    pipe = subprocess.PIPE
    return subprocess.Popen(guard, cwd=folder, env=variables, stdout=pipe, stderr=pipe, errors="replace")


def finish(folder, process):
    try:
        out, err = process.communicate(timeout=200)
    finally:
        process.kill()
    print(out, err)  # for a test that fails
    return PytestRun(folder, process.returncode, out, err)


def run(folder, command, *flags, **options):
    return finish(folder, start(folder, command, *flags, **options))


def run_pytest(folder, *arguments, flags=(), **options):
    return run(folder, [*PYTEST, *arguments], *flags, **options)
