"""How many tests still get their own result after each kind of trouble, beside the other cures.

A suite has 30 tests. The third fails, and the fifth has the trouble. A test counts if the JUnit file gives it the
outcome that it would have alone, which for the fifth is a failure. What has not ended after GIVE_UP seconds is killed,
as GitHub would at the job's timeout.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import CI_MATRIX, figure, finish

from tests.support.pytests import PYTEST, TROUBLES, outcomes_in, write_suite

TESTS, LIMIT, GIVE_UP = 30, 3, 25
TIMEOUT = ["-p", "pytest_timeout", f"--timeout={LIMIT}"]
CURES = {
    "resume-tests": [*CI_MATRIX, "guard", "--resume-tests", f"--stall-timeout={LIMIT}s", "--evidence=e", "--", *PYTEST],
    "pytest-timeout, signal": [*PYTEST, *TIMEOUT, "--timeout-method=signal"],
    "pytest-timeout, thread": [*PYTEST, *TIMEOUT, "--timeout-method=thread"],
    "pytest-forked": [*PYTEST, "-p", "pytest_forked", "--forked"],
    "xdist -n 1": [*PYTEST, "-p", "xdist", "-n", "1"],
    "xdist -n 1 with pytest-timeout, thread": [*PYTEST, "-p", "xdist", "-n", "1", *TIMEOUT, "--timeout-method=thread"],
}

# pytest-forked 1.7.5 fails every test on pytest 9.2.
PACKAGES = ["pytest==8.4.2", "pytest-forked==1.7.5", "pytest-timeout==2.4.0", "pytest-xdist==3.8.0"]


def right_results(command, trouble):
    bodies = ["pass"] * TESTS
    bodies[2], bodies[4] = "assert 1 == 2", trouble
    with tempfile.TemporaryDirectory() as name:
        folder, nowhere = Path(name), subprocess.DEVNULL
        write_suite(folder, *bodies)
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": packages.name}
        run = subprocess.Popen(command, cwd=folder, env=env, stdout=nowhere, stderr=nowhere, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(GIVE_UP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        outcomes = dict(outcomes_in(folder / "junit.xml")) if (folder / "junit.xml").exists() else {}
    right = [("passed",) if body == "pass" else ("failure", "error") for body in bodies]
    return sum(outcomes.get(f"test_{number}") in right[number] for number in range(TESTS))


packages = tempfile.TemporaryDirectory()
subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", packages.name, *PACKAGES], check=True)
print(f"Of {TESTS} tests, after: {', '.join(TROUBLES)}")
for cure, command in CURES.items():
    assert right_results(command, "pass") == TESTS, f"{cure} does not work even without trouble"
    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(right_results, [command] * len(TROUBLES), TROUBLES.values()))
    lost = TESTS * len(counts) - sum(counts)
    figure(f"{cure}: tests without their result", lost, 0 if cure == "resume-tests" else None, f"with it: {counts}")
finish()
