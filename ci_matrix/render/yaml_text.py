"""Writes a YAML tree in which whatever was not touched keeps its typed form, comments included.

A tree is made of dicts, lists, scalars and the source's own nodes; a tuple is a list on one line. To change a node,
open it with `entries` or `items`; what lies below stays a node, and is copied from the source. Aliases are written
out, since an edit to one job must not reach another.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ci_matrix.project.yaml_edit import comment_after, content_start, flow_list, scalar
from ci_matrix.project.yaml_nodes import Node

_COLON = re.compile(r"[ \t]*:")
_ANCHOR = re.compile(r"^(!\S*\s+)?&\S+\s*")
_COMMENT = re.compile(r"#.*")
_BLOCK_TEXT = re.compile(r"[^\s][^\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]*")


@dataclass(frozen=True, slots=True)
class Placed:
    """A value, with the comments around it."""

    value: Any
    at: Node | None = None  # the key or list item in the source whose comments it keeps
    was: Node | None = None  # the value that stood there
    above: Sequence[str] = ()  # more comment lines; an empty one is a blank line
    beside: str = ""


Entries = dict[str, Any]


class Flow(dict[str, Any]):
    """A short map, which is written on one line."""


def entries(node: Node | None) -> Entries:
    """Opens a map, so that its entries can be changed. Each keeps its comments."""
    return {name: Placed(value, key, value) for name, (key, value) in node.entries.items()} if node else {}


def items(node: Node) -> list[Any]:
    """Opens a list, so that its items can be changed. Each keeps its comments."""
    return [Placed(item, item, item) for item in node.items]


def put(tree: Entries, name: str, value: Any, before: Sequence[str] = ()) -> None:
    """Replaces an entry where it stands, or else adds it before the first of `before`, or last."""
    if name in tree:
        old = tree[name]
        tree[name] = replace(old, value=value) if isinstance(old, Placed) else value
        return
    names = list(tree)
    position = next((index for index, other in enumerate(names) if other in before), len(names))
    tree[name] = value
    for later in names[position:]:
        tree[later] = tree.pop(later)


def comments_of(key: Node, value: Node) -> list[str]:
    """Returns every comment above and within an entry, so that they can stay when it goes away."""
    text, found = key.source.text, [line for line in _comments_above(key) if line]
    position = key.end
    for token in _tokens(value):
        if token.start >= position:
            found += _COMMENT.findall(text, position, token.start)
            position = token.end
    found += _COMMENT.findall(text, position, value.end)
    last = comment_after(value)
    return [*found, last] if last else found


def write(tree: Entries, source: Node | None = None) -> str:
    """Returns a tree as YAML text, followed by the comments that end the source's file."""
    lines: list[str] = []
    _write_map(tree, 0, lines)
    if source:
        rest = source.source.text[source.end :].split("\n")[1:]
        lines += [line.strip() for line in rest if not line.strip() or line.lstrip().startswith("#")]
    return "\n".join(lines).strip("\n") + "\n"


def _write_map(tree: Entries, indent: int, lines: list[str], is_item: bool = False) -> None:
    pad = " " * indent
    for index, (name, entry) in enumerate(tree.items()):
        placed = entry if isinstance(entry, Placed) else Placed(entry)
        key, value = placed.at, placed.value
        starts_item = is_item and index == 0
        # The comments above an item's first key are the item's, and are written with it.
        _write_comments(placed, pad[2:] if starts_item else pad, lines, with_source=not (key and key.opens_item))
        lead = f"{pad[2:]}- " if starts_item else pad
        if key and isinstance(value, Node) and value is placed.was and _is_copyable(key, value):
            lines.append(lead + _copied(key, value, indent - key.column))
            continue
        spelling = _typed(key) if key and key.text == name and _is_on_one_line(key) else scalar(name)
        _write_value(f"{lead}{spelling}:", placed, indent, lines)


def _write_list(tree: Sequence[Any], indent: int, lines: list[str]) -> None:
    pad = " " * indent
    for entry in tree:
        placed = entry if isinstance(entry, Placed) else Placed(entry)
        value = placed.value
        _write_comments(placed, pad, lines)
        if isinstance(value, Node) and value.entries and not value.style and _is_portable(value):
            lines.append(f"{pad}- {_copied(value, value, indent + 2 - value.column)}")
        elif _inline(value) is None and isinstance(opened := _opened(value), dict):
            if placed.was and (placed.was.style or placed.was.origin) and (comment := comment_after(placed.was)):
                lines.append(pad + comment)
            _write_map(opened, indent + 2, lines, is_item=True)
        else:
            _write_value(f"{pad}-", placed, indent, lines)


def _write_value(head: str, placed: Placed, indent: int, lines: list[str]) -> None:
    """Writes a value after its `head`, which is the line up to a key's colon or an item's dash."""
    value, inline = placed.value, _inline(placed.value)
    comments = "".join(f" {comment}" for comment in _comments_beside(placed))
    if inline is not None:
        lines.append(f"{head} {inline}".rstrip() + comments)
        return
    opened = _opened(value)
    if isinstance(opened, str):
        chomping = "" if opened.endswith("\n") else "-"
        lines.append(f"{head} |{chomping}{comments}")
        lines += [" " * (indent + 2) + line if line else "" for line in opened.removesuffix("\n").split("\n")]
        return
    lines.append(head + comments)
    step = _typed_indent(placed)
    if isinstance(opened, dict):
        _write_map(opened, indent + (step or 2), lines)
    else:
        _write_list(opened, indent + (2 if step is None else step), lines)  # a list may stand right under its key


def _typed_indent(placed: Placed) -> int | None:
    """Returns how far the source indents this value, so that what is added lines up with it."""
    key, was = placed.at, placed.was
    if not key or not was or key is was or was.style or was.origin or was.shape == "scalar":
        return None
    return max(0, was.column - key.column) if content_start(was) == was.start else None


def _opened(value: Any) -> Any:
    """Returns a node as a dict, a list or text, and any other value as it is."""
    if not isinstance(value, Node):
        return value
    if value.shape == "scalar":
        return value.text
    return entries(value) if value.shape == "map" else items(value)


def _inline(value: Any) -> str | None:
    """Returns the value on one line, or None where it takes several."""
    if isinstance(value, Node):
        is_one_token = value.shape == "scalar" or (value.style == "flow" and value.portable)
        if is_one_token and _is_on_one_line(value):
            return _typed(value)
        return _inline(value.text or "") if value.shape == "scalar" else _inline(_opened(value))
    if isinstance(value, str):
        fits_a_block = "\n" in value and _BLOCK_TEXT.fullmatch(value) and value.removesuffix("\n")[-1] not in " \t\n"
        return None if fits_a_block else scalar(value)
    if isinstance(value, tuple):
        return flow_list(value)
    if isinstance(value, Flow):
        texts = (scalar(item, in_flow=True) if isinstance(item, str) else _inline(item) for item in value.values())
        return "{" + ", ".join(f"{name}: {text}" for name, text in zip(value, texts, strict=True)) + "}"
    if isinstance(value, dict | list):
        return None if value else str(value)
    return "" if value is None else str(value).lower()


def _typed(node: Node) -> str:
    """Returns a node's text in the source, without its anchor. For an alias, that is the text of what it names."""
    node = node.origin or node
    return _ANCHOR.sub(r"\1", node.source.text[node.start : node.end])


def _is_on_one_line(node: Node) -> bool:
    node = node.origin or node
    return node.style not in ("|", ">") and node.source.text.find("\n", node.start, node.end) < 0


def _is_portable(node: Node) -> bool:
    """Says whether a node's text in the source means the same when it is copied into a block."""
    return node.portable and not node.origin and not node.in_flow


def _is_copyable(key: Node, value: Node) -> bool:
    return _is_portable(key) and _is_portable(value) and bool(_COLON.match(key.source.text, key.end))


def _copied(first: Node, last: Node, shift: int) -> str:
    """Returns the source from one node to another and its comment, with its later lines indented by `shift` more."""
    text = first.source.text[first.start : last.end]
    if shift > 0:
        text = re.sub(r"\n(?=.)", "\n" + " " * shift, text)
    elif shift < 0:
        text = re.sub(rf"\n {{0,{-shift}}}", "\n", text)
    if comment := comment_after(last):
        spacing = last.source.text[last.end : last.source.text.index("#", last.end)]
        return text + (spacing if spacing.isspace() else " ") + comment
    return text


def _write_comments(placed: Placed, pad: str, lines: list[str], with_source: bool = True) -> None:
    comments = _comments_above(placed.at) if placed.at and with_source else []
    # All at the entry's own indentation: a deeper comment would join a block scalar above it.
    lines += [pad + comment if comment else "" for comment in (*comments, *placed.above)]


def _comments_above(node: Node) -> list[str]:
    """Returns the comment lines between a node and the one before it. An empty one is a blank line."""
    start = content_start(node) if node.shape != "scalar" and not node.origin else node.start
    between = node.source.text[node.gap : start]
    lines = between.split("\n")[1 if node.gap else 0 : -1]
    if node.entries and not node.style and not node.origin:  # `- # comment`, with the first key below
        lines += node.source.text[start : next(iter(node.entries.values()))[0].start].split("\n")[:-1]
    return [line[line.find("#") :] if line.strip() else "" for line in lines if "#" in line or not line.strip()]


def _comments_beside(placed: Placed) -> list[str]:
    """Returns the comments that end an entry's line: its key's, its old value's, and the one that render adds."""
    key, was, comments = placed.at, placed.was, []
    if key and was:
        if key is not was and key.source.text.find("\n", key.end, was.end) >= 0:
            comments.append(comment_after(key))
        if was.shape == "scalar" or was.style or was.origin:
            comments.append(comment_after(was) or comment_after(was.origin or was))
    return [comment for comment in (*comments, placed.beside) if comment]


def _tokens(node: Node) -> Iterator[Node]:
    """Yields the scalars and aliases in a node's own text. Only punctuation and comments lie between them."""
    if node.origin or node.shape == "scalar":
        yield node
        return
    for child in node.children():
        yield from _tokens(child)
