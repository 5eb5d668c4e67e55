"""The call into libcuda, against a compiled stand-in."""

import os

import pytest

from ci_matrix.agent.probe import ask_driver
from ci_matrix.vendors.cuda import libcuda as module
from ci_matrix.vendors.registry import parse_output
from tests.support.machines import nvidia_csv
from tests.support.software import libcuda

READING = parse_output(nvidia_csv("535.183.01"), "cuda")


def ask(library, limit=None, **variables):
    return ask_driver(READING, {"PATH": os.defpath, "LD_LIBRARY_PATH": library, **variables}, limit)


@pytest.mark.system
def test_a_healthy_driver(tmp_path):
    answer = ask(libcuda(tmp_path, version=12020, devices=3, capability="8.9"))
    assert (answer.problem, answer.supports, answer.devices, answer.capability) == (None, "12.2", 3, "8.9")


@pytest.mark.system
def test_a_library_that_tells_no_version_or_capability_leaves_them_unknown(tmp_path):
    answer = ask(libcuda(tmp_path, version=0, capability="0.0"))
    assert (answer.problem, answer.supports, answer.capability) == (None, None, None)


@pytest.mark.system
def test_the_steps_start_up_file_chooses_the_library_and_the_devices(tmp_path):
    compat = libcuda(tmp_path / "compat", version=13000)
    (tmp_path / "shinit").write_text(f"printf 'a banner'; export LD_LIBRARY_PATH={compat} CUDA_VISIBLE_DEVICES=2")
    answer = ask(libcuda(tmp_path / "lib", version=12020), BASH_ENV=str(tmp_path / "shinit"))
    assert (answer.supports, answer.variables) == ("13.0", {"CUDA_VISIBLE_DEVICES": "2"})


@pytest.mark.system
@pytest.mark.parametrize(
    ("error", "folder", "verdict"),
    [
        *((error, "lib", "runner-fault") for error in (3, 100, 101, 802, 803, 999)),
        (803, "compat/lib.real", "mismatch"),
        (802, "compat", "runner-fault"),
        (804, "compat", "mismatch"),
        (34, "stubs", "warn"),
        (46, "lib", "warn"),
        (-2, "lib", "warn"),
    ],
)
def test_an_error(tmp_path, error, folder, verdict):
    answer = ask(libcuda(tmp_path / folder, error=error))
    assert (answer.problem.verdict, answer.supports, answer.devices) == (verdict, None, None)
    assert str(tmp_path / folder) in answer.problem.evidence


@pytest.mark.system
@pytest.mark.parametrize(
    ("error", "visible", "verdict", "devices"),
    [
        (0, "", None, 0),
        (100, "9", None, 0),
        (101, "1,1", None, 0),
        (100, "MIG-1234", "warn", None),
        (100, "0", "runner-fault", None),
        (802, "", "runner-fault", None),
    ],
)
def test_no_device_is_no_fault_where_a_variable_hides_them_all(tmp_path, error, visible, verdict, devices):
    answer = ask(libcuda(tmp_path, error=error), CUDA_VISIBLE_DEVICES=visible)
    assert (answer.problem and answer.problem.verdict, answer.devices) == (verdict, devices)


@pytest.mark.system
def test_a_driver_that_hangs_is_a_fault(tmp_path):
    answer = ask(libcuda(tmp_path, error=-1), limit=4)
    assert (answer.problem.rule, answer.problem.verdict, answer.timed_out) == (
        "driver-not-answering",
        "runner-fault",
        True,
    )


@pytest.mark.system
def test_a_start_up_file_that_hangs_is_not_the_drivers_fault(tmp_path):
    (tmp_path / "shinit").write_text("sleep 1000")
    assert ask(libcuda(tmp_path), limit=0.3, BASH_ENV=str(tmp_path / "shinit")).problem.verdict == "ok"


def test_a_library_that_cannot_be_loaded_is_only_noted(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")
    problem = ask(str(tmp_path)).problem
    assert (problem.rule, problem.level) == ("driver-not-asked", "note") and "libcuda.so.1" in problem.message


@pytest.mark.system
@pytest.mark.parametrize(
    ("compat", "loaded", "supports"),
    [("580.95.05", "lib", None), ("580.95.05", "cuda/compat", "12.2"), ("535.230.02", "lib", "12.2")],
)
def test_the_answer_is_not_final_while_a_step_could_load_a_newer_cuda_compat(
    tmp_path, monkeypatch, compat, loaded, supports
):
    monkeypatch.setattr(module, "TOOLKITS_FOLDER", tmp_path)
    (tmp_path / "cuda/compat").mkdir(parents=True)
    (tmp_path / f"cuda/compat/libcuda.so.{compat}").touch()
    assert ask(libcuda(tmp_path / loaded, version=12020)).supports == supports
