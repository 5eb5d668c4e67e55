import contextlib
import io
import tracemalloc
import zipfile

import pytest

from ci_matrix.core import archives
from ci_matrix.core.archives import Archive, BadArchiveError


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def opened(data):
    return Archive(io.BytesIO(data))


def streamed(archive):
    return {member.filename: b"".join(chunks) for member, chunks in archive.stream(archive.members).items()}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_files_are_read_whole_or_up_to_a_limit(method):
    files = {"a.txt": b"hello", "empty": b"", "large": b"x" * (9 << 20)}
    archive = opened(zipped(files, method))
    assert streamed(archive) == files == {name: archive.read(name, len(data)) for name, data in files.items()}
    assert archive.read("a.txt", 4) == b"hell"


def test_reading_the_start_of_a_huge_file_takes_little_memory():
    archive = opened(zipped({"zeros": bytes(30 << 20)}))
    tracemalloc.start()
    assert archive.read("zeros", 10) == bytes(10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_a_missing_file_is_named():
    with pytest.raises(BadArchiveError, match="holds no b"):
        opened(zipped({"a": b""})).read("b", 1)


def test_a_method_that_zipfile_cannot_bound_is_refused():
    archive = opened(zipped({"a": b"hello"}))
    archive.members[0].compress_type = zipfile.ZIP_BZIP2
    for read in (lambda: archive.read("a", 9), lambda: streamed(archive)):
        with pytest.raises(BadArchiveError, match="method"):
            read()


@pytest.mark.parametrize(
    ("size", "packed", "words"),
    [
        (3 << 30, 3 << 30, "limit of 4,294,967,296"),
        (33 << 20, 10, "200 times"),
        (33 << 20, 33 << 20, "200 times"),  # more than the whole zip holds
    ],
)
def test_files_that_together_claim_too_much_are_refused_before_any_is_unpacked(size, packed, words):
    archive = opened(zipped({"a": b"", "b": b""}))
    for member in archive.members:
        member.file_size, member.compress_size = size, packed
    with pytest.raises(BadArchiveError, match=words):
        archive.stream(archive.members)


def test_a_long_list_of_files_is_refused(monkeypatch):
    monkeypatch.setattr(archives, "_INDEX_LIMIT", 100_000)
    with pytest.raises(BadArchiveError, match="list of files"):
        opened(zipped({f"{number:0999}": b"" for number in range(101)}))


def test_changed_content_is_refused():
    archive = opened(zipped({"a": b"hello"}, zipfile.ZIP_STORED).replace(b"hello", b"jello"))
    with pytest.raises(BadArchiveError, match="CRC"):
        archive.read("a", 5)


def test_any_damage_gives_the_one_error():
    data = zipped({"a": b"hello" * 9})
    for place in range(len(data)):
        changed = [data[:place] + byte + data[place + 1 :] for byte in (b"\x00", b"\x01", b"\xff")]
        for damaged in (data[:place], data[place:], *changed):
            with contextlib.suppress(BadArchiveError):
                streamed(opened(damaged))
