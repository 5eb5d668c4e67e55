"""`ci-matrix quarantine`"""

from __future__ import annotations

import click

from ci_matrix.cli.options import directory_option, repo_option
from ci_matrix.cli.output import say
from ci_matrix.watchdog.quarantine import set_quarantine


@click.command("quarantine")
@click.argument("runner")
@click.option("--release", is_flag=True, help="Put the runner back in service.")
@repo_option
@directory_option
def command(runner: str, release: bool, repo: str | None) -> None:
    """Take a runner out of service by renaming its custom labels, or put it back.

    RUNNER is its name on GitHub, in the repository or in its organisation, or its id where both have one of that
    name. It reads CI_MATRIX_RUNNER_TOKEN, GITHUB_API_URL and GITHUB_REPOSITORY.
    """
    say(set_quarantine(repo, runner, release=release))
