"""Lists and relabels self-hosted runners, which takes a token of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import cached_property

from ci_matrix.core.errors import BadInputError
from ci_matrix.github.client import RUNNER_TOKEN, GitHub, connect
from ci_matrix.github.errors import GitHubError, RefusedError
from ci_matrix.github.model import RegisteredRunner


class Runners:
    """The runners of a repository and of its organisation, as far as the token may see them."""

    def __init__(self, repository: str | None) -> None:
        self._repository = repository
        self._refusals: list[RefusedError] = []

    @cached_property
    def github(self) -> GitHub:
        """Raises BadInputError where there is no token."""
        return connect(self._repository, RUNNER_TOKEN)

    @cached_property
    def all(self) -> list[RegisteredRunner]:
        """A token is often good for only one of the two lists. It raises if neither can be read."""
        runners, self._refusals = [], []
        for of_organisation in (False, True):
            try:
                runners += self.github.runners(of_organisation=of_organisation)
            except RefusedError as error:
                self._refusals.append(error)
        if len(self._refusals) == 2:
            raise self._refusals[0]
        return runners

    def named(self, name: str) -> RegisteredRunner | None:
        """Gives None where there is no such runner, and raises where it may be in a list that was refused."""
        runner = next((each for each in self.all if each.name.lower() == name.lower()), None)
        refusal = next((error for error in self._refusals if not error.gone), None)
        if refusal and not runner:
            cause = f"no runner that the token can see is named {name!r} ({refusal.cause})"
            raise RefusedError(cause, f"check the name, or {refusal.fix}", refusal.status)
        return runner

    def relabel(self, runner: RegisteredRunner, labels: Sequence[str]) -> None:
        self.github.set_custom_labels(runner, labels)

    def with_labels(self, labels: Sequence[str]) -> list[RegisteredRunner] | None:
        """Gives the runners that carry all these labels, online or not, or None where they cannot be seen.

        They may be in a list that was refused, and the lists do not say which runners a group has.
        """
        if not labels or self._visible is None:
            return None
        found = [runner for runner in self._visible if runner.carries(labels)]
        return found if found or all(error.gone for error in self._refusals) else None

    @cached_property
    def _visible(self) -> list[RegisteredRunner] | None:
        with contextlib.suppress(BadInputError, GitHubError):
            return self.all
        return None
