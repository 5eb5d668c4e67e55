import socket

import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.github_clock import skipping_waits
from tests.support.github_server import RUNNER_TOKEN, TOKEN, GitHubServer


@pytest.fixture
def over_http():
    """A test of what goes over the wire has the mark `OVER_HTTP`."""
    return False


@pytest.fixture
def clock():
    with skipping_waits() as skipping:
        yield skipping


@pytest.fixture
def hub(tmp_path, clock, over_http):
    """The stand-in for GitHub, with `sweep` to run the watchdog against it and `settings` to write its settings."""
    with GitHubServer(over_http=over_http) as server:

        def sweep(*flags, code=0):
            server.requests.clear()
            server.downloads.clear()
            result = ci_matrix(tmp_path, "watchdog", "--format", "json", *flags, env=server.env)
            assert code in (None, result.code), result.out + result.err
            assert not any(secret in result.out + result.err for secret in (TOKEN, RUNNER_TOKEN, "WebhookSecret"))
            return result.json

        server.sweep = sweep
        server.settings = lambda keys: write_files(tmp_path, {"ci-matrix.yaml": f"watchdog: {{{keys}}}\n"})
        server.check_out = lambda: write_files(tmp_path, server.files)
        yield server


@pytest.fixture
def closed_port():
    """It is held, so that no server of another test can take it meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
