"""Opens, edits and closes each workflow's issue of failing tests. Only a new failure notifies anyone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ci_matrix.agent.record import short_hash
from ci_matrix.diagnosis.examiner import Examiner
from ci_matrix.github import budget
from ci_matrix.github.model import Issue
from ci_matrix.watchdog import slack
from ci_matrix.watchdog.failing_tests import text
from ci_matrix.watchdog.failing_tests.catching_up import CatchUp, latest_ended
from ci_matrix.watchdog.failing_tests.stored import WorkflowTests
from ci_matrix.watchdog.issues import LABEL, NEW_ISSUES, Issues
from ci_matrix.watchdog.occurrences import LONG_AGO
from ci_matrix.watchdog.statuses import Ledger
from ci_matrix.watchdog.watchlist import Watched, Watchlist
from ci_matrix.watchdog.writer import Writer

_FEW_WORKFLOWS = 10  # with news; for more, no request is spent on commits or on the jobs that passed
_KEPT_FOR_TESTS = 12  # requests, which the rest of a sweep's reading leaves
_LAST_STEP = 8  # requests that one more job, and the writes after it, may take
_MOST_UNTOLD = 20


@dataclass(frozen=True)
class TestsEvent:
    """An issue of failing tests that a sweep opened, reopened, commented on or closed."""

    __test__ = False

    action: str
    issue: Issue
    new: Sequence[str] = ()  # the tests that have begun to fail

    def to_json(self) -> dict[str, Any]:
        reason = text.news(self.new) if self.new else "no test fails any more"
        issue = {"title": self.issue.title, "url": self.issue.html_url}
        return {"action": self.action, **issue, "reason": reason, "suspected": False, "withdrawn": False}


class TestTracker:
    """Keeps the issues of failing tests, with the requests that the rest of a sweep has left."""

    __test__ = False

    def __init__(
        self, examiner: Examiner, watchlist: Watchlist, issues: Issues, ledger: Ledger, writer: Writer
    ) -> None:
        self.events: list[TestsEvent] = []
        self._examiner, self._watchlist, self._issues = examiner, watchlist, issues
        self._ledger, self._writer = ledger, writer
        self._github, self._budget, self._failures = examiner.reader.github, examiner.reader.budget, writer.failures
        # By workflow. Should there be two, an open one counts.
        found = ((issue, WorkflowTests.read(issue.body)) for issue in issues.own)
        ours = sorted(((issue, marker) for issue, marker in found if marker), key=lambda pair: pair[0].state == "open")
        self._held = {marker.workflow: (issue, marker) for issue, marker in ours}

    def keep_requests(self) -> None:
        """Has the sweep's optional reading leave some requests, if any workflow may have news of its tests."""
        if any(map(self._is_due, self._watchlist.watched)):
            self._budget.promise(_KEPT_FOR_TESTS)

    def run(self, webhook: str) -> None:
        """Brings each issue up to date, and tells Slack of the new failures if there is a `webhook`."""
        if not self._github.repository.has_issues:
            self._failures.add(
                "issues-off", "tell of failing tests", "issues are turned off", "turn the repository's issues on"
            )
        if not self._issues.is_readable:
            return
        untold = self._take_untold() if webhook else []
        self._close_unwatched()
        due = list(filter(self._is_due, self._watchlist.watched))
        # Each sweep has another order, so that no workflow can hold up the rest for good.
        due.sort(key=lambda each: (not self._is_fresh(each), short_hash([each.workflow.id, str(self._examiner.now)])))
        for watched in due:
            if not self._update(watched, is_thorough=len(due) <= _FEW_WORKFLOWS):
                cause, fix = "the sweep had no requests to spare", "the next sweep goes on"
                self._failures.add("tests-wait", f"read all the tests of {watched.name}", cause, fix)
        if webhook:
            self._announce(webhook, [*untold, *(event for event in self.events if event.new)])

    def _held_for(self, watched: Watched) -> tuple[Issue | None, WorkflowTests]:
        """Returns a workflow's issue and what it stores, which is empty while there is no issue."""
        return self._held.get(watched.workflow.id) or (None, WorkflowTests(workflow=watched.workflow.id))

    def _is_due(self, watched: Watched) -> bool:
        """Says whether the workflow's latest run may have news. A green one has, only while its issue has failures."""
        if watched.is_meant_to_be_off or not any(run.finished for run in watched.runs):
            return False
        run, (_, marker) = latest_ended(watched), self._held_for(watched)
        if marker.judged == (run.id, run.run_attempt):
            return False
        if marker.has_failures:
            return True
        return (
            run.conclusion != "success"
            and run.ended > self._examiner.now - LONG_AGO
            and not self._ledger.has_read_tests(run)
        )

    def _is_fresh(self, watched: Watched) -> bool:
        """Says whether this is the first sweep to read the latest run. Later ones may spend far less."""
        run, (_, marker) = latest_ended(watched), self._held_for(watched)
        is_begun = marker.begun == (run.id, run.run_attempt)
        return not is_begun and run not in watched.settled and not self._ledger.has_begun(run)

    def _update(self, watched: Watched, is_thorough: bool) -> bool:
        """Reads a workflow's news and writes its issue. Returns False if requests were lacking."""
        ceiling = budget.FIRST_SWEEP_TARGET if self._is_fresh(watched) else budget.LATER_SWEEP_TARGET
        issue, old = self._held_for(watched)
        may_go_on = partial(self._budget.allows, ceiling - _LAST_STEP)
        actions = [event.action for event in self.events] + [event.action for event in self._issues.events]
        if not may_go_on() or (not issue and actions.count("open") >= NEW_ISSUES):
            return False
        spent = self._budget.spent
        with self._failures.attempt(f"read the tests of {watched.name}"):
            marker = CatchUp(self._examiner, watched, old, may_go_on, is_thorough).result()
            new = marker.new_since(old)
            if new or (issue and marker != old):
                self._write(watched, issue, marker, new)
            elif not issue and not marker.begun:
                self._ledger.note_tests_read(latest_ended(watched), self._budget.spent - spent + 2)
            return not marker.begun
        return True

    def _write(self, watched: Watched, issue: Issue | None, marker: WorkflowTests, new: Sequence[str]) -> None:
        """Writes the issue. GitHub tells nobody of an edit, so a new failure in an open issue gets a comment first."""
        fields: dict[str, Any] = {"body": text.body(marker, watched.name)}
        if not issue:
            action, fields = "open", fields | {"title": text.title(watched.name), "labels": [LABEL]}
        elif new and issue.state == "open":
            action, unanswered = "comment", self._failures.unanswered
            self._writer.write(
                f"comment on issue {issue.number}", partial(self._github.comment, issue.number, text.comment(new))
            )
            if self._failures.unanswered > unanswered:  # the next sweep finds the same news
                return
        elif new:
            action, fields = "reopen", fields | {"state": "open"}
        elif issue.state == "open" and not marker.has_failures and not marker.begun:
            action, fields = "close", fields | {"state": "closed"}
        else:
            action = "update"
        if saved := self._issues.save("update" if action == "comment" else action, issue, **fields):
            self._held[marker.workflow] = saved, marker
            self.events += [] if action == "update" else [TestsEvent(action, saved, new)]

    def _close_unwatched(self) -> None:
        """Closes the issues of workflows that are gone, turned off or no longer watched."""
        watched = {each.workflow.id for each in self._watchlist.watched if not each.is_meant_to_be_off}
        for issue, marker in self._held.values() if self._watchlist.knows_every_workflow else ():
            if issue.state == "open" and marker.workflow not in watched:
                old_text, empty = issue.body.partition("\n")[2], WorkflowTests(workflow=marker.workflow)
                body = (
                    f"{empty}\n**Over**: its workflow is gone, turned off or no longer watched. It was:\n\n{old_text}"
                )
                if saved := self._issues.save("close", issue, state="closed", body=body):
                    self.events.append(TestsEvent("close", saved))

    # Slack

    def _announce(self, webhook: str, events: Sequence[TestsEvent]) -> None:
        def keep() -> None:
            for event in events:
                workflow = next(key for key, (issue, _) in self._held.items() if issue.number == event.issue.number)
                self._set_untold(workflow, (*self._held[workflow][1].untold, *event.new)[:_MOST_UNTOLD], "keep")

        news = [(event.issue.title, event.issue.html_url, text.news(event.new)) for event in events]
        if news:
            slack.send(webhook, slack.tests_message(self._github.name, news), self._writer, keep)

    def _take_untold(self) -> list[TestsEvent]:
        """Returns the news that Slack refused. It is taken out of its issue first, so that none is sent twice."""
        held = [(workflow, issue, marker.untold) for workflow, (issue, marker) in self._held.items() if marker.untold]
        return [
            TestsEvent("comment", issue, new) for workflow, issue, new in held if self._set_untold(workflow, (), "take")
        ]

    def _set_untold(self, workflow: int, tests: tuple[str, ...], verb: str) -> bool:
        issue, marker = self._held[workflow]
        marker = marker.changed(untold=tests)
        saved = self._issues.save(
            f"{verb} the unsent news of", issue, body="\n".join([str(marker), issue.body.partition("\n")[2]])
        )
        if saved:
            self._held[workflow] = saved, marker
        return bool(saved)
