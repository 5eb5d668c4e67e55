"""What the steps of one job share, in the folder that CI_MATRIX_HOME names.

It lies beside RUNNER_TEMP, which a step may empty, and lasts until the next job that uses ci-matrix.

    bin/, guarded-shells/   copies of launcher.sh, which steps find through PATH or through links in their container
    lib/                    a copy of the agent, and a link to the Python that runs it
    bash-env                what BASH_ENV names, where that is a way in; bash-env.own gives the job its own back
    inputs/                 the action's inputs, until preflight has read them
    guards-all              is there if every step is to be guarded
    on-path                 is there if our folders were added to PATH
    job.json, record.json   written by preflight
    scripts, seen/          the steps' scripts in their order, and which of them the launcher met; see step_scripts.py
    running/                one file for each guard that has not ended
    steps/                  one file for each guarded step, so that steps side by side need no lock
    whole-evidence/         in the hook's folder: what it will keep on the machine

What is large, or may hold the job's own words, is in a folder of RUNNER_TEMP, which the runner clears:

    artifact/               uploaded: record.json and evidence/
    profile/                uploaded on its own
    masks                   under upload-output, what steps have given to `::add-mask::`, for later steps to redact

Annotations are spelt as Python 3.8 can evaluate them, for `deserialize`.
"""

import contextlib
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Dict, Iterable, List, Mapping, Optional, Tuple, Type, TypeVar

from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.core.findings import Finding
from ci_matrix.records.record import RECORD_FILE, RECORD_LIMIT, Record, Step, dump_record, now, read_record
from ci_matrix.records.serialization import deserialize, serialize

T = TypeVar("T")

HOME_VARIABLE = "CI_MATRIX_HOME"
PASTED_SECRET = "CI_MATRIX_SECRET_"  # and a number: under upload-output, render's copy of a secret in a script
WHOLE_EVIDENCE = "whole-evidence"
LIMIT_NAMES = ("stall-timeout", "busy-timeout", "exit-timeout", "timeout", "progress")
STOP_JOB = 78  # the scripts take any other exit code of preflight for our own bug, which must not stop a job
CLEAN_UP_SECONDS = 120.0  # for which a step may stall once preflight has stopped the job


@dataclass(frozen=True)
class JobState:
    home: str
    limits: Dict[str, str] = field(default_factory=dict)  # the action's inputs, by LIMIT_NAMES, as typed
    deadline: Optional[float] = None  # when GitHub ends the job, as time.time(), with no margin taken off
    stopped_by: Optional[Finding] = None  # why preflight stopped the job
    stops_unless_hidden: Optional[Finding] = None  # the hook's fault of the host, until a step shows its variables
    preflight: str = "enforce"  # or warn, or off
    kind: Optional[str] = None  # the vendor whose tool answered
    profile: bool = False
    settings: Optional[str] = None  # the training configuration's path, as typed
    traces: Dict[str, str] = field(default_factory=dict)  # where the project's traces are served
    image_on_host: bool = False  # `container: false`: the steps pull and start the image themselves
    upload_output: bool = False  # the evidence and the profile may hold the job's own words
    step_names: Dict[str, str] = field(default_factory=dict)  # from render, by `script_key`
    temp_name: Optional[str] = None  # of its folder in RUNNER_TEMP; the hook uploads nothing, and has none
    nonce: str = "0"  # see artifact_name
    can_upload: bool = True  # false on Enterprise Server, unless the job has an upload-artifact that works there
    kept_by_hook: Optional[str] = None  # in the state of the runner's hook: where it will keep the evidence

    @property
    def temp_folder(self) -> Path:
        return runner_temp() / self.temp_name if self.temp_name else Path(self.home)

    @property
    def artifact_folder(self) -> Path:
        return self.temp_folder / "artifact"

    @property
    def hook_evidence_folder(self) -> Optional[Path]:
        """Where the runner's hook will look for the whole evidence of this job's steps, if there is a hook."""
        folder = hook_home() / WHOLE_EVIDENCE / ("" if self.kept_by_hook else "action")
        return folder if hook_home().is_dir() else None

    @property
    def profile_folder(self) -> Path:
        return self.temp_folder / "profile"

    @property
    def guards_all(self) -> bool:
        return Path(self.home, "guards-all").exists()

    @property
    def shells_folder(self) -> Path:
        return Path(self.home, "guarded-shells")

    @property
    def _masks_file(self) -> Path:
        return self.temp_folder / "masks"

    def save(self) -> None:
        write_state(Path(self.home, "job.json"), self)

    def stop(self, finding: Finding) -> None:
        """Marks the job as stopped, so that later steps may stall only briefly."""
        with contextlib.suppress(BadInputError):
            replace(self, stopped_by=finding).save()

    def evidence_place(self, inside: str) -> str:
        """Says where a person will find a folder of the artifact."""
        if self.kept_by_hook:
            return f"{inside.replace('evidence', self.kept_by_hook, 1)} on the runner"
        return f"{inside} in the job's ci-matrix artifact" if self.can_upload else "the folded groups of the job's log"

    def add_step(self, step: Step) -> None:
        """Records a step, in place of what this process said of it before. A full disk does not fail the step."""
        started = (step.started_at or now()).timestamp()
        with contextlib.suppress(BadInputError):
            write_state(Path(self.home, "steps", f"{started:.6f}-{os.getpid()}.json"), step)

    def steps(self) -> List[Step]:
        """Lists the steps in the order in which they started."""
        steps = (read_state(path, Step) for path in sorted(Path(self.home).glob("steps/[0-9]*.json")))
        return [step for step in steps if step]

    def add_masks(self, masks: Iterable[bytes]) -> None:
        lines = b"".join(mask + b"\n" for mask in masks)
        if lines:
            self.temp_folder.mkdir(exist_ok=True)
            with os.fdopen(os.open(self._masks_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                file.write(lines)

    def masks(self) -> List[bytes]:
        with contextlib.suppress(OSError):
            return self._masks_file.read_bytes().splitlines()
        return []

    def forget_masks(self) -> None:
        self._masks_file.unlink(missing_ok=True)

    def save_record(self, record: Record) -> None:
        write_all(
            dict.fromkeys([Path(self.home, RECORD_FILE), self.artifact_folder / RECORD_FILE], dump_record(record))
        )

    def record(self) -> Record:
        return read_record(read_bytes(Path(self.home, RECORD_FILE), RECORD_LIMIT))


def is_in_a_job(job: Optional[JobState]) -> bool:
    """Says whether this runs in a job, which need not use the action or the hook."""
    return bool(job) or os.environ.get("GITHUB_ACTIONS") == "true"


def job_identity(environ: Mapping[str, str]) -> Optional[Tuple[str, ...]]:
    """Returns what all the processes of one job have in common, or None for a process of no job."""
    names = ("RUNNER_TEMP", "RUNNER_NAME", "GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT", "GITHUB_JOB")
    return tuple(environ.get(name, "") for name in names) if environ.get("RUNNER_TEMP") else None


def keeps_output(job: Optional[JobState]) -> bool:
    """Says whether evidence and profiles may hold the command's own words: its output, arguments and files."""
    return not is_in_a_job(job) or bool(job and job.upload_output)


def runner_temp() -> Path:
    return Path(os.environ.get("RUNNER_TEMP") or "/tmp")


def hook_home() -> Path:
    """Returns the folder that the runner's hook makes for each job. launcher.sh knows it by the same name."""
    return Path(f"{runner_temp()}-ci-matrix-hook")


def limit_variable(name: str) -> str:
    """The variable by which a step sets one of LIMIT_NAMES."""
    return f"CI_MATRIX_{name.upper().replace('-', '_')}"


def job_home(environ: Mapping[str, str] = os.environ) -> Optional[Path]:
    """A copy of the agent serves the folder that holds it, since a job can have the action's and the hook's."""
    copied_to = Path(__file__).parents[3]
    if (copied_to / "guarded-shells").is_dir():
        return copied_to
    return Path(environ[HOME_VARIABLE]) if environ.get(HOME_VARIABLE) else None


def current_job(environ: Mapping[str, str] = os.environ) -> Optional[JobState]:
    """None outside a job, and where preflight could not write."""
    home = job_home(environ)
    return read_job(home) if home else None


def read_job(home: Path) -> Optional[JobState]:
    """`home` takes the place of what was saved, since a container sees the folder under another name."""
    job = read_state(home / "job.json", JobState)
    return replace(job, home=str(home)) if job else None


def write_state(path: Path, value: object) -> None:
    write_all({path: json.dumps(serialize(value)).encode()})


def read_state(path: Path, kind: Type[T]) -> Optional[T]:
    """Returns what `write_state` saved, or None if it is missing or damaged."""
    try:
        return deserialize(kind, json.loads(read_bytes(path, RECORD_LIMIT)))
    except (BadInputError, ValueError):
        return None
