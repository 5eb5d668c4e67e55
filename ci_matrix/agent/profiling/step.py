"""Follows one guarded command as a training run: its metrics, its settings and, if asked for, its profile."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import IO, Iterable, Iterator, Sequence

from ci_matrix import __version__
from ci_matrix.agent import announce, facts
from ci_matrix.agent.guard.relay import write_out
from ci_matrix.agent.job import JobState, keeps_output
from ci_matrix.agent.probe import probe
from ci_matrix.agent.profiling import folder as profile_folder
from ci_matrix.agent.profiling import summary
from ci_matrix.agent.profiling.compile_logs import read_compile_log, read_withheld_log, tlparse_program
from ci_matrix.agent.profiling.files import (
    COMPILE,
    EARLIER_FOLDER,
    TRACE,
    is_what_its_name_says,
    labelled,
    profile_files,
    read_header,
)
from ci_matrix.agent.profiling.folder import LOG_FILE, blocks, copy_file
from ci_matrix.agent.profiling.job import COMPILED_MARK, add_run, save_metrics
from ci_matrix.agent.profiling.launch import Launch
from ci_matrix.agent.profiling.links import PERFETTO, Storage, absolute
from ci_matrix.agent.profiling.metrics import Metrics
from ci_matrix.agent.profiling.search import Search
from ci_matrix.agent.profiling.summary import Collected
from ci_matrix.agent.redact import Redactor
from ci_matrix.agent.run_settings import ADDITIONS_VARIABLE, CONFIGURATION_FLAGS, launch_settings, read_settings
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import log_line, workflow_command
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Verdict
from ci_matrix.records.record import RECORD_FILE, Record, Step, dump_record, now

_MENTION = re.compile(r"trace|profil|snapshot", re.IGNORECASE)
_MOST_MENTIONS = 500
_READING_SECONDS = 180  # for all the compile logs of a step, which holds an accelerator meanwhile
_UPLOAD_SECONDS = 30
_PROBE_SECONDS = 5


class TrainingStep:
    def __init__(self, argv: Sequence[str], folder: str | None, job: JobState | None) -> None:
        """`folder` is the guard's `--profile`. Without it, the job says whether a profile is kept."""
        self._job, self._given, self._launch = job, folder, Launch(argv)
        self._root = absolute(folder or (job.profile_folder if job else "."))
        self._folder = self._root
        self._keeps_output = keeps_output(job)
        self._log: IO[bytes] | None = None
        self._is_mid_line = False
        if folder or (job and job.profile):
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                if folder:
                    profile_folder.set_aside_last_run(self._root)
                # Both stay out of the job's artifacts, even if the guard is killed.
                beside = job.temp_folder if job and not folder else self._root
                self._staging = Path(tempfile.mkdtemp(prefix=".compile-", dir=beside))
                self._staging.chmod(self._root.stat().st_mode)
                self._log = tempfile.TemporaryFile(dir=self._root, buffering=0)  # noqa: SIM115
            except OSError as error:
                _say(f"no profile can be kept in {self._root}: {error.strerror}")
        self._since = time.time()

    @property
    def variables(self) -> dict[str, str]:
        if not self._log:
            return {}
        defaults = {"TORCH_TRACE": self._staging, ADDITIONS_VARIABLE: self._staging / "settings.json"}
        return {name: os.environ.get(name) or str(default) for name, default in defaults.items()}

    def keep_output(self, data: bytes) -> None:
        self._is_mid_line = not data.endswith(b"\n")
        with contextlib.suppress(OSError):
            if self._log:
                self._log.write(data)

    def watch(self, pid: int) -> None:
        self._launch.watch(pid)

    def finish(self, step: Step, redact: Redactor) -> None:
        self._launch.stop()
        try:
            self._finish(step, redact)
        except (OSError, BadInputError) as error:  # such as a full disk, which must not fail the command
            _say(f"the profile or the run's settings are incomplete: {error}")
        if self._log:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _finish(self, step: Step, redact: Redactor) -> None:
        """Saves the record's part before it reads compile logs, which a cancelled job may leave no time for."""
        collected = Collected(self._root, Metrics())
        if self._log:
            self._log.seek(0)
            text = self._kept(blocks(self._log), redact) if self._keeps_output else blocks(self._log)
            self._collect(_read_log(text, collected.metrics), step.name, collected, redact)
        run = Record() if collected.is_only_copies else self._run_record(collected)
        if self._job:
            add_run(self._job, run)
        elif self._log:
            settings, problems = read_settings(None, self.variables[ADDITIONS_VARIABLE], run.settings)
            collected.notes += [f"some run settings were not recorded: {problem}" for problem in problems]
            write_all({self._root / RECORD_FILE: dump_record(_local_record(replace(run, settings=settings), step))})
        # In a job, steps that train nothing pass in silence, and the job's end says so if all of them do.
        is_news = collected.links if collected.is_only_copies else collected.files or run != Record()
        if self._log and (self._given or is_news):
            if step.verdict is not Verdict.CANCELLED:
                self._read_compile_logs(collected)
            self._announce(step.name, collected)

    def _kept(self, log: Iterable[str], redact: Redactor) -> Iterator[str]:
        """Passes the log's blocks on, and writes each into the profile on the way."""
        with (self._root / LOG_FILE).open("a", encoding="utf-8", newline="") as kept:
            for block in log:
                kept.write(redact(block))
                yield block

    def _collect(self, mentions: list[str], step: str, collected: Collected, redact: Redactor) -> None:
        names = [self.variables["TORCH_TRACE"], ".", os.environ.get("GITHUB_WORKSPACE"), self._given]
        own = [absolute(name) for name in names if name]
        skipped = [self._root / EARLIER_FOLDER, *([Path(self._job.home), self._job.temp_folder] if self._job else ())]
        storage, metrics = self._storage(), collected.metrics
        found = Search(self._launch, self._since, skipped).run(own, mentions, storage.folder if storage else None)

        originals = {} if self._given else profile_folder.originals(self._root, [*found.files, *found.doubtful])
        new = {
            source: kind
            for source, kind in found.files.items()
            if source not in originals and (self._keeps_output or is_what_its_name_says(kind, source))
        }
        collected.is_only_copies = bool(originals) and not (new or metrics.last)
        if (new or metrics.last) and not self._given:
            self._folder = profile_folder.new_run_folder(self._root, step)
        sources = {original: copy for copy, original in originals.items()}  # by each file's place in the profile
        for source, kind in new.items():
            place = self._place(source, own)
            if kind == COMPILE and not self._keeps_output:
                collected.withheld[place] = source
                continue
            sources[place] = source
            try:
                copy_file(source, place, redact.known if kind == COMPILE else None)
            except OSError as error:
                collected.notes.append(f"{source} could not be copied: {error.strerror}")
        save_metrics(self._folder, Record(metrics=metrics.finite, non_finite_metrics=metrics.non_finite))
        if self._given:
            profile_folder.write_index(self._root, sources)

        collected.files = [file for file in (profile_files(self._root) if sources else ()) if file.path in sources]
        collected.files += [
            labelled(COMPILE, place, str(place.relative_to(self._root))) for place in collected.withheld
        ]
        if self._job and collected.withheld:
            Path(self._job.home, COMPILED_MARK).touch()
        if not collected.is_only_copies:
            collected.notes += summary.notes_on_missing(collected.files, found)
        for file in collected.files:
            link = storage and (storage.link(sources[file.path], file.kind) or storage.link(file.path, file.kind))
            if link and file.kind != COMPILE:
                collected.links[file.path] = link

    def _place(self, source: Path, own: Sequence[Path]) -> Path:
        """Returns where in the profile a file goes. `own` starts with the folder of compile logs."""
        tops = [self._staging, self._folder, *own]
        top = next((folder for folder in tops if folder in source.parents), None)
        prefix = "elsewhere" if not top else "compile" if top == own[0] != self._folder else ""
        # An upload leaves hidden files out.
        return self._folder.joinpath(prefix, *(re.sub(r"^\.", "_", p) for p in source.relative_to(top or "/").parts))

    def _storage(self) -> Storage | None:
        keys = self._job.traces if self._job else {}
        if not keys.get("url-prefix"):
            return None
        folder = Path(os.environ.get("GITHUB_WORKSPACE", "."), keys.get("path-prefix") or self._root)
        return Storage(absolute(folder), keys["url-prefix"], keys.get("perfetto") or PERFETTO)

    def _run_record(self, collected: Collected) -> Record:
        """Returns the part of the run record that this step can tell."""
        traces = [file.path for file in collected.files if file.kind == TRACE]
        headers = list(filter(None, map(read_header, traces[:1] + traces[-1:])))
        launch, metrics = self._launch, collected.metrics
        world_size = launch.world_size(header.world_size for header in headers if header.world_size)
        configuration = None if self._job and self._job.settings else launch.named_file(*CONFIGURATION_FLAGS)
        shown_as = None if self._keeps_output else "the configuration that the command names"  # by an argument
        settings, problems = launch_settings(
            configuration, launch.flags, headers[0].mesh if headers else {}, world_size, shown_as
        )
        collected.notes += [f"some run settings were not recorded: {problem}" for problem in problems]
        run = Record(metrics=metrics.finite, non_finite_metrics=metrics.non_finite, settings=settings)
        if self._job and not (launch.python and (collected.files or metrics.last or settings)):
            return run
        python, packages = facts.python_facts(Path(), launch.python)
        return replace(run, python=python, packages=packages)

    def _read_compile_logs(self, collected: Collected) -> None:
        left = self._job.deadline - time.time() - _UPLOAD_SECONDS if self._job and self._job.deadline else None
        deadline = time.monotonic() + min(_READING_SECONDS, _READING_SECONDS if left is None else left)
        tlparse = tlparse_program(self._launch.python)
        for log in (file for file in collected.files if file.kind == COMPILE):
            if time.monotonic() >= deadline:
                collected.notes.append("there was no time to read every compile log; `ci-matrix traces` reads them")
                return
            try:
                if log.path in collected.withheld:
                    collected.passes[log] = read_withheld_log(collected.withheld[log.path], log.path, self._root)
                else:
                    collected.passes[log] = read_compile_log(log.path, self._root, tlparse, deadline - time.monotonic())
            except BadInputError as error:
                collected.notes.append(str(error))

    def _announce(self, step: str, collected: Collected) -> None:
        job = self._job if self._job and self._job.can_upload and not self._given else None
        command = (
            summary.download_command(job.record()) if job else summary.serve_command(self._given or str(self._root))
        )
        announce.add_summary(summary.step_summary(step, collected, command, is_artifact=bool(job)))
        if self._is_mid_line:  # as a progress bar leaves it
            write_out(2, b"\n")
        for line in summary.log_lines(collected, command):
            _say(line)
        warning = summary.divergence(collected.metrics)
        if warning and os.environ.get("GITHUB_ACTIONS"):
            write_out(2, f"{workflow_command('warning', warning, title='ci-matrix')}\n".encode())
        elif warning:
            _say(warning)


def _read_log(log: Iterable[str], metrics: Metrics) -> list[str]:
    """Reads the metrics, and returns the last lines that may say where a trace went."""
    mentions: list[str] = []
    for block in log:
        metrics.read(block)
        mentions += [line[:1000] for line in block.splitlines() if "/" in line and _MENTION.search(line)]
        del mentions[:-_MOST_MENTIONS]
    return mentions


def _local_record(run: Record, step: Step) -> Record:
    """Completes the record of a command that ran outside any job, so that `export` can take it."""
    reading = probe(None, _PROBE_SECONDS)
    return replace(
        run,
        verdict=step.verdict,
        started_at=step.started_at,
        recorded_at=now(),
        job=replace(facts.job_facts(os.environ, None, None), id=os.environ.get("GITHUB_JOB") or "local"),
        runner=facts.runner_name(os.environ),
        host=reading.host if reading else None,
        steps=[step],
        agent_version=__version__,
    )


def _say(message: str) -> None:
    write_out(2, f"{log_line(f'ci-matrix guard: {message}')}\n".encode())
