"""Options that several commands share."""

from __future__ import annotations

import os

import click

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.formats import FORMATS


def _enter(ctx: click.Context, param: click.Parameter, directory: str | None) -> None:
    if directory and not ctx.resilient_parsing:
        os.chdir(directory)


def _remember(ctx: click.Context, param: click.Parameter, output_format: str) -> str:
    ctx.meta["format"] = output_format  # so that an error comes out in the same format
    return output_format


def _be_verbose(ctx: click.Context, param: click.Parameter, is_on: bool) -> None:
    if is_on and not ctx.resilient_parsing:
        from ci_matrix.agent.debugging import verbose_log

        ctx.find_root().with_resource(verbose_log())


def _software(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    from ci_matrix.vendors.registry import parse_software

    try:
        return None if text is None else parse_software(text)
    except ValueError as error:
        raise BadInputError(Problem.from_error(error, "--software")) from None


directory_option = click.option(
    "-C",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, executable=True),
    callback=_enter,
    expose_value=False,
    is_eager=True,
    help="Run as if started in DIR.",
)
format_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(FORMATS),
    default="text",
    callback=_remember,
    is_eager=True,
    help="Text, one JSON object, or GitHub's annotations.",
)
software_option = click.option(
    "--software", metavar="S", callback=_software, help='A release, such as "cuda 12.4", where no image name tells.'
)
repo_option = click.option("--repo", metavar="OWNER/NAME", help="Default: GITHUB_REPOSITORY.")
verbose_option = click.option(
    "--verbose", is_flag=True, callback=_be_verbose, expose_value=False, help="Say on stderr what is being done."
)
strict_option = click.option("--strict", is_flag=True, help="Exit 1 on warnings and unknowns too.")


def text_option(name: str, metavar: str, explanation: str) -> click.Option:
    """Returns one of the guard's flags, whose value is a text or None. With no `metavar` it is a switch for `true`."""
    if metavar:
        return click.Option([f"--{name}"], metavar=metavar, help=explanation)
    return click.Option([f"--{name}"], is_flag=True, flag_value="true", default=None, help=explanation)
