"""Decides whether a line of output says something new. The guard and the judge of saved logs both ask here.

A repeat is a line that came before but for a time, an elapsed count, an id or a resource reading. A number that
climbs toward a stated total is new, whatever words stand around it. This module is pure, and reads no clock.
"""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from ci_matrix.agent.guard import patterns
from ci_matrix.agent.guard.lines import Gist, Position, gist_of, is_monitor_header, shorten, table_fields

T = TypeVar("T")

_REMEMBERED = 10_000  # lines


class Recent(Generic[T]):
    """Holds a value for each of the keys that came last."""

    def __init__(self) -> None:
        self._values: OrderedDict[int, T] = OrderedDict()

    def get(self, key: object) -> T | None:
        return self._values.get(hash(key))

    def put(self, key: object, value: T) -> None:
        self._values[hash(key)] = value
        self._values.move_to_end(hash(key))
        if len(self._values) > _REMEMBERED:
            self._values.popitem(last=False)


class _Series(NamedTuple):
    value: float
    rises: int = 0  # in a row
    has_wobbled: bool = False  # it fell before it had climbed to its total


class Repeats:
    """Is given lines in the order in which they were written, without colours or line ends."""

    def __init__(self) -> None:
        self._novelties = 0  # gists that had never come before
        self._seen: Recent[int] = Recent()  # the count of novelties when each gist last came
        self._series: Recent[_Series] = Recent()
        self._open_tables: dict[object, int] = {}  # for each source, the columns of a header that has no row yet
        self._monitor_rows: Recent[tuple[bool, ...]] = Recent()  # by source and width, which columns hold numbers

    def is_new(self, line: str, source: object = None) -> bool:
        """`source` tells files apart, since a table's header speaks only for the rows below it."""
        line = shorten(line)
        if not line.strip() or self._is_monitor_row(line, source):
            return False
        if re.search(patterns.TEST_RESULTS, line):
            return True
        gist = gist_of(line)
        climbs = [self._climbs((gist.stem, index), position) for index, position in enumerate(gist.positions)]
        return self._is_unheard(gist) or any(climbs)

    def _is_unheard(self, gist: Gist) -> bool:
        before = self._seen.get(gist.text)
        self._novelties += before is None and not gist.is_notice
        self._seen.put(gist.text, self._novelties)
        # A known line is new once more after something new: the same phases, for the next model.
        return before is None or (before != self._novelties and not gist.is_notice)

    def _climbs(self, key: object, now: Position) -> bool:
        """One rise proves little, since bars that are stuck at different places also differ from line to line."""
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
        """A row has the shape of the one right below a header, since a job may ask `nvidia-smi` once and then go on."""
        shape = tuple(field[0] in "-0123456789" for field in table_fields(line))
        if is_monitor_header(line):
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
