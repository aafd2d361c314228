"""A real `gpuctl web`, and a real Chromium to look at it."""

import http.client
import json
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.harness import PATIENCE, line_from

# Chromium would otherwise call its maker's servers.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


PHONE = {"viewport": {"width": 340, "height": 640}, "has_touch": True, "color_scheme": "dark"}


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def launch(playwright):
    return playwright.chromium.launch(executable_path=chromium(), args=QUIET)


@contextmanager
def tab(browser, web, place="", **options):
    """Whatever a test does in it, no script may fail, and nothing be asked of another server."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda entry: "Content Security" in entry.text and faults.append(entry.text))
        page.on("request", lambda request: request.url.startswith(web.base) or faults.append(request.url))
        page.goto(f"{web.url}#/{place}" if place else web.url)
        yield page
        assert not faults


def visit(page, place):
    page.evaluate("place => location.hash = `#/${place}`", place)


def fill_in(page, commands, **fields):
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Commands").fill(commands)
    page.locator("details").evaluate("details => details.open = true")
    for name, value in fields.items():
        if value is True:
            page.locator(f"[name={name}]").check()
        else:
            page.locator(f"[name={name}]").fill(value)


def submit(page, commands, **fields):
    fill_in(page, commands, **fields)
    button(page, "Submit").click()


def button(page, name):
    return page.get_by_role("button", name=name)


def row(page, job):
    return page.locator(f'tr[data-key="{job}"]')


def waiting(page):
    return page.locator("tr:has(.queued) td:first-child")


def assert_fits(page):
    """Nothing makes the page scroll sideways."""
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"], page.url


class Web:
    def __init__(self, gpud, *arguments, **options):
        self.process = gpud.spawn("web", *(arguments or ("--port", "0")), **options)
        self.url = line_from(self.process.stdout)
        self.port, self.token = urlsplit(self.url).port, self.url.rpartition("=")[2]
        self.base = f"http://127.0.0.1:{self.port}"

    def open(self, path, body=None, **headers):
        """The response, unread. A header that is None is not sent."""
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        given = {"Connection": "close"} | {name: value for name, value in headers.items() if value is not None}
        connection.request("GET" if body is None else "POST", path, data, given)
        return connection.getresponse()

    def api(self, path, body=None):
        with self.open(f"/api/{path}", body) as response:
            return json.load(response)

    def submit(self, commands, folder="", python="", as_sweep=False, host="", is_sure=False, **options):
        form = {"commands": commands, "folder": folder, "python": python, "as_sweep": as_sweep, "host": host}
        return self.api("jobs", form | {"options": options, "is_sure": is_sure})

    def job_of(self, commands, **fields):
        (job,) = self.submit(commands, **fields)["jobs"]
        return job

    def stop(self):
        self.process.terminate()
        assert "Traceback" not in self.process.communicate(timeout=PATIENCE)[1]

    def peak_memory(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
