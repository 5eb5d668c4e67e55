import pytest

from ci_matrix.core.errors import BadInputError
from ci_matrix.diagnosis.logs.saved import judge_log_file
from tests.support.github_state import zipped

FULL = b"OSError: No space left on device"


def judged(tmp_path, data):
    (tmp_path / "logs").write_bytes(data)
    return [(job, cause.rule, cause.line) for job, cause in judge_log_file(str(tmp_path / "logs"))]


@pytest.mark.parametrize("folder", ["", "packed-again/"])
def test_a_job_without_a_whole_log_is_read_from_its_steps_in_order(tmp_path, folder):
    files = {"0_lint.txt": b"", "tests/10_Run.txt": FULL, "tests/2_Set up.txt": b"no line end", "x/system.txt": FULL}
    data = zipped({folder + name: text for name, text in files.items()})
    assert judged(tmp_path, data) == [("lint", "no-ending", None), ("tests", "disk-full", 2)]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"PK\x03\x04cut", "cannot read the zip"), (zipped({"a.png": b""}), "holds no .txt"), (b"\x1f\x8b", "gzip")],
    ids=["damaged", "no log", "gzip"],
)
def test_what_is_no_log_is_refused(tmp_path, data, words):
    with pytest.raises(BadInputError, match=words):
        judged(tmp_path, data)
