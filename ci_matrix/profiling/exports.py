"""Sends a record's settings, versions and verdict to a tracker, through the tracker's own library."""

from __future__ import annotations

import csv
import hashlib
import importlib.util
import io
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci_matrix.agent.profiling.settings import SETTING_NAMES, named_settings
from ci_matrix.agent.record import METRIC_TITLES, Record, Scalar
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.errors import BadInputError, CannotTellError, Problem
from ci_matrix.core.escape import markdown_code, one_line
from ci_matrix.core.files import read_text, write_all
from ci_matrix.project.schema import choose_from
from ci_matrix.vendors.model import Host

_LARGEST_CSV = 200_000_000
_WAIT_SECONDS = 120
_PACKAGES = ("torch", "deepspeed", "torchtitan")
_FORMULA_SIGNS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Export:
    """Holds what is sent of one run record, and the options that say where to."""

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
    """Describes a tracker: how to send to it, and which library that needs."""

    send: Callable[[Export], str]  # returns what became of the export
    module: str | None = None
    requirement: str = ""


def export_of(record: Record, out: Path | None, project: str | None, join: str | None) -> Export:
    """Returns what to send of a record. A record is untrusted, so its settings are taken by name once more."""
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
        "python": record.python,
        **{name: record.packages.get(name) for name in _PACKAGES},
        **{name: settings.get(name) for name in SETTING_NAMES},
    }
    facts = {name: one_line(redact(value)) if isinstance(value, str) else value for name, value in facts.items()}
    identity = [job.repository, record.cell, job.run_id, job.attempt, str(record.started_at)]
    words = {name: word for name, word in record.non_finite_metrics.items() if word in ("nan", "inf", "-inf")}
    values = {**record.metrics, **{name: float(word) for name, word in words.items()}}
    metrics = {name: values[name] for name in METRIC_TITLES if name in values}
    name = f"{facts['job']}-{job.run_id or 'run'}"
    return Export(hashlib.sha256(repr(identity).encode()).hexdigest()[:32], name, facts, metrics, out, project, join)


def choose_back_ends(wanted: Iterable[str]) -> list[str]:
    """Returns the names in the values of `--to`, each once, and refuses any that is not a back end."""
    names = list(dict.fromkeys(name.strip().lower() for text in wanted for name in text.split(",")))
    if unknown := [name for name in names if name not in BACK_ENDS]:
        raise BadInputError(*(Problem(f"{name!r} is not a back end", choose_from(name, BACK_ENDS)) for name in unknown))
    return names


def send_all(export: Export, names: Sequence[str]) -> Iterator[str]:
    """Yields a line for each back end that took the export, and then raises for those that did not."""
    problems, missing = [], 0
    for name in names:
        back_end = BACK_ENDS[name]
        if back_end.module and not importlib.util.find_spec(back_end.module):
            install = shlex.join([sys.executable, "-m", "pip", "install", back_end.requirement])
            problems.append(Problem(f"{name} needs a library that is not installed", f"run: {install}"))
            missing += 1
            continue
        try:
            yield f"{name}: {back_end.send(export)}"
        except Exception as error:  # each library has errors of its own, and one must not stop the others
            cause = Redactor(os.environ)(f"{name} failed: {type(error).__name__}: {error}")[:600]
            problems.append(Problem(cause, "check its log-in and settings, and export again"))
    if problems:
        raise (BadInputError if missing == len(names) else CannotTellError)(*problems)


def _to_csv(export: Export) -> str:
    """Adds the run's row to a CSV file, or updates it. Text that a spreadsheet would run as a formula is quoted."""
    out = export.out or Path()
    path = out if out.suffix.lower() == ".csv" else out / "ci-matrix-runs.csv"
    reader = csv.DictReader(io.StringIO(read_text(path, _LARGEST_CSV) if path.exists() else ""))
    rows, columns = list(reader), reader.fieldnames or ["key"]
    if "key" not in columns or any(None in row for row in rows):
        raise ValueError(f"{path} is not a file that export wrote, or has lost its commas")
    values = {"key": f"k{export.key}", **export.facts, **{name: export.metrics.get(name) for name in METRIC_TITLES}}
    new = {
        name: f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_SIGNS) else value
        for name, value in values.items()
    }
    by_key = {row["key"]: row for row in rows}
    by_key[new["key"]] = {**by_key.get(new["key"], {}), **new}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*columns, *new])))
    writer.writeheader()
    writer.writerows(by_key.values())
    write_all({path: text.getvalue().encode()})
    return f"sent to {path}"


def _to_tensorboard(export: Export) -> str:
    """Writes the export as an event file, unless the folder has it already."""
    from tensorboardX import SummaryWriter

    folder, suffix = (_folder(export, "runs") / (export.join or f"ci-matrix-{export.key[:12]}"), f".{export.key}")
    if any(folder.glob(f"*{suffix}")):
        return f"sent to {folder}, which had it already"
    with SummaryWriter(str(folder), filename_suffix=suffix, comet_config={"disabled": True}) as writer:
        for name, value in export.known.items():
            writer.add_text(f"ci-matrix/{name}", markdown_code(str(value)))
        numbers = {
            name: value for name, value in export.known.items() if name in SETTING_NAMES and not isinstance(value, str)
        }
        for name, value in {**numbers, **export.metrics}.items():
            writer.add_scalar(f"ci-matrix/{name}", value, 0)
    return f"sent to {folder}"


def _to_wandb(export: Export) -> str:
    """Sends the export to a W&B run of its own, or to the one that it joins."""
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
        run.config.update(_prefixed(export, export.known), allow_val_change=True)
        run.summary.update(_prefixed(export, export.metrics))
        if not run.disabled:
            sent = f"sent to the run {run.id} of {project}"
            return _offline("wandb", "sync", str(Path(run.dir).parent)) if run.offline else sent
    raise ConnectionError("W&B is disabled by its mode, so nothing was kept")  # within the run, W&B prints a traceback


def _to_comet(export: Export) -> str:
    """Sends the export to a Comet experiment of its own, or to the one that it joins."""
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
        experiment.log_parameters(_prefixed(export, export.known))
        experiment.log_metrics(_prefixed(export, export.metrics))
    finally:
        experiment.end()
    if folder := getattr(experiment, "offline_directory", None):
        archives = Path(folder).glob(f"{experiment.get_key()}*.zip")
        return _offline("comet", "upload", str(max(archives, key=os.path.getmtime)))
    return f"sent to the experiment {export.join or export.key}"


def _offline(*command: str) -> str:
    return f"saved offline and not uploaded; to upload it, run: {shlex.join(command)}"


def _folder(export: Export, default: str) -> Path:
    """Returns the folder that `--out` names, which may be by a CSV file in it."""
    out = export.out or Path(default)
    return out.parent if out.suffix.lower() == ".csv" else out


def _prefixed(export: Export, values: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Prefixes the names in a joined run, which has a `model` and a `loss` of its own."""
    return {f"ci-matrix/{name}" if export.join else name: value for name, value in values.items()}


BACK_ENDS = {
    "wandb": BackEnd(_to_wandb, "wandb", "wandb>=0.32"),
    "comet": BackEnd(_to_comet, "comet_ml", "comet-ml>=3.59"),
    "tensorboard": BackEnd(_to_tensorboard, "tensorboardX", "tensorboardX>=2.6"),
    "csv": BackEnd(_to_csv),
}
