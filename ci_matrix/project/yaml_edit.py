"""Edits a user's YAML file by splicing text in at node positions, so that its comments, order and layout stay."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_matrix.core.files import read_bytes
from ci_matrix.project.yaml_nodes import MAX_BYTES, Node

# Text that YAML 1.1 and 1.2 both read as the same text without quotes.
_PLAIN = re.compile(r"(?:[A-Za-z_$/]|\.[/a-z]|--|[0-9]+[smh]|[0-9]+\.[0-9]+\.)[ -~]*(?<![ :])")
_KEYWORDS = frozenset(("y", "n", "yes", "no", "on", "off", "true", "false", "null", ".inf", ".nan", "---"))
_FLOW_SIGNS = re.compile(r"[,\[\]{}?]")
_UNQUOTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_PROPERTIES = re.compile(r"(?:[&!]\S*\s+)*")
_COMMENT_AFTER = re.compile(r"[ \t]*[,:]?(?:[ \t]*&\S+)?(?:[ \t]*[\[{])?[ \t]+(#.*)")


@dataclass(frozen=True, order=True)
class Splice:
    """A text to put in the place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


def scalar(text: str, *, in_flow: bool = False, like: Node | None = None) -> str:
    """Returns `text` as a YAML string on one line, quoted only where it must be, or where the node `like` is."""
    if like and like.style in ("'", '"') and not set(text) & set("'\"\\"):
        return f"{like.style}{text}{like.style}"
    if (
        _PLAIN.fullmatch(text)
        and text.lower() not in _KEYWORDS
        and ": " not in text
        and " #" not in text
        and not (in_flow and _FLOW_SIGNS.search(text))
    ):
        return text
    if '"' in text and text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return _UNQUOTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))


def flow_list(texts: Iterable[str]) -> str:
    """Returns the texts as a YAML list on one line."""
    return f"[{', '.join(scalar(text, in_flow=True) for text in texts)}]"


def content_start(node: Node) -> int:
    """Returns the position at which a node starts, after its anchor or tag."""
    properties = _PROPERTIES.match(node.source.text, node.start, node.end)
    return properties.end() if properties else node.start


def line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def comment_after(node: Node) -> str:
    """Returns the comment that ends the line on which `node` ends, if nothing else lies between."""
    match = _COMMENT_AFTER.match(node.source.text, node.end)
    return match[1] if match else ""


def replace_value(node: Node, value: str) -> Splice:
    """Returns the splice that puts `value`, which is YAML text, in the place of a node. An anchor on it stays."""
    if node.start == node.end:
        return Splice(node.start, node.end, f" {value}")
    return Splice(content_start(node), node.end, value)


def set_values(mapping: Node, values: Mapping[str, str]) -> list[Splice]:
    """Returns the splices that set keys of a map, or of an empty file, to YAML text. New keys go last."""
    splices, added = [], []
    for name, value in values.items():
        key, old = mapping.entries.get(name, (None, None))
        if key and old and is_written_in(mapping, key):
            splices.append(replace_value(old, value))
        else:
            added.append(f"{scalar(name)}: {value}")
    return splices + ([_append(mapping, added)] if added else [])


def append_items(sequence: Node, texts: Iterable[str]) -> Splice:
    """Returns the splice that adds texts to a list that has items, in the list's own style."""
    last = sequence.items[-1]
    if sequence.style == "flow":
        return Splice(last.end, last.end, "".join(f", {scalar(text, in_flow=True)}" for text in texts))
    source = sequence.source.text
    lead, end = source[source.rfind("\n", 0, last.start) + 1 : last.start], line_end(source, last.end)
    return Splice(end, end, "".join(f"\n{lead}{scalar(text)}" for text in texts))


def is_written_in(mapping: Node, key: Node) -> bool:
    """Says whether a key stands in the map's own text, unlike one that `<<` merges in from elsewhere."""
    return mapping.start <= key.start < mapping.end


def _append(mapping: Node, lines: list[str]) -> Splice:
    text = mapping.source.text
    own = [pair for pair in mapping.entries.values() if is_written_in(mapping, pair[0])]
    if mapping.style == "flow":
        end = max((value.end for _, value in own), default=content_start(mapping) + 1)
        joined = ", ".join(lines)
        if own:
            return Splice(end, end, f", {joined}")
        return Splice(end, end, f"{joined}, " if mapping.entries else joined)
    if mapping.is_null:
        opening = "" if text.endswith("\n") or not text else "\n"
        return Splice(len(text), len(text), opening + "".join(f"{line}\n" for line in lines))
    indent = " " * (own[0][0].column if own else mapping.column)
    end = line_end(text, mapping.end)
    return Splice(end, end, "".join(f"\n{indent}{line}" for line in lines))


def apply_splices(text: str, splices: Iterable[Splice]) -> str:
    pieces, position = [], 0
    for splice in sorted(set(splices)):
        pieces += [text[position : splice.start], splice.text]
        position = splice.end
    return "".join([*pieces, text[position:]])


def saved_like(path: Path, text: str) -> bytes:
    """Encodes `text` with the BOM and the line ends that the file at `path` has."""
    original = read_bytes(path, MAX_BYTES) if path.exists() else b""
    if b"\r\n" in original:
        text = text.replace("\n", "\r\n")
    return text.encode("utf-8-sig" if original.startswith(codecs.BOM_UTF8) else "utf-8")
