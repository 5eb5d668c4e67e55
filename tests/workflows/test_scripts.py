"""How audit follows a job's scripts and its installers' settings, on a runner whose driver stops at CUDA 12."""

import pytest

from tests.workflows.test_wheels import INDEX, NEW, OLD, audited, job, verdict

IMAGE = "nvidia/cuda:13.0.0-base"
OPTIONS = f"""\
CUDA=130
while [[ $# -gt 0 ]]; do
  case "$1" in
    --python) PYTHON=$2; shift 2;;
    --cuda) CUDA=$2; shift; shift;;
    *) shift;;
  esac
done
pip install torch --index-url {INDEX}/cu$CUDA
"""
LOCK = '[[package]]\nname = "torch"\nversion = "2.11.0"\nsource = { registry = "https://pypi.org/simple" }\n'
PROJECT = f"""\
[project]
dependencies = [
  "numpy[a]",  # "{OLD}"
  'torch>=2',
]
[project.optional-dependencies]
gpu = ["{NEW}"]
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"f() {{ pip install {NEW}; }}\nf", "mismatch"),
        (f"f() {{ pip install {NEW}; }}\npip install {OLD}", "ok"),
        ("function f {\n  if true; then { pip install torch==$1; }; fi\n}\nretry 3 f 2.8.0", "ok"),
        (f'f() {{ "$@" || "$@"; }}\nf pip install {NEW}', "mismatch"),
        (f"f() {{ pip install {NEW}; }}\n[ -e x ] && f", "warn"),
        (f"f() {{ [ -e x ] && return; pip install {NEW}; }}\nf", "warn"),
        (f"f() {{ return; }}\nf\npip install {NEW}", "mismatch"),
        (f"f() {{ done; fi; f; g; }}\ng() {{ f; }}\nf\npip install {OLD}", "ok"),
        (f'eval "pip install {NEW}"', "mismatch"),
        (f"python -mpip install {NEW}", "mismatch"),
        ("pip install -qUr ci/r.txt", "mismatch"),
        ("pip install -rci/r.txt", "mismatch"),
        ("bash ci/own-folder.sh", "mismatch"),
        ("python use_existing_torch.py\npip install -r ci/r.txt", "warn"),
        ("bash ci/options.sh", "mismatch"),
        ("bash ci/options.sh -v --python 3.11 --cuda 126", "ok"),
        ("bash ci/options.sh $MORE", "unknown"),
        ("pip install -e '.[gpu]'", "mismatch"),
        ("pip install --no-deps '.[gpu]'", "unknown"),
        ("pip install .", "unknown"),
        (f"pip install {NEW}\npython -m pytest\npip install {OLD}\npytest", "mismatch"),
        (f"pip install {NEW}\npytest --version\npip install {OLD}\npytest", "ok"),
        (f"pip install {NEW} -f https://pytorch-extension.intel.com/release-whl/stable/xpu/cn/torch/", "unknown"),
        (f"pip install {NEW} -f {INDEX}/torch_stable.html", "unknown"),
        (f"pip install {NEW} -f wheelhouse", "warn"),
        (f"pip install {NEW} --extra-index-url https://pypi.example/simple", "mismatch"),
        ("uv run pytest", "warn"),
        ("uv sync\nuv run pytest", "mismatch"),
        ("uv run --no-sync pytest", "unknown"),
        (f"uses: docker://{IMAGE}", "warn"),
        ("uses: mamba-org/setup-micromamba@v2\nwith: {environment-file: e.yml}", "mismatch"),
    ],
    ids=range(31),
)
def test_a_script_is_followed_as_it_would_run(tmp_path, script, expected):
    files = {
        "ci/r.txt": NEW,
        "ci/own-folder.sh": 'cd "$(dirname "$0")"\npip install -r r.txt',
        "ci/options.sh": OPTIONS,
        "pyproject.toml": PROJECT,
        "uv.lock": LOCK,
        "e.yml": "dependencies:\n  - cuda-version=13.0\n",
    }
    assert verdict(audited(tmp_path, job(script), files)) == expected


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("PIP_CONSTRAINT=c.txt pip install torch", {"c.txt": OLD}),
        ("UV_CONSTRAINT=c.txt uv pip install torch", {"c.txt": OLD}),
        (f"PIP_CONFIG_FILE=p.conf pip install {NEW}", {"p.conf": f"[global]\nindex-url = {INDEX}/cu126\n"}),
        (f'echo -e "[global]\\nindex-url={INDEX}/cu126" > $HOME/.pip/pip.conf\npip install {NEW}', {}),
        (f"uv pip install {NEW}", {"pyproject.toml": '[tool.uv.pip]\ntorch-backend = "cu126"  # ours\n'}),
        (f"uv pip install {NEW}", {"uv.toml": f'[[index]]\nurl = "{INDEX}/cu126"\n'}),
        (f"uv pip install {OLD}", {"uv.toml": f'[[index]]\nurl = "{INDEX}/cu130"\nexplicit = true\n'}),
    ],
    ids=range(7),
)
def test_an_installers_settings_choose_the_build(tmp_path, script, files):
    assert verdict(audited(tmp_path, job(script), files)) == "ok"


@pytest.mark.parametrize(
    "step",
    [
        f"ssh box pip install {NEW}",
        f"timeout 1h srun -N1 docker run --gpus all {IMAGE}",
        f"kubectl exec pod -- pip install {NEW}",
        "docker build -t ours . && docker push ours",
        "uses: docker/build-push-action@v6\nwith: {push: true, tags: ours}",
        f"if: runner.os == 'Windows'\nrun: pip install {NEW}",
        f'if [ "$RUNNER_OS" != Linux ]; then pip install {NEW}; fi',
    ],
    ids=range(7),
)
def test_software_for_another_machine_is_not_held_against_the_runner(tmp_path, step):
    report = audited(tmp_path, job(step), {"Dockerfile": f"FROM {IMAGE}"})
    assert (verdict(report), report["compared"]) == ("unknown", 0)


def test_pypis_torch_brings_no_cuda_on_windows(tmp_path):
    runner = "kind: cuda\nmodel: RTX 4090\nlabels: [windows, gpu]\ndriver: 570.86.15\n"
    body = f"runs-on: [windows, gpu]\nsteps: [{{run: pip install {NEW}}}]"
    assert verdict(audited(tmp_path, body, runner=runner)) == "unknown"


def test_a_plug_in_takes_its_release_from_the_image(tmp_path):
    runner = "kind: ascend\nlabels: [self-hosted, gpu]\ndriver: 25.5.1\n"
    head = "container: quay.io/ascend/cann:9.0.0-910b-ubuntu22.04-py3.11"
    report = audited(tmp_path, job("pip install torch-npu==2.10.0", head=head), runner=runner)
    assert (verdict(report), [each for each in report["findings"] if each["verdict"] == "unknown"]) == ("ok", [])
