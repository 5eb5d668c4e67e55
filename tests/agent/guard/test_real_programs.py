"""The guard around real processes. Mostly they wait, so several run at once."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.machines import path_with
from tests.support.programs import (
    HEALTHY,
    HUNG,
    environment,
    evidence_text,
    guard_command,
    guarded,
    python,
    without_py_spy,
)

pytestmark = pytest.mark.slow


def run_all(tmp_path, programs):
    def run(name):
        folder = tmp_path / str(list(programs).index(name))
        return guarded(folder, python(folder, programs[name]))

    with ThreadPoolExecutor(7) as pool:
        return dict(zip(programs, pool.map(run, programs)))


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_every_hang_is_stopped_by_the_right_limit(tmp_path):
    reasons = {
        "spin": "keeps using the CPU",
        "no exit after the summary": "hang at exit",
        "polling for a file": "keeps waking",
        "polling in a shell": "only polls",
    }
    chatty = ("wait notice", "barrier notice", "resource monitor", "health polling", "a bar that stands")
    reasons.update(dict.fromkeys([*chatty, "a heartbeat in a log file"], "only repeats itself"))
    for name, run in run_all(tmp_path, HUNG).items():
        assert run.code == 124 and reasons.get(name, "the processes are idle") in run.err, (name, run.err)


def test_no_healthy_run_is_killed(tmp_path):
    assert {name: run.err for name, run in run_all(tmp_path, HEALTHY).items() if run.code} == {}


def test_bytes_streams_stdin_and_the_exit_code_pass_through(tmp_path):
    data = os.urandom(3_000_000)
    command = guard_command(["sh", "-c", "cat; printf 'no newline' >&2; exit 7"])
    done = subprocess.run(command, input=data, capture_output=True, env=environment(), cwd=tmp_path, timeout=60)
    assert (done.returncode, done.stdout == data, done.stderr) == (7, True, b"no newline")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "code"), [(["sh", "-c", "kill -TERM $$"], -15), (["no-such-program"], 127), (["/"], 126)]
)
def test_other_endings(tmp_path, command, code):
    assert guarded(tmp_path, command).code == code


def test_python_stays_buffered_so_a_write_that_a_signal_cuts_short_is_whole(tmp_path):
    body = """
        import signal
        signal.signal(signal.SIGCHLD, lambda *_: None)
        subprocess.Popen(["sleep", "0.3"], stdout=subprocess.DEVNULL)
        print("x" * 999_999)
    """
    run = guarded(tmp_path, ["sh", "-c", f"{' '.join(python(tmp_path, body))} | (sleep 1; wc -c)"])
    assert run.out == "1000000\n"


def test_the_locale_is_not_changed(tmp_path):
    assert guarded(tmp_path, ["sh", "-c", "echo ${LC_CTYPE-none}"], env={"LANG": "C", "LC_ALL": ""}).out == "none\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_are_forwarded(tmp_path, number):
    program = python(
        tmp_path,
        f"import signal; signal.signal({int(number)}, lambda *_: os._exit(42)); print(flush=True); time.sleep(99)",
    )
    with subprocess.Popen(guard_command(program), env=environment(), cwd=tmp_path, stdout=subprocess.PIPE) as guard:
        guard.stdout.readline()
        guard.send_signal(number)
        assert guard.wait(30) == 42


def test_a_server_in_the_background_neither_blocks_the_guard_nor_dies_with_it(tmp_path):
    server = "(until test -e go; do sleep 0.05; done; echo later; touch lived) &"
    with (tmp_path / "log").open("w") as log:
        command = guard_command(["sh", "-c", server])
        assert (
            subprocess.run(command, stdout=log, stderr=log, env=environment(), cwd=tmp_path, timeout=30).returncode == 0
        )
    (tmp_path / "go").touch()
    wait_for(lambda: (tmp_path / "lived").exists() and (tmp_path / "log").read_text() == "later\n")


@pytest.mark.parametrize(("script", "code"), [("seq 100000", 1), ("seq 100000; true", 0)])
def test_a_full_disk_ends_a_command_as_it_would_alone(tmp_path, script, code):
    with Path("/dev/full").open("w") as full:
        command = guard_command(["sh", "-c", script], "--profile", "/dev/full/profile")
        assert subprocess.run(command, stdout=full, stderr=full, env=environment(), timeout=30).returncode == code


def test_a_slow_reader_is_not_the_commands_hang(tmp_path):
    with subprocess.Popen(
        guard_command(["seq", "900000"]), stdout=subprocess.PIPE, env=environment(), cwd=tmp_path
    ) as guard:
        time.sleep(4)
        assert guard.stdout.read().endswith(b"\n900000\n") and guard.wait(30) == 0


def test_the_whole_tree_is_stopped_and_nothing_else(tmp_path):
    script = "trap '' TERM; (setsid sh -c 'echo $$ >escaped; exec sleep 1000' &); echo $$ >deaf; sleep 1000"
    # The bystander is even the guard's own child, and in its process group.
    wrapper = ["sh", "-c", 'sleep 1000 >/dev/null 2>&1 & echo $! >bystander; exec "$@"', "sh"]
    done = subprocess.run([*wrapper, *guard_command(["sh", "-c", script])], env=environment(), cwd=tmp_path, timeout=60)
    pids = {name: int((tmp_path / name).read_text()) for name in ("escaped", "deaf", "bystander")}
    alive = [name for name, pid in pids.items() if is_alive(pid)]
    os.kill(pids["bystander"], signal.SIGKILL)
    assert (done.returncode, alive) == (124, ["bystander"])


@pytest.mark.parametrize("redirection", ["", "2>errors.log", "2>&1 | tee log"])
def test_stacks_are_had_without_py_spy(tmp_path, redirection):
    program = python(tmp_path, "def wait_for_ever(): time.sleep(1000)\nwait_for_ever()")
    run = guarded(
        tmp_path, ["sh", "-c", f"{' '.join(program)} {redirection}; touch next"], env=without_py_spy(tmp_path)
    )
    assert run.code == 124 and "in wait_for_ever" in run.err and "S sleeping" in evidence_text(tmp_path)
    assert not (tmp_path / "next").exists() and not list(tmp_path.glob("core*"))


def test_a_worker_that_dies_with_its_parent_gives_its_stack_first(tmp_path):
    body = """
        def work(): ctypes.CDLL(None).prctl(1, 9); time.sleep(1000)  # PR_SET_PDEATHSIG, SIGKILL
        def launch(): os.wait()
        launch() if os.fork() else work()
    """
    run = guarded(tmp_path, python(tmp_path, body), env=without_py_spy(tmp_path))
    assert run.code == 124 and "in work" in evidence_text(tmp_path) and "in launch" in evidence_text(tmp_path)


@pytest.mark.parametrize(("holder", "verdict"), [("$$", "runner-fault"), ("1", None), ("", "warn")])
def test_memory_that_stays_held_is_a_fault_only_if_the_commands_own_process_holds_it(tmp_path, holder, verdict):
    tool = """#!/bin/sh
        case $1 in --query-compute-apps*) echo "gpu_uuid, pid"; sed -n 's/^./GPU-0, &/p' holders ;;
        *) printf 'index, uuid, name, memory.used [MiB]\\n0, GPU-0, NVIDIA H100, 18000 MiB\\n' ;; esac"""
    env = {"PATH": path_with(tmp_path, {"nvidia-smi": tool})}
    run = guarded(tmp_path, ["sh", "-c", f"echo {holder} >holders; exec sleep 1000"], env=env)
    said = re.findall(r"ci-matrix guard: ([\w-]+): .*memory", run.err)
    assert (run.code, said) == (124, [verdict] if verdict else []), run.err


def test_a_vendors_tool_that_hangs_does_not_hold_up_the_stop(tmp_path):
    env = {"PATH": path_with(tmp_path, {"nvidia-smi": "#!/bin/sh\nsleep 1000\n"})}
    run = guarded(tmp_path, ["sleep", "1000"], "--timeout", "1s", env=env)
    assert run.code == 124 and "nvidia-smi did not answer" in evidence_text(tmp_path)


def test_flight_recorder_dumps_of_this_run_are_kept(tmp_path):
    (tmp_path / "trace_7").write_text("of last night")
    os.utime(tmp_path / "trace_7", (0, 0))
    program = python(tmp_path, "open('trace_0', 'w').write('pickle'); time.sleep(1000)")
    guarded(tmp_path, program, env={"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": str(tmp_path / "trace_")})
    assert [path.name for path in tmp_path.glob("evidence/flight-recorder/*")] == ["trace_0"]
