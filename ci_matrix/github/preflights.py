"""What preflight last saw on each runner, for those who cannot reach the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from itertools import islice

from ci_matrix.core.errors import BadInputError
from ci_matrix.github.client import GitHub
from ci_matrix.github.errors import RefusedError, UnreachableError
from ci_matrix.github.model import TRUSTED_EVENTS, Run
from ci_matrix.github.records import StoredRecord, download_record, newest_first, stored_records
from ci_matrix.records.artifacts import runner_key
from ci_matrix.records.record import Record

_ARTIFACT_PAGES = 10
_RUNS = 20  # whose own artifacts are listed, where the repository's list does not reach
_TRIES = 30  # records for one runner


@dataclass(frozen=True)
class Preflight:
    run: Run
    record: Record  # its `host` is set


class Preflights:
    """Lists and downloads are shared between the runners that are asked about."""

    def __init__(self, github: GitHub) -> None:
        self._github = github
        self._run = cache(github.run)
        self._read = cache(self._download)

    def last(self, name: str, match: str | None = None) -> Preflight | None:
        """Of the runner `name`, or of any in the pool `match`. Raises GitHubError."""
        key, strangers = runner_key(name), set()
        wanted = (
            (run_id, stored)
            for run_id, stored in self._candidates()
            if stored.name.runner_key == key or (match and stored.name.runner_key not in strangers)
        )
        for run_id, stored in islice(wanted, _TRIES):
            found = self._read(run_id, stored)
            if not found:
                continue
            runner = (found.record.runner or "").lower()
            if runner != name.lower() and not (match and fnmatchcase(runner, match.lower())):
                strangers.add(stored.name.runner_key)
            elif (host := found.record.host) and (host.driver or host.firmware):
                return found
        return None

    def _candidates(self) -> Iterator[tuple[int, StoredRecord]]:
        listed, is_whole = self._of_repository
        yield from listed
        if not is_whole:
            yield from self._of_recent_runs

    @cached_property
    def _of_repository(self) -> tuple[list[tuple[int, StoredRecord]], bool]:
        branch = self._github.repository.default_branch
        try:
            artifacts = list(self._github.artifacts(pages=_ARTIFACT_PAGES))
        except RefusedError as error:
            if not error.gone:
                raise
            return [], False
        except UnreachableError:  # the runs' own lists hold the same
            return [], False
        ours = [each for each in artifacts if each.run_id and each.head_branch in (None, branch)]
        is_whole = len(artifacts) < _ARTIFACT_PAGES * 100 and all(each.run_id for each in artifacts)
        return [(one.artifact.run_id or 0, one) for one in newest_first(stored_records(ours))], is_whole

    @cached_property
    def _of_recent_runs(self) -> list[tuple[int, StoredRecord]]:
        branch = self._github.repository.default_branch
        runs = {
            run.id: run
            for event in TRUSTED_EVENTS
            for run in islice(self._github.runs(event=event, branch=branch), _RUNS)
            if run.is_trusted(branch)
        }
        return [
            (run.id, stored)
            for run in sorted(runs.values(), key=lambda run: run.began, reverse=True)
            for stored in newest_first(stored_records(self._github.artifacts(run.id)))
        ]

    def _download(self, run_id: int, stored: StoredRecord) -> Preflight | None:
        try:
            run = self._run(run_id)
            if run.is_trusted(self._github.repository.default_branch):
                with contextlib.suppress(BadInputError):
                    return Preflight(run, download_record(self._github, stored))
        except RefusedError as error:
            if error.status in (401, 403):
                raise
        return None
