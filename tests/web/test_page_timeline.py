"""The timeline and bookings, in a real browser."""

import calendar
import re
import time

import pytest
from playwright.sync_api import expect

from tests.web.past import DAY, HOUR, give_past
from tests.web.support import PHONE, Web, assert_fits, button, row, submit, tab, visit

pytestmark = pytest.mark.browser


def lane(page, gpu):
    return page.get_by_role("group", name=f"GPU {gpu}", exact=True)


def part_of_lane(locator):
    """Where it begins and how wide it is, from 0 to 1."""
    expect(locator).to_be_visible()
    box, whole = locator.bounding_box(), locator.locator("..").bounding_box()
    return (box["x"] - whole["x"]) / whole["width"], box["width"] / whole["width"]


def drawn_areas(page, gpu):
    """For each user's short jobs, the part of the lane that they cover."""
    areas = []
    for path in lane(page, gpu).locator("path").all():
        boxes = re.findall(r"M([\d.]+),\d+H([\d.]+)", path.get_attribute("d"))
        areas.append(sum(float(right) - float(left) for left, right in boxes) / 100)
    return areas


def bookings(gpud):
    return gpud.listing()["reservations"]


def test_short_jobs_are_to_scale_and_turns_are_not_sharing(gpud, browser):
    every_half_hour = [("alice", 0, ago + 60, ago) for ago in range(1800, 2 * DAY + 1, 1800)]
    turns = [("bob" if ago % 1200 else "alice", 1, ago + 600, ago) for ago in range(600, DAY + 1, 600)]
    sharing = [("alice", 2, 9 * HOUR, HOUR), ("bob", 2, 8 * HOUR, 2 * HOUR)]
    give_past(gpud, every_half_hour + turns + sharing)
    gpud.start(3)
    with tab(browser, Web(gpud), "timeline") as page:
        page.get_by_label("Time shown").select_option("A week")
        expect(lane(page, 0).get_by_role("img")).to_have_accessible_name(
            re.compile("96 short jobs of alice, 1h36m in all")
        )
        assert drawn_areas(page, 0) == pytest.approx([96 * 60 / (7 * DAY)], 0.01)
        assert drawn_areas(page, 1) == pytest.approx([1 / 14, 1 / 14], 0.01)
        heights = [lane(page, gpu).bounding_box()["height"] for gpu in range(3)]
        assert heights == [heights[0], heights[0], 2 * heights[0]]


def test_past_present_forecast_bookings_and_maintenance_are_in_their_places(gpud, browser):
    give_past(gpud, [("alice", 0, 6 * HOUR, 3 * HOUR)])
    gpud.start(3)
    gpud.ok("drain", "2", "--reason", "loud fan")
    running = gpud.gated("-n", "2", "--time", "3h")
    gpud.await_state(running, "running")
    queued = gpud.submit("--time", "2h", "true")
    gpud.ok("reserve", "--gpu-ids", "1", "--from", "+6h", "--time", "3h", "--reason", "deadline")
    gpud.ok("drain", "0", "--from", "+12h", "--time", "2h")
    with tab(browser, Web(gpud), "timeline") as page:
        for shown, begins, hours in (
            (lane(page, 0).get_by_role("link", name="alice #1"), -6, 3),
            (lane(page, 1).locator(".to-come"), 0, 3),
            (page.get_by_role("link", name=re.compile(f"#{queued} true needs 1 GPU, and should start by")), 3, 2),
            (lane(page, 1).get_by_role("img", name="R1"), 6, 3),
            (lane(page, 0).get_by_role("img", name="R2 maintenance"), 12, 2),
        ):
            assert part_of_lane(shown) == pytest.approx(((8 + begins) / 24, hours / 24), abs=0.01)
        expect(lane(page, 2).get_by_role("img")).to_have_accessible_name(re.compile("drained: .*loud fan"))
        expect(row(page, "R1")).to_contain_text("deadline")
        expect(page.locator(".period")).to_have_text(re.compile(r"From \w+ \d+ \S+ until \w+ \d+ \S+"))
        gpud.ok("reserve", "--gpu-ids", "1", "--from", "+1h", "--time", "90m")
        label = lane(page, 1).get_by_role("img", name="R3").locator("span")
        expect(label).to_be_visible()
        bar = lane(page, 1).locator(".to-come").bounding_box()
        assert label.bounding_box()["y"] >= bar["y"] + bar["height"]
        button(page, "Later").click()
        expect(lane(page, 0).get_by_role("link", name="alice #1")).to_have_count(0)
        assert part_of_lane(lane(page, 1).get_by_role("img", name="R1"))[0] == pytest.approx(2 / 24, abs=0.01)


def test_gpus_are_booked_by_dragging_and_given_back(gpud, browser):
    gpud.start(2).env["TZ"] = "<+0545>-5:45"
    with tab(browser, Web(gpud), "timeline", timezone_id="UTC") as page:
        expect(lane(page, 1)).to_be_visible()
        upper, lower = lane(page, 0).bounding_box(), lane(page, 1).bounding_box()
        lane(page, 0).drag_to(lane(page, 1), source_position={"x": 9, "y": 9}, target_position={"x": 99, "y": 9})
        expect(page.locator(".chosen")).to_contain_text("That time is past")
        page.mouse.move(lower["x"] + lower["width"] * 18 / 24, lower["y"] + 5)
        page.mouse.down()
        page.mouse.move(upper["x"] + upper["width"] * 12 / 24, upper["y"] + 5, steps=3)
        expect(page.locator(".selected")).to_have_count(2)
        page.mouse.up()
        page.get_by_label("Reason").fill("paper")
        button(page.get_by_role("dialog"), "Book").click()
        expect(row(page, "R1")).to_contain_text("paper")
        (booking,) = bookings(gpud)
        assert booking["gpus"] == [0, 1]
        assert booking["begins"] - time.time() == pytest.approx(3.75 * HOUR, abs=0.3 * HOUR)
        assert booking["ends"] - time.time() == pytest.approx(10.25 * HOUR, abs=0.3 * HOUR)
        assert booking["begins"] % 1800 == 900  # on the half hour in the server's zone
        button(page, "Cancel R1").click()
        button(page, "Give it back").click()
        expect(page.get_by_text("Nothing is booked.")).to_be_visible()


def test_all_times_are_in_the_servers_zone_and_a_refusal_is_in_the_dialogs_words(gpud, browser):
    gpud.start(1).env["TZ"] = "CET-1CEST,M3.5.0,M10.5.0/3"
    year = time.gmtime().tm_year + 1
    clocks_go_back = max(week[calendar.SUNDAY] for week in calendar.monthcalendar(year, 10))
    gpud.ok("reserve", "--from", f"{year}-07-03 10:00", "--time", "1h")
    gpud.ok("reserve", "--from", f"{year}-12-03 10:00", "--time", "1h")
    with tab(browser, Web(gpud), "timeline", timezone_id="America/New_York", locale="en-US") as page:
        expect(page.locator("#zone")).to_contain_text("Times are in the server's zone, CE")
        expect(row(page, "R1")).to_contain_text("from Jul 3 10:00 until 11:00")
        expect(row(page, "R2")).to_contain_text("from Dec 3 10:00 until 11:00")
        button(page, "Book GPUs").click()
        dialog = page.get_by_role("dialog")
        for begins, ends, words in (
            (f"{year}-07-03T10:30", f"{year}-07-03T12:00", r"R1.* 3 Jul \d+ 1[01]:00"),
            (f"{year}-07-03T10:00", f"{year}-07-03T09:00", r"“Until” \(.* 09:00\) is not after “From” \(.* 10:00\)"),
            ("2020-01-03T10:00", f"{year}-07-03T09:00", "“From” is in the past: Fri 3 Jan 2020 10:00.*leave it empty"),
            ("", f"{year}-10-{clocks_go_back}T02:30", "“Until”: 02:30 on .* Oct comes twice"),
        ):
            dialog.get_by_label("From").fill(begins)
            dialog.get_by_label("Until").fill(ends)
            button(dialog, "Book").click()
            expect(dialog.locator(".problem")).to_contain_text(re.compile(words))
        page.keyboard.press("Escape")
        submit(page, "true", begin=f"{year}-08-03 22:00", time="1h")
        expect(page.locator(".reason")).to_contain_text(re.compile(r"should start by .*3 Aug \d+ 22:00"))
        visit(page, "")
        expect(row(page, 1)).to_contain_text("should start by Aug 3 22:00")


def test_gpus_are_booked_from_the_keyboard_and_a_clash_is_explained(gpud, page):
    visit(page, "timeline")
    dialog = page.get_by_role("dialog")
    for attempt in ("books GPU 1", "cannot book"):
        page.get_by_role("group", name="Timeline").focus()
        for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowDown", "Shift+ArrowRight", "Shift+ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator(".chosen")).to_contain_text("GPU 1 from")
        page.keyboard.press("Enter")
        expect(dialog.get_by_label("These GPUs")).to_have_value("1")
        page.keyboard.press("Enter")
        expect(page.locator("#toast, dialog").get_by_text(attempt)).to_be_visible()
    (booking,) = bookings(gpud)
    assert (booking["gpus"], booking["ends"] - booking["begins"]) == ([1], 1.5 * HOUR)


def test_an_admin_plans_maintenance_with_a_finger(gpud, browser, web):
    with tab(browser, web, "timeline", **PHONE) as page:
        expect(lane(page, 0)).to_be_visible()
        box, screen = lane(page, 0).bounding_box(), page.context.new_cdp_session(page)
        for kind, part in (("touchStart", 0.5), ("touchMove", 0.6), ("touchMove", 0.8), ("touchEnd", None)):
            points = [{"x": box["x"] + part * box["width"], "y": box["y"] + 9}] if part else []
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.get_by_label("Maintenance").check()
        button(page.get_by_role("dialog"), "Book").click()
        expect(row(page, "R1")).to_contain_text("maintenance")
        assert_fits(page)
    assert [(booking["kind"], booking["gpus"]) for booking in bookings(gpud)] == [("maintenance", [0])]


def test_a_booking_is_changed_and_what_was_not_edited_stays_to_the_second(gpud, browser):
    gpud.start(3).env["TZ"] = "UTC"
    year = time.gmtime().tm_year + 1
    gpud.ok("reserve", "--from", f"{year}-07-03 10:00:07", "--time", "1h", "--reason", "paper")
    gpud.ok("reserve", "--gpu-ids", "2", "--from", f"{year}-07-03 13:00", "--time", "1h")
    nine = calendar.timegm((year, 7, 3, 9, 0, 0))

    def change(**typed):
        button(page, "Change R1").click()
        for name, text in typed.items():
            dialog.locator(f"[name={name}]").fill(text)
        button(dialog, "Save").click()

    with tab(browser, Web(gpud), "timeline") as page:
        dialog = page.get_by_role("dialog")
        change(until=f"{year}-07-03T15:00", reason="")
        expect(row(page, "R1")).to_contain_text("10:00 until 15:00")
        first = bookings(gpud)[0]
        assert (first["begins"], first["reason"], first["demand"]["gpus"]) == (nine + HOUR + 7, "", 1)

        change(gpus="3")
        expect(dialog.locator(".problem")).to_contain_text(re.compile("clashes with .*R2"))
        page.keyboard.press("Escape")

        change(**{"from": f"{year}-07-03T09:00"}, gpus="", gpu_ids="0,1")
        expect(row(page, "R1")).to_contain_text("09:00 until 15:00")
        first = bookings(gpud)[0]
        assert (first["begins"], first["ends"], first["demand"]["gpu_ids"]) == (nine, nine + 6 * HOUR, [0, 1])

        change(gpu_ids="")
        expect(dialog.locator(".problem")).to_contain_text("cannot tell which GPUs")


def test_a_dialog_that_was_left_open_does_not_undo_a_change_from_the_terminal(gpud, browser):
    gpud.start("mixed").env["TZ"] = "UTC"
    year = time.gmtime().tm_year + 1
    gpud.ok("reserve", "--type", "A100", "--from", f"{year}-07-03 14:00", "--time", "2h")
    with tab(browser, Web(gpud), "timeline") as page:
        dialog = page.get_by_role("dialog")
        expect(row(page, "R1")).to_contain_text("type A100")
        button(page, "Change R1").click()
        gpud.ok("update", "R1", "--until", "20:00:09")
        dialog.get_by_label("From").fill(f"{year}-07-03T13:00")
        button(dialog, "Save").click()
        expect(dialog.locator(".problem")).to_contain_text("R1 has changed since")
        expect(row(page, "R1")).to_contain_text("14:00 until 20:00")
        button(dialog, "Close").click()

        button(page, "Change R1").click()
        dialog.get_by_label("From").fill(f"{year}-07-03T13:00")
        dialog.get_by_label("Or how many").fill("2")
        button(dialog, "Save").click()
        expect(row(page, "R1")).to_contain_text("13:00 until 20:00")
        (booking,) = bookings(gpud)
        assert (booking["ends"] % 60, booking["demand"]) == (9, {"gpus": 2, "gpu_ids": None, "type": "A100"})

        button(page, "Change R1").click()
        dialog.get_by_label("GPU type").fill("")
        button(dialog, "Save").click()
        expect(row(page, "R1")).not_to_contain_text("type A100")


def test_maintenance_with_no_end_is_given_one_and_stays_on_the_timeline_when_it_is_over(gpud, browser):
    gpud.start(2).env["TZ"] = "UTC"
    gpud.ok("drain", "0", "--from", "now")
    gpud.ok("reserve", "--gpu-ids", "1", "--from", "+1h", "--time", "1h")
    ends = (time.time() + 2 * HOUR) // 60 * 60
    with tab(browser, Web(gpud), "timeline", **PHONE) as page:
        dialog = page.get_by_role("dialog")
        button(page, "Change R1").click()
        expect(dialog.get_by_label("From")).to_be_disabled()
        assert_fits(page)
        dialog.get_by_label("Until").fill(time.strftime("%Y-%m-%dT%H:%M", time.gmtime(ends)))
        button(dialog, "Save").click()
        expect(dialog).to_have_count(0)
        assert bookings(gpud)[0]["ends"] == ends
        assert_fits(page)

        gpud.ok("cancel", "R1", "R2")
        expect(page.get_by_text("Nothing is booked.")).to_be_visible()
        expect(lane(page, 0).get_by_role("img", name="R1 maintenance")).to_have_count(1)
        expect(lane(page, 1).get_by_role("img")).to_have_count(0)  # R2 never began
