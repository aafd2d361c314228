"""The real pynvml, on a library of our own."""

import ctypes.util
import json
import os
import pwd

import pytest

from tests.support import driver as nvml
from tests.support.driver import GIB, MIB
from tests.support.harness import assert_refused, finish, line_from, until

ME = pwd.getpwuid(os.getuid()).pw_name


def sleeper(gpud):
    return gpud.popen(["sleep", "600"])


def test_gpus_are_read_and_granted(gpud, make_driver):
    driver = make_driver(2)
    driver.set(1, name="Tesla T4", total=15360 * MIB, reserved=448 * MIB, utilization=37, used=3 * MIB)
    gpud.start(driver=driver)
    first, second = json.loads(gpud.ok("ls", "--json"))["gpus"]
    assert (first["memory_total"], first["memory_used"], first["state"]) == (81559 * MIB, 0, "free")
    assert second == {
        "host": os.uname().nodename,
        "index": 1,
        "slice": None,
        "uuid": driver.uuid(1),
        "name": "Tesla T4",
        "simulated": False,
        "sliced": False,
        "state": "free",
        "reason": None,
        "memory_total": 15360 * MIB,
        "memory_used": 3 * MIB,
        "utilization": 37,
        "jobs": [],
        "users": [],
        "processes": [],
        "suspended": [],
    }
    assert gpud.ok("run", "--type", "t4", "printenv", "GPUD_GPUS", "GPUD_GPU_UUIDS").split() == ["1", driver.uuid(1)]
    assert "simulated" not in gpud.ok("ls")


def test_a_desktop_leaves_the_gpu_free(gpud, make_driver):
    driver, compositor = make_driver(1), sleeper(gpud)
    driver.set(0, total=20475 * MIB, used=2330 * MIB)
    driver.use(0, compositor.pid, 410 * MIB, "graphics")
    gpud.start(driver=driver)
    (gpu,) = gpud.listing()["gpus"]
    assert (gpu["state"], [p["kind"] for p in gpu["processes"]]) == ("free", ["graphics"])

    held = gpud.hold()
    driver.use(0, compositor.pid, 6 * GIB, "graphics")
    finish(held)
    assert gpud.states() == ["free"]


@pytest.mark.parametrize("kinds", [["compute"], ["mps"], ["compute", "graphics"]])
def test_an_unleased_process_makes_the_gpu_busy(gpud, make_driver, kinds):
    driver, stranger = make_driver(2), sleeper(gpud)
    gpud.start(driver=driver, poll="1h")
    for kind in kinds:
        driver.use(0, stranger.pid, 17 * GIB, kind)

    assert gpud.ok("run", "printenv", "GPUD_GPUS") == "1\n"
    gpu = gpud.listing()["gpus"][0]
    assert gpu["state"] == "busy"
    who = {"pid": stranger.pid, "user": ME, "name": "sleep", "container": None}
    assert gpu["processes"] == [{**who, "kind": "compute", "memory": 17 * GIB, "job": None}]
    assert f"sleep by {ME}, pid {stranger.pid}, 17G, no lease" in gpud.ok("ls")
    assert gpud.ok("ls", "--free") == "1\n"

    gpud.reload(poll="50ms")
    waiter = gpud.queue("--gpu-ids", "0", "printenv", "GPUD_GPUS")
    assert f"GPU 0 is busy (sleep by {ME}, pid {stranger.pid}, no lease)" in waiter.said
    stranger.kill()
    assert waiter.communicate()[0] == "0\n"


def test_a_jobs_process_is_shown_as_its_own(gpud, make_driver):
    driver = make_driver(1)
    held = gpud.start(driver=driver, poll="20ms").hold(script=driver.touch(5 * GIB))
    (gpu,) = gpud.listing()["gpus"]
    assert (gpu["state"], gpu["jobs"], [p["job"] for p in gpu["processes"]]) == ("leased", [1], [1])
    until(lambda: gpud.job(1)["peak_gpu_memory"])
    finish(held)
    assert gpud.job(1)["peak_gpu_memory"] == 5 * GIB


def test_a_device_that_reports_nothing_is_unknown_and_still_granted(gpud, make_driver):
    driver, stranger = make_driver(1), sleeper(gpud)
    driver.set(0, name="NVIDIA GB10", total=None, utilization=None)
    gpud.start(driver=driver)
    (gpu,) = gpud.listing()["gpus"]
    assert (gpu["memory_total"], gpu["memory_used"], gpu["utilization"]) == (None, None, None)
    assert gpud.ok("ls").splitlines()[1].split() == ["0", "GB10", "?", "?", "free"]
    gpud.ok("run", "true")
    gpud.ok("run", "--max-wait", "0", "true")
    assert_refused(gpud.ctl("run", "--gpu-mem", "1G", "true"), 125, "does not report")

    driver.use(0, stranger.pid, nvml.NOT_AVAILABLE)
    (gpu,) = gpud.listing()["gpus"]
    assert (gpu["state"], gpu["processes"][0]["memory"]) == ("busy", None)


@pytest.mark.parametrize(
    ("flag", "version", "reserved"),
    [("-DNEWEST=1", "440.33.01", 480 * MIB), ("-DNEWEST=2", "470.57.02", 480 * MIB), ("-DWIDE", "535.54.03", 0)],
)
def test_other_drivers_symbols_and_layouts(gpud, make_driver, flag, version, reserved):
    driver = make_driver(2, flag)
    driver.set(".", driver=version)
    wanted = {sleeper(gpud).pid: size * GIB for size in (1, 2, 3)}
    for pid, memory in wanted.items():
        driver.use(0, pid, memory)
    busy, free = gpud.start(driver=driver).listing()["gpus"]
    assert {p["pid"]: p["memory"] for p in busy["processes"]} == wanted
    assert (free["state"], free["memory_used"]) == ("free", reserved)
    assert gpud.ok("run", "printenv", "GPUD_GPUS") == "1\n"


def test_more_processes_than_the_first_buffer_holds(gpud, make_driver):
    driver = make_driver(1)
    shell = gpud.popen(["sh", "-c", "for i in $(seq 150); do sleep 600 & echo $!; done; wait"])
    pids = {int(line_from(shell.stdout)) for _ in range(150)}
    for pid in pids:
        driver.use(0, pid, MIB)
    assert {p["pid"] for p in gpud.start(driver=driver).listing()["gpus"][0]["processes"]} == pids


def test_no_driver(gpud):
    if ctypes.util.find_library("nvidia-ml"):
        gpud.daemon_env["LD_LIBRARY_PATH"] = str(gpud.folder)
        (gpud.folder / "libnvidia-ml.so.1").write_text("hides this machine's library, and cannot be loaded")
    gpud.start()
    assert json.loads(gpud.ok("ls", "--json")) == {"gpus": [], "jobs": [], "reservations": []}
    assert "no GPUs: no NVIDIA driver is installed" in gpud.ok("ls")
    assert_refused(gpud.ctl("run", "true"), 125, "no NVIDIA driver", "--simulate")
    assert gpud.ok("run", "-n", "0", "printenv", "CUDA_VISIBLE_DEVICES") == "\n"


def test_a_driver_that_loads_later_is_found(gpud, make_driver):
    driver = make_driver(1)
    driver.set(".", error=nvml.DRIVER_NOT_LOADED)
    assert "the NVIDIA driver is not loaded" in gpud.start(driver=driver, poll="50ms").ok("ls")
    driver.set(".", error=None)
    gpud.await_gpus("free")


def test_memory_that_is_not_given_back_keeps_the_gpu(gpud, make_driver):
    driver = make_driver(1)
    driver.set(0, used=900 * MIB)
    held = gpud.start(driver=driver, poll="50ms").hold()
    driver.set(0, used=18 * GIB + 900 * MIB)
    finish(held)
    assert "18G not given back after job 1" in gpud.queue("true").said

    gpud.kill()
    assert gpud.start().states() == ["stuck"]
    driver.set(0, used=1000 * MIB)
    gpud.await_state(2, "done")


def test_memory_is_no_sign_where_the_kernel_caches_in_it(gpud, make_driver):
    driver = make_driver(1)
    driver.set(0, numa=1)
    held = gpud.start(driver=driver).hold()
    driver.set(0, used=60 * GIB)
    finish(held)
    assert gpud.states() == ["free"]


def test_a_gpu_split_by_mig_is_not_granted(gpud, make_driver):
    driver = make_driver(2)
    driver.set(0, mig=1, utilization=None)
    assert gpud.start(driver=driver).states() == ["drained", "free"]
    assert_refused(gpud.ctl("run", "-n", "2", "true"), 125, "MIG")


def test_a_lease_follows_the_uuid_when_indices_change(gpud, make_driver):
    driver = make_driver(2)
    gpud.start(driver=driver).hold("--gpu-ids", "0")
    gpud.stop()
    driver.set(0, uuid=driver.uuid(1))
    driver.set(1, uuid=driver.uuid(0))
    assert gpud.start().states() == ["free", "leased"]
    assert gpud.ok("run", "printenv", "GPUD_GPU_UUIDS") == driver.uuid(1) + "\n"
