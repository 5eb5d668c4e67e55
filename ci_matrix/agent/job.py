"""What the steps of one job share, in the folder that CI_MATRIX_HOME names.

    job.json     written once, by preflight
    steps/       one file for each guarded step, so that steps side by side need no lock
    masks        what steps have given to `::add-mask::`, for later steps to redact
    artifact/    uploaded: record.json and evidence/
    profile/     uploaded on its own

Annotations are spelt as Python 3.8 can evaluate them, for `from_plain`.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Dict, Iterable, List, Mapping, Optional, Type, TypeVar

from ci_matrix.agent.plain import from_plain, to_plain
from ci_matrix.agent.record import RECORD_FILE, RECORD_LIMIT, Record, Step, dump_record, read_record
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.core.findings import Finding

T = TypeVar("T")

HOME_VARIABLE = "CI_MATRIX_HOME"
LIMIT_NAMES = ("stall-timeout", "busy-timeout", "exit-timeout", "timeout", "progress")


@dataclass(frozen=True)
class Job:
    home: str
    limits: Dict[str, str] = field(default_factory=dict)  # the action's inputs, by LIMIT_NAMES, as typed
    deadline: Optional[float] = None  # when GitHub ends the job, as time.time(), with no margin taken off
    stopped_by: Optional[Finding] = None  # why preflight stopped the job
    kind: Optional[str] = None  # the vendor whose tool answered
    profile: bool = False
    settings: Optional[str] = None  # the training configuration's path, as typed
    image_on_host: bool = False  # `container: false`: the steps pull and start the image themselves
    nonce: str = "0"  # see artifact_name

    @property
    def artifact_folder(self) -> Path:
        return Path(self.home, "artifact")

    @property
    def profile_folder(self) -> Path:
        return Path(self.home, "profile")

    @property
    def _masks_file(self) -> Path:
        return Path(self.home, "masks")

    def save(self) -> None:
        _write(Path(self.home, "job.json"), self)

    def add_step(self, step: Step) -> None:
        """Never raises: a full disk must not fail a healthy step."""
        with contextlib.suppress(BadInputError):
            _write(Path(self.home, "steps", f"{time.time_ns()}-{os.getpid()}.json"), step)

    def steps(self) -> List[Step]:
        """In the order in which they ended."""
        steps = (_read(path, Step) for path in sorted(Path(self.home).glob("steps/[0-9]*.json")))
        return [step for step in steps if step]

    def add_masks(self, masks: Iterable[bytes]) -> None:
        lines = b"".join(mask + b"\n" for mask in masks)
        if lines:
            with os.fdopen(os.open(self._masks_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                file.write(lines)

    def masks(self) -> List[bytes]:
        with contextlib.suppress(OSError):
            return self._masks_file.read_bytes().splitlines()
        return []

    def save_record(self, record: Record) -> None:
        write_all({self.artifact_folder / RECORD_FILE: dump_record(record)})

    def record(self) -> Record:
        return read_record(read_bytes(self.artifact_folder / RECORD_FILE, RECORD_LIMIT))


def limit_variable(name: str) -> str:
    """The variable by which a step sets one of LIMIT_NAMES."""
    return f"CI_MATRIX_{name.upper().replace('-', '_')}"


def current_job(environ: Mapping[str, str] = os.environ) -> Optional[Job]:
    """None outside a job, and where preflight could not write."""
    home = environ.get(HOME_VARIABLE)
    return _read(Path(home, "job.json"), Job) if home else None


def _write(path: Path, value: object) -> None:
    write_all({path: json.dumps(to_plain(value)).encode()})


def _read(path: Path, kind: Type[T]) -> Optional[T]:
    try:
        return from_plain(kind, json.loads(read_bytes(path, RECORD_LIMIT)))
    except (BadInputError, ValueError):
        return None
