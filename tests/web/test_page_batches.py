"""Submitting a batch and arranging it, in a real browser."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.harness import finish
from tests.web.support import PHONE, button, fill_in, row, submit, tab, visit, waiting

pytestmark = pytest.mark.browser


def test_each_of_five_lines_is_seen_held_moved_and_cancelled(gpud, page):
    held = gpud.hold("-n", "2")
    submit(page, "\n".join(f"echo {word} >> order" for word in "abcde"), gpus="2", name="batch")
    expect(waiting(page)).to_have_text(list("23456"))
    expect(row(page, 4)).to_contain_text("echo c >> order")
    button(page, "Hold job 3").click()
    button(page, "Move job 6 to the front").click()
    button(page, "Cancel job 4").click()
    button(page, "End it").click()
    expect(waiting(page)).to_have_text(list("625"))
    finish(held)
    gpud.ok("wait", 6, 2, 5)
    assert (gpud.folder / "order").read_text().split() == list("ead")
    assert gpud.job(3)["state"] == "held"


def test_the_button_says_what_will_run_and_the_last_batch_leaves_nothing_behind(gpud, page):
    gpud.hold("-n", "2")
    five, submit_button = "\n".join(f"echo {number}" for number in range(5)), page.locator("button.primary")
    fill_in(page, five, array="0-2", name="old", time="1h")
    expect(submit_button).to_have_text("Submit 5 sweeps of 3 tasks")
    page.get_by_label("As one sweep").check()
    expect(submit_button).to_have_text("Submit a sweep of 3 tasks")
    submit_button.click()
    expect(page.get_by_role("table", name="Tasks").locator("td.what")).to_have_text(["echo 0", "echo 1", "echo 2"])

    fill_in(page, five)
    expect(submit_button).to_have_text("Submit 5 jobs")
    submit_button.click()
    expect(waiting(page)).to_have_count(6)
    jobs = [job for job in gpud.listing()["jobs"] if job["kind"] == "submit" and not (job["tasks"] or job["sweep"])]
    assert [(job["name"], job["demand"]["time"]) for job in jobs] == [(None, 3600)] * 5

    visit(page, "submit")
    button(page, "Fill in the last one").click()
    expect(page.get_by_label("Commands")).to_have_value(five)


def test_lines_run_in_the_chosen_folder_and_environment(gpud, page):
    work = gpud.folder / "my work"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", work / ".venv"], check=True)
    lines = "pwd\n\n# no task\npython -c 'import sys; print(sys.prefix)'"
    submit(page, lines, folder=str(work), time="12:00", as_sweep=True)
    expect(page.locator("form .problem")).to_contain_text("write 12h00m or 12m00s")
    expect(page.locator("#pythons option").first).to_have_attribute("value", str(work / ".venv"))

    page.reload()
    expect(page.get_by_label("Commands")).to_have_value(lines)
    submit(page, lines, python=".venv", time="1h")
    expect(page.get_by_text("2/2 done").first).to_be_visible()
    row(page, "1.1").get_by_role("link").click()
    expect(page.get_by_role("log")).to_have_text(str(work / ".venv"))
    assert gpud.ok("logs", "1.0") == f"{work}\n"


def test_a_grid_with_a_snapshot_runs_the_code_as_it_was(gpud, page):
    held = gpud.hold("-n", "2")
    (work := gpud.folder / "work").mkdir()
    (work / "train.sh").write_text('echo "old $1 $2"\n')
    fill_in(page, "bash train.sh {lr} {seed}", folder=str(work), param="lr=1e-3,3e-4\nseed=0-2", snapshot=True)
    button(page, "Submit a sweep of 6 tasks").click()
    expect(page.locator("#toast")).to_contain_text("frozen: 1 file")
    expect(page.get_by_role("columnheader")).to_contain_text(["Task", "State", "lr", "seed"])
    expect(row(page, "2.5").locator(".value")).to_have_text(["3e-4", "2"])
    (work / "train.sh").write_text("echo new\n")
    finish(held)
    gpud.ok("wait", 2)
    assert gpud.ok("logs", "2.5") == "old 3e-4 2\n"


def test_doubts_are_shown_first_and_submit_anyway_holds_only_for_what_was_checked(gpud, page):
    doubts = page.locator(".doubts")
    submit(page, "echo {lr}")
    expect(doubts).to_contain_text("{lr} is not replaced, because “Grid” is empty")
    page.get_by_label("Grid").fill("lr=[1, 2]")
    button(page, "Submit anyway").click()
    expect(doubts).to_contain_text("“Grid” gives lr the text '[1, 2]' as one value")
    button(page, "Submit anyway").click()
    expect(row(page, "1.0").locator(".value")).to_have_text("[1, 2]")


def test_a_refusal_is_seen_by_one_who_has_left_the_form(page):
    held_back = []
    page.route("**/api/jobs", lambda route: held_back.append(route))
    submit(page, "pyhton train.py")
    page.get_by_role("link", name="Now").click()
    expect(page.get_by_text("Nothing runs or waits.")).to_be_visible()
    held_back[0].continue_()
    expect(page.locator("#toast > :not(.fading)")).to_contain_text("command not found")
    page.get_by_role("link", name="Back to the form").click()
    expect(page.get_by_label("Commands")).to_have_value("pyhton train.py")


def test_a_refusal_is_seen_on_a_phone(browser, web):
    with tab(browser, web, "submit", **PHONE) as page:
        page.get_by_label("Commands").fill("pyhton train.py")
        page.keyboard.press("Control+Enter")
        expect(page.locator("form .problem")).to_be_in_viewport(ratio=1)


def test_a_refusal_names_fields_and_not_options(page):
    problem = page.locator("form .problem")
    submit(page, "true", folder="/nope")
    expect(problem).to_contain_text("check “Folder”")
    submit(page, "true", folder="", gpu_mem="a --time b")
    expect(problem).to_contain_text("“GPU memory”: cannot read 'a --time b'")
    submit(page, "true", gpu_mem="900G")
    expect(problem).to_contain_text("ask for at most --gpu-mem 80G")  # the daemon's words are not rewritten
    expect(page.get_by_title("--gpu-mem")).to_have_text("GPU memory")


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


def test_a_running_sweep_is_moved_held_and_cancelled(gpud, page):
    sweep, toast = gpud.submit("--array", "0-2", "sleep", "600"), page.locator("#toast")
    expect(row(page, sweep)).to_contain_text("2 running")
    gpud.submit("true")
    expect(row(page, sweep)).to_contain_text("next task at place 1")
    page.get_by_role("button", name=f"Move job {sweep} to the end").click()
    expect(toast).to_have_text(f"The next task of job {sweep} has place 2 in the queue")
    expect(row(page, sweep)).to_contain_text("next task at place 2")
    button(page, f"Hold job {sweep}").click()
    button(page, f"Let go job {sweep}").click()
    expect(button(page, f"Hold job {sweep}")).to_be_visible()
    page.get_by_role("button", name=f"Cancel job {sweep}").click()
    page.get_by_role("button", name="End it").click()
    expect(toast).to_have_text(f"Job {sweep} is ending")
