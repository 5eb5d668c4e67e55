import os

import pytest

from ci_matrix.vendors.wheels import installed_wheels
from tests.support.software import install, install_torch


def described(*folders):
    return [(wheel.name, str(wheel.software)) for wheel in installed_wheels(map(str, folders))]


@pytest.mark.parametrize(
    ("version", "facts", "software", "is_pytorchs_build"),
    [
        ("2.14.1+cu130", {"cuda": "13.0", "from_pypi": True}, "cuda 13.0", True),
        ("2.9.0+rocm6.4", {"hip": "6.4.43484-123eb"}, "rocm 6.4", True),
        ("2.12.0a0+git1234567", {"hip": "7.15.1", "rocm": "10.0.0"}, "rocm 10.0.0", False),
        ("2.9.0+rocm", {"hip": "7.0.51831"}, "rocm 7.0", False),
        ("2.5.1", {"hip": "6.2.41133-dd7f"}, "rocm 6.2", False),
        ("2.6.0a0+df5bbc09d1.nv24.11", {"cuda": "12.6"}, "cuda 12.6", False),
        ("2.5.1", {"cuda": "12.4"}, "cuda 12.4", False),
    ],
)
def test_torchs_own_file_tells_its_release(tmp_path, version, facts, software, is_pytorchs_build):
    install(install_torch(tmp_path, version, **facts), "nvidia_cuda_runtime-13.2.51")
    (wheel,) = installed_wheels([str(tmp_path)])
    assert (str(wheel.software), wheel.software.torch is not None) == (software, is_pytorchs_build)
    assert wheel.version == version and wheel.software.is_torch_wheel and not wheel.is_runtime


@pytest.mark.parametrize("version", ["2.7.1+cpu", "2.10.0"])
def test_a_cpu_build_has_no_accelerator_whatever_was_left_beside_it(tmp_path, version):
    assert described(install(install_torch(tmp_path, version), "nvidia_cuda_runtime-13.0.96")) == []


@pytest.mark.parametrize(
    ("distributions", "wheels"),
    [
        (["torch-2.11.0", "nvidia_cuda_runtime-13.0.96", "cuda_bindings-13.5.0"], [("torch", "cuda 13.0")]),
        (["torch-2.7.1+cu126", "nvidia_cuda_runtime-13.0.96"], [("torch", "cuda 12.6")]),
        (["torch-2.6.0+xpu", "intel_sycl_rt-2025.0.2"], [("torch", "xpu 2025.0.2")]),
        (["torch-2.7.1+cpu", "torch_npu-2.7.1"], [("torch-npu", "ascend")]),
        (["jax_cuda12_plugin-0.8.0", "nvidia_cuda_runtime_cu12-12.9.79"], [("jax-cuda12-plugin", "cuda 12")]),
        (["tensorflow-2.20.0", "nvidia_cuda_runtime_cu12-12.9.79"], [("nvidia-cuda-runtime-cu12", "cuda 12.9")]),
        (["habana_torch_plugin-1.24.1.482"], [("habana-torch-plugin", "gaudi 1.24.1")]),
        (["torch-2.11.0", "cupy_cuda12x-14.0.0"], [("cupy-cuda12x", "cuda 12")]),
        (["torch-2.11.0", "numpy-2.3.0"], []),
    ],
)
def test_metadata_alone(tmp_path, distributions, wheels):
    assert described(install(tmp_path, *distributions)) == wheels
    assert all(wheel.software.is_torch_wheel == (wheel.name == "torch") for wheel in installed_wheels([str(tmp_path)]))


def test_the_first_folder_on_the_path_wins(tmp_path):
    first, second = install(tmp_path / "a", "torch-2.7.1+cu126"), install(tmp_path / "b", "torch-2.11.0+cu130")
    assert described(tmp_path / "missing", first, second) == [("torch", "cuda 12.6")]


@pytest.mark.parametrize(("from_pypi", "is_default_build"), [(True, True), (False, False)])
def test_pypis_torch_is_told_from_one_that_was_asked_for(tmp_path, from_pypi, is_default_build):
    install_torch(tmp_path, "2.11.0+cu130", from_pypi=from_pypi, cuda="13.0")
    assert installed_wheels([str(tmp_path)])[0].is_default_build == is_default_build


def test_of_several_runtimes_the_one_installed_last_counts_and_is_marked_as_one(tmp_path):
    install(tmp_path, "nvidia_cuda_runtime-13.0.96", "nvidia_cuda_runtime_cu12-12.9.79")
    os.utime(tmp_path / "nvidia_cuda_runtime-13.0.96.dist-info", (0, 0))
    assert [(str(w.software), w.is_runtime) for w in installed_wheels([str(tmp_path)])] == [("cuda 12.9", True)]
    install(tmp_path, "cupy_cuda13x-14.0.0")
    assert [(str(w.software), w.is_runtime) for w in installed_wheels([str(tmp_path)])] == [("cuda 13", False)]


def test_another_vendors_runtime_does_not_tell_torchs_release(tmp_path):
    assert described(install(tmp_path, "torch-2.6.0+xpu", "nvidia_cuda_runtime-13.0.96")) == [("torch", "xpu")]
