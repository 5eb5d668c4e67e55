"""Where a job uploads nothing, and the names that an upload refuses."""

import os

import pytest

from ci_matrix.agent.finish import rename_for_upload
from ci_matrix.agent.start import is_enterprise_server
from tests.support.action import Job


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        *((address, False) for address in ("", "https://GitHub.com", "https://acme.ghe.com", "http://127.0.0.1:80")),
        *((address, True) for address in ("https://github.acme.org", "https://github.com.acme.org:8443/")),
    ],
)
def test_enterprise_server_is_known_by_its_address(address, expected):
    assert is_enterprise_server({"GITHUB_SERVER_URL": address}) is expected


def test_refused_names_are_changed_and_no_file_is_lost(tmp_path):
    names = ["10:30/a|b.json", "10:30/a-b.json", "10:30/a*b.json", "10-30/c", os.fsdecode(b"caf\xe9\n")]
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(str(number))
    rename_for_upload(tmp_path)
    after = {path.read_text(): str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    expected = ["10-30~2/a-b~3.json", "10-30~2/a-b.json", "10-30~2/a-b~2.json", "10-30/c", "caf--"]
    assert [after[str(number)] for number in range(len(names))] == expected


def test_on_enterprise_server_only_a_job_with_v3_uploads_and_only_at_its_end(tmp_path):
    job = Job(tmp_path, GITHUB_SERVER_URL="https://github.acme.org")
    assert "Enterprise" not in job.preflight(plan='{"upload-v3": true}').stdout
    assert "artifact=" not in job.read("GITHUB_OUTPUT")
    assert job.finish().verdict == "passed" and "artifact=" in job.read("GITHUB_OUTPUT")


def test_a_profile_that_is_not_uploaded_is_named_by_its_folder(tmp_path):
    job = Job(tmp_path, GITHUB_SERVER_URL="https://github.acme.org")
    job.preflight(profile="true")
    said = job.step("""echo '{"traceEvents": []}' > trace.json""").stdout
    assert f"to open it: ci-matrix traces {tmp_path}/temp/ci-matrix/profile --serve" in said
