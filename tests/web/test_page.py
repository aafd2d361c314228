"""The page, in a real browser."""

import json
import re
import signal
import time

import pytest
from playwright.sync_api import expect

from gpuctl.web.shapes import overview, whole_job
from gpud.core.state.model import Sample
from gpud.server.trends import Trends
from gpud.store import trends as stored
from gpud.store.folder import Folder
from tests.client.test_suspended_views import WHY, gpu, machine, suspended
from tests.support.driver import CUDA_JOB
from tests.support.harness import as_user, finish, need_root, until
from tests.web.past import DAY, HOUR, give_past
from tests.web.support import PHONE, Web, assert_fits, button, row, submit, tab, visit

pytestmark = pytest.mark.browser

GATED = "echo attempt $GPUD_ATTEMPT; g=gate$GPUD_JOB_ID; until [ -s $g ]; do sleep 0.02; done; echo bye; exit $(cat $g)"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def test_a_day_in_the_lab(gpud, page):
    title, log = page.get_by_role("heading", level=1), page.get_by_role("log")
    expect(title).to_have_text("2 of 2 GPUs free · 0 waiting")
    expect(page.get_by_text("Nothing runs or waits.")).to_be_visible()
    held = gpud.hold("-n", "2")

    submit(page, GATED, name="first")
    expect(title).to_contain_text("Job 2 queued")
    expect(page.locator(".reason")).to_contain_text("needs 1 GPU, none is free; held by")
    submit(page, "sleep 600", name="second", gpus="2")
    expect(title).to_contain_text("Job 3 queued")
    page.get_by_role("link", name="Now").click()
    expect(page.get_by_role("article", name="GPU 1")).to_contain_text("#1")
    page.get_by_role("button", name="Cancel job 3").click()
    page.get_by_role("button", name="End it").click()
    expect(page.get_by_role("table", name="Ended")).to_contain_text("cancelled")

    finish(held)
    row(page, 2).get_by_role("link").click()
    expect(title).to_contain_text("Job 2 running")
    expect(log).to_have_text("attempt 1")

    gpud.kill()
    expect(page.locator("#trouble")).to_contain_text("gpud is away")
    gpud.open_gate(2, 3)
    expect(log).to_contain_text("bye")
    gpud.start()
    expect(page.locator("#trouble")).to_be_empty()
    expect(title).to_contain_text("Job 2 failed, exit 3")
    expect(page.locator("section", has_text="Events")).to_contain_text("exit status 3")

    page.get_by_role("button", name="Retry").click()
    page.get_by_role("dialog").get_by_role("button", name="Retry").click()
    page.locator("#toast").get_by_role("link", name="job 4").click()
    expect(title).to_contain_text("Job 4 running")
    expect(page.get_by_role("img", name=re.compile(r"mean use 0%$"))).to_be_visible()  # the GPU's peak is not the job's
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".lane").get_by_role("link", name="#4 first")).to_be_attached()
    page.get_by_role("link", name="Usage").click()
    expect(page.get_by_role("table", name="GPU-hours by user").locator("td").nth(6)).to_have_text("3")


def test_markup_stays_text(gpud, page):
    gpud.gated("--name", MARKUP, script=f"echo '{MARKUP}'; printf '\\033]8;;javascript:alert(3)\\007link\\n'")
    gpud.submit("-n", "2", "echo", MARKUP)
    for place, text in (
        ("", "article"),
        ("", 'tr[data-key="2"]'),
        ("job/1", ".log"),
        ("job/1", "dl"),
        ("timeline", ".lane"),
    ):
        visit(page, place)
        expect(page.locator(text).first).to_contain_text(MARKUP)
        expect(page.locator("main img, main script, .log a")).to_have_count(0)


def test_another_users_job_has_no_buttons_and_no_log(gpud, browser):
    need_root()
    gpud.start(2, socket_mode="0666")
    job = gpud.gated(script="echo secret")
    web = Web(gpud, user=as_user(61234))
    with browser.new_page() as page:
        page.goto(f"{web.url}#/job/{job}")
        expect(page.get_by_text("Only root can read its log.")).to_be_visible()
        expect(page.locator("main").get_by_role("button")).to_have_count(0)
    for path, body in (("log", None), ("cancel", {}), ("retry", {}), ("first", {})):
        assert "error" in web.api(f"jobs/{job}/{path}", body)
    assert gpud.job(job)["state"] in ("queued", "running")


def test_a_slice_is_plotted_alone_and_is_not_counted_as_a_gpu(gpud, browser):
    gpud.start("mig")
    job = gpud.submit("--type", "1g", "sleep", "600")
    with browser.new_page() as page:
        page.goto(Web(gpud).url)
        expect(page.get_by_role("heading", level=1)).to_contain_text("1 of 1 GPU free · 3 of 4 MIG slices free")
        label = page.locator("article:has(.leased)").get_attribute("aria-label")
        row(page, job).get_by_role("link").click()
        expect(page.locator(".large .card strong")).to_have_text([label])
        gpud.ok("cancel", job)
        gpud.await_state(job, "cancelled")
        page.reload()
        expect(page.locator(".large .card strong")).to_have_text([label])


def test_it_fits_a_phone_and_follows_the_theme(gpud, page):
    gpud.gated("--name", "x" * 200, script=f"echo {'y' * 300}")
    gpud.submit("-n", "2", "echo", "z" * 500)
    page.set_viewport_size({"width": 340, "height": 640})
    for place, shown in (
        ("", ".jobs"),
        ("submit", "form"),
        ("usage", ".report"),
        ("timeline", ".lane"),
        ("job/1", ".log div"),
        ("job/2", "dl"),
    ):
        visit(page, place)
        expect(page.locator(f"main {shown}").first).to_be_visible()
        assert_fits(page)
    light, dark = "rgb(245, 246, 248)", "rgb(18, 21, 26)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_now_has_the_time_left_and_the_next_booking_and_a_phone_shows_jobs_at_once(gpud, browser):
    gpud.start(4)
    job = gpud.gated("--gpu-ids", "0", "--time", "2h")
    gpud.ok("wait", without_gpu := gpud.submit("-n", "0", "true"))
    gpud.ok("reserve", "--gpu-ids", "1", "--from", "+3h", "--time", "1h")
    with tab(browser, Web(gpud), **PHONE) as page:
        for shown in (row(page, job), page.get_by_role("article", name="GPU 0")):
            expect(shown).to_contain_text("1h59m left")
        expect(page.get_by_role("article", name="GPU 1")).to_contain_text(re.compile("booked for .*, in 2h59m"))
        expect(row(page, job)).to_be_in_viewport(ratio=1)
        expect(page.locator("#zone")).to_be_empty()
        visit(page, f"job/{without_gpu}")
        expect(page.get_by_text("It asked for no GPU.")).to_be_visible()


def test_it_says_what_is_wrong(gpud, web, page):
    expect(page).to_have_url(f"{web.base}/")
    page.goto(f"{web.base}/#/job/99")
    expect(page.locator("main .problem")).to_contain_text("cannot find job 99")
    gpud.daemon.send_signal(signal.SIGSTOP)
    expect(page.locator("#trouble")).to_contain_text("it does not answer")
    gpud.daemon.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_empty()

    web.process.terminate()
    expect(page.locator("#trouble")).to_contain_text("gpuctl web cannot be reached")
    again = Web(gpud, "--port", web.port)
    expect(page.locator("#trouble")).to_contain_text("token is no longer valid")
    page.goto(again.url)
    expect(page.get_by_role("heading", level=1)).to_contain_text("2 of 2")


def test_a_suspended_job_is_shown_with_its_gpu_and_its_time_stands_still(page):
    reply = machine([gpu(0, uuid="GPU-0", suspended=[1])], [suspended(), suspended(2, "resuming", 0.7)])
    view = overview(reply) | {"waiting": 0, "page": 50, "hosts": [{"target": None}]}
    page.route("**/api/overview*", lambda route: route.fulfill(json=view))
    expect(row(page, 1).locator("td:nth-child(3), td:nth-child(5)")).to_have_text(["suspended", "1h"])
    expect(row(page, 1)).to_contain_text(WHY)
    expect(row(page, 2).locator(".resuming")).to_have_text("resuming 70%")
    expect(page.get_by_role("article", name="GPU 0")).to_contain_text("alice #1 suspended")


def test_a_job_is_suspended_and_resumed(gpud, make_driver, browser):
    driver = make_driver(1)
    gpud.env |= driver.env
    job = gpud.start(driver=driver, poll="100ms").submit("--time", "1h", *CUDA_JOB, "--gate", "gate")
    gpud.await_log(job, "\n")  # it prints its pid once it has filled its memory
    with tab(browser, Web(gpud)) as page:
        button(page, f"Suspend job {job}").click()
        expect(page.get_by_role("article", name="GPU 0")).to_contain_text(f"#{job} suspended")
        gpud.await_gpus("free")
        visit(page, f"job/{job}")
        expect(page.locator("section", has_text="Details")).to_contain_text("in RAM; it goes on with GPU 0")
        button(page, f"Resume job {job}").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"Job {job} running")
        expect(button(page, f"Suspend job {job}")).to_be_visible()
    assert (gpud.job(job)["suspended"], len(gpud.job(job)["suspensions"])) == (None, 1)


def test_a_refusal_to_suspend_stays_until_it_is_closed(gpud, page):
    job = gpud.gated()
    button(page, f"Suspend job {job}").click()
    expect(page.locator("#toast > :not(.fading) .problem")).to_contain_text(f"cannot suspend job {job}")
    button(page, "Close the message").click()
    expect(page.locator("#toast")).to_be_empty()


def test_a_share_names_its_limit_and_cannot_be_suspended(gpud, page):
    job = gpud.gated("--share", "--gpu-mem", "5G")
    visit(page, f"job/{job}")
    expect(page.get_by_text("It shares a GPU. Its limit: variables only")).to_be_visible()
    expect(page.locator("main .actions button")).to_have_text(["Cancel"])


def test_a_job_that_goes_on_for_its_containers_says_so(gpud, page):
    """tests/system/containers has real ones. Here a real job's reply is given the mark."""
    job = gpud.gated()
    gpud.await_log(job, "attempt")
    reply = gpud.call("show", job=job, events=True)["ok"]
    reply["job"]["lingering"] = True
    page.route(f"**/api/jobs/{job}?*", lambda route: route.fulfill(json=whole_job(reply, None)))
    visit(page, f"job/{job}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("running, containers only")
    expect(page.locator(".reason")).to_have_text("its command has ended, and it goes on while its containers run")
    expect(page.locator("main .actions button")).to_have_text(["Cancel"])


def test_usage_is_that_of_the_report_and_keeps_up(gpud, browser):
    # A month of whole days, as on a calendar, would leave out the first of these.
    give_past(gpud, [("alice", 0, 30 * DAY - 600, 30 * DAY - 600 - 3 * HOUR), ("bob", 1, 5 * HOUR, 3 * HOUR)])
    gpud.start(2)
    with tab(browser, Web(gpud), "usage") as page:
        held = page.locator(".report td:nth-child(3)")
        expect(held).to_have_text(["3.0", "2.0", "5.0"])
        expect(page.locator(".period")).to_contain_text("as in gpuctl report --since 30d")
        assert json.loads(gpud.ok("report", "--since", "30d", "--json"))["total"]["gpu_seconds"] == pytest.approx(
            5 * HOUR, 0.01
        )
        gpud.ok("run", "true")
        expect(page.locator(".report tfoot td:nth-child(7)")).to_have_text("3")
        page.get_by_label("Period").select_option("7 days")
        expect(held).to_have_text(["2.0", "0.00", "2.0"])


def test_plots_outlast_a_restart_of_the_daemon(gpud, browser):
    (file := gpud.folder / "machine.toml").write_text('[[gpu]]\n[[gpu.process]]\npid = 1\nmemory = "30G"\n')
    gpud.start(file)
    web = Web(gpud)
    until(lambda: web.api("trends?span=60")[""]["gpus"])
    gpud.stop()
    file.write_text("[[gpu]]\n")
    gpud.start()
    with tab(browser, web) as page:
        expect(page.get_by_role("article")).to_contain_text("memory 0.0G")
        expect(page.get_by_role("img", name="peak memory 30.0G")).to_be_visible()
        # Over a week, one point of the plot has the readings of both daemons, and their mean is lower.
        page.get_by_label("Time shown in the plots").select_option("A week")
        with page.expect_response(re.compile("span=604800")):
            page.reload()
        expect(page.get_by_role("img", name="peak memory 30.0G")).to_be_visible()


def test_readings_that_an_earlier_release_stored_without_peaks_still_count(gpud, browser):
    uuid = gpud.start(1).listing()["gpus"][0]["uuid"]
    gpud.stop()
    earlier = Trends()
    earlier.take_in({uuid: Sample(0, None, memory_used=30 << 30)}, time.time() - 60)
    stored.write(Folder(gpud.state), [series for series in earlier.copy_as_series() if series.name != "memory_peak"])
    gpud.start()
    with tab(browser, Web(gpud)) as page:
        expect(page.get_by_role("img", name="peak memory 30.0G")).to_be_visible()
