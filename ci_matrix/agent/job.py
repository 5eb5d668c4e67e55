"""Keeps what the steps of one job share, in the job's home: the folder that CI_MATRIX_HOME names.

It lies beside RUNNER_TEMP, which a step may empty, and lasts until the next job that uses ci-matrix.

    bin/, guarded-shells/   copies of launcher.sh, which steps find through PATH or through links in their container
    lib/                    a copy of the agent, and a link to the Python that runs it
    bash-env                what BASH_ENV names, where that is a way in; bash-env.own gives the job its own back
    inputs/                 the action's inputs, until preflight has read them
    guards-all              is there if every step is to be guarded
    in-container            is there if the steps run in a job container
    on-path                 is there if our folders were added to PATH
    job.json, record.json   written by preflight
    machine.json            what preflight saw of the machine; see recheck.py
    scripts, seen/          the steps' scripts in their order, and which of them the launcher met; see steps.py
    running/                one file for each guard that has not ended
    steps/                  one file for each guarded step, so that steps side by side need no lock
    tests/                  one file for each step that reported tests, and a mark for each JUnit file that was read
    training/               one file for each step that trained, with its part of the run record
    whole-evidence/         in the hook's home: what it will keep on the machine

What is large, or may hold the job's own words, is in a folder of RUNNER_TEMP, which the runner clears:

    artifact/               uploaded: record.json and evidence/
    profile/                uploaded on its own
    ci-matrix-pytest-*/     under resume-tests, the journals of a running step's pytest sessions
    masks                   under upload-output, what steps have given to `::add-mask::`, for later steps to redact

`JobState` is read back by `deserialize`, so annotations are spelt as Python 3.8 can evaluate them.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Dict, Iterable, List, Mapping, Optional, Tuple, Type, TypeVar

from ci_matrix.agent.record import (
    RECORD_FILE,
    RECORD_LIMIT,
    JobFacts,
    Record,
    Step,
    dump_record,
    now,
    plain_tests,
    read_record,
    read_tests,
)
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.files import read_bytes, write_all
from ci_matrix.core.findings import Finding
from ci_matrix.core.serialization import deserialize, serialize
from ci_matrix.core.test_results import TestResults

T = TypeVar("T")

HOME_VARIABLE = "CI_MATRIX_HOME"
PASTED_SECRET = "CI_MATRIX_SECRET_"  # and a number: under upload-output, render's copy of a secret in a script
WHOLE_EVIDENCE = "whole-evidence"
STOP_JOB = 78  # the scripts take any other exit code of preflight for our own bug, which must not stop a job
CLEAN_UP_SECONDS = 120.0  # for which a step may stall once preflight has stopped the job
LAUNCHER_SOURCE = Path(__file__).with_name("launcher.sh")
ENGINES = ("docker", "podman")  # the clients for which the launcher stands in


@dataclass(frozen=True)
class JobState:
    """Holds what a job's start has settled, and reads and writes the other files in its home."""

    home: str
    limits: Dict[str, str] = field(default_factory=dict)  # the guard's limits by their names, as typed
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
    def guards_all(self) -> bool:
        return Path(self.home, "guards-all").exists()

    @property
    def in_container(self) -> bool:
        return Path(self.home, "in-container").exists()

    @property
    def shells_folder(self) -> Path:
        return Path(self.home, "guarded-shells")

    @property
    def temp_folder(self) -> Path:
        return runner_temp() / self.temp_name if self.temp_name else Path(self.home)

    @property
    def artifact_folder(self) -> Path:
        return self.temp_folder / "artifact"

    @property
    def profile_folder(self) -> Path:
        return self.temp_folder / "profile"

    @property
    def hook_evidence_folder(self) -> Optional[Path]:
        """Returns where the runner's hook will look for the whole evidence of this job's steps, if there is a hook."""
        folder = hook_home() / WHOLE_EVIDENCE / ("" if self.kept_by_hook else "action")
        return folder if hook_home().is_dir() else None

    def evidence_place(self, inside: str) -> str:
        """Says where a person will find a folder of the artifact."""
        if self.kept_by_hook:
            return f"{inside.replace('evidence', self.kept_by_hook, 1)} on the runner"
        return f"{inside} in the job's ci-matrix artifact" if self.can_upload else "the folded groups of the job's log"

    def save(self) -> None:
        write_state(Path(self.home, "job.json"), self)

    def stop(self, finding: Finding) -> None:
        """Marks the job as stopped, so that later steps may stall only briefly."""
        with contextlib.suppress(BadInputError):
            replace(self, stopped_by=finding).save()

    def save_record(self, record: Record) -> None:
        """Saves the run record, both in the home and in the folder that is uploaded."""
        data = dump_record(record)
        write_all({Path(self.home, RECORD_FILE): data, self.artifact_folder / RECORD_FILE: data})

    def record(self) -> Record:
        return read_record(read_bytes(Path(self.home, RECORD_FILE), RECORD_LIMIT))

    def add_step(self, step: Step) -> None:
        """Records a step, in place of what this process said of it before. A full disk does not fail the step."""
        started = (step.started_at or now()).timestamp()
        with contextlib.suppress(BadInputError):
            write_state(Path(self.home, "steps", f"{started:.6f}-{os.getpid()}.json"), step)

    def steps(self) -> List[Step]:
        """Lists the guarded steps in the order in which they started."""
        steps = (read_state(path, Step) for path in sorted(Path(self.home).glob("steps/[0-9]*.json")))
        return [step for step in steps if step]

    def add_tests(self, tests: TestResults) -> None:
        """Saves the tests of a step. A full disk costs them, and not the step."""
        path = Path(self.home, "tests", f"{time.time_ns()}-{os.getpid()}.json")
        with contextlib.suppress(BadInputError):
            write_all({path: json.dumps(plain_tests(tests)).encode()})

    def tests(self) -> List[TestResults]:
        """Lists what `add_tests` has saved, oldest first."""
        saved = (
            read_tests(json.loads(path.read_bytes())) for path in sorted(Path(self.home).glob("tests/[0-9]*.json"))
        )
        return [tests for tests in saved if tests]

    def is_new_report(self, digest: str) -> bool:
        """Says whether no step has met a JUnit file with this content, and notes that one now has."""
        mark = Path(self.home, "tests", digest)
        mark.parent.mkdir(exist_ok=True)
        try:
            mark.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def add_training_run(self, run: Record) -> None:
        """Saves the metrics, settings and packages of a step's training."""
        write_state(Path(self.home, "training", f"{time.time_ns()}-{os.getpid()}.json"), run)

    def training_runs(self) -> List[Record]:
        """Lists what `add_training_run` has saved, oldest first."""
        runs = (read_state(path, Record) for path in sorted(Path(self.home).glob("training/[0-9]*.json")))
        return [run for run in runs if run]

    def add_masks(self, masks: Iterable[bytes]) -> None:
        """Saves what a step has given to `::add-mask::`, in a file that only this user can read."""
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

    @property
    def _masks_file(self) -> Path:
        return self.temp_folder / "masks"


# --- Finding and reading a job's state ---


def current_job() -> Optional[JobState]:
    """Returns the state of the job that this runs in. There is none outside a job, or if preflight could not write."""
    home = job_home()
    return read_job(home) if home else None


def job_home() -> Optional[Path]:
    """Returns the home that holds this copy of the agent, or else the one that CI_MATRIX_HOME names.

    The copy's own comes first, since a job can have both the action's and the hook's.
    """
    copied_to = Path(__file__).parents[3]
    if (copied_to / "guarded-shells").is_dir():
        return copied_to
    return Path(os.environ[HOME_VARIABLE]) if os.environ.get(HOME_VARIABLE) else None


def hook_home() -> Path:
    """Returns the home that the runner's hook makes for each job. launcher.sh knows it by the same name."""
    return Path(f"{runner_temp()}-ci-matrix-hook")


def runner_temp() -> Path:
    return Path(os.environ.get("RUNNER_TEMP") or "/tmp")


def read_job(home: Path) -> Optional[JobState]:
    """Reads the state in a home. The saved path is replaced, since a container sees the folder under another name."""
    job = read_state(home / "job.json", JobState)
    return replace(job, home=str(home)) if job else None


def write_state(path: Path, value: object) -> None:
    """Saves a dataclass as JSON."""
    write_all({path: json.dumps(serialize(value)).encode()})


def read_state(path: Path, kind: Type[T]) -> Optional[T]:
    """Returns what `write_state` saved, or None if it is missing or damaged."""
    try:
        return deserialize(kind, json.loads(read_bytes(path, RECORD_LIMIT)))
    except (BadInputError, ValueError):
        return None


# --- Which job this is ---


def is_in_a_job(job: Optional[JobState]) -> bool:
    """Says whether this runs in a job, which need not use the action or the hook."""
    return bool(job) or os.environ.get("GITHUB_ACTIONS") == "true"


def keeps_output(job: Optional[JobState]) -> bool:
    """Says whether evidence and profiles may hold the command's own words: its output, arguments and files."""
    return job.upload_output if job else not is_in_a_job(job)


def job_identity(environ: Mapping[str, str]) -> Optional[Tuple[str, ...]]:
    """Returns what all the processes of one job have in common, or None for a process of no job."""
    names = ("RUNNER_TEMP", "RUNNER_NAME", "GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT", "GITHUB_JOB")
    return tuple(environ.get(name, "") for name in names) if environ.get("RUNNER_TEMP") else None


def job_facts(
    environ: Mapping[str, str], target: Optional[str] = None, timeout_minutes: Optional[float] = None
) -> JobFacts:
    """Describes the job for its run record. Only named variables are read, since any other may hold a secret."""

    def text(name: str) -> Optional[str]:
        return environ.get(name) or None

    def number(name: str) -> Optional[int]:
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


def _matrix_row(text: str) -> Dict[str, str]:
    try:
        row = json.loads(text).items()
    except (ValueError, AttributeError, RecursionError):  # `null` in a job with no matrix
        return {}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in row}


# --- The files in a home by which steps reach the guard ---


def add_program(path: Path) -> None:
    """Puts a copy of the launcher there in one move, since another step may be running that program."""
    staged = path.with_name(f".{path.name}-{os.getpid()}")
    staged.write_bytes(LAUNCHER_SOURCE.read_bytes())
    staged.chmod(0o755)
    staged.replace(path)


def link_in_container(program: Path) -> None:
    """Links a program from a folder on the PATH of the job's container. On the host, it does nothing."""
    nowhere = subprocess.DEVNULL
    subprocess.run(["/bin/sh", LAUNCHER_SOURCE, "link", program], stdin=nowhere, stdout=nowhere, stderr=nowhere)


def add_bash_env(home: Path) -> Path:
    """Adds the file that hands a step's bash to the guard, and returns its path, for BASH_ENV."""
    return shutil.copyfile(LAUNCHER_SOURCE.with_name("bash_env.sh"), home / "bash-env")


def save_own_bash_env(home: Path, value: Optional[str]) -> None:
    """Keeps the job's own BASH_ENV, which that file gives back to every bash."""
    write_all({home / "bash-env.own": os.fsencode("" if value is None else f"export BASH_ENV={shlex.quote(value)}\n")})
