"""Sweeps, their failures and retries, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.harness import until
from tests.web.support import PHONE, assert_fits, button, row, tab, visit

pytestmark = pytest.mark.browser


FAILS_IN_TWO_WAYS = """
case $GPUD_PARAM_BATCH-$GPUD_PARAM_SEED-$MENDED in
256-2[78]-) echo "torch.OutOfMemoryError: CUDA out of memory"; exit 1;;
32-29-) echo "KeyError: 'loss'"; exit 2;;
esac
"""


def jobs_made(gpud):
    return [job["id"] for job in gpud.listing()["jobs"] + gpud.call("history")["ok"]["jobs"] if not job["sweep"]]


def test_failures_come_first_by_cause_and_are_retried_with_changes(gpud, web, page, browser):
    grid = ["--param", "batch=32,256", "--param", "seed=0-29"]
    sweep = gpud.submit("--share", "--gpu-mem", "10G", *grid, "sh", "-c", FAILS_IN_TWO_WAYS)
    plot = gpud.submit("-n", "0", "--after", sweep, "echo", "plotted")
    gpud.await_state(plot, "cancelled")
    with tab(browser, web, f"job/{sweep}", **PHONE) as phone:
        expect(row(phone, f"{sweep}.57")).to_be_in_viewport()
        assert_fits(phone)
    visit(page, f"job/{sweep}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("3 of 60 failed")
    expect(page.locator(".cause .group")).to_contain_text(
        ["CUDA out of memory2 tasks · all with batch=256", "KeyError: 'loss'"]
    )
    expect(page.locator(".cause .badge")).to_have_text(["failed, exit 1", "failed, exit 1", "failed, exit 2"])
    expect(row(page, f"{sweep}.29")).to_be_in_viewport()
    expect(row(page, f"{sweep}.29").locator(".value")).to_have_text(["32", "29"])

    dialog = page.get_by_role("dialog")
    button(page, "Retry these: CUDA").click()
    expect(dialog).to_contain_text("This runs 2 tasks of 60 again: those with this cause.")
    expect(dialog.get_by_label("GPU memory")).to_have_value("20G")
    dialog.get_by_label("Variables").fill("MENDED=1")
    dialog.get_by_label("Time limit").fill("soon")
    button(dialog, "Retry 2 tasks").click()
    expect(dialog.locator(".problem")).to_contain_text("“Time limit”: cannot read 'soon'")
    dialog.get_by_label("Time limit").fill("")
    button(dialog, "Retry 2 tasks").click()
    expect(page.get_by_text("2 mended by a retry")).to_be_visible()
    (retry,) = map(gpud.job, gpud.job(sweep)["retried_as"])
    assert (retry["demand"]["gpu_mem"], retry["tasks"]["spans"]) == (20 << 30, [[57, 58, 1]])
    done, failed = (page.locator(f".progress .{state}").bounding_box()["width"] for state in ("done", "failed"))
    assert done / failed == pytest.approx(57 / 3, 0.01)

    page.get_by_role("button", name=f"Retry job {sweep}", exact=True).click()
    expect(dialog).to_contain_text("This runs 1 task of 60 again: those still to be mended.")
    dialog.get_by_label("Variables").fill("MENDED=1")
    button(dialog, "Retry 1 task").click()
    expect(page.get_by_text("3 mended by a retry")).to_be_visible()
    (plotted,) = until(lambda: gpud.job(plot)["retried_as"])
    assert gpud.ok("logs", "-f", plotted) == "plotted\n"
    visit(page, f"job/{sweep}.57")
    expect(page.locator(".family")).to_contain_text(f"Retried as job {retry['id']}. A retry has succeeded.")


def test_a_task_names_its_retry_and_the_dialog_names_changes_that_it_drops(gpud, page):
    sweep = gpud.submit("--array", "0-2", "sh", "-c", 'test {task} = "$MENDED"')
    gpud.await_state(sweep, "failed")
    expect(row(page, sweep).locator(".details")).to_contain_text(re.compile("^of 3 tasks, 3 failed"))
    first = int(gpud.ok("retry", sweep, "--env", "MENDED=0", "--time", "1h"))
    gpud.await_state(first, "failed")
    gpud.hold("-n", "2")
    second = int(gpud.ok("retry", f"{first}.1"))
    visit(page, f"job/{sweep}")
    for task, words in ((0, f"mended by job {first}"), (1, f"being retried by job {second}")):
        expect(row(page, f"{sweep}.{task}")).to_contain_text(words)
        expect(row(page, f"{sweep}.{task}").get_by_role("button")).to_have_count(0)
    page.get_by_role("button", name=f"Retry job {sweep}", exact=True).click()
    changes = f"drops the changes of job {first}: a demand of 1 GPU, --time 1h; a new value of MENDED"
    expect(page.get_by_role("dialog")).to_contain_text(changes)


def test_a_million_tasks_are_paged_and_offer_only_what_works(gpud, page):
    script = "test {task} != 1 || exit 4; test {task} -lt 3 || sleep 600"
    sweep = gpud.submit("--array", "0-999999", "sh", "-c", script)
    gpud.ok("cancel", f"{sweep}.5000")
    visit(page, f"job/{sweep}")
    others = [0, 2, *range(5, 50)]
    expect(page.locator(".tasks td:first-child")).to_have_text([f"{sweep}.{task}" for task in (1, 5000, 3, 4, *others)])
    expect(row(page, f"{sweep}.49").get_by_role("button")).to_have_text(["Cancel"])
    page.get_by_role("button", name=f"Hold job {sweep}.5", exact=True).click()
    expect(row(page, f"{sweep}.5")).to_contain_text("held")
    button(page, f"Cancel job {sweep}.49").click()
    button(page, "End it").click()
    expect(row(page, f"{sweep}.49").locator(".badge")).to_have_text("cancelled")
    button(page, "Next tasks").click()
    expect(row(page, f"{sweep}.99")).to_contain_text("queued")
    gpud.ok("cancel", sweep)
    expect(row(page, f"{sweep}.99").locator(".badge")).to_have_text("cancelled")


def test_a_task_from_a_file_shows_its_command_before_it_starts(gpud, page):
    gpud.hold("-n", "2")
    sweep = gpud.submit("--file", "-", input="".join(f"sleep 60{number}\n" for number in range(9)))
    visit(page, f"job/{sweep}.8")
    expect(page.locator("p.cut")).to_have_text("sleep 608")
    expect(page.locator("main .actions button")).to_have_text(["Cancel"])


def test_enter_again_and_again_retries_once_and_links_both_ways(gpud, web, page):
    gpud.await_state(job := gpud.submit("false"), "failed")
    gpud.hold("-n", "2")
    dialog = page.get_by_role("dialog")
    button(page, f"Retry job {job}").focus()
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("This runs it again")
    page.keyboard.press("Enter")
    expect(row(page, job)).to_contain_text("retried as job 3")
    page.keyboard.press("Enter")
    expect(dialog).to_contain_text("It is being retried already, by job 3.")
    page.keyboard.press("Enter")
    expect(dialog).to_have_count(0)
    assert "another retry has got there first" in web.api(f"jobs/{job}/retry", {})["error"]["message"]
    assert sorted(jobs_made(gpud)) == [1, 2, 3]
    visit(page, f"job/{job}")
    for link, words in (("job 3", "A retry of job 1."), ("job 1", "Retried as job 3.")):
        page.locator(".family").get_by_role("link", name=link).click()
        expect(page.locator(".family")).to_contain_text(words)


def test_a_job_that_was_cancelled_for_another_follows_its_retry(gpud, page):
    first = gpud.gated()
    second = gpud.submit("--after", first, "true")
    gpud.open_gate(first, 1)
    gpud.await_state(second, "cancelled")
    retry = int(gpud.ok("retry", first))
    button(page, f"Retry job {second}").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(f"It never ran, because it was to follow job {first}.")
    expect(dialog.get_by_label("After jobs")).to_have_value(str(retry))
    button(dialog, "Retry").click()
    expect(row(page, retry + 1)).to_contain_text(f"retry of job {second}")
    assert gpud.job(retry + 1)["after"] == [retry]
