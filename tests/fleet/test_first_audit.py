"""What `audit` makes of a repository that it has not met: which jobs it finds, and which wheels it refuses."""

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import nvidia_csv
from tests.support.projects import workflow

FILE = ".github/workflows/nightly.yml"
NEW_TORCH = "pip install torch==2.11.0"


def audited(folder, job, model="H100", driver="550.90.07"):
    machine = f"kind: cuda\nmodel: {model}\ndriver: {driver}\nlabels: gpu"
    write_files(folder, {FILE: workflow(f"runs-on: gpu\n{job}"), "runners/a.yaml": machine})
    return ci_matrix(folder, "audit", "--format", "json").json


@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        (f"steps: [run: {NEW_TORCH}]", "mismatch"),
        (f"container: python:3.12\nsteps: [run: {NEW_TORCH}]", "mismatch"),
        (f"container: nvidia/cuda:12.4.1-base\nsteps: [run: {NEW_TORCH}]", "mismatch"),
        (f"container: nvidia/cuda:13.0.0-base\nsteps: [run: {NEW_TORCH}]", "warn"),
        (f"container: acme/ci:main\nsteps: [run: {NEW_TORCH}]", "warn"),
        (f"steps: [run: {NEW_TORCH}, run: sudo apt-get install cuda-compat-13-0]", "warn"),
        (f"env: {{LD_LIBRARY_PATH: /usr/local/cuda-13.0/compat}}\nsteps: [run: {NEW_TORCH}]", "warn"),
        ("container: nvcr.io/nvidia/pytorch:25.10-py3", "warn"),
        ("steps: [run: pip install torch==2.8.0]", "warn"),
    ],
    ids=range(9),
)
def test_a_wheel_of_a_newer_major_cuda_is_refused_unless_something_shows_forward_compatibility(tmp_path, job, verdict):
    assert audited(tmp_path, job)["accelerator_jobs"][0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("packages", "software"),
    [
        ("vllm==0.7.3", "cuda 12.4"),
        ("'vllm>=0.19,<0.21'", "cuda 13.0"),
        ("'sglang[all]==0.4.7'", "cuda 12.6"),
        ("xformers==0.0.28.post1", "cuda 12.1"),
        ("xformers==0.0.28.post2", "cuda 12.4"),
        ("torchvision==0.26.0", "cuda 13.0"),
        ("vllm==0.8.5 --extra-index-url https://download.pytorch.org/whl/cu126", "cuda 12.6"),
        ("'jax[cuda]==0.5.0'", "cuda 12"),
        ("'tensorflow[and-cuda]==2.18.0'", "cuda 12.5"),
        ("onnxruntime-gpu==1.27.0", "cuda 13"),
        ("cuda-python==13.0.0", "cuda 13"),
        ("cudf-cu12", "cuda 12"),
    ],
)
def test_packages_that_bring_torch_or_cuda_count(tmp_path, packages, software):
    finding = audited(tmp_path, f"steps:\n- run: pip install {packages}", "RTX 3090", "510.108.03")["findings"][0]
    assert (finding["verdict"], finding["software"]) == ("mismatch", software)


@pytest.mark.parametrize(
    ("packages", "rule"),
    [
        ("vllm", "unpinned-torch"),
        ("vllm==99.0", "unknown-release"),
        ("onnxruntime-gpu", "unknown-release"),
        ("--no-deps vllm==0.7.3", "unjudged-package"),
        ("flash-attn", "unjudged-package"),
        ("faiss-gpu", "unjudged-package"),
    ],
)
def test_an_accelerator_package_that_was_not_judged_is_named(tmp_path, packages, rule):
    findings = audited(tmp_path, f"steps: [run: pip install tensorflow==2.18.0 jax {packages}]")["findings"]
    (message,) = (each["message"] for each in findings if each["rule"] == rule)
    assert packages.split()[-1].partition("=")[0] in message


@pytest.mark.parametrize(
    ("model", "driver", "advice"),
    [("RTX 4090", "575.57.08", "install driver 580.65.06 "), ("Orin (nvgpu)", "540.4.0", "install a JetPack that")],
)
def test_the_advice_is_the_first_driver_that_serves_and_never_a_desktops_for_a_jetson(tmp_path, model, driver, advice):
    finding = audited(tmp_path, "steps: [run: pip install cuda-python==13.0.0]", model, driver)["findings"][0]
    assert finding["fix"].startswith(advice)


@pytest.mark.parametrize(("torch", "verdict"), [("2.7.1", "mismatch"), ("2.8.0", "ok"), ("2.11.0", "mismatch")])
def test_only_some_builds_for_cuda_12_8_have_code_for_a_v100(tmp_path, torch, verdict):
    report = audited(tmp_path, f"container: pytorch/pytorch:{torch}-cuda12.8-cudnn9-devel", "Tesla V100", "570.124.06")
    assert report["accelerator_jobs"][0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("labels", "script", "is_found"),
    [
        ("rocm-large", "tar czf out.tgz docs && aws s3 cp out.tgz s3://a", False),
        ("builders-rocm", "make wheel", False),
        ("builders-rocm", "pytest", True),
        ("rocm-large", "make", True),
        ("L40x4", "pytest", True),
        ("8xH100", "pytest", True),
        ("${{ vars.R }}", "torchrun --nproc-per-node 4 train.py", True),
        ("large", "python -m torch.distributed.run train.py", True),
        ("large", "pip install deepspeed && pytest", False),
        ("large", "sh asks.sh", True),
        ("large", "sh may-ask.sh", False),
        ("large-cpu", "torchrun train.py", False),
        ("says-gpu", "nvidia-smi; torchrun train.py", False),
    ],
)
def test_a_job_is_found_by_what_it_runs_and_not_by_a_word_in_a_label_alone(tmp_path, labels, script, is_found):
    job = f"runs-on: {labels}\ncontainer: python:3.12-slim\nsteps:\n- uses: actions/checkout@v4\n- run: {script}"
    write_files(tmp_path, {"asks.sh": "nvidia-smi", "may-ask.sh": "if which nvidia-smi; then nvidia-smi; fi"})
    write_files(tmp_path, {FILE: workflow(job), "runners/a.yaml": "kind: cpu\nlabels: says-gpu"})
    assert bool(ci_matrix(tmp_path, "audit", "--format", "json").json["accelerator_jobs"]) is is_found


def test_each_runner_that_an_earlier_jobs_output_can_name_is_checked(tmp_path):
    text = workflow("needs: pick\nruns-on: ${{ needs.pick.outputs.pool }}\ncontainer: nvidia/cuda:13.0.0-base")
    text += "  pick:\n    runs-on: ubuntu-latest\n    steps: [{id: a, run: ./who}]\n"
    text += "    outputs:\n      pool: ${{ steps.a.outputs.ours == 'true' && 'own' || 'spot' }}\n"
    runners = {
        f"runners/{name}.yaml": f"kind: cuda\nmodel: RTX 4090\ndriver: 550.1\nlabels: {name}"
        for name in ("own", "spot")
    }
    findings = ci_matrix(write_files(tmp_path, {FILE: text, **runners}), "audit", "--format", "json").json["findings"]
    assert [each["runner"] for each in findings if each["verdict"] == "mismatch"] == ["own", "spot"]


@pytest.mark.parametrize(("name", "labels"), [("box-1", "[self-hosted, box-1]"), ("h100", "[linux, h100]")])
def test_update_creates_a_runners_file_with_the_labels_that_a_job_asks_of_it(tmp_path, name, labels):
    write_files(tmp_path, {FILE: workflow("runs-on: [linux, h100]\nsteps: [run: pytest]")})
    result = ci_matrix(tmp_path, "check-firmware", name, "--from", "-", "--update", stdin=nvidia_csv("550.90.07"))
    text = (tmp_path / f"runners/{name}.yaml").read_text()
    assert result.code == 0 and "driver: 550.90.07\n" in text and f"labels: {labels}\n" in text


@pytest.mark.parametrize(
    ("name", "output", "code"),
    [("a", "no such command", 3), ("a", nvidia_csv("550.90.07", action="Reboot"), 3), ("../a", nvidia_csv("550.1"), 2)],
    ids=range(3),
)
def test_update_creates_no_file_from_a_fault_or_outside_the_folder(tmp_path, name, output, code):
    assert ci_matrix(tmp_path, "check-firmware", name, "--from", "-", "--update", stdin=output).code == code
    assert not list(tmp_path.iterdir())
