"""A job's several environments and containers, as audit's verdict on a runner whose driver stops at CUDA 12."""

import pytest

from tests.workflows.test_wheels import INDEX, NEW, OLD, audited, job, verdict

IMAGE = "nvidia/cuda:13.0.1-devel-ubuntu22.04"
FITTING = "nvidia/cuda:12.8.0-runtime-ubuntu22.04"
WHEEL = f"{INDEX}/cu130/torch-2.9.0%2Bcu130-cp312-cp312-manylinux_2_28_x86_64.whl"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([f"a/bin/pip install {NEW}\nb/bin/python -m pip install {OLD}"], "mismatch"),
        ([f". a/bin/activate\npip install {NEW}\nsource b/bin/activate\npip install {OLD}"], "mismatch"),
        ([f"a/bin/pip install {NEW}", f"cd a\n. ./bin/activate\npip install {OLD}"], "ok"),
        ([f"a/bin/pip install {OLD}\nb/bin/pip install torch -i {INDEX}/cu130"], "mismatch"),
        ([f"conda run -n a pip install {NEW}\nconda activate b\npip install {OLD}"], "mismatch"),
        ([f"/opt/conda/envs/a/bin/pip install {NEW}\nconda activate a\npip install {OLD}"], "ok"),
        ([f"uv pip install --python a/bin/python {NEW}\nuv pip install -p ./b {OLD}"], "mismatch"),
        ([f"uv pip install {NEW}", f". .venv/bin/activate\nuv pip install {OLD}"], "ok"),
        ([f"/usr/bin/python3 -m pip install {NEW}\npip install {OLD}"], "ok"),
        # A plain pip may be that of any environment
        ([f"a/bin/pip install {NEW}", f"pip install {OLD}"], "warn"),
        ([f"a/bin/pip install {NEW} -i {INDEX}/cu126", f"pip install {NEW}"], "warn"),
        ([f"a/bin/pip install {NEW}", "pip install torch"], "mismatch"),
        # A second try is the same build
        ([f"pip install {NEW} || pip install --force-reinstall {NEW}"], "mismatch"),
        # A build that was used before it was replaced
        ([f"pip install {NEW}\npython ci/benchmark.py\npip install {OLD}"], "mismatch"),
        ([f"pip install {NEW}\npython setup.py develop\npip install {OLD}"], "ok"),
        (["for v in 2.8.0 2.11.0 2.7.0; do\n  pip install torch==$v\n  pytest\ndone"], "mismatch"),
        (["for v in 2.8.0 2.7.0; do pip install torch==$v; pytest; done"], "ok"),
        (["for v in 2.8.0 2.11.0; do pip install torch==$v && break; done"], "unknown"),
        ([f"[ -e x ] && for v in a b; do pip install {NEW}; echo $v; done"], "warn"),
    ],
    ids=range(19),
)
def test_one_build_replaces_another_only_in_its_own_environment(tmp_path, steps, expected):
    assert verdict(audited(tmp_path, job(*steps))) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"uv add {NEW}", "mismatch"),
        (f"uv add {NEW} --index pytorch={INDEX}/cu128", "ok"),
        (f"UV_TORCH_BACKEND=cu126 uv add {NEW}", "mismatch"),
        (f"cd sourced\nuv add {NEW}", "unknown"),
        (f"uv run -p 3.12 --with 'numpy>=1,<3,{NEW}' pytest", "mismatch"),
        (f"uv run --with={NEW} --index {INDEX}/cu126 pytest -r r.txt", "ok"),
        ("uv run --with-requirements r.txt a.py", "mismatch"),
        (f"uv run a.py --with {NEW}", "unknown"),
        (f"uv run --with {NEW} a.py\nuv run --with {OLD} a.py", "mismatch"),
        (f"bash other/setup.sh --wheel {WHEEL}", "warn"),
        (f"python upload.py {INDEX}/cu130/flash_attn-2.0%2Bcu130-py3-none-any.whl", "unknown"),
        (f"pip install {NEW} -i https://wheels.example/gpu/simple", "warn"),
        (f"V=13.0\npip install torch -i {INDEX}/cu$(echo $V | tr -d .)", "mismatch"),
        (f"V=12.8.1\npip install torch -i {INDEX}/cu$(echo $V | cut -d. -f1,2 | tr -d '.')", "ok"),
        (f'V=13.0\npip install torch -i "{INDEX}/cu$(echo "$V" | sed \'s/\\.//\')"', "mismatch"),
    ],
    ids=range(15),
)
def test_other_ways_to_name_a_build(tmp_path, script, expected):
    files = {"r.txt": NEW, "sourced/pyproject.toml": '[tool.uv.sources]\ntorch = {index = "ours"}'}
    assert verdict(audited(tmp_path, job(script), files)) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"docker run -v $PWD:/w -w $PWD {IMAGE} chown -R 1000 .", "warn"),
        (f"docker run -d --name c {IMAGE}\ndocker exec c pytest", "warn"),
        (f"docker run {IMAGE} ./a.sh\ndocker run --gpus all {FITTING} ./b.sh", "warn"),
        (f"docker run --runtime=runc {IMAGE} ./a.sh", "warn"),
        (f"docker run --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=void {IMAGE} ./a.sh", "warn"),
        (f"GPU_FLAG=\ndocker run ${{GPU_FLAG:-}} ${{DEBUG:+-it}} {IMAGE} ./a.sh", "warn"),
        (f"docker run ${{GPU_FLAG:-}} {IMAGE} ./a.sh", "mismatch"),
        (f"docker run --gpus all {IMAGE} make", "mismatch"),
        (f"docker run --rm $FLAGS {IMAGE} make", "mismatch"),
        (f"docker run --runtime=ours {IMAGE} make", "mismatch"),
        (f"nvidia-docker run {IMAGE} make", "mismatch"),
        (f"docker run -e NVIDIA_VISIBLE_DEVICES=void --device nvidia.com/gpu=all {IMAGE} make", "mismatch"),
    ],
    ids=range(12),
)
def test_a_container_with_no_device_needs_no_driver(tmp_path, script, expected):
    assert verdict(audited(tmp_path, job(script))) == expected


@pytest.mark.parametrize(
    ("option", "lines", "expected"),
    [
        ("-r", [f"{NEW}; sys_platform == 'darwin'", f"{OLD}; sys_platform != 'darwin'"], "ok"),
        (
            "-r",
            [f"{OLD}; os_name == 'x' and sys_platform == 'win32'", f"{NEW}; platform_system != 'Windows'"],
            "mismatch",
        ),
        ("-r", [f"{OLD}; python_version < '3.13'", f"{NEW}; python_version >= '3.13'"], "warn"),
        ("-r", [f"{NEW}; sys_platform == 'darwin' and os_name == 'x' or python_version > '3'"], "warn"),
        ("-r", [f"torch @ {WHEEL} ; platform_machine == 'aarch64'"], "warn"),
        ("torch -c", [f"{OLD}; sys_platform == 'linux'", f"{NEW}; sys_platform == 'darwin'"], "ok"),
        ("torch -c", [f"{NEW}; python_version >= '3.13'"], "warn"),
        ("--target stubs -r", [NEW], "warn"),
    ],
    ids=range(8),
)
def test_a_wheel_that_is_for_somewhere_else_is_no_mismatch(tmp_path, option, lines, expected):
    assert verdict(audited(tmp_path, job(f"pip install {option} r.txt"), {"r.txt": "\n".join(lines)})) == expected


COMPOSE = f"""\
x-gpu: &gpu
  resources: {{reservations: {{devices: [{{driver: nvidia, capabilities: [gpu]}}]}}}}
services:
  db: {{image: "postgres:17"}}
  tests:
    image: nvidia/cuda:${{CUDA:-12.8.0}}-devel-ubuntu22.04
    deploy: *gpu
    volumes: ["..:/src"]
  next: {{image: "{IMAGE}", runtime: nvidia, profiles: [next]}}
  lint: {{image: "{IMAGE}", profiles: [lint]}}
  short: {{image: "{IMAGE}", gpus: all, profiles: [short]}}
  built:
    build: {{context: .., args: {{TORCH: 2.11.0}}}}
    privileged: true
    profiles: [built]
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("docker compose -f ci/compose.yml up --exit-code-from tests", "ok"),
        ("cd ci\nCUDA=13.0.1 docker-compose up -d", "mismatch"),
        ("docker compose --file=ci/compose.yml --profile next up", "mismatch"),
        ("COMPOSE_FILE=ci/compose.yml sudo docker compose run --rm -T next pytest", "mismatch"),
        ("docker compose -f ci/compose.yml -f ci/newer.yml up tests", "mismatch"),
        ("docker compose -f ci/compose.yml run --build built", "mismatch"),
        ("cd ci\ndocker compose up -d\ndocker compose exec -T tests pip install -r /src/r.txt", "mismatch"),
        ("docker compose -f ci/compose.yml up short", "mismatch"),
        ("docker compose -f ci/compose.yml up lint", "warn"),
        ("docker compose -f ci/compose.yml up db", "unknown"),
        ("docker compose -f ci/compose.yml --profile next down", "unknown"),
        ("docker compose -f broken.yml up", "unknown"),
    ],
    ids=range(12),
)
def test_the_services_that_compose_starts(tmp_path, script, expected):
    files = {
        "ci/compose.yml": COMPOSE,
        "ci/newer.yml": f"services: {{tests: {{image: '{IMAGE}'}}}}",
        "broken.yml": "services: [",
        "Dockerfile": "FROM python:3.12\nARG TORCH=2.8.0\nRUN pip install torch==$TORCH",
        "r.txt": NEW,
    }
    assert verdict(audited(tmp_path, job(script), files)) == expected


@pytest.mark.parametrize(("script", "expected"), [("pytest", "mismatch"), (f"pip install {OLD}", "warn")])
def test_an_images_torch_that_was_replaced_is_not_held_against_a_newer_gpu(tmp_path, script, expected):
    runner = "kind: cuda\nmodel: NVIDIA B200\nlabels: [self-hosted, gpu]\ndriver: 580.65.06\n"
    body = job(script, head="container: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-devel")
    assert verdict(audited(tmp_path, body, runner=runner)) == expected


def test_a_job_that_is_switched_off_only_warns(tmp_path):
    assert verdict(audited(tmp_path, job(f"pip install {NEW}", head="if: false"))) == "warn"


@pytest.mark.parametrize(
    ("head", "expected"),
    [("container: quay.io/ascend/cann:9.0.0-910b-ubuntu22.04-py3.11", ("ok", 1)), ("", ("unknown", 0))],
)
def test_torch_tells_nothing_where_a_plug_in_drives_the_device(tmp_path, head, expected):
    runner = "kind: ascend\nlabels: [self-hosted, gpu]\ndriver: 25.5.1\n"
    report = audited(tmp_path, job(f"pip install {OLD} torch-npu", head=head), runner=runner)
    assert (verdict(report), report["compared"]) == expected
