"""The marker is a comment at the top of an issue that holds its hits, so that GitHub keeps all the state. Pure."""

from __future__ import annotations

import base64
import contextlib
import re
import zlib
from collections.abc import Sequence
from datetime import date

from pydantic import AwareDatetime, BaseModel, ConfigDict

from ci_matrix.core.findings import Verdict
from ci_matrix.records.record import short_hash
from ci_matrix.watchdog.causes import first_release_key
from ci_matrix.watchdog.hits import Hit

_MARKER = re.compile(r"<!-- ci-matrix (?:2 (?P<packed>[A-Za-z0-9+/=]+)|(?P<first_release>\{[^\n]{1,8000}\})) -->")
# It counts only right behind the marker, where no job's text can stand.
_UNTOLD = re.compile(rf"(?P<marker>{_MARKER.pattern})(?:<!-- ci-matrix untold (?P<news>[a-z0-9: ]*) -->)?")
_MOST_UNTOLD = 30  # more than a message lists, and few enough for the room that an issue's body leaves
_LISTED_JOB = re.compile(r"^- \[`+ ?(.+?) ?`+\]\(", re.MULTILINE)
_EVIDENCE = re.compile(
    r"^### Evidence\s+(?P<fence>`{3,})text\r?$.*?(?:^(?P=fence)\s*?$\s*|\Z)", re.MULTILINE | re.DOTALL
)
# With this line, releases that did not keep to masked text began to quote a step's script, commands and output.
_QUOTED_STEP = re.compile(r"^[Ss]tep: ", re.MULTILINE)
_LONGEST = 36_000  # characters, of the 65,536 that an issue may have
_UNPACKED_LIMIT = 4 << 20


class Marker(BaseModel):
    model_config = ConfigDict(frozen=True)

    key: str  # its cause's
    hits: tuple[Hit, ...] = ()  # those that are not over come first, the newest first
    nights: tuple[date, ...] = ()
    comparison: str = ""  # of the first hit with its last good run, in Markdown
    title: str = ""  # its cause's, as the issue was last named; earlier releases did not keep it
    is_first_release: bool = False

    @property
    def is_withdrawn(self) -> bool:
        return bool(self.hits) and all(hit.is_withdrawn for hit in self.hits)

    @property
    def is_suspected(self) -> bool:
        """Whether nothing is proven: of the hits that are not over, or where all are, of any."""
        hits = [hit for hit in self.hits if not hit.outcome] or self.hits
        return bool(hits) and all(hit.suspected for hit in hits)

    def __str__(self) -> str:
        """It is compressed to fit a full matrix, and so that no job's name can end the comment."""
        stored = _StoredMarker(**dict(self), is_masked=True)
        packed = zlib.compress(stored.model_dump_json(exclude_defaults=True).encode(), 9)
        return f"<!-- ci-matrix 2 {base64.b64encode(packed).decode()} -->"

    def holds(self, hit: Hit) -> bool:
        """Whether it tells of this hit, or of the same on a later night."""
        if self.is_first_release:
            return self.key == first_release_key(hit) and self.hits[0].at >= hit.at
        standing = (own for own in self.hits if not own.is_withdrawn)
        return any(
            own.is_same_as(hit) if own.execution == hit.execution else own.slot == hit.slot and own.at >= hit.at
            for own in standing
        )


class _StoredMarker(Marker):
    is_masked: bool = False  # all that it quotes of a job went through GitHub's masking


def fitting(marker: Marker) -> Marker:
    """Drops the last hits while the marker is too long for an issue."""
    while len(str(marker)) > _LONGEST and len(marker.hits) > 1:
        marker = marker.model_copy(update={"hits": marker.hits[: len(marker.hits) * 3 // 4]})
    return marker


def read_marker(body: str) -> Marker | None:
    stored = _read_stored(body)
    return Marker(**dict(stored)) if stored else None


def read_untold(body: str) -> list[tuple[int, str]]:
    """Returns the news that Slack has yet to be told: issues' numbers, each with `open`, `reopen` or `close`."""
    found = _UNTOLD.search(body)
    news = re.findall("([0-9]{1,9}):(open|reopen|close)", (found and found["news"]) or "")
    return [(int(number), action) for number, action in news]


def with_untold(body: str, news: Sequence[tuple[int, str]]) -> str:
    """Returns an issue's body with this news in the place of any that it held."""
    listed = " ".join(f"{number}:{action}" for number, action in news[:_MOST_UNTOLD])
    note = f"<!-- ci-matrix untold {listed} -->" if news else ""
    return _UNTOLD.sub(lambda found: found["marker"] + note, body, count=1)


def without_unmasked_text(body: str) -> str:
    """Returns an issue's body without what an earlier release quoted in it of a job's own words."""
    stored = _read_stored(body)
    if not stored or stored.is_masked:
        return body
    hits = tuple(hit.changed(lines=()) if any(map(_QUOTED_STEP.match, hit.lines)) else hit for hit in stored.hits)
    if hits != stored.hits:
        body = _MARKER.sub(str(Marker(**{**dict(stored), "hits": hits})), body, count=1)
    return _EVIDENCE.sub(lambda section: "" if _QUOTED_STEP.search(section[0]) else section[0], body)


def _read_stored(body: str) -> _StoredMarker | None:
    found = _MARKER.search(body)
    with contextlib.suppress(ValueError, zlib.error):
        if found and found["packed"]:
            packed = base64.b64decode(found["packed"])
            return _StoredMarker.model_validate_json(zlib.decompressobj().decompress(packed, _UNPACKED_LIMIT))
        if found:
            return _FirstRelease.model_validate_json(found["first_release"]).migrated(_LISTED_JOB.findall(body))
    return None


class _FirstRelease(BaseModel):
    """The first release kept an issue for each workflow, job and verdict, and only hashes of the rows' names."""

    key: str
    workflow: int
    verdict: Verdict
    at: AwareDatetime
    jobs: list[str] = []

    def migrated(self, listed_jobs: Sequence[str]) -> _StoredMarker:
        names = {short_hash(name): name for name in listed_jobs}
        shared = Hit(execution=self.key, workflow=self.workflow, verdict=self.verdict, at=self.at, suspected=False)
        hits = tuple(shared.changed(job_key=key, job=names.get(key, "")) for key in self.jobs or [""])
        return _StoredMarker(key=self.key, hits=hits, nights=(shared.night,), is_first_release=True)
