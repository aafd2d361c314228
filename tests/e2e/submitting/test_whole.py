"""--all-or-nothing, and the daemon's part in placing a batch on several hosts."""

import msgpack

from tests.support.harness import assert_refused, finish, until


def provisional(gpud, tasks, key="k"):
    batch = {"log": bytes(gpud.folder / "out"), "sweep": {"spans": [{"first": 1, "last": tasks}]}}
    payload = msgpack.packb({"environment": {b"PATH": b"/bin:/usr/bin"}, "cpus": [0]})
    job = {"command": [b"echo", b"{task}"], "cwd": bytes(gpud.folder), "payload": payload}
    return gpud.call("submit", key=key, batch={**batch, "whole": True, "provisional": True}, **job)["ok"]["job"]


def test_all_start_or_nothing_is_left(gpud):
    gpud.start(3)
    held = gpud.hold()
    assert_refused(gpud.ctl("submit", "--all-or-nothing", "--array", "1-3", "true"), 75, "room for 2")
    assert_refused(gpud.ctl("submit", "--all-or-nothing", "--array", "1-2%1", "true"), 2, "are to wait")
    assert gpud.job(2) is None
    sweep = gpud.gated("--all-or-nothing", "--array", "1-2")
    until(lambda: gpud.job(sweep)["tasks"]["running"] == 2, "both tasks")
    finish(held)


def test_fit_counts_limits_and_those_who_wait(gpud):
    gpud.tables = "[limits]\ngpus_per_user = 3\n"
    gpud.start(4)
    assert gpud.call("fit")["ok"] == {"now": 3, "slots": 4, "waiting": 0}
    gpud.await_state(gpud.gated("-n", "2"), "running")
    gpud.gated("-n", "2")
    assert gpud.call("fit", demand={"gpus": 2})["ok"] == {"now": 0, "slots": 2, "waiting": 1}


def test_a_provisional_batch_holds_its_gpus_and_starts_only_when_confirmed(gpud):
    gpud.start(2)
    sweep = provisional(gpud, 2)
    assert provisional(gpud, 2) == sweep
    assert gpud.ctl("run", "--max-wait", "0", "true").returncode == 75
    gpud.kill()
    gpud.start()
    assert gpud.ctl("run", "--max-wait", "0", "true").returncode == 75
    assert not (gpud.folder / "out").exists()
    for _ in range(2):
        assert "ok" in gpud.call("confirm", job=sweep, key="k")
    gpud.ok("wait", sweep)
    assert sorted((gpud.folder / "out").read_text().split()) == ["1", "2"]


def test_a_batch_that_has_lost_a_gpu_meanwhile_is_not_confirmed(gpud):
    gpud.start(2)
    sweep = provisional(gpud, 2)
    gpud.kill()
    gpud.start(1)
    assert gpud.call("confirm", job=sweep, key="k")["error"]["code"] == "max-wait"
    assert gpud.await_state(sweep, "cancelled")["started"] is None
