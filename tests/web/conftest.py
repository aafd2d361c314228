import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.harness import PATIENCE, need
from tests.web.support import Web, chromium, launch

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def web(gpud):
    gpud.start(2)
    server = Web(gpud)
    yield server
    server.process.terminate()
    assert "Traceback" not in server.process.communicate(timeout=PATIENCE)[1]


@pytest.fixture(scope="module")
def browser():
    need(chromium(), "chromium")
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser, web):
    """The first page. Whatever a test does, no script may fail, and nothing be asked of another server."""
    with browser.new_context() as context:
        tab, faults = context.new_page(), []
        tab.set_default_timeout(PATIENCE * 1000)
        tab.on("pageerror", faults.append)
        tab.on("dialog", faults.append)
        tab.on("console", lambda entry: "Content Security" in entry.text and faults.append(entry.text))
        tab.on("request", lambda request: request.url.startswith(web.base) or faults.append(request.url))
        tab.goto(web.url)
        yield tab
        assert not faults
