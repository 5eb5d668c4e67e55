"""Steps that start containers, with real engines: Docker on GitHub's own runner, and Podman by itself."""

import json
import shlex

import pytest

from tests.support.podman import podman_service
from tests.support.programs import evidence_text, guarded
from tests.support.worker import run_job

pytestmark = pytest.mark.system

IMAGE = "example.test/ci:1"
PROGRAMS = {
    "hang.py": "import threading\ndef wait_for_good():\n    threading.Event().wait()\nwait_for_good()\n",
    "vars": "DB_PASS=hunter2hunter2\n",
    "compute.py": "import time\nend = time.time() + 6\nwhile time.time() < end: pass\n",
    "log.py": "import time\nfor n in range(24):\n    print('step', n); time.sleep(0.25)\n",
    "ranks.py": (
        "import os, subprocess, sys\n"
        "variables = [dict(os.environ, RANK=rank, WORLD_SIZE='3') for rank in '02']\n"
        "for rank in [subprocess.Popen([sys.executable, 'hang.py'], env=env) for env in variables]: rank.wait()\n"
    ),
}
MOUNT = f'-v "$PWD:/w" -w /w {IMAGE}'
LISTING = "for name in $(docker ps --format '{{.Names}}'); do echo \"running: $name\"; done"

ALIVE = 'cat /proc/[0-9]*/stat | grep -v ") Z" | cut -d" " -f2 | sed s/^/inside:/'  # `sleep` reaps no zombies


def job_of(steps, stall="3s", condition="always()", **options):
    inputs = {"guard-steps": "all", "preflight": "off", "stall-timeout": stall, "busy-timeout": "60s"}
    steps = [
        {"uses": "actions/checkout@v4"},
        {"uses": "acme/ci-matrix@v1", "with": inputs},
        *({"name": name, "run": script, "if": condition} for name, script in steps.items()),
        {"uses": "acme/ci-matrix@v1", "with": {"finish": True}, "if": "always()"},
    ]
    workflow = {"on": "push", "jobs": {"test": {"runs-on": "self-hosted", "steps": steps}}}
    return run_job(workflow, project=PROGRAMS, images=[IMAGE], **options)


def recorded_steps(run):
    files = next(files for name, files in run.artifacts.items() if name.startswith("ci-matrix.final."))
    return json.loads(files["record.json"])["steps"]


def rules_of(step):
    return [finding["rule"] for finding in step.get("findings", ())]


@pytest.mark.timeout(400)
def test_on_the_runner_a_hang_in_a_container_is_stopped_with_its_stack_and_all_else_is_left_alone():
    run = job_of(
        {
            "earlier": f"docker run -d --name earlier {MOUNT} sleep 777",
            "run": f"docker run --rm --env-file vars {MOUNT} sh -c 'python3 hang.py $DB_PASS | tee log'",
            "exec": "docker exec earlier python3 ranks.py",
            "compute": f"docker run --rm {MOUNT} python3 compute.py",
            "log": "docker exec earlier sh -c 'python3 log.py >/tmp/log'",
            "kept": f"docker run --name kept {MOUNT} python3 hang.py",
            "inspect": "docker inspect --format 'commit would keep: {{.Config.Env}}' kept",
            "after": f"{LISTING}; docker exec earlier sh -c '{ALIVE}'",
            "remove": "docker rm -f -v earlier || docker kill earlier",
        },
        limit=300,
    )
    _, ran, entered, _, _, kept, *_ = recorded_steps(run)
    assert (run.conclusion, run.steps["run"], run.steps["exec"]) == ("failure",) * 3
    assert run.steps["compute"] == run.steps["log"] == "success"  # both are silent for twice the stall limit
    assert rules_of(ran) == rules_of(entered) == ["stall-timeout"]
    assert "hang.py:3 in wait_for_good" in "".join(ran["lines"])
    assert "hang.py:3 in wait_for_good" in "".join(kept["lines"])  # it has no faulthandler, and was interrupted
    (variables,) = (line for line in run.log.splitlines() if line.startswith("commit would keep: "))
    assert "PATH=" in variables and "PYTHON" not in variables and "CI_MATRIX" not in variables
    assert "ranks 0, 2" in "".join(entered["lines"]) and "rank 1 never started" in "".join(entered["lines"])
    assert [line for line in run.log.splitlines() if line.startswith("running: ")] == ["running: earlier"]
    assert "inside:(sleep" in run.log and "inside:(python" not in run.log
    saved = b"".join(text for files in run.artifacts.values() for text in files.values())
    assert b" python3" in saved and b"python3 hang.py" not in saved and b"hunter2hunter2" not in saved
    assert run.left_running == []


@pytest.mark.timeout(400)
def test_on_the_runner_a_cancel_stops_the_steps_container():
    script = f"docker run --rm {MOUNT} sh -c 'sleep 2; touch started; python3 hang.py; true'"
    run = job_of({"hang": script}, stall="5m", condition="success()", cancel_at="started", limit=300)
    assert (run.conclusion, run.steps["hang"]) == ("cancelled", "cancelled")
    assert run.left_running == []


@pytest.mark.timeout(900)
def test_podman_is_guarded_like_docker(tmp_path):
    with podman_service() as podman:
        podman.make_image([IMAGE], {f"/{name}": text for name, text in PROGRAMS.items()})
        podman("run", "--detach", "--network", "none", "--name", "other", IMAGE, "sleep", "777")
        start = shlex.join(["podman", *podman.command[1:], "run", "--rm", "--network", "none", IMAGE])
        settings = {"CONTAINERS_CONF": podman.env["CONTAINERS_CONF"]}
        done = guarded(tmp_path, ["sh", "-c", f"{start} python3 /hang.py"], "--busy-timeout", "60s", env=settings)
        failed = guarded(tmp_path, ["sh", "-c", f"{start} sh -c 'exit 7'"], env=settings)
        assert podman("ps", "--format", "{{.Names}}").split() == ["other"]
    assert (done.code, failed.code) == (124, 7)
    assert "stall-timeout" in done.err and "hang.py:3 in wait_for_good" in done.err
    assert "python3 /hang.py" in evidence_text(tmp_path)
