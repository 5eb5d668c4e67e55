"""What the check after a step costs when nothing has changed, in a job whose Python holds 500 packages."""

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import figure, finish

from tests.support.action import Job
from tests.support.machines import nvidia_csv, script
from tests.support.software import install, install_torch, libcuda, virtual_environment

# Each step has a guard of its own, so the check starts cold, and its imports count. The guard has made these already.
CHECK = """
import sys, time
sys.path.insert(0, sys.argv[1])
from ci_matrix.agent import job, probe, steps
from ci_matrix.agent.guard import run
state, step = job.current_job(), run.Step("step", run.Verdict.PASSED)
began, cpu = time.perf_counter(), time.process_time()
assert steps.after_step(state, step) is step and "ci_matrix.agent.recheck" in sys.modules
print(time.perf_counter() - began, time.process_time() - cpu, cpu)
"""

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    job = Job(folder, {"nvidia-smi": script(nvidia_csv("550.120"))}, LD_LIBRARY_PATH=libcuda(folder / "lib"))
    packages = install_torch(virtual_environment(folder / ".venv"), "2.6.0+cu124", cuda="12.4")
    install(packages, *(f"package_{number}-1.0" for number in range(499)))
    job.env["PATH"] = f"{folder}/.venv/bin:{job.env['PATH']}"
    assert "torch 2.6.0+cu124 is installed" in job.preflight().stdout
    command = sys.executable, "-IS", "-c", CHECK, Path(job.env["CI_MATRIX_HOME"], "lib")
    runs = [map(float, job.run(*command).stdout.split()) for _ in range(21)]

seconds, cpu, start_up = map(statistics.median, zip(*runs, strict=True))
figure("the check after a step that changed nothing, ms", seconds * 1000, 50, f"{cpu * 1000:.0f} ms of CPU")
figure("its CPU time, times that of the guard's own start", cpu / start_up)
finish()
