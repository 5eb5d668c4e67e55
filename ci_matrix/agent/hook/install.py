"""Puts the hook into a runner's folder, and takes it out."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

from ci_matrix.agent.guard.limits import resolve_limits
from ci_matrix.agent.hook.env_file import EVENTS, earlier_hooks, script_path, with_hook, without_hook
from ci_matrix.agent.hook.scripts import hook_script
from ci_matrix.agent.hook.settings import FOLDER, LAUNCHER, SETTINGS_FILE, HookSettings
from ci_matrix.agent.programs import LAUNCHER_SOURCE
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.records.serialization import serialize

_PACKAGE = Path(__file__).parents[2]
_AGENT_PARTS = ("core", "vendors", "software", "records", "agent")  # as in setup.sh
_AGENT_SUFFIXES = (".py", ".json", ".sh")
_SIGNS_OF_A_RUNNER = (".runner", "config.sh", "bin/Runner.Listener")
_MADE_ENV_FILE = "made-env-file"  # is there if the runner had no `.env`
_ENV_FILE_LIMIT = 1_000_000


def install(runner: Path, settings: HookSettings) -> list[str]:
    """Gives the hooks that were set before, and still run."""
    resolve_limits(settings.limits, {}, {})
    runner = _runner_folder(runner)
    folder, env_file = runner / FOLDER, runner / ".env"
    if re.search(r"""[\s"'\\]""", str(runner)):
        cause = "the runner cannot start a hook whose path has a space, a quote or a backslash"
        raise BadInputError(Problem(cause, "move the runner to a plainer path", str(runner)))
    content = with_hook(_read_env_file(env_file), folder)
    files = {
        **{script_path(folder, event): hook_script(event) for event in EVENTS},
        **_agent_files(folder / "lib"),
        folder / LAUNCHER: LAUNCHER_SOURCE.read_bytes(),
        folder / SETTINGS_FILE: json.dumps(serialize(settings), indent=1).encode() + b"\n",
        **({} if env_file.exists() else {folder / _MADE_ENV_FILE: b""}),
    }
    _write_with_env_file(runner, files, content)
    _tidy(folder, set(files))
    return earlier_hooks(content)


def is_installed(runner: Path) -> bool:
    runner = _runner_folder(runner)
    content = _read_env_file(runner / ".env")
    return (runner / FOLDER).exists() or without_hook(content) != content


def uninstall(runner: Path) -> bool:
    """Says whether all is gone. A running runner fails its jobs if its hook's script is missing, so those stay."""
    runner = _runner_folder(runner)
    folder, env_file = runner / FOLDER, runner / ".env"
    content = without_hook(_read_env_file(env_file))
    try:
        if not content and (folder / _MADE_ENV_FILE).exists():
            env_file.unlink(missing_ok=True)
        elif env_file.exists():
            _write_with_env_file(runner, {}, content)
        if not folder.exists():
            return True
        (folder / LAUNCHER).unlink(missing_ok=True)  # first, since the scripts do nothing without it
        kept = [script_path(folder, event) for event in EVENTS] if _is_running(runner) else []
        for path in set(folder.iterdir()).difference(kept) if kept else [folder]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    except OSError as error:
        cause = f"cannot remove it: {error.strerror}"
        raise BadInputError(Problem(cause, "run this as the runner's user", str(error.filename))) from None
    return not kept


def _runner_folder(runner: Path) -> Path:
    if not any(os.path.exists(runner / name) for name in _SIGNS_OF_A_RUNNER):  # noqa: PTH110 (may not be searchable)
        raise BadInputError(Problem("this is not a runner's folder", "give the one that holds config.sh", str(runner)))
    folder = runner.resolve() / FOLDER
    is_ours = script_path(folder, EVENTS[0]).is_file() or not any(folder.glob("[!.]*"))
    if folder.is_symlink() or folder.is_file() or not (is_ours or (folder / "lib/ci_matrix").is_dir()):
        raise BadInputError(Problem("this was not made by `ci-matrix hook install`", "move it away", str(folder)))
    return folder.parent


def _read_env_file(path: Path) -> bytes:
    content = read_bytes(path, _ENV_FILE_LIMIT) if path.exists() else b""
    if b"\0" in content:
        raise BadInputError(Problem("this is not UTF-8 text", "save the file as UTF-8", str(path)))
    return content


def _agent_files(lib: Path) -> dict[Path, bytes]:
    found = (path for part in _AGENT_PARTS for path in (_PACKAGE / part).rglob("*") if path.suffix in _AGENT_SUFFIXES)
    return {lib / path.relative_to(_PACKAGE.parent): path.read_bytes() for path in (_PACKAGE / "__init__.py", *found)}


def _write_with_env_file(runner: Path, files: dict[Path, bytes], content: bytes) -> None:
    """`.env` comes last, so that it never names a script that is not there. It keeps its owner."""
    env_file = runner / ".env"
    owner = (env_file if env_file.exists() else runner).stat()
    write_all({**files, env_file: content})
    with contextlib.suppress(PermissionError):
        os.chown(env_file, owner.st_uid, owner.st_gid)


def _tidy(folder: Path, written: set[Path]) -> None:
    """Removes an earlier version's files, and gives what root has installed to the runner's user."""
    for path in list((folder / "lib").rglob("*")):
        if path not in written and (path.is_symlink() or path.is_file()):
            with contextlib.suppress(OSError):
                path.unlink()
    with contextlib.suppress(OSError):  # the launcher looks for another Python where this one does not run
        (folder / "lib/interpreter").symlink_to(os.path.realpath(sys.executable))
    owner = folder.parent.stat()
    for path in (folder, *folder.rglob("*")):
        with contextlib.suppress(OSError):
            os.lchown(path, owner.st_uid, owner.st_gid)


def _is_running(runner: Path) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program = Path(os.fsdecode((process / "cmdline").read_bytes().partition(b"\0")[0]))
            if program.name == "Runner.Listener" and (process / "cwd" / program).parents[1].samefile(runner):
                return True
    return False
