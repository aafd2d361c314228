"""A job's log, in a real browser."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

from gpuctl.web.reading.redraws import thinned
from tests.support.harness import until
from tests.web.support import button

pytestmark = pytest.mark.browser


def log_of(gpud, page, text):
    gpud.ok("wait", gpud.submit("-o", "out", "true"))
    (gpud.folder / "out").write_text(text)
    page.goto(f"{page.url}#/job/1")
    return page.get_by_role("log").locator("> div")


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
    write(b"\x88 \x1b[38;2;20", "outer 20%", "inner 99%", "\ufffd \u2588")
    write(b"1;202;203mrgb\x1b[0;1;31m rex\bd\x1b[m.", "outer 20%", "inner 99%", "\ufffd \u2588 rgb red.")
    expect(lines.get_by_text("rgb", exact=True)).to_have_css("color", "rgb(201, 202, 203)")
    expect(lines.get_by_text("red", exact=True)).to_have_css("font-weight", "700")
    (gpud.folder / "out").write_text("begun anew\n")
    expect(lines).to_have_text(["begun anew"])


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
    for name, first, last in (
        ("Earlier", 501, 1500),
        ("Start", 1, 1000),
        ("Later", 1001, 2000),
        ("Follow", 1501, 2500),
    ):
        button(page, name).click()
        expect(lines.first).to_have_text(str(first))
        expect(lines.last).to_have_text(str(last))
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_text() == gpud.ok("logs", 1)


def test_later_moves_on_after_scrolling_up(gpud, page):
    lines = log_of(gpud, page, "".join(f"{number}\n" for number in range(200)))
    expect(lines).to_have_count(200)
    log = page.get_by_role("log")
    log.evaluate("log => log.scrollTop = 0")
    expect(button(page, "Follow")).to_have_attribute("aria-pressed", "false")
    with (gpud.folder / "out").open("a") as out:
        out.write("more\n")
    button(page, "Later").click()
    expect(lines).to_have_count(201)
    assert log.evaluate("log => log.scrollTop == log.clientHeight")
    button(page, "Later").click()
    until(lambda: log.evaluate("log => log.scrollTop == 2 * log.clientHeight"))
    expect(lines).to_have_count(201)


def test_a_log_that_is_rewritten_in_place_is_not_mixed_with_the_old(gpud, page):
    lines = log_of(gpud, page, "old 1\nold 2\n")
    for text in ("old 1\nold 2\n", "new 1\nnew 2\nnew 3\n", "NEW 1\nNEW 2\nNEW 3\n"):
        with (gpud.folder / "out").open("r+") as out:
            out.write(text)
        expect(lines).to_have_text(text.splitlines())


def luminance(css):
    levels = [int(level) / 255 for level in re.findall(r"\d+", css)[:3]]
    red, green, blue = (level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in levels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_text_can_be_read_in_any_colour_on_any_background(gpud, page):
    fores = [39, *range(30, 38), *range(90, 98), "38;5;16", "38;2;1;2;3", "38;5;250", 7]
    backs = [49, *range(40, 48), *range(100, 108), "48;5;231", "48;2;120;120;120"]
    lines = log_of(gpud, page, "".join(f"\x1b[0;1;{fore};{back}mtext\n" for fore in fores for back in backs))
    expect(lines).to_have_count(len(fores) * len(backs))
    colours = """span => {
      const behind = span.style.background ? span : span.closest(".log");
      return [getComputedStyle(span).color, getComputedStyle(behind).backgroundColor];
    }"""
    pairs = lines.locator("span span").evaluate_all(f"spans => spans.map({colours})")
    assert len({back for _, back in pairs}) > 16
    for pair in pairs:
        low, high = sorted(map(luminance, pair))
        assert (high + 0.05) / (low + 0.05) >= 4.49, pair
