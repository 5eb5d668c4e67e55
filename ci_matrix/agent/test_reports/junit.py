"""Reads a JUnit report, as pytest, GoogleTest, CTest, Surefire, Jest, gotestsum and their like write it."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Iterator, NamedTuple
from xml.etree import ElementTree

from ci_matrix.agent.test_reports.sources import Sources
from ci_matrix.core.test_results import FAILED, FLAKY, PASSED, SKIPPED

UNREADABLE = (OSError, ElementTree.ParseError, LookupError, ValueError)  # the last two for an encoding

_SUITES = ("testsuites", "testsuite")
# The first of these elements that a case has gives its outcome.
_OUTCOMES = {"failure": FAILED, "error": FAILED, "skipped": SKIPPED, "flakyFailure": FLAKY, "flakyError": FLAKY}
_NOT_RUN = ("notrun", "disabled", "skipped", "suppressed")  # GoogleTest's and CTest's `status` or `result`
_LONGEST_TEXT = 20_000


class ReportedTest(NamedTuple):
    """Holds one test as its runner reported it. The id may hold a secret, and the text never leaves the machine."""

    id: str
    outcome: str
    seconds: float | None
    text: str = ""  # of its failure


def is_report(path: Path) -> bool:
    """Says whether an XML file is a JUnit report, by its first element."""
    with contextlib.suppress(*UNREADABLE), path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, ("start",)))
        return _tag(root) in _SUITES
    return False


def read_report(path: Path, sources: Sources) -> Iterator[ReportedTest]:
    """Yields the report's tests, and holds only one in memory. Raises one of UNREADABLE."""
    parents: list[ElementTree.Element] = []
    with path.open("rb") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start":
                parents.append(element)
                continue
            parents.pop()
            if _tag(element) == "testcase" and element.get("name"):
                yield _test_of(element, parents[-1].get("name", ""), sources)
            if parents and _tag(parents[-1]) in _SUITES:
                del parents[-1][:]


def _test_of(case: ElementTree.Element, suite: str, sources: Sources) -> ReportedTest:
    children = {_tag(child): child for child in case}
    tag = next((tag for tag in _OUTCOMES if tag in children), None)
    was_not_run = case.get("status") in _NOT_RUN or case.get("result") in _NOT_RUN
    outcome = _OUTCOMES[tag] if tag else SKIPPED if was_not_run else PASSED
    text = (children[tag].text or "")[-_LONGEST_TEXT:] if tag and outcome == FAILED else ""
    return ReportedTest(_id_of(case, suite, sources), outcome, _seconds(case.get("time", "")), text)


def _id_of(case: ElementTree.Element, suite: str, sources: Sources) -> str:
    """Returns a test's id: its node id if pytest ran it, or else its class and its name with a dot between."""
    scope, name = case.get("classname", ""), case.get("name", "")
    # unittest's reporters name the suite after the class. pytest gives no class to a file that it has not run.
    by_unittest = bool(scope) and suite.startswith(scope)
    node_id = None if by_unittest else sources.node_id(scope or name, by_pytest=suite == "pytest")
    if node_id:
        return f"{node_id}::{name}" if scope else node_id
    scope = scope or suite
    return name if not scope or name == scope or name.startswith((f"{scope}.", f"{scope} ")) else f"{scope}.{name}"


def _seconds(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        seconds = float(text)
        return seconds if math.isfinite(seconds) else None
    return None


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]
