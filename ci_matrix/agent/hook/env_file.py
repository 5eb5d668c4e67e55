"""Adds the hook to a runner's `.env`, and takes it out. Pure.

A hook that was already set keeps its line under another name, by which our script finds and runs it. So the file
itself holds all that is needed to restore it.
"""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path

from ci_matrix.agent.hook.settings import FOLDER

EVENTS = ("started", "completed")

_RUNNERS, _EARLIER = "ACTIONS_RUNNER_HOOK_JOB_", "CI_MATRIX_EARLIER_HOOK_JOB_"
_OUR_LINE = re.compile(rf"(?m)^{_RUNNERS}\w+=.*/{FOLDER}/job-(?:started|completed)\.sh\r?(?:\n|\Z)".encode())


def runners_variable(event: str) -> str:
    return _RUNNERS + event.upper()


def earlier_variable(event: str) -> str:
    return _EARLIER + event.upper()


def script_path(folder: Path, event: str) -> Path:
    return folder / f"job-{event}.sh"


def with_hook(content: bytes, folder: Path) -> bytes:
    """Our lines go first, so that the file's last line stays as it is, with or without its line end."""
    mark, lines = _split(without_hook(content))
    ours = "".join(f"{runners_variable(event)}={script_path(folder, event)}\n" for event in EVENTS)
    return mark + os.fsencode(ours) + _renamed(lines, _RUNNERS, _EARLIER)


def without_hook(content: bytes) -> bytes:
    mark, lines = _split(content)
    return mark + _renamed(_OUR_LINE.sub(b"", lines), _EARLIER, _RUNNERS)


def earlier_hooks(content: bytes) -> list[str]:
    """Lists the scripts that were set before ours."""
    return [os.fsdecode(path) for path in re.findall(rf"(?m)^{_EARLIER}\w+=([^\r\n]+)".encode(), content)]


def _split(content: bytes) -> tuple[bytes, bytes]:
    mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    return mark, content[len(mark) :]


def _renamed(lines: bytes, old: str, new: str) -> bytes:
    return re.sub(rf"(?m)^{old}(?=(?:STARTED|COMPLETED)=)".encode(), new.encode(), lines)
