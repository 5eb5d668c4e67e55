import pytest

from ci_matrix.vendors.registry import parse_software, software_of_config, software_of_image


@pytest.mark.parametrize(
    ("reference", "software"),
    [
        ("vault.habana.ai/gaudi-docker/1.20.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest", "gaudi 1.20.0"),
        ("mirror.acme.com:5000/1.19.1/rhel9.4/habanalabs/pytorch-installer-2.5.1", "gaudi 1.19.1"),
        ("vault.habana.ai/gaudi-docker/${{ inputs.v }}/ubuntu22.04/habanalabs/pytorch-installer-2.6.0", "gaudi"),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", "cuda 12.4.1"),
        ("pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel", "cuda 12.8"),
        ("vllm/vllm-openai:v0.22.0-x86_64-cu129-ubuntu2404", "cuda 12.9"),
        ("vllm/vllm-openai:v0.21.0", "cuda"),
        ("vllm/vllm-openai-rocm:v0.21.0", "rocm"),
        ("nvcr.io/nvidia/pytorch:24.10-py3", "cuda 12.6"),
        ("nvcr.io/nvidia/pytorch:27.01-py3", "cuda"),
        ("nvcr.io/nvidia/tritonserver:25.10-trtllm-python-py3", "cuda"),
        ("rocm/pytorch:rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.10.0", "rocm 7.2.4"),
        ("rocm/dev-ubuntu-24.04:7.1.1-complete", "rocm 7.1.1"),
        ("rocm/dev-ubuntu-24.04:latest", "rocm"),
        ("intel/oneapi-basekit:2025.0.2-0-devel-ubuntu22.04", "xpu 2025.0.2"),
        ("nvidia/cuda:9.2-devel", "cuda 9.2"),
        ("registry.acme.com/mirror/cuda:12.4.1-devel", "cuda 12.4.1"),
        ("acme/cuda:0.12.4", "cuda"),
        ("acme/cuda:3.1.0_build2", "cuda"),
        ("acme/cuda:24.04", "cuda"),
        ("acme/cuda:0.12.4-cuda12.8", "cuda 12.8"),
        ("acme/serve:rocm-0.6.3", "rocm"),
        ("nvcr.io/nvidia/pytorch:23.05-py3", "cuda 12.1"),
        ("nvcr.io/nvidia/pytorch:23.11-py3", "cuda"),
        ("acme/ci:v0.5-rocm700-mi30x", "rocm 7.0.0"),
        ("acme/ci:rocm64", "rocm 6.4"),
        ("acme/ci:rocm624", "rocm 6.2.4"),
        ("acme/ci:rocm711", "rocm 7.1.1"),
        ("acme/ci:rocm713", "rocm"),
        ("acme-rocm714:latest", "rocm 7.14"),
        ("acme/ci:rocm7141", "rocm 7.14.1"),
        ("acme/ci:v0.6-rocm10-mi35x", "rocm 10"),
        ("acme/ci:rocm1000", "rocm 10.0.0"),
        ("acme/barracuda:12.4", "None"),
        ("acme/cuda-and-rocm:1", "None"),
        ("ubuntu:22.04@sha256:cu124" + "0" * 59, "None"),
    ],
)
def test_the_release_in_a_name(reference, software):
    assert str(software_of_image(reference)) == software


@pytest.mark.parametrize(
    ("settings", "software"),
    [
        ({"CUDA_VERSION": "13.1.1.006", "com.nvidia.cuda.version": "9.0"}, "cuda 13.1.1"),
        ({"com.nvidia.cuda.version": "9.0"}, "cuda"),
        ({"HABANA_LOGS": "/var/log", "release": "1.22.0-740"}, "gaudi 1.22.0"),
        ({"HABANA_LOGS": "/var/log"}, "gaudi"),
        ({"release": "1.22.0-740"}, "None"),
    ],
)
def test_the_release_in_a_configuration(settings, software):
    assert str(software_of_config(settings)) == software


@pytest.mark.parametrize("text", ["cuda 12.4", " CUDA  12.4 ", "cuda12.4", "cuda-12.4"])
def test_software_as_people_type_it(text):
    assert str(parse_software(text)) == "cuda 12.4"
