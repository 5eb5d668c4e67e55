"""Whether a schedule has stopped firing. Pure."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from ci_matrix.core.durations import format_duration
from ci_matrix.core.findings import Finding, Level, Verdict
from ci_matrix.diagnosis.model import Cause
from ci_matrix.github.model import RepositorySettings
from ci_matrix.project.yaml_nodes import Node

# Nightlies have been seen to start 12 hours late, and most ticks of a frequent cron are dropped.
GRACE = timedelta(hours=13)
_IDLE_DAYS_WARNED_OF = 50

Cron = tuple[str, str | None]  # with its time zone

_DISABLED = {
    "disabled_inactivity": "GitHub disabled it after 60 days without activity in the repository",
    "disabled_manually": "someone has disabled it, which is taken to be meant",
    "disabled_fork": "it is disabled, as schedules are in a fork",
}


def crons_of(workflow: Node) -> list[Cron]:
    entries = workflow.items_at("on", "schedule")
    return [(cron, entry.text_at("timezone")) for entry in entries if (cron := entry.text_at("cron"))]


def missed_tick(crons: Sequence[Cron], since: datetime, now: datetime) -> datetime | None:
    """The first tick after `since`, if its grace has passed."""
    tick = min(_next_ticks(crons, since), default=None)
    return tick if tick and now - tick > GRACE else None


def looks_punctual(starts: Sequence[datetime], now: datetime) -> bool:
    """From the latest runs alone, so that most workflows' files need not be fetched. Newest first."""
    usual = starts[0] - starts[1] if len(starts) > 1 else timedelta(days=1)
    return bool(starts) and now - starts[0] <= max(GRACE, min(usual, timedelta(days=1)) + timedelta(hours=1))


def missed(tick: datetime, last_run: datetime | None, now: datetime) -> Cause:
    late = format_duration((now - tick).total_seconds())
    last = f"its last scheduled run was on {last_run:%Y-%m-%d %H:%M} UTC" if last_run else "it has no scheduled run"
    reason = f"its schedule was due on {tick:%Y-%m-%d %H:%M} UTC, {late} ago, and no run has started"
    fix = "run it by hand; if it stays silent, commit a change to its cron, which gives the schedule a new owner"
    return Cause(Verdict.MISSED, "schedule-missed", reason, fix, (last,))


def disabled(state: str) -> Cause:
    reason = _DISABLED.get(state, f"GitHub says that it is {state}")
    return Cause(Verdict.DISABLED, "schedule-disabled", reason, "enable it in the repository's Actions tab")


def idle_warnings(repository: RepositorySettings, now: datetime) -> list[Finding]:
    """GitHub will disable the watchdog's own schedule with the others, so it must be said beforehand."""
    days = (now - (repository.pushed_at or now)).days
    if repository.private or days < _IDLE_DAYS_WARNED_OF:
        return []
    message = f"nothing was pushed for {days} days; after 60, GitHub disables all schedules, the watchdog's too"
    return [Finding("schedules-ending", Level.WARNING, Verdict.WARN, message, "push any commit")]


def is_meant(state: str) -> bool:
    return state in ("disabled_manually", "disabled_fork")


def _next_ticks(crons: Sequence[Cron], since: datetime) -> Iterator[datetime]:
    for cron, zone_name in crons:
        # What cannot be read here is not called missed.
        with contextlib.suppress(CronSimError, StopIteration, KeyError, ValueError, OSError):
            zone: tzinfo = ZoneInfo(zone_name) if zone_name else timezone.utc
            yield next(CronSim(cron, since.astimezone(zone))).astimezone(timezone.utc)
