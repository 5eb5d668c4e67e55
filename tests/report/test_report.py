"""The page, in headless Chromium."""

from dataclasses import replace

import pytest

from tests.support.cli import ci_matrix
from tests.support.github_server import GitHubServer
from tests.support.records import MISMATCH, example_month, night, save

HOSTILE = '"><script>alert(1)</script><img src=//127.0.0.1:9/x onerror=alert(2)>{{ 7*7 }}' + "w" * 200


def opened(show, folder, records, **options):
    (folder / "records").mkdir()
    save(folder / "records", *records)
    assert ci_matrix(folder, "report", "--records", "records", "--out", "site").code == 0
    return show(folder / "site/index.html", **options)


@pytest.mark.system
def test_what_the_page_says(show, tmp_path):
    page = opened(show, tmp_path, example_month())
    first = page.locator(".cell").first
    assert first.locator(".nights > *").all_inner_texts() == [*"✓" * 9, "✕", *"✓" * 18, *"MM"]
    assert first.locator(".nights a").last.get_attribute("href").endswith("/actions/runs/1029")
    assert "install 1.19.1" in page.inner_text(".cause") and first.locator("svg .change").count() == 1
    assert page.locator("#losses tr", has_text="hung").inner_text().split()[-2:] == ["1", "4.0"]
    assert "570.124.06" in page.locator("#runners tr", has_text="h100-1").inner_text()
    assert "mismatch" in page.locator(".fit tr", has_text="runner-x").inner_text()
    assert page.locator("#warned figcaption").all_text_contents()[-2:] == ["Loss", "Tokens/s"]
    assert "Consider stall-timeout: 20m" in page.inner_text("body")


@pytest.mark.system
@pytest.mark.parametrize(
    ("scheme", "width", "background"), [("light", 1200, "rgb(255, 255, 255)"), ("dark", 360, "rgb(13, 17, 23)")]
)
def test_hostile_text_stays_text_and_the_page_fits_its_window(show, tmp_path, scheme, width, background):
    job = {"id": HOSTILE, "workflow": HOSTILE, "repository": HOSTILE, "server_url": "javascript:alert(3)//"}
    findings = [replace(MISMATCH, message=HOSTILE, fix=HOSTILE)]
    records = [
        night(0, job=job),
        night(1, "mismatch", job=job, runner=HOSTILE, image=HOSTILE, driver=HOSTILE, findings=findings),
    ]
    page = opened(show, tmp_path, records, scheme=scheme, width=width, height=800)
    assert HOSTILE in page.inner_text("h4") and page.locator("script, img, a:not([href^='#'])[href]").count() == 0
    assert page.evaluate("[document.documentElement.scrollWidth, getComputedStyle(document.body).backgroundColor]") == [
        width,
        background,
    ]


@pytest.mark.system
def test_saved_records_show_what_has_stopped_and_a_loss_that_a_pass_would_hide(show, tmp_path):
    records = [night(n, job={"id": "gone"}) for n in range(3)] + [night(n) for n in range(5)]
    page = opened(show, tmp_path, [*records, night(5, non_finite_metrics={"loss": "nan"})])
    assert page.inner_text("#stopped h4") == "nightly / gone last seen on 2026-03-03"
    assert "The loss ended as nan" in page.inner_text("#warned") and not page.locator("#passing").count()
    assert "This page shows how things stood then" in page.inner_text("body")


def test_from_github(tmp_path):
    with GitHubServer() as hub:
        workflow = hub.workflow()
        workflow.nights(40, 41)[0].record(night(0))
        job = workflow.run().job(
            "tests", "cancelled", annotations=["The job has exceeded the maximum execution time of 5h0m0s"]
        )
        assert ci_matrix(tmp_path, "report", "--out", ".", env=hub.env).code == 0
    page = (tmp_path / "index.html").read_text()
    assert f'<a class="bad" href="{job["html_url"]}"' in page and "HL-225" in page


def test_no_records_is_could_not_tell(tmp_path):
    assert (
        ci_matrix(tmp_path, "report", "--records", ".", "--out", "site").code == 3 and not (tmp_path / "site").exists()
    )
