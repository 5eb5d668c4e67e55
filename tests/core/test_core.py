import errno
import pathlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.core.durations import OFF, format_duration, parse_duration
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import log_line, markdown_block, markdown_text, workflow_command
from ci_matrix.core.files import read_text, write_all
from ci_matrix.core.versions import Bound, satisfies


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("1h30m", 5400), (" 15 Min", 900), ("0.5s", 0.5), ("OFF", OFF)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"), [("15", "no unit"), ("0s", "zero"), ("-1m", "not a duration"), ("", "not a duration")]
)
def test_bad_durations_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_duration(text)


@given(st.integers(1, 3599))
def test_a_formatted_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("version", "bound", "answer"),
    [
        ("1.20.1", "==1.20.*", True),
        ("1.2.1", "==1.20.*", False),
        ("550.120", ">550.54.14", True),
        ("1.20", "==1.20.0", True),
        ("I915_23", ">=1", None),
        ("96.00.0D", "==96.00.0d", True),
    ],
)
def test_bounds(version, bound, answer):
    assert satisfies(version, [Bound.parse(bound)]) is answer


@given(st.text(alphabet=":#[]\r\n \x1b%a,"))
def test_no_text_becomes_a_workflow_command(text):
    line = log_line(text)
    assert not line.lstrip().startswith("::") and "##[" not in line and len(line.splitlines()) <= 1
    assert len(workflow_command("error", text, title=text).splitlines()) == 1


def test_markdown_keeps_text_as_text():
    assert markdown_text("<b> [a](b) @team #12") == r"\<b\> \[a\](b) `@team` `#12`"
    assert markdown_block("```\n@team").startswith("````text\n")


def test_text_is_the_same_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "a").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    assert read_text(tmp_path / "a", 100) == "a\nb\n"


def test_a_full_disk_leaves_every_file_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("old")
    real_open = pathlib.Path.open

    def open_until_full(path, *args, **options):
        if path.parent.name == "new":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, *args, **options)

    monkeypatch.setattr(pathlib.Path, "open", open_until_full)
    with pytest.raises(BadInputError, match="No space"):
        write_all({tmp_path / "a": b"new", tmp_path / "new/b": b"new"})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
