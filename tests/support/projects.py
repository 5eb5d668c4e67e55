"""Small projects for tests to render."""

import textwrap

import yaml

from tests.support.cli import ci_matrix, write_files
from tests.support.machines import GAUDI_IMAGE

SETTINGS = f"""
    action: acme/ci-matrix@v1
    images:
      stable: {GAUDI_IMAGE.format("1.18.0")}
      next: {GAUDI_IMAGE.format("1.20.0")}
      cuda: {{image: "ghcr.io/acme/ci:main", software: cuda 12.4}}
"""
WITH_THE_COPY = SETTINGS.replace("action:", "#")


def runner(version="1.18.0", labels="self-hosted, gaudi2", more=""):
    return f"kind: gaudi\nmodel: HL-225\ndevices: 8\nlabels: [{labels}]\ndriver: {version}\nfirmware: {version}\n{more}"


def workflow(job, on="workflow_dispatch"):
    """`job` is the body of the job `tests`."""
    body = textwrap.indent(textwrap.dedent(job).strip("\n"), "    ")
    return f"name: nightly\non: {on}\npermissions: {{contents: read}}\njobs:\n  tests:\n{body}\n"


def simple_job(accelerator="{image: next}", more=""):
    return f"runs-on: [self-hosted, gaudi2]\naccelerator: {accelerator}\n{more}\nsteps:\n  - run: echo the tests ran"


def project(folder, job=None, runners=None, settings=SETTINGS, text=None):
    runners = {"runner-x": runner()} if runners is None else runners
    files = {f"runners/{name}.yaml": content for name, content in runners.items()}
    return write_files(
        folder, {"ci-matrix.yaml": settings, "workflows/nightly.yml": text or workflow(job or simple_job()), **files}
    )


def rendered_jobs(folder, *flags):
    result = ci_matrix(folder, "render", *flags)
    assert result.code == 0, result.out + result.err
    return yaml.load((folder / ".github/workflows/nightly.yml").read_text(), yaml.BaseLoader)["jobs"]


def rules_of_render(folder):
    return {finding["rule"] for finding in ci_matrix(folder, "render", "--format", "json").json["findings"]}


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
