"""Saves a report's evidence, and tells the log, the job's summary and GitHub's annotations of it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Mapping

from ci_matrix.agent import announce
from ci_matrix.agent.guard.relay import Output
from ci_matrix.agent.guard.report import Report
from ci_matrix.agent.job import JobState
from ci_matrix.core.formats import as_annotation

_PRINT_SECONDS = 5


class EvidenceFolders:
    """The folder that the user named, the job's artifact and the hook's folder, or else a temporary folder."""

    def __init__(self, named: str | None, job: JobState | None) -> None:
        self.inside: str | None = None  # the job's artifact, once something has been saved there
        self._named, self._job = named, job
        self._temporary: str | None = None

    def save(self, files: Mapping[str, bytes], whole: Mapping[str, bytes], subfolder: str = "") -> str | None:
        """Says where the files went, or gives None if they could not be saved.

        `files` may be uploaded. `whole` takes their place in the hook's folder, which stays on the machine.
        """
        places = []
        if self._named and _write(files, Path(self._named, subfolder)):
            places.append(str(Path(self._named, subfolder)))
        if self._job:
            inside = self.inside or f"evidence/step-{len(self._job.steps()) + 1}"
            if _write(files, self._job.artifact_folder / inside / subfolder):
                self.inside = inside
                places.append(self._job.evidence_place(str(Path(inside, subfolder))))
            if self._job.hook_evidence_folder:
                _write(whole, self._job.hook_evidence_folder / Path(inside).name / subfolder)
        if not places:
            with contextlib.suppress(OSError):
                self._temporary = self._temporary or tempfile.mkdtemp(prefix="ci-matrix-evidence-")
                folder = Path(self._temporary, subfolder)
                places += [str(folder)] if _write(files, folder) else []
        return " and ".join(places) or None


def tell(report: Report, where: str | None, output: Output) -> None:
    announce.add_summary(report.as_summary(where))
    output.say(2, report.as_text(where), _PRINT_SECONDS)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        lines = [f"ci-matrix guard: {finding.verdict}: {finding.message}" for finding in report.findings]
        annotation = as_annotation(replace(report.findings[0], message="\n".join([*lines, *report.lines])))
        output.say(1, f"{annotation}\n", _PRINT_SECONDS)


def _write(files: Mapping[str, bytes], folder: Path) -> bool:
    try:
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    except OSError:
        return False
    return True
