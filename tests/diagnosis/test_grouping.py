"""Which results share an issue, or a heading on the fleet page."""

import pytest

from ci_matrix.diagnosis.grouping import group_by_cause
from tests.watchdog.plain_data import compared, occurrence


def causes_of(occurrences, open_keys):
    return group_by_cause([each.result for each in occurrences], open_keys)


def stuck(*labels):
    return occurrence("stuck-in-queue", runner="", labels=labels)


def fault(runner, *labels, rule="ecc"):
    return occurrence("runner-fault", runner=runner, labels=labels or ("gpu",), rule=rule)


def lost(runner, *labels):
    return fault(runner, *labels, rule="runner-lost")


def mismatch(version, *labels, verdict="mismatch", **more):
    """With no version, it is told by a log's message."""
    return occurrence(verdict, facts=compared(version) if version else (), labels=labels, **more)


def too_few_devices(*labels):
    return occurrence("mismatch", facts=(("subject", "devices"), ("expected", "8"), ("actual", "4")), labels=labels)


def schedules(verdict, count):
    return [occurrence(verdict, name="", workflow=number) for number in range(count)]


@pytest.mark.parametrize(
    ("occurrences", "issues"),
    [
        ([stuck("self-hosted", "GPU"), stuck("gpu", "linux"), stuck("gpu", "big"), stuck("tpu")], "aaab"),
        ([stuck(), stuck("gpu"), stuck("self-hosted")], "abc"),
        ([stuck("gpu", "big"), fault("x", "gpu"), stuck("gpu", "small")], "abc"),
        ([stuck("gpu", "big"), stuck("big"), stuck("gpu"), stuck("tpu", "gpu")], "aabb"),
        ([fault("x"), lost("X"), fault("y")], "aab"),
        ([fault("x"), fault("y", "gpu", "big"), fault("z"), fault("t", "tpu"), fault("u", rule="fan")], "aaabc"),
        ([fault("x", "gpu", "a"), fault("y", "gpu", "b"), fault("z", "gpu", "c"), occurrence()], "abcd"),
        ([fault(""), fault("").changed(workflow=2)], "ab"),
        ([lost("x"), lost("y")], "ab"),
        ([lost("x"), lost("y", "gpu", "big"), lost("z")], "aaa"),
        ([lost("x"), lost("y", "gpu", "big"), lost("z"), stuck("tpu")], "aaab"),
        ([stuck("gpu"), lost("x"), fault("y"), stuck("tpu")], "aabc"),
        ([stuck("gpu", "big"), lost("x", "gpu", "big"), fault("y", "gpu"), stuck("tpu")], "aabc"),
        ([mismatch("1.20", "gpu"), mismatch("1.20", "big", workflow=2), mismatch("1.21", "gpu")], "aab"),
        ([mismatch(None, "gpu"), mismatch(None, "gpu", workflow=2), mismatch(None, "big")], "aab"),
        ([mismatch("1.20", verdict="drift", workflow=number) for number in range(2)], "aa"),
        ([mismatch(None, "gpu"), mismatch("1.20", "gpu"), mismatch(None, "gpu", rule="x")], "abc"),
        ([too_few_devices("gpu"), too_few_devices("gpu"), too_few_devices("big")], "aab"),
        (
            [
                occurrence(name="tests (a)"),
                occurrence(name="tests (b)"),
                occurrence(name="lint"),
                occurrence(workflow=2),
            ],
            "aabc",
        ),
        (
            [
                occurrence(name="shard_1"),
                occurrence(name="shard_12"),
                occurrence(name="mi300"),
                occurrence(name="mi325"),
            ],
            "aabc",
        ),
        ([occurrence(workflow=number, runner=str(number)) for number in range(3)], "abc"),
        (schedules("missed", 2), "ab"),
        ([*schedules("missed", 3), *schedules("disabled", 3)], "aaabbb"),
    ],
)
def test_occurrences_with_the_same_letter_share_an_issue(occurrences, issues):
    keys = [cause.key for cause in causes_of(occurrences, ())]
    assert [keys.index(key) for key in keys] == [issues.index(letter) for letter in issues]


def test_a_pools_open_issue_goes_on_collecting():
    shared = causes_of([fault(runner) for runner in "xyz"], ())[0]
    assert causes_of([fault("w")], {shared.key}) == [shared] != causes_of([fault("w")], ())


@pytest.mark.parametrize(("labels", "title"), [(("b", "A"), "the runners of [a, b]"), ((), "a runner group")])
def test_an_outage_is_named_by_its_pool(labels, title):
    assert causes_of([stuck(*labels)], ())[0].title == f"stuck-in-queue: {title}"


def test_one_release_against_one_kind_of_device_is_one_cause_in_every_pool():
    facts = (("software", "cuda 13.0"), ("subject", "capability"), ("actual", "7.0"))
    one, other = causes_of([occurrence("mismatch", facts=facts, labels=(pool,)) for pool in ("gpu", "big")], ())
    assert one == other
