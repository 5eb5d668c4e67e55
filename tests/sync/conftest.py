import pytest

from tests.support.cli import ci_matrix, write_files
from tests.support.github_clock import skipping_waits
from tests.support.github_server import TOKEN, GitHubServer


@pytest.fixture
def hub(tmp_path, request):
    """The stand-in for GitHub. Its `sync` checks its workflows out, and runs the command against it."""
    over_http = getattr(request, "param", False)
    with skipping_waits(), GitHubServer(over_http=over_http) as server:

        def sync(*flags, code=0, check_out=True):
            server.requests.clear()
            write_files(tmp_path, server.files if check_out else {})
            result = ci_matrix(tmp_path, "sync", *flags, env=server.env)
            assert result.code == code, result.out + result.err
            assert not server.writes and TOKEN not in result.out + result.err
            return result

        server.sync = sync
        yield server
