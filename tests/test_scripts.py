"""Checks the project's own scripts, which no other test would notice going stale."""

import runpy

import pytest

from tests.support.cli import CHECKOUT
from tests.support.tools import run, tool


def test_mutate_names_modules_and_tests_that_exist():
    plan = runpy.run_path(str(CHECKOUT / "scripts/mutate"))["PLAN"]
    named = {path for module, tests in plan.items() for path in (module, *tests)}
    assert named and [path for path in named if not (CHECKOUT / path).exists()] == []


@pytest.mark.system
def test_shellcheck_passes_the_scripts_that_run_in_jobs():
    scripts = sorted(CHECKOUT.glob("ci_matrix/**/*.sh"))
    # They source the job's own BASH_ENV, which cannot be followed, and expand its `~` themselves.
    options = ["--severity=warning", "--exclude=SC1090,SC2088"]
    assert scripts and run(tool("shellcheck"), *options, *scripts) == ""
