"""Runs `ci-matrix` as a user would, on files that a test writes."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from click.testing import CliRunner

from ci_matrix.cli.main import cli

CHECKOUT = Path(__file__).parents[2]


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def ci_matrix(folder, *args, stdin=None, env=None):
    """In this process, which is quick. A traceback fails the test."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        result = CliRunner().invoke(cli, list(map(str, args)), input=stdin, env=env, catch_exceptions=False)
    finally:
        os.chdir(before)
    return Result(result.exit_code, result.stdout, result.stderr)


def ci_matrix_process(folder, *args, env=None, timeout=120, may_crash=False, **popen):
    """In a process of its own. An unexpected error fails the test."""
    done = subprocess.run(
        [sys.executable, "-m", "ci_matrix", *map(str, args)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
        **popen,
    )
    assert may_crash or "an unexpected error" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


def write_files(folder, files):
    """Writes {relative path: indented text or bytes}, and returns the folder."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = textwrap.dedent(content).lstrip("\n").encode()
        path.write_bytes(content)
    return folder
