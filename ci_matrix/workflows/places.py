"""The line that a finding points to, and the comment there that can silence it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from ci_matrix.project.yaml_nodes import Node, Source

_IGNORE = re.compile(r"#.{0,200}?\bci-matrix: *ignore(?:\[([^\]]{0,500})\])?")


@dataclass(frozen=True)
class Place:
    source: Source
    line: int

    @classmethod
    def at(cls, node: Node) -> Place:
        return cls(node.source, node.line)

    @classmethod
    def within(cls, owner: Node | Source, *patterns: str) -> Place:
        """The line of a script or a file that first matches one of the patterns, which are tried in order."""
        if isinstance(owner, Source):
            source, first, text = owner, 1, owner.text
        else:
            node = owner.origin or owner
            source, first, text = node.source, node.line, node.source.text[node.start : node.end]
        lines = [line.partition(" #")[0] if line.lstrip()[:1] != "#" else "" for line in text.split("\n")]
        matching = (n for pattern in patterns for n, line in enumerate(lines) if re.search(pattern, line))
        return cls(source, first + next(matching, 0))

    @property
    def text(self) -> str:
        return _lines(self.source.text)[self.line - 1]

    @property
    def has_comment(self) -> bool:
        return "ci-matrix:" in self.source.text and bool(_IGNORE.search(self.text))

    def ignores(self, rule: str) -> bool:
        """Whether the line has `# ci-matrix: ignore`, for this rule or for all."""
        comment = self.has_comment and _IGNORE.search(self.text)
        return bool(comment and (comment[1] is None or rule in comment[1].replace(",", " ").split()))


@lru_cache(maxsize=8)
def _lines(text: str) -> list[str]:
    return re.split("[\n\x85\u2028\u2029]", f"{text}\n")
