"""Words a profile's files, their links and the findings of its compile logs, for `ci-matrix traces`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_matrix.agent.profiling.compile_logs import Passes, tally
from ci_matrix.agent.profiling.files import EARLIER_FOLDER, ProfileFile
from ci_matrix.agent.profiling.links import LOCAL_URL, Storage
from ci_matrix.project.schema import TracesKeys


def servable(folder: Path, files: Sequence[ProfileFile]) -> list[Path]:
    """Leaves out symbolic links that lead out of the folder."""
    return [file.path for file in files if file.path.resolve().is_relative_to(folder.resolve())]


def file_lines(folder: Path, files: Sequence[ProfileFile], keys: TracesKeys, serve: bool) -> Iterator[str]:
    address, root = (LOCAL_URL, folder) if serve else (keys.url_prefix, Path(keys.path_prefix or folder))
    storage = Storage(root, address, keys.perfetto) if address else None
    reachable = set(servable(folder, files)) if serve else {file.path for file in files}
    has_several_runs = len({file.run for file in files}) > 1
    for file in files:
        link = storage and file.path in reachable and storage.link(file.path, file.kind)
        yield f"{f'run {file.run}, ' if has_several_runs and file.run else ''}{file}: {link or file.path}"
    if files and not storage:
        yield "For links that open in Perfetto, add --serve, or set `traces: {url-prefix: ...}` in ci-matrix.yaml."
    if (folder / EARLIER_FOLDER).is_dir():
        yield f"Earlier runs are not listed. Each has a folder in {folder / EARLIER_FOLDER}."


def pass_lines(log: ProfileFile, passes: Passes) -> Iterator[str]:
    yield f"{log}: {log.path}"
    yield from (f"  {name} changed the graph: {path}" for name, path in passes.diffs)
    if passes.unchanged:
        yield f"  changed nothing: {tally(passes.unchanged)}"
    yield from (f"  warning: {warning}" for warning in dict.fromkeys(passes.warnings))
    if passes.report:
        yield f"  tlparse: {passes.report}"
