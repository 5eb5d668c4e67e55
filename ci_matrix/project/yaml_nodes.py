"""Parses YAML into a graph of nodes that know their file, line and text as typed.

Loaded values will not do: PyYAML reads `on` as True and `1.20` as 1.2, and forgets lines. The graph is built
from libyaml's events, so that nesting and aliases are refused before anything recurses over them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NoReturn

import yaml

from ci_matrix.core.errors import BadInputError, Problem
from ci_matrix.core.files import read_text
from ci_matrix.core.findings import Finding, Verdict

MAX_BYTES = 2_000_000
MAX_DEPTH = 64
MAX_EXPANDED = 8_000_000  # characters, with every alias written out

_TOO_DEEP = f"nesting is deeper than the limit of {MAX_DEPTH}"
_NODE_OVERHEAD = 8  # so that a bomb of empty values has a size too
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_NO_ENTRIES: Mapping[str, tuple[Node, Node]] = MappingProxyType({})
_ENDS = (yaml.SequenceEndEvent, yaml.MappingEndEvent)
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True, slots=True)
class Source:
    """A file's text, and the name by which messages call it."""

    name: str
    text: str


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A scalar, list or map. Asking for the wrong shape gives nothing, so unchecked files are safe to walk."""

    source: Source
    shape: Literal["scalar", "list", "map"]
    line: int
    column: int
    start: int
    end: int
    gap: int  # where the token before this node ends; comments lie between there and `start`
    style: str  # "" (plain or block), a quote, "|", ">" or "flow"
    text: str | None  # a scalar as typed; None for null
    items: Sequence[Node]
    entries: Mapping[str, tuple[Node, Node]]  # key text to key and value, with merge keys resolved
    portable: bool  # its source text means the same elsewhere: no anchor or alias lies within
    origin: Node | None = None  # for an alias, the node that it names
    in_flow: bool = False  # it stands between brackets or braces
    opens_item: bool = False  # it is the first key after a list's dash

    def get(self, *path: str) -> Node | None:
        """Returns the value at a path of keys, or None where one of them is missing."""
        node = self
        for key in path:
            if key not in node.entries:
                return None
            node = node.entries[key][1]
        return node

    def text_at(self, *path: str) -> str | None:
        node = self.get(*path)
        return node.text if node else None

    def items_at(self, *path: str) -> Sequence[Node]:
        node = self.get(*path)
        return node.items if node else ()

    def entries_at(self, *path: str) -> Mapping[str, tuple[Node, Node]]:
        node = self.get(*path)
        return node.entries if node else _NO_ENTRIES

    def values_at(self, *path: str) -> dict[str, Node]:
        return {name: value for name, (_, value) in self.entries_at(*path).items()}

    def key(self, name: str) -> Node:
        """Returns the node of a key that this map has."""
        return self.entries[name][0]

    def texts(self) -> list[str]:
        """Returns the text of a scalar, or the texts in a list of scalars."""
        return [node.text for node in (self, *self.items) if node.text is not None]

    @property
    def is_null(self) -> bool:
        return self.shape == "scalar" and self.text is None

    def plain(self) -> Any:
        """Returns the value as dicts, lists, text and None."""
        if self.shape == "map":
            return {name: value.plain() for name, (_, value) in self.entries.items()}
        return [item.plain() for item in self.items] if self.shape == "list" else self.text

    def children(self) -> Sequence[Node]:
        """Returns a list's items, or a map's keys and values, in order."""
        return self.items or [node for pair in self.entries.values() for node in pair]

    def walk(self) -> Iterator[Node]:
        """Yields this node and all below it, keys included, in order."""
        yield self
        for child in self.children():
            yield from child.walk()

    def problem(self, cause: str, fix: str) -> Problem:
        return Problem(cause, fix, self.source.name, self.line)

    def problem_from(self, error: Exception) -> Problem:
        return Problem.from_error(error, self.source.name, self.line)

    def finding(self, rule: str, verdict: Verdict, message: str, fix: str) -> Finding:
        return Finding.of(rule, verdict, message, fix, file=self.source.name, line=self.line)


def read_yaml(path: Path, name: str, problems: list[Problem] | None = None) -> Node:
    """Reads and parses a file, which messages call `name`."""
    return parse_yaml(read_text(path, MAX_BYTES, name), name, problems)


def parse_yaml(text: str, name: str, problems: list[Problem] | None = None) -> Node:
    """Returns the root node, which is null for an empty text. Duplicate keys go to `problems`, or else are raised."""
    composer = _Composer(Source(name, text))
    try:
        root = composer.document()
    except yaml.YAMLError as error:
        raise BadInputError(_syntax_problem(error, composer.source)) from None
    if problems is not None:
        problems += composer.duplicates
    elif composer.duplicates:
        raise BadInputError(*composer.duplicates)
    return root


class _Composer:
    """Builds the nodes from the parser's events, within the limits on nesting and on what aliases expand to."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.duplicates: list[Problem] = []
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # with the node's size and height
        self._size = 0
        self._deepest = 0
        self._last_end = 0

    def document(self) -> Node:
        self._next: Any = _Loader(self.source.text).get_event
        self._next()  # the stream's start
        if isinstance(self._next(), yaml.StreamEndEvent):
            return Node(self.source, "scalar", 1, 0, 0, 0, 0, "", None, (), _NO_ENTRIES, True)
        root = self._compose(self._next(), 1)
        self._next()  # the document's end
        while isinstance(event := self._next(), yaml.DocumentStartEvent):
            if not self._compose(self._next(), 1).is_null:
                self._refuse(event, "a second YAML document starts here", "keep one document in a file")
            self._next()
        return root

    def _compose(self, event: Any, depth: int) -> Node:
        if event.anchor is None:
            return self._content(event, depth)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        size_before, deepest_before, self._deepest = self._size, self._deepest, depth
        node = self._content(event, depth)
        node.portable = False
        self._anchors[event.anchor] = (node, self._size - size_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _content(self, event: Any, depth: int) -> Node:
        mark, end = event.start_mark, event.end_mark.index
        node = Node(
            self.source, "scalar", mark.line + 1, mark.column, mark.index, end,
            self._last_end, "", None, (), _NO_ENTRIES, True,
        )  # fmt: skip
        if type(event) is not yaml.ScalarEvent:
            self._descend(event, depth)
            self._fill_collection(node, event, depth)
            return node
        node.style = event.style or ""
        if node.style or event.value not in _NULLS:
            node.text = event.value
        if node.style in ("|", ">"):
            self._trim_block_scalar(node)
        self._size += len(event.value) + _NODE_OVERHEAD
        self._last_end = node.end
        return node

    def _trim_block_scalar(self, node: Node) -> None:
        """Ends a block scalar before its blank lines, which belong to what follows unless the value holds them."""
        typed = self.source.text[node.start : node.end]
        kept = typed.rstrip(" \n")
        line_end = typed.find("\n", len(kept))
        node.end = node.start + (line_end if line_end >= 0 else len(typed))
        value = node.text or ""
        # Cut there and followed by one line break, is it still the same value?
        last_line = value.removesuffix("\n").rpartition("\n")[2]
        node.portable = line_end >= 0 and bool(last_line.strip()) and "+" not in typed[:3]

    def _fill_collection(self, node: Node, event: Any, depth: int) -> None:
        if event.flow_style:
            node.style, self._last_end = "flow", node.end
        children = []
        child: Any
        while type(child := self._next()) not in _ENDS:
            children.append(self._compose(child, depth + 1))
        if event.flow_style:
            self._last_end = child.end_mark.index
            for each in children:
                each.in_flow = True
        node.end = self._last_end
        node.portable = all(child.portable for child in children)
        self._size += _NODE_OVERHEAD
        if isinstance(event, yaml.SequenceStartEvent):
            node.shape, node.items = "list", children
            for item in children:
                if item.entries and not item.style and not item.origin:
                    first = next(iter(item.entries.values()))[0]
                    first.opens_item = first.opens_item or first.start >= item.start
        else:
            node.shape, node.entries = "map", self._entries(children)

    def _entries(self, children: list[Node]) -> dict[str, tuple[Node, Node]]:
        entries: dict[str, tuple[Node, Node]] = {}
        written: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if key.shape != "scalar":
                raise BadInputError(key.problem("a key here is not text", "quote a value that holds { or ["))
            name = key.text or ""
            if name == "<<" and not key.style:
                for merged in value.items or [value]:
                    if merged.shape != "map":
                        raise BadInputError(key.problem("only a map can be merged", "write <<: *NAME"))
                    entries |= {k: pair for k, pair in merged.entries.items() if k not in entries}
            elif name in written:
                cause = f"duplicate key {name!r}, first set on line {written[name].line}"
                self.duplicates.append(key.problem(cause, "remove one of the two"))
            else:
                written[name], entries[name] = key, (key, value)
        return entries

    def _alias(self, event: Any, depth: int) -> Node:
        if event.anchor not in self._anchors:
            fix = f"define &{event.anchor} above it, or quote a value that starts with *"
            self._refuse(event, f"the alias *{event.anchor} names no finished anchor", fix)
        origin, size, height = self._anchors[event.anchor]
        self._descend(event, depth + height)
        self._size += size
        if self._size > MAX_EXPANDED:
            cause = f"aliases expand past the limit of {MAX_EXPANDED:,} characters"
            self._refuse(event, cause, "use fewer aliases within aliases")
        alias = copy(origin)
        alias.origin, alias.gap, alias.in_flow = origin, self._last_end, False
        alias.start, alias.end = event.start_mark.index, event.end_mark.index
        self._last_end = alias.end
        return alias

    def _descend(self, event: Any, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._refuse(event, _TOO_DEEP, "flatten it")

    def _refuse(self, event: Any, cause: str, fix: str) -> NoReturn:
        raise BadInputError(Problem(cause, fix, self.source.name, event.start_mark.line + 1))


def _syntax_problem(error: yaml.YAMLError, source: Source) -> Problem:
    """Turns the parser's error into a problem at the line that the user has to change."""
    if isinstance(error, yaml.reader.ReaderError):
        line = source.text.count("\n", 0, source.text.find(chr(error.character))) + 1
        cause = f"YAML does not allow the character U+{error.character:04X}"
        return Problem(cause, "remove it, and save the file as UTF-8", source.name, line)
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark
    if "nesting depth" in str(error.problem):  # a newer libyaml scans ahead, and notices first
        return Problem(_TOO_DEEP, "flatten it", source.name, error.problem_mark.line + 1)
    lines = source.text.rstrip("\n").split("\n")
    mark = error.problem_mark
    if error.context_mark and (mark.line >= len(lines) or "simple key" in str(error.context)):
        mark = error.context_mark  # noticed only later: point at where it began
    number = min(mark.line + 1, len(lines))
    # The parser may stumble only on the next line with content. Further back, it could be a script's own text.
    filled = [(n, text) for n, text in enumerate(lines[:number], 1) if text.strip()[:1] not in ("", "#")]
    for earlier, text in filled[-2:]:
        if re.match(r" *(?:- +)?(?:[\w-]+:|-)\xa0", text):
            cause = "not valid YAML: a no-break space follows the ':' or '-', as in text copied from a web page"
            return Problem(cause, "type a plain space", source.name, earlier)
    cause = f"not valid YAML: {error.problem} {error.context or ''}".rstrip()
    return Problem(cause, _syntax_fix(lines[number - 1]), source.name, number)


def _syntax_fix(line: str) -> str:
    indentation = line[: len(line) - len(line.lstrip())]
    if indentation.strip(" "):
        return "indent with plain spaces, not tabs or no-break spaces"
    if line.startswith("```"):
        return "remove the Markdown fence that was copied with the text"
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "finish the merge that left this marker"
    return "check the indentation, brackets and quotes here, and quote a value that holds ': ' or starts with a sign"
