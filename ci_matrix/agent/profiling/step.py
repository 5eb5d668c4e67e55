"""Follows one guarded command as a training run: its metrics, its settings and, if asked for, its profile."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import IO, Iterable, Iterator, Sequence
from urllib.parse import quote

from ci_matrix import __version__
from ci_matrix.agent.guard.relay import write_out
from ci_matrix.agent.job import JobState, job_facts, keeps_output
from ci_matrix.agent.probe import probe, runner_name
from ci_matrix.agent.profiling import profile
from ci_matrix.agent.profiling.compile_logs import Passes, read_compile_log, read_withheld_log, tally, tlparse_program
from ci_matrix.agent.profiling.launch import Launch, Search
from ci_matrix.agent.profiling.metrics import Metrics, divergence
from ci_matrix.agent.profiling.profile import COMPILE, TRACE, ProfileFile, Storage, absolute
from ci_matrix.agent.profiling.settings import ADDITIONS_VARIABLE, CONFIGURATION_FLAGS, launch_settings, read_settings
from ci_matrix.agent.pythons import python_facts
from ci_matrix.agent.record import METRIC_TITLES, PROFILE, RECORD_FILE, Record, Step, dump_record, now
from ci_matrix.agent.redact import Redactor
from ci_matrix.agent.workflow_commands import add_summary, table_lines
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import log_line, markdown_block, markdown_code, markdown_text, workflow_command
from ci_matrix.core.files import write_all
from ci_matrix.core.findings import Verdict

_MENTION = re.compile(r"trace|profil|snapshot", re.IGNORECASE)
_MOST_MENTIONS = 500
_READING_SECONDS = 180  # for all the compile logs of a step, which holds an accelerator meanwhile
_UPLOAD_SECONDS = 30
_PROBE_SECONDS = 5
_BLOCK_BYTES = 1 << 20
_MOST_LINES = 600  # of files; GitHub drops a step's summary that is over 1 MiB


class TrainingStep:
    """Follows one command. The guard gives it the `variables`, and calls `watch`, `keep_output` and `finish`."""

    def __init__(self, argv: Sequence[str], folder: str | None, job: JobState | None) -> None:
        """Prepares the profile: in `folder`, the guard's `--profile`, or else in the job's if that keeps one."""
        self._job, self._named_folder, self._launch = job, folder, Launch(argv)
        self._root = absolute(folder or (job.profile_folder if job else "."))
        self._folder = self._root
        self._keeps_output = keeps_output(job)
        self._log: IO[bytes] | None = None
        self._is_mid_line = False
        self._metrics = Metrics()
        self._files: dict[ProfileFile, Path] = {}  # those that the step left in the profile, and where each came from
        self._passes: dict[ProfileFile, Passes] = {}
        self._notes: list[str] = []
        if folder or (job and job.profile):
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                if folder:
                    profile.set_aside_last_run(self._root)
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
        """Returns the variables that tell the command where to write its compile logs and its settings."""
        if not self._log:
            return {}
        defaults = {"TORCH_TRACE": self._staging, ADDITIONS_VARIABLE: self._staging / "settings.json"}
        return {name: os.environ.get(name) or str(default) for name, default in defaults.items()}

    def keep_output(self, data: bytes) -> None:
        """Saves the command's output, to be read once it has ended."""
        self._is_mid_line = not data.endswith(b"\n")
        with contextlib.suppress(OSError):
            if self._log:
                self._log.write(data)

    def watch(self, pid: int) -> None:
        self._launch.watch(pid)

    def finish(self, step: Step, redact: Redactor) -> None:
        """Collects the files of a command that has ended, records its training, and tells of both."""
        self._launch.stop()
        try:
            self._finish(step, redact)
        except (OSError, BadInputError) as error:  # such as a full disk, which must not fail the command
            _say(f"the profile or the run's settings are incomplete: {error}")
        if self._log:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _finish(self, step: Step, redact: Redactor) -> None:
        if self._log:
            self._log.seek(0)
            text = self._copy_to_profile(_blocks(self._log), redact) if self._keeps_output else _blocks(self._log)
            if not self._collect(_read_log(text, self._metrics), step.name, redact):
                if any(map(self._link, self._files)):
                    self._announce(step.name)
                return
        run = self._run_record()
        has_trained = run != Record()
        if self._job and has_trained:
            self._job.add_training_run(run)
        if not self._log:
            return
        profile.save_metrics(self._folder, run)
        if not self._job:
            settings, problems = read_settings(None, self.variables[ADDITIONS_VARIABLE], run.settings)
            self._notes += [f"some run settings were not recorded: {problem}" for problem in problems]
            write_all({self._root / RECORD_FILE: dump_record(_local_record(replace(run, settings=settings), step))})
        # In a job, steps that train nothing pass in silence, and the job's end says so if all of them do.
        if self._named_folder or self._files or has_trained:
            if step.verdict is not Verdict.CANCELLED:  # which may leave no time, so the record was saved first
                self._read_compile_logs()
            self._announce(step.name)

    def _copy_to_profile(self, log: Iterable[str], redact: Redactor) -> Iterator[str]:
        """Passes the log's blocks on, and writes each into the profile on the way."""
        with (self._root / profile.LOG_FILE).open("a", encoding="utf-8", newline="") as kept:
            for block in log:
                kept.write(redact(block))
                yield block

    def _collect(self, mentions: list[str], step: str, redact: Redactor) -> bool:
        """Finds the files that the command wrote, and copies them into the profile.

        It returns False for a step that is no run: it only copied an earlier one's traces, such as to storage.
        """
        names = [self.variables["TORCH_TRACE"], ".", os.environ.get("GITHUB_WORKSPACE"), self._named_folder]
        own = [absolute(name) for name in names if name]
        skipped = [self._root / profile.EARLIER_FOLDER]
        if self._job:
            skipped += [Path(self._job.home), self._job.temp_folder]
        search, storage = Search(self._launch, self._since, skipped), self._storage()
        search.run(own, mentions, storage.folder if storage else None)

        copies = {} if self._named_folder else profile.find_copies(self._root, [*search.files, *search.doubtful])
        files = {original: copy for copy, original in copies.items()}
        new = {
            source: kind
            for source, kind in search.files.items()
            if source not in copies and (self._keeps_output or profile.is_what_its_name_says(kind, source))
        }
        if (new or self._metrics.last) and not self._named_folder:
            self._folder = profile.new_run_folder(self._root, step)
        for source, kind in new.items():
            place = self._place(source, own)
            try:
                place.parent.mkdir(parents=True, exist_ok=True)
                if not self._is_withheld(kind):
                    _copy_file(source, place, redact if kind == COMPILE else None)
            except OSError as error:
                self._notes.append(f"{source} could not be copied: {error.strerror}")
            else:
                files[profile.describe_file(kind, place, self._root)] = source
        self._files = {file: files[file] for file in sorted(files, key=ProfileFile.order)}
        if self._named_folder:
            profile.write_index(self._root, (file.path for file in files if not self._is_withheld(file.kind)))
        is_a_run = bool(new or self._metrics.last or not copies)
        if is_a_run:
            self._notes += _notes_on_missing(files, search)
        return is_a_run

    def _is_withheld(self, kind: str) -> bool:
        """Says whether files of this kind stay out of the profile, since they quote the program and its values."""
        return kind == COMPILE and not self._keeps_output

    def _place(self, source: Path, own: Sequence[Path]) -> Path:
        """Returns where in the profile a file goes. `own` starts with the folder of compile logs."""
        tops = [self._staging, self._folder, *own]
        top = next((folder for folder in tops if folder in source.parents), None)
        prefix = "" if top else "elsewhere"
        if top == own[0] and top != self._folder:
            prefix = "compile"
        # An upload leaves hidden files out.
        return self._folder.joinpath(prefix, *(re.sub(r"^\.", "_", p) for p in source.relative_to(top or "/").parts))

    def _storage(self) -> Storage | None:
        """Returns where the team serves its traces, if the project says."""
        keys = self._job.traces if self._job else {}
        if not keys.get("url-prefix"):
            return None
        folder = Path(os.environ.get("GITHUB_WORKSPACE", "."), keys.get("path-prefix") or self._root)
        return Storage(absolute(folder), keys["url-prefix"], keys.get("perfetto") or profile.PERFETTO)

    def _link(self, file: ProfileFile) -> str | None:
        storage = self._storage()
        if not storage or file.kind == COMPILE:
            return None
        return storage.link(self._files[file], file.kind) or storage.link(file.path, file.kind)

    def _run_record(self) -> Record:
        """Returns the part of the run record that this step can tell."""
        traces = [file.path for file in self._files if file.kind == TRACE]
        headers = list(filter(None, map(profile.read_header, traces[:1] + traces[-1:])))
        launch, metrics = self._launch, self._metrics
        world_size = launch.world_size(header.world_size for header in headers if header.world_size)
        configuration = None if self._job and self._job.settings else launch.named_file(*CONFIGURATION_FLAGS)
        shown_as = None if self._keeps_output else "the configuration that the command names"  # by an argument
        settings, problems = launch_settings(
            configuration, launch.flags, headers[0].mesh if headers else {}, world_size, shown_as
        )
        self._notes += [f"some run settings were not recorded: {problem}" for problem in problems]
        run = Record(metrics=metrics.finite, non_finite_metrics=metrics.non_finite, settings=settings)
        if self._job and not (launch.python and (self._files or metrics.last or settings)):
            return run
        python, packages = python_facts(Path(), launch.python)
        return replace(run, python=python, packages=packages)

    def _read_compile_logs(self) -> None:
        """Writes each compile log's diffs and report, for as long as the job can spare."""
        seconds: float = _READING_SECONDS
        if self._job and self._job.deadline:
            seconds = min(seconds, self._job.deadline - time.time() - _UPLOAD_SECONDS)
        deadline = time.monotonic() + seconds
        tlparse = tlparse_program(self._launch.python)
        for log in (file for file in self._files if file.kind == COMPILE):
            if time.monotonic() >= deadline:
                self._notes.append("there was no time to read every compile log; `ci-matrix traces` reads them")
                return
            try:
                if self._is_withheld(log.kind):
                    self._passes[log] = read_withheld_log(self._files[log], log.path, self._root)
                else:
                    self._passes[log] = read_compile_log(log.path, self._root, tlparse, deadline - time.monotonic())
            except BadInputError as error:
                self._notes.append(str(error))

    # --- The summary and the log ---

    def _announce(self, step: str) -> None:
        """Tells the summary and the log what the profile holds, and how to open it."""
        if self._job and self._job.can_upload and not self._named_folder:
            command = _download_command(self._job.record())
            upload = "The `finish` step uploads these files as an artifact. "
        else:
            command, upload = _serve_command(self._named_folder or str(self._root)), ""
        opening = ["", f"{upload}To open them:", "", markdown_block(command)] if self._files else []
        add_summary("\n".join([f"### Profile of {markdown_code(step)}", "", *self._summary_lines(), *opening, ""]))

        if self._is_mid_line:  # as a progress bar leaves it
            write_out(2, b"\n")
        counts = Counter(file.kind for file in self._files if not self._is_withheld(file.kind))
        if counts:
            kept = ", ".join(f"{count} {kind}{'' if count == 1 else 's'}" for kind, count in counts.items())
            _say(f"the profile has {kept}; to open it: {command}")
        warnings = dict.fromkeys(warning for passes in self._passes.values() for warning in passes.warnings)
        for line in (*warnings, *self._notes):
            _say(line)
        warning = divergence(self._metrics)
        if warning and os.environ.get("GITHUB_ACTIONS"):
            write_out(2, f"{workflow_command('warning', warning, title='ci-matrix')}\n".encode())
        elif warning:
            _say(warning)

    def _summary_lines(self) -> Iterator[str]:
        """Yields the Markdown that shows the last metrics, the files and the notes."""
        warning = divergence(self._metrics)
        if warning:
            yield from (f"**{warning}**", "")
        if self._metrics.last:
            cells = {METRIC_TITLES[name]: f"{value:,.10g}" for name, value in self._metrics.last.items()}
            yield from ("The last training step:", "", *table_lines(cells), "")
        for file in list(self._files)[:_MOST_LINES]:
            link, place = self._link(file), _shown(file.path, self._root)
            if self._is_withheld(file.kind):
                place = "left out, since it quotes the program and its values; `upload-output: true` adds it"
            yield f"- {file}: [{place}]({quote(link, safe=':/#!?=%+@')})" if link else f"- {file}: {place}"
            if file in self._passes:
                yield from _pass_lines(self._passes[file], self._root)
        if len(self._files) > _MOST_LINES:
            yield f"- and {len(self._files) - _MOST_LINES:,} more files"
        yield from (f"- **Note**: {markdown_text(note)}" for note in self._notes)


def _read_log(log: Iterable[str], metrics: Metrics) -> list[str]:
    """Reads the metrics, and returns the last lines that may say where a trace went."""
    mentions: list[str] = []
    for block in log:
        metrics.read(block)
        mentions += [line[:1000] for line in block.splitlines() if "/" in line and _MENTION.search(line)]
        del mentions[:-_MOST_MENTIONS]
    return mentions


def _blocks(file: IO[bytes]) -> Iterator[str]:
    """Yields a file's text in blocks of whole lines, so that no secret is cut in two."""
    for block in iter(lambda: file.read(_BLOCK_BYTES), b""):
        yield (block + file.readline(_BLOCK_BYTES)).decode(errors="replace")


def _copy_file(source: Path, destination: Path, redact: Redactor | None) -> None:
    """Copies a file, without the secrets that `redact` knows where that is given."""
    if redact:
        staged = destination.with_name(f".{destination.name}")
        with source.open("rb") as reader, staged.open("w", encoding="utf-8", newline="") as writer:
            writer.writelines(map(redact.known, _blocks(reader)))
        staged.replace(destination)
    elif source != destination:
        shutil.copyfile(source, destination)


def _local_record(run: Record, step: Step) -> Record:
    """Completes the record of a command that ran outside any job, so that `export` can take it."""
    reading = probe(None, _PROBE_SECONDS)
    return replace(
        run,
        verdict=step.verdict,
        started_at=step.started_at,
        recorded_at=now(),
        job=replace(job_facts(os.environ), id=os.environ.get("GITHUB_JOB") or "local"),
        runner=runner_name(os.environ),
        host=reading.host if reading else None,
        steps=[step],
        agent_version=__version__,
    )


def _say(message: str) -> None:
    write_out(2, f"{log_line(f'ci-matrix guard: {message}')}\n".encode())


# --- The words for the summary and the log. These functions are pure. ---


def _notes_on_missing(files: Iterable[ProfileFile], search: Search) -> list[str]:
    """Says why a trace or a compile log is not there."""
    kinds = {file.kind for file in files}
    notes = [] if COMPILE in kinds else [profile.NO_COMPILE_LOG]
    if TRACE in kinds:
        return notes
    doubts = [f"{folder} was too large to search whole" for folder in search.unfinished[:3]]
    if search.doubtful:
        return [
            f"{search.doubtful[0]} and any traces beside it were left out, since nothing shows that this command wrote "
            "them; write traces below the working folder, or name their folder on the command line",
            *notes,
        ]
    return [profile.NO_TRACE, *doubts, *notes]


def _download_command(record: Record) -> str:
    """Returns the commands that download and open the job's profile.

    The artifact's name will hold the job's verdict, which is not known yet, so a pattern stands for it.
    """
    job = record.job
    ending = f"job{job.check_run_id}" if job.check_run_id else "*"
    pattern = f"ci-matrix.{PROFILE}.*.{record.cell}.*.{job.attempt or 1}.{ending}"
    folder = f"profile-{job.check_run_id or job.run_id or 'run'}"
    host = (job.server_url or "").partition("://")[2].rstrip("/")
    repository = job.repository if host in ("", "github.com") else f"{host}/{job.repository}"
    words = ["gh", "run", "download", str(job.run_id or "RUN"), "-R", repository or "OWNER/NAME", "-p", pattern]
    return f"{shlex.join([*words, '-D', folder])} && {_serve_command(folder)}"


def _serve_command(folder: str) -> str:
    return shlex.join(["ci-matrix", "traces", folder, "--serve"])


def _pass_lines(passes: Passes, root: Path) -> Iterator[str]:
    """Yields the items of the summary that say what a compile log's passes changed."""
    if passes.diffs:
        names = markdown_code(tally(name for name, _ in passes.diffs)[:600])
        yield f"  - passes that changed the graph: {names}, with diffs in {_shown(passes.diffs[0][1].parent, root)}"
    elif passes.unchanged and not passes.warnings:
        yield "  - no pass changed the graph"
    yield from (f"  - {markdown_text(warning)}" for warning in list(dict.fromkeys(passes.warnings))[:3])
    if passes.report:
        yield f"  - tlparse's report: {_shown(passes.report, root)}"


def _shown(path: Path, root: Path) -> str:
    return markdown_code(path.relative_to(root).as_posix())
