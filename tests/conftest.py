"""Shared by every test. It also runs on Python 3.8, without the package's dependencies."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import tools

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

_SAMPLES = os.environ.get("CI_MATRIX_SAMPLES") and Path(os.environ["CI_MATRIX_SAMPLES"]).resolve()
_NO_SKIPS = bool(os.environ.get("CI_MATRIX_NO_SKIPS"))

# The tests may themselves run in a GitHub job. They must not see it, write to it, or ask its Docker.
for _name in [name for name in os.environ if name.startswith(("GITHUB_", "RUNNER_", "CI_MATRIX_"))]:
    if _name not in ("CI_MATRIX_SAMPLES", "CI_MATRIX_NO_SKIPS"):
        del os.environ[_name]
os.environ["DOCKER_HOST"] = f"unix://{Path(__file__).parent}/no-docker.sock"


@pytest.fixture(scope="session")
def samples():
    """The folder of other people's tool output and API replies, which is not part of the project."""
    if not _SAMPLES:
        pytest.skip("CI_MATRIX_SAMPLES is not set")
    assert _SAMPLES.is_dir(), f"CI_MATRIX_SAMPLES names {_SAMPLES}, which is not a folder"
    return _SAMPLES


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked `system` or `slow`")


def pytest_configure(config):
    tools.has_system_parts = config.getoption("--all")


def pytest_collection_modifyitems(config, items):
    """Leaves out all but the quick tests, unless --all is given."""
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)
    # The long stories go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.parent.name != "e2e")


def _is_quick(item):
    return not (item.get_closest_marker("system") or item.get_closest_marker("slow"))


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--all"):
        terminalreporter.write_line("These were the quick tests. `scripts/test --all` adds the slow and system ones.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if _NO_SKIPS and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nCI_MATRIX_NO_SKIPS is set, so a skipped test fails the run.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
