"""Sends a record's settings, versions and verdict to a tracker, through the tracker's own library."""

from __future__ import annotations

import csv
import hashlib
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci_matrix.agent.profile import METRIC_TITLES
from ci_matrix.agent.record import Record, Scalar
from ci_matrix.agent.redact import Redactor
from ci_matrix.agent.run_settings import SETTING_NAMES, named_settings
from ci_matrix.core.escape import markdown_code, one_line
from ci_matrix.core.files import read_text, write_all
from ci_matrix.vendors.model import Host

_LARGEST_CSV = 200_000_000
_WAIT_SECONDS = 120
_FORMULA_SIGNS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Export:
    key: str  # the same for every export of one job's run, which is how it is sent only once
    name: str
    facts: Mapping[str, Scalar]  # None is unknown
    metrics: Mapping[str, float]
    out: Path | None
    project: str | None
    join: str | None

    @property
    def known(self) -> dict[str, Scalar]:
        return {name: value for name, value in self.facts.items() if value is not None}


@dataclass(frozen=True)
class BackEnd:
    send: Callable[[Export], str]  # gives where it went
    module: str | None = None
    requirement: str = ""


def export_of(record: Record, out: Path | None, project: str | None, join: str | None) -> Export:
    """A record is untrusted, so its settings are taken by name once more."""
    job, host, redact = record.job, record.host or Host(""), Redactor({})
    settings = named_settings(record.settings)[0]
    facts: dict[str, Scalar] = {
        "repository": job.repository,
        "workflow": job.workflow,
        "job": record.label,
        "run_id": job.run_id,
        "attempt": job.attempt,
        "commit": job.commit,
        "started_at": record.started_at.isoformat() if record.started_at else None,
        "verdict": record.verdict.value,
        "runner": record.runner,
        "accelerator": host.kind or None,
        "model": host.model,
        "devices": host.devices,
        "driver": host.driver,
        "firmware": host.firmware,
        "image": record.image,
        "software": record.software,
        **{name: settings.get(name) for name in SETTING_NAMES},
    }
    facts = {name: one_line(redact(value)) if isinstance(value, str) else value for name, value in facts.items()}
    identity = [job.repository, record.cell, job.run_id, job.attempt, str(record.started_at)]
    metrics = {name: record.metrics[name] for name in METRIC_TITLES if name in record.metrics}
    name = f"{facts['job']}-{job.run_id or 'run'}"
    return Export(hashlib.sha256(repr(identity).encode()).hexdigest()[:32], name, facts, metrics, out, project, join)


def _to_csv(export: Export) -> str:
    out = export.out or Path()
    path = out if out.suffix.lower() == ".csv" else out / "ci-matrix-runs.csv"
    rows = list(csv.DictReader(io.StringIO(read_text(path, _LARGEST_CSV)))) if path.exists() else []
    if any("key" not in row or None in row for row in rows):
        raise ValueError(f"{path} is not a file that export wrote, or has lost its commas")
    values = {"key": f"k{export.key}", **export.facts, **{name: export.metrics.get(name) for name in METRIC_TITLES}}
    new = {
        name: f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_SIGNS) else value
        for name, value in values.items()
    }
    by_key = {row["key"]: row for row in rows}
    by_key[new["key"]] = {**by_key.get(new["key"], {}), **new}
    text = io.StringIO()
    writer = csv.DictWriter(text, list({**(rows[0] if rows else {}), **new}))
    writer.writeheader()
    writer.writerows(by_key.values())
    write_all({path: text.getvalue().encode()})
    return str(path)


def _to_tensorboard(export: Export) -> str:
    from tensorboardX import SummaryWriter

    folder, suffix = (_folder(export, "runs") / (export.join or f"ci-matrix-{export.key[:12]}"), f".{export.key}")
    if any(folder.glob(f"*{suffix}")):
        return f"{folder}, which had it already"
    with SummaryWriter(str(folder), filename_suffix=suffix, comet_config={"disabled": True}) as writer:
        for name, value in export.known.items():
            writer.add_text(f"ci-matrix/{name}", markdown_code(str(value)))
        numbers = {
            name: value for name, value in export.known.items() if name in SETTING_NAMES and not isinstance(value, str)
        }
        for name, value in {**numbers, **export.metrics}.items():
            writer.add_scalar(f"ci-matrix/{name}", value, 0)
    return str(folder)


def _to_wandb(export: Export) -> str:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    # This machine is not the one that ran the job, so nothing of it is sent.
    private = dict.fromkeys(
        ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "disable_code"), True
    )
    quiet = {
        "console": "off",
        "silent": True,
        "x_save_requirements": False,
        "init_timeout": _WAIT_SECONDS,
        "login_timeout": _WAIT_SECONDS,
    }
    settings = wandb.Settings(**private, **quiet, x_update_finish_state=not export.join, finish_timeout=_WAIT_SECONDS)
    folder = _folder(export, ".")
    folder.mkdir(parents=True, exist_ok=True)
    project = export.project or os.environ.get("WANDB_PROJECT") or "ci-matrix"
    own = {"id": export.key, "resume": "allow", "name": export.name}
    identity: dict[str, Any] = {"id": export.join, "resume": "must"} if export.join else own
    with wandb.init(project=project, dir=str(folder), settings=settings, **identity) as run:
        run.config.update(_beside_the_runs_own(export, export.known), allow_val_change=True)
        run.summary.update(_beside_the_runs_own(export, export.metrics))
        return f"the run {run.id} of {project}"


def _to_comet(export: Export) -> str:
    # Both its error tracking, on import, and `log_env_details` ask the cloud's metadata address about this machine.
    os.environ.update(COMET_ERROR_TRACKING_ENABLE="false", COMET_DISABLE_AUTO_LOGGING="1")
    import comet_ml

    private = dict.fromkeys(
        (
            "log_env_details",
            "log_code",
            "log_graph",
            "parse_args",
            "log_git_metadata",
            "log_git_patch",
            "auto_log_co2",
            "auto_output_logging",
        ),
        False,
    )
    offline = {"offline_directory": str(export.out)} if export.out else {}
    config = comet_ml.ExperimentConfig(
        **private, **offline, display_summary_level=0, name=None if export.join else export.name
    )
    mode = "get" if export.join else "get_or_create"
    experiment = comet_ml.start(
        project_name=export.project, experiment_key=export.join or export.key, mode=mode, experiment_config=config
    )
    try:
        if not experiment.alive:
            raise ConnectionError("Comet did not accept the experiment")
        experiment.log_parameters(_beside_the_runs_own(export, export.known))
        experiment.log_metrics(_beside_the_runs_own(export, export.metrics))
    finally:
        experiment.end()
    return f"the experiment {export.join or export.key}"


def _folder(export: Export, default: str) -> Path:
    out = export.out or Path(default)
    return out.parent if out.suffix.lower() == ".csv" else out


def _beside_the_runs_own(export: Export, values: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """A run that is joined has a `model` and a `loss` of its own."""
    return {f"ci-matrix/{name}" if export.join else name: value for name, value in values.items()}


BACK_ENDS = {
    "wandb": BackEnd(_to_wandb, "wandb", "wandb>=0.32"),
    "comet": BackEnd(_to_comet, "comet_ml", "comet-ml>=3.59"),
    "tensorboard": BackEnd(_to_tensorboard, "tensorboardX", "tensorboardX>=2.6"),
    "csv": BackEnd(_to_csv),
}
