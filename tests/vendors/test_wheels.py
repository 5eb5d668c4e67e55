import pytest

from ci_matrix.vendors.wheels import software_of_conda, software_of_index, software_of_wheel, software_of_wheel_file

WHL = "https://download.pytorch.org/whl"


@pytest.mark.parametrize(
    ("name", "version", "details", "software"),
    [
        ("torch", "2.10.0", {}, "cuda 12.8"),
        ("Torch", "2.11.*", {}, "cuda 13.0"),
        ("torch", "2.1", {}, "cuda 12.1"),
        ("torch", "3.0.0", {}, "cuda"),
        ("torch", "2.*", {}, "cuda"),
        ("torch", None, {}, "cuda"),
        ("torchvision", "0.21.0", {}, "cuda 12.4"),
        ("torchvision", "0.14.1", {}, "cuda 11.7"),
        ("torchaudio", "2.7.1", {}, "cuda 12.6"),
        ("torch", "2.11.0+cu126", {"index": f"{WHL}/cu130"}, "cuda 12.6"),
        ("torch", "2.11.0+cpu", {}, "None"),
        ("torch", "2.12.0+rocm7.14.0", {"index": "https://repo.amd.com/rocm/whl-multi-arch/"}, "rocm 7.14.0"),
        ("torch", "2.12.0", {"index": "https://repo.amd.com/rocm/whl-multi-arch/"}, "rocm"),
        ("torch", None, {"index": f"{WHL}/nightly/cu130/"}, "cuda 13.0"),
        ("torch", "2.11.0", {"index": f"{WHL}/cpu"}, "None"),
        ("torch", "2.11.0", {"index": "auto"}, "None"),
        ("torch", "2.11.0", {"index": "https://mirror.acme.com/pypi/simple"}, "cuda 13.0"),
        ("torch", "2.11.0", {"index": "https://wheels.acme.com/ours"}, "None"),
        ("torch", "2.6.0", {"extra_indexes": [f"{WHL}/cu118"]}, "cuda 11.8"),
        ("torch", "2.11.0", {"extra_indexes": [f"{WHL}/cu121"]}, "cuda 13.0"),
        ("torch", "2.11.0", {"extra_indexes": [f"{WHL}/cpu"]}, "None"),
        ("torch", "2.11.0", {"extra_indexes": ["https://pypi.nvidia.com"]}, "cuda 13.0"),
        ("torch", None, {"extra_indexes": [f"{WHL}/cu126"]}, "cuda"),
        ("numpy", "2.0", {"index": f"{WHL}/cu126"}, "None"),
        ("vllm", "0.9.0+cu118", {}, "cuda 11.8"),
        ("jax", None, {"extras": ["test", "cuda12_pip"]}, "cuda 12"),
        ("jax", "0.8.0", {"extras": ["cuda13"]}, "cuda 13"),
        ("jax", None, {"extras": ["tpu"]}, "None"),
        ("jax_rocm7_plugin", "0.8.0", {}, "rocm 7"),
        ("cupy-cuda13x", None, {}, "cuda 13"),
        ("nvidia_cuda_runtime", "13.2.51", {}, "cuda 13.2"),
        ("cuda-bindings", "13.5.0", {}, "None"),
        ("habana_torch_plugin", "1.24.1.482", {}, "gaudi 1.24.1"),
        ("torch_npu", "2.7.1", {}, "ascend"),
    ],
)
def test_a_requirement(name, version, details, software):
    assert str(software_of_wheel(name, version, **details)) == software


@pytest.mark.parametrize(
    ("index", "software"),
    [
        (f"{WHL}/test/rocm6.2.4", "rocm 6.2.4"),
        (f"{WHL}/rocm10.0", "rocm 10.0"),
        (f"{WHL}/cu117/torch_stable.html", "cuda 11.7"),
        (f"{WHL}/xpu", "xpu"),
        ("cu128", "cuda 12.8"),
        ("https://repo.radeon.com/rocm/manylinux/rocm-rel-6.4.1/", "rocm 6.4.1"),
        (f"{WHL}/cu$VERSION", "None"),
        ("https://pypi.org/simple", "None"),
    ],
)
def test_an_index(index, software):
    assert str(software_of_index(index)) == software


@pytest.mark.parametrize(
    ("location", "software"),
    [
        (f"{WHL}/cu126/torch-2.7.1%2Bcu126-cp311-cp311-manylinux_2_28_x86_64.whl", "cuda 12.6"),
        ("flash_attn-2.8.3+cu12torch2.8cxx11abiTRUE-cp312-cp312-linux_x86_64.whl", "cuda 12"),
        ("dist/torch-2.11.0-cp312-cp312-linux_x86_64.whl", "None"),
        ("dist/*.whl", "None"),
    ],
)
def test_a_file(location, software):
    assert str(software_of_wheel_file(location)) == software


@pytest.mark.parametrize(
    ("spec", "software"),
    [
        ("pytorch-cuda=12.1", "cuda 12.1"),
        ("conda-forge::cuda-version == 12.6.*", "cuda 12.6"),
        ("cudatoolkit 11.8", "cuda 11.8"),
        ("nvidia/label/cuda-12.4.0::cuda-toolkit", "cuda 12.4.0"),
        ("pytorch=2.5.1=*cuda126*", "cuda 12.6"),
        ("cuda-version>=12", "None"),
        ("python=3.12", "None"),
    ],
)
def test_a_conda_package(spec, software):
    assert str(software_of_conda(spec)) == software
