"""Puts the hook into a runner's folder, and takes it out.

A hook that was already set keeps its line in the runner's `.env` under another name, by which our script finds and runs
it. So that file itself holds all that is needed to restore it.

`HookSettings` is read back by `deserialize`, so annotations are spelt as Python 3.8 can evaluate them.
"""

import codecs
import contextlib
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, List, Optional, Set, Tuple

from ci_matrix.agent.job import LAUNCHER_SOURCE
from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.core.limits import resolve_limits
from ci_matrix.core.serialization import deserialize, serialize

FOLDER = "ci-matrix-hook"  # in the runner's folder

_SETTINGS_FILE = "settings.json"
_LAUNCHER = "bin/ci-matrix"
_EVENTS = ("started", "completed")
_SCRIPT_SOURCE = Path(__file__).with_name("job_event.sh")
_PACKAGE = Path(__file__).parents[2]
_AGENT_PARTS = ("core", "vendors", "agent")  # as in setup.sh
_AGENT_SUFFIXES = (".py", ".json", ".sh")
_SIGNS_OF_A_RUNNER = (".runner", "config.sh", "bin/Runner.Listener")
_MADE_ENV_FILE = "made-env-file"  # is there if the runner had no `.env`
_SIZE_LIMIT = 1_000_000  # bytes, of `.env` and of the settings

# How the variables that name a hook's script begin: the runner's own, and ours for a hook that was set before.
_RUNNERS, _EARLIER = "ACTIONS_RUNNER_HOOK_JOB_", "CI_MATRIX_EARLIER_HOOK_JOB_"
_OUR_LINE = re.compile(rf"(?m)^{_RUNNERS}\w+=.*/{FOLDER}/job-(?:started|completed)\.sh\r?(?:\n|\Z)".encode())


@dataclass(frozen=True)
class HookSettings:
    """Holds what the machine's owner chose."""

    preflight: str = "warn"
    limits: Dict[str, str] = field(default_factory=dict)  # the guard's flags by name, as typed
    on_fault: Optional[str] = None  # a shell command


def read_settings(folder: Path) -> HookSettings:
    """Reads the settings in the folder of an installed hook."""
    return deserialize(HookSettings, json.loads(read_bytes(folder / _SETTINGS_FILE, _SIZE_LIMIT)))


def install(runner: Path, settings: HookSettings) -> List[str]:
    """Installs or upgrades the hook, and returns the hooks that were set before, which still run."""
    resolve_limits(settings.limits, {}, {})  # a bad limit is refused now, and not in every job
    runner = _runner_folder(runner)
    folder, env_file = runner / FOLDER, runner / ".env"
    if re.search(r"""[\s"'\\]""", str(runner)):
        cause = "the runner cannot start a hook whose path has a space, a quote or a backslash"
        raise BadInputError(Problem(cause, "move the runner to a plainer path", str(runner)))
    content = _with_hook(_read_env_file(env_file), folder)
    files = {
        **{_script_path(folder, event): _SCRIPT_SOURCE.read_bytes() for event in _EVENTS},
        **_agent_files(folder / "lib"),
        folder / _LAUNCHER: LAUNCHER_SOURCE.read_bytes(),
        folder / _SETTINGS_FILE: json.dumps(serialize(settings), indent=1).encode() + b"\n",
        **({} if env_file.exists() else {folder / _MADE_ENV_FILE: b""}),
    }
    _write_with_env_file(runner, files, content)
    _tidy(folder, set(files))
    return [os.fsdecode(path) for path in re.findall(rf"(?m)^{_EARLIER}\w+=([^\r\n]+)".encode(), content)]


def is_installed(runner: Path) -> bool:
    """Says whether the runner has any part of the hook."""
    runner = _runner_folder(runner)
    content = _read_env_file(runner / ".env")
    return (runner / FOLDER).exists() or _without_hook(content) != content


def uninstall(runner: Path) -> bool:
    """Removes the hook, and says whether all of it is gone.

    A running runner fails its jobs if its hook's scripts are missing, so those then stay.
    """
    runner = _runner_folder(runner)
    folder, env_file = runner / FOLDER, runner / ".env"
    content = _without_hook(_read_env_file(env_file))
    try:
        if not content and (folder / _MADE_ENV_FILE).exists():
            env_file.unlink(missing_ok=True)
        elif env_file.exists():
            _write_with_env_file(runner, {}, content)
        if not folder.exists():
            return True
        (folder / _LAUNCHER).unlink(missing_ok=True)  # first, since the scripts do nothing without it
        if not _is_running(runner):
            shutil.rmtree(folder)
            return True
        for path in set(folder.iterdir()) - {_script_path(folder, event) for event in _EVENTS}:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError as error:
        cause = f"cannot remove it: {error.strerror}"
        raise BadInputError(Problem(cause, "run this as the runner's user", str(error.filename))) from None
    return False


def _runner_folder(runner: Path) -> Path:
    """Returns a runner's real path. It refuses any other folder, and one whose hook folder is someone else's."""
    if not any(os.path.exists(runner / name) for name in _SIGNS_OF_A_RUNNER):  # noqa: PTH110 (may not be searchable)
        raise BadInputError(Problem("this is not a runner's folder", "give the one that holds config.sh", str(runner)))
    folder = runner.resolve() / FOLDER
    is_ours = _script_path(folder, _EVENTS[0]).is_file() or not any(folder.glob("[!.]*"))
    if folder.is_symlink() or folder.is_file() or not (is_ours or (folder / "lib/ci_matrix").is_dir()):
        raise BadInputError(Problem("this was not made by `ci-matrix hook install`", "move it away", str(folder)))
    return folder.parent


def _read_env_file(path: Path) -> bytes:
    content = read_bytes(path, _SIZE_LIMIT) if path.exists() else b""
    if b"\0" in content:
        raise BadInputError(Problem("this is not UTF-8 text", "save the file as UTF-8", str(path)))
    return content


def _agent_files(lib: Path) -> Dict[Path, bytes]:
    """Returns the files of the runner side, by the places of their copies in `lib`."""
    found = (path for part in _AGENT_PARTS for path in (_PACKAGE / part).rglob("*") if path.suffix in _AGENT_SUFFIXES)
    return {lib / path.relative_to(_PACKAGE.parent): path.read_bytes() for path in (_PACKAGE / "__init__.py", *found)}


def _write_with_env_file(runner: Path, files: Dict[Path, bytes], content: bytes) -> None:
    """Writes the files and then `.env`, which so never names a script that is not there, and keeps its owner."""
    env_file = runner / ".env"
    owner = (env_file if env_file.exists() else runner).stat()
    write_all({**files, env_file: content})
    with contextlib.suppress(PermissionError):
        os.chown(env_file, owner.st_uid, owner.st_gid)


def _tidy(folder: Path, written: Set[Path]) -> None:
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
    """Says whether this runner's listener is among the machine's processes."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program = Path(os.fsdecode((process / "cmdline").read_bytes().partition(b"\0")[0]))
            if program.name == "Runner.Listener" and (process / "cwd" / program).parents[1].samefile(runner):
                return True
    return False


def _script_path(folder: Path, event: str) -> Path:
    return folder / f"job-{event}.sh"


# --- The lines of `.env`. These functions are pure. ---


def _with_hook(content: bytes, folder: Path) -> bytes:
    """Adds our lines at the top, so that the file's last line stays as it is, with or without its line end."""
    mark, lines = _split_byte_order_mark(_without_hook(content))
    ours = "".join(f"{_RUNNERS}{event.upper()}={_script_path(folder, event)}\n" for event in _EVENTS)
    return mark + os.fsencode(ours) + _rename_variables(lines, _RUNNERS, _EARLIER)


def _without_hook(content: bytes) -> bytes:
    """Removes our lines, and gives an earlier hook's lines their names back."""
    mark, lines = _split_byte_order_mark(content)
    return mark + _rename_variables(_OUR_LINE.sub(b"", lines), _EARLIER, _RUNNERS)


def _split_byte_order_mark(content: bytes) -> Tuple[bytes, bytes]:
    mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    return mark, content[len(mark) :]


def _rename_variables(lines: bytes, old: str, new: str) -> bytes:
    return re.sub(rf"(?m)^{old}(?=(?:STARTED|COMPLETED)=)".encode(), new.encode(), lines)
