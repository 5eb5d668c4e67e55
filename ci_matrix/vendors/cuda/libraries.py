"""Reads what a shared library says of itself: which CUDA it links to, and which GPUs it has code for.

It reads a few headers of the ELF file, and loads nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple

from ci_matrix.vendors.model import Software

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_DYNAMIC_SECTION, _NEEDED = 6, 1
_MOST_DYNAMIC_ENTRIES = 1000
_CUDA_LIBRARY = re.compile(rb"lib(?:cudart|nvrtc)(?:-\w+)?\.so\.(1\d)(?!\d)")

# The section .nv_fatbin holds a container for each source file, and in that an entry for each architecture.
_CONTAINER, _ENTRY = struct.Struct("<IHHQ"), struct.Struct("<H2xIQ12xI8xQ")
_CONTAINER_MAGIC = 0xBA55ED50
_PREFIXES = {1: "compute", 2: "sm"}  # by an entry's kind: PTX, or compiled code
_THIS_ARCHITECTURE_ONLY = 0x100000
_MOST_CONTAINERS, _MOST_ENTRIES = 2000, 200


class _Section(NamedTuple):
    name: int  # its place among the sections' names
    kind: int
    offset: int
    size: int
    link: int  # for the dynamic section, the number of the section that holds its texts


def read_library(path: Path, containers: int | None = None) -> Software | None:
    """Returns a library's major version of CUDA and its device code, or None if it has neither or cannot be read.

    `containers` says how many tell all, for a library whose source files are compiled alike.
    """
    with contextlib.suppress(OSError, ValueError, IndexError, OverflowError, struct.error), path.open("rb") as file:
        sections = _sections(file)
        majors = (_CUDA_LIBRARY.match(name) for name in _needed(file, sections))
        major = next((match[1].decode() for match in majors if match), None)
        fatbin = next((section for name, section in sections if name == b".nv_fatbin"), None)
        code = _device_code(file, fatbin, containers) if fatbin else None
        return Software("cuda", major, code=code) if major or code else None
    return None


def _unpack(file: BinaryIO, offset: int, layout: struct.Struct | str) -> tuple[Any, ...]:
    layout = struct.Struct(layout) if isinstance(layout, str) else layout
    file.seek(offset)
    return layout.unpack(file.read(layout.size))


def _text(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.read(200).partition(b"\0")[0]


def _sections(file: BinaryIO) -> list[tuple[bytes, _Section]]:
    """Returns each section after its name."""
    mark, table, entry_size, count, names = _unpack(file, 0, "<6s34xQ10xHHH")
    if mark != _ELF_64_LITTLE_ENDIAN:
        raise ValueError("not a 64-bit ELF file")
    sections = [_Section(*_unpack(file, table + number * entry_size, "<II16xQQI")) for number in range(count)]
    return [(_text(file, sections[names].offset + section.name), section) for section in sections]


def _needed(file: BinaryIO, sections: list[tuple[bytes, _Section]]) -> Iterator[bytes]:
    """Yields the names of the libraries that it links to."""
    for dynamic in (section for _, section in sections if section.kind == _DYNAMIC_SECTION):
        for offset in range(dynamic.offset, dynamic.offset + dynamic.size, 16)[:_MOST_DYNAMIC_ENTRIES]:
            tag, place = _unpack(file, offset, "<qQ")
            if tag == _NEEDED:
                yield _text(file, sections[dynamic.link][1].offset + place)


def _device_code(file: BinaryIO, fatbin: _Section, containers: int | None) -> tuple[str, ...] | None:
    """Returns nvcc's names for the code, such as `sm_90a` and `compute_90`. A list that is not whole gives None."""
    code: set[str] = set()
    offset, end = fatbin.offset, fatbin.offset + fatbin.size
    for read in itertools.count():
        if read == containers or offset + _CONTAINER.size > end:
            break
        magic, _, header_size, size = _unpack(file, offset, _CONTAINER)
        if magic != _CONTAINER_MAGIC or read == _MOST_CONTAINERS:
            return None
        code.update(_entries(file, offset + header_size, offset + header_size + size))
        offset += header_size + size
        offset += -(offset - fatbin.offset) % 8
    return tuple(sorted(code)) or None


def _entries(file: BinaryIO, offset: int, end: int) -> Iterator[str]:
    for _ in range(_MOST_ENTRIES):
        if offset >= end:
            return
        kind, header_size, size, architecture, flags = _unpack(file, offset, _ENTRY)
        if kind in _PREFIXES:
            yield f"{_PREFIXES[kind]}_{architecture}{'a' if flags & _THIS_ARCHITECTURE_ONLY else ''}"
        offset += header_size + size
    raise ValueError("a container has no end")
