"""What tools and GitHub print when a job goes wrong, and what it means.

A vendor's messages are under `messages` in its rules file, and the rest are in `messages.json`. An entry is either a
`Message` with its `phrases`, or a library's whole list of `codes` with the `forms` in which they are printed. What an
entry leaves out comes from the first entry of its rule in the same file, and then from the one in `messages.json`.
A `lookup` is a table, or the path to one in the vendor's `compatibility`.

An entry with a `wording` describes a kind of sentence instead, which `wordings` reads.

Beside its `terms`, a vendor has patterns for how its software writes: `informs` marks a line that tells of no error,
`quotes` starts a line that only quotes one, and `warns_of_errors` is the text before a WARN that is an error.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.phrases import Phrase, PhraseIndex
from ci_matrix.vendors.registry import VENDORS

_Entry = Mapping[str, Any]

# A code's name or text is looked for by itself only if nothing else would print it: not "invalid argument".
_UNMISTAKABLE = re.compile(r"\w{10,}|(?:\S+ ){4,}\S+")


class Role(str, Enum):
    """How much a message tells about why the job failed."""

    PROOF = "proof"  # the driver's own word on the machine or its versions, which explains an earlier, vaguer error
    ERROR = "error"  # a cause, if it came first
    WAIT = "wait"  # a rank gave up waiting for another, whose own error would be the cause
    NOTICE = "notice"  # programs often print it and go on; raised as an exception, it is an error
    VAGUE = "vague"  # the cause only if nothing more exact is known
    SYMPTOM = "symptom"  # it follows from some other error


class DeviceState(str, Enum):
    """What a message says of the device, which decides what it means in a green log."""

    NEVER_STARTED = "never-started"
    LOST = "lost"  # others may still work
    ABSENT = "absent"  # which is normal on a machine that has none


@dataclass(frozen=True)
class Message:
    rule: str
    verdict: Verdict
    reason: str  # this and the fix may name what the phrase's wildcards matched, as {0} and {1}
    fix: str = ""
    role: Role = Role.ERROR
    device: DeviceState | None = None  # a job can go on after it, without the device
    unsettled: bool = False  # either the code or the machine can cause it
    harmless: str = ""  # a pattern: on a line that holds it, the words mean nothing
    unless: str = ""  # a pattern: if it is nearby, the job may have done this to itself
    code: str = ""  # which of its library's errors it is
    lookup: Mapping[str, str] = field(default_factory=dict)  # the value for {0} here is {1}; no value, no match


# What a phrase means: one message, or one for each code that it can hold.
Meaning = Message | Mapping[str, Message]

COMMON_MESSAGES = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def tool_phrases() -> Iterator[tuple[Phrase, Meaning]]:
    for vendor in VENDORS.values():
        yield from _phrases(vendor.rules.messages, vendor.rules.compatibility)
    yield from _phrases(COMMON_MESSAGES["tools"], {})


@cache
def tool_index() -> PhraseIndex[Meaning]:
    return PhraseIndex(tool_phrases())


def vendor_patterns(key: str) -> list[bytes]:
    return [entry[key].encode() for vendor in VENDORS.values() for entry in vendor.rules.messages if key in entry]


def message_of(meaning: Meaning, matched: Sequence[str]) -> Message | None:
    """The message that a phrase stands for, given what its wildcards matched."""
    if not isinstance(meaning, Message):
        return meaning[matched[-1].lower()]
    if meaning.lookup and matched[0] not in meaning.lookup:
        return None
    if not matched:
        return meaning
    values = [matched[0], meaning.lookup[matched[0]]] if meaning.lookup else matched
    return replace(meaning, reason=meaning.reason.format(*values), fix=meaning.fix.format(*values))


def ending_of(text: str) -> Message | None:
    """The ending that an annotation, or an error line of the runner, tells of. The first that matches wins."""
    lowered = text.lower().encode(errors="replace")
    return next((message for phrase, message in _ENDINGS if phrase.pattern.search(lowered)), None)


def _phrases(entries: Sequence[_Entry], tables: _Entry) -> Iterator[tuple[Phrase, Meaning]]:
    usual = usual_fields(entries)
    for entry in entries:
        if "codes" in entry:
            yield from _code_phrases(entry, usual)
        elif "phrases" in entry:
            lookup = entry.get("lookup", {})
            lookup = reduce(getitem, lookup, tables) if isinstance(lookup, list) else lookup
            message = message_of_entry({**usual[entry["rule"]], **entry, "lookup": lookup})
            yield from ((Phrase(text), message) for text in entry["phrases"])


def usual_fields(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    common, own = _first_of_each_rule(COMMON_MESSAGES["tools"]), _first_of_each_rule(entries)
    return {rule: {**common.get(rule, {}), **own.get(rule, {})} for rule in common | own}


def _code_phrases(entry: _Entry, usual: Mapping[str, _Entry]) -> Iterator[tuple[Phrase, Meaning]]:
    """A row of `codes` is a number with its rule, and then its names and texts."""
    by_code: dict[str, Message] = {}
    for number, (_, *wordings) in entry["codes"].items():
        message = message_of_code(entry, number, usual)
        by_code = {wording.lower(): message for wording in (number, *wordings)} | by_code
        yield from ((Phrase(wording), message) for wording in wordings if _UNMISTAKABLE.fullmatch(wording))
    yield from ((Phrase(form, by_code), by_code) for form in entry["forms"])


def message_of_code(entry: _Entry, number: str, usual: Mapping[str, _Entry]) -> Message:
    rule, *wordings = entry["codes"][number]
    message, code = message_of_entry(usual[rule]), f"{entry['library']} {number}"
    return replace(message, code=code, reason=f"{message.reason} ({code}: {wordings[-1]})")


def _first_of_each_rule(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    return {entry["rule"]: entry for entry in reversed(entries) if "rule" in entry and "wording" not in entry}


def message_of_entry(entry: _Entry) -> Message:
    fields = {key: value for key, value in entry.items() if key not in ("phrases", "wording")}
    kinds = {"verdict": Verdict, "role": Role, "device": DeviceState}
    return Message(**fields | {key: kind(entry[key]) for key, kind in kinds.items() if key in entry})


_ENDINGS = [(Phrase(text), message_of_entry(each)) for each in COMMON_MESSAGES["endings"] for text in each["phrases"]]
