"""What people and scripts read: `ls`, `show`, `events` and the waiting lines."""

import json
import os
import pwd
import re

from tests.support.harness import GPUCTL, assert_refused, finish, line_from, until

ME = pwd.getpwuid(os.getuid()).pw_name


def test_a_run_that_need_not_wait_says_nothing(gpud):
    result = gpud.start(1).ctl("run", "-n", "1", "--", "echo", "hi")
    assert (result.returncode, result.stdout, result.stderr) == (0, "hi\n", "")


def test_demands_choose_gpus(gpud):
    gpud.start("mixed")
    last = gpud.listing()["gpus"][3]["uuid"]
    for demand, gpus in [
        (["-n", "3"], "0,1,3"),
        (["--gpu-ids", "2,0"], "2,0"),
        (["--gpu-ids", last], "3"),
        (["--gpu-ids", last[:10]], "3"),
        (["--type", "t4,L40", "--gpus=2"], "2,3"),
        (["--gpu-mem", "41 GiB"], "2"),
    ]:
        assert gpud.ok("run", *demand, "printenv", "CUDA_VISIBLE_DEVICES") == gpus + "\n"


def test_a_waiter_writes_a_line_for_each_change(gpud):
    def said(line):
        return re.sub(r"; might start around [^;]* \(a guess\)$", "", line)

    first, second = gpud.start(2, poll="20ms").hold(), gpud.hold()
    ahead = gpud.queue("-n", "2", "true")
    waiter = gpud.queue("-n", "2", "true")
    assert (
        said(waiter.said)
        == f"gpuctl: job 4 is waiting, place 2 (a guess): needs 2 GPUs, none is free; held by {ME} #1, {ME} #2"
    )
    ahead.terminate()
    line = said(line_from(waiter.stderr))
    assert line == f"gpuctl: job 4 is waiting, next in line: needs 2 GPUs, none is free; held by {ME} #1, {ME} #2"
    finish(first)
    until(lambda: said(line_from(waiter.stderr)).endswith(f"next in line: needs 2 GPUs, 1 is free; held by {ME} #2"))
    finish(second)
    assert waiter.wait() == 0


def test_max_wait(gpud):
    held = gpud.start(1).hold()
    assert_refused(gpud.ctl("run", "--max-wait", "0", "touch", "ran"), 75, "cannot start now", f"held by {ME} #1")
    assert gpud.ctl("run", "--max-wait", "0.3s", "touch", "ran").returncode == 75
    assert gpud.job(3)["reason"] == "--max-wait ran out"
    finish(held)
    for _ in range(10):
        gpud.ok("run", "--max-wait", "0", "true")
    assert not (gpud.folder / "ran").exists()


def test_ls_and_show(gpud):
    held = gpud.start(2).hold("--name", "train", "--time", "1h")
    gpud.queue("-n", "2", "echo", "a b", *["long"] * 40)
    lines = gpud.ok("ls").splitlines()
    assert max(map(len, lines)) <= 80
    assert [re.sub(r"\b(\d+m)?\d+s\b", "T", " ".join(line.split())) for line in lines[:6]] == [
        "GPU MODEL MEMORY USE STATE WHO",
        f"0 H100 80GB 0.0/80.0G 0% leased {ME} #1",
        "1 H100 80GB 0.0/80.0G 0% free",
        "",
        "JOB USER STATE GPUS TIME LEFT COMMAND",
        f"1 {ME} running 0 T T train",
    ]
    assert re.match(r"2 .* queued +need 2 .*echo 'a b' long.*\.\.\.$", lines[6])
    assert lines[7].strip().startswith(f"next; needs 2 GPUs, 1 is free; held by {ME} #1; should start by ")
    assert "note: these GPUs are simulated" in lines
    assert re.search(r"time left +59m", gpud.ok("show", 1))
    assert re.search(r"reason +needs 2 GPUs, 1 is free", gpud.ok("show", "#2"))

    finish(held, 3)
    job = json.loads(gpud.ok("show", 1, "--json"))
    assert job["submitted"] <= job["started"] <= job["ended"]
    assert [event["kind"] for event in job["events"]] == ["queued", "started", "failed"]
    wanted = {"id": 1, "user": ME, "name": "train", "state": "failed", "gpus": [0], "exit_code": 3, "signal": None}
    wanted |= {"host": os.uname().nodename, "cwd": str(gpud.folder), "log": None}
    assert wanted.items() <= job.items()
    assert {key: value for key, value in job["demand"].items() if value} == {"gpus": 1, "time": 3600}


def test_a_long_queue_is_cut_unless_all_is_asked_for(gpud):
    gpud.start(1).hold()
    for number in range(1100):
        assert "ok" in gpud.call("ask", key=str(number), kind="run", command=[b"x"])
    assert "and 1080 more waiting" in gpud.ok("ls")
    assert gpud.ok("ls", "--all").count(" queued ") == 1100
    jobs = json.loads(gpud.ok("ls", "--json"))["jobs"]
    assert [(job["id"], job["place"]) for job in jobs] == [(1, None)] + [(n + 1, n) for n in range(1, 1101)]
    assert len(gpud.ok("events").splitlines()) == 1102
    assert gpud.run(["sh", "-c", "gpuctl events | head -n1 > /dev/null"]).stderr == ""


def test_users_text_cannot_drive_a_terminal(gpud):
    gpud.start(1).hold("--name", "\x1b[2Jevil\nline\x9b")
    gpud.popen([GPUCTL, "run", "echo", b"\xff\x1b]0;title\x07"])
    gpud.await_state(2, "queued")
    for output in (gpud.ok("ls"), gpud.ok("show", 1), gpud.ok("show", 2), gpud.ok("events")):
        assert output.replace("\n", "").isprintable()
    assert r"\x1b[2Jevil\nline" in gpud.ok("ls")
    assert json.loads(gpud.ok("show", "--json", 1))["name"] == "\x1b[2Jevil\nline\x9b"


def test_events_filters(gpud):
    gpud.start(1).ok("run", "true")
    assert [line[21:] for line in gpud.ok("events", "--since", "1h", "--user", ME).splitlines()] == [
        f"job 1 ({ME}): asked for 1 GPU",
        f"job 1 ({ME}): started on GPU 0",
        f"job 1 ({ME}): exit status 0",
    ]
    assert gpud.ok("events", "--since", "2999-01-01") == gpud.ok("events", "--user", "nobody-here") == ""
    assert json.loads(gpud.ok("events", "--tail", "1", "--json"))["kind"] == "done"
