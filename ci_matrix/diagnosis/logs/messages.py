"""The messages that tools and GitHub print when a job goes wrong: what each means, and how it is found in a text.

A vendor's messages are under `messages` in its rules file, and the rest are in `messages.json`. An entry has the fields
of a `Message`, and says in one of three ways how it is printed:

- `phrases` are its exact words, which are looked for in the whole log. `Phrase` lists their wildcards.
- `codes` is a library's whole list of errors, and `forms` are the phrases in which it prints one.
- `wording` describes a kind of sentence, by patterns that must all match one line. That is weaker than a phrase, so it
  is tried only on the lines that ended the job. In a pattern, `<name>` is one of the `words` of `messages.json`,
  `<device>` is also any vendor's `terms`, and `<code>` is the number of one of `codes` that is not the job's fault.

A weak sign names a `second_sign`, without which it is passed over. Where a line is also among a vendor's `faults`,
which preflight reads, that table gives the verdict.

What an entry leaves out comes from the first entry of its rule in the same file, and then from the one in
`messages.json`. A `lookup` is a table, or the path to one in the vendor's `compatibility`.

Beside its `terms`, a vendor has patterns for how its software writes: `informs` marks a line that tells of no error,
`quotes` starts a line that only quotes one, and `warns_of_errors` is the text before a WARN that is an error.
"""

from __future__ import annotations

import json
import re
import string
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, cached_property, reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Any

from ci_matrix.core.findings import Verdict
from ci_matrix.diagnosis.model import MARKED, Cause
from ci_matrix.vendors.registry import VENDORS

COMMON_MESSAGES = json.loads(Path(__file__).with_suffix(".json").read_bytes())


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
    """What one known message means."""

    rule: str
    verdict: Verdict
    reason: str  # this and the fix may name what the phrase's wildcards matched, as {0} and {1}
    fix: str = ""
    role: Role = Role.ERROR
    device: DeviceState | None = None  # a job can go on after it, without the device
    unsettled: bool = False  # either the code or the machine can cause it
    harmless: str = ""  # a pattern: on a line that holds it, the words mean nothing
    unless: str = ""  # a pattern: if it is nearby, the job may have done this to itself
    second_sign: str = ""  # a pattern: the words are a weak sign, and count only if it is nearby
    code: str = ""  # which of its library's errors it is, such as "CUDA 909"
    code_text: str = ""  # the library's own text for that code
    lookup: Mapping[str, str] = field(default_factory=dict)  # the value for {0} here is {1}; no value, no match

    def as_cause(self, line: int | None, lines: tuple[str, ...], *, self_inflicted: bool = False) -> Cause:
        """Returns the cause that it names at this line. One that may be `self_inflicted` blames no machine."""
        # Two errors that a library's list leaves to the code have only their rule in common.
        key = f"{self.rule}:{self.code}" if self.code and self.role is Role.VAGUE else ""
        cause = Cause(self.verdict, self.rule, self.reason, self.fix, lines, line, key, unsettled=self.unsettled)
        if not self_inflicted:
            return cause
        reason = f"{self.reason}; the job itself may have caused this"
        fix = "add the action's preflight, which asks the machine before the job's own steps run"
        return replace(cause, verdict=Verdict.FAILED, reason=reason, fix=fix, unsettled=True)


def likely_phrases(words: Words) -> list[Phrase]:
    """Returns the few phrases that a text with these words may hold, in the order of the tables."""
    index = _phrases_by_word()
    filed = sorted(each for word in index.keys() & words.whole for each in index[word])
    return [phrase for _, phrase in filed if phrase.may_be_in(words)]


def ending_of(text: str) -> Message | None:
    """Returns the ending that an annotation, or an error line of GitHub's runner, tells of."""
    lowered = text.lower().encode(errors="replace")
    return next((phrase.message() for phrase in _ending_phrases() if phrase.pattern.search(lowered)), None)


def message_by_wording(line: str) -> Message | None:
    """Returns the message of the first kind of sentence that this line is of."""
    for patterns, message in _wordings():
        if not all(re.search(pattern, line, re.IGNORECASE) for pattern in patterns):
            continue
        if not (message.harmless and re.search(message.harmless, line, re.IGNORECASE)):
            return message
    return None


def message_of_rule(rule: str) -> Message:
    """Returns the most general message of a rule that belongs to no vendor: its wording's, or else its first."""
    general = (message for _, message in _wordings_of(COMMON_MESSAGES["wordings"]) if message.rule == rule)
    exact = _first_of_each_rule([*COMMON_MESSAGES["tools"], *COMMON_MESSAGES["endings"]])
    return next(general, None) or _message(exact[rule])


def vendor_patterns(key: str) -> list[str]:
    """Returns every vendor's `terms`, `informs`, `quotes` or `warns_of_errors`."""
    return [entry[key] for vendor in VENDORS.values() for entry in vendor.rules.messages if key in entry]


# Finding a thousand phrases in a large text, at about the cost of reading it once

# After a wrap comes whatever starts each line: GitHub's stamp, a rank, a worker's name, a box's edge.
_SPACE = rb"(?:[ \t]{1,80}|(?:[ \t\r|]|\xe2\x94\x82){0,200}\n[^\n]{0,200}?)"
_WILDCARDS = {
    b" ... ": rb"(?s:.{1,300}?)",
    b"...": rb"[^\n]{0,300}?",
    b"<time>": rb"[0-9:.]{7,20}",
    b"<at>": rb": (?<=[0-9)]: )",
    b"<n>": rb"([0-9]{1,12}(?:\.[0-9]{1,9}){0,3})",
    b"<word>": rb"([\w./@+<>=~!,-]{0,200}[\w/])",
    b"<code>": rb"[ :=(\['\"`]{0,4}(%s)(?![0-9a-z_]|\.[0-9])",
    b" ": _SPACE,
}
_WILDCARD = re.compile(b"(%s)" % b"|".join(map(re.escape, _WILDCARDS)))
_SHORT = 3  # so few letters are a part of some word in any text, and so few words make a weak test
_RARE_MARKS = set(b"*+!#")
_DIGITS = string.digits.encode()
_LETTERS_ONLY = bytes(byte if chr(byte) in f"{string.ascii_lowercase}\n" else ord(" ") for byte in range(256))


class Words:
    """The words of a lower-case text. Logs repeat themselves but for their numbers, so these are few."""

    def __init__(self, lowered: bytes) -> None:
        lines = set(lowered.translate(_LETTERS_ONLY, _DIGITS).split(b"\n"))
        spaced = b"\n".join([*lines, b""])
        self.whole = set(spaced.split())
        unspaced = spaced.translate(None, b" ")
        # Whether the second word follows the first, or may do so on the next line.
        self.holds_pair = cache(lambda pair: bool(re.search(rb"%s(?:%s|\n)" % pair, unspaced)))
        self.holds_mark = cache(lowered.__contains__)  # one byte is found far faster than a pattern
        self._holds_part = cache(b" ".join(self.whole).__contains__)

    def __contains__(self, letters: bytes) -> bool:
        """Says whether the text holds this mark, this word, or a longer word that other output made of it."""
        if not letters.isalpha():
            return self.holds_mark(letters)
        return letters in self.whole or (len(letters) > _SHORT and self._holds_part(letters))


class Phrase:
    """The exact words of a message, which are looked for in lower-case text and may be wrapped at any space.

    In them, `...` is any short text, `<time>` is a time such as 0:25:00, `<n>` is a number or version, `<word>` is a
    name or path, `<at>` is the colon after a compiler's line number, and `<code>` is one of a library's codes.
    """

    def __init__(self, text: str, meaning: Message | Mapping[str, Message]) -> None:
        """A phrase that holds `<code>` has a message for each code."""
        self.text, self.meaning = text, meaning
        fixed = _WILDCARD.sub(lambda wildcard: b" " if wildcard[0] == b" " else b"\n", text.lower().encode())
        runs = [run.split() for run in fixed.translate(_LETTERS_ONLY, _DIGITS).split(b"\n")]
        self.words = [word for run in runs for word in run]
        self._marks = set(fixed) & _RARE_MARKS
        # The longest pair is the likeliest to be absent.
        self._pairs = sorted((pair for run in runs for pair in pairwise(run)), key=lambda pair: -len(b"".join(pair)))
        # Other output can run into either end, so the ends are tested only where the rest makes a weak test.
        is_short = len(self.words) <= _SHORT
        self._needs_first = is_short or len(self.words[0]) > _SHORT
        self._needs_last = is_short and not re.search(r"\w<word>$", text)  # else its last letters only begin a word

    def may_be_in(self, text: Words) -> bool:
        """Says whether a search is worth its time. This takes a fraction of that, and is almost always false."""
        return (
            text.whole.issuperset(self.words[1:-1])
            and all(map(text.holds_mark, self._marks))
            and (not self._needs_last or self.words[-1] in text.whole)
            and (not self._needs_first or self.words[0] in text)
            and all(map(text.holds_pair, self._pairs))
        )

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """Compiles it on first use, since most phrases are never needed."""
        codes = [] if isinstance(self.meaning, Message) else sorted(self.meaning, key=len, reverse=True)
        any_code = b"|".join(re.escape(code.encode()) for code in codes)
        wildcards = {**_WILDCARDS, b"<code>": _WILDCARDS[b"<code>"] % any_code}
        parts = [wildcards.get(part) or re.escape(part) for part in _WILDCARD.split(self.text.lower().encode())]
        end = rb"(?![0-9])" if self.text[-1].isdigit() else b""
        return re.compile(b"".join(parts) + end)

    def message(self, matched: Sequence[str] = ()) -> Message | None:
        """Returns the message that it stands for, given what its wildcards matched; None if its lookup lacks that."""
        meaning = self.meaning
        if not isinstance(meaning, Message):
            return meaning[matched[-1].lower()]
        if not matched:
            return meaning
        if meaning.lookup:
            if matched[0] not in meaning.lookup:
                return None
            matched = [matched[0], meaning.lookup[matched[0]]]
        return replace(meaning, reason=meaning.reason.format(*matched), fix=meaning.fix.format(*matched))


@cache
def _phrases_by_word() -> dict[bytes, list[tuple[int, Phrase]]]:
    """Files each phrase, with its place in the tables, under one of its words."""
    index = defaultdict(list)
    for place, phrase in enumerate(tool_phrases()):
        # Other output can run into a phrase's first or last word, but seldom into those between.
        word = max(phrase.words[1:-1] or phrase.words[-1:], key=len)
        index[word].append((place, phrase))
    return index


# Loading the tables

_Entry = Mapping[str, Any]

# A code's name or text is looked for by itself only if nothing else would print it: not "invalid argument".
_UNMISTAKABLE = re.compile(r"\w{10,}|(?:\S+ ){4,}\S+")


def tool_phrases() -> Iterator[Phrase]:
    """Yields every phrase that a tool may print, the vendors' first."""
    for vendor in VENDORS.values():
        yield from _phrases(vendor.rules.messages, vendor.rules.compatibility)
    yield from _phrases(COMMON_MESSAGES["tools"], {})


@cache
def _ending_phrases() -> list[Phrase]:
    return [Phrase(text, _message(entry)) for entry in COMMON_MESSAGES["endings"] for text in entry["phrases"]]


def _phrases(entries: Sequence[_Entry], compatibility: _Entry) -> Iterator[Phrase]:
    defaults = _defaults_by_rule(entries)
    for entry in entries:
        if "codes" in entry:
            yield from _phrases_of_codes(entry, defaults)
        elif "phrases" in entry:
            lookup = entry.get("lookup", {})
            if isinstance(lookup, list):
                lookup = reduce(getitem, lookup, compatibility)
            message = _message({**defaults[entry["rule"]], **entry, "lookup": lookup})
            yield from (Phrase(text, message) for text in entry["phrases"])


def _phrases_of_codes(entry: _Entry, defaults: Mapping[str, _Entry]) -> Iterator[Phrase]:
    """Yields the phrases of a library's list, whose rows are a number, its rule, and then its names and texts."""
    by_code: dict[str, Message] = {}
    for number, (_, *names) in entry["codes"].items():
        message = _message_of_code(entry, number, defaults)
        for name in (number, *names):
            by_code.setdefault(name.lower(), message)
        yield from (Phrase(name, message) for name in names if _UNMISTAKABLE.fullmatch(name))
    yield from (Phrase(form, by_code) for form in entry["forms"])


@cache
def _wordings() -> list[tuple[list[str], Message]]:
    """Returns the patterns and the message of each kind of sentence, the vendors' first."""
    words = dict(COMMON_MESSAGES["words"])
    words["device"] = "|".join([words["device"], *vendor_patterns("terms")])

    def expand(pattern: str) -> str:
        return re.sub(r"<([a-z ]+)>", lambda name: f"(?:{expand(words[name[1]])})", pattern)

    files = [*(vendor.rules.messages for vendor in VENDORS.values()), COMMON_MESSAGES["wordings"]]
    return [
        (list(map(expand, patterns)), replace(message, harmless=expand(message.harmless)))
        for entries in files
        for patterns, message in _wordings_of(entries)
    ]


def _wordings_of(entries: Sequence[_Entry]) -> Iterator[tuple[list[str], Message]]:
    defaults = _defaults_by_rule(entries)
    for entry in entries:
        if "wording" in entry and "codes" in entry:
            for number in entry["codes"]:
                message = _message_of_code(entry, number, defaults)
                if message.verdict in MARKED:
                    yield [pattern.replace("<code>", number) for pattern in entry["wording"]], message
        elif "wording" in entry:
            yield entry["wording"], _message({**defaults[entry["rule"]], **entry})


def _defaults_by_rule(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    """Returns, for each rule, the fields that an entry of this file may leave out."""
    common, own = _first_of_each_rule(COMMON_MESSAGES["tools"]), _first_of_each_rule(entries)
    return {rule: {**common.get(rule, {}), **own.get(rule, {})} for rule in common | own}


def _first_of_each_rule(entries: Sequence[_Entry]) -> dict[str, _Entry]:
    plain = (entry for entry in reversed(entries) if entry.keys().isdisjoint(("wording", "second_sign")))
    return {entry["rule"]: entry for entry in plain if "rule" in entry}


def _message_of_code(entry: _Entry, number: str, defaults: Mapping[str, _Entry]) -> Message:
    rule, *_, text = entry["codes"][number]
    message, code = _message(defaults[rule]), f"{entry['library']} {number}"
    return replace(message, code=code, code_text=text, reason=f"{message.reason} ({code}: {text})")


def _message(entry: _Entry) -> Message:
    fields = {key: value for key, value in entry.items() if key not in ("phrases", "wording")}
    enums = {"verdict": Verdict, "role": Role, "device": DeviceState}
    return Message(**fields | {key: enum(entry[key]) for key, enum in enums.items() if key in entry})
