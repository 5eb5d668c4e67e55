"""Hides whatever in a test's id may be a secret, so that the id may go anywhere. This module is pure."""

from __future__ import annotations

import functools
import re
import string
from typing import AbstractSet, Callable, Iterable, Mapping, Sequence

from ci_matrix.core.escape import one_line
from ci_matrix.core.test_results import LONGEST_ID

SHORTEST_VALUE = 6  # `cuda` or `true` in a test's parameter is no sign that a variable put it there

_MOST_UNKNOWN = 11  # letters and digits of its parameters that a test's own file lacks, as in `fp16-4096`
_SHORTEST_RESPELT = 10  # letters and digits, of a value that is also looked for in another case or punctuation
_PUNCTUATION = f"{string.punctuation} ".encode()
_AT_ONCE = 200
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
    tests: Sequence[str],
    environ: Mapping[str, str],
    script: str,
    source_of: Callable[[str], str],
    redact: Callable[[str], str],
) -> dict[str, str]:
    """Returns what to publish for each id. `source_of` gives a test file's text, and `redact` hides what looks secret.

    Secrets are pasted into a step's `script`, so its words count as values too, unless the test's file has them.
    """
    present = functools.partial(_present, text="\n".join(tests))
    secrets = [
        *_secret_words(script, redact),
        *(word for pair in environ.items() for word in _secret_words("=".join(pair), redact)),
    ]
    variables = present([*environ.values(), *secrets])
    assigned = ["".join(groups) for groups in re.findall(_ASSIGNED, script)]
    pasted = present([*assigned, *re.findall(r"""[^\s"'=]+""", script), *re.findall(r"[\w.+/-]+", script)])
    own_variables = (text for name, text in environ.items() if not name.startswith(_OF_THE_RUNNER))
    in_names = present([*assigned, *own_variables, *secrets])

    @functools.lru_cache(None)
    def of_file(file: str) -> tuple[str, list[str], list[str], set[str] | None]:
        """Returns a file's text, what to hide in its tests' parameters and in their names, and its words."""
        source = source_of(file)
        values = [*variables, *(word for word in pasted if word not in source)]
        return (
            source,
            values,
            [value for value in in_names if value not in source],
            words_of(source) if source else None,
        )

    safe, suspicious = {}, _redacted(tests, redact)
    for test in tests:
        file = test.partition("::")[0] if ".py::" in test or test.endswith(".py") else ""
        source, values, strange, known = of_file(file)
        start = len(file) if known else 0  # the path of a file that is there is no secret
        name, bracket, parameters = without_values(test, values, known)[start:].partition("[")
        if test in suspicious:
            name = name if name.rpartition("::")[2] in source else redact(name)
            is_written_there = known and known.issuperset(
                word.rstrip("0123456789") for word in _WORD.findall(parameters)
            )
            parameters = parameters if is_written_there or redact(parameters) == parameters else "...]"
        for value in strange:
            name = name.replace(value, "***")
        safe[test] = one_line(test[:start] + name + bracket + parameters)[:LONGEST_ID]
    return safe


def _secret_words(text: str, redact: Callable[[str], str]) -> set[str]:
    """Returns the words of a text that are part of a secret. A test may be given only that part."""
    return words_of(text) - words_of(redact(text))


def _present(values: Iterable[str], text: str) -> list[str]:
    """Returns each way in which the text spells one of the values, the longest first.

    A runner may escape a value, or change its case and its punctuation, as Go does with spaces.
    """
    values = {value for value in values if SHORTEST_VALUE <= len(value) <= LONGEST_ID}
    forms = {form for value in values for form in (value, value.strip(), value.encode("unicode_escape").decode())}
    found = {form for form in forms if len(form) >= SHORTEST_VALUE and form in text}
    squeezed = text.lower().encode(errors="replace").translate(None, _PUNCTUATION)
    for words in map(_WORD.findall, values):
        letters = "".join(words).lower().encode()
        if len(letters) >= _SHORTEST_RESPELT and letters in squeezed:
            found.update(re.findall(r"[^A-Za-z0-9\n]*".join(words), text, re.IGNORECASE))
    return sorted(found, key=len, reverse=True)


def _redacted(tests: Sequence[str], redact: Callable[[str], str]) -> set[str]:
    """Returns the ids in which `redact` hides something. It is asked about many at once, since few have any."""
    found: set[str] = set()
    for start in range(0, len(tests), _AT_ONCE):
        some = tests[start : start + _AT_ONCE]
        if redact("\n".join(some)) != "\n".join(some):
            found.update(test for test in some if redact(test) != test)
    return found
