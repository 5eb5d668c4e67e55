"""The real programs that scripts/setup installs, and workflow files checked by them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
TOOLS = CHECKOUT / ".tools"
OLDEST_PYTHON = TOOLS / "python3.8/bin/python"
OPENAPI = TOOLS / "node/node_modules/@octokit/openapi/generated/api.github.com.json"

has_system_parts = False  # conftest.py sets it under --all

_PLACES = [TOOLS / "conda/bin", Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin", TOOLS / "nodejs/bin"]


def tool(name):
    """The path of act, actionlint, chromium, docker-registry, podman, sshd, zizmor and the like."""
    assert has_system_parts, f"a test that needs {name} must have the mark `system`"
    path = shutil.which(name, path=os.pathsep.join(map(str, _PLACES)))
    assert path, f"{name} is not installed; run scripts/setup"
    return path


def run(*command, **options):
    """Runs a program that must succeed, and returns its output."""
    done = _attempt(*command, **options)
    assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def _attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240, **options)


def actionlint(*files, cwd=None):
    """Its complaints, shellcheck's included. Custom runner labels count as declared.

    It checks a local action's inputs only in a git repository, with the files in .github/workflows.
    """
    options = ["-oneline", "-shellcheck", tool("shellcheck"), "-pyflakes=", "-ignore", 'label ".+" is unknown']
    done = _attempt(tool("actionlint"), *options, *files, cwd=cwd)
    assert done.returncode in (0, 1), done.stderr
    return done.stdout.splitlines()


def github_parser(*files, cwd=None):
    """The errors of GitHub's own parser, for workflows and for files named action.yml."""
    return run(tool("node"), TOOLS / "node/parse-workflow.cjs", *files, cwd=cwd).splitlines()


def zizmor(*files, cwd=None):
    """Its findings, each as `audit: file:line`."""
    options = ["--offline", "--strict-collection", "--no-exit-codes", "--format", "json"]
    findings = json.loads(run(tool("zizmor"), *options, *files, cwd=cwd))
    return [f"{finding['ident']}: {_place(finding['locations'])}" for finding in findings]


def _place(locations):
    primary = next(place for place in locations if place["symbolic"]["kind"] == "Primary")
    name = next(text for key, text in primary["symbolic"]["key"]["Local"].items() if key.endswith("path"))
    return f"{name}:{primary['concrete']['location']['start_point']['row'] + 1}"


def workflow_problems(*files, cwd=None):
    """What all three find. Empty for workflows that are fit to commit."""
    return [problem for check in (actionlint, github_parser, zizmor) for problem in check(*files, cwd=cwd)]
