"""Untouched workflows on GitHub's own runner, with the hook installed in its folder."""

import json
import re

import pytest

from tests.diagnosis.test_judge import judge, note
from tests.e2e.test_action_on_worker import (
    CHECKOUT,
    IMAGE,
    PROJECT,
    action,
    on_the_host_and_in_a_container,
    titles,
    workflow,
)
from tests.support.cli import ci_matrix
from tests.support.machines import gaudi, script
from tests.support.worker import Runner

pytestmark = pytest.mark.system

NO_DRIVER = {"hl-smi": script("habanalabs driver is not loaded or no AIPs available\n", 1)}
# It ends by itself once the guard has reported it.
WAITS_FOR_THE_REPORT = {
    "hang.py": "import glob, os, time\ndef wait_for_device():\n"
    "    while not glob.glob(os.environ['RUNNER_TEMP'] + '-ci-matrix-hook/steps/*.json'): time.sleep(1)\n"
    "wait_for_device(); print('went on')\n"
}


def hooked(*flags, tools=None):
    runner = Runner(tools=tools or gaudi("1.19.1"))
    install(runner, *flags)
    return runner


def install(runner, *flags):
    done = ci_matrix(runner.home, "hook", "install", "runner", *flags)
    assert done.code == 0, done.err


def watchdogs_reading(run, conclusion=None):
    """Judges the job as the watchdog would, from its annotations alone."""
    notes = [note(each["message"], each.get("title", ""), each["level"]) for each in run.annotations]
    diagnosis = judge(conclusion or run.conclusion, annotations=notes)
    return diagnosis.verdict, diagnosis.rule


def kept(runner, name):
    return "".join(path.read_text() for path in runner.folder.glob(f"ci-matrix-hook/evidence/*/step-*/**/{name}"))


@on_the_host_and_in_a_container
def test_by_default_a_hang_is_reported_and_goes_on(container):
    with hooked("--stall-timeout", "2s", "--busy-timeout", "2s") as runner:
        run = runner.run(workflow(container, CHECKOUT, {"run": "python3 hang.py"}), project=WAITS_FOR_THE_REPORT)
        assert run.conclusion == "success" and "\nwent on" in run.log, run.log
        ((level, title),) = titles(run)
        rule = re.fullmatch(r"ci-matrix: warn \((stall-timeout|busy-timeout)\)", title)[1]
        assert level == "warning"
        assert watchdogs_reading(run)[0] == "passed" and watchdogs_reading(run, "timed_out") == ("hung", rule)
        assert "python3 hang.py" in kept(runner, "processes.txt")


@on_the_host_and_in_a_container
def test_with_on_hang_stop_a_hang_is_stopped_and_its_evidence_stays_on_the_machine(container):
    with hooked("--stall-timeout", "2s", "--on-hang", "stop") as runner:
        run = runner.run(workflow(container, CHECKOUT, {"uses": "./tests"}), project=PROJECT)
        assert (run.conclusion, titles(run)) == ("failure", [("failure", "ci-matrix: hung (stall-timeout)")]), run.log
        assert "wait_for_device" in kept(runner, "stacks.txt") and watchdogs_reading(run) == ("hung", "stall-timeout")
        (place,) = runner.folder.glob("ci-matrix-hook/evidence/*/step-1")
        assert f"{place} on the runner" in run.log and (run.left_running, run.left_in_temp) == ([], [])


@on_the_host_and_in_a_container
def test_a_healthy_jobs_output_and_result_are_the_same_with_the_hook_and_without(container):
    steps = [
        CHECKOUT,
        {"run": 'echo "$- $PATH ${BASH_ENV-} $(sh -c "echo \\$0")"'},
        {"run": 'printf "no line end"; echo /mine >> "$GITHUB_PATH"'},
        {"run": "grep SigIgn /proc/self/status"},
        {"shell": "bash", "run": 'echo "$PATH"; echo "# Mine" >> "$GITHUB_STEP_SUMMARY"; echo ::notice::mine'},
        {"continue-on-error": True, "run": "echo to stderr >&2; exit 3"},
        # Without its workspace, a job in a container fails anyway.
        {"run": "true" if container else 'cd /; rm -rf "$GITHUB_WORKSPACE"'},
    ]

    def of_the_steps(run):
        log = run.log[run.log.index('##[group]Run echo "$-') :]
        log = re.split(r"Stop and remove container|A job completed hook|Cleaning up orphan", log)[0]
        log = re.sub(r"[^ :\n]*-ci-matrix-hook/bin:", "", log)  # on the host, where the guard's `docker` is
        log = re.sub(r"env:\n  BASH_ENV: .*\n", "", log)
        # The runner names the shell that it found.
        return (
            re.sub(r"(?m)^shell: \S*/", "shell: ", log),
            run.conclusion,
            run.summary,
            [n["message"] for n in run.annotations],
        )

    with Runner(tools=gaudi("1.19.1")) as runner:
        bare = runner.run(workflow(container, *steps))
        install(runner)
        run = runner.run(workflow(container, *steps))
    assert run.conclusion == "success"
    assert of_the_steps(run) == of_the_steps(bare)
    assert "hook guards `run:` steps" in run.log and "unguarded" not in run.log and run.left_in_temp == []


def test_a_job_that_uses_the_action_gets_one_guard_with_its_own_settings():
    with hooked("--stall-timeout", "1h") as runner:
        job = workflow(IMAGE, action(stall_timeout="2s"), CHECKOUT, {"run": "python3 hang.py"})
        run = runner.run(job, project=PROJECT)
        assert titles(run) == [("failure", "ci-matrix: hung (stall-timeout)")], run.log
        (processes,) = runner.folder.glob("ci-matrix-hook/evidence/*/action/step-1/processes.txt")
        assert run.log.count("[gaudi-release]") == 1 and "hang.py" in processes.read_text()


def test_under_enforce_a_fault_stops_the_job_and_reaches_the_owners_command():
    steps = [{"name": "tests", "run": "true"}, {"name": "tidy", "if": "always()", "run": "true"}]
    with hooked("--preflight", "enforce", "--on-fault", "cat >> faults", tools=NO_DRIVER) as runner:
        run = runner.run(workflow(None, *steps))
        fault = json.loads((runner.folder / "faults").read_text())
    assert (fault["verdict"], fault["runner"]) == ("runner-fault", "runner-x")
    assert (run.steps["tests"], run.steps["tidy"]) == ("skipped", "success"), run.log
    assert titles(run) == [("failure", f"ci-matrix: runner-fault ({fault['rule']})")]
    assert watchdogs_reading(run) == ("runner-fault", fault["rule"])


def test_under_enforce_an_image_that_does_not_fit_is_stopped_at_its_first_step():
    with hooked("--preflight", "enforce", tools=gaudi("1.18.0")) as runner:
        run = runner.run(workflow(IMAGE, CHECKOUT, {"run": "echo the tests $(echo ran)"}))
    assert titles(run) == [("failure", "ci-matrix: mismatch (gaudi-release)")], run.log
    assert run.conclusion == "failure" and "the tests ran" not in run.log


def test_a_broken_hook_fails_no_job_and_the_owners_own_hooks_still_run():
    with Runner() as runner:
        (runner.folder / "before.sh").write_text('echo "MINE=from the owner" >> "$GITHUB_ENV"')
        (runner.folder / "after.js").write_text("console.log('tidied by the owner')")
        hooks = {"STARTED": "before.sh", "COMPLETED": "after.js"}
        lines = (f"ACTIONS_RUNNER_HOOK_JOB_{event}={runner.folder / name}\n" for event, name in hooks.items())
        (runner.folder / ".env").write_text("".join(lines))
        install(runner, "--preflight", "enforce")
        (runner.folder / "ci-matrix-hook/lib/ci_matrix/agent/job.py").write_text("cut off (")
        run = runner.run(workflow(None, {"run": 'echo "got $MINE"'}))
    assert run.conclusion == "success" and "hook failed" in run.log, run.log
    assert "\ngot from the owner" in run.log and "\ntidied by the owner" in run.log
