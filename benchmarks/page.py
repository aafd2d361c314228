"""The web page with 10,000 queued jobs and a 1 GB log: `python -m benchmarks.page`."""

import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.harness import Gpud, Wire
from tests.web.support import Web, launch

JOBS, ROUNDS = 10_000, 9


def report(what, step, rounds=ROUNDS):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - start))
    print(f"{what:58} {statistics.median(times):7.1f} ms")


def measure(gpud, browser):
    gpud.start(8)
    gpud.await_log(gpud.submit("-n", "8", "-o", "out", "sh", "-c", "echo begun; exec sleep 9999"), "begun")
    block = b"".join(b"step %6d \x1b[32mloss 0.1234\x1b[0m %s\n" % (n, b"." * 60) for n in range(10_000))
    with (gpud.folder / "out").open("ab") as out:
        while out.tell() < 10**9:
            out.write(block)
        out.write(b"the end\n")
    with Wire(gpud.socket) as wire:
        for number in range(JOBS):
            command = [b"python", b"train.py", b"--seed=%d" % number]
            wire.call("submit", key=str(number), command=command, cwd=b"/", batch={"log": b"/dev/null"}, payload=b"")
    web = Web(gpud)

    def visit(place, text):
        page.goto("about:blank")
        page.goto(f"{web.url}#/{place}")
        page.wait_for_function("text => document.body.textContent.includes(text)", arg=text)

    def ask():
        gpud.call("show", job=1)

    report("The daemon's answer, with no browser", ask, 500)
    stalled = [web.open("/api/jobs/1/download", b"") for _ in range(20)]
    report(f"The same, with {len(stalled)} stalled downloads", ask, 500)
    page = browser.new_page(bypass_csp=True)
    report("Loading the first page, until the queue is drawn", lambda: visit("", "more behind these"))
    report("Loading the job's page, until the end of its log is drawn", lambda: visit("job/1", "the end"))
    report("Loading the timeline, until its lanes are drawn", lambda: visit("timeline", "GPU 7"))
    print(f"The server's peak memory: {web.peak_memory() >> 20} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="gpud-bench-") as folder, sync_playwright() as playwright:
        daemon = Gpud(Path(folder))
        try:
            measure(daemon, launch(playwright))
        finally:
            daemon.close()
