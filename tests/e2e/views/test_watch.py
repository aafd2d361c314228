"""`ls --watch`, in tmux."""

import re

import pytest

from tests.support.harness import assert_refused, need_program, until

MACHINE = '[[gpu]]\ncount = 2\n[[gpu]]\nutilization = {}\n[[gpu.process]]\npid = 1\nmemory = "40G"\n'


class Window:
    def __init__(self, gpud):
        self.gpud = gpud
        gpud.env |= {"LC_ALL": "C.UTF-8"}
        self.tmux(
            "-f", "/dev/null", "new-session", "-d", "-x", "80", "-y", "24", "env", "PS1=prompt> ", "bash", "--norc"
        )

    def tmux(self, *words):
        result = self.gpud.run(["tmux", "-S", self.gpud.folder / "tmux", *words])
        assert result.returncode == 0, result.stderr
        return result.stdout

    def shows(self, *patterns):
        def look():
            self.screen = self.tmux("capture-pane", "-p")
            return all(re.search(pattern, self.screen, re.MULTILINE) for pattern in patterns)

        try:
            until(look)
        finally:
            print(self.screen)
        return self.screen


@pytest.fixture
def window(gpud):
    need_program("tmux")
    (gpud.folder / "machine.toml").write_text(MACHINE.format(100))
    gpud.start(gpud.folder / "machine.toml", poll="100ms")
    window = Window(gpud)
    window.tmux("send-keys", "gpuctl ls --watch", "Enter")
    return window


def test_it_fills_80_columns_and_follows_a_resize(gpud, window):
    gpud.hold("-n", "2", "--name", "[bold]x\x1b[2J")
    for number in range(30):
        gpud.call("submit", key=str(number), command=[b"true"], cwd=b"/", batch={"log": b"/dev/null"}, payload=b"")
    window.shows(
        r"\A\S+  \d\d:\d\d:\d\d  q quits$",
        r"^2 +H100 80GB +40.0/80.0G ███░░░ 100% +█+ busy ",
        r"^0 .* leased \w+ #1$",
        re.escape(r"[bold]x\x1b[2J"),
        r"^ +next \(a guess\); needs 1 GPU, none is free",
        r"^and \d+ more jobs\s*\Z",
    )
    window.tmux("resize-window", "-x", "140", "-y", "50")
    assert "more jobs" not in window.shows(r"^2 .* █████░░░░░ 100% .* busy .*, no lease$", r"^31 +\w+ +queued")
    window.tmux("resize-window", "-x", "50", "-y", "16")
    assert "H100" not in window.shows(r"\A\S+ .* q quits$", r"^2 +40.0/80.0G +100% +busy", r"^and \d+ more jobs\s*\Z")


def test_a_short_window_loses_its_notes_first_and_counts_what_is_cut(gpud, window):
    gpud.hold("-n", "2")
    for _ in range(5):
        gpud.submit("true")
    window.shows("note: ", r"^6 +\w+ +queued")
    for width, height, patterns in (
        (80, 9, (r"^2 .* busy", r"^1 +\w+ +running", r"^and \d more jobs\s*\Z")),
        (30, 8, (r"^2 +40.0/80.0G +100% busy", r"^and \d more jobs\s*\Z")),
        (80, 5, (r"^0 .* leased .*\nand 2 more GPUs\nand 6 more jobs\s*\Z",)),
    ):
        window.tmux("resize-window", "-x", str(width), "-y", str(height))
        assert "note: " not in window.shows(r"\A\S+ +\d\d:", *patterns)


def test_it_outlasts_the_daemon_and_gives_the_terminal_back(gpud, window):
    window.shows("100%")
    gpud.kill()
    window.shows("cannot reach gpud")
    (gpud.folder / "machine.toml").write_text(MACHINE.format(0))
    gpud.start()
    assert "cannot reach" not in window.shows(r"^2 .* 0% +▁+ busy")
    window.tmux("send-keys", "C-z")
    window.shows("Stopped")
    for words, key, status in (("fg", "q", 0), ("gpuctl ls --watch", "C-c", 130)):
        window.tmux("send-keys", words, "Enter")
        window.shows("q quits")
        window.tmux("send-keys", key)
        window.shows(r"^prompt>\s*\Z")
        window.tmux("send-keys", "echo status $?", "Enter")
        assert "q quits" not in window.shows(rf"echo status \$\?\nstatus {status}$")


def test_it_shows_a_booked_gpu(gpud, window):
    gpud.ok("reserve", "--gpu-ids", 1, "--from", "now", "--time", "1h")
    window.shows(r"^1 .* reserved ", "R1")


def test_it_needs_a_terminal(gpud):
    assert_refused(gpud.ctl("ls", "--watch"), 2, "without a terminal")
    assert_refused(gpud.ctl("ls", "--watch", "--json"), 2, "--json")
