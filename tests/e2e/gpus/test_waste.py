"""Idle and unleased GPU-hours in `report`."""

import csv
import io
import json
import os
import pwd

import pytest

from tests.support.harness import finish, until

ME = pwd.getpwuid(os.getuid()).pw_name


def report(gpud, *options):
    return json.loads(gpud.ok("report", "--json", *options))


def test_unleased_and_idle_hours_last_through_a_restart_until_they_are_old(gpud, make_driver):
    driver, process = make_driver(2), gpud.popen(["sleep", "600"])
    gpud.start(driver=driver, poll="20ms")
    assert report(gpud)["total"]["gpu_seconds_unleased"] == 0
    driver.use(1, process.pid)
    (row,) = until(lambda: report(gpud)["rows"], "a row for a user with no job")
    assert (row["user"], row["jobs"], row["gpu_seconds_idle"]) == (ME, 0, None)
    assert list(row)[-5:-1] == ["mean_wait", "max_wait", "gpu_seconds_idle", "gpu_seconds_unleased"]

    held = gpud.hold()
    until(lambda: gpud.job(held.job)["gpu_seconds_idle"], "the job to be seen idle")
    finish(held)
    job = gpud.await_state(held.job, "done")
    assert 0 < job["gpu_seconds_idle"] <= job["gpu_seconds"]
    driver.set("1/compute", **{str(process.pid): None})
    gpud.await_gpus("free", "free")
    before = report(gpud)["total"]
    assert before["gpu_seconds_unleased"] > job["gpu_seconds"]

    gpud.stop()
    after = report(gpud.start())["total"]
    assert after["gpu_seconds_unleased"] == pytest.approx(before["gpu_seconds_unleased"])
    assert after["gpu_seconds_idle"] == pytest.approx(job["gpu_seconds_idle"])
    for options in (["--user", "nobody"], ["--since", "2999-01-01"], ["--until", "1h"]):
        assert report(gpud, *options)["rows"] == []
    head, line = map(str.split, gpud.ok("report").splitlines())
    assert (head[-2:], line[-2:]) == (["IDLE", "UNLEASED"], ["0.00", "0.00"])
    mine, total = csv.DictReader(io.StringIO(gpud.ok("report", "--csv", "--total")))
    assert total == mine | {"user": "(total)"}
    assert float(mine["gpu_hours_unleased"]) == pytest.approx(after["gpu_seconds_unleased"] / 3600, abs=1e-6)

    gpud.stop()
    gpud.start(keep_history="100ms")
    until(lambda: report(gpud)["total"]["gpu_seconds_unleased"] == 0, "the use to be forgotten")
