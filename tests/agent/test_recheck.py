"""The check after a step, with real environments, a stand-in for nvidia-smi and a compiled libcuda."""

import json
import os
import sys

import pytest

from ci_matrix.agent import pythons, recheck
from ci_matrix.agent.job import JobState, current_job
from ci_matrix.agent.preflight import Request, TrackedHost, check
from ci_matrix.agent.pythons import PythonUse
from ci_matrix.agent.record import Step
from ci_matrix.core.findings import Verdict
from ci_matrix.core.versions import Bound
from ci_matrix.vendors.model import Host, Needs, TeamRule
from ci_matrix.vendors.registry import parse_software
from tests.support.action import Job
from tests.support.machines import gaudi, install_tools, npu_table, nvidia_csv, script
from tests.support.software import install, install_torch, libcuda, virtual_environment

pytestmark = pytest.mark.slow

H100 = "NVIDIA H100 80GB HBM3"
PASSED = Step("s", Verdict.PASSED)
FAILED, HUNG = Step("s", Verdict.FAILED, exit_code=3), Step("s", Verdict.HUNG, exit_code=124)
TOO_NEW, FITTING = "torch-2.11.0+cu130", "torch-2.6.0+cu124"


def smi(devices=2, **details):
    return script(nvidia_csv("550.120", [H100] * devices, **details))


class Machine:
    """Two H100s on a driver for CUDA 12.4, with a job's folder."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.setenv = folder, monkeypatch.setenv
        monkeypatch.chdir(folder)
        self.setenv("PATH", f"{self.set_tool(smi())}:{os.defpath}")
        self.setenv("LD_LIBRARY_PATH", self.set_driver())
        self.setenv("CI_MATRIX_HOME", str(folder / "home"))

    def set_tool(self, text):
        return install_tools(self.folder / "tools", {"nvidia-smi": text})

    def set_driver(self, **answers):
        return libcuda(self.folder / "lib", devices=2, **answers)

    def preflight(self, state=None, **details):
        request, job = Request("runner-x", **details), JobState(str(self.folder / "home"), **state or {})
        result = check(request)
        job.save()
        recheck.save_baseline(job, request, result)
        return result

    def after(self, step, *uses):
        return recheck.check_again(current_job(), step, uses)

    def file_for_next_steps(self, variable, text):
        (self.folder / variable).write_text(text)
        self.setenv(variable, str(self.folder / variable))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def summary(step):
    return step.verdict, [(finding.rule, finding.level) for finding in step.findings]


def is_told(step):
    return summary(step) == ("passed", [("cuda-driver", "warning")])


def is_blamed(step):
    return (step.verdict, [(f.verdict, f.level) for f in step.findings]) == ("failed", [("mismatch", "warning")])


def test_a_wheel_that_is_only_found_warns_and_is_blamed_for_a_failure_while_it_is_there(machine):
    machine.preflight()
    folder = install(virtual_environment(machine.folder / "any-name"), TOO_NEW)
    step = machine.after(PASSED)
    assert is_told(step) and not current_job().stopped_by and current_job().steps() == [step]
    assert is_blamed(machine.after(FAILED)) and not current_job().stopped_by
    (folder / f"{TOO_NEW}.dist-info").rmdir()
    assert machine.after(FAILED) is FAILED


def use_of(machine, name, is_tests=False, **variables):
    return PythonUse(str(machine.folder / name / "bin/python"), "/", {**os.environ, **variables}, is_tests)


def test_of_several_environments_a_failure_is_put_down_to_the_one_that_was_used(machine):
    machine.preflight()
    install(virtual_environment(machine.folder / "docs"), TOO_NEW)
    virtual_environment(machine.folder / "bare")
    machine.after(PASSED)
    assert is_blamed(machine.after(FAILED, use_of(machine, "bare")))
    assert machine.after(FAILED, use_of(machine, "bare", is_tests=True)) is FAILED
    install(virtual_environment(machine.folder / "tests"), FITTING)
    machine.after(PASSED)
    assert machine.after(FAILED) is machine.after(FAILED, use_of(machine, "tests")) is FAILED
    assert is_blamed(machine.after(FAILED, use_of(machine, "docs")))
    assert machine.after(FAILED, use_of(machine, "docs", CUDA_VISIBLE_DEVICES="")) is FAILED


def test_a_step_that_hides_every_device_is_told_of_neither_wheels_nor_faults(machine):
    machine.preflight()
    machine.setenv("CUDA_VISIBLE_DEVICES", "")
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    machine.set_tool(script("No devices were found\n", 6))
    assert machine.after(PASSED) is PASSED and machine.after(FAILED) is FAILED


def test_a_new_python_is_asked_for_its_folders_only_once(machine, monkeypatch):
    machine.preflight()
    virtual_environment(machine.folder / ".venv")
    machine.file_for_next_steps("GITHUB_PATH", f"{machine.folder}/.venv/bin\n")
    machine.after(PASSED)
    monkeypatch.delattr("subprocess.Popen")
    assert machine.after(PASSED) is PASSED


def test_preflight_warn_tells_once_and_stops_nothing(machine, capsys):
    machine.preflight({"preflight": "warn"})
    machine.file_for_next_steps("GITHUB_STEP_SUMMARY", "")
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    step = machine.after(PASSED)
    assert (*summary(step), step.exit_code) == ("passed", [("cuda-driver", "warning")], None)
    assert not current_job().stopped_by and machine.after(PASSED) is PASSED
    assert "torch 2.11.0" in (machine.folder / "GITHUB_STEP_SUMMARY").read_text()
    output = capsys.readouterr()
    assert (output.out, output.err.count("::warning")) == ("", 1)


def test_a_wheel_that_fits_is_recorded_in_silence_and_then_costs_no_process(machine, monkeypatch, capsys):
    machine.preflight()
    install(virtual_environment(machine.folder / ".venv"), FITTING)
    assert summary(machine.after(PASSED)) == ("passed", [("cuda-driver", "note")])
    monkeypatch.delattr("subprocess.Popen")
    assert machine.after(PASSED) is PASSED and capsys.readouterr().err == ""


def test_forward_compatibility_that_the_step_gives_to_the_next_ones_counts(machine):
    machine.preflight()
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    compat = libcuda(machine.folder / "compat", version=13000)
    machine.file_for_next_steps(
        "GITHUB_ENV", f"LD_LIBRARY_PATH<<END\n{compat}\nEND\n\nNOTES<<END\nLD_LIBRARY_PATH=/\nEND\n"
    )
    assert summary(machine.after(PASSED)) == ("passed", [("cuda-driver", "note")])


def test_the_teams_line_wins_after_a_step_too(machine):
    rule = TeamRule(parse_software("cuda 13"), (Bound(">=", "550"),), Verdict.OK, "seen", "ci-matrix.yaml:3")
    machine.preflight(team_rules=(rule,))
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    assert summary(machine.after(PASSED)) == ("passed", [("team-rule", "note")])


def test_an_environment_that_an_earlier_job_left_counts_only_once_it_is_on_path(machine):
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    assert not machine.preflight().stopped_by and machine.after(PASSED) is PASSED and machine.after(FAILED) is FAILED
    machine.file_for_next_steps("GITHUB_PATH", f"{machine.folder}/.venv/bin\n")
    assert is_told(machine.after(PASSED))


def test_a_step_that_takes_ownership_of_a_left_over_environment_has_not_installed_it(machine):
    folder = install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    machine.preflight()
    os.chown(folder / f"{TOO_NEW}.dist-info", os.geteuid(), os.getegid())
    assert machine.after(PASSED) is PASSED


@pytest.mark.parametrize(
    ("home", "mark", "variable"),
    [
        ("checkout/.venv", "pyvenv.cfg", None),
        ("a/b/temp/conda_env", "conda-meta", ("RUNNER_TEMP", "a/b/temp")),
        ("a/b/workspace/env", "pyvenv.cfg", ("GITHUB_WORKSPACE", "a/b/workspace")),
        ("a/b/env", "conda-meta", ("CONDA_PREFIX", "a/b/env")),
    ],
)
def test_an_environment_that_is_not_on_path_is_found_in_the_usual_places(machine, home, mark, variable):
    machine.preflight()
    install(machine.folder / home / "lib/python3.12/site-packages", TOO_NEW)
    if variable:
        machine.setenv(*variable)
    assert machine.after(PASSED) is PASSED
    (machine.folder / home / mark).touch()
    assert is_told(machine.after(PASSED))


def machine_wide_python(machine):
    """Gives the user's own folder of packages, which does not exist yet, of a Python that is no virtual environment."""
    (machine.folder / "tools/python3").symlink_to(os.path.realpath(sys.executable))
    machine.setenv("PYTHONUSERBASE", str(machine.folder / "user"))
    return machine.folder / "user/lib/python{}.{}/site-packages".format(*sys.version_info)


def test_the_machines_own_python_is_not_blamed_until_the_job_installs_into_it(machine):
    folder = install(machine_wide_python(machine), TOO_NEW, "cupy_cuda12x-14.0.0")
    assert machine.preflight().verdict == "warn" and machine.after(FAILED) is FAILED
    (folder / f"{TOO_NEW}.dist-info").rmdir()
    install(folder, "torch-2.12.0+cu130")
    assert is_blamed(machine.after(FAILED))


def test_an_install_for_the_user_is_seen(machine):
    folder = machine_wide_python(machine)
    machine.preflight()
    install(folder, TOO_NEW)
    assert is_told(machine.after(PASSED))


def test_a_python_that_a_step_switches_to_is_read(machine):
    install(machine_wide_python(machine), TOO_NEW)
    machine.setenv("PYTHONUSERBASE", "/nowhere")
    machine.preflight()
    (machine.folder / "conda").mkdir()
    (machine.folder / "conda/python").symlink_to(os.path.realpath(sys.executable))
    machine.file_for_next_steps("GITHUB_PATH", f"{machine.folder}/conda\n")
    machine.file_for_next_steps("GITHUB_ENV", f"PYTHONUSERBASE={machine.folder}/user\n")
    assert is_told(machine.after(PASSED))


def test_preflight_stops_a_job_only_for_the_packages_of_its_image(machine):
    machine.setenv("PYTHONPATH", str(install(machine.folder / "packages", TOO_NEW)))
    assert machine.preflight(in_image=True).stopped_by.rule == "cuda-driver"
    assert (machine.preflight().verdict, machine.preflight(image="acme/ci").verdict) == ("warn", "unknown")


@pytest.mark.parametrize(
    ("details", "software"),
    [
        ({}, "cuda 13.0"),
        ({"in_image": True}, "cuda 13.0"),
        ({"needs": Needs(parse_software("cuda"))}, "cuda 13.0"),
        ({"needs": Needs(parse_software("cuda 12.4")), "in_image": True}, "cuda 13.0"),
        ({"needs": Needs(parse_software("rocm 7.0")), "in_image": True}, "rocm 7.0"),
        ({"needs": Needs(parse_software("cuda 12.4"))}, "cuda 12.4"),
        ({"image": "acme/ci"}, "None"),
    ],
)
def test_preflight_reads_the_toolkit_only_where_the_job_would_use_it(machine, details, software):
    machine.setenv("CUDA_VERSION", "13.0")
    assert str(machine.preflight(**details).software) == software


def test_preflight_looks_first_at_the_vendor_that_the_job_or_the_runner_file_names(machine):
    install_tools(machine.folder / "tools", gaudi("1.20.0"))
    assert machine.preflight().host.kind == "gaudi"
    assert machine.preflight(needs=Needs(parse_software("cuda"))).host.kind == "cuda"
    assert machine.preflight(fleet=(TrackedHost(Host("cuda")),)).host.kind == "cuda"


def test_preflight_takes_the_machines_own_toolkit_from_an_image_that_holds_two(machine):
    machine.setenv("CUDA_VERSION", "13.0")
    machine.setenv("CMPLR_ROOT", "/opt/intel/oneapi/compiler/2025.0")
    (machine.folder / "tools/nvidia-smi").unlink()
    assert machine.preflight(in_image=True).software.kind == "cuda"
    install_tools(machine.folder / "tools", {"xpu-smi": script("Intel XPU-SMI v2.0  Driver: 17AB\n")})
    assert machine.preflight(in_image=True).software.kind == "xpu"


def test_preflight_counts_the_devices_that_the_start_up_file_leaves(machine):
    (machine.folder / "shinit").write_text("export CUDA_VISIBLE_DEVICES=0")
    machine.set_tool(script(nvidia_csv("550.120", [H100] * 2).rpartition("None")[0] + "Reset\n"))
    assert machine.preflight().stopped_by
    machine.setenv("BASH_ENV", str(machine.folder / "shinit"))
    assert not machine.preflight().stopped_by


def test_where_preflight_found_no_machine_nothing_is_checked_again(machine):
    (machine.folder / "tools/nvidia-smi").unlink()
    assert not machine.preflight().stopped_by
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    assert machine.after(FAILED) is FAILED


def test_the_hosts_wheels_are_not_those_of_an_image_that_the_steps_start(machine):
    machine.preflight({"image_on_host": True}, image_on_host=True)
    install(virtual_environment(machine.folder / ".venv"), TOO_NEW)
    assert machine.after(PASSED) is PASSED


def test_a_python_that_does_not_start_has_no_packages():
    assert pythons.ask_python("/bin/false") == (None, [])


@pytest.mark.parametrize(
    ("tool", "error", "rule"),
    [
        (smi(devices=1), 0, "device-missing"),
        (script("No devices were found\n", 6), 0, "device-missing"),
        (smi(action="Reset"), 0, "device-error"),
        (smi(), 999, "cuda-init"),
    ],
)
def test_a_device_that_went_wrong_since_preflight_makes_a_bad_step_a_runner_fault(machine, tool, error, rule):
    machine.preflight()
    assert machine.after(FAILED) is FAILED
    machine.set_tool(tool)
    machine.set_driver(error=error)
    for step in (FAILED, HUNG, Step("s", Verdict.RUNNER_FAULT, exit_code=124)):
        after = machine.after(step)
        assert (after.verdict, after.findings[0].rule, after.exit_code) == ("runner-fault", rule, step.exit_code)
    assert not current_job().stopped_by
    for step in (PASSED, Step("s", Verdict.CANCELLED)):
        assert machine.after(step) is step


def test_what_preflight_has_said_is_not_said_again(machine):
    machine.set_tool(smi(action="Reset"))
    machine.set_driver(error=802)
    machine.preflight({"preflight": "warn"})
    assert machine.after(FAILED) is FAILED


@pytest.mark.parametrize(("visible", "verdict", "level"), [("0", "failed", "warning"), ("1", "runner-fault", "error")])
def test_a_device_that_has_gone_counts_only_if_it_was_the_jobs(machine, visible, verdict, level):
    (machine.folder / "shinit").write_text(f"export CUDA_VISIBLE_DEVICES={visible}")
    machine.setenv("BASH_ENV", str(machine.folder / "shinit"))
    machine.preflight()
    machine.set_tool(smi(devices=1))
    assert summary(machine.after(FAILED)) == (verdict, [("device-missing", level)])


def smi_by_id(*ids):
    rows = (f"{index}, GPU-{name}, {H100}, 550.120\n" for index, name in enumerate(ids))
    return script("index, uuid, name, driver_version\n" + "".join(rows))


@pytest.mark.parametrize(("visible", "verdict"), [("GPU-a", "runner-fault"), ("GPU-c", "failed")])
def test_a_device_is_followed_by_its_id_when_the_others_are_numbered_anew(machine, visible, verdict):
    machine.set_tool(smi_by_id("a", "b", "c"))
    machine.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine.preflight()
    machine.set_tool(smi_by_id("c"))
    step = machine.after(FAILED)
    assert step.verdict == verdict and "device 0, 1 has gone" in step.findings[0].message


def test_a_tool_that_a_step_has_removed_or_broken_proves_nothing(machine):
    machine.preflight()
    machine.set_tool(script("Segmentation fault\n", 139))
    assert machine.after(FAILED) is FAILED
    (machine.folder / "tools/nvidia-smi").unlink()
    assert machine.after(FAILED) is FAILED
    machine.set_driver(error=999)
    install_tools(machine.folder / "tools", gaudi("1.20.0", devices=1))
    assert machine.after(FAILED) is FAILED


def test_a_wheel_that_only_warns_neither_stops_the_job_nor_explains_a_failure(machine):
    machine.preflight()
    install(virtual_environment(machine.folder / ".venv"), "torch-2.7.1+cu126")
    assert summary(machine.after(FAILED)) == ("failed", [("cuda-driver", "warning")])
    assert not current_job().stopped_by


def test_preflight_warn_still_names_the_cause_of_a_failed_step(machine):
    machine.preflight({"preflight": "warn"})
    machine.set_tool(smi(devices=1))
    assert summary(machine.after(FAILED)) == ("runner-fault", [("device-missing", "warning")])


def test_a_tool_or_driver_that_is_slow_after_a_step_only_warns(machine):
    machine.preflight()
    machine.setenv("CI_MATRIX_PROBE_TIMEOUT", "3s")
    machine.set_driver(error=-1)
    assert summary(machine.after(FAILED)) == ("failed", [("driver-not-answering", "warning")])
    machine.setenv("CI_MATRIX_PROBE_TIMEOUT", "0.2s")
    machine.set_tool("#!/bin/sh\nexec sleep 1000")
    assert summary(machine.after(FAILED)) == ("failed", [("driver-not-answering", "warning")])


def test_a_build_step_with_the_toolkits_stubs_on_its_path_is_no_runner_fault(machine):
    machine.set_tool(smi().replace("\n", "\ncase $LD_LIBRARY_PATH in */stubs) exit 9 ;; esac\n", 1))
    machine.preflight()
    machine.setenv("LD_LIBRARY_PATH", libcuda(machine.folder / "stubs", error=34))
    assert summary(machine.after(FAILED)) == ("failed", [("cuda-init", "warning")])


LOADS_TORCH = """import mmap, sysconfig
file = open(sysconfig.get_path("purelib") + "/torch/libtorch.so")
library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
import test_a"""


def job_with_a_wrong_wheel(folder, seconds=30, **inputs):
    job = Job(folder, {"nvidia-smi": smi()}, LD_LIBRARY_PATH=libcuda(folder / "lib", devices=2))
    install_torch(folder / "download", "2.11.0+cu130", from_pypi=True, cuda="13.0")
    (folder / "test_a.py").write_text(f"import time; time.sleep({seconds}); print('ran on the CPU')")
    (folder / "train_test_split.py").write_text("import test_a")
    (folder / "main.py").write_text(LOADS_TORCH)
    (folder / "download/torch/libtorch.so").write_text("code")
    assert job.preflight(**inputs).returncode == 0
    return job


INSTALL = f"{sys.executable} -m venv --without-pip .cache/a/b; cp -R download/* .cache/a/b/lib/python*/site-packages"


@pytest.mark.parametrize(
    ("mode", "command", "code"),
    [
        ("enforce", ". .cache/a/b/bin/activate; python -u test_a.py", 1),
        ("enforce", ".cache/a/b/bin/python main.py", 1),
        ("enforce", ".cache/a/b/bin/python train_test_split.py", 0),
        ("warn", ".cache/a/b/bin/python test_a.py", 0),
        ("enforce", "CUDA_VISIBLE_DEVICES= .cache/a/b/bin/python test_a.py", 0),
        ("enforce", ".cache/a/b/bin/python -c 'import test_a'", 0),
    ],
)
def test_in_a_job_tests_that_start_on_the_wheel_stop_it_wherever_it_lies(tmp_path, mode, command, code):
    job = job_with_a_wrong_wheel(tmp_path, seconds=30 if code else 4, preflight=mode)
    step = job.step(f"{INSTALL}; {command}")
    said = ["ran on the CPU" in step.stdout, "::error" in step.stdout and "torch 2.11.0+cu130" in step.stdout]
    assert (step.returncode, said) == (code, [not code, bool(code)]), step.stdout
    assert job.finish("failure" if code else "success").verdict == ("mismatch" if code else "passed")


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (".cache/a/b/bin/python test_a.py", 1),
        ("ASCEND_HOME_PATH=$PWD/8.2.RC1 .cache/a/b/bin/python test_a.py", 0),
        (f"{sys.executable} test_a.py", 0),
    ],
)
def test_a_hosts_toolkit_stops_a_job_only_when_tests_start_on_it(tmp_path, command, code):
    for release in ("9.1.0", "8.2.RC1"):
        (tmp_path / release / "aarch64-linux").mkdir(parents=True)
        (tmp_path / release / "aarch64-linux/ascend_toolkit_install.info").write_text(f"version={release}\n")
    job = Job(tmp_path, {"npu-smi": script(npu_table("25.0.rc1"))}, ASCEND_HOME_PATH=str(tmp_path / "9.1.0"))
    install(tmp_path / "download", "torch_npu-2.11.0")
    (tmp_path / "test_a.py").write_text(f"import time; time.sleep({30 if code else 4})")
    assert job.preflight().returncode == 0
    step = job.step(f"{INSTALL}; {command}")
    assert (step.returncode, "::error" in step.stdout) == (code, bool(code)), step.stdout
    assert job.finish("failure" if code else "success").verdict == ("mismatch" if code else "passed")


def test_in_a_job_tests_are_stopped_that_an_earlier_step_left_running_or_that_follow_a_stop(tmp_path):
    job = job_with_a_wrong_wheel(tmp_path)
    assert job.step(f"{INSTALL}; (sleep 1; .cache/a/b/bin/python test_a.py) >log 2>&1 &").returncode == 0
    assert job.step("sleep 20").returncode == job.step(".cache/a/b/bin/python test_a.py").returncode == 1


@pytest.mark.parametrize(
    ("script", "status", "verdict"),
    [("exit 3", "failure", "mismatch"), ("exit 3", "success", "passed"), ("true", "failure", "mismatch")],
)
def test_in_a_job_the_wheel_is_the_verdict_only_if_the_job_fails(tmp_path, script, status, verdict):
    job = job_with_a_wrong_wheel(tmp_path)
    step = job.step(INSTALL.replace(".cache/a/b", "env"))
    assert step.returncode == 0 and "::warning" in step.stdout
    assert job.step(script).returncode == (3 if "exit" in script else 0)
    assert job.finish(status).verdict == verdict


RESET_ON_1 = script(nvidia_csv("550.120", [H100] * 2).rpartition("None")[0] + "Reset\n")


@pytest.mark.parametrize(
    ("at_preflight", "visible", "verdict"),
    [(smi(), "1", "runner-fault"), (smi(), "0", "hung"), (RESET_ON_1, "1", "hung")],
    ids=["its own", "hidden", "known"],
)
def test_a_hang_is_a_runner_fault_only_if_one_of_the_jobs_devices_has_broken_since_preflight(
    tmp_path, at_preflight, visible, verdict
):
    job = Job(tmp_path, {"nvidia-smi": at_preflight, "after": RESET_ON_1}, CUDA_VISIBLE_DEVICES=visible)
    job.preflight(preflight="warn", timeout="1s")
    step = job.step("mv tools/after tools/nvidia-smi; sleep 1000")
    assert step.returncode == 124 and "The vendor's tool: " in step.stdout
    assert [step.verdict for step in job.finish("failure").steps] == [verdict]


def test_in_a_job_a_step_that_loses_a_gpu_is_recorded_as_a_runner_fault(tmp_path):
    job = Job(tmp_path, {"nvidia-smi": smi(), "after": smi(devices=1)})
    job.preflight(plan=json.dumps({"runners": [{"names": ["runner-x"], "kind": "cuda", "devices": 2}]}))
    step = job.step("mv tools/after tools/nvidia-smi; exit 3")
    assert step.returncode == 3 and "device 1 has gone" in step.stdout
    record = job.finish("failure")
    assert (record.verdict, [step.verdict for step in record.steps]) == ("runner-fault", ["runner-fault"])
