"""The page, in headless Chromium."""

from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from tests.support.cli import ci_matrix
from tests.support.github_server import GitHubServer
from tests.support.records import MISMATCH, example_month, night, save
from tests.support.tools import tool

HOSTILE = '"><script>alert(1)</script><img src=//127.0.0.1:9/x onerror=alert(2)>{{ 7*7 }}' + "w" * 200


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so the browser itself reaches nothing either.
        yield playwright.chromium.launch(
            executable_path=tool("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


def opened(browser, folder, records, **options):
    (folder / "records").mkdir()
    save(folder / "records", *records)
    assert ci_matrix(folder, "report", "--records", "records", "--out", "site").code == 0
    page, events = browser.new_page(**options), []
    page.on("request", lambda request: events.append(request.url))
    page.on("dialog", lambda dialog: (events.append("a script ran"), dialog.dismiss()))
    page.goto((folder / "site/index.html").as_uri())
    assert events == [page.url]
    return page


def test_what_the_page_says(browser, tmp_path):
    page = opened(browser, tmp_path, example_month())
    first = page.locator(".cell").first
    assert first.locator(".nights > *").all_inner_texts() == [*"✓" * 9, "✕", *"✓" * 18, *"MM"]
    assert first.locator(".nights a").last.get_attribute("href").endswith("/actions/runs/1029")
    assert "install 1.19.1" in first.inner_text() and first.locator("svg .change").count() == 1
    assert page.locator("#losses tr", has_text="hung").inner_text().split()[-2:] == ["1", "4.0"]
    assert "570.124.06" in page.locator("#runners tr", has_text="h100-1").inner_text()
    assert "mismatch" in page.locator(".fit tr", has_text="runner-x").inner_text()
    assert page.locator("figcaption").all_text_contents()[-2:] == ["Loss", "Tokens/s"]
    assert "Consider stall-timeout: 20m" in page.inner_text("body")


@pytest.mark.parametrize(
    ("scheme", "width", "background"), [("light", 1200, "rgb(255, 255, 255)"), ("dark", 360, "rgb(13, 17, 23)")]
)
def test_hostile_text_stays_text_and_the_page_fits_its_window(browser, tmp_path, scheme, width, background):
    job = {"id": HOSTILE, "workflow": HOSTILE, "repository": HOSTILE, "server_url": "javascript:alert(3)//"}
    findings = [replace(MISMATCH, message=HOSTILE, fix=HOSTILE)]
    records = [
        night(0, job=job),
        night(1, "mismatch", job=job, runner=HOSTILE, image=HOSTILE, driver=HOSTILE, findings=findings),
    ]
    page = opened(browser, tmp_path, records, color_scheme=scheme, viewport={"width": width, "height": 800})
    assert HOSTILE in page.inner_text("h3") and page.locator("script, img, a:not([href^='#'])[href]").count() == 0
    assert page.evaluate("[document.documentElement.scrollWidth, getComputedStyle(document.body).backgroundColor]") == [
        width,
        background,
    ]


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
