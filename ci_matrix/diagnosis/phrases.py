"""Finds a thousand phrases in a large text at about the cost of reading it once.

A phrase ignores case, and may be wrapped at any space. In it, `...` is any short text, `<time>` is a time such as
0:25:00, `<n>` is a number or version, `<word>` is a name or path, `<at>` is the colon after a compiler's line number,
and `<code>` is one of a list of codes.
"""

from __future__ import annotations

import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import pairwise
from typing import Generic, TypeVar

T = TypeVar("T")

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


class Phrase:
    """One wording, to be looked for in lower-case text. Most are never needed, so its pattern is compiled late."""

    def __init__(self, text: str, codes: Collection[str] = ()) -> None:
        self.text = text
        self._parts, self._codes = _WILDCARD.split(text.lower().encode()), codes
        self._end = rb"(?![0-9])" if text[-1].isdigit() else b""
        fixed = _WILDCARD.sub(lambda wildcard: b" " if wildcard[0] == b" " else b"\n", text.lower().encode())
        runs = [run.split() for run in fixed.translate(_LETTERS_ONLY, _DIGITS).split(b"\n")]
        self._ends_in_a_word = not re.search(r"\w<word>$", text)  # else its last letters only begin one
        self._marks = set(fixed) & _RARE_MARKS
        self.words = [word for run in runs for word in run]
        # The longest pair is the likeliest to be absent.
        self._pairs = sorted((pair for run in runs for pair in pairwise(run)), key=lambda pair: -len(b"".join(pair)))

    def may_be_in(self, text: Words) -> bool:
        """This takes a fraction of the time of a search, and is almost always false."""
        return (
            text.whole.issuperset(self.words[1:-1])
            and all(map(text.holds_mark, self._marks))
            and (len(self.words) > _SHORT or not self._ends_in_a_word or self.words[-1] in text.whole)
            and (len(self.words[0]) <= _SHORT < len(self.words) or self.words[0] in text)
            and all(map(text.holds_pair, self._pairs))
        )

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        codes = b"|".join(re.escape(code.encode()) for code in sorted(self._codes, key=len, reverse=True))
        wildcards = {**_WILDCARDS, b"<code>": _WILDCARDS[b"<code>"] % codes}
        return re.compile(b"".join(wildcards.get(part) or re.escape(part) for part in self._parts) + self._end)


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
        """Whether they are a word or a part of one, as when two processes write to one line; or a mark."""
        if not letters.isalpha():
            return self.holds_mark(letters)
        return letters in self.whole or (len(letters) > _SHORT and self._holds_part(letters))


class PhraseIndex(Generic[T]):
    """Phrases with what each means, filed under one of their words."""

    def __init__(self, phrases: Iterable[tuple[Phrase, T]]) -> None:
        self._by_word: dict[bytes, list[tuple[int, Phrase, T]]] = defaultdict(list)
        for place, (phrase, meaning) in enumerate(phrases):
            # Other output can run into a phrase's first or last word, but seldom into those between.
            word = max(phrase.words[1:-1] or phrase.words[-1:], key=len)
            self._by_word[word].append((place, phrase, meaning))

    def candidates(self, words: Words) -> Iterator[tuple[Phrase, T]]:
        """Those phrases that may be in the text, in the order in which they were given."""
        filed = sorted(each for word in self._by_word.keys() & words.whole for each in self._by_word[word])
        return ((phrase, meaning) for _, phrase, meaning in filed if phrase.may_be_in(words))
