"""Gives facts to the findings of releases up to c30ec3d, which told a mismatch or a drift only in words.

Such findings still arrive: from stored records and issues, and from runners whose action or hook is older.
"""

from __future__ import annotations

import re

from ci_matrix.core.findings import FACTS

_LONGEST_REASON = 600  # as much as an issue stored; a job can print anything

# The reasons of mismatches and drifts, each with its subject where it does not name that.
_SOFTWARE, _VERSION = r"(?P<software>[a-z]+ \d[\w.-]*)", r"(?P<actual>[\w.-]+)"
_REASONS = {
    r"its number of devices is (?P<actual>\d+), and its runner file says (?P<expected>\d+)": "devices",
    r"its (?P<subject>\w+) is (?P<actual>.+), and its runner file says (?P<expected>.+?)(?: \[drift\])?$": "",
    rf"{_SOFTWARE} (?:needs driver \S+ or later, and )?does not fit (?:its )?"
    rf"(?:(?P<subject>driver|firmware)(?: and firmware)?|version) {_VERSION}": "driver",
    r"it is a (?P<actual>\w+) machine, and the job's software is (?P<software>[a-z]+(?: \d[\w.-]*)?)": "kind",
    rf"{_SOFTWARE} (?:needs compute|has no code for it:) .* has compute capability {_VERSION}": "capability",
    rf"{_SOFTWARE} has no code for its .*? \((?P<actual>gfx\w+)\)": "capability",
    r"the job needs (?P<expected>\d+) devices, and it has (?P<actual>\d+)": "devices",
    r"the job needs the model (?P<expected>.+), and its own is (?P<actual>.+?)(?: \[model\]| \(the .*)?$": "model",
    rf"the job requires (?P<subject>\w+) (?P<expected>\S+), and its own is {_VERSION}": "",
    rf"its driver {_VERSION} does not meet the image's \w+ \((?P<expected>\S+), or what else": "driver",
}


def facts_in(reason: str) -> tuple[tuple[str, str], ...]:
    """Returns the facts that the finding with this reason would have today. A log's message has none."""
    for pattern, subject in _REASONS.items():
        if found := re.search(pattern, reason[:_LONGEST_REASON]):
            facts = {"subject": subject} | {name: text for name, text in found.groupdict().items() if text}
            return tuple((name, facts[name]) for name in FACTS if name in facts)
    return ()
