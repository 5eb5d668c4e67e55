"""Installing the hook, and its two scripts as plain processes. tests/e2e has them on the runner itself."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from ci_matrix.agent.hook import main as hook_main
from ci_matrix.agent.hook.way_in import read_job_message
from ci_matrix.core.findings import Finding, Verdict
from tests.support.action import Job
from tests.support.cli import ci_matrix, write_files
from tests.support.machines import gaudi, nvidia_csv, script
from tests.support.pytests import CRASH, PYTEST, write_suite
from tests.support.software import install, virtual_environment

pytestmark = pytest.mark.slow

STARTED, COMPLETED = "ACTIONS_RUNNER_HOOK_JOB_STARTED", "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"
NO_DRIVER = {"hl-smi": script("habanalabs driver is not loaded or no AIPs available\n", 1)}


@pytest.fixture
def runner(tmp_path):
    return write_files(tmp_path / "runner", {"config.sh": ""})


def hook(runner, *words):
    return ci_matrix(runner.parent, "hook", words[0], runner.name, *words[1:])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def variables(runner):
    """As Runner.Listener reads them."""
    return dict(line.split("=", 1) for line in (runner / ".env").read_text("utf-8-sig").splitlines() if "=" in line)


class HookedJob(Job):
    def __init__(self, runner, *flags, tools=None):
        assert hook(runner, "install", *flags).code == 0
        super().__init__(runner.parent, tools or gaudi("1.19.1"), **variables(runner))

    def call(self, variable):
        return self.take_files(self.run("bash", "-e", "-o", "pipefail", self.env[variable]))


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"LANG=C.UTF-8\nNO_LINE_END=caf\xc3\xa9",
        b"\xef\xbb\xbfACTIONS_RUNNER_HOOK_JOB_STARTED=/opt/first.sh\r\n# a comment\r\n\r\nA=b\r\n",
        b"ACTIONS_RUNNER_HOOK_JOB_COMPLETED=/opt/old.sh\nACTIONS_RUNNER_HOOK_JOB_COMPLETED=/opt/last.sh\n",
    ],
)
def test_install_can_be_repeated_and_uninstall_restores_what_was_there(runner, content):
    if content is not None:
        (runner / ".env").write_bytes(content)
    before, others = contents(runner), variables(runner) if content else {}
    done = hook(runner, "install")
    assert done.code == 0 and "Restart the runner" in done.out
    installed, found = contents(runner), variables(runner)
    assert [found.pop(name) for name in (STARTED, COMPLETED)] == [
        f"{runner}/ci-matrix-hook/job-{event}.sh" for event in ("started", "completed")
    ]
    assert sorted(found.values()) == sorted(others.values())
    assert hook(runner, "install").code == 0 and contents(runner) == installed
    assert hook(runner, "uninstall").code == 0 and contents(runner) == before
    assert "not installed" in hook(runner, "uninstall").out and contents(runner) == before


def test_what_the_owner_changes_in_between_is_kept(runner):
    hook(runner, "install")
    with (runner / ".env").open("a") as file:
        file.write(f"LATER=1\n{STARTED}=/opt/later.sh\n")
    (runner / "ci-matrix-hook/lib/ci_matrix/of_an_old_version.py").touch()
    assert "/opt/later.sh" in hook(runner, "install").out
    assert "ci-matrix-hook" in variables(runner)[STARTED] and not list(runner.rglob("of_an_old_version.py"))
    hook(runner, "uninstall")
    assert (runner / ".env").read_text() == f"LATER=1\n{STARTED}=/opt/later.sh\n"


@pytest.mark.parametrize(
    ("name", "files", "flags", "cause"),
    [
        ("home", {"notes": ""}, [], "not a runner's folder"),
        ("my runner", {"config.sh": ""}, [], "has a space"),
        ("runner", {"config.sh": "", ".env": "A=b".encode("utf-16")}, [], "not UTF-8"),
        ("runner", {"config.sh": "", "ci-matrix-hook/mine.sh": ""}, [], "move it away"),
        ("runner", {"config.sh": ""}, ["--stall-timeout", "15"], "--stall-timeout"),
        ("runner", {"config.sh": ""}, ["--progress", "("], "not a regular expression"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, name, files, flags, cause):
    folder = write_files(tmp_path / name, files)
    before = contents(folder)
    done = hook(folder, "install", *flags)
    assert done.code == 2 and cause in done.err
    hook(folder, "uninstall")
    assert contents(folder) == before


def test_uninstall_leaves_a_running_runner_its_scripts_until_it_has_restarted(runner):
    (runner / "bin").mkdir()
    shutil.copy(shutil.which("cat"), runner / "bin/Runner.Listener")
    (runner / "mine.sh").write_text("echo mine")
    (runner / ".env").write_text(f"{STARTED}={runner}/mine.sh\n")
    before, job = contents(runner), HookedJob(runner)
    with subprocess.Popen(["./bin/Runner.Listener"], cwd=runner, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        cat.stdin.write(b"up\n")
        cat.stdin.flush()
        cat.stdout.readline()
        assert "run this again" in hook(runner, "uninstall").out
    done = job.call(STARTED)
    assert (done.returncode, done.stdout, job.call(COMPLETED).returncode) == (0, "mine\n", 0)
    assert hook(runner, "uninstall").code == 0 and contents(runner) == before


@pytest.mark.parametrize("variable", [STARTED, COMPLETED])
def test_an_earlier_hook_that_fails_still_fails_the_job(runner, variable):
    (runner / "mine.sh").write_text("(exit 5)\necho went on")
    (runner / ".env").write_text(f"{variable}={runner}/mine.sh\n")
    done = HookedJob(runner).call(variable)
    assert done.returncode == 5 and "went on" not in done.stdout


def test_a_hook_from_the_services_environment_still_runs(runner):
    (runner / "mine.sh").write_text("echo from the service")
    job = HookedJob(runner, "--preflight", "off")
    worker = f"{STARTED}={job.env[STARTED]} sh -c 'bash -e ${STARTED}; exit'; exit"
    assert job.run("sh", "-c", worker, **{STARTED: f"{runner}/mine.sh"}).stdout.startswith("from the service\n")
    assert job.run("sh", "-c", worker).stdout.count("hook guards") == 1  # and ours is not taken for an earlier one


@pytest.mark.parametrize(
    ("tools", "flags", "code", "annotation"),
    [
        (gaudi("1.19.1"), ["--preflight", "enforce"], 0, None),
        ({"true": "#!/bin/sh"}, ["--preflight", "enforce"], 0, None),
        (NO_DRIVER, [], 0, "::warning"),
        (NO_DRIVER, ["--preflight", "enforce"], 1, "::error"),
        (NO_DRIVER, ["--preflight", "off"], 0, None),
    ],
)
def test_only_a_fault_under_enforce_stops_a_job_and_the_owner_hears_of_it_once(runner, tools, flags, code, annotation):
    job = HookedJob(runner, *flags, "--on-fault", "cat >> faults; echo for the owner only; exit 9", tools=tools)
    done = job.call(STARTED)
    said = [line.split()[0] for line in done.stdout.splitlines() if line.startswith("::")]
    assert (done.returncode, said) == (code, [annotation] if annotation else []), done.stdout
    step = job.plain_step("echo clean-up")
    assert (step.returncode, job.call(COMPLETED).returncode) == (0, 0) and step.stdout.endswith("clean-up\n")
    faults = [json.loads(line) for path in runner.glob("faults") for line in path.read_text().splitlines()]
    assert [fault["verdict"] for fault in faults] == ["runner-fault"] * bool(annotation)
    assert "for the owner only" not in done.stdout


def test_the_hook_can_resume_the_tests_of_every_job(runner):
    job = HookedJob(runner, "--resume-tests")
    job.call(STARTED)
    write_suite(job.folder, CRASH, "pass")
    assert (
        "1 failed, 1 passed"
        in job.plain_step(shlex.join([*PYTEST, "test_it.py"]), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1").stdout
    )


def test_a_device_that_is_lost_during_a_job_reaches_the_owners_command(runner):
    job = HookedJob(runner, "--on-fault", "cat >> faults", "--stall-timeout", "1s", "--on-hang", "stop")
    job.call(STARTED)
    tool = shutil.which("hl-smi", path=job.env["PATH"])
    (runner.parent / "broken").write_text(NO_DRIVER["hl-smi"])
    assert job.plain_step(f"cat broken > {tool}; sleep 600").returncode == 124
    assert not (runner / "faults").exists()
    job.call(COMPLETED)
    assert json.loads((runner / "faults").read_text())["verdict"] == "runner-fault"


def test_steps_that_the_hook_missed_are_named_once_the_job_is_over(runner):
    job = HookedJob(runner)
    job.call(STARTED)
    job.plain_step("echo missed", "/bin/sh {0}")
    assert job.plain_step("echo guarded").stdout == "guarded\n"
    assert job.call(COMPLETED).stdout.count("ran unguarded") == 1
    assert not job.read("GITHUB_STEP_SUMMARY")


def test_an_owners_command_that_hangs_is_stopped(runner, monkeypatch):
    monkeypatch.setattr(hook_main, "_ON_FAULT_SECONDS", 0.5)
    fault = Finding.of("device-missing", Verdict.RUNNER_FAULT, "gone")
    os.mkfifo(runner / "pipe")
    reader = os.open(runner / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert "was stopped" in hook_main.run_owners_command(f"sleep 600 > {runner}/pipe & wait", fault, runner)
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # its child has ended too
    os.close(reader)


def test_evidence_is_kept_within_its_bounds_and_links_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(hook_main, "_JOB_BYTES", 100)
    monkeypatch.setattr(hook_main, "_STORE_BYTES", 250)
    files = {"step-1/report.txt": "r" * 40, "step-1/stacks.txt": "s" * 60, "step-1/dump": "d" * 70}
    source, store = write_files(tmp_path / "job", files), tmp_path / "store"
    write_files(tmp_path, {"private/key": "k"})
    (source / "key").symlink_to(tmp_path / "private/key")
    (source / "folder").symlink_to(tmp_path / "private")
    assert not hook_main.keep_evidence(source / "folder", store / "0")
    for night in "1234":
        assert hook_main.keep_evidence(source, store / night)
        hook_main.prune_evidence(store)
    kept = sorted(str(path.relative_to(store)) for path in store.rglob("*") if path.is_file())
    assert kept == [f"{night}/step-1/{name}.txt" for night in "34" for name in ("report", "stacks")]
    monkeypatch.setattr(hook_main, "_MOST_JOBS", 1)
    hook_main.prune_evidence(store)
    assert [path.name for path in store.iterdir()] == ["4"]


@pytest.mark.parametrize(
    ("mode", "action", "code", "annotations"),
    [("enforce", False, 0, ["::warning"]), ("warn", False, 0, ["::warning"]), ("enforce", True, 0, [])],
)
def test_the_first_step_checks_the_software_unless_the_job_uses_the_action(runner, mode, action, code, annotations):
    job = HookedJob(runner, "--preflight", mode, tools=gaudi("1.18.0"))
    environment = runner.parent / "venv"
    install(virtual_environment(environment), "habana_torch_plugin-1.20.0.543")
    job.env.update(PATH=f"{environment}/bin:{job.env['PATH']}", VIRTUAL_ENV=str(environment))
    assert job.call(STARTED).returncode == 0
    if action:
        job.preflight(preflight="off")
    done = job.plain_step("echo the tests ran")
    said = [line.split()[0] for line in done.stdout.splitlines() if line.startswith("::")]
    assert (done.returncode, said, "the tests ran" in done.stdout) == (code, annotations, not code), done.stdout
    assert job.plain_step("echo later").stdout == "later\n"
    is_stopped = mode == "enforce" and not action
    (runner.parent / "train.py").write_text(f"import time; time.sleep({30 if is_stopped else 3})")
    assert job.plain_step("python train.py").returncode == is_stopped


def test_the_launcher_of_another_release_still_finds_the_first_steps_check(runner):
    job = HookedJob(runner)
    job.call(STARTED)
    done = job.run(f"{job.env['RUNNER_TEMP']}-ci-matrix-hook/lib/launcher", "hook-step")
    assert (done.returncode, done.stdout) == (0, "")


def test_a_job_that_hides_the_devices_is_not_warned_of_it(runner):
    job = HookedJob(runner, "--preflight", "enforce", tools={"nvidia-smi": script(nvidia_csv("550.120"))})
    job.call(STARTED)
    assert job.plain_step("echo on the CPU", CUDA_VISIBLE_DEVICES="").stdout == "on the CPU\n"


def log_job(runner, *steps, container="image", **message):
    """Writes the job's message as the runner logs it, beside an older job's log."""
    text = json.dumps({"steps": steps, "jobContainer": container, **message}, indent=2)
    log = f"[INFO Worker] Job message:\n {text}\n[INFO JobRunner] Job ID"
    write_files(runner, {"_diag/Worker_20260101-000000-utc.log": "", "_diag/Worker_20260102-000000-utc.log": log})
    return runner / "_diag/Worker_20260102-000000-utc.log"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"container": None}, (False, False)),
        ({}, (True, False)),
        ({"environmentVariables": [{"key": "BASH_ENV"}]}, (True, True)),
        ({"outputs": '{"BASH_ENV": "/etc/mine"}'}, (True, True)),
        ({"script": 'echo "$BASH_ENV"'}, (True, False)),
        ({"steps": [{"type": "backgroundStepControl", "controlType": "wait", "stepIds": ["a"]}]}, (True, False)),
    ],
)
def test_the_newest_log_tells_of_the_job_though_masking_has_broken_its_json(runner, keys, expected):
    log = log_job(runner, **keys)
    log.write_text(log.read_text().replace("{", "***"))
    message = read_job_message(runner)
    assert (message.has_container, "BASH_ENV" in message.names) == expected


@pytest.mark.parametrize(("visible", "code"), [("", 0), ("0", 1)])
def test_a_job_that_may_hide_its_devices_is_stopped_for_a_fault_only_once_a_step_shows_otherwise(runner, visible, code):
    broken = {"nvidia-smi": script("Failed to initialize NVML: Driver/library version mismatch\n", 18)}
    job = HookedJob(runner, "--preflight", "enforce", tools=broken)
    log_job(runner, container=None, environmentVariables=[{"key": "CUDA_VISIBLE_DEVICES"}])
    assert job.call(STARTED).returncode == 0
    step = job.plain_step("echo ran", CUDA_VISIBLE_DEVICES=visible)
    assert (step.returncode, "::error" in step.stdout) == (code, bool(code)), step.stdout


def test_the_hook_stays_out_of_a_container_that_it_cannot_reach_and_says_so(runner):
    job = HookedJob(runner, "--on-hang", "stop")
    log_job(runner)
    before = dict(job.env)
    assert "does not guard this job, since it cannot reach the Docker socket" in job.call(STARTED).stdout
    assert job.env == before


def test_in_kubernetes_mode_the_shells_are_added_to_path(runner):
    job = HookedJob(runner)
    log_job(runner)
    job.env.update(ACTIONS_RUNNER_CONTAINER_HOOKS="k8s/index.js", ACTIONS_RUNNER_POD_NAME="pod")
    job.call(STARTED)
    assert job.env["PATH"].startswith("/__w/temp-ci-matrix-hook/guarded-shells:")


def test_a_step_that_clears_the_temporary_folder_leaves_the_next_guarded_and_the_hook_leaves_nothing(runner):
    job = HookedJob(runner, "--on-hang", "stop", "--stall-timeout", "1s")
    job.call(STARTED)
    job.plain_step("true", "/bin/sh {0}")
    done = job.plain_step('rm -rf "$RUNNER_TEMP"/*; echo cleared')
    assert (done.returncode, done.stdout, job.plain_step("sleep 600").returncode) == (0, "cleared\n", 124)
    said = job.call(COMPLETED).stdout
    assert "evidence is kept" in said and "run step 1 ran unguarded" in said and not list(runner.parent.glob("temp-*"))
