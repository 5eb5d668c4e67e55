"""Writes the JUnit file of a pytest session that was cut short, with pytest's own names for the tests."""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path
from typing import Iterable
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from ci_matrix.agent.pytest_plugin.journal import Journal, Result, Session
from ci_matrix.core.errors import BadInputError
from ci_matrix.core.escape import strip_ansi
from ci_matrix.core.files import write_all

_NOT_XML = "[^\t\n\r\x20-\x7e\x80-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]"
_CUT_SHORT = "pytest was cut short"
_COUNTS = {"errors": "error", "failures": "failure", "skipped": "skipped"}


def one_for_each_file(journals: Iterable[Journal]) -> list[Journal]:
    """Returns the session that each JUnit file is to show: the last, or of ranks side by side, the worst."""
    by_path: dict[str, list[Journal]] = {}
    for journal in sorted(journals, key=lambda journal: journal.session.began):
        path = journal.session.junit.get("path")
        if path:
            beside = [each for each in by_path.get(path, ()) if _are_side_by_side(each.session, journal.session)]
            by_path[path] = [*beside, journal]
    return [max(side_by_side, key=_failures) for side_by_side in by_path.values()]


def _are_side_by_side(earlier: Session, later: Session) -> bool:
    """Says whether two sessions ran at once. One rank may hang before another has begun."""
    are_unfinished_ranks = all(each.obstacle and each.summary is None for each in (earlier, later))
    return are_unfinished_ranks or earlier.changed_at > later.began


def _failures(journal: Journal) -> int:
    return sum(result.is_failed for result in journal.session.results.values())


def write(session: Session) -> None:
    """Writes each test's result, or why it has none. A file that pytest has written only gains the tests it lacks."""
    path, prefix = Path(session.junit["path"]), session.junit["prefix"]
    is_special = path.parts[1] in ("dev", "proc") or (path.exists() and not path.is_file())  # never to be replaced
    if is_special or not session.tests:
        return
    root = _as_written(path) if session.summary is not None else None
    if root is None:
        root = Element("testsuites")
        seconds = f"{time.monotonic() - session.began:.3f}"
        SubElement(root, "testsuite", name=_as_xml(session.junit["suite"]), time=seconds)
    suite = root[0]
    suite[:] = [each for each in suite if each.tag != "testcase" or each.get("name")]  # an interrupted test has none
    present = {(case.get("classname"), case.get("name")) for case in suite}
    for test in dict.fromkeys([*session.tests, *session.results]):
        if _names(test, prefix) not in present:
            _add_case(suite, _names(test, prefix), _result_of(test, session))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for count, outcome in _COUNTS.items():
        suite.set(count, str(len(suite.findall(f"testcase/{outcome}"))))
    with contextlib.suppress(BadInputError):  # as on a full disk, which must not hide how the step ended
        write_all({path: ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)})


def _as_written(path: Path) -> Element | None:
    with contextlib.suppress(OSError, ElementTree.ParseError):
        root = ElementTree.parse(path).getroot()
        return root if root.find("testsuite") is not None else None
    return None


def _result_of(test: str, session: Session) -> Result:
    if test in session.results:
        return session.results[test]
    if test in session.begun:
        return Result("error", message=f"did not finish: {_CUT_SHORT}")
    return Result("skipped", message=f"not run: {session.given_up or _CUT_SHORT}")


def _names(test: str, prefix: str) -> tuple[str, str]:
    """Returns a test's `classname` and `name`: `tests.test_a.TestB` and `test_c[1]`."""
    address, bracket, parameters = test.partition("[")
    file, *names = address.split("::")
    *scopes, name = re.sub(r"\.py$", "", file.replace("/", ".")), *names
    return _as_xml(".".join(filter(None, [prefix, *scopes]))), _as_xml(name + bracket + parameters)


def _add_case(suite: Element, names: tuple[str, str], result: Result) -> None:
    case = SubElement(suite, "testcase", classname=names[0], name=names[1], time=f"{result.seconds:.3f}")
    if result.outcome != "passed":
        detail = SubElement(case, result.outcome, message=_as_xml(strip_ansi(result.message)))
        detail.text = _as_xml(strip_ansi(result.text))


def _as_xml(text: str) -> str:
    """Spells out the characters that XML cannot hold, as pytest does."""
    return re.sub(_NOT_XML, lambda found: f"#x{ord(found[0]):02X}", text)
