"""`--verbose`, and what an unexpected error leaves behind."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from ci_matrix.agent.debugging import verbose_log
from ci_matrix.cli.main import cli
from tests.support.cli import CHECKOUT, ci_matrix, write_files

SECRET = "correct-horse-battery"
PROJECT = {"runners/box.yaml": "kind: gaudi\nlabels: [self-hosted, gaudi]\ndriver: 1.18.0\n"}


def commands(group=cli):
    context = click.Context(group)
    for command in (group.get_command(context, name) for name in group.list_commands(context)):
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("command", list(commands()), ids=lambda command: command.name)
def test_every_command_takes_verbose_once(command):
    assert [param.opts for param in command.params].count(["--verbose"]) == 1


@pytest.mark.parametrize("words", [("--verbose", "check-firmware"), ("check-firmware", "--verbose")])
def test_verbose_names_the_files_read_and_leaves_stdout_alone(tmp_path, words):
    write_files(tmp_path, PROJECT)
    flags = ("box", "--software", "gaudi 1.20.0", "--format", "json")
    verbose = ci_matrix(tmp_path, *words, *flags)
    quiet = ci_matrix(tmp_path, "check-firmware", *flags)
    assert (verbose.code, verbose.out) == (quiet.code, quiet.out)
    assert (quiet.json["verdict"], quiet.err) == ("mismatch", "")
    assert verbose.err.count("runners/box.yaml") == 1


def test_the_log_holds_no_secret_no_runner_command_and_no_other_library(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_TOKEN", SECRET)
    with verbose_log():
        logging.getLogger("ci_matrix.anywhere").debug("got %s\n::error::forged", SECRET)
        logging.getLogger("urllib3").debug("POST /services/hook")
    assert capsys.readouterr().err.endswith("ci_matrix.anywhere: got ***\n: :error::forged\n")


def crash(tmp_path, broken, entry, *arguments):
    """Runs an entry point with one of its functions replaced by a fault."""
    module = broken.rpartition(".")[0]
    program = f"""
import os, runpy, {module}
def fault(*args, **options):
    raise KeyError(os.environ["GITHUB_TOKEN"])
{broken} = fault
runpy.run_module({entry!r}, run_name="__main__")
"""
    env = {**os.environ, "GITHUB_TOKEN": SECRET, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "where",
    [
        ("ci_matrix.project.load.load_project", "ci_matrix", "matrix"),
        ("ci_matrix.agent.finish.main", "ci_matrix.agent", "finish"),
    ],
)
def test_an_unexpected_error_says_where_its_traceback_is(tmp_path, where):
    done = crash(tmp_path, *where)
    assert done.returncode == 3
    (line,) = done.stderr.splitlines()
    saved = Path(re.search(r"unexpected error \(KeyError(?:\('\*\*\*'\))?\); its traceback is in (\S+):", line)[1])
    assert ("***" in line) == (where[1] == "ci_matrix")  # in a job, an error's message may be the job's own text
    assert saved.stat().st_mode & 0o077 == 0
    assert f"arguments: {where[-1]}\n\nTraceback" in saved.read_text()
    assert "in fault" in saved.read_text() and SECRET not in saved.read_text()
