from ci_matrix.agent.record import Record
from ci_matrix.diagnosis.differences import differences, headline
from ci_matrix.vendors.model import Host
from tests.support.records import night


def told(good, bad):
    return [str(difference) for difference in differences(good, bad)]


def test_a_new_image_on_an_old_host():
    assert headline(night(0), night(1, "mismatch", release="1.20.0", job={"commit": "b" * 40})) == (
        "the image went from gaudi 1.19.0 to gaudi 1.20.0; the host stayed on driver 1.18.0 and firmware 1.18.0"
    )


def test_a_new_host_under_an_old_image():
    assert headline(night(0), night(1, "hung", driver="1.21.0")) == (
        "the host's driver went from 1.18.0 to 1.21.0; the image stayed on gaudi 1.19.0"
    )


def test_what_seldom_changes_comes_first():
    good = night(0, packages={"attrs": "24.1", "six": "1.16", "torch": "2.5.1"}, settings={"zero_stage": 2})
    bad = night(
        1,
        "failed",
        kernel="6.8.0",
        packages={"abc": "1.0", "attrs": "25.1", "torch": "2.6.0"},
        settings={"zero_stage": 3},
        job={"commit": "b" * 40},
    )
    assert told(good, bad) == [
        "the kernel went from 5.15.0 to 6.8.0",
        "the setting zero_stage went from 2 to 3",
        "torch went from 2.5.1 to 2.6.0",
        "the commit went from aaaaaaaaaaaa to bbbbbbbbbbbb",
        "attrs went from 24.1 to 25.1",
        "abc 1.0 was added",
        "six 1.16 was removed",
    ]


def test_the_machine_comes_first_for_a_fault():
    kinds = {
        verdict: differences(night(0), night(1, verdict, release="1.20.0", runner="runner-y"))[0].kind
        for verdict in ("runner-fault", "hung")
    }
    assert kinds == {"runner-fault": "runner", "hung": "software"}


def test_a_tag_that_moved_shows_in_the_digest():
    good, bad = night(0, image_digest="sha256:" + "1" * 64), night(1, image_digest="sha256:" + "2" * 64)
    assert told(good, bad) == ["the image's digest went from sha256:111111111111 to sha256:222222222222"]
    assert "image stayed" not in headline(good, bad)


def test_unknown_is_no_difference():
    known = night(0, settings={"tp": 2})
    vague = night(1, host=Host("gaudi"), software="gaudi", packages={}, settings={"tp": None})
    assert told(known, vague) == told(vague, known) == told(known, Record()) == told(Record(), known) == []
    assert headline(known, vague) == "nothing that both records hold differs"


def test_a_job_that_stopped_before_installing_removed_no_package():
    assert told(night(0), night(1, "mismatch", packages={"pip": "24"})) == []
    assert told(night(0), night(1, "ok", stage="preflight", packages={"pip": "24"})) == []
