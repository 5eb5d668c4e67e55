"""Hand-written workflows that use the action, on GitHub's own runner."""

from pathlib import Path

import pytest

from tests.support.cli import write_files
from tests.support.machines import GAUDI_IMAGE, gaudi, script
from tests.support.worker import INSTALL_PYTHON, Image, Runner, run_job

pytestmark = pytest.mark.system

IMAGE = GAUDI_IMAGE.format("1.20.0")
ACTION, CHECKOUT = "acme/ci-matrix@v1", {"uses": "actions/checkout@v4"}
FINISH = {"name": "finish", "if": "always() && env.CI_MATRIX_HOME", "uses": ACTION, "with": {"finish": True}}
PROJECT = {
    "hang.py": "import pathlib, time\ndef wait_for_device():\n    pathlib.Path('waiting').touch(); time.sleep(600)\n"
    "wait_for_device()\n",
    "tests/action.yml": "runs: {using: composite, steps: [{shell: bash, run: python3 hang.py}]}",
}
on_the_host_and_in_a_container = pytest.mark.parametrize("container", [None, IMAGE], ids=["host", "container"])


def action(**inputs):
    inputs = {name.replace("_", "-"): text for name, text in inputs.items()}
    return {"name": "ci-matrix", "uses": ACTION, "with": inputs}


def workflow(container, *steps, **keys):
    return {"jobs": {"test": {**({"container": container} if container else {}), **keys, "steps": list(steps)}}}


def titles(run):
    return [(note["level"], note["title"]) for note in run.annotations if note.get("title")]


@on_the_host_and_in_a_container
def test_a_hang_in_a_plain_step_and_in_a_composite_action_fails_with_its_stack(container):
    steps = [
        {"name": "log in", "run": "echo ::add-mask::hidden-word"},
        {"shell": "/bin/sh {0}", "run": "echo missed"},
        {"name": "plain", "run": "python3 hang.py"},
        {"name": "composite", "if": "always()", "uses": "./tests"},
    ]
    job = workflow(container, action(image=IMAGE, stall_timeout="2s"), CHECKOUT, *steps, FINISH)
    run = run_job(job, project=PROJECT, tools=gaudi("1.19.1"))
    assert (run.conclusion, run.steps["plain"], run.steps["composite"]) == ("failure",) * 3, run.log
    record = run.record()
    assert [step.verdict for step in record.steps] == ["passed", "hung", "hung"]
    assert all("wait_for_device" in "".join(step.lines) for step in record.steps[1:])
    assert titles(run) == [("failure", "ci-matrix: hung (stall-timeout)")] * 2
    assert "wait_for_device" in run.log.partition("ci-matrix evidence: stacks.txt")[2]
    assert "wait_for_device" in run.summary and any("wait_for_device" in note["message"] for note in run.annotations)
    assert [finding.message[:25] for finding in record.unguarded] == ["run step 2 ran unguarded,"]
    assert "run step 2 ran unguarded" in run.summary and [step.number for step in record.steps] == [1, 3, 4]
    assert (run.left_running, run.left_in_temp) == ([], [])


def test_steps_in_a_container_keep_their_shell_path_and_variables():
    show = 'echo "seen: $- ${BASH_VERSION:+bash} $FROM_BASH_ENV $(printenv my-flag) $PATH"'
    steps = [
        {"run": f"{show}; echo 'FROM_BASH_ENV=${{FROM_BASH_ENV}}once' > shinit"},
        {"shell": "bash", "run": f'{show}; echo "PATH=/from-a-step:$PATH" >> "$GITHUB_ENV"'},
        {"shell": "sh", "run": f'{show}; echo /added >> "$GITHUB_PATH"'},
        {"shell": "bash --noprofile {0}", "run": 'echo "seen: $PATH"; exit 7'},
    ]
    env = {"PATH": "/of-the-job:/usr/local/bin:/usr/bin:/bin", "BASH_ENV": "shinit", "my-flag": "on"}
    with Runner(tools=gaudi("1.19.1")) as runner:
        bare = runner.run(workflow(IMAGE, *steps, {"if": "always()", "run": "rm shinit"}, env=env))
        guarded = runner.run(workflow(IMAGE, action(), *steps, FINISH, env=env))

    def seen(run):
        return [line for line in run.log.splitlines() if line.startswith("seen: ") or "exit code" in line]

    assert seen(guarded) == seen(bare) and len(seen(bare)) == 5 and "once on /of-the-job" in seen(bare)[1]
    assert [step.exit_code for step in guarded.record().steps] == [0, 0, 0, 7]


@on_the_host_and_in_a_container
def test_a_mismatch_stops_the_job_and_its_clean_up_runs(container):
    steps = [
        {"name": "tests", "run": "true"},
        {"name": "notify", "if": "failure()", "run": "true"},
        {"name": "tidy", "if": "always()", "shell": "ci-matrix guard -- sh -e {0}", "run": "true"},
    ]
    run = run_job(workflow(container, action(image=IMAGE), *steps, FINISH), tools=gaudi("1.18.0"))
    results = [run.steps[name] for name in ("ci-matrix", "tests", "notify", "tidy")]
    assert (run.conclusion, results) == ("failure", ["failure", "skipped", "success", "success"]), run.log
    assert titles(run) == [("failure", "ci-matrix: mismatch (gaudi-release)")]
    assert run.record("preflight").verdict == run.record().verdict == "mismatch"


@on_the_host_and_in_a_container
def test_a_cancel_leaves_evidence(container):
    job = workflow(container, action(), CHECKOUT, {"run": "python3 hang.py"}, FINISH)
    run = run_job(job, project=PROJECT, tools=gaudi("1.19.1"), cancel_at="waiting")
    assert run.conclusion == "cancelled" == run.record().verdict, run.log
    (step,) = run.record().steps
    (files,) = (files for name, files in run.artifacts.items() if ".final." in name)
    assert b"wait_for_device" in files[f"{step.evidence}/stacks.txt"] and "wait_for_device" in run.log
    assert (run.left_running, run.left_in_temp) == ([], [])


@on_the_host_and_in_a_container
def test_a_guard_that_outlives_its_step_is_in_the_background_and_a_later_step_may_wait_for_its_work(container):
    """This runner has no `background:`. A newer one, too, goes on to the next step while the guard still runs."""
    server = "until [ -e stop ]; do sleep 0.5; done; echo served > result"
    training = "for i in $(seq 40); do echo step $i; sleep 0.3; done; touch trained"
    steps = [
        {"run": f"ci-matrix guard -- sh -c '{server}' >server.log 2>&1 &\nsleep 1"},
        {"run": "for i in $(seq 10); do echo built $i; sleep 0.5; done"},
        {"run": f"({training}) >train.log 2>&1 &"},
        {"name": "wait", "run": "until [ -e trained ]; do sleep 0.5; done"},
        FINISH,
        {"name": "after", "run": "touch stop; sleep 1; cat result server.log"},
    ]
    run = run_job(workflow(container, action(stall_timeout="2s", busy_timeout="5s"), *steps), tools=gaudi("1.19.1"))
    assert run.conclusion == "success" and "\nserved" in run.log, run.log
    assert "this step runs in the background" in run.log and "it is left alone" in run.log


def test_preflight_and_the_guard_start_once_a_step_has_installed_python():
    steps = [{"run": "echo before"}, {"run": INSTALL_PYTHON}, {"run": "python3 hang.py"}]
    job = workflow(IMAGE, action(stall_timeout="2s"), CHECKOUT, *steps, FINISH)
    run = run_job(job, project=PROJECT, tools=gaudi("1.19.1"), images={IMAGE: Image(python=False)})
    record = run.record()
    assert (record.preflight, record.image, record.verdict) == ("ok", IMAGE, "hung"), run.log
    assert ["no Python" in finding.message for finding in record.unguarded] == [True, True]
    assert "run step 1 ran unguarded" in run.summary and "Preflight: ok" in run.summary


def test_a_late_preflight_stops_the_job_at_the_first_step_that_has_python():
    conda = 'mkdir /conda; ln -s /opt/host/bin/python3 /conda; echo "PATH=/conda:$PATH" >> "$GITHUB_ENV"'
    steps = [
        {"run": conda},
        {"name": "tests", "run": "touch /ran"},
        {"name": "tidy", "if": "always()", "run": "! ls /ran"},
    ]
    run = run_job(workflow(IMAGE, action(), *steps), tools=gaudi("1.18.0"), images={IMAGE: Image(python=False)})
    assert (run.steps["tests"], run.steps["tidy"]) == ("failure", "success"), run.log
    assert ("failure", "ci-matrix: mismatch (gaudi-release)") in titles(run) and run.left_in_temp == []


def test_a_job_that_never_gets_python_runs_and_says_that_it_was_unguarded():
    job = workflow(IMAGE, action(), {"run": "true"}, {"shell": "ci-matrix guard -- sh {0}", "run": "true"}, FINISH)
    contexts = {"matrix": {"shard": "a"}}
    run = run_job(job, runner='lab "1"', images={IMAGE: Image(python=False)}, contexts=contexts)
    record = run.record()
    assert (run.conclusion, record.preflight, record.runner, record.label) == (
        "success",
        "unknown",
        'lab "1"',
        "test (a)",
    )
    assert "no step was guarded" in record.unguarded[0].message and "no step was guarded" in run.summary
    assert run.left_in_temp == []


def test_a_container_that_cannot_start_gets_no_errors_from_the_action():
    run = run_job(workflow({"image": IMAGE, "options": "--no-such-option"}, action(), FINISH))
    errors = [note["message"] for note in run.annotations if note["level"] == "failure"]
    assert run.conclusion == "failure" and run.steps["finish"] != "failure", run.log
    assert len(errors) == 1 and "Exit code 125" in errors[0], errors


def test_a_workflow_that_the_first_release_rendered_still_works():
    rendered = Path(__file__).parents[1] / "released/7a4290c/project/rendered/nightly.yml"
    tools = {**gaudi("1.18.0"), "pip": script("installed\n"), "pytest": script("1 passed\n")}
    with Runner(tools=tools) as runner:
        project = write_files(runner.home / "project", {"notify.sh": "echo notified"})
        (project / "notify.sh").chmod(0o755)
        run = runner.run(rendered, project=project)
    record = run.record()
    assert (run.conclusion, record.preflight, record.job.target) == ("success", "ok", "gaudi-stable"), run.log
    limits = [(step.name, step.stall_timeout_seconds) for step in record.steps]
    assert (
        limits == [("pip install .", 2400), ("pytest tests/unit", 900), ("run step 3", 900)] and "\nnotified" in run.log
    )
    assert (run.annotations, run.left_in_temp) == ([], [])


def test_a_workflow_that_was_written_by_hand_for_the_first_release_works_as_before_under_named():
    steps = [
        {"uses": ACTION, "with": {"software": "gaudi 1.20.0", "stall-timeout": "2s", "guard-steps": "named"}},
        CHECKOUT,
        {"name": "not named", "run": "sleep 4"},
        {"name": "named", "shell": "ci-matrix guard -- bash -e {0}", "run": "python3 hang.py"},
        {**FINISH, "if": "always()"},
    ]
    run = run_job(workflow(None, *steps), project=PROJECT, tools=gaudi("1.19.1"))
    assert (run.steps["not named"], run.steps["named"]) == ("success", "failure"), run.log
    assert [step.verdict for step in run.record().steps] == ["hung"]
