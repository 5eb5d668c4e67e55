"""Runs the action's own script as a runner would, without act. Runs on Python 3.8."""

import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from ci_matrix.agent.record import read_record
from tests.support.machines import path_with
from tests.support.programs import CHECKOUT, environment


class Job:
    def __init__(self, folder, tools=None, **variables):
        self.folder, self.action = folder, CHECKOUT
        files = {
            name: str(folder / name) for name in ("GITHUB_ENV", "GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")
        }
        (folder / "temp").mkdir(exist_ok=True)
        for name in files:
            (folder / name).touch()
        self.env = environment(PATH=path_with(folder, tools), RUNNER_TEMP=str(folder / "temp"), **files)
        self.env.update({"RUNNER_NAME": "runner-x", "GITHUB_ACTIONS": "true", "PYTHONPATH": "", **variables})

    def preflight(self, **inputs):
        variables = {f"CI_MATRIX_INPUT_{name.upper()}": text for name, text in inputs.items()}
        done = self.run("sh", self.action / "ci_matrix/agent/setup.sh", **variables)
        # The launcher prefers the system's Python, which would leave the steps untested on any other.
        for interpreter in self.folder.glob("temp-ci-matrix/lib/interpreter"):
            interpreter.unlink()
            interpreter.symlink_to(Path(sys.executable).resolve())
        return self.take_files(done)

    def plain_step(self, script, shell="bash -e {0}", **variables):
        """A `run:` step, whose script is saved and whose shell is found as the runner does it."""
        path = self.folder / "temp" / f"{uuid.uuid4()}.sh"
        path.write_text(script)
        program, *words = shell.format(path).split()
        return self.take_files(self.run(shutil.which(program, path=self.env["PATH"]), *words, **variables))

    def take_files(self, done):
        self.env.update(line.split("=", 1) for line in self.read("GITHUB_ENV").splitlines() if "=" in line)
        for folder in filter(None, self.read("GITHUB_PATH").splitlines()):
            self.env["PATH"] = ":".join([folder, *(old for old in self.env["PATH"].split(":") if old != folder)])
        for name in ("GITHUB_ENV", "GITHUB_PATH"):
            (self.folder / name).write_text("")
        return done

    def step(self, script, **variables):
        return self.run("ci-matrix", "guard", "--", "sh", "-ec", script, **variables)

    def finish(self, status="success"):
        self.finished = self.run("ci-matrix", "finish", CI_MATRIX_JOB_STATUS=status)
        return self.record()

    def record(self):
        return read_record((self._output("path") / "record.json").read_bytes())

    def uploaded(self):
        """The names and the contents of the files in the folders that the action would upload."""
        files = [
            path for name in ("path", "profile-path") if self._output(name) for path in self._output(name).rglob("*")
        ]
        return "\n".join(f"{path}\n{path.read_text(errors='replace')}" for path in files if path.is_file())

    def _output(self, name):
        value = dict(line.split("=", 1) for line in self.read("GITHUB_OUTPUT").splitlines()).get(name)
        return value and Path(value)

    def read(self, name):
        return (self.folder / name).read_text()

    def run(self, *command, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 120}
        return subprocess.run(command, cwd=self.folder, env={**self.env, **variables}, **options)
