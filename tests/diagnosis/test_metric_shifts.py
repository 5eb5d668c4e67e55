"""`explain` says when a night's throughput, memory or loss leaves its cell's usual spread."""

import random

import pytest

from ci_matrix.diagnosis.metric_shifts import metric_notes, shifts
from ci_matrix.diagnosis.model import NIGHTS
from tests.support.cli import ci_matrix
from tests.support.github_server import GitHubServer
from tests.support.records import night, save

SPEEDS = (7280, 7310, 7250, 7300, 7290)


def trained(number, speed=7290, verdict="passed", *, facts=None, **metrics):
    usual = {"step": 20, "loss": 7.5, "memory_gib": 51.2, "tokens_per_second": speed, "tflops": speed / 20}
    return night(number, verdict, metrics=usual | metrics, **facts or {})


USUAL = [trained(number, speed) for number, speed in enumerate(SPEEDS)]


@pytest.mark.parametrize(
    ("record", "moved"),
    [
        (trained(9, 7200), []),
        (trained(9, 6500), ["throughput fell 10.8% to 6,500 tokens/s"]),
        (trained(9, 8000), ["throughput rose 9.7% to 8,000 tokens/s"]),
        (trained(9, memory_gib=51.9), []),
        (trained(9, memory_gib=64.0, loss=6.0), ["memory rose 25.0% to 64 GiB", "loss fell 20.0% to 6"]),
        (trained(9, 6500, step=100, loss=5.0), ["throughput fell 10.8% to 6,500 tokens/s"]),
        (trained(9, 900, "failed", step=1, loss=11.0), []),
        (trained(9, verdict="failed", loss=9.0), ["loss rose 20.0% to 9"]),
        (night(9), []),
    ],
)
def test_what_has_moved(record, moved):
    assert [str(shift).partition(", beyond")[0] for shift in shifts(record, USUAL)] == moved


def test_the_spread_is_the_cells_own_and_of_its_recent_nights():
    noisy = [trained(number, speed) for number, speed in enumerate((6400, 7900, 7000, 7600, 6800))]
    assert not shifts(trained(9, 6000), noisy)
    assert shifts(trained(9, 6500), [*USUAL, *USUAL, trained(8, 900)])
    assert not shifts(trained(9, 6500), [*USUAL * 20, *[trained(8, 6500)] * NIGHTS])
    assert (
        str(shifts(trained(9), [trained(0, loss=0)] * 3)[0])
        == "loss rose to 7.5, beyond the usual spread around 0 over 3 nights"
    )


def test_noise_alone_is_seldom_called_a_move():
    rng = random.Random(1)
    nights = [trained(0, rng.gauss(7000, 350)) for _ in range(1000)]
    alarms = sum(bool(shifts(nights[last], nights[last - NIGHTS : last])) for last in range(NIGHTS, len(nights)))
    assert alarms < 10


def test_what_cannot_be_compared_is_said():
    assert not shifts(trained(9, 900), USUAL[:2]) and shifts(trained(9, 900), USUAL[:3])
    assert metric_notes(trained(9), USUAL[:2])[0].endswith(": throughput, memory, loss")
    assert metric_notes(trained(9, step=100), USUAL)[0].endswith("passed: loss")
    assert metric_notes(trained(9), USUAL[:3]) == metric_notes(night(9), []) == []
    assert metric_notes(night(9, non_finite_metrics={"loss": "nan"}), USUAL) == ["its loss is nan"]


def test_a_move_is_shown_beside_what_changed_since_the_last_usual_night(tmp_path):
    changed = {"driver": "1.19.1", "settings": {"zero_stage": 3}}
    earlier = [trained(number, speed, facts={"settings": {"zero_stage": 2}}) for number, speed in enumerate(SPEEDS * 2)]
    unlike = [trained(10, 900, "failed"), trained(11, 900, facts={"job": {"event": "pull_request"}})]
    save(tmp_path, *earlier, *unlike, trained(12, 6510, facts=changed), trained(13, 6500, facts=changed))
    result = ci_matrix(tmp_path, "explain", ".")
    assert result.code == 0 and result.out.splitlines()[1:3] == [
        "  moved: throughput fell 10.8% to 6,500 tokens/s, beyond the usual spread around 7,290 over 11 nights",
        "  since the last good run: the host's driver went from 1.18.0 to 1.19.1; the image stayed on gaudi 1.19.0",
    ]
    assert "the setting zero_stage went from 2 to 3" in result.out
    (job,) = ci_matrix(tmp_path, "explain", ".", "--format", "json").json["jobs"]
    assert (job["shifts"][0]["metric"], job["shifts"][0]["value"]) == ("tokens_per_second", 6500)
    assert job["last_good"]["run_id"] == 1009


@pytest.mark.parametrize(("ending", "verdict"), [("success", "passed"), ("failure", "failed")])
def test_a_run_on_github_is_compared_with_its_earlier_nights(tmp_path, ending, verdict):
    with GitHubServer() as hub:
        workflow = hub.workflow()
        for job, record in zip(workflow.nights(*[40] * len(USUAL)), USUAL, strict=True):
            job.record(record)
        run = workflow.run()
        run.job("tests", ending).record(trained(9, 6500, verdict, facts={"driver": "1.19.1"}))
        (job,) = ci_matrix(tmp_path, "explain", run["id"], "--format", "json", env=hub.env).json["jobs"]
    assert [(shift["subject"], shift["usual"]["nights"]) for shift in job["shifts"]] == [("throughput", 5)]
    assert job["differences"][0]["after"] == "1.19.1"
