"""The shells that the action puts on PATH, run as the runner would. tests/e2e has them on the runner itself."""

import json
import shutil
import zipfile

import pytest

from ci_matrix.agent.steps import script_key
from tests.support.action import Job
from tests.support.machines import GAUDI_IMAGE, gaudi
from tests.support.programs import CHECKOUT

pytestmark = pytest.mark.slow

IMAGE = GAUDI_IMAGE.format("1.20.0")


def started(folder, guard_steps="", variables=None, **inputs):
    job = Job(folder, gaudi("1.19.1"), **(variables or {}))
    done = job.preflight(image=IMAGE, guard_steps=guard_steps, **inputs)
    assert done.returncode == 0 and job.record().verdict == "ok", done.stdout
    return job


def causes(record):
    return [finding.message for finding in record.unguarded]


@pytest.mark.parametrize("shell", ["bash -e {0}", "bash --noprofile --norc -e -o pipefail {0}", "sh -e {0}"])
def test_a_step_keeps_its_shell_flags_and_exit_code(tmp_path, shell):
    job = started(tmp_path)
    script = 'echo "$- ${BASH_VERSION:+bash}"; set -o; trap; umask; echo $SHLVL; exit 7'
    (tmp_path / "script").write_text(script)
    bare = job.run(*f"/bin/{shell}".format("script").split())
    wrapped = job.plain_step(script, shell)
    assert (wrapped.returncode, wrapped.stdout) == (7, bare.stdout)
    assert [(step.verdict, step.exit_code) for step in job.finish("failure").steps] == [("failed", 7)]


@pytest.mark.parametrize("guard", ["", "off"])
def test_a_step_keeps_its_variables_and_reads_bash_env_once(tmp_path, guard):
    (tmp_path / "shinit").write_text("echo read BASH_ENV")
    odd = {"my-flag": "it's\n$two lines", "BASH_FUNC_module%%": "() { echo loaded $1; }", "home": "mine", "name": "too"}
    job = started(tmp_path)
    script = "printenv my-flag; module cuda; echo $home $name; env | grep -c ^_cm_"
    done = job.plain_step(script, BASH_ENV=str(tmp_path / "shinit"), CI_MATRIX_GUARD=guard, **odd)
    assert done.stdout == "read BASH_ENV\nit's\n$two lines\nloaded cuda\nmine too\n0\n"


@pytest.mark.parametrize(("trap", "code"), [("", 0), ("-", 141)])
def test_a_step_ignores_sigpipe_if_the_runner_does(tmp_path, trap, code):
    job = started(tmp_path)
    script = "{ while echo line; do :; done 2>/dev/null; } | head -1 && ! env | grep SIGPIPE"
    (tmp_path / "temp/11111111-1111-1111-1111-111111111111.sh").write_text(script)
    done = job.run("/bin/sh", "-c", f"trap '{trap}' PIPE; exec bash -o pipefail $RUNNER_TEMP/1*.sh")
    assert (done.returncode, done.stdout, len(job.finish().steps)) == (code, "line\n", 1)


def test_path_is_the_same_from_step_to_step_where_docker_is_installed(tmp_path):
    job = Job(tmp_path, {"docker": '#!/bin/sh\necho "$@"'})
    own = job.env["PATH"]
    job.preflight(guard_steps="all")
    steps = [job.plain_step("echo $PATH", CI_MATRIX_GUARD=guard) for guard in ("", "off", "")]
    assert {step.stdout.splitlines()[-1] for step in steps} == {f"{job.env['CI_MATRIX_HOME']}/bin:{own}"}
    assert job.plain_step("docker run image").stdout.startswith("run --label CI_MATRIX_STEP_")
    assert job.plain_step("docker run image", CI_MATRIX_GUARD="off").stdout == "run image\n"


def test_a_step_whose_own_path_has_no_shell_runs(tmp_path):
    job = started(tmp_path)
    job.env["PATH"] = f"{job.env['CI_MATRIX_HOME']}/guarded-shells:/own"
    assert job.plain_step("echo $PATH").stdout == "/own\n"


def in_a_container_that_takes_no_links(folder, **variables):
    """Links are made only where RUNNER_TEMP is a real container's."""
    return started(folder, variables={"CI_MATRIX_CONTAINER_ID": "1", "DOCKER_HOST": "unix:///none", **variables})


@pytest.mark.parametrize("own", [None, "shinit", "$PWD/shinit", "~/shinit"])
@pytest.mark.parametrize("flags", ["-e", "-eux"])
def test_bash_env_leads_a_step_with_its_own_path_to_the_guard_and_changes_nothing(tmp_path, own, flags):
    (tmp_path / "shinit").write_text("echo read BASH_ENV")
    job = in_a_container_that_takes_no_links(tmp_path, HOME=str(tmp_path), **({"BASH_ENV": own} if own else {}))
    script, path = 'echo "${BASH_ENV-none} $PATH $SHLVL $-"; bash -c "echo inner"; exit 3', "/own:/usr/bin:/bin"
    done = job.plain_step(script, f"/bin/bash {flags} {{0}}", PATH=path)
    assert [step.exit_code for step in job.finish().steps] == [3]
    not_a_step = job.run("/bin/bash", "-c", 'echo "${BASH_ENV-none}"').stdout
    assert not_a_step == (f"read BASH_ENV\n{own}\n" if own else "none\n")
    job.env.pop("BASH_ENV")
    assert (
        done.stdout
        == job.plain_step(script, f"/bin/bash {flags} {{0}}", PATH=path, **({"BASH_ENV": own} if own else {})).stdout
    )


def test_a_login_shell_that_only_bash_env_reaches_reads_its_profile_once(tmp_path):
    (tmp_path / ".bash_profile").write_text("echo read the profile")
    job = in_a_container_that_takes_no_links(tmp_path, HOME=str(tmp_path))
    assert job.plain_step("true", "/bin/bash -l {0}").stdout.count("read the profile") == 1
    assert "could not reach its shell" in causes(job.finish())[0]


def test_without_links_a_step_sees_the_real_shells_and_the_path_that_it_hands_on_stays_guarded(tmp_path):
    job = in_a_container_that_takes_no_links(tmp_path)
    shown = job.plain_step('command -v bash; echo "PATH=/own:$PATH" >> "$GITHUB_ENV"', "sh -e {0}").stdout
    assert shown == f"{shutil.which('bash')}\n" and job.plain_step("echo $PATH", "sh {0}").stdout.startswith("/own:")
    assert job.plain_step("kill $$", "sh {0}").stdout == "" and len(job.finish().steps) == 3


def test_a_shell_that_a_script_starts_through_a_link_keeps_its_name_and_is_not_guarded_again(tmp_path):
    job = started(tmp_path)
    (tmp_path / "sbin").mkdir()
    (tmp_path / "sbin/sh").symlink_to(f"{job.env['CI_MATRIX_HOME']}/guarded-shells/sh")
    job.env["PATH"] = f"{tmp_path}/sbin:{job.env['PATH']}"
    assert job.plain_step("""sh -c 'echo $0'; [ -n "$AGAIN" ] || AGAIN=1 sh "$0" """).stdout == "sh\nsh\n"
    assert len(job.finish().steps) == 1


@pytest.mark.parametrize("clearing", ['rm -rf "$RUNNER_TEMP"/*', 'find "$RUNNER_TEMP" -mindepth 1 -delete'])
def test_steps_go_on_and_stay_guarded_once_one_has_cleared_the_temporary_folder(tmp_path, clearing):
    job = Job(tmp_path, {"docker": "#!/bin/sh\necho docker"})
    job.preflight(guard_steps="all")
    uses = 'docker ps; touch "$CI_MATRIX_HEARTBEAT"; echo {} >"$CI_MATRIX_SETTINGS_FILE"'
    assert job.plain_step(f"{uses}; {clearing}; {uses}").stdout == "docker\ndocker\n"
    assert job.plain_step("echo ran", "ci-matrix guard -- sh {0}").stdout == "ran\n"
    assert [(step.name, step.exit_code) for step in job.finish().steps] == [("run step 1", 0), ("run step 2", 0)]


def test_a_shell_behind_nice_is_guarded_and_runs_as_well_once_our_files_have_gone(tmp_path):
    job = started(tmp_path)
    assert job.plain_step("echo ran", "nice -n 0 /bin/sh {0}").stdout == "ran\n" and len(job.finish().steps) == 1
    done = job.plain_step('rm -rf "$CI_MATRIX_HOME"')
    assert done.returncode == 0 and "later steps run unguarded" in done.stdout
    assert job.plain_step("echo ran", "nice -n 0 /bin/sh {0}").stdout == "ran\n"


def test_an_earlier_jobs_files_are_neither_used_nor_uploaded(tmp_path):
    for name in ("temp-ci-matrix/steps/1.json", "temp/ci-matrix/artifact/evidence/output.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text('{"name": "yesterday", "verdict": "hung"}')
    job = Job(tmp_path, gaudi("1.19.1"))
    job.preflight(image=IMAGE)
    assert job.finish().steps == [] and "yesterday" not in job.uploaded()


def test_a_step_has_the_name_that_render_gives_its_script(tmp_path):
    job = started(tmp_path, plan=json.dumps({"steps": {script_key("make\n"): "Build", script_key("true"): "Tidy"}}))
    job.plain_step("make() { :; }; make")
    job.plain_step("true", "/bin/sh {0}")
    job.plain_step("make", **{"BASH_FUNC_make%%": "() { :; }"})
    record = job.finish()
    assert [(step.name, step.number) for step in record.steps] == [("run step 1", 1), ("Build", 3)]
    assert causes(record)[0].startswith("Tidy (run step 2) ran unguarded")


def test_a_step_sees_the_real_shells_and_those_that_it_starts_are_not_wrapped(tmp_path):
    job = started(tmp_path)
    done = job.plain_step('command -v bash; [ -n "$AGAIN" ] || AGAIN=1 bash "$0"')
    assert done.stdout.split() == [shutil.which("bash")] * 2
    assert job.run("bash", "-c", "echo not a step").stdout == "not a step\n"
    assert len(job.finish().steps) == 1


@pytest.mark.parametrize(
    ("script", "shell", "seconds"),
    [
        ("true", "ci-matrix guard --stall-timeout 1h -- bash -e {0}", 3600),
        ("true", "ci-matrix guard -- ci-matrix-sh -e {0}", 900),
        ("cd .\nci-matrix guard --stall-timeout 1h -- true", "bash -e {0}", 3600),
        ("# not ci-matrix guard -- true", "bash -e {0}", 900),
    ],
)
def test_a_step_that_names_the_guard_gets_one_guard(tmp_path, script, shell, seconds):
    job = started(tmp_path)
    assert job.plain_step(script, shell).returncode == 0
    assert [step.stall_timeout_seconds for step in job.finish().steps] == [seconds]


def test_the_shells_come_first_again_after_a_step_adds_a_bash_of_its_own(tmp_path):
    job = started(tmp_path)
    job.plain_step('mkdir env; ln -s /bin/bash env/bash; printf %s "$PWD/env" >> "$GITHUB_PATH"')
    assert job.plain_step("command -v bash").stdout == f"{tmp_path}/env/bash\n"
    assert len(job.finish().steps) == 2


def test_each_step_that_ran_unguarded_is_named_once_with_the_cause(tmp_path):
    job = Job(tmp_path, gaudi("1.19.1"))
    job.plain_step("echo early")
    job.preflight(image=IMAGE, guard_steps="all")
    job.plain_step("echo exempt", CI_MATRIX_GUARD="off")
    job.plain_step("echo named exempt", "ci-matrix guard --timeout 1m -- sh {0}", CI_MATRIX_GUARD="OFF")
    job.plain_step("echo absolute", "/bin/bash {0}")
    (tmp_path / "temp/11111111-1111-1111-1111-111111111111").write_bytes(b"\x1f\x8b an action's download")
    told = job.plain_step("echo guarded").stdout
    job.plain_step("TOKEN=hidden true", "/bin/sh {0}")
    record = job.finish()
    expected = [
        "run step 1 ran unguarded, since it came before",
        "run step 2 ran unguarded, since it sets CI_MATRIX_GUARD=off",
        "run step 3 ran unguarded, since it sets CI_MATRIX_GUARD=off",
        "run step 4 ran unguarded, since its shell is not",
        "run step 6 ran unguarded, since its shell is not",
    ]
    assert len(record.steps) == 1 and all(map(str.__contains__, causes(record), expected))
    assert len(causes(record)) == 5 == job.read("GITHUB_STEP_SUMMARY").count("ran unguarded, since")
    assert told.count("[unguarded-step]") == 4 and job.finished.stdout.count("[unguarded-step]") == 1


@pytest.mark.parametrize("container", ["", "1"])
def test_under_named_only_named_steps_are_guarded(tmp_path, container):
    job = started(tmp_path, "named", {"CI_MATRIX_CONTAINER_ID": container, "DOCKER_HOST": f"unix://{tmp_path}/none"})
    job.plain_step("echo plain")
    job.plain_step("echo named", "ci-matrix guard -- bash -e {0}")
    record = job.finish()
    assert (len(record.steps), record.guarded) == (1, False)
    assert causes(record) == ["run step 1 ran unguarded, since its shell does not name the guard"]


@pytest.mark.parametrize(("on_hang", "guarded"), [("", True), ("warn", False)])
def test_the_record_says_whether_a_hang_would_be_stopped(tmp_path, on_hang, guarded):
    assert started(tmp_path, on_hang=on_hang).record().guarded is guarded


@pytest.mark.parametrize(
    ("driver", "on_hang", "code"), [("1.18.0", "stop", 124), ("1.18.0", "warn", 124), ("1.19.1", "stop", 0)]
)
def test_a_step_has_the_short_stall_limit_only_once_preflight_has_stopped_the_job(tmp_path, driver, on_hang, code):
    job = Job(tmp_path, gaudi(driver))
    job.preflight(image=IMAGE, guard_steps="all", on_hang=on_hang)
    with (tmp_path / "temp-ci-matrix/lib/ci_matrix/agent/job.py").open("a") as agent:
        agent.write("CLEAN_UP_SECONDS /= 240\n")
    assert job.plain_step("for i in $(seq 15); do echo removed $i; sleep 0.1; done").returncode == 0
    assert job.plain_step(f"sleep {600 if code else 1.5}").returncode == code


def test_a_python_that_a_step_removed_is_replaced(tmp_path):
    job = started(tmp_path)
    interpreter = tmp_path / "temp-ci-matrix/lib/interpreter"
    interpreter.unlink()
    interpreter.symlink_to(tmp_path / "deleted-environment/python")
    assert job.plain_step("echo ran").stdout == "ran\n" and len(job.finish().steps) == 1


def test_a_damaged_agent_costs_the_guard_and_not_the_job(tmp_path):
    job = Job(tmp_path, gaudi("1.19.1"), TMPDIR=str(tmp_path))
    job.action = tmp_path / "action"
    shutil.copytree(CHECKOUT / "ci_matrix", job.action / "ci_matrix", ignore=shutil.ignore_patterns("__pycache__"))
    (job.action / "ci_matrix/agent/job.py").write_text("cut off (")
    done = job.preflight(guard_steps="all")
    assert done.returncode == 0 and "Preflight itself failed" in job.read("GITHUB_STEP_SUMMARY")
    assert job.plain_step("exit 3").returncode == 3 and job.step("exit 4").returncode == 4


def test_a_folder_that_cannot_be_written_costs_the_guard_and_not_the_job(tmp_path):
    (tmp_path / "file").touch()
    job = Job(tmp_path, RUNNER_TEMP=str(tmp_path / "file/temp"))
    done = job.preflight(guard_steps="all")
    assert done.returncode == 0 and "nothing is checked or guarded" in job.read("GITHUB_STEP_SUMMARY")
    assert job.plain_step("echo ran").stdout == "ran\n"


def test_a_projects_copy_is_unpacked_and_cleared_from_the_workspace_even_when_preflight_stops(tmp_path):
    job = Job(tmp_path, gaudi("1.18.0"), GITHUB_WORKSPACE=str(tmp_path), CI_MATRIX_CLEAR=".ci-matrix")
    job.action = tmp_path / ".ci-matrix"
    (job.action / "ci_matrix/agent").mkdir(parents=True)
    with zipfile.ZipFile(job.action / "ci_matrix.zip", "w") as archive:
        for path in (path for suffix in ("py", "json", "sh") for path in CHECKOUT.glob(f"ci_matrix/**/*.{suffix}")):
            archive.write(path, path.relative_to(CHECKOUT))
    for path in CHECKOUT.glob("ci_matrix/agent/*.sh"):
        shutil.copy(path, job.action / "ci_matrix/agent")
    assert job.preflight(image=IMAGE).returncode == 1
    assert job.finish("failure").verdict == "mismatch" and not job.action.exists()
