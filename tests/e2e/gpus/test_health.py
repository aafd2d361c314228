"""GPUs and drivers that fail, and GPUs that an admin takes out of service."""

from pathlib import Path

import pytest

from tests.support import driver as nvml
from tests.support.harness import alive, assert_refused, finish, line_from, until


@pytest.fixture
def admin(gpud):
    gpud.settings["admin_group"] = gpud.folder.stat().st_gid


def probes(gpud):
    tasks = Path(f"/proc/{gpud.daemon.pid}/task").iterdir()
    return [pid for task in tasks for pid in (task / "children").read_text().split() if alive(pid)]


@pytest.mark.parametrize(
    ("code", "reason"), [(nvml.GPU_IS_LOST, "lost"), (nvml.RESET_REQUIRED, "reset"), (nvml.UNKNOWN, "999")]
)
def test_one_gpu_fails_and_the_others_go_on(gpud, make_driver, code, reason):
    driver = make_driver(2)
    gpud.start(driver=driver, poll="50ms")
    driver.set(0, error=code)
    failed = gpud.listing()["gpus"][0]
    assert (failed["state"], failed["uuid"]) == ("faulty", driver.uuid(0))
    assert reason in failed["reason"]
    both = gpud.queue("-n", "2", "true")
    assert gpud.ok("run", "printenv", "GPUD_GPUS") == "1\n"
    driver.set(0, error=None)
    assert both.wait() == 0


def test_a_driver_mismatch_pauses_grants_and_keeps_leases(gpud, make_driver):
    driver = make_driver(2)
    held = gpud.start(driver=driver, poll="50ms").hold()
    driver.set(".", error=nvml.VERSION_MISMATCH)
    waiter = gpud.queue("printenv", "GPUD_GPUS")
    assert "grants are paused: driver/library version mismatch" in waiter.said
    gpud.kill()
    assert gpud.start().states() == ["leased", "faulty"]
    driver.set(".", error=None)
    assert waiter.communicate()[0] == "1\n"
    finish(held)


def test_a_hung_driver_stops_only_grants(gpud, make_driver):
    driver = make_driver(2)
    held = gpud.start(driver=driver, poll="50ms", driver_timeout="1s").hold()
    driver.set(".", hang=1)
    waiter = gpud.queue("-n", "2", "printenv", "GPUD_GPUS")
    assert "grants are paused" in waiter.said
    until(lambda: "the NVIDIA driver hangs" in gpud.ok("ls"))
    gpud.ok("cancel", held.job)
    gpud.await_state(held.job, "cancelled")
    assert waiter.poll() is None
    driver.set(".", hang=None)
    assert waiter.communicate()[0] == "0,1\n"


def test_probes_do_not_pile_up_in_a_hung_driver(gpud, make_driver):
    driver = make_driver(1)
    gpud.start(driver=driver, poll="20ms")
    gpud.reload(driver_timeout="150ms")
    until(lambda: "reloaded" in gpud.ok("events"))
    driver.set(".", hang=1)
    hung = driver.folder / "hung"
    pids = until(lambda: hung.exists() and len(pids := hung.read_text().split()) >= 3 and pids)
    assert not any(map(alive, pids[:-1]))


@pytest.mark.parametrize(
    ("figures", "reason"),
    [
        ({"recovery": 1}, "needs a reset"),
        ({"recovery": 2}, "needs a reboot"),
        ({"recovery": 9}, "recovery action 9"),
        ({"remap_pending": 1}, "needs a reset"),
        ({"remap_pending": 0, "remap_failed": 1}, "could not be remapped"),
        ({"retiring": 1}, "needs a reset"),
    ],
)
def test_a_pending_reset_is_a_fault_until_it_is_done(gpud, make_driver, figures, reason):
    driver = make_driver(2)
    driver.set(0, **figures)
    driver.set(1, **dict.fromkeys(figures, 0))
    assert gpud.start(driver=driver).states() == ["faulty", "free"]
    assert reason in gpud.listing()["gpus"][0]["reason"]
    driver.set(0, **dict.fromkeys(figures, 0))
    gpud.await_gpus("free", "free")


@pytest.mark.usefixtures("admin")
def test_a_hardware_xid_lasts_until_an_admin_clears_it(gpud, make_driver):
    driver = make_driver(2)
    held = gpud.start(driver=driver, poll="50ms").hold("--gpu-ids", 1)
    driver.set(1, xid=48)
    assert "GPU 1 is faulty: Xid 48 (double-bit memory error)" in line_from(held.stderr)
    finish(held)
    gpud.kill()
    assert gpud.start().states() == ["free", "faulty"]
    gpud.ok("drain", "--off", 1)
    gpud.await_gpus("free", "free")


@pytest.mark.parametrize(
    ("settings", "xid", "state"),
    [({}, 13, "free"), ({}, 31, "free"), ({"fatal_xids": [109]}, 109, "faulty"), ({"fatal_xids": []}, 79, "free")],
)
def test_which_xids_count(gpud, make_driver, settings, xid, state):
    driver = make_driver(1)
    gpud.start(driver=driver, poll="50ms", **settings)
    driver.set(0, xid=xid)
    until(lambda: f"Xid {xid}" in gpud.ok("events"))
    assert gpud.states() == [state]


@pytest.mark.usefixtures("admin")
def test_a_drain_spares_the_running_job_and_outlives_the_daemon(gpud):
    held = gpud.start(2).hold()
    assert f"still running there: job {held.job}" in gpud.ctl("drain", 0, "--reason", "new fan").stderr
    draining = gpud.spawn("drain", 0, "--reason", "new fan", "--wait")
    assert f"waiting for job {held.job}" in line_from(draining.stderr)
    waiter = gpud.queue("--gpu-ids", 0, "true")
    finish(held)
    assert draining.wait() == 0
    gpud.kill()
    assert gpud.start().states() == ["drained", "free"]
    assert "new fan" in gpud.job(waiter.job)["reason"]
    assert gpud.ok("run", "printenv", "GPUD_GPUS") == "1\n"
    gpud.ok("drain", "--off", 0)
    assert waiter.wait() == 0


@pytest.mark.usefixtures("admin")
def test_draining_all_lets_go_of_the_driver(gpud, make_driver):
    driver = make_driver(2)
    assert probes(gpud.start(driver=driver, poll="20ms"))
    gpud.ok("drain", "--all")
    assert not probes(gpud)
    gpud.kill()
    assert gpud.start().states() == ["drained", "drained"]
    assert not probes(gpud)
    waiter = gpud.queue("true")
    gpud.ok("drain", "--all", "--off")
    assert waiter.wait() == 0


@pytest.mark.usefixtures("admin")
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [([], 2, "which GPUs"), ([0, "--all"], 2, "which GPUs"), ([0, 7], 1, "are 0,1"), (["fan"], 2, "as a GPU")],
)
def test_a_bad_drain_drains_nothing(gpud, arguments, status, words):
    assert_refused(gpud.start(2).ctl("drain", *arguments), status, words)
    assert gpud.states() == ["free", "free"]


@pytest.mark.usefixtures("admin")
def test_work_on_the_whole_machine_leaves_a_single_drain_alone(gpud, make_driver):
    driver = make_driver(3)
    gpud.start(driver=driver).ok("drain", 2, "--reason", "new fan")
    driver.set(1, xid=79)
    gpud.await_gpus("free", "faulty", "drained")
    gpud.ok("drain", "--all")
    gpud.ok("drain", "--off", 0)
    gpud.await_gpus("free", "faulty", "drained")
    said = gpud.ctl("drain", "--all", "--off").stderr
    assert ("it had Xid 79" in said, "GPU 2 stays drained" in said, "new fan" in said) == (True, True, True)
    gpud.await_gpus("free", "free", "drained")
    gpud.ok("drain", "--all", "--off")
    gpud.await_gpus("free", "free", "free")


@pytest.mark.usefixtures("admin")
def test_a_machine_drained_while_its_driver_is_broken_stays_so_through_a_reboot(gpud, make_driver):
    driver = make_driver(2)
    gpud.start(driver=driver).power_cut()
    driver.set(".", error=nvml.DRIVER_NOT_LOADED)
    gpud.start().ok("drain", "--all")
    id = gpud.submit("true")
    gpud.power_cut()
    driver.set(".", error=None)
    assert gpud.start().states() == ["drained", "drained"]
    gpud.ok("drain", "--all", "--off")
    gpud.ok("wait", id)


def test_a_gpu_that_was_lost_from_the_start_stays_drained_after_its_repair(gpud, make_driver, admin):
    driver = make_driver(2)
    driver.set(1, error=nvml.GPU_IS_LOST)
    gpud.start(driver=driver)
    assert gpud.listing()["gpus"][1]["name"] == "unknown GPU"
    gpud.ok("drain", 1, "--reason", "to be tested")
    job = gpud.submit("--gpu-ids", 1, "true")
    gpud.stop()
    driver.set(1, error=None)
    gpu = gpud.start().listing()["gpus"][1]
    assert (gpu["uuid"], gpu["state"], gpud.job(job)["state"]) == (driver.uuid(1), "drained", "queued")
    gpud.ok("drain", 1, "--off")
    gpud.ok("wait", job)
    assert gpud.job(job)["gpus"] == [1]
