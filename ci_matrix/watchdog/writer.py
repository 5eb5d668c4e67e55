"""Makes every change of a sweep, so that a dry run changes nothing and all that was done is listed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ci_matrix.github.errors import PartialFailures


class Writer:
    """What a sweep has written, and whether any of it failed."""

    def __init__(self, failures: PartialFailures, dry_run: bool) -> None:
        self.failures, self.dry_run = failures, dry_run
        self.done: list[str] = []
        self.has_failed = False  # then the next sweep must look at everything again

    def write(self, what: str, write: Callable[[], object], *, reread_on_failure: bool = True) -> bool:
        """Makes one change, which `what` names, as in "close issue 7". A failure is noted and gives False.

        After a failure the next sweep reads its runs again, unless the write has its own way to be made later.
        """
        with self.attempt(what) if reread_on_failure else self.failures.attempt(what, is_write=True):
            if not self.dry_run:
                write()
            self.done.append(f"{'would' if self.dry_run else 'did'} {what}")
            return True
        return False

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Covers a write, or a read that one depends on."""
        is_done = False
        with self.failures.attempt(what, is_write=True):
            yield
            is_done = True
        self.has_failed |= not is_done
