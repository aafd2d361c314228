"""`gpuctl web --on POOL`, in a real browser."""

import signal

import pytest
from playwright.sync_api import expect

from tests.support.harness import assert_refused, until
from tests.web.pool import pool_of
from tests.web.support import PHONE, Web, assert_fits, button, fill_in, row, submit, tab, visit


@pytest.fixture
def hosts(gpud):
    with pool_of(gpud, a=2, b=1) as daemons:
        yield daemons


@pytest.fixture
def web(gpud, hosts):
    server = Web(gpud, "--port", "0", "--on", "lab")
    yield server
    server.stop()


@pytest.mark.browser
def test_a_day_on_two_hosts(hosts, page):
    title = page.get_by_role("heading", level=1)
    expect(title).to_have_text("3 of 3 GPUs free · 0 waiting")
    hosts["a"].hold("-n", "2")
    expect(page.get_by_role("article", name="GPU 1 of a")).to_contain_text("#a:1")

    submit(page, "echo $GPUD_SOCKET; test -n \"$MENDED\" || { echo 'KeyError: 7'; exit 2; }")
    expect(title).to_contain_text("Job b:1 failed, exit 2")
    expect(page.get_by_role("log")).to_contain_text(str(hosts["b"].socket))
    expect(page.locator("main .problem")).to_contain_text("KeyError: 7")
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.path().read_text() == hosts["b"].ok("logs", 1)
    button(page, "Retry job b:1").click()
    page.get_by_label("Variables").fill("MENDED=1")
    button(page.get_by_role("dialog"), "Retry").click()
    page.locator(".family").get_by_role("link", name="job b:2").click()
    expect(title).to_contain_text("Job b:2 done")

    fill_in(page, "sleep 601\nsleep 602")
    page.get_by_label("Host").select_option("a")
    expect(page.get_by_label("Python environment")).to_have_count(0)
    button(page, "Submit 2 jobs").click()
    button(page, "Move job a:3 up").click()
    expect(page.locator("#toast")).to_contain_text("Job a:3 has place 1")
    expect(page.get_by_role("table", name="Ended").locator("td:first-child")).to_have_text(["b:2", "b:1"])

    visit(page, "timeline")
    page.get_by_role("group", name="Timeline of b").focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(row(page, "b:R1")).to_contain_text("upcoming")
    assert [len(host.listing()["reservations"]) for host in hosts.values()] == [0, 1]
    visit(page, "usage")
    expect(page.locator(".report td:nth-child(7)")).to_have_text(["3"])


@pytest.mark.browser
def test_a_host_that_hangs_is_named_and_holds_up_no_other(hosts, web, browser):
    with tab(browser, web, **PHONE) as page:
        title = page.get_by_role("heading", level=1)
        expect(title).to_contain_text("3 of 3")
        hosts["b"].daemon.send_signal(signal.SIGSTOP)
        job = hosts["a"].hold().job
        expect(row(page, f"a:{job}")).to_contain_text("running")
        expect(title).to_have_text("1 of 2 GPUs free · 0 waiting · 1 host unknown")
        expect(page.get_by_role("region", name="b")).to_contain_text("b does not answer")
        assert_fits(page)
        hosts["b"].daemon.send_signal(signal.SIGCONT)
        expect(title).to_have_text("2 of 3 GPUs free · 0 waiting")


def test_a_sweep_is_spread_and_only_the_pools_hosts_are_reached(hosts, web):
    assert web.submit("echo {x}", param="x=1-3") == {"jobs": ["a:1", "b:1"], "said": []}
    until(lambda: web.api("jobs/b:1")["state"] == "done")
    assert [task["params"] for task in web.api("jobs/b:1")["listed"]["rows"]] == [{"x": "3"}]
    for reply, words in (
        (web.api("jobs/1"), "cannot tell which host"),
        (web.api("jobs/c:1"), "this page is for a, b"),
        (web.submit("true", host="c"), "this page is for a, b"),
        (web.submit("true", python=".venv"), "on another host"),
        (web.submit("true", gpus="3"), "cannot use any host"),
    ):
        assert words in reply["error"]["message"]


def test_slurm_has_no_page(gpud):
    (gpud.folder / "gpud").mkdir()
    (gpud.folder / "gpud/targets.toml").write_text("[hpc]\nslurm = true\n")
    gpud.env["XDG_CONFIG_HOME"] = str(gpud.folder)
    assert_refused(gpud.ctl("web", "--on", "hpc"), 2, "Slurm", "ls --watch")
