"""Hides whatever in a test's id may be a secret, so that the id may go anywhere. This module is pure."""

from __future__ import annotations

import re
from typing import AbstractSet, Callable, Collection, Iterable, Mapping

from ci_matrix.core.escape import one_line
from ci_matrix.core.test_results import LONGEST_ID

SHORTEST_VALUE = 6  # `cuda` or `true` in a test's parameter is no sign that a variable put it there

_MOST_UNKNOWN = 11  # letters and digits of its parameters that a test's own file lacks, as in `fp16-4096`
_WORD = re.compile(r"[A-Za-z0-9]+")
_ASSIGNED = r"""=(?:"([^"]*)"|'([^']*)'|([^\s;]+))"""
_OF_THE_RUNNER = ("GITHUB_", "RUNNER_")  # the repository's name is in a Go test's id, and a token is hidden anyway


def words_of(source: str) -> set[str]:
    return set(_WORD.findall(source))


def without_values(test: str, values: Iterable[str], known: AbstractSet[str] | None) -> str:
    """Hides a test's parameters if they hold one of the values, or much that is not among its file's `known` words.

    A test can be given a secret in any form. None stands for a test that is of no Python file.
    """
    name, bracket, parameters = test.partition("[")
    if not bracket:
        return test
    words = _WORD.findall(parameters) if known is not None else ()
    unknown = (word for word in words if not known or known.isdisjoint((word, word.rstrip("0123456789"))))
    is_filled = sum(map(len, unknown)) > _MOST_UNKNOWN or any(value in parameters for value in values)
    return f"{name}[...]" if is_filled else test


def safe_ids(
    tests: Collection[str],
    environ: Mapping[str, str],
    script: str,
    source_of: Callable[[str], str],
    redact: Callable[[str], str],
) -> dict[str, str]:
    """Returns what to publish for each id. `redact` hides known secrets, and `source_of` gives a test file's text.

    Secrets are pasted into a step's `script`, so its words count as values too, unless the test's file has them.
    """
    everything = "\0".join(tests)

    def present(values: Iterable[str]) -> list[str]:
        forms = {form for value in values for form in (value, value.strip(), value.encode("unicode_escape").decode())}
        return sorted((form for form in forms if len(form) >= SHORTEST_VALUE and form in everything), key=len)[::-1]

    variables = present(environ.values())
    assigned = ["".join(groups) for groups in re.findall(_ASSIGNED, script)]
    pasted = present([*assigned, *re.findall(r"""[^\s"'=]+""", script), *re.findall(r"[\w.+/-]+", script)])
    in_names = present([*assigned, *(text for name, text in environ.items() if not name.startswith(_OF_THE_RUNNER))])
    by_file: dict[str, tuple[list[str], list[str], set[str] | None]] = {}
    safe = {}
    for test, redacted in zip(tests, redact(everything).split("\0")):
        file = test.partition("::")[0] if ".py::" in test or test.endswith(".py") else ""
        if file not in by_file:
            source = source_of(file)
            strange = [value for value in in_names if value not in source]
            values = [*variables, *(word for word in pasted if word not in source)]
            by_file[file] = values, strange, words_of(source) if source else None
        values, strange, known = by_file[file]
        start = len(file) if known else 0  # the path of a file that is there is no secret
        name, bracket, parameters = without_values(test, values, known)[start:].partition("[")
        if redacted != test:
            name, parameters = redact(name), "...]" if bracket else ""
        for value in strange:
            name = name.replace(value, "***")
        safe[test] = one_line(test[:start] + name + bracket + parameters)[:LONGEST_ID]
    return safe
