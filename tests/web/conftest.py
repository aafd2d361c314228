import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.harness import PATIENCE, need
from tests.web.support import Web, chromium, launch, tab

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def web(gpud):
    gpud.start(2)
    server = Web(gpud)
    yield server
    server.stop()


@pytest.fixture(scope="package")
def browser():
    need(chromium(), "chromium")
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser, web):
    with tab(browser, web) as first_page:
        yield first_page
