"""Decides whether output shows progress, and whether the tests have ended. This module is pure, and reads no clock.

`OutputReader` picks what to read of a flood, `Progress` joins that into lines, and `Repeats` says which lines are new,
from what `parse_line` leaves of each. The judge of saved logs asks `Repeats` too.
"""

from __future__ import annotations

import functools
import math
import re
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from ci_matrix.agent.guard import patterns
from ci_matrix.core.escape import strip_ansi
from ci_matrix.core.test_summaries import Counts, counts_in, is_result_line, is_session_start, summary_in

if TYPE_CHECKING:
    from ci_matrix.agent.guard.hidden_output import FileChange

_READ_WHOLE, _READ_WHOLE_IF_PRESSING = 1500, 6000  # bytes at a time
_END = 800  # bytes that are read of a flood
_SEARCHED_FOR_TESTS = 1 << 16
_TEST_EDGES = rb"test session starts| in \d+\.\d+s"
_FILES_READ = 16  # in each sample
_MOST_SHAPES = 150
_SHAPE_LENGTH = 60
_DIGITS = b"0123456789abcdef"

# What ends a line, or sends the cursor back to draw over it.
_BREAKS = r"(\r{0,8}\n|\r|\x08+|\x1b\[[0-9;]{0,12}[AFGH])"
_MOST_SOURCES = 1000

T = TypeVar("T")

_REMEMBERED = 10_000  # lines

_HEAD, _TAIL = 1500, 500  # of a longer line, only the ends are read
_BLANK = "~"
_MOST_POSITIONS = 8
_SCALES = {letter: 1000.0**power for power, letter in enumerate("kmgt", 1)}
# Letters from a private range of Unicode, so that no pattern takes the digits of a name for a time or an id.
_AS_NAME = {ord("0") + digit: 0xE000 + digit for digit in range(10)}


@dataclass
class TextSigns:
    """Holds what one piece of text showed."""

    is_progress: bool = False
    summary: str | None = None  # of the tests, if the text does not go on after it
    goes_on: bool = False  # it has more than the warnings that may follow a summary


class OutputReader:
    """Hands text from the screen and from files to `Progress`, at a cost that does not grow with a flood."""

    def __init__(self, pattern: re.Pattern[str] | None) -> None:
        self.progress = Progress(pattern)
        self._pattern = pattern

    def read(self, source: object, writes: Sequence[bytes], has_gap: bool, is_pressing: bool) -> TextSigns:
        """Returns what the writes of one source show. Of a flood only the end is read, unless it `is_pressing`."""
        size = sum(map(len, writes))
        if not has_gap and size <= (_READ_WHOLE_IF_PRESSING if is_pressing else _READ_WHOLE):
            return self.progress.read(source, map(_text, writes))
        is_flood = has_gap or size > _SEARCHED_FOR_TESTS
        if is_flood:
            self.progress.forget(source)
        else:
            self.progress.skip(source)
        data = b"".join(writes[-200:] if is_flood and not is_pressing else writes)
        if is_pressing and self._pattern and self._pattern.search(_text(data).replace("\r", "\n")):
            return TextSigns(is_progress=True, goes_on=True)
        end = _last_whole_lines(data)
        lines = data[: -len(end)].replace(b"\r", b"\n").split(b"\n") if is_pressing or not is_flood else []
        edges = [] if is_flood else [line for line in lines if re.search(_TEST_EDGES, line)]
        sampled = [line for line in _one_of_each_shape(lines[1:-1]) if line not in edges] if is_pressing else []
        signs = self.progress.read(source, [_text(b"\n".join([*edges[-_MOST_SHAPES:], *sampled, end]))])
        signs.goes_on = True
        return signs

    def read_files(
        self, changes: Sequence[FileChange], now: float, is_pressing: bool
    ) -> Iterator[tuple[FileChange, TextSigns | None]]:
        """Yields each change with what its text shows, or with None for a binary file and for a file of a new name.

        Of many files, a few are read, in turn. Once one has shown progress, no flood is worth reading.
        """
        has_progress = False
        for index, change in enumerate(sorted(changes, key=lambda change: hash((change.key, now)))):
            has_gap = change.size > len(change.text or b"")
            is_skipped = index >= _FILES_READ or (has_gap and has_progress)
            if change.is_rewritten or is_skipped:
                self.progress.forget(change.key)
            if change.text is None or (change.new_name and self.progress.is_new_name(change.new_name)):
                yield change, None
            if change.text is not None and not is_skipped:
                signs = self.read(change.key, [change.text], has_gap, is_pressing)
                has_progress |= signs.is_progress
                yield change, signs


def _last_whole_lines(data: bytes) -> bytes:
    """Returns the end of the data, from the start of a line if one starts there."""
    _, newline, end = data[-_END:].replace(b"\r", b"\n").partition(b"\n")
    return data[-len(end) :] if newline and end.strip() else data[-_END:]


def _one_of_each_shape(lines: Sequence[bytes]) -> list[bytes]:
    """Returns the last line of each of the rarest shapes, so that a step counter does not drown among like warnings."""
    by_shape: dict[bytes, list[bytes]] = {}
    for line in lines:
        by_shape.setdefault(line[: 2 * _SHAPE_LENGTH].translate(None, _DIGITS)[:_SHAPE_LENGTH], []).append(line)
    return [alike[-1] for alike in sorted(by_shape.values(), key=len)[:_MOST_SHAPES]]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


# Writes to lines


@dataclass
class _Source:
    """Holds where the reading of one stream or file stands."""

    open_line: str = ""  # its end, which no newline has closed yet
    is_redrawn: bool = False
    sessions: int = 0  # runs of tests that have begun there, and not ended
    summary: str | None = None  # if that was its last line


class Progress:
    """Joins writes into lines, and tells whether they show progress and whether the tests have ended.

    With a `pattern`, only what matches it is progress.
    """

    def __init__(self, pattern: re.Pattern[str] | None = None) -> None:
        self._pattern = pattern
        self._repeats, self._names = Repeats(), Repeats()
        self._sources: dict[object, _Source] = {}
        self._beginnings: RecentMap[bool] = RecentMap()
        self._last_lines: deque[str] = deque(maxlen=50)
        self._is_in_epilogue = False
        self.counts: dict[object, Counts] = {}  # of the tests in all the summaries so far, by their source

    @property
    def are_tests_running(self) -> bool:
        """Says whether more runs have begun than ended, so that a summary was an inner run's, or one shard's."""
        return any(source.sessions for source in self._sources.values())

    def read(self, key: object, writes: Iterable[str]) -> TextSigns:
        """Reads what one source wrote since the last call. Writes stay apart, since a test's mark is one of its own."""
        source = self._sources[key] = self._sources.pop(key, _Source())
        if len(self._sources) > _MOST_SOURCES:
            del self._sources[next(iter(self._sources))]
        signs, was_open, added = TextSigns(), bool(source.open_line), ""
        for write in writes:
            *closed, rest = re.split(_BREAKS, write)
            for text, ending in zip(closed[::2], closed[1::2]):
                source.is_redrawn |= "\n" not in ending
                self._close_line(key, shorten(strip_ansi(source.open_line + text)), signs)
                source.open_line, source.is_redrawn, was_open, added = "", "\n" not in ending, False, ""
            rest = strip_ansi(rest)
            source.open_line, added = shorten(source.open_line + rest), shorten(added + rest)
        if added.strip():
            is_new = self._has_grown(source, added) if was_open else self._has_begun(source)
            self._note(signs, source.open_line, is_new, beyond=len(source.open_line) - len(added))
        return signs

    def is_new_name(self, path: str) -> bool:
        """Says whether a new file's name alone shows progress, as `case-17.done` does, and `beat-10:42:07` does not."""
        return self._names.is_new(path)

    def skip(self, key: object) -> None:
        """Forgets the open line of a source, since what followed it went unread."""
        if key in self._sources:
            self._sources[key] = _Source(sessions=self._sources[key].sessions)

    def forget(self, key: object) -> None:
        """Forgets all of a source, which starts again, or of which so much went unread that tests may have ended."""
        self._sources.pop(key, None)

    def _close_line(self, key: object, line: str, signs: TextSigns) -> None:
        """Judges a whole line, and notes whether it begins or ends a run of tests."""
        if not line.strip():
            return
        source = self._sources[key]
        self._last_lines.append(_without_numbers(line))
        if is_session_start(line):
            source.sessions += 1
        summary = summary_in(line)
        if summary:
            source.sessions = max(source.sessions - 1, 0)
        elif source.summary and is_result_line(line):
            summary = f"{source.summary}: {line}"
        counts = counts_in(summary) if summary else None
        if counts:
            self.counts[key] = counts + self.counts.get(key, Counts())
        is_row = not source.is_redrawn and re.fullmatch(patterns.FULL_ROW_OF_MARKS, line)
        self._note(signs, line, bool(summary or is_row) or self._repeats.is_new(line, key))
        source.summary = summary
        signs.summary = summary or signs.summary

    def _has_begun(self, source: _Source) -> bool:
        """Says whether a line that has just begun is new. It may be cut anywhere, so its numbers are not judged yet."""
        text = source.open_line
        if not source.is_redrawn and re.fullmatch(patterns.FIRST_MARKS, text):
            return True
        shape, start = _without_numbers(parse_line(text).text), _without_numbers(text).rstrip("~.,: ")
        is_known = self._beginnings.get(shape)
        self._beginnings.put(shape, True)
        return not is_known and not any(line.startswith(start) for line in self._last_lines)

    def _has_grown(self, source: _Source, added: str) -> bool:
        """Says whether an open line has gained something new. Any marks are, except dots after a notice of waiting."""
        if source.is_redrawn:
            return self._repeats.is_new(source.open_line)
        if re.search(r"\d", added):
            return self._repeats.is_new(added)
        return bool(added.strip(". ")) or not _is_wait(source.open_line)

    def _note(self, signs: TextSigns, line: str, is_new: bool, beyond: int = -1) -> None:
        """Adds one line to `signs`. The user's pattern counts only where its match ends past the offset `beyond`."""
        if self._pattern:
            signs.is_progress |= any(found.end() > beyond for found in self._pattern.finditer(line))
        else:
            signs.is_progress |= is_new
        self._is_in_epilogue = bool(re.search(patterns.EPILOGUES, line) or (self._is_in_epilogue and line[0].isspace()))
        if not self._is_in_epilogue:
            signs.summary, signs.goes_on = None, True


# New lines and repeats


class Repeats:
    """Decides whether a line says something new. It is given lines in order, without colours or line ends.

    A repeat is a line that came before but for a time, an elapsed count, an id or a resource reading. A number that
    climbs toward a stated total is new, whatever words stand around it.
    """

    def __init__(self) -> None:
        self._novelties = 0  # texts that had never come before
        self._seen: RecentMap[int] = RecentMap()  # the count of novelties when each text last came
        self._series: RecentMap[_Series] = RecentMap()
        self._open_tables: dict[object, int] = {}  # for each source, the columns of a header that has no row yet
        self._monitor_rows: RecentMap[tuple[bool, ...]] = RecentMap()  # by source and width, which columns hold numbers

    def is_new(self, line: str, source: object = None) -> bool:
        """Says whether the line is new. `source` tells files apart, since a table's header speaks only for its own."""
        line = shorten(line)
        if not line.strip() or self._is_monitor_row(line, source):
            return False
        if re.search(patterns.TEST_RESULTS, line):
            return True
        parsed = parse_line(line)
        climbs = [self._climbs((parsed.stem, index), position) for index, position in enumerate(parsed.positions)]
        return self._is_unseen(parsed) or any(climbs)

    def _is_unseen(self, parsed: ParsedLine) -> bool:
        """Says whether the line's text is new, or has last come before something that was."""
        before = self._seen.get(parsed.text)
        self._novelties += before is None and not parsed.is_notice
        self._seen.put(parsed.text, self._novelties)
        # A known line is new once more after something new: the same phases, for the next model.
        return before is None or (before != self._novelties and not parsed.is_notice)

    def _climbs(self, key: object, now: Position) -> bool:
        """Says whether a number keeps rising. One rise proves little: bars stuck at different places also differ."""
        before = self._series.get(key) or _Series(now.value)
        if now.value <= before.value:
            is_next_round = before.rises >= 2 and before.value >= 0.9 * now.total and now.value <= now.total / 4
            fallen = _Series(now.value, 0, before.has_wobbled or not is_next_round)
            self._series.put(key, before if now.value == before.value else fallen)
            return False
        self._series.put(key, _Series(now.value, before.rises + 1, before.has_wobbled))
        if now.is_reading:
            return not before.has_wobbled
        return before.rises >= 1 or now.value == now.total

    def _is_monitor_row(self, line: str, source: object) -> bool:
        """Says whether a line is a row of a monitor's table.

        It must have the shape of the row right below the header, since a job may ask `nvidia-smi` once and go on.
        """
        shape = tuple(field[0] in "-0123456789" for field in _table_fields(line))
        if _is_monitor_header(line):
            self._open_tables[source] = len(shape)
            return False
        if not any(shape):  # a header's second line gives the units
            return False
        is_row = 2 * sum(shape) >= len(shape) and not re.search(patterns.STATED_PROGRESS, line)
        if self._open_tables.pop(source, None) == len(shape) and is_row:
            self._monitor_rows.put((source, len(shape)), shape)
        first = self._monitor_rows.get((source, len(shape)))
        # In a wide table a few columns hold either, as a user or a priority does in top's.
        return is_row and first is not None and 4 * sum(a != b for a, b in zip(first, shape)) < len(shape)


class _Series(NamedTuple):
    """Holds the history of one number that may be climbing."""

    value: float
    rises: int = 0  # in a row
    has_wobbled: bool = False  # it fell before it had climbed to its total


class RecentMap(Generic[T]):
    """Holds a value for each of the 10,000 keys that came last. It keeps only the keys' hashes."""

    def __init__(self) -> None:
        self._values: OrderedDict[int, T] = OrderedDict()

    def get(self, key: object) -> T | None:
        return self._values.get(hash(key))

    def put(self, key: object, value: T) -> None:
        self._values[hash(key)] = value
        self._values.move_to_end(hash(key))
        if len(self._values) > _REMEMBERED:
            self._values.popitem(last=False)


# One line


class Position(NamedTuple):
    """Holds a number that may be on its way to a total, which is infinite where the line states none."""

    value: float
    total: float = math.inf
    is_reading: bool = False  # it stands among resource readings, so it counts only while it has never fallen


class ParsedLine(NamedTuple):
    """Holds what a line says without its times, ids and readings, and the numbers in it that may climb."""

    text: str  # two lines with the same text say the same
    stem: str  # the same for all the lines in which a position is to be followed
    positions: list[Position]
    is_notice: bool  # it tells of waiting or of resources


@functools.lru_cache(maxsize=256)  # a program that waits prints the same few lines
def parse_line(line: str) -> ParsedLine:
    """Takes a line apart. A number is part of what it says unless its form, or the name beside it, shows otherwise."""
    waits = _is_wait(line)
    text, monitors = re.subn(patterns.MONITOR_OUTPUT, lambda output: _without_numbers(output.group()), line)
    text = re.sub(patterns.SPINNERS, "", text)
    text = re.sub(patterns.CASE_NAMES, lambda name: name.group().translate(_AS_NAME), text)
    text = re.sub(patterns.CLOCKS, _BLANK, text)
    if not waits and re.search(patterns.PASSES, text) and not re.search(patterns.COUNTS, text):
        return ParsedLine(_tidy(text), "", [], False)
    text = re.sub(patterns.IDS, _BLANK, text)
    positions: list[Position] = []
    bare = _without_readings(text, positions)
    is_notice = waits or bool(monitors) or bare != text
    counts = list(re.finditer(patterns.COUNTS, bare))[:_MOST_POSITIONS]
    positions += [_position(count) for count in counts]
    if counts:  # beside a position, only the position tells: the rate of a stuck bar goes on falling
        bare = re.sub(patterns.RATES, _BLANK, bare)
    if waits or not re.search(patterns.TIMINGS, bare):
        bare = re.sub(patterns.DURATIONS, _BLANK, bare)
    bare = re.sub(patterns.ATTEMPTS, _BLANK, bare)
    if waits:
        bare = re.sub(patterns.WAIT_COUNTS, _BLANK, bare)
    # A loss beside a position changes from line to line, and a device's number does not. A new bar has `?`.
    stem = re.sub(r"\d+\.\d+|\?", _BLANK, re.sub(patterns.COUNTS, _BLANK, re.sub(patterns.BARS, "", bare)))
    return ParsedLine(_tidy(bare), _tidy(stem), positions, is_notice and not counts)


def _without_readings(text: str, positions: list[Position]) -> str:
    """Returns the text without resource readings, and adds to `positions` those that may be a share of the work."""
    is_monitor = bool(re.search(patterns.MONITOR_UNITS, text))
    if not is_monitor and not re.search(patterns.RESOURCES, text):
        return text

    def blank(reading: re.Match[str]) -> str:
        label = re.search(patterns.LABEL, text[max(reading.start() - 40, 0) : reading.start()])
        is_named = is_monitor or bool(label and re.search(patterns.RESOURCES, label.group()))
        is_share = reading["unit"] == "%"
        if is_share and label and not is_named and not re.match(patterns.NAMED_AFTER, text[reading.end() :]):
            return reading.group()  # a result, such as an accuracy
        if (is_share or reading["total"] or not is_named) and len(positions) < _MOST_POSITIONS:
            positions.append(_position(reading)._replace(is_reading=True))
        return _BLANK

    return re.sub(patterns.NAMED_READINGS, _BLANK, re.sub(patterns.READINGS, blank, text))


def _position(found: re.Match[str]) -> Position:
    parts = found.groupdict()

    def number(digits: str, unit: str | None) -> float:
        return float(digits.replace(",", "")) * _SCALES.get((unit or " ")[0].lower(), 1)

    unit = parts["unit"]
    value = number(parts["value"], parts.get("own_unit") or unit)
    if parts["total"]:
        return Position(value, number(parts["total"], unit))
    return Position(value, 100 if unit == "%" else math.inf)


def _tidy(text: str) -> str:
    """Evens out spaces and blanked numbers, since columns shift as their numbers widen, and `59s` becomes `1m 0s`."""
    return re.sub(r" ?~[ ~]*", _BLANK, " ".join(text.split()))


def shorten(line: str) -> str:
    """Returns a line, or its two ends if it is long."""
    return line if len(line) <= _HEAD + _TAIL else line[:_HEAD] + line[-_TAIL:]


def _without_numbers(line: str) -> str:
    return re.sub(r"\d+(?:[.,]\d+)*", _BLANK, line)


def _is_wait(line: str) -> bool:
    """Says whether a line tells of waiting, or is a server's record of a poll."""
    return bool(re.search(patterns.WAITS, line) or re.search(patterns.POLLS, line))


def _table_fields(line: str) -> list[str]:
    return line.replace(" [", "[").replace(",", " ").replace("|", " ").lstrip("# ").split()


def _is_monitor_header(line: str) -> bool:
    """Says whether a line heads a known monitor's table, or one whose columns are all times, devices and resources."""
    if re.search(patterns.MONITOR_HEADERS, line):
        return True
    names = [] if re.search(r"\d", line) else _table_fields(line)
    resources = [name for name in names if re.search(patterns.RESOURCES, name)]
    others = [name for name in names if name not in resources and not re.match(patterns.INDEX_COLUMNS, name)]
    return len(names) > 1 and bool(resources) and not others
