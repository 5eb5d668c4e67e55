"""The run record: what one job ran on, and how it went. record.schema.json describes the same keys.

The reader takes its types from the annotations, so they are spelt as Python 3.8 can evaluate them.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Dict, List, Optional, Union

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.records.serialization import deserialize, serialize
from ci_matrix.vendors.model import Host

SCHEMA = 1
RECORD_FILE = "record.json"  # at the top of the artifact
RECORD_LIMIT = 2_000_000  # bytes
PREFLIGHT, FINAL = "preflight", "final"  # the stages
METRIC_TITLES = {
    "step": "Step",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "memory_gib": "Memory (GiB)",
    "tokens_per_second": "Tokens/s",
    "tflops": "TFLOPS",
    "mfu_percent": "MFU (%)",
}

Scalar = Union[bool, int, float, str, None]


@dataclass(frozen=True)
class JobFacts:
    """Which job this is. GitHub's job list has no YAML id or matrix: it is joined by `check_run_id`."""

    repository: Optional[str] = None
    server_url: Optional[str] = None
    workflow: Optional[str] = None  # its name
    workflow_file: Optional[str] = None  # .github/workflows/x.yml; the caller's, in a reusable workflow
    id: Optional[str] = None  # the key under `jobs:`
    target: Optional[str] = None
    matrix: Dict[str, str] = field(default_factory=dict)
    run_id: Optional[int] = None
    attempt: Optional[int] = None
    check_run_id: Optional[int] = None
    event: Optional[str] = None
    branch: Optional[str] = None
    commit: Optional[str] = None
    timeout_minutes: Optional[float] = None
    status: Optional[str] = None  # GitHub's at the end: success, failure or cancelled


@dataclass(frozen=True)
class DeviceFacts:
    id: str
    model: Optional[str] = None
    firmware: Optional[str] = None
    memory_used_mib: Optional[float] = None
    memory_total_mib: Optional[float] = None


@dataclass(frozen=True)
class Step:
    """One guarded step. A limit that is off is None."""

    name: str  # the workflow's where render told it, or else `run step 3`; outside a job, the command
    verdict: Verdict  # passed, failed, cancelled, hung or runner-fault; preflight's, if that stopped the job
    started_at: Optional[datetime] = None
    seconds: Optional[float] = None
    exit_code: Optional[int] = None
    longest_gap_seconds: Optional[float] = None  # without progress
    stall_timeout_seconds: Optional[float] = None
    busy_timeout_seconds: Optional[float] = None
    findings: List[Finding] = field(default_factory=list)  # why the guard stopped it, and the fix
    lines: List[str] = field(default_factory=list)  # what the guard's report names: the test, where each rank waits
    evidence: Optional[str] = None  # its folder in the artifact
    number: Optional[int] = None  # its place among the scripts that its job ran, from 1


@dataclass(frozen=True)
class Record:
    """None, and a key that is left out, mean unknown."""

    stage: str = FINAL
    verdict: Verdict = Verdict.UNKNOWN  # the preflight's at that stage, then the job's
    preflight: Verdict = Verdict.UNKNOWN
    started_at: Optional[datetime] = None  # when preflight began
    recorded_at: Optional[datetime] = None
    job: JobFacts = field(default_factory=JobFacts)
    runner: Optional[str] = None  # its name on GitHub
    kernel: Optional[str] = None
    host: Optional[Host] = None  # as probed: kind, model, devices, driver, firmware
    devices: List[DeviceFacts] = field(default_factory=list)
    image: Optional[str] = None
    image_digest: Optional[str] = None
    software: Optional[str] = None  # such as "gaudi 1.20.0"
    python: Optional[str] = None
    packages: Dict[str, str] = field(default_factory=dict)  # normalised name: version
    findings: List[Finding] = field(default_factory=list)  # preflight's
    guarded: Optional[bool] = None  # whether the action guards every later `run:` step, and stops one that hangs
    steps: List[Step] = field(default_factory=list)
    unguarded: List[Finding] = field(default_factory=list)  # the `run:` steps that ran with no guard, and why
    metrics: Dict[str, float] = field(default_factory=dict)  # of the last training step, by METRIC_TITLES' names
    non_finite_metrics: Dict[str, str] = field(default_factory=dict)  # those that were "nan", "inf" or "-inf"
    settings: Dict[str, Scalar] = field(default_factory=dict)
    agent_version: Optional[str] = None

    @property
    def cell(self) -> str:
        """The same from night to night for one job and matrix row.

        The target is left out: with several it is in the job's id, and a lone one may be named after
        its release, which is what changes.
        """
        job = self.job
        slug = re.sub(r"[^A-Za-z0-9_-]+", "-", job.id or "job")[:60]
        return f"{slug}-{short_hash([job.workflow_file or job.workflow, job.id, sorted(job.matrix.items())])}"

    @property
    def label(self) -> str:
        """The cell as GitHub names it by default: `unit-tests (3.11, fp16)`."""
        row = ", ".join(self.job.matrix.values())
        return f"{self.job.id or 'job'} ({row})" if row else self.job.id or "job"


def now() -> datetime:
    return datetime.now(timezone.utc)


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def without_job_words(record: Record) -> Record:
    """Returns the record without text that GitHub has not masked, so that any of it may be shown.

    A step with no number was recorded outside a job, or by a release that put its script and output into the record.
    """
    steps = [
        step if step.number else replace(step, name=f"guarded step {place}", lines=[])
        for place, step in enumerate(record.steps, 1)
    ]
    return replace(record, steps=steps, unguarded=[])


def dump_record(record: Record) -> bytes:
    """Never more than a reader takes: the bulkiest facts give way first."""
    bare_steps = [replace(step, lines=[]) for step in record.steps]
    lean = replace(record, steps=bare_steps, packages={}, settings={})
    bad_steps = [step for step in record.steps if step.verdict is not Verdict.PASSED]
    least = replace(lean, steps=bad_steps[:5], findings=record.findings[:5], unguarded=[], devices=[], metrics={})
    for version in (record, lean, least):
        data = json.dumps({"schema": SCHEMA, **serialize(version)}, indent=1).encode() + b"\n"
        if len(data) <= RECORD_LIMIT:
            break
    return data


def read_record(data: bytes, name: str = RECORD_FILE) -> Record:
    """Reads untrusted bytes. Unknown keys are ignored, and a value of the wrong type is unknown."""

    def refuse(cause: str, fix: str = f"give the {RECORD_FILE} of a ci-matrix artifact") -> BadInputError:
        return BadInputError(Problem(cause, fix, name))

    if len(data) > RECORD_LIMIT:
        raise refuse(f"it is larger than a run record's limit of {RECORD_LIMIT:,} bytes")
    try:
        plain = json.loads(data)
    except RecursionError:
        raise refuse("it is nested too deeply to be a run record") from None
    except ValueError as error:
        raise refuse(f"it is not JSON ({error})") from None
    schema = plain.get("schema") if isinstance(plain, dict) else None
    if type(schema) is not int or schema < 1:
        raise refuse('it is not a run record: it has no "schema" number')
    if schema > SCHEMA:
        raise refuse(f"the record has schema {schema}, and this version reads {SCHEMA}", "upgrade ci-matrix")
    return deserialize(Record, plain)
