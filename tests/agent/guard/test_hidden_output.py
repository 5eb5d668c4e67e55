"""Which files are the command's, and what is new in them."""

import os
import time
from pathlib import Path

import pytest

from ci_matrix.agent.guard.descriptors import DescriptorTable, OpenFile
from ci_matrix.agent.guard.hidden_output import WrittenFiles
from ci_matrix.agent.guard.procfs import Process


@pytest.fixture(autouse=True)
def no_shared_folders(monkeypatch):
    monkeypatch.setattr("ci_matrix.agent.guard.hidden_output._SHARED", set())


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def held(path, since=0):
    return [OpenFile(str(path), str(path), path.stat(), since)]


def texts(changes):
    return [change.text for change in changes]


def test_only_what_is_new_in_an_open_file_is_read(tmp_path):
    files, log = WrittenFiles((), 0), tmp_path / "log"
    append(log, b"one\n")
    assert files.changes(held(log, since=time.time() + 9), 4, ()) == []
    (first,) = files.changes(held(log), 4, ())
    assert files.changes(held(log), 4, ()) == []
    append(log, b"tw")
    (second,) = files.changes(held(log, since=time.time() + 9), 0, ())
    assert (first[2:], second[2:]) == ((4, b"one\n", False, str(log)), (2, b"tw", False, None))


@pytest.mark.parametrize("text", [b"b", b"bb", b"bbb"])
def test_a_file_that_is_written_anew_is_read_whole(tmp_path, text):
    files, status = WrittenFiles((), 0), tmp_path / "status"
    status.write_bytes(b"aa")
    os.utime(status, (9, 9))
    files.changes(held(status), 2, ())
    status.write_bytes(text)
    assert [change[2:5] for change in files.changes(held(status), 3, ())] == [(len(text), text + b"\n", True)]


@pytest.mark.parametrize(
    ("data", "is_text"),
    [(b"a\0b\n", False), (b"a\xff\xfe\n", False), (b"a" * 5000, False), (b"a\r" * 2500, True), (b"a\n" * 2500, True)],
)
def test_what_is_text(tmp_path, data, is_text):
    append(tmp_path / "out", data)
    assert texts(WrittenFiles((), 0).changes(held(tmp_path / "out"), 0, ())) == [data if is_text else None]


def test_the_guards_own_output_is_not_judged_twice(tmp_path):
    append(tmp_path / "log", b"one\n")
    (file,) = held(tmp_path / "log")
    assert WrittenFiles([(file.status.st_dev, file.status.st_ino)], 0).changes([file], 4, [str(tmp_path)]) == []


@pytest.mark.parametrize(("written", "is_ours"), [(0, False), (4, False), (5, True), (99, True)])
def test_a_closed_file_is_the_commands_only_as_far_as_it_has_written_bytes(tmp_path, written, is_ours):
    append(tmp_path / "runs/0/metrics.csv", b"1,0.12345\n")
    append(tmp_path / ".git/index", b"x\n")
    assert texts(WrittenFiles((), 0).changes([], written, [str(tmp_path)])) == [b"1,0.12345\n\n"] * is_ours


def test_bytes_explain_one_file_only_and_never_an_old_one(tmp_path):
    for name in "ab":
        append(tmp_path / name, b"one\n")
    assert WrittenFiles((), time.time() + 9).changes([], 8, [str(tmp_path)]) == []
    assert len(WrittenFiles((), 0).changes([], 4, [str(tmp_path)])) == 1
    assert len(WrittenFiles((), 0).changes(held(tmp_path / "a"), 4, [str(tmp_path)])) == 1
    assert len(WrittenFiles((), 0).changes([], 8, [str(tmp_path)])) == 2


def test_a_file_is_followed_after_it_is_closed_and_is_new_under_another_name(tmp_path):
    files, log = WrittenFiles((), 0), tmp_path / "log"
    append(log, b"one\n")
    files.changes(held(log), 4, ())
    append(log, b"two\n")
    assert texts(files.changes([], 4, ())) == [b"two\n"]
    append(log, b"six\n")
    log.rename(tmp_path / "done")
    assert [change.new_name for change in files.changes([], 12, [str(tmp_path)])] == [str(tmp_path / "done")]


def test_in_a_shared_folder_a_file_must_grow_by_the_commands_very_bytes_three_times_in_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr("ci_matrix.agent.guard.hidden_output._SHARED", {str(tmp_path)})
    files, found = WrittenFiles((), 0), []
    for written in (4, 4, 5, 4, 4, 4, 5):
        append(tmp_path / "log", b"one\n")
        found.append(len(files.changes([], written, [str(tmp_path)])))
    assert found == [0, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "descriptor", "is_kept"), [("a.log", 1, True), ("a.log", 3, False), ("key", 1, False)]
)
def test_only_redirected_output_with_a_logs_name_goes_into_the_evidence(tmp_path, name, descriptor, is_kept):
    files, path, link = WrittenFiles((), 0), tmp_path / name, tmp_path / f"fd/{descriptor}"
    append(path, b"cut" * 30_000 + b"\nlast\n")
    link.parent.mkdir()
    link.symlink_to(path)
    files.changes([OpenFile(str(link), str(path), path.stat(), 0)], 0, ())
    assert files.log_tails() == ({str(path): "last\n"} if is_kept else {})


def test_only_files_that_a_writer_holds_for_writing_are_followed(tmp_path):
    me, table = Process(os.getpid()), DescriptorTable((), time.time())
    append(tmp_path / "read", b"")
    with (tmp_path / "read").open(), (tmp_path / "written").open("w"):
        names = [file.name for file in table.refresh([me], [me.pid]) if file.name.startswith(str(tmp_path))]
        assert names == [str(tmp_path / "written")] and table.refresh([me], []) == []


@pytest.mark.parametrize(("mode", "written", "is_ours"), [("wb", 12, True), ("wb", 13, False), ("ab", 12, False)])
def test_in_a_shared_folder_a_status_file_may_be_written_many_times_between_looks(
    tmp_path, monkeypatch, mode, written, is_ours
):
    monkeypatch.setattr("ci_matrix.agent.guard.hidden_output._SHARED", {str(tmp_path)})
    files, status = WrittenFiles((), 0), tmp_path / "status"
    for second in range(1, 6):
        with status.open(mode) as file:
            file.write(b"one\n")
        os.utime(status, (second, second))
        changes = files.changes([], written, ())
    assert [change.new_name for change in changes] == [None] * is_ours


def test_a_file_that_is_written_anew_with_the_same_text_is_heard_and_an_empty_one_is_not(tmp_path):
    files, status, heard = WrittenFiles((), 0), tmp_path / "status", []
    for second, text in enumerate([b"", b"ok", b"ok", b"", b"ok"], 1):
        status.write_bytes(text)
        os.utime(status, (second, second))
        heard.append([(change.text, bool(change.new_name)) for change in files.changes(held(status), 2, ())])
    assert heard == [[], [(b"ok", True)], [(b"ok\n", False)], [], [(b"ok", False)]]


def test_a_strangers_file_makes_no_name_known(tmp_path):
    files = WrittenFiles((), 0)
    append(tmp_path / "log", b"a stranger's long line\n")
    assert files.changes([], 1, [str(tmp_path)]) == []
    append(tmp_path / "log", b"\n")
    assert [change.new_name for change in files.changes([], 1, ())] == [str(tmp_path / "log")]


def test_a_file_that_was_deleted_has_no_name_to_judge(tmp_path):
    with (tmp_path / "capture").open("wb", buffering=0) as file:
        file.write(b"one\n")
        (tmp_path / "capture").unlink()
        (change,) = WrittenFiles((), 0).changes(held(Path(f"/proc/self/fd/{file.fileno()}")), 4, ())
    assert (change.text, change.new_name) == (b"one\n", None)


def test_a_files_time_may_lag_a_little_behind_the_clock(tmp_path):
    append(tmp_path / "log", b"one\n")
    later = (tmp_path / "log").stat().st_ctime + 0.01
    assert WrittenFiles((), 0).changes(held(tmp_path / "log", since=later), 4, ())
    assert WrittenFiles((), later).changes([], 4, [str(tmp_path)])


@pytest.mark.parametrize(("data", "is_kept"), [(b"first\n", True), (b"\0\n", False)])
def test_a_short_log_is_kept_whole_after_it_is_closed_unless_it_is_no_text(tmp_path, data, is_kept):
    files, path, link = WrittenFiles((), 0), tmp_path / "a.log", tmp_path / "fd/2"
    append(path, data)
    link.parent.mkdir()
    link.symlink_to(path)
    files.changes([OpenFile(str(link), str(path), path.stat(), 0)], 0, ())
    append(path, b"last\n")
    files.changes([], 5, ())
    assert files.log_tails() == ({str(path): "first\nlast\n"} if is_kept else {})


def test_an_open_file_that_is_renamed_is_read_on_from_where_it_was(tmp_path):
    files = WrittenFiles((), 0)
    append(tmp_path / "log", b"one\n")
    files.changes(held(tmp_path / "log"), 4, ())
    (tmp_path / "log").rename(tmp_path / "log.1")
    append(tmp_path / "log.1", b"two\n")
    assert texts(files.changes(held(tmp_path / "log.1"), 4, ())) == [b"two\n"]


def test_in_a_shared_folder_a_file_may_be_emptied_and_is_the_commands_once_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr("ci_matrix.agent.guard.hidden_output._SHARED", {str(tmp_path)})
    files, log = WrittenFiles((), 0), tmp_path / "log"
    for text in (b"one\n", b""):
        log.write_bytes(text)
        assert files.changes([], 4, ()) == []
    append(log, b"two\n")
    assert texts(files.changes(held(log), 4, ())) == [b"two\n"]


def test_the_search_follows_no_link_out_of_a_folder(tmp_path):
    append(tmp_path / "elsewhere/log", b"one\n")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/link").symlink_to("../elsewhere/log")
    assert WrittenFiles((), 0).changes([], 99, [str(tmp_path / "work")]) == []


def test_the_search_is_bounded_and_takes_the_newest_folder_first(tmp_path, monkeypatch):
    monkeypatch.setattr("ci_matrix.agent.guard.hidden_output._SEARCHED", 3)
    for second, name in enumerate(["old", "new"]):
        append(tmp_path / name / "log", b"one\n")
        os.utime(tmp_path / name, (second, second))
    assert [change.new_name for change in WrittenFiles((), 0).changes([], 99, [str(tmp_path)])] == [
        str(tmp_path / "new/log")
    ]


def test_a_file_that_grows_and_cannot_be_read_is_counted(tmp_path):
    append(tmp_path / "log", b"one\n")
    file = held(tmp_path / "log")[0]._replace(path=str(tmp_path / "gone"))
    assert [change[2:4] for change in WrittenFiles((), 0).changes([file], 4, ())] == [(4, None)]


def test_no_file_is_left_open(tmp_path):
    append(tmp_path / "log", b"one\n")
    WrittenFiles((), 0).changes(held(tmp_path / "log"), 4, ())
    assert tmp_path / "log" not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]
