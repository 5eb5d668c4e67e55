"""Nothing that a job holds reaches what ci-matrix uploads or announces, however the job ends."""

import signal
import subprocess
import sys
import time
import uuid

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ci_matrix.agent.hook.install import HookSettings, install
from tests.support.action import Job
from tests.support.machines import gaudi

pytestmark = pytest.mark.slow

PIECE = 8  # characters of the marker that count as a leak
PRINTED = "the job says"
# Random, so that no part of it is a word of ours; and with what once cut a secret short.
markers = st.tuples(st.uuids(), st.integers(1, 4), st.sampled_from(["", "==", "-x.y", "@host"])).map(
    lambda parts: "M" + uuid.uuid5(parts[0], "").hex * parts[1] + parts[2]
)
ENDINGS = {"passes": "time.sleep(1.5)", "fails": "time.sleep(1.5); sys.exit(3)", "hangs": "time.sleep(99)"}
PROGRAM = """\
import os, sys, threading, time
marker = sys.argv[1]
os.environ["PYTEST_CURRENT_TEST"] = f"test_login.py::test_login[{{marker}}] (call)"
threading.Thread(target=time.sleep, args=(99,), name=marker, daemon=True).start()
with open("/proc/self/comm", "w") as title: title.write(marker)
os.makedirs("comm_traces")
compile_log = os.environ.get("TORCH_TRACE", ".") + "/dedicated_log_torch_trace_x.log"
for name in ("traceback.json", "comm_traces/rank_0", "memory_snapshot.pickle", compile_log):
    with open(name, "w") as file: file.write(marker)
for stream in (sys.stdout, sys.stderr):
    print("{printed} step: 1  loss: 2.5 tests/a.py::test_a[" + marker + "]", marker, file=stream, flush=True)
open("started", "w").close()
def wait_for_device(): {ending}
wait_for_device()
"""
SCRIPT = """\
true {marker}
echo {marker} >earlier.cfg
sh -c 'for i in 1 2 3; do cat earlier.cfg; echo line $i; sleep 0.4; done; sleep 20; :' {marker} >server.log 2>&1 &
OWN={marker} {python} train.py {marker} --deepspeed_config {marker}.json --token={marker}
"""


def run_job(folder, marker, way, ending):
    """Returns all that ci-matrix itself has said or would upload."""
    job, said = Job(folder, gaudi("1.19.1"), TENANT=marker, RUNNER_DEBUG="1"), []
    stall = "60s" if ending == "is cancelled" else "3s"
    if way == "hook":
        (folder / "runner").mkdir()
        (folder / "runner/config.sh").touch()
        install(folder / "runner", HookSettings(limits={"stall-timeout": stall, "on-hang": "stop"}))
        said.append(job.take_files(job.run("bash", folder / "runner/ci-matrix-hook/job-started.sh")).stdout)
    else:
        said.append(job.preflight(guard_steps="all", profile="true", stall_timeout=stall).stdout)
    (folder / "train.py").write_text(PROGRAM.format(printed=PRINTED, ending=ENDINGS.get(ending, ENDINGS["hangs"])))
    said += [job.plain_step(f"true {marker}", shell).stdout for shell in ("/bin/sh {0}", "bash -e {0}")]
    script = folder / "temp" / f"{uuid.uuid4()}.sh"
    script.write_text(SCRIPT.format(marker=marker, python=sys.executable))
    with (folder / "screen").open("w") as log:
        options = {"stdout": log, "stderr": log, "cwd": folder, "env": job.env, "start_new_session": True}
        step = subprocess.Popen(["bash", "-e", script], **options)
        while ending == "is cancelled" and not (folder / "started").exists() and step.poll() is None:
            time.sleep(0.05)
        if ending == "is cancelled":
            step.send_signal(signal.SIGINT)
        step.wait(120)
    said += [line for line in job.read("screen").splitlines() if not line.startswith(PRINTED)]
    if way == "hook":
        said.append(job.run("bash", folder / "runner/ci-matrix-hook/job-completed.sh").stdout)
    else:
        job.finish()
        said.append(job.finished.stdout)
    return "\n".join([*said, job.read("GITHUB_STEP_SUMMARY"), job.read("GITHUB_OUTPUT"), job.uploaded()])


@pytest.mark.parametrize("way", ["action", "hook"])
@pytest.mark.parametrize("ending", [*ENDINGS, "is cancelled"])
@settings(max_examples=2, phases=[Phase.generate])
@given(marker=markers)
def test_a_marker_in_every_script_argument_variable_output_and_file_stays_on_the_machine(
    tmp_path_factory, way, ending, marker
):
    folder = tmp_path_factory.mktemp("job")
    told = run_job(folder, marker, way, ending)
    pieces = {marker[start : start + PIECE] for start in range(len(marker) - PIECE + 1)}
    assert [line for line in told.splitlines() if any(piece in line for piece in pieces)] == []
    assert "run step 1 ran unguarded" in told and marker in (folder / "screen").read_text()
    if ending not in ("passes", "fails"):
        assert all(words in told for words in ("Step: run step 3", "test_login.py::test_login[...]", "wait_for_device"))
    if ending == "hangs" and way == "hook":
        kept = {path.name: path.read_text() for path in folder.glob("runner/ci-matrix-hook/evidence/*/step-*/*.txt")}
        assert all(marker in kept[name] for name in ("output.txt", "logs.txt", "processes.txt"))
