"""Named facts about the job and the software around it. The environment is never taken whole."""

from __future__ import annotations

import contextlib
import json
import platform
import re
import shutil
from pathlib import Path
from typing import Mapping

from ci_matrix.agent.pythons import ask_python
from ci_matrix.records.record import JobFacts
from ci_matrix.software.installed import installed_packages


def runner_name(environ: Mapping[str, str]) -> str:
    return environ.get("RUNNER_NAME") or platform.node()


def job_facts(environ: Mapping[str, str], target: str | None, timeout_minutes: float | None) -> JobFacts:
    def text(name: str) -> str | None:
        return environ.get(name) or None

    def number(name: str) -> int | None:
        digits = environ.get(name, "")
        return int(digits) if re.fullmatch(r"[0-9]{1,18}", digits) else None

    ref = environ.get("GITHUB_REF", "")
    file = re.match(r"[^/]+/[^/]+/(.+?\.ya?ml)@", environ.get("GITHUB_WORKFLOW_REF", ""))
    return JobFacts(
        repository=text("GITHUB_REPOSITORY"),
        server_url=text("GITHUB_SERVER_URL"),
        workflow=text("GITHUB_WORKFLOW"),
        workflow_file=file[1] if file else None,
        id=text("GITHUB_JOB"),
        target=target,
        matrix=_matrix_row(environ.get("CI_MATRIX_MATRIX", "")),
        run_id=number("GITHUB_RUN_ID"),
        attempt=number("GITHUB_RUN_ATTEMPT"),
        check_run_id=number("CI_MATRIX_CHECK_RUN_ID"),
        event=text("GITHUB_EVENT_NAME"),
        branch=ref[len("refs/heads/") :] if ref.startswith("refs/heads/") else text("GITHUB_HEAD_REF"),
        commit=text("GITHUB_SHA"),
        timeout_minutes=timeout_minutes,
    )


def _matrix_row(text: str) -> dict[str, str]:
    try:
        row = json.loads(text).items()
    except (ValueError, AttributeError, RecursionError):  # `null` in a job with no matrix
        return {}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in row}


def job_deadline(environ: Mapping[str, str], minutes: float | None, now: float) -> float | None:
    """When GitHub will end the job. Its clock started before the image was pulled, which can be long ago.

    The runner deletes `_actions`, beside its `_temp`, as a job starts, and fills it before the pull.
    So its oldest `owner/repository` is about as old as the job. Other layouts, such as act's, tell nothing.
    """
    if not minutes:
        return None
    temp, times = Path(environ.get("RUNNER_TEMP", "")), []
    if temp.name == "_temp":
        with contextlib.suppress(OSError):
            times = [entry.lstat().st_mtime for entry in temp.with_name("_actions").glob("*/*")]
    started = min([now, *times])
    # The job would be over by now, so those times come from another clock, or from a copy.
    return (started if started + minutes * 60 > now else now) + minutes * 60


def python_facts(workspace: Path | None = None, interpreter: str | None = None) -> tuple[str | None, dict[str, str]]:
    """Reads the version and packages of `interpreter`, else of a virtual environment in `workspace`, else PATH's."""
    environments = [str(workspace / name / "bin/python") for name in (".venv", "venv")] if workspace else []
    python = next(
        filter(None, map(shutil.which, [*filter(None, [interpreter]), *environments, "python3", "python"])), None
    )
    if not python:
        return None, {}
    version, folders = ask_python(python)
    return version, {name: package.version for name, package in sorted(installed_packages(folders).items())}
