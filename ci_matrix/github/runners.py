"""Lists and relabels self-hosted runners, which takes a token of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from ci_matrix.github.client import RUNNER_TOKEN, GitHub, connect
from ci_matrix.github.errors import GitHubError, RefusedError
from ci_matrix.github.model import RegisteredRunner, RunnerGroup


class Runners:
    """The runners of a repository and of its organisation, as far as the token may see them."""

    def __init__(self, repository: str | None, deadline: float = math.inf) -> None:
        """Sends no request after `deadline`, which is on the monotonic clock."""
        self._repository, self._deadline = repository, deadline
        self._failed_lists: list[GitHubError] = []
        self._failed_groups: list[GitHubError] = []

    @cached_property
    def github(self) -> GitHub:
        """Returns the client for the runners' token. Raises BadInputError where there is none."""
        github = connect(self._repository, RUNNER_TOKEN)
        github.transport.pace.allow_until(self._deadline)
        return github

    @property
    def all(self) -> list[RegisteredRunner]:
        """Returns the runners of both lists, or of the one that the token is good for. Raises if it is neither."""
        runners = self._listed
        if len(self._failed_lists) == 2:
            raise self._failed_lists[0]
        return runners

    @property
    def gaps(self) -> list[GitHubError]:
        """Returns why the answers so far may lack runners. A person's repository has no organisation."""
        return [error for error in self._failed_lists if not _is_gone(error)] + self._failed_groups

    @property
    def is_unanswered(self) -> bool:
        """Says whether a list got no answer. A refusal is an answer, and usual for a token meant for one list."""
        return not all(isinstance(error, RefusedError) for error in self._failed_lists)

    def require_answers(self) -> None:
        """Raises if a list got no answer, so that nothing is decided that asking again could change."""
        for error in self.gaps:
            if not isinstance(error, RefusedError):
                raise error

    def named(self, name: str, runner_id: int | None = None) -> list[RegisteredRunner]:
        """Returns the runners with this name, and this id if one is given. Each of the two lists can have one.

        It raises where there is none, but one may be in a list that could not be read.
        """
        found = [each for each in self.all if each.name.lower() == name.lower() and runner_id in (None, each.id)]
        error = next((error for error in self._failed_lists if not _is_gone(error)), None)
        if found or not error:
            return found
        if isinstance(error, RefusedError):
            cause = f"no runner that the token can see is named {name!r} ({error.cause})"
            raise RefusedError(cause, f"check the name, or {error.fix}", error.status)
        raise error

    def relabel(self, runner: RegisteredRunner, labels: Sequence[str]) -> None:
        self.github.set_custom_labels(runner, labels)

    @cached_property
    def open_groups(self) -> dict[RunnerGroup, list[RegisteredRunner]] | None:
        """Returns the groups that this repository may use, each with its runners, or None where they cannot be read."""
        shared = [runner for runner in self.all if runner.is_organisations]
        if not shared and self._failed_lists:
            return None
        try:
            return {group: self._members(group, shared) for group in self.github.runner_groups()}
        except GitHubError as error:
            if shared or not _is_gone(error):
                self._failed_groups.append(error)
            return None

    def stand_ins(self, runner: RegisteredRunner) -> list[RegisteredRunner]:
        """Returns the other runners that are sure to be open to every job that this one is open to, labels aside.

        For an organisation's runner those are its own group's: a job may ask for the group, and other repositories
        may have no other.
        """
        same_list = [each for each in self.all if each.is_organisations == runner.is_organisations]
        if not runner.is_organisations:
            found = same_list
            for group, members in (self.open_groups or {}).items():
                if not group.restricted_to_workflows:
                    found += members
        elif runner.runner_group_id:
            found = [each for each in same_list if each.runner_group_id == runner.runner_group_id]
        else:
            groups = (self.open_groups or {}).values()
            found = next((members for members in groups if any(map(runner.is_same, members))), [])
        return [each for each in found if not runner.is_same(each)]

    def _members(self, group: RunnerGroup, shared: Sequence[RegisteredRunner]) -> list[RegisteredRunner]:
        """Returns a group's runners. The organisation's list lacks its enterprise's, and need not give groups."""
        if group.inherited or not all(runner.runner_group_id for runner in shared):
            return self.github.runners_of_group(group)
        return [runner for runner in shared if runner.runner_group_id == group.id]

    @cached_property
    def _listed(self) -> list[RegisteredRunner]:
        runners = []
        for of_organisation in (False, True):
            try:
                runners += self.github.runners(of_organisation=of_organisation)
            except GitHubError as error:
                self._failed_lists.append(error)
        return runners


def _is_gone(error: GitHubError) -> bool:
    return isinstance(error, RefusedError) and error.gone
