"""The page, in a real browser."""

import json
import random
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from gpuctl.web.redraws import thinned
from gpuctl.web.shapes import overview
from tests.client.test_suspended_views import WHY, gpu, machine, suspended
from tests.support.harness import as_user, finish, need_root
from tests.web.support import Web

pytestmark = pytest.mark.browser

GATED = "echo attempt $GPUD_ATTEMPT; g=gate$GPUD_JOB_ID; until [ -s $g ]; do sleep 0.02; done; echo bye; exit $(cat $g)"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def submit(page, commands, **fields):
    page.get_by_role("link", name="Submit", exact=True).click()
    page.get_by_label("Commands").fill(commands)
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_role("button", name="Submit").click()


def row(page, job):
    return page.locator(f'tr[data-key="{job}"]')


def waiting(page):
    return page.locator("tr:has(.queued) td:first-child")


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
    expect(title).to_contain_text("Job 2 failed 3")
    expect(page.locator("section", has_text="Events")).to_contain_text("exit status 3")

    page.get_by_role("button", name="Retry").click()
    page.get_by_role("link", name="job 4").click()
    expect(title).to_contain_text("Job 4 running")
    expect(page.get_by_role("img", name=re.compile(r"mean use 0%"))).to_be_visible()
    page.get_by_role("link", name="Usage").click()
    expect(page.locator(".lane").first.get_by_role("link").first).to_have_accessible_name(re.compile("#1 |short jobs"))
    expect(page.get_by_role("table", name="GPU-hours by user").locator("td").nth(4)).to_have_text("3")


def test_many_lines_run_in_the_chosen_folder_and_environment(gpud, page):
    work = gpud.folder / "my work"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work / ".venv"], check=True)
    lines = "pwd\n\n# no task\npython -c 'import sys; print(sys.prefix)'"
    submit(page, lines, folder=str(work), time="12:00")
    expect(page.locator("form .problem")).to_contain_text("write 12h00m or 12m00s")
    expect(page.locator("#pythons option").first).to_have_attribute("value", str(work / ".venv"))

    page.reload()
    expect(page.get_by_label("Commands")).to_have_value(lines)
    submit(page, lines, python=".venv", time="1h")
    expect(page.get_by_text("2/2 done").first).to_be_visible()
    page.locator(".tasks").get_by_role("link", name="1 done").click()
    expect(page.get_by_role("log")).to_have_text(str(work / ".venv"))
    assert gpud.ok("logs", "1.0") == f"{work}\n"


def test_a_refusal_names_fields_and_not_options(page):
    problem = page.locator("form .problem")
    submit(page, "true", folder="/nope")
    expect(problem).to_contain_text("check “Folder”")
    submit(page, "true", folder="", gpu_mem="a --time b")
    expect(problem).to_contain_text("“GPU memory”: cannot read 'a --time b'")
    submit(page, "true", gpu_mem="900G")
    expect(problem).to_contain_text("ask for at most --gpu-mem 80G")  # the daemon's words are not rewritten
    expect(page.get_by_title("--gpu-mem")).to_have_text("GPU memory")


def test_markup_stays_text(gpud, page):
    gpud.gated("--name", MARKUP, script=f"echo '{MARKUP}'; printf '\\033]8;;javascript:alert(3)\\007link\\n'")
    gpud.submit("-n", "2", "echo", MARKUP)
    for place, text in (
        ("", "article"),
        ("", 'tr[data-key="2"]'),
        ("job/1", ".log"),
        ("job/1", "dl"),
        ("usage", ".lane"),
    ):
        page.evaluate("place => location.hash = `#/${place}`", place)
        expect(page.locator(text).first).to_contain_text(MARKUP)
        expect(page.locator("main img, main script, .log a")).to_have_count(0)


def test_colours_and_progress_bars_are_drawn_as_on_a_terminal(gpud, page):
    job = gpud.gated("-o", "out")
    gpud.await_log(job, "attempt")
    page.goto(f"{page.url}#/job/{job}")
    lines = page.get_by_role("log").locator("> div")

    def write(data, *expected):
        with (gpud.folder / "out").open("ab") as out:
            out.write(data)
        expect(lines).to_have_text(["attempt 1", *expected])

    write(b"outer 10%\r\ninner 10% and more\r", "outer 10%", "inner 10% and more")
    write(b"inner 99%\x1b[K\x1b[A\router 20%\n\n\xff \xe2\x96", "outer 20%", "inner 99%", "\ufffd")
    write(b"\x88 \x1b[38;2;1", "outer 20%", "inner 99%", "\ufffd \u2588")
    write(b";2;3mrgb\x1b[0;1;31m rex\bd\x1b[m.", "outer 20%", "inner 99%", "\ufffd \u2588 rgb red.")
    expect(lines.get_by_text("rgb", exact=True)).to_have_css("color", "rgb(1, 2, 3)")
    expect(lines.get_by_text("red", exact=True)).to_have_css("font-weight", "700")
    (gpud.folder / "out").write_text("begun anew\n")
    expect(lines).to_have_text(["begun anew"])


def log_of(gpud, page, text):
    gpud.ok("wait", gpud.submit("-o", "out", "true"))
    (gpud.folder / "out").write_text(text)
    page.goto(f"{page.url}#/job/1")
    return page.get_by_role("log").locator("> div")


def test_a_colours_arguments_are_not_taken_for_codes(gpud, page):
    codes = {"space": "38:2::255:0:0", "bare": "38:2:255:0:0", "index": "38:5:196", "curly": "4:3", "off": "4;4:0"}
    codes |= {"under": "4;58;5;3"}
    lines = log_of(gpud, page, "".join(f"\x1b[0;{code}m{word}\n" for word, code in codes.items()))
    for word in ("space", "bare", "index"):
        expect(lines.get_by_text(word)).to_have_css("color", "rgb(255, 0, 0)")
    for word, line in (("curly", "underline"), ("under", "underline"), ("off", "none")):
        expect(lines.get_by_text(word)).to_have_css("text-decoration-line", line)
        expect(lines.get_by_text(word)).to_have_css("font-style", "normal")


def test_progress_bars_do_not_crowd_out_the_lines_before_them(gpud, page):
    bar = "".join(f"\r{step} {'#' * 80}" for step in range(3000))
    nested = "".join(f"\router {step}\n\rinner {step}\x1b[A" for step in range(5000))
    lines = log_of(gpud, page, "".join(f"epoch {epoch}\n{bar}\n" for epoch in range(5)) + nested)
    epochs = [line for epoch in range(5) for line in (f"epoch {epoch}", f"2999 {'#' * 80}")]
    expect(lines).to_have_text([*epochs, "outer 4999", "inner 4999"])
    expect(page.get_by_role("button", name="Earlier")).to_be_disabled()
    with (gpud.folder / "out").open("a") as out:
        out.write("\n\nthe end\n")
    expect(lines).to_have_text([*epochs, "outer 4999", "inner 4999", "the end"])


def test_leaving_out_what_is_overwritten_changes_nothing_that_is_drawn(page):
    words = ["a", "bb", "cccc", "é█", "\r", "\r", "\r", "\n", "\b", "\t"]
    words += [f"\x1b[{code}" for code in ("A", "2A", "F", "K", "2K", "1K", "3C", "31m", "1m", "0m")]
    chance, cases = random.Random(0), []
    for _ in range(2000):
        data = "".join(chance.choices(words, k=25)).encode()
        cut = chance.randrange(len(data))
        cases.append([list(data), list(thinned(data[:cut])[0] + thinned(data[cut:])[0])])
    assert sum(len(thin) < len(data) for data, thin in cases) > 1000
    differing = """async (cases) => {
      const { Screen } = await import("/static/screen.js");
      const drawn = (bytes) => {
        const screen = new Screen(document.createElement("div"));
        screen.write(Uint8Array.from([...Array(50).fill(10), ...bytes, 33]));
        const cells = (line, row) => line.cells.flatMap((cell, at) => (cell ? [row, at, cell, line.styles[at]] : []));
        return String(screen.lines.flatMap(cells));
      };
      return JSON.parse(cases).filter(([data, thin]) => drawn(data) !== drawn(thin));
    }"""
    assert [list(map(bytes, case)) for case in page.evaluate(differing, json.dumps(cases))] == []


def test_a_missing_log_is_explained_and_cannot_be_downloaded(gpud, page):
    download = page.get_by_role("button", name="Download")
    expect(log_of(gpud, page, "hello\n")).to_have_text(["hello"])
    page.get_by_role("button", name="Follow").click()  # so that the page does not notice by itself
    (gpud.folder / "out").unlink()
    for act in (download.click, page.reload):
        act()
        expect(page.get_by_text("It may have been moved or deleted.")).to_be_visible()
        expect(download).to_be_disabled()
    gpud.hold("-n", "2")
    page.evaluate("job => location.hash = `#/job/${job}`", job := gpud.submit("true"))
    expect(page.get_by_text("There is no log yet.")).to_be_visible()
    expect(download).to_be_disabled()
    gpud.ok("cancel", job)
    expect(page.get_by_text("It never started")).to_be_visible()


def test_a_long_log_is_paged_with_no_line_lost(gpud, page):
    gpud.ok("wait", gpud.submit("seq", "2500"))
    page.goto(f"{page.url}#/job/1")
    lines = page.get_by_role("log").locator("> div")
    for button, first, last in (
        ("Earlier", 501, 1500),
        ("Start", 1, 1000),
        ("Later", 1001, 2000),
        ("Follow", 1501, 2500),
    ):
        page.get_by_role("button", name=button).click()
        expect(lines.first).to_have_text(str(first))
        expect(lines.last).to_have_text(str(last))
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_text() == gpud.ok("logs", 1)


def test_jobs_are_reordered_from_the_keyboard(gpud, page):
    held = gpud.hold("-n", "2")
    for _ in range(4):
        gpud.submit("-n", "2", "sh", "-c", "echo $GPUD_JOB_ID >> order")
    expect(waiting(page)).to_have_text(list("2345"))
    page.get_by_role("button", name="Move job 5 up").focus()
    for order in ("2354", "2534"):  # the focus goes with the job
        page.keyboard.press("Enter")
        expect(waiting(page)).to_have_text(list(order))
    for name, order in (("4 to the front", "4253"), ("2 to the end", "4532"), ("4 down", "5432")):
        page.get_by_role("button", name=f"Move job {name}").press("Space")
        expect(waiting(page)).to_have_text(list(order))
    finish(held)
    gpud.ok("wait", 2, 3, 4, 5)
    assert (gpud.folder / "order").read_text().split() == list("5432")


def test_hold_keeps_the_focus(gpud, page):
    gpud.hold("-n", "2")
    job = gpud.submit("true")
    page.get_by_role("button", name=f"Hold job {job}").focus()
    for name in ("Let go", "Hold"):
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name=f"{name} job {job}")).to_be_focused()


def test_a_running_sweep_is_moved_and_cancelled(gpud, page):
    sweep, toast = gpud.submit("--array", "0-2", "sleep", "600"), page.locator("#toast")
    expect(row(page, sweep)).to_contain_text("2 running")
    gpud.submit("true")
    expect(row(page, sweep)).to_contain_text("next task at place 1")
    page.get_by_role("button", name=f"Move job {sweep} to the end").click()
    expect(toast).to_have_text(f"The next task of job {sweep} has place 2 in the queue")
    expect(row(page, sweep)).to_contain_text("next task at place 2")
    page.get_by_role("button", name=f"Cancel job {sweep}").click()
    page.get_by_role("button", name="End it").click()
    expect(toast).to_have_text(f"Job {sweep} is ending")


def test_a_sweep_shows_how_each_task_stands(gpud, page):
    script = "test {task} != 1 || exit 4; test {task} -lt 3 || sleep 600"
    sweep = gpud.submit("--array", "0-999999", "sh", "-c", script)
    for task in (8, 5000):
        gpud.ok("cancel", f"{sweep}.{task}")
    page.goto(f"{page.url}#/job/{sweep}")
    states = {0: "done", 1: "failed 4", 2: "done", 3: "running", 4: "running", 8: "cancelled", 5000: "cancelled"}
    expect(page.locator(".tasks a")).to_have_text([f"{n} {states.get(n, 'queued')}" for n in (*range(200), 5000)])
    expect(page.get_by_text("And 999,799 more tasks.")).to_be_visible()
    gpud.ok("cancel", sweep)
    expect(page.locator(".tasks .cancelled")).to_have_count(198)


def test_a_task_of_many_lines_shows_its_own_command(web, page):
    sweep = web.submit("sleep 601\nsleep 602\nsleep 603")["job"]
    expect(page.get_by_role("article", name="GPU 1")).to_contain_text("sleep 602")
    for ref, subtitle, detail in (
        (sweep, "sleep 601 and 2 more", "one of the lines submitted, for each task"),
        (f"{sweep}.1", "sleep 602", "sleep 601 and 2 more"),
        (f"{sweep}.2", "shown once it starts", "shown once it starts"),
    ):
        page.evaluate("ref => location.hash = `#/job/${ref}`", ref)
        expect(page.locator("p.cut")).to_contain_text(subtitle)
        expect(page.locator("section", has_text="Details")).to_contain_text(detail)


def test_another_users_job_has_no_buttons_and_no_log(gpud, browser):
    need_root()
    gpud.start(2, socket_mode="0666")
    job = gpud.gated(script="echo secret")
    web = Web(gpud, user=as_user(61234))
    with browser.new_page() as page:
        page.goto(f"{web.url}#/job/{job}")
        expect(page.get_by_text("Only root can read its log.")).to_be_visible()
        expect(page.locator("main button")).to_have_count(0)
    for path, body in (("log", None), ("cancel", {}), ("retry", {}), ("first", {})):
        assert "error" in web.api(f"jobs/{job}/{path}", body)
    assert gpud.job(job)["state"] in ("queued", "running")


def test_a_slice_is_plotted_alone_and_its_gpu_is_not_counted(gpud, browser):
    gpud.start("mig")
    job = gpud.submit("--type", "1g", "sleep", "600")
    with browser.new_page() as page:
        page.goto(Web(gpud).url)
        expect(page.get_by_role("heading", level=1)).to_contain_text("4 of 5 GPUs free")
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
        ("job/1", ".log div"),
        ("job/2", "dl"),
    ):
        page.evaluate("place => location.hash = `#/${place}`", place)
        expect(page.locator(f"main {shown}").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 340, place
    light, dark = "rgb(245, 246, 248)", "rgb(18, 21, 26)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Theme").select_option("Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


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
    page.route("**/api/overview*", lambda route: route.fulfill(json=overview(reply) | {"waiting": 0, "page": 50}))
    expect(row(page, 1).locator("td:nth-child(3), td:nth-child(5)")).to_have_text(["suspended", "1h"])
    expect(row(page, 1)).to_contain_text(WHY)
    expect(row(page, 2).locator(".resuming")).to_have_text("resuming 70%")
    expect(page.get_by_role("article", name="GPU 0")).to_contain_text("alice #1 suspended")
