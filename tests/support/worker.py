"""Runs jobs on GitHub's own Runner.Worker, with nothing registered and only loopback to reach.

Shells, PATH, composite actions, job containers, hooks and cancelling are the runner's own. What GitHub's
servers do (expanding a matrix, `needs`, called workflows) is not done: act.py covers that.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.act import Run, copy_action
from tests.support.machines import install_tools
from tests.support.tools import CHECKOUT, TOOLS, tool

INSTALLED = TOOLS / "runner"
USER = 1001  # the runner is not root, and its containers are

# The runner's work folder is mounted in job containers, so the stand-ins keep their files there.
_PREAMBLE = "const fs = require('fs'), env = process.env, shared = `${env.RUNNER_TEMP}/../_stand-ins`;\n"
_STAND_INS = {
    "actions/checkout": """
        const target = `${env.GITHUB_WORKSPACE}/${env.INPUT_PATH || ''}`;
        for (const name of fs.existsSync(target) ? fs.readdirSync(target) : [])
            fs.rmSync(`${target}/${name}`, {recursive: true});
        fs.cpSync(`${shared}/project`, target, {recursive: true});""",
    "actions/upload-artifact": """
        if (!require('./check-artifact.cjs').isAccepted(env.INPUT_NAME, env.INPUT_PATH)) process.exit(1);
        const target = `${shared}/artifacts/${env.INPUT_NAME}`;
        fs.mkdirSync(target);  // as on GitHub, a name is used once
        fs.cpSync(env.INPUT_PATH, target, {recursive: true});
        console.log(`Artifact ${env.INPUT_NAME} has been successfully uploaded!`);""",
}
# The real ones say node24, which this runner does not know.
_MANIFEST = """
inputs: {name: {}, path: {}, sparse-checkout: {}, persist-credentials: {}}
runs: {using: node20, main: index.js}
"""


@dataclass(frozen=True)
class Image:
    """This machine's programs, and the runner's `tools` in /usr/local/bin.

    Without Python, a step installs one with INSTALL_PYTHON.
    """

    python: bool = True
    env: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # absolute path: text, made executable


INSTALL_PYTHON = "ln -s /opt/host/bin/python3 /usr/bin/python3"


@dataclass
class JobRun(Run):
    """`steps` has those that were skipped or cancelled too."""

    conclusion: str = ""  # success, failure or cancelled
    annotations: list = field(default_factory=list)  # each with its level, title and message
    left_running: list = field(default_factory=list)  # what outlived the steps, on the host or in their containers
    left_in_temp: list = field(default_factory=list)  # files in RUNNER_TEMP that the runner could not clear


class Runner:
    """A runner's folder, as config.sh leaves it. It lasts from job to job, and its `.env` is read for each.

    tools: {program: script} to stand in for the vendor's, on the host's PATH and in the images.
    mounts: {name: folder} for jobs to read at /run/NAME, such as a Python that lies in a private home.
    """

    def __init__(self, name="runner-x", tools=None, mounts=None):
        assert (INSTALLED / "lib/actions-runner").is_dir(), "GitHub's runner is not installed; run scripts/setup"
        self.home = Path(tempfile.mkdtemp(prefix="worker-"))
        self.home.chmod(0o755)
        self.folder = self.home / "runner"
        self.workspace = self.folder / "_work/project/project"
        self.mounts = mounts or {}
        self.tools = install_tools(self.home / "tools", tools)
        (self.folder / "bin").mkdir(parents=True)
        nowhere = "http://127.0.0.1:9"
        settings = {"agentId": 1, "agentName": name, "workFolder": "_work", "serverUrl": nowhere, "gitHubUrl": nowhere}
        (self.folder / ".runner").write_text(json.dumps(settings))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        subprocess.run([*_unshare(), "rm", "-rf", self.home], check=True, timeout=120)

    def run(
        self, workflow, job=None, *, project=None, images=(), actions=None, contexts=None, cancel_at=None, limit=150
    ):
        """Runs one job, by default the first, of a workflow given as text, a path or a dict.

        project: what actions/checkout fetches, as a folder or as {path: text}.
        images: {reference: Image}, or references. The job's own is made unasked, if it is written out.
        actions: {"owner/repo": folder}. acme/ci-matrix (this checkout), checkout and upload-artifact are there.
        contexts: such as {"matrix": {...}, "secrets": {...}}. A "github" adds to the usual one.
        cancel_at: a file's name. The job is cancelled once a step has made it in the workspace.
        """
        text = workflow.read_text() if isinstance(workflow, Path) else workflow
        workflow = yaml.safe_load(text) if isinstance(text, str) else text
        job = job or next(iter(workflow["jobs"]))
        order = {
            "runner": self,
            "workflow": workflow,
            "job": job,
            "contexts": contexts or {},
            "images": _images(workflow["jobs"][job], images),
            "actions": {**self._actions(), **(actions or {})},
            "cancel_at": cancel_at,
            "limit": limit,
            "real_node": tool("node"),
        }
        shared = self._share(project or {})
        done = subprocess.run(
            [*_unshare(), sys.executable, "-m", "tests.support.worker_machine"],
            input=pickle.dumps(order),
            capture_output=True,
            cwd=CHECKOUT,
            timeout=limit + 120,
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        result = pickle.loads(done.stdout)
        result.artifacts = {folder.name: _files(folder) for folder in (shared / "artifacts").iterdir()}
        result.left_in_temp = sorted(_files(self.folder / "_work/_temp"))
        return result

    def _actions(self):
        root = Path(tempfile.mkdtemp(dir=self.home))
        for name, script in _STAND_INS.items():
            _write(root / name, {"action.yml": _MANIFEST, "index.js": _PREAMBLE + script})
        shutil.copy(TOOLS / "node/check-artifact.cjs", root / "actions/upload-artifact")
        return {"acme/ci-matrix": copy_action(root / "acme/ci-matrix"), **{name: root / name for name in _STAND_INS}}

    def _share(self, project):
        shared = self.folder / "_work/_stand-ins"
        shutil.rmtree(shared, ignore_errors=True)
        (shared / "artifacts").mkdir(parents=True)
        if isinstance(project, Path):
            shutil.copytree(project, shared / "project", ignore=shutil.ignore_patterns(".git"))
            (shared / "project").chmod(0o755)  # pytest's folders are private, and a checkout is not
        else:
            _write(shared / "project", project)
        return shared


def run_job(workflow, job=None, *, runner="runner-x", tools=None, mounts=None, **options):
    """One job on a new runner. See Runner.run."""
    with Runner(runner, tools, mounts) as machine:
        return machine.run(workflow, job, **options)


def _unshare():
    """Each job has a network, mounts and processes of its own, so jobs run side by side and none outlives its test."""
    as_root = [] if os.getuid() == 0 else ["--map-root-user", "--map-auto"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child"]


def _images(job, given):
    images = dict(given) if isinstance(given, dict) else dict.fromkeys(given, Image())
    container = job.get("container")
    own = container.get("image") if isinstance(container, dict) else container
    return {own: Image(), **images} if own and "${{" not in own else images


def _write(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def _files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
