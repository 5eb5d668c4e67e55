"""Kinds of sentence, which know a message by how it is put together where no list holds its words.

A kind is an entry like those of `messages`, whose `wording` has patterns that must all match one line. The first kind
that matches wins. In a pattern, `<name>` stands for one of the `words` of `wordings.json`, and `<device>` also for any
vendor's `terms`. In the `wording` of a list of codes, `<code>` is the number of one that is not the job's fault.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ci_matrix.diagnosis.messages import COMMON_MESSAGES, Message, message_of_code, message_of_entry, usual_fields
from ci_matrix.diagnosis.model import MARKED
from ci_matrix.vendors.registry import VENDORS

_WORD = re.compile(r"<([a-z ]+)>")

_Kind = tuple[Sequence[str], Message]


def message_by_wording(text: str) -> Message | None:
    """The message for the first kind of sentence that a line is of."""
    return next(
        (
            message
            for patterns, message in _kinds()
            if all(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)
            and not (message.harmless and re.search(message.harmless, text, re.IGNORECASE))
        ),
        None,
    )


@cache
def _kinds() -> list[_Kind]:
    common = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    files = [vendor.rules.messages for vendor in VENDORS.values()]
    terms = [entry["terms"] for entries in files for entry in entries if "terms" in entry]
    words = common["words"] | {"device": "|".join([common["words"]["device"], *terms])}

    def spelt_out(pattern: str) -> str:
        return _WORD.sub(lambda word: f"(?:{spelt_out(words[word[1]])})", pattern)

    return [
        (list(map(spelt_out, patterns)), replace(message, harmless=spelt_out(message.harmless)))
        for entries in [*files, [*COMMON_MESSAGES["tools"], *common["kinds"]]]
        for patterns, message in _kinds_of(entries)
    ]


def _kinds_of(entries: Sequence[Mapping[str, Any]]) -> Iterator[_Kind]:
    usual = usual_fields(entries)
    for entry in (entry for entry in entries if "wording" in entry):
        if "codes" not in entry:
            yield entry["wording"], message_of_entry({**usual[entry["rule"]], **entry})
        for number in entry.get("codes", ()):
            if (message := message_of_code(entry, number, usual)).verdict in MARKED:
                yield [pattern.replace("<code>", number) for pattern in entry["wording"]], message
