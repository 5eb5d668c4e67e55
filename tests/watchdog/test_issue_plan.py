"""Which issues are opened, changed and closed, and the cap on new ones."""

import json

import pytest

from ci_matrix.github.model import Issue
from ci_matrix.watchdog.issues import OVERFLOW, TrackedIssue, plan
from ci_matrix.watchdog.occurrences import Action, Marker, Outcome, read_marker
from ci_matrix.watchdog.older_releases import converted
from tests.watchdog.plain_data import NOW, compared, occurrence

PASSED = {"outcome": Outcome.PASSED}


class Tracker:
    """Keeps issues from one plan to the next, as GitHub would."""

    def __init__(self):
        self.issues = {}

    def add(self, marker, state="open", number=None):
        number = number or len(self.issues) + 1
        self.issues[number] = TrackedIssue(Issue(number=number, state=state), marker)
        return number

    def close(self, number):
        self.add(self.issues[number].marker, "closed", number)

    def sweep(self, *found, update=lambda each: each):
        """Gives the state of each issue that was written."""
        written = {}
        for change in plan(list(self.issues.values()), found, update, NOW):
            state = "closed" if change.closes else "open"
            written[self.add(change.marker, state, change.tracked and change.tracked.issue.number)] = state
        return written

    def occurrences(self, number):
        return self.issues[number].marker.occurrences


@pytest.fixture
def tracker():
    return Tracker()


def all_pass(each):
    return each.changed(**PASSED)


def unlike(count, hours=9):
    return [occurrence(hours=hours, workflow=number, execution=f"{number}-{hours}") for number in range(count)]


def fault(runner, hours=9):
    return occurrence("runner-fault", hours, f"on {runner}", runner=runner, rule="ecc")


@pytest.mark.parametrize(
    ("facts", "written"),
    [({}, {1: "open"}), (PASSED, {}), (PASSED | {"was_run_again": True}, {1: "closed"}), ({"hours": 24 * 31}, {})],
)
def test_what_is_worth_an_issue(tracker, facts, written):
    assert tracker.sweep(occurrence(**facts)) == written and tracker.sweep(occurrence(**facts)) == {}


def test_an_issue_closes_when_all_that_it_hit_has_recovered(tracker):
    tracker.sweep(occurrence(name="tests (a)"), occurrence(name="tests (b)"))
    assert tracker.sweep(update=lambda each: all_pass(each) if "(a)" in each.job else each) == {1: "open"}
    assert tracker.sweep(update=all_pass) == {1: "closed"} and tracker.sweep(update=all_pass) == {}


def test_a_closed_issue_stays_closed_until_any_of_its_jobs_is_hit_again(tracker):
    old = occurrence(name="tests (a)"), occurrence(name="tests (b)")
    tracker.sweep(occurrence(name="other"))
    tracker.sweep(*old)
    tracker.close(1)
    tracker.close(2)
    assert tracker.sweep(*old) == {}
    assert tracker.sweep(*old, occurrence(hours=3, name="tests (a)")) == {2: "open"}


def test_an_issue_that_a_person_reopened_closes_again_if_all_is_well(tracker):
    tracker.sweep(occurrence(was_run_again=True, **PASSED))
    tracker.add(tracker.issues[1].marker, "open", 1)
    assert tracker.sweep() == {1: "closed"}


def test_an_open_issue_is_preferred_to_a_closed_one_that_holds_the_same(tracker):
    tracker.sweep(occurrence())
    tracker.add(tracker.issues[1].marker)
    tracker.close(1)
    assert tracker.sweep() == {} and tracker.sweep(occurrence(hours=3)) == {2: "open"}


def test_only_news_of_an_occurrence_is_worth_an_edit(tracker):
    tracker.sweep(occurrence(reason="3h", ended=None))
    assert tracker.sweep(occurrence(reason="4h", ended=None)) == {}
    assert (
        tracker.sweep(occurrence(reason="5h", actions={Action.CANCEL: ""})) == {1: "open"}
        and tracker.occurrences(1)[0].reason == "5h"
    )
    assert (
        tracker.sweep(occurrence(actions={Action.RETRY: ""}, hours=9)) == {1: "open"}
        and len(tracker.occurrences(1)[0].actions) == 2
    )


def test_an_action_is_noted_on_an_occurrence_that_is_over(tracker):
    tracker.sweep(fault("x"))
    tracker.sweep(update=all_pass)
    assert tracker.sweep(all_pass(fault("x")).changed(actions={Action.RELEASE: ""}), update=all_pass) == {1: "closed"}


def test_issues_that_turn_out_to_share_a_cause_are_joined_with_their_nights(tracker):
    tracker.sweep(occurrence(hours=200))
    tracker.sweep(fault("a", 99), fault("b", 75))
    tracker.sweep(fault("b", 51))
    tracker.sweep(fault("b", 27))
    assert tracker.sweep(fault("c")) == {2: "open", 3: "closed"}
    assert len(tracker.issues[2].marker.nights) == 5 and tracker.occurrences(3) == ()


def test_an_issue_whose_occurrences_turn_out_unlike_keeps_only_one_cause(tracker):
    tracker.sweep(occurrence(name="tests (a)"), occurrence(name="tests (b)"))
    assert tracker.sweep(occurrence("mismatch", name="tests (a)", facts=compared("1.2"))) == {1: "open", 2: "open"}
    assert [each.job for each in tracker.occurrences(1)] == ["tests (b)"]


@pytest.mark.parametrize(("causes", "in_the_last"), [(20, 1), (21, 2), (50, 31)])
def test_a_sweep_opens_at_most_twenty(tracker, causes, in_the_last):
    assert len(tracker.sweep(*unlike(causes))) == 20 and len(tracker.occurrences(20)) == in_the_last
    assert (tracker.issues[20].marker.key == OVERFLOW.key) is (causes > 20) and tracker.sweep(*unlike(causes)) == {}


def test_the_cap_counts_only_new_issues_and_favours_large_causes(tracker):
    tracker.sweep(*unlike(15))
    assert len(tracker.sweep(*unlike(35))) == 20 and all(len(tracker.occurrences(each)) == 1 for each in tracker.issues)
    large = [occurrence(hours=1, name=f"tests ({row})", workflow=99) for row in "ab"]
    tracker.sweep(*unlike(60), *large)
    assert tuple(large) in map(tracker.occurrences, tracker.issues)


def test_a_cause_leaves_the_shared_issue_when_it_strikes_again(tracker):
    tracker.sweep(*unlike(22))
    again = tracker.occurrences(20)[0].changed(execution="again", at=NOW)
    assert tracker.sweep(again) == {20: "open", 21: "open"}
    assert tracker.issues[20].marker.key == OVERFLOW.key and len(tracker.occurrences(20)) == 2


def test_the_shared_issue_is_used_again(tracker):
    tracker.sweep(*unlike(21))
    tracker.sweep(update=all_pass)
    assert tracker.sweep(*unlike(50, 3)[29:])[20] == "open" and len(tracker.issues) == 39


def test_an_issue_keeps_the_first_occurrence_the_latest_and_those_that_were_acted_on(tracker):
    found = [
        occurrence(hours=99),
        occurrence(hours=75),
        occurrence(hours=51, actions={Action.CANCEL: ""}),
        occurrence(hours=27, ended=None),
        occurrence(),
    ]
    tracker.sweep(*found)
    kept = [(each.execution, each.outcome) for each in tracker.occurrences(1)]
    assert kept == [("tests-9", None), ("tests-27", None), ("tests-51", Outcome.AGAIN), ("tests-99", Outcome.AGAIN)]


def test_an_old_occurrence_is_forgotten_only_once_it_is_over(tracker):
    tracker.sweep(occurrence())
    marker = tracker.issues[1].marker
    old = [
        occurrence(hours=999, name="tests (a)"),
        occurrence(hours=900, name="tests (b)"),
        occurrence(hours=900, name="tests (c)", **PASSED),
    ]
    tracker.add(marker.model_copy(update={"occurrences": (*old, occurrence(name="tests (d)", **PASSED))}), number=1)
    tracker.sweep()
    assert sorted(each.job[7] for each in tracker.occurrences(1)) == ["a", "b", "d"]


def first_release(of):
    """Returns the marker of the issue that the first release opened for an occurrence, once it is loaded."""
    stored = {"key": of.job, "workflow": 1, "verdict": of.verdict, "at": of.at.timestamp(), "jobs": [of.job_key]}
    body = f"<!-- ci-matrix {json.dumps(stored)} -->\n- [`{of.job}`](https://github.example) on `{of.runner}`, today"
    return read_marker(converted(Issue(number=1, body=body), None).body)


def test_the_first_releases_issue_waits_for_news_of_its_own_jobs(tracker):
    tracker.add(first_release(occurrence()))
    assert tracker.sweep() == {1: "open"}  # once, to take its cause's key
    assert tracker.sweep() == {} and tracker.sweep(occurrence(name="other")) == {2: "open"}
    assert tracker.sweep(occurrence(), occurrence(name="other")) == {1: "open"} and tracker.occurrences(1) == (
        occurrence(),
    )


def test_the_first_releases_issue_closes_when_its_jobs_have_passed(tracker):
    tracker.add(first_release(occurrence()))
    assert tracker.sweep(update=all_pass) == {1: "closed"} and tracker.issues[1].marker.holds(occurrence())


def test_the_first_releases_issues_for_one_cause_become_one(tracker):
    faults = [occurrence("runner-fault", name=name) for name in "ab"]
    for each in faults:
        tracker.add(first_release(each))
    assert tracker.sweep(*faults) == {1: "open", 2: "closed"}


def test_an_issue_keeps_nights_whose_occurrences_it_has_dropped_and_a_comparison_only_while_it_holds(tracker):
    tracker.sweep(occurrence(hours=99), occurrence(hours=75), occurrence(hours=51))
    tracker.add(tracker.issues[1].marker.model_copy(update={"comparison": "of the latest night"}), number=1)
    assert tracker.sweep() == {} and tracker.sweep(occurrence()) == {1: "open"}
    assert (len(tracker.issues[1].marker.nights), tracker.issues[1].marker.comparison) == (4, "")


def suspicion(hours=3, name="tests", **facts):
    return occurrence(hours=hours, name=name, suspected=True, **facts)


def test_a_suspicion_that_may_be_withdrawn_takes_no_earlier_ones_place(tracker):
    tracker.sweep(suspicion(30), suspicion(ended=None))
    assert [each.outcome for each in tracker.occurrences(1)] == [None, None]


def test_an_issue_is_suspected_once_all_that_was_proven_is_over():
    proven, going = occurrence(name="tests (a)"), suspicion(name="tests (b)", ended=None)
    assert [Marker(key="", occurrences=(each, going)).is_suspected for each in (proven, all_pass(proven))] == [
        False,
        True,
    ]


def test_a_proven_night_outlasts_a_suspicion_of_the_same_night(tracker):
    going = suspicion(27, "tests (b)", ended=None)
    tracker.sweep(occurrence(hours=51, name="tests (a)"), occurrence(hours=27, name="tests (a)"), going)
    tracker.sweep(occurrence(hours=3, name="tests (a)"))
    tracker.sweep(update=lambda each: each.changed(outcome=Outcome.WITHDRAWN) if each.suspected else each)
    assert len(tracker.issues[1].marker.nights) == 3


def test_a_suspicion_that_has_ended_takes_the_place_only_of_another(tracker):
    tracker.sweep(occurrence(hours=51), suspicion(27), suspicion(3))
    assert [(each.suspected, each.outcome) for each in tracker.occurrences(1)] == [(False, None), (True, None)]


def test_a_fault_is_worth_an_issue_though_its_job_has_passed_on_another_runner(tracker):
    assert tracker.sweep(all_pass(fault("x"))) == {1: "open"}


def test_a_row_that_has_been_read_loses_only_the_line_that_it_was_not(tracker):
    inferred = occurrence(is_inferred=True, lines=("not read",))
    tracker.sweep(inferred)
    assert tracker.sweep(inferred) == {}
    tracker.sweep(occurrence(lines=("it hung",)))
    assert tracker.occurrences(1) == (occurrence(),)


def test_a_job_whose_start_has_been_corrected_is_listed_once(tracker):
    tracker.sweep(occurrence(job_id=7, actions={Action.CANCEL: ""}), occurrence(job_id=8, execution="its twin"))
    tracker.sweep(occurrence(job_id=7, execution="corrected"))
    listed = {each.execution: bool(each.actions) for each in tracker.occurrences(1)}
    assert listed == {"corrected": True, "its twin": False}


def test_a_retired_issue_points_only_to_the_cause_that_took_it_over(tracker):
    tracker.sweep(fault("a"), fault("b"), occurrence())
    *_, retired = plan(list(tracker.issues.values()), [fault("c")], lambda each: each, NOW)
    assert retired.is_retired and len(retired.moved_to) == 1
