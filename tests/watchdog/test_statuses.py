"""Which commit statuses are written, over which."""

import pytest

from ci_matrix.github.budget import Budget
from ci_matrix.github.errors import PartialFailures, RefusedError
from ci_matrix.watchdog.occurrences import Action
from ci_matrix.watchdog.statuses import Statuses
from ci_matrix.watchdog.writer import Writer
from tests.watchdog.plain_data import case, job, occurrence, run, watched


class Commit:
    """Stands for GitHub, with the statuses of one commit."""

    def __init__(self):
        self.present, self.budget, self.is_readable = {}, Budget(), True

    def statuses(self, sha):
        if not self.is_readable:
            raise RefusedError("no", "ask", 403)
        return dict(self.present)

    def set_status(self, sha, status):
        self.present[status.context.lower()] = status
        self.written.append(f"{status.state} {status.description.partition(':')[0]}")

    def reader(self):
        return Statuses(self, Writer(PartialFailures(), dry_run=False))

    def sweep(self, *cases, actions=(), has_issues=True, was_marked=True, is_current=True):
        self.written, actions = [], dict.fromkeys(actions, "")
        marked = [each for each in cases if is_current and each.result.verdict in ("hung", "mismatch")]
        occurrences = {each.job.execution: occurrence(actions=actions) for each in marked}
        self.reader().keep([watched(*cases)], occurrences, lambda each: was_marked, has_issues)
        return self.written


def night(verdict, hours=9, name="tests", its_run=None, **facts):
    its_job = job(name, hours=hours).model_copy(update={"html_url": f"https://github.example/{name}/{hours}"})
    return case(its_run or run(hours), its_job, verdict, **facts)


@pytest.mark.parametrize(
    ("cases", "facts", "written"),
    [
        ([night("hung")], {}, []),
        ([night("hung")], {"actions": [Action.CANCEL]}, ["failure hung, cancel requested"]),
        ([night("mismatch")], {}, ["failure mismatch"]),
        ([night("mismatch")], {"is_current": False}, []),
        ([night("hung", 3), night("hung")], {}, ["failure hung"]),
        ([night("hung"), night("passed", 30)], {}, []),
        ([night("passed", 3)], {}, ["success passed"]),
        ([night("passed", 3)], {"was_marked": False}, []),
        ([night("passed", 3, is_complete=False)], {}, []),
        ([night("passed", 3, "never marked")], {}, []),
        ([night("failed", 3)], {}, []),
        ([night("running", 3)], {}, []),
        ([night("failed")], {}, ["failure failed"]),
        ([night("running"), night("passed", 30)], {}, ["success running"]),
    ],
)
def test_what_is_written_over_a_hang(cases, facts, written):
    commit = Commit()
    assert commit.sweep(night("hung")) == ["failure hung"]
    assert commit.sweep(*cases, **facts) == written
    assert commit.sweep(*cases, **facts) == []


@pytest.mark.parametrize("later", [night("passed", 3), night("failed", 6)])
def test_a_mark_that_was_lifted_stays_so(later):
    commit = Commit()
    commit.sweep(night("hung"))
    assert [commit.sweep(night("passed", 6)), commit.sweep(later)] == [["success passed"], []]


@pytest.mark.parametrize(("requests", "has_issues", "count"), [(289, True, 20), (290, True, 10), (290, False, 20)])
def test_ten_of_a_run_and_on_a_costly_night_ten_in_all(requests, has_issues, count):
    commit, runs = Commit(), (run(), run())
    commit.budget.spent = requests
    rows = [night("hung", name=f"{each.id} ({row})", its_run=each) for each in runs for row in range(11)]
    assert len(commit.sweep(*rows, has_issues=has_issues)) == count


def test_a_status_remembers_what_was_done_about_its_own_job():
    commit, hung = Commit(), night("hung")
    commit.sweep(hung, actions=[Action.CANCEL])
    assert [commit.reader().actions(each.result) for each in (hung, night("hung", 3))] == [{Action.CANCEL: ""}, {}]
    commit.is_readable = False
    assert (commit.reader().actions(hung.result), commit.sweep(night("mismatch"))) == ({}, [])


def test_a_recovery_takes_no_marks_turn():
    commit = Commit()
    commit.sweep(night("hung"))
    commit.budget.spent = 290
    assert len(commit.sweep(night("passed", 3), *(night("hung", name=name) for name in "abcdefghij"))) == 11
