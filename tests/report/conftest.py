import pytest

from tests.support.tools import tool


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # only `--all` installs it

    with sync_playwright() as playwright:
        # No name resolves, so the browser itself reaches nothing either.
        yield playwright.chromium.launch(
            executable_path=tool("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture(scope="module")
def tab(browser):
    """Each new one would start a process."""
    return browser.new_page()


@pytest.fixture
def show(tab):
    """Opens a page, which must load nothing else and run no script."""
    events = []
    listeners = {
        "request": lambda request: events.append(request.url),
        "dialog": lambda dialog: (events.append("a script ran"), dialog.dismiss()),
    }

    def shown(path, *, width=1280, height=720, scheme="light"):
        tab.set_viewport_size({"width": width, "height": height})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(path.as_uri())
        assert events == [tab.url]
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield shown
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
