import functools
import json

import pytest

from ci_matrix.fleet.registries import split_reference
from tests.support.cli import ci_matrix, write_files
from tests.support.machines import path_with
from tests.support.projects import workflow
from tests.support.registry import LOGIN, running_registry
from tests.support.sshd import free_port

pytestmark = pytest.mark.system

CUDA = [
    "CUDA_VERSION=12.4.1",
    "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=535,driver<536",
]
PLATFORMS = {"arm64": ["CUDA_VERSION=13.0.0"], "amd64": CUDA}


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def images(registry):
    return {name: registry.push(name, **PLATFORMS) for name in ("public", "private")}


def inspected(folder, image, driver="550.54.14", docker=None, tools=None):
    write_files(
        folder,
        {
            "runners/a.yaml": f"kind: cuda\nmodel: H100\nlabels: [h100]\ndriver: {driver}",
            "config.json": json.dumps(docker or {}),
        },
    )
    env = {"DOCKER_CONFIG": str(folder), "PATH": path_with(folder, tools)}
    result = ci_matrix(folder, "check-firmware", "a", "--image", image, "--inspect", "--format", "json", env=env)
    assert LOGIN not in result.out and "correct-horse" not in result.out
    return result.json


@pytest.mark.parametrize(("driver", "verdict"), [("550.54.14", "ok"), ("535.54.03", "warn"), ("545.23.08", "mismatch")])
def test_the_release_and_the_requirement_of_the_right_platform(tmp_path, images, driver, verdict):
    report = inspected(tmp_path, images["public"], driver)
    assert report["verdict"] == verdict and "software: cuda 12.4.1" in report["findings"][-1]["fix"]


NESTINGS = {
    "once": lambda index, images: [index(images)],
    "thrice": lambda index, images: [index([index([index(images)])])],
    "an-index-for-each-platform": lambda index, images: [index([image]) for image in images],
    "beside-another-platform": lambda index, images: [images[0], index(images[1:])],
    "after-an-empty-index": lambda index, images: [index([]), index(images)],
}


@pytest.mark.parametrize("tag", NESTINGS)
def test_a_nested_index_leads_to_the_right_platform(tmp_path, registry, tag):
    report = inspected(tmp_path, registry.push("public", tag, NESTINGS[tag], **PLATFORMS))
    assert report["verdict"] == "ok" and "software: cuda 12.4.1" in report["findings"][-1]["fix"]


@pytest.mark.parametrize("depth", [0, 40])
def test_an_index_with_no_image_in_reach_is_unknown(tmp_path, registry, depth):
    def nest(index, images):
        return functools.reduce(lambda entries, _: [index(entries)], range(depth), images if depth else [])

    report = inspected(tmp_path, registry.push("public", f"deep-{depth}", nest, **PLATFORMS))
    assert report["verdict"] == "unknown" and "leads to no image" in report["findings"][-1]["message"]


def test_dockers_saved_credentials_are_used(tmp_path, images):
    host = images["private"].partition("/")[0]
    assert inspected(tmp_path, images["private"], docker={"auths": {host: {"auth": LOGIN}}})["verdict"] == "ok"
    helper = {"docker-credential-safe": """#!/bin/sh\necho '{"Username": "team", "Secret": "correct-horse"}'\n"""}
    assert inspected(tmp_path, images["private"], docker={"credsStore": "safe"}, tools=helper)["verdict"] == "ok"


def test_a_registry_that_refuses_or_is_not_there_gives_unknown_with_the_cause(tmp_path, images):
    causes = {
        images["private"]: "401",
        images["public"] + "-gone": "404",
        f"127.0.0.1:{free_port()}/a:b": "could not be reached",
    }
    for image, cause in causes.items():
        report = inspected(tmp_path, image)
        assert report["verdict"] == "unknown" and cause in report["findings"][-1]["message"]


def test_audit_prints_the_line_to_record(tmp_path, images):
    write_files(
        tmp_path,
        {".github/workflows/a.yml": workflow(f"runs-on: h100\ncontainer: {images['public']}\nsteps: [{{run: a}}]")},
    )
    out = ci_matrix(tmp_path, "audit", "--inspect", env={"DOCKER_CONFIG": str(tmp_path)}).out
    assert "software: cuda 12.4.1}" in out and "unknown-release" not in out


@pytest.mark.parametrize(
    ("reference", "parts"),
    [
        ("ubuntu", ("registry-1.docker.io", "library/ubuntu", "latest")),
        ("docker.io/rocm/pytorch:7", ("registry-1.docker.io", "rocm/pytorch", "7")),
        (f"localhost:5000/a/b:c@sha256:{'0' * 64}", ("localhost:5000", "a/b", f"sha256:{'0' * 64}")),
    ],
)
def test_references(reference, parts):
    assert split_reference(reference) == parts
