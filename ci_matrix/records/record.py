from ci_matrix.agent.record import (
    FINAL,  # MOVED
    METRIC_TITLES,  # MOVED
    PREFLIGHT,  # MOVED
    RECORD_FILE,  # MOVED
    RECORD_LIMIT,  # MOVED
    SCHEMA,  # MOVED
    DeviceFacts,  # MOVED
    JobFacts,  # MOVED
    Record,  # MOVED
    Scalar,  # MOVED
    Step,  # MOVED
    dump_record,  # MOVED
    now,  # MOVED
    read_record,  # MOVED
    short_hash,  # MOVED
    without_job_words,  # MOVED
)

__all__ = [
    "FINAL",
    "METRIC_TITLES",
    "PREFLIGHT",
    "RECORD_FILE",
    "RECORD_LIMIT",
    "SCHEMA",
    "DeviceFacts",
    "JobFacts",
    "Record",
    "Scalar",
    "Step",
    "dump_record",
    "now",
    "read_record",
    "short_hash",
    "without_job_words",
]
