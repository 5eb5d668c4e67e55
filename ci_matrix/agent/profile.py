"""Collects what a profiled command leaves: its log, traces, memory snapshots, compile logs and last step."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, Callable, Iterator, Mapping

from ci_matrix.agent import announce
from ci_matrix.agent.guard.relay import write_out
from ci_matrix.agent.redact import Redactor
from ci_matrix.core.escape import log_line, strip_ansi

METRICS_FILE = "metrics.json"
METRIC_TITLES = {
    "step": "Step",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "memory_gib": "Memory (GiB)",
    "tokens_per_second": "Tokens/s",
    "tflops": "TFLOPS",
    "mfu_percent": "MFU (%)",
}
# Against a path. torchtitan's folders have changed names, so a trace is known by its file's.
TRACE = re.compile(r"(?:^|/)[^/]{0,200}trace[^/]{0,200}\.json(?:\.gz)?$")
SNAPSHOT = re.compile(r"memory_snapshot.{0,500}\.pickle$")
COMPILE_LOG = re.compile(r"(?:^|/)dedicated_log_torch_trace_(?:rank_(\d{1,9})_)?[^/]{0,200}\.log$")

_FLIGHT_DUMP = re.compile(r"(?:^|/)comm_traces?/")
_NAMES = {"memory": "memory_gib", "tps": "tokens_per_second", "wps": "tokens_per_second", "mfu": "mfu_percent"}
_STEP_LINE = re.compile(r"(?<!validate )\bstep: {0,9}\d{1,12} {1,9}loss:")
_FIELD = re.compile(r"(\w{1,20}): {0,12}(-?(?:\d[\d,]{0,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|nan|inf))")
_SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__")
_WALK_SECONDS = 60
_CLOCK_SLACK = 1
_MOST_RANKS, _RANK_LAG = 64, 2
_BLOCK = 1 << 20


def step_metrics(line: str) -> dict[str, float] | None:
    """From one of torchtitan's step lines. A value that is `N/A`, or is not finite, is left out."""
    line = strip_ansi(line[-2000:])
    found = _STEP_LINE.search(line)
    if not found:
        return None
    fields = (
        (_NAMES.get(name, name), float(text.replace(",", ""))) for name, text in _FIELD.findall(line, found.start())
    )
    return {
        name: int(value) if name == "step" else value
        for name, value in fields
        if name in METRIC_TITLES and math.isfinite(value)
    }


def last_step(text: str) -> dict[str, float] | None:
    """A slow rank may report an earlier step after the last; a far higher one is of an earlier run."""
    steps = (step_metrics(line) for line in reversed(text.splitlines()) if "loss" in line)
    latest = list(itertools.islice(filter(None, steps), _MOST_RANKS))
    recent = itertools.takewhile(lambda found: found["step"] - latest[0]["step"] <= _RANK_LAG, latest)
    return max(recent, key=lambda found: found["step"], default=None)


class Profile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._since = time.time() - _CLOCK_SLACK
        self._compile_logs = Path(os.environ.get("TORCH_TRACE") or self._folder / "compile").absolute()
        self._log: IO[bytes] | None = None
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            # Nameless until it has been redacted, so that a kill leaves no secret to be uploaded.
            self._log = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            message = log_line(f"ci-matrix guard: no profile can be kept in {folder}: {error.strerror}")
            write_out(2, f"{message}\n".encode())

    @property
    def variables(self) -> dict[str, str]:
        return {"TORCH_TRACE": str(self._compile_logs)} if self._log else {}

    def keep_output(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._log:
                self._log.write(data)

    def collect(self, redact: Redactor) -> None:
        if not self._log:
            return
        for source, name in self._new_files():
            with contextlib.suppress(OSError):
                _keep_file(source, self._folder / name, redact)
        metrics: dict[str, float] = {}
        self._log.seek(0)
        with (self._folder / "output.log").open("a", encoding="utf-8", newline="") as log:
            for block in _blocks(self._log):
                metrics = last_step(block) or metrics
                log.write(redact(block))
        if metrics:
            (self._folder / METRICS_FILE).write_text(json.dumps(metrics, indent=1) + "\n")
            announce.add_summary(_summary(metrics))

    def _new_files(self) -> Iterator[tuple[Path, Path]]:
        """What the command wrote below the working folder, with its place in the profile."""
        deadline = time.monotonic() + _WALK_SECONDS
        for root, place in ((self._compile_logs, Path("compile")), (Path.cwd(), Path())):
            for folder, subfolders, names in os.walk(root):
                subfolders[:] = [name for name in subfolders if self._is_searched(Path(folder, name))]
                for path in (Path(folder, name) for name in names if time.monotonic() < deadline):
                    name = place / path.relative_to(root)
                    is_wanted = any(
                        kind.search(name.as_posix()) for kind in (TRACE, SNAPSHOT, COMPILE_LOG, _FLIGHT_DUMP)
                    )
                    if is_wanted and not path.is_symlink() and path.is_file() and path.stat().st_mtime >= self._since:
                        yield path, name
                if time.monotonic() > deadline:
                    return

    def _is_searched(self, folder: Path) -> bool:
        is_ours = folder in (self._folder, self._compile_logs)
        return not is_ours and not folder.name.startswith(".") and folder.name not in _SKIPPED_FOLDERS


def _keep_file(source: Path, destination: Path, redact: Redactor) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if COMPILE_LOG.search(source.name):  # it quotes the program's source and settings
        _copy_text(source, destination, redact.known)
    elif source != destination:
        shutil.copyfile(source, destination)


def _copy_text(source: Path, destination: Path, change: Callable[[str], str]) -> None:
    staged = destination.with_name(f".{destination.name}")
    with source.open("rb") as reader, staged.open("w", encoding="utf-8", newline="") as writer:
        writer.writelines(map(change, _blocks(reader)))
    staged.replace(destination)


def _blocks(file: IO[bytes]) -> Iterator[str]:
    """Whole lines, so that no secret is cut in two."""
    for block in iter(lambda: file.read(_BLOCK), b""):
        yield (block + file.readline(_BLOCK)).decode(errors="replace")


def _summary(metrics: Mapping[str, float]) -> str:
    titles = [METRIC_TITLES[name] for name in metrics]
    rows = (titles, ["---"] * len(titles), [f"{value:,.10g}" for value in metrics.values()])
    return "\n".join(["### The last training step", "", *(f"| {' | '.join(row)} |" for row in rows), ""])
