"""Defines `ci-matrix hook install` and `ci-matrix hook uninstall`."""

from __future__ import annotations

from pathlib import Path

import click

from ci_matrix.agent.hook import install as installing
from ci_matrix.agent.hook.install import FOLDER, HookSettings
from ci_matrix.cli.options import directory_option, text_option
from ci_matrix.cli.output import say
from ci_matrix.core.limits import LIMITS, ON_HANG_CHOICES

_RESTART = "Restart the runner, which reads its .env only when it starts"
_PREFLIGHT = {
    "enforce": "stops a job on a mismatch or a fault",
    "warn": "reports a mismatch or a fault, and lets the job go on",
    "off": "is off",
}
_GUARD = {"stop": "stops a step that hangs", "warn": "reports a step that hangs, and lets it go on"}
_RESUMED = {
    "stop": "a hang, a crash or a poisoned device",
    "warn": "a crash or a poisoned device, and with `--on-hang stop`, after a hang",
}
# The hook's own `--on-hang` has another default than the guard's.
_LIMIT_OPTIONS = [text_option(name, limit.metavar, limit.help) for name, limit in LIMITS.items() if name != "on-hang"]

_runner_argument = click.argument(
    "runner", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.group("hook")
@directory_option
def command() -> None:
    """Check and guard every job of a runner, with no change to its workflows."""


@command.command(params=[*_LIMIT_OPTIONS])
@directory_option
@_runner_argument
@click.option(
    "--preflight",
    type=click.Choice(list(_PREFLIGHT)),
    default="warn",
    help="With enforce, a mismatch or a fault stops the job. Default warn.",
)
@click.option(
    "--on-hang", type=click.Choice(ON_HANG_CHOICES), default="warn", help="With stop, a hang is ended. Default warn."
)
@click.option("--on-fault", metavar="COMMAND", help="Run on a runner-fault, with the finding as JSON on stdin.")
def install(runner: Path, preflight: str, on_fault: str | None, **flags: str | None) -> None:
    """Install the hook in DIR, the runner's folder. Run it again to change its settings, or to upgrade it."""
    limits = {name.replace("_", "-"): text for name, text in flags.items() if text is not None}
    earlier_hooks = installing.install(runner, HookSettings(preflight, limits, on_fault))
    say(f"Installed the hook in {runner / FOLDER}.")
    say(f"Preflight {_PREFLIGHT[preflight]}. The guard {_GUARD[limits['on-hang']]}.")
    if "resume-tests" in limits:
        say(f"pytest goes on after {_RESUMED[limits['on-hang']]}.")
    for path in earlier_hooks:
        say(f"The hook that was already set still runs: {path}")
    say(f"{_RESTART}: for a service, `sudo ./svc.sh stop && sudo ./svc.sh start` in its folder.")


@command.command()
@directory_option
@_runner_argument
def uninstall(runner: Path) -> None:
    """Remove the hook and its evidence from DIR, and restore the runner's .env."""
    if not installing.is_installed(runner):
        say(f"The hook is not installed in {runner}.")
    elif installing.uninstall(runner):
        say(f"Removed the hook from {runner}, and restored its .env.")
        say("If the runner is running, restart it now: until then its jobs fail, since it looks for the hook's script.")
    else:
        say(f"The hook is off, and {runner / '.env'} is restored. Two scripts stay while the runner still calls them.")
        say(f"{_RESTART}, and then run this again to remove them.")
