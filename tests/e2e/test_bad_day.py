"""Kills, full disks and bombs, against real processes."""

import resource
import subprocess
import sys
import zipfile

import pytest

from tests.support.cli import ci_matrix, ci_matrix_process, write_files
from tests.support.machines import hl_table
from tests.support.projects import project, runner, simple_job, snapshot, workflow

pytestmark = pytest.mark.slow

COMMANDS = {
    "render": ["render"],
    "import": ["import", "a.yml", "b.yml"],
    "update": ["check-firmware", "runner-x", "--from", "table", "--update"],
}
# Python tells a hook of each file that is opened or renamed, which are the moments at which a kill matters.
KILLED_AT = """
import os, sys
from ci_matrix.cli.main import main
left = int(sys.argv.pop(1))
def hook(event, arguments):
    global left
    if event in ("open", "os.rename", "os.chmod") and "ci-matrix-tmp" in str(arguments[0]):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


def prepared(folder):
    ci_matrix(project(folder, runners={"runner-x": runner("1.19.1")}), "render")
    project(folder, simple_job(more="timeout-minutes: 7"), {}, "images: {next: 'a/b:c'}\naction: acme/ci-matrix@v2")
    hand_written = workflow("runs-on: h100\nsteps: [{run: a}]")
    return write_files(folder, {"a.yml": hand_written, "b.yml": hand_written, "table": hl_table("1.20.0")})


def visible(folder):
    return {name: data for name, data in snapshot(folder).items() if not name.endswith(".ci-matrix-tmp")}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_at_any_moment_leaves_each_file_old_or_new(tmp_path, name):
    old = snapshot(prepared(tmp_path / "whole"))
    ci_matrix(tmp_path / "whole", *COMMANDS[name])
    new = snapshot(tmp_path / "whole")
    for moment in range(20):
        folder = write_files(tmp_path / str(moment), old)
        if (
            subprocess.run(
                [sys.executable, "-c", KILLED_AT, str(moment), *COMMANDS[name]], cwd=folder, capture_output=True
            ).returncode
            != -9
        ):
            break
        left = visible(folder)
        assert all(left.get(file) in (old.get(file), new[file]) for file in new)
        ci_matrix(folder, *COMMANDS[name])
        assert snapshot(folder) == new != old
    assert 2 < moment < 19


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_changes_nothing(tmp_path, name):
    prepared(tmp_path / "project")
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=256k none disk && cp -r project/. disk && cd disk || exit 99
        cat /dev/zero >filler 2>&- && exit 99
        "$@"; code=$?
        rm filler; diff -r . ../project && exit $code
    """
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    command = [*own_mounts, "sh", "-c", script, "sh", sys.executable, "-m", "ci_matrix", *COMMANDS[name]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "No space left on device" in done.stderr, done.stdout + done.stderr


def test_bombs_are_refused_by_name_under_a_memory_cap(tmp_path):
    aliases = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    write_files(tmp_path, {"aliases.yml": aliases, "brackets.yml": "[" * 50_000, "braces.yml": "{a: " * 50_000})
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member in ("0_job.txt", "record.json"):
            with archive.open(member, "w") as file:
                file.writelines(bytes(1 << 20) for _ in range(100))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(5 << 30)
    commands = [
        "audit aliases.yml",
        "audit brackets.yml",
        "import braces.yml",
        "explain bomb.zip",
        "explain huge.json",
        "audit huge.json",
        "explain --log bomb.zip",
    ]
    for command in commands:
        cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))  # noqa: E731
        result = ci_matrix_process(tmp_path, *command.split(), preexec_fn=cap)
        assert result.code == 2 and result.err.startswith(command.split()[-1]) and "limit" in result.err, command
