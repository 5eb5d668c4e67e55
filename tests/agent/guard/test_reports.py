"""What a real guard says and saves on a hang, a warning, a cancel and a fault of its own."""

import base64
import os
import shlex
import signal
import subprocess

import pytest

from ci_matrix.agent.job import HOME_VARIABLE, JobState
from tests.support.programs import environment, evidence_text, guard_command, guarded, python, without_py_spy


@pytest.fixture
def job(tmp_path):
    state = JobState(str(tmp_path / "home"))
    state.save()
    return state


@pytest.mark.system
def test_a_dead_rank_a_waiting_task_and_a_native_call_are_in_the_headline(tmp_path):
    (tmp_path / "wait.c").write_text("#include <unistd.h>\nvoid wait_for_device(void) { for (;;) pause(); }\n")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "libwait.so", "wait.c"], cwd=tmp_path, check=True)
    body = """
        import asyncio
        async def await_reply(): await asyncio.Future()
        if os.environ["RANK"] == "0": asyncio.run(await_reply())
        if os.environ["RANK"] == "1": ctypes.CDLL("./libwait.so").wait_for_device()
        time.sleep(1.5)
    """
    rank = shlex.join(python(tmp_path, body))
    run = guarded(tmp_path, ["sh", "-c", f"for i in 0 1 2; do RANK=$i WORLD_SIZE=4 {rank} & done; wait"])
    headline = run.err.partition("Stack of")[0]
    expected = ["Missing: rank 2 (pid", "Missing: rank 3 never started", "in native wait_for_device (libwait.so)"]
    assert run.code == 124 and all(words in headline for words in expected), run.err
    assert "in await_reply" in headline or "rank 0: " in headline  # before 3.11, Python does not tell of the task


def test_outside_a_job_the_evidence_is_whole_but_for_the_secrets_that_can_be_recognised(tmp_path):
    secrets = ["outer-violet", "inner-otter", "masked-lamp", "curl-heron", base64.b64encode(b"outer-violet").decode()]
    script = """export DB_PASS=inner-$ANIMAL; echo "::add-mask::masked-$THING"
        echo "$PGPASSWORD $DB_PASS masked-$THING $(printf $PGPASSWORD | base64)" | tee /dev/fd/3
        sh -c 'echo $DB_PASS >&2; sleep 1000; :' curl -u ci:curl-$BIRD 2>errors.log"""
    env = {"PGPASSWORD": secrets[0], "ANIMAL": "otter", "THING": "lamp", "BIRD": "heron"}
    run = guarded(tmp_path, ["sh", "-c", f"exec 3>/dev/null; {script}"], env=env)
    saved = f"{run.err}{evidence_text(tmp_path)}"
    assert run.code == 124 and "*** *** *** ***" in saved and "curl -u ci:***" in saved
    assert [secret for secret in secrets if secret in saved] == []


@pytest.mark.system
def test_warn_reports_a_hang_and_leaves_the_command_alone(tmp_path, job):
    body = """
        def wait_for_the_report():
            while not os.path.exists("evidence/report.txt"): time.sleep(0.1)
        wait_for_the_report(); time.sleep(0.5); print("went on")
    """
    run = guarded(
        tmp_path, python(tmp_path, body), "--on-hang", "warn", "--busy-timeout", "3s", env={HOME_VARIABLE: job.home}
    )
    assert run.code == 0 and run.out.startswith("went on\n")
    assert "busy-timeout will report a hang" in run.err and "is left to go on" in run.err
    assert "in wait_for_the_report" in evidence_text(tmp_path)
    (step,) = job.steps()
    assert step.verdict == "passed" and [finding.rule for finding in step.findings] == ["busy-timeout"]


def test_warn_without_py_spy_goes_without_stacks_since_they_would_cost_the_process(tmp_path):
    program = python(tmp_path, "while not os.path.exists('evidence/stacks.txt'): time.sleep(0.1)")
    run = guarded(tmp_path, program, "--on-hang", "warn", "--timeout", "1s", env=without_py_spy(tmp_path))
    assert run.code == 0 and "No stack could be had" in evidence_text(tmp_path)


def test_a_cancel_saves_evidence_before_the_command_hears_of_it(tmp_path, job):
    body = """
        import signal
        signal.signal(signal.SIGINT, lambda *_: os._exit(40 + os.path.exists("evidence/processes.txt")))
        print("step 7", flush=True); time.sleep(1000)
    """
    command = guard_command(python(tmp_path, body), "--stall-timeout", "off", "--busy-timeout", "off")
    env = environment(**{HOME_VARIABLE: job.home})
    with subprocess.Popen(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE) as guard:
        guard.stdout.readline()
        guard.send_signal(signal.SIGINT)
        assert guard.wait(60) == 41
    (step,) = job.steps()
    assert (
        step.verdict == "cancelled" and "python" in (job.artifact_folder / step.evidence / "processes.txt").read_text()
    )


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_command_once(tmp_path, send):
    body = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
        print(flush=True)
        while signal.sigwait([signal.SIGTERM, signal.SIGUSR1]) == signal.SIGTERM: print("term", flush=True)
    """
    command = [word for word in guard_command(python(tmp_path, body)) if word.lstrip("-") != "evidence"]
    options = {"env": environment(), "cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, bufsize=0, **options) as guard:
        guard.stdout.readline()
        send(guard.pid, signal.SIGTERM)
        assert guard.stdout.readline() == b"term\n"
        with pytest.raises(subprocess.TimeoutExpired):
            guard.wait(0.5)
        guard.send_signal(signal.SIGUSR1)
        assert guard.communicate(timeout=30)[0] == b"" and guard.returncode == 0


def test_a_fault_of_the_guards_spares_the_command_and_goes_into_the_evidence_and_the_record(tmp_path, job):
    broken = """
        from ci_matrix.agent.guard import procfs, run
        def fail(self): raise OSError(os.environ["TENANT"])
        procfs.Tree.sample = fail
        sys.exit(run.main(['--stall-timeout', '0.5s', '--busy-timeout', '9s', '--', 'sleep', '2']))
    """
    env = environment(TENANT="violet-otter", **{HOME_VARIABLE: job.home})
    done = subprocess.run(python(tmp_path, broken), env=env, capture_output=True, text=True, timeout=60)
    (step,) = job.steps()
    assert (done.returncode, step.verdict, [finding.rule for finding in step.findings]) == (
        0,
        "passed",
        ["guard-error"],
    )
    traceback = (job.artifact_folder / step.evidence / "guard-errors.txt").read_text()
    assert all("OSError" in text and "violet" not in text for text in (traceback, done.stderr, str(step.findings)))


@pytest.mark.parametrize(
    "part",
    ["run.resolve_limits", "run.Output", "run.command_environment", "judge.Judge.verdict", "judge.Judge.notice"],
)
def test_wherever_the_guard_fails_the_command_runs_once_and_ends_as_it_would(tmp_path, part):
    broken = f"""
        from ci_matrix.agent.guard import judge, run
        def fail(*arguments): raise RuntimeError(os.environ["HF_TOKEN"])
        {part} = fail
        script = 'echo ran; grep -E "SigBlk|SigIgn" /proc/self/status; sleep 1; exit 7'
        sys.exit(run.main(['--stall-timeout', '9s', '--', 'bash', '-c', script]))
    """
    env = environment(HF_TOKEN="violet-otter", TMPDIR=str(tmp_path))
    done = subprocess.run(python(tmp_path, broken), env=env, capture_output=True, text=True, timeout=60)
    alone = subprocess.check_output(["bash", "-c", 'echo ran; grep -E "SigBlk|SigIgn" /proc/self/status; :'], text=True)
    assert (done.returncode, done.stdout) == (7, alone)
    assert "RuntimeError" in done.stderr and "violet-otter" not in done.stderr
