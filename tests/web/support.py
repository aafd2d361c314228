"""A real `gpuctl web`, and a real Chromium to look at it."""

import http.client
import json
import shutil
from urllib.parse import urlsplit

from tests.support.harness import PATIENCE, line_from

# Chromium would otherwise call its maker's servers.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


def launch(playwright):
    return playwright.chromium.launch(executable_path=chromium(), args=QUIET)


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

    def submit(self, commands, folder="", python="", **options):
        return self.api("jobs", {"commands": commands, "folder": folder, "python": python, "options": options})

    def peak_memory(self):
        with open(f"/proc/{self.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
