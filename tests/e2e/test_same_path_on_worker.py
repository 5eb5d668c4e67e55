"""Every kind of step in a job container keeps its PATH, on GitHub's own runner, and still reaches the guard."""

import re

import pytest

from tests.e2e.test_action_on_worker import CHECKOUT, FINISH, IMAGE, PROJECT, action, workflow
from tests.e2e.test_hook_on_worker import install
from tests.support.machines import gaudi
from tests.support.worker import USER, Image, Runner

pytestmark = pytest.mark.system

FILES = {
    **PROJECT,
    "show/action.yml": "inputs: {add: {}}\nruns: {using: node20, main: index.js}",
    "show/index.js": "const env = process.env; console.log(`PATH is ${env.PATH}`);"
    "if (env.INPUT_ADD) require('fs').appendFileSync(env.GITHUB_PATH, env.INPUT_ADD)",
    "extend.sh": 'echo "PATH=/of-a-script:$PATH" >> "$GITHUB_ENV"',
}
SHOW = 'echo "PATH is $PATH ${FROM_THE_IMAGE-} $(command -v bash)"'
EVERY_KIND = [
    {"run": SHOW},
    {"run": SHOW, "shell": "bash"},
    {"run": "import os; print('PATH is', os.environ['PATH'])", "shell": "python3 {0}"},
    {"uses": "./show"},
]
STEPS = [
    CHECKOUT,
    *EVERY_KIND,
    *({**step, "env": {"PATH": "/of-a-step:/usr/bin:/bin"}} for step in EVERY_KIND),
    {"run": "sh extend.sh"},
    *EVERY_KIND,
    {"uses": "./show", "with": {"add": "/of-an-action"}},
    *EVERY_KIND,
]
IMAGES = {IMAGE: Image(env={"BASH_ENV": "/etc/shinit"}, files={"/etc/shinit": "FROM_THE_IMAGE=too"})}
NOT_ROOT = {"image": IMAGE, "options": f"--user {USER}"}  # who can write in no folder of the container's


def paths(run):
    assert run.conclusion in ("success", "failure") and list(run.steps.values()).count("failure") <= 1, run.log
    return re.findall(r"(?m)^PATH is .*", run.log)


def run_with(way, container, *last_steps, **keys):
    with Runner(tools=gaudi("1.19.1")) as runner:
        if way == "hook":
            install(runner, "--on-hang", "stop", "--stall-timeout", "2s")
        steps = [*STEPS, *last_steps]
        steps = [action(stall_timeout="2s"), *steps, FINISH] if way == "action" else steps
        return runner.run(workflow(container, *steps, **keys), project=FILES, images=IMAGES, limit=240)


@pytest.fixture(scope="module")
def without_us():
    shown = paths(run_with(None, IMAGE))
    assert len(shown) == 17 and len(set(shown)) > 8
    return shown


@pytest.mark.parametrize(("way", "container"), [("action", IMAGE), ("hook", NOT_ROOT)], ids=["action", "hook"])
def test_path_is_exactly_the_same_and_the_default_shell_is_guarded_after_an_action_has_added_to_it(
    without_us, way, container
):
    run = run_with(way, container, {"name": "hang", "run": "python3 hang.py"})
    assert paths(run) == without_us and run.steps["hang"] == "failure" and "in wait_for_device" in run.log


def test_where_no_link_can_be_made_the_hook_guards_bash_and_says_that_it_stays_out_of_sh(without_us):
    run = run_with(
        "hook", {"image": IMAGE, "options": "--read-only"}, {"name": "hang", "run": "python3 hang.py", "shell": "bash"}
    )
    assert paths(run) == without_us and run.steps["hang"] == "failure" and "in wait_for_device" in run.log
    assert "run step 1 ran unguarded, since in the job's container" in run.log and "run step 2 ran" not in run.log


def test_where_no_link_can_be_made_the_action_adds_its_folders_and_takes_none_away(without_us):
    run = run_with("action", NOT_ROOT, {"name": "hang", "run": "python3 hang.py", "shell": "bash"})
    assert [re.sub(r"/__w/_temp-ci-matrix/[\w-]+:", "", line) for line in paths(run)] == without_us
    assert run.steps["hang"] == "failure" and run.record().steps[0].number == 1


def test_the_hook_leaves_a_jobs_own_bash_env_and_puts_no_link_into_a_folder_of_the_hosts():
    with Runner() as runner:
        install(runner)
        shared = runner.home / "shared"
        shared.mkdir()
        container = {"image": IMAGE, "volumes": [f"{shared}:/usr/local/bin"]}
        step = {"run": 'echo "got $BASH_ENV"', "shell": "bash"}
        run = runner.run(workflow(container, CHECKOUT, step, env={"BASH_ENV": "/own"}))
        assert "\ngot /own\n" in run.log and list(shared.iterdir()) == []
