"""A tool is known however it is called, and its files are read as the tool reads them."""

import pytest

from tests.workflows.test_wheels import INDEX, NEW, OLD, audited, job, verdict

RUN = "run --gpus all nvidia/cuda:13.0.0-base true"
FITTING = f"{INDEX}/cu126"
LOCK = "[[package]]\nsource = {registry='https://pypi.org/simple'}\nversion='2.11.0'\nname='torch'\n"


def judged(folder, script, files=()):
    return verdict(audited(folder, job(script), files))


@pytest.mark.parametrize(
    "script",
    [
        f"pip --cache-dir install --retries 9 -q install {NEW}",
        f"python3 -I -m pip --a-new-option 1 install {NEW}",
        f"uv --color never pip --cache-dir c install {NEW}",
        "uv --directory sub pip sync r.txt",
        "uv --project sub sync",
        "micromamba -r /opt/root install cuda-toolkit=13.0",
        f"/usr/local/bin/docker --config build -l debug container {RUN}",
        f"/usr/bin/sudo -u docker /usr/bin/podman {RUN}",
        f"docker -H unix:///run/docker.sock {RUN}",
        "/usr/bin/docker-compose -f sub/compose.yml up",
        f"timeout -s KILL 1h nice -n 5 /bin/bash -euo pipefail -c 'pip install {NEW}'",
        "sudo -u ci env -C sub ./install",
        "/usr/bin/env V=2.11.0 sh -c 'pip install torch==$V'",
        f"export PIP_INDEX_URL={FITTING}; env -u PIP_INDEX_URL pip install {NEW}",
        f"command pip install {NEW}",
    ],
)
def test_a_tool_is_known_by_any_path_wrapper_or_global_option(tmp_path, script):
    files = {
        "sub/r.txt": NEW,
        "sub/uv.lock": LOCK,
        "sub/install": "#!/bin/sh\npip install -r r.txt",
        "sub/compose.yml": "services: {a: {image: 'nvidia/cuda:13.0.0-base', gpus: all}}",
    }
    assert judged(tmp_path, script, files) == "mismatch"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"sudo PIP_INDEX_URL={FITTING} pip install {NEW}", "ok"),
        (f"pip install --extra-index {FITTING} {NEW}", "ok"),
        (f"pip -q download install {NEW}", "unknown"),
        (f"pip install --help {NEW}", "unknown"),
        (f"command -v pip install {NEW}", "unknown"),
        (f"/bin/echo pip install {NEW}", "unknown"),
        (f"sudo -u ci /usr/bin/ssh box pip install {NEW}", "unknown"),
        (f"docker --context lab {RUN}", "warn"),
        (f"DOCKER_HOST=ssh://box docker {RUN}", "warn"),
        ("DOCKER_HOST=ssh://box docker-compose up", "warn"),
        (f"pip config set global.index-url {INDEX}/cu130\ndocker run --gpus all python:3 pip install {OLD}", "ok"),
    ],
)
def test_what_only_looks_like_a_mismatch(tmp_path, script, expected):
    files = {"compose.yml": "services: {a: {image: 'nvidia/cuda:13.0.0-base', gpus: all}}"}
    assert judged(tmp_path, script, files) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch (==2.11.0)", "mismatch"),
        ("Torch [opt-einsum] == 2.11.0 \\\n  --hash=sha256:00", "mismatch"),
        ("torch >=2.0, ==2.11.0", "mismatch"),
        ("torch ~= 2.11.0", "mismatch"),
        ("torch <2.12, !=2.11.*", "ok"),
        ("torch <=2.12, <2.9", "ok"),
        (f"{OLD}\n{NEW}; 'darwin' == sys_platform or platform_system == 'Windows'", "ok"),
        (f"{NEW}; sys_platform in 'linux linux2'", "mismatch"),
        (f"{NEW}; no such marker", "warn"),
        (f"--extra-index-url \\\n  '{FITTING}'\n{NEW}", "ok"),
        (f"--index-url 'open\n{NEW}", "warn"),
    ],
)
def test_requirements(tmp_path, text, expected):
    assert judged(tmp_path, "pip install -r r.txt", {"r.txt": text}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"[global]\nextra-index-url =\n  https://pypi.example/simple\n  {FITTING}\n", "ok"),
        (f"[install]\nindex_url: {FITTING}\n[global]\nindex-url = {INDEX}/cu130\n", "ok"),
        (f"[download]\nindex-url = {FITTING}\n[global]\n; index-url = {FITTING}\n", "mismatch"),
        (f"index-url = {FITTING}\n", "warn"),
        (None, "warn"),
    ],
)
def test_pips_settings(tmp_path, text, expected):
    files = {"p.conf": text} if text else {}
    assert judged(tmp_path, f"PIP_CONFIG_FILE=p.conf pip install {NEW}", files) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'[tool.uv]\nextra-index-url = [  # ours\n  "{FITTING}",\n]\n', "ok"),
        (f"[tool]\nuv.pip.index-url = '{FITTING}'\n", "ok"),
        (f"[tool.uv]\nindex = [{{name = 'a', url = '{FITTING}'}}]\n", "ok"),
        (f'[project]\nreadme = """\n[tool.uv]\nindex-url = "{FITTING}"\n"""\n', "mismatch"),
        ("[tool.uv\n", "warn"),
    ],
)
def test_uvs_settings_from_a_folder_below_them(tmp_path, text, expected):
    assert judged(tmp_path, f"cd sub; uv pip install {NEW}", {"pyproject.toml": text}) == expected


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ("pip install '.[GPU]'", {"pyproject.toml": f"[project]\noptional-dependencies = {{gpu = ['{NEW}']}}"}),
        ("conda env update -f e.yml", {"e.yml": f"dependencies: [pip, {{pip: ['{NEW}']}}]"}),
        (
            "docker build -t a . && docker run --gpus all a",
            {"Dockerfile": f'FROM python:3\nRUN ["pip", "install", "{NEW}"]'},
        ),
    ],
    ids=range(3),
)
def test_a_file_may_be_written_in_any_form_that_its_format_allows(tmp_path, script, files):
    assert judged(tmp_path, script, files) == "mismatch"
