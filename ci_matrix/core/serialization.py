"""Turns dataclasses into JSON's plain values and back. Reading trusts nothing: it keeps what fits the annotations."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import sys
from collections import abc
from datetime import datetime, timezone
from enum import Enum
from typing import Any, Callable, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")

TEXT_LIMIT = 4096
ITEM_LIMIT = 5000
_NUMBER_LIMIT = 2**63


def serialize(value: Any) -> Any:
    """Returns a dataclass as JSON's plain values. Fields that are None are left out."""
    if dataclasses.is_dataclass(value):
        fields = {key: serialize(item) for key, item in vars(value).items()}
        return {key: item for key, item in fields.items() if item is not None}
    if isinstance(value, dict):
        return {key: serialize(item) for key, item in itertools.islice(value.items(), ITEM_LIMIT)}
    if isinstance(value, (list, tuple)):
        return [serialize(item) for item in value[:ITEM_LIMIT]]
    if isinstance(value, datetime):
        return value.astimezone(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return value[:TEXT_LIMIT] if isinstance(value, str) else value


def deserialize(kind: type[T], plain: object) -> T:
    """Builds a dataclass from JSON's plain values.

    A field that does not fit its annotation takes its default. Raises ValueError if `plain` itself does not fit.
    """
    value: T = _reader(cast(Any, kind))(plain)
    return value


@functools.lru_cache(maxsize=None)
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Union:
        return functools.partial(_read_any_of, [_reader(option) for option in arguments])
    if origin in (list, tuple):
        read_item = _reader(arguments[0])
        return lambda plain: origin(_read_items(read_item, enumerate(_expect(list, plain))).values())
    if origin in (dict, abc.Mapping):
        read_value = _reader(arguments[1])
        return lambda plain: _read_items(read_value, ((_text(k), v) for k, v in _expect(dict, plain).items()))
    if dataclasses.is_dataclass(kind):
        readers = {item.name: _reader(_annotation(kind, item.type)) for item in dataclasses.fields(kind)}
        return functools.partial(_read_fields, kind, readers)
    if issubclass(kind, Enum):
        return lambda plain: kind(_expect(str, plain))
    scalars: dict[type, Callable[[Any], Any]] = {str: _text, int: _integer, float: _number, datetime: _time}
    return scalars.get(kind) or functools.partial(_expect, kind)


def _annotation(owner: Any, annotation: Any) -> Any:
    """Returns the type that an annotation names. Python 3.8 cannot evaluate a postponed `str | None` itself."""
    if not isinstance(annotation, str):
        return annotation
    names = {"bool": bool, "str": str, "int": int, "None": None, **vars(sys.modules[owner.__module__])}
    return Union[tuple(names[name] for name in annotation.split(" | "))]


def _read_any_of(readers: list[Callable[[Any], Any]], plain: object) -> Any:
    for read in readers:
        try:
            return read(plain)
        except ValueError:
            continue
    raise ValueError("none of the types fits")


def _read_items(read: Callable[[Any], Any], items: Any) -> dict[Any, Any]:
    kept = {}
    for key, plain in itertools.islice(items, ITEM_LIMIT):
        try:
            kept[key] = read(plain)
        except ValueError:
            continue
    return kept


def _read_fields(kind: Any, readers: dict[str, Callable[[Any], Any]], plain: object) -> Any:
    known = ((key, (readers[key], item)) for key, item in _expect(dict, plain).items() if key in readers)
    try:
        return kind(**_read_items(lambda pair: pair[0](pair[1]), known))
    except TypeError:
        raise ValueError("a required key is missing") from None


def _expect(kind: type[T], plain: object) -> T:
    if type(plain) is not kind:
        raise ValueError(f"expected {kind.__name__}")
    return plain


def _text(plain: object) -> str:
    # JSON can spell half a surrogate pair, which nothing can print or save.
    return _expect(str, plain)[:TEXT_LIMIT].encode(errors="replace").decode()


def _integer(plain: object) -> int:
    return _expect(int, _number(plain))


def _number(plain: Any) -> float:
    if type(plain) not in (int, float) or not abs(plain) < _NUMBER_LIMIT:
        raise ValueError("expected a finite number")
    number: float = plain
    return number


def _time(plain: object) -> datetime:
    moment = datetime.fromisoformat(_expect(str, plain).replace("Z", "+00:00"))
    if not moment.tzinfo or not 1970 < moment.year < 9000:  # so that arithmetic on it cannot overflow
        raise ValueError("expected a time with its zone")
    return moment.astimezone(timezone.utc)
