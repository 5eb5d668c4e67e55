"""Which wheel a job ends up with, seen as audit's findings on a runner whose driver stops at CUDA 12."""

import textwrap

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.projects import workflow

FILE = ".github/workflows/nightly.yml"
RUNNER = "kind: cuda\nmodel: RTX 4090\ndevices: 1\nlabels: [self-hosted, gpu]\ndriver: 570.86.15\n"
INDEX = "https://download.pytorch.org/whl"
NEW, OLD = "torch==2.11.0", "torch==2.8.0"  # PyPI's builds are for CUDA 13.0 and 12.8


def job(*steps, head=""):
    """A step that has no key of its own is a script."""
    texts = (
        step if step.startswith(("if:", "uses:", "env:")) else f"run: |\n{textwrap.indent(step, '  ')}"
        for step in steps
    )
    listed = "".join(f"\n  - {textwrap.indent(text, '    ').lstrip()}" for text in texts)
    return f"runs-on: [self-hosted, gpu]\n{head}\nsteps:{listed}"


def audited(folder, body, files=(), runner=RUNNER):
    write_files(folder, {FILE: workflow(body), "runners/x.yaml": runner, **dict(files)})
    return ci_matrix(folder, "audit", "--format", "json").json


def verdict(report):
    return report["accelerator_jobs"][0]["verdict"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"pip install {NEW}", "mismatch"),
        (f"pip install {OLD}", "ok"),
        (f"sudo python3 -m pip --no-cache-dir install -q numpy '{NEW}' pytest 2>&1 | tail", "mismatch"),
        (f"pip install {NEW} --index-url {INDEX}/cu126", "ok"),
        (f"pip3 install --pre torch -i {INDEX}/nightly/cu130", "mismatch"),
        (f"pip install torch==2.9.0+cu130 --extra-index-url={INDEX}/cu130", "mismatch"),
        (f"pip install {NEW} -i https://mirror.example/pypi/simple", "mismatch"),
        (f"pip install {NEW} -i https://wheels.example/ours", "unknown"),
        (f"pip install torch --index-url {INDEX}/rocm6.4", "mismatch"),
        (f"pip install {INDEX}/cu130/torch-2.9.0%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl", "mismatch"),
        ("pip install torch torchvision==0.26.0", "mismatch"),
        ("pip install 'torch>=2.4,<2.11'", "ok"),
        ("pip install 'torch<=2.11'", "mismatch"),
        ("pip install 'jax[cuda13]'", "mismatch"),
        ("uv pip install torch --torch-backend=cu130", "mismatch"),
        (f"UV_TORCH_BACKEND=cu126 uv pip install {NEW}", "ok"),
        (f"uv pip install {NEW} --torch-backend auto", "unknown"),
        (f"uv pip install torch --extra-index-url {INDEX}/cu130", "mismatch"),
        ("conda install -y pytorch pytorch-cuda=12.1 -c pytorch -c nvidia", "ok"),
        ("micromamba create -n ci cuda-toolkit=13.0", "mismatch"),
        (f"export PIP_INDEX_URL={INDEX}/cu126\npip install {NEW}", "ok"),
        (f"pip config set global.index-url {INDEX}/cu126\npip install {NEW}", "ok"),
        ('V=2.11.0\nARGS=(-q "torch==$V")\npip install "${ARGS[@]}"', "mismatch"),
        (f"bash -ec 'cd /tmp && pip install {NEW}'", "mismatch"),
        (f"pip install \\\n  --quiet \\\n  {NEW}", "mismatch"),
        # What is not installed
        (f"# pip install {NEW}\npip install {OLD}", "ok"),
        (f"pip install {OLD}\necho 'try pip install {NEW}'", "ok"),
        (f"pip install {OLD}\npip install --dry-run {NEW}\npip download {NEW}", "ok"),
        (f"pip install {OLD}\ncat > notes.md <<EOF\npip install {NEW}\nEOF", "ok"),
        (f"pip install {OLD} torchmetrics==2.11.0 pytorch-lightning", "ok"),
        # Which of several stays
        (f"pip install {NEW}\npip install {OLD}", "ok"),
        (f"pip install {OLD}\npip install {NEW}", "mismatch"),
        (f"pip install {NEW} -i {INDEX}/cu126\npip install {NEW} torchvision", "ok"),
        (f"pip install {OLD}\npip install torch", "ok"),
        (f"pip install {OLD}\npip install -U torch", "warn"),
        (f"pip install {NEW}\npip install torch -i {INDEX}/cu126", "mismatch"),
        (f"pip install {NEW}\npip uninstall -y torch\npip install torch -i {INDEX}/cu126", "ok"),
        (f"pip install {NEW}\npip install --force-reinstall torch -i {INDEX}/cu126", "ok"),
        # What only the run can tell never fails a pull request
        (f"pip install {NEW} $INDEX_FLAGS", "unknown"),
        ("pip install torch==$(cat version.txt)", "unknown"),
        (f"if lspci | grep -q B200; then pip install {NEW}; fi", "warn"),
        (f"pip install {NEW}\nif [ -e old ]; then pip install {OLD}; fi", "warn"),
        (f"python -c 'import torch' || pip install {NEW}", "warn"),
        (f"pip install '{NEW}; python_version > \"3.13\"'", "warn"),
        (f'C=new\nif [ "$C" = old ]; then pip install {OLD}; else pip install {NEW}; fi', "mismatch"),
        (f"C=cu12\ncase $C in\n  cu13*) pip install {NEW};;\n  cu11|cu12) pip install {OLD};;\nesac", "ok"),
        (f"pip install {NEW}  # ci-matrix: ignore", "ok"),
    ],
)
def test_a_script(tmp_path, script, expected):
    assert verdict(audited(tmp_path, job(script))) == expected


ACTION = """
    inputs: {torch: {default: 2.10.0}}
    runs:
      using: composite
      steps:
        - run: ${{ github.action_path }}/install.sh ${{ inputs.torch }}
          shell: bash
"""


@pytest.mark.parametrize(
    ("body", "files", "place"),
    [
        (job("pip install -r requirements.txt"), {"requirements.txt": f"numpy\n{NEW}  # new"}, "requirements.txt:2"),
        (job("pip install -r r.txt"), {"r.txt": f"\ufeffnumpy\r\n{NEW}\r\n".encode()}, "r.txt:2"),
        (
            job("cd ci && pip install -r dev.txt"),
            {"ci/dev.txt": "-r ../base.txt", "base.txt": f"--index-url {INDEX}/cu130\ntorch"},
            "base.txt:2",
        ),
        (job("pip install -c pins.txt torch"), {"pins.txt": NEW}, f"{FILE}:10"),
        (
            job("bash ci/setup.sh"),
            {"ci/setup.sh": 'source "$(dirname "$0")/b.sh"', "ci/b.sh": f":\npip install {NEW}"},
            "ci/b.sh:2",
        ),
        (
            job("uses: ./.github/actions/setup\nwith: {torch: 2.11.0}"),
            {".github/actions/setup/action.yml": ACTION, ".github/actions/setup/install.sh": "pip install torch==$1"},
            ".github/actions/setup/install.sh:1",
        ),
        (job("pip install torch==$V", head="env: {V: 2.11.0}"), {}, f"{FILE}:10"),
        (job('echo "V=2.11.0" >> $GITHUB_ENV', "pip install torch==${{ env.V }}"), {}, f"{FILE}:12"),
        (job("pip install torch==${{ matrix.v }}", head="strategy: {matrix: {v: [2.8.0, 2.11.0]}}"), {}, f"{FILE}:10"),
        (job("conda env create -f e.yml"), {"e.yml": f"dependencies:\n  - pip\n  - pip:\n    - {NEW}"}, "e.yml:4"),
        (
            job("uv sync --locked"),
            {
                "uv.lock": '[[package]]\nname = "torch"\nversion = "2.11.0"\n'
                'source = { registry = "https://pypi.org/simple" }'
            },
            "uv.lock:2",
        ),
        (
            job("docker build -t ci .\ndocker run --gpus all ci pytest"),
            {"Dockerfile": "FROM python:3.12\nCOPY r.txt /app/\nRUN pip install -r /app/r.txt", "r.txt": NEW},
            "r.txt:1",
        ),
        (
            job("docker run -d --gpus all --name ci -v $PWD:/w python:3.12", "docker exec -w /w ci bash -c 'sh a.sh'"),
            {"a.sh": f"pip install {NEW}"},
            "a.sh:1",
        ),
    ],
    ids=range(13),
)
def test_a_wheel_is_found_wherever_it_is_named(tmp_path, body, files, place):
    errors = [each for each in audited(tmp_path, body, files)["findings"] if each["level"] == "error"]
    assert [f"{each['file']}:{each['line']}" for each in errors] == [place]
    assert "(the wheel torch" in errors[0]["message"]


@pytest.mark.parametrize(
    ("image", "script", "expected"),
    [
        ("python:3.12", f"pip install {OLD}", "ok"),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", f"pip install {NEW}", "mismatch"),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", "pip install -r r.txt", "mismatch"),
        ("nvidia/cuda:12.4.1-devel-ubuntu22.04", "pip install torch", "warn"),
        ("nvidia/cuda:13.0.0-devel-ubuntu22.04", f"pip install {OLD}", "mismatch"),
        ("nvcr.io/nvidia/pytorch:24.12-py3", "pip install torch", "ok"),
        ("pytorch/pytorch:2.11.0-cuda12.6-cudnn9-devel", f"pip install {NEW}", "ok"),
        ("pytorch/pytorch:2.6.0-cuda12.6-cudnn9-devel", "pip install -r r.txt", "mismatch"),
        ("ghcr.io/acme/ci:cuda12.6", "pip install -r r.txt", "warn"),
    ],
)
def test_the_image_may_have_its_own_torch(tmp_path, image, script, expected):
    assert verdict(audited(tmp_path, job(script, head=f"container: {image}"), {"r.txt": NEW})) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([f"pip install {OLD}", f"if: matrix.v == 'b'\nrun: pip install {NEW}"], "ok"),
        ([f"pip install {OLD}", f"if: matrix.v == 'a'\nrun: pip install {NEW}"], "mismatch"),
        ([f"if: steps.gpu.outputs.model == 'B200'\nrun: pip install {NEW}"], "warn"),
        ([f"if: steps.venv.outputs.cache-hit != 'true'\nrun: pip install {NEW}"], "mismatch"),
        ([f"pip install {NEW}", "docker run --gpus all nvidia/cuda:12.4.1-base nvidia-smi"], "warn"),
        ([f"pip install {OLD}", f"docker run python:3.12 pip install {NEW}"], "ok"),
        (["uses: actions/checkout@v4\nwith: {repository: acme/other}", "pip install -r r.txt"], "unknown"),
        (["sed -i /torch/d r.txt", "pip install -r r.txt"], "unknown"),
    ],
    ids=range(8),
)
def test_a_wheel_that_may_not_be_what_runs(tmp_path, steps, expected):
    body = job(*steps, head="strategy: {matrix: {v: [a]}}")
    assert verdict(audited(tmp_path, body, {"r.txt": NEW})) == expected


def test_an_unpinned_torch_warns_with_no_runner_file(tmp_path):
    write_files(tmp_path, {FILE: workflow(job("pip install 'torch>=2.4'"))})
    assert "torch>=2.4 is not pinned, so the CUDA release that it brings can change" in ci_matrix(tmp_path, "audit").out


@pytest.mark.parametrize(("script", "expected"), [("pip install torch", "unknown"), (f"pip install {NEW}", "warn")])
def test_the_torch_of_pypi_is_no_error_on_another_vendors_machine(tmp_path, script, expected):
    runner = "kind: rocm\nlabels: [self-hosted, gpu]\ndriver: 6.14.14\n"
    assert verdict(audited(tmp_path, job(script), runner=runner)) == expected


def test_files_that_refer_to_themselves_or_lie_outside_are_no_trouble(tmp_path):
    write_files(tmp_path, {"outside.txt": NEW})
    files = {"a.sh": "sh a.sh\nsh a.sh\npip install -r r.txt -r ../outside.txt", "r.txt": f"-r r.txt\n{OLD}"}
    assert verdict(audited(tmp_path / "repository", job("sh a.sh"), files)) == "ok"
