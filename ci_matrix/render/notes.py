"""What render has to say besides routing: warnings, and what GitHub would reject or silently drop."""

from __future__ import annotations

from dataclasses import dataclass, field

from ci_matrix.core.errors import Problem
from ci_matrix.core.findings import Finding, Verdict
from ci_matrix.project.yaml_nodes import Node


@dataclass
class Notes:
    """Each is kept once, though a job is rendered once for each target."""

    findings: dict[Finding, None] = field(default_factory=dict)
    problems: dict[Problem, None] = field(default_factory=dict)

    def warn(self, rule: str, node: Node, message: str, fix: str, verdict: Verdict = Verdict.WARN) -> None:
        finding = Finding.of(rule, verdict, message, fix, file=node.source.name, line=node.line)
        self.findings[finding] = None

    def refuse(self, node: Node, cause: str, fix: str) -> None:
        self.problems[node.problem(cause, fix)] = None
