"""Runs a project's workflow for real, under act: on this machine, or in a Podman container."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from ci_matrix.agent.record import RECORD_FILE, parse_artifact_name, read_record
from tests.support.machines import install_tools
from tests.support.podman import podman_service
from tests.support.tools import CHECKOUT, TOOLS, run, tool

UPLOAD_STUB = Path(__file__).parent / "upload-stub"
_CHECK_NAMES = f"""
const checks = require({json.dumps(str(TOOLS / "node/check-artifact.cjs"))})
for (const [name, paths] of Object.entries(JSON.parse(process.argv[1]))) {{
    checks.validateArtifactName(name)
    paths.forEach(checks.validateFilePath)
}}"""
REPOSITORY = "acme/project"
ACTION = "acme/ci-matrix@v1"  # this checkout's action, as if it were published

_OFFLINE = [
    *("--json", "--pull=false", "--action-offline-mode", "--no-cache-server"),
    *("--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"),
    *("--container-daemon-socket", "-", "--network", "none"),
]


@dataclass
class Run:
    code: int
    log: str = ""  # every job's output and act's own lines
    jobs: dict = field(default_factory=dict)  # job id: success or failure (of a matrix, the last row's)
    steps: dict = field(default_factory=dict)  # of those that ran, name (else script): success or failure
    artifacts: dict = field(default_factory=dict)  # name: {path in the artifact: bytes}
    summary: str = ""

    def records(self, stage="final"):
        names = {name: parse_artifact_name(name) for name in self.artifacts}
        found = [name for name, parsed in names.items() if parsed and parsed.stage == stage]
        return [read_record(self.artifacts[name][RECORD_FILE]) for name in found]

    def record(self, stage="final"):
        records = self.records(stage)
        assert len(records) == 1, self.log
        return records[0]


def run_workflow(
    project,
    workflow=".github/workflows",
    *,
    event="workflow_dispatch",
    runner="runner-x",
    tools=None,
    images=(),
    image_files=None,
    env=None,
    secrets=None,
    actions=None,
    args=(),
):
    """`project` is committed first, as REPOSITORY's branch main.

    tools: {program: script} to stand in for the vendor's, on the host's PATH and in the images.
    images: the references that jobs name in `container:`. Each is made with shell tools, `image_files`
        ({absolute path: text}), and Python 3.8.
    actions: {"owner/repo@ref": folder} for remote actions. ACTION, checkout and upload-artifact are there.
    args: more of act's own, such as ["--job", "unit-tests"].
    """
    commit(project)
    with tempfile.TemporaryDirectory(prefix="act") as scratch, contextlib.ExitStack() as stack:
        environ = {**os.environ, "PATH": f"{install_tools(Path(scratch, 'bin'), tools)}:{os.environ['PATH']}"}
        environ |= {"HOME": scratch, "XDG_CONFIG_HOME": scratch, "XDG_CACHE_HOME": scratch}
        environ |= {"ACT_DISABLE_VERSION_CHECK": "1", "DOCKER_HOST": f"unix://{scratch}/no-docker.sock"}
        remote = {ACTION: copy_action(Path(scratch, "action")), **dict.fromkeys(_upload_pins(project), UPLOAD_STUB)}
        if images:
            podman = stack.enter_context(podman_service())
            stand_ins = {f"/usr/local/bin/{name}": script for name, script in (tools or {}).items()}
            podman.make_image(images, {**stand_ins, **(image_files or {})})
            environ["DOCKER_HOST"] = podman.address
        settings = {
            "--platform": dict.fromkeys(_labels(project), "-self-hosted"),
            "--env": {"RUNNER_NAME": runner, **(env or {})},
            "--secret": {"GITHUB_TOKEN": "", **(secrets or {})},
            "--local-repository": {**remote, **(actions or {})},
        }
        flags = [f"{flag}={key}={value}" for flag, pairs in settings.items() for key, value in pairs.items()]
        done = subprocess.run(
            [tool("act"), event, "--workflows", str(workflow), *_OFFLINE, *flags, *args],
            cwd=project,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=240,
        )
    return _read_log(done.returncode, done.stdout.decode(errors="replace"))


def copy_action(folder):
    """What GitHub would download: act copies the whole folder, and the checkout's has gigabytes of tools."""
    shutil.copytree(CHECKOUT / "ci_matrix", folder / "ci_matrix", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "action.yml", folder)
    return folder


def commit(project):
    git = ["git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    if not (project / ".git").exists():
        run(*git, "init", "--initial-branch", "main")
        run(*git, "remote", "add", "origin", f"https://github.com/{REPOSITORY}")
    run(*git, "add", "--all")
    run(*git, "commit", "--allow-empty", "--no-gpg-sign", "--message", "Tonight")


def _texts(project):
    return [path.read_text(errors="replace") for path in project.rglob("*.y*ml")]


def _upload_pins(project):
    texts = [*_texts(project), (CHECKOUT / "action.yml").read_text()]
    return re.findall(r"actions/upload-artifact@[\w.]+", "\n".join(texts))


def _labels(project):
    """act skips a job unless it is told what one of its labels means."""
    labels = ["self-hosted", "ubuntu-latest"]
    for path in project.glob(".github/workflows/*.y*ml"):
        for job in yaml.safe_load(path.read_text())["jobs"].values():
            labels += re.findall(r"[\w.-]+", str(job.get("runs-on", "")))
    return labels


def _read_log(code, output):
    result, uploads = Run(code), {}
    for line in output.splitlines():
        entry = json.loads(line) if line.startswith("{") else {"msg": line}
        message = entry["msg"].rstrip("\n")
        if message.startswith("upload-stub "):
            uploads.setdefault(entry["job"], []).append(message.split(" ", 2)[1:])
            continue
        result.log += message + "\n"
        if "jobResult" in entry:
            result.jobs[entry["jobID"]] = entry["jobResult"]
        if "stepResult" in entry and entry.get("stage") == "Main" and len(entry["stepID"]) == 1:
            result.steps[entry["step"]] = entry["stepResult"]
        if entry.get("command") == "summary":
            result.summary += entry["content"]
    result.artifacts = _artifacts([line for lines in uploads.values() for line in lines])
    return result


def _artifacts(lines):
    """As upstream: paths start below the folder that all patterns share, and a name is used once."""
    uploads = {}
    for kind, rest in lines:
        if kind == "name":
            assert rest not in uploads, f"GitHub would refuse a second artifact named {rest}"
            roots, files = uploads[rest] = [], {}
        elif kind == "root":
            roots.append(rest)
        else:
            data, path = rest.split(" ", 1)
            files[path] = base64.b64decode(data)
    artifacts = {
        name: {os.path.relpath(path, os.path.commonpath(roots)): data for path, data in files.items()}
        for name, (roots, files) in uploads.items()
        if files
    }
    run(tool("node"), "--eval", _CHECK_NAMES, json.dumps({name: list(files) for name, files in artifacts.items()}))
    return artifacts
