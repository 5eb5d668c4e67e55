"""A sweep with much to write is cut off after each write, and the next must leave what one whole sweep would have."""

import itertools
from collections import Counter

from ci_matrix.github.transport import Transport
from tests.support.cli import ci_matrix
from tests.support.github_server import GitHubServer
from tests.watchdog.nights import TEST_FAILURE, lost_a_device, mismatched, timed_out


def busy_night(hub, sweep):
    """The next sweep has to open, reopen, close and join issues, tell of a re-run, and note the runs that it read."""
    mends, returns, flaky, *others = map(hub.workflow, ("mends", "returns", "flaky", "a", "b", "c", "red"))
    timed_out(mends, 9)
    timed_out(returns, 9)
    lost_a_device(others[0].run(hours_ago=9), runner="runner-a")
    lost_a_device(others[1].run(hours_ago=8), runner="runner-b")
    sweep()
    next(issue for issue in hub.issues if "returns" in issue["title"])["state"] = "closed"
    mends.run().job()
    timed_out(returns)
    timed_out(flaky).run.rerun(hours_ago=1).job()
    lost_a_device(others[2].run(), runner="runner-c")
    red = others[3].run()
    mismatched(red)
    for name in "abcdefghij":
        red.job(name, "failure", log=TEST_FAILURE)


def test_the_next_sweep_finishes_the_work_and_repeats_none(tmp_path, monkeypatch, clock):
    send, left = Transport._send, []
    for last in itertools.count(1):
        with GitHubServer(over_http=False) as hub:
            hub.check_replies, writes = False, itertools.count(1)

            def send_or_die(transport, verb, *arguments, writes=writes, last=last):
                response = send(transport, verb, *arguments)
                if verb != "GET" and next(writes) == last:
                    raise SystemExit(137)
                return response

            def sweep(hub=hub):
                return ci_matrix(tmp_path, "watchdog", env=hub.env).code

            monkeypatch.setattr(Transport, "_send", send)
            busy_night(hub, sweep)
            monkeypatch.setattr(Transport, "_send", send_or_die)
            was_cut_off = sweep() == 137
            assert sweep() == 0
            issues = sorted((issue["state"], issue["body"].count("]("), issue["title"]) for issue in hub.issues)
            left.append((issues, Counter((status["context"], status["state"]) for status in hub.statuses)))
        if not was_cut_off:
            break
    assert last > 10 and left == [left[-1]] * last
