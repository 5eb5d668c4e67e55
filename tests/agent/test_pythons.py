"""Which environments are read. test_recheck.py has real ones, in a job."""

import platform
import sys
import sysconfig

import pytest

from ci_matrix.agent import pythons
from ci_matrix.agent.pythons import ask_python, find_environments
from tests.support.machines import install_tools
from tests.support.software import install

CUPY, JAX = "cupy_cuda12x-14.0", "jax_cuda12_plugin-0.7.0"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def environment(home, mark="pyvenv.cfg", wheel=CUPY):
    """Gives its folder of packages. Its Python names that, and those of PYTHONPATH."""
    packages = install(home / "lib/python3.9/site-packages", wheel)
    install_tools(home / "bin", {"python": f"#!/bin/sh\nprintf '%s\\0' noise 3.9.1 {packages} $PYTHONPATH\n"})
    (home / mark).touch()
    return packages


def found(**environ):
    environments = find_environments({"PATH": "", **{name: str(value) for name, value in environ.items()}}, {})
    return [(len(each.wheels), each.is_on_path, each.is_chosen) for each in environments]


def test_an_interpreter_tells_its_version_and_folders():
    version, folders = ask_python(sys.executable, {"PYTHONPATH": "/first"})
    assert (version, folders[0]) == (platform.python_version(), "/first")
    assert folders.count(sysconfig.get_path("purelib")) == 1
    assert ask_python("/bin/true") == (None, [])


@pytest.mark.parametrize(("mark", "is_chosen"), [("pyvenv.cfg", True), ("README", False)])
def test_the_one_on_the_path_is_read_once_and_is_the_jobs_if_it_is_virtual(tmp_path, mark, is_chosen):
    environment(tmp_path / "env", mark)
    assert found(PATH=tmp_path / "env/bin", VIRTUAL_ENV=tmp_path / "env") == [(1, True, is_chosen)]


def test_two_pythons_in_one_folder_are_both_read(tmp_path):
    environment(tmp_path / "usr", "README")
    packages = install(install(tmp_path / "other", JAX), CUPY)
    install_tools(tmp_path / "usr/bin", {"python3": f"#!/bin/sh\nprintf '%s\\0' noise 3.12.1 {packages}\n"})
    assert sorted(found(PATH=tmp_path / "usr/bin")) == [(1, True, False), (2, True, False)]


def test_one_wheel_on_the_python_path_makes_the_machines_python_the_jobs(tmp_path):
    environment(tmp_path / "usr", "README")
    assert found(PATH=tmp_path / "usr/bin", PYTHONPATH=install(tmp_path / "ours", JAX)) == [(2, True, True)]


def test_an_empty_python_path_is_not_the_steps_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(environment(tmp_path / "usr", "README"))
    assert found(PATH=tmp_path / "usr/bin") == [(1, True, False)]


@pytest.mark.parametrize(
    ("home", "mark", "count"),
    [
        ("work/env", "pyvenv.cfg", 1),
        ("work/sub/.venv", "pyvenv.cfg", 1),
        ("temp/env", "conda-meta", 1),
        ("named", "conda-meta", 1),
        ("work/env", "README", 0),
        ("elsewhere", "pyvenv.cfg", 0),
    ],
)
def test_those_off_the_path(tmp_path, home, mark, count):
    environment(tmp_path / home, mark)
    assert found(RUNNER_TEMP=tmp_path / "temp", CONDA_PREFIX=tmp_path / "named") == [(1, False, False)] * count


def test_an_interpreter_is_asked_only_once(tmp_path, monkeypatch):
    environment(tmp_path / "env")
    environ, known = {"PATH": str(tmp_path / "env/bin")}, {}
    first = find_environments(environ, known)
    monkeypatch.delattr(pythons, "ask_python")
    assert find_environments(environ, known) == first != []


def test_one_with_no_accelerator_wheel_is_left_out(tmp_path):
    environment(tmp_path / "work/env", wheel="numpy-2.0")
    assert found() == []
