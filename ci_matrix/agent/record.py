"""The run record, which says what one job ran on and how it went, and the name of the artifact that holds it.

record.schema.json describes the same keys. The reader takes its types from the annotations, so they are spelt as
Python 3.8 can evaluate them.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Dict, List, NamedTuple, Optional, Union

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.core.serialization import deserialize, serialize
from ci_matrix.core.test_results import OUTCOMES, TestResults
from ci_matrix.core.test_summaries import Counts
from ci_matrix.vendors.model import Host

SCHEMA = 1
RECORD_FILE = "record.json"  # at the top of the artifact
RECORD_LIMIT = 48_000_000  # bytes: 200,000 tests, if their ids are 200 characters long
_LIMIT_BESIDES_TESTS = 2_000_000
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

PROFILE = "profile"  # an artifact of traces, with no record in it

NAME_START = rf"ci-matrix\.({PREFLIGHT}|{FINAL}|{PROFILE})\."  # a pattern
_NAME = (
    rf"{NAME_START}({'|'.join(verdict.value for verdict in Verdict)})"
    r"\.([A-Za-z0-9_-]{1,80})\.([0-9a-f]{8})\.([0-9]{1,4})\.(?:job([0-9]{1,18})|x[0-9a-f]{1,16})"
)


@dataclass(frozen=True)
class JobFacts:
    """Names the job that a record is of. `check_run_id` joins it to GitHub's job list, which has no id or matrix."""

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
    uuid: Optional[str] = None  # the vendor's id for this one device, the same in every pod


@dataclass(frozen=True)
class LostTest:
    """One pytest test that failed by costing its process, under `resume-tests`."""

    id: str  # parameters that may hold a secret are `[...]`
    cause: str  # hang, crash or poisoned-device
    seconds: Optional[float] = None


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
    lost_tests: List[LostTest] = field(default_factory=list)
    tests: Optional[Counts] = None  # by its test runners' reports, or else by the summaries that they printed


@dataclass(frozen=True)
class Record:
    """What one job ran on, and how it went. None, and a key that is left out, mean unknown."""

    stage: str = FINAL
    verdict: Verdict = Verdict.UNKNOWN  # the preflight's at that stage, then the job's
    preflight: Verdict = Verdict.UNKNOWN
    started_at: Optional[datetime] = None  # when preflight began
    recorded_at: Optional[datetime] = None
    job: JobFacts = field(default_factory=JobFacts)
    runner: Optional[str] = None  # its name on GitHub
    node: Optional[str] = None  # the Kubernetes node, where the runner is a pod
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
    metrics: Dict[str, float] = field(default_factory=dict)  # the job's own, and those of METRIC_TITLES
    non_finite_metrics: Dict[str, str] = field(default_factory=dict)  # those that were "nan", "inf" or "-inf"
    settings: Dict[str, Scalar] = field(default_factory=dict)
    agent_version: Optional[str] = None
    tests: Optional[TestResults] = None  # of all its guarded steps

    @property
    def cell(self) -> str:
        """Returns a key for the job and its matrix row that is the same from night to night.

        The target is left out. Where there are several it is in the job's id, and a lone one may be named after its
        release, which is the thing that changes.
        """
        job = self.job
        slug = re.sub(r"[^A-Za-z0-9_-]+", "-", job.id or "job")[:60]
        return f"{slug}-{short_hash([job.workflow_file or job.workflow, job.id, sorted(job.matrix.items())])}"

    @property
    def faults(self) -> List[Finding]:
        """Returns what preflight found broken on the machine. Being in maintenance is no such fault."""
        return [each for each in self.findings if each.verdict is Verdict.RUNNER_FAULT and each.rule != "maintenance"]

    @property
    def label(self) -> str:
        """Returns the job's name as GitHub shows it by default: `unit-tests (3.11, fp16)`."""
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
    """Returns the record as JSON within RECORD_LIMIT. If it is too large, the bulkiest facts are left out first."""
    bare_steps = [replace(step, lines=[], lost_tests=step.lost_tests[:10]) for step in record.steps]
    lean = replace(record, steps=bare_steps, packages={}, settings={})
    bad_steps = [step for step in record.steps if step.verdict is not Verdict.PASSED]
    least = replace(lean, steps=bad_steps[:5], findings=record.findings[:5], unguarded=[], devices=[], metrics={})
    for version in (record, lean, least):
        plain = {"schema": SCHEMA, **serialize(replace(version, tests=None))}
        data = _as_json(plain)
        if len(data) <= _LIMIT_BESIDES_TESTS:
            break
    tests = record.tests
    for listed in (tests, replace(tests, passed={}, skipped={})) if tests else ():
        whole = _as_json({**plain, "tests": plain_tests(listed)})
        if len(whole) <= RECORD_LIMIT:
            return whole
    return data


def _as_json(plain: object) -> bytes:
    return json.dumps(plain, indent=1).encode() + b"\n"


def plain_tests(tests: TestResults) -> Dict[str, object]:
    """Returns the tests as JSON's plain values. `serialize` would cut their lists short."""
    return {name: dict(table) for name, table in vars(tests).items() if table}


def read_tests(plain: object) -> Optional[TestResults]:
    """Reverses `plain_tests`. A page reads millions of tests, so their times are checked only by their types."""
    if not isinstance(plain, dict):
        return None
    tables = {outcome: plain[outcome] for outcome in OUTCOMES if isinstance(plain.get(outcome), dict)}
    for outcome, table in tables.items():
        if not set(map(type, table.values())) <= {int, float, type(None)}:
            tables[outcome] = dict.fromkeys(table)
    return replace(deserialize(TestResults, {"packages": plain.get("packages")}), **tables)


def read_record(data: bytes, name: str = RECORD_FILE) -> Record:
    """Reads a record from untrusted bytes. Unknown keys are ignored, and a value of the wrong type is unknown."""

    def refuse(cause: str, fix: str = f"give the {RECORD_FILE} of a ci-matrix artifact") -> BadInputError:
        return BadInputError(Problem(cause, fix, name))

    limit = RECORD_LIMIT if b'"tests"' in data else _LIMIT_BESIDES_TESTS
    if len(data) > limit:
        raise refuse(f"it is larger than a run record's limit of {limit:,} bytes")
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
    tests = read_tests(plain.pop("tests", None))
    return replace(deserialize(Record, plain), tests=tests)


class ArtifactName(NamedTuple):
    """What an artifact's name says of its record, which is enough to choose what to download."""

    stage: str
    verdict: Verdict
    cell: str
    runner_key: str
    attempt: int
    check_run_id: Optional[int]


def runner_key(runner: Optional[str]) -> str:
    """Returns a short stand-in for a runner's name, which can be long and hold any character."""
    return short_hash((runner or "").lower())


def artifact_name(record: Record, nonce: str = "0", stage: Optional[str] = None) -> str:
    """Returns the name of a record's artifact: `ci-matrix.STAGE.VERDICT.CELL.RUNNER.ATTEMPT.JOB`.

    Two calls of one reusable workflow are alike in all but the check run's id. Where GitHub does not
    give that, `nonce`, the job's own random hex digits, keeps them apart.
    """
    job = f"job{record.job.check_run_id}" if record.job.check_run_id else f"x{nonce}"
    parts = (stage or record.stage, record.verdict, record.cell, runner_key(record.runner))
    return ".".join(map(str, ("ci-matrix", *parts, record.job.attempt or 1, job)))


def parse_artifact_name(name: str) -> Optional[ArtifactName]:
    """Reads back what `artifact_name` wrote. Returns None for someone else's artifact."""
    match = re.fullmatch(_NAME, name)
    if not match:
        return None
    stage, verdict, cell, runner, attempt, job = match.groups()
    return ArtifactName(stage, Verdict(verdict), cell, runner, int(attempt), int(job) if job else None)
