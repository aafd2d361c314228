"""States of a real driver in which a GPU reads well, but a job would fail on it, or the other way round."""

import asyncio
import shutil
import socket
import sys

import msgpack
import pytest

from gpud.devices.prober import Prober
from tests.releases import source
from tests.support import driver as nvml
from tests.support.driver import GIB, MIB
from tests.support.harness import GPUD, finish, until


def program(gpud, name):
    """A process of a program with that name."""
    shutil.copy(shutil.which("sleep"), gpud.folder / name)
    return gpud.popen([gpud.folder / name, "600"])


def reasons(gpud):
    return [gpu["reason"] for gpu in gpud.listing()["gpus"]]


@pytest.fixture
def read(monkeypatch):
    """Takes readings through a real probe, with no daemon."""
    prober = Prober(None)

    def read_from(driver):
        for name, value in driver.env.items():
            monkeypatch.setenv(name, value)
        return asyncio.run(prober.read(10))

    yield read_from
    prober.let_go()


@pytest.mark.parametrize("how", ["link", "file"])
def test_a_library_replaced_on_disk_pauses_grants_until_the_module_matches(gpud, make_driver, nvml_library, how):
    driver, folder = make_driver(1), gpud.folder / "lib"
    folder.mkdir()
    library = folder / "libnvidia-ml.so.1"
    library.symlink_to(shutil.copy(nvml_library / library.name, folder / "libnvidia-ml.so.580"))
    driver.env["LD_LIBRARY_PATH"] = str(folder)
    driver.set(".", old_module=1)
    gpud.start(driver=driver, poll="1h")

    upgraded = nvml.build(gpud.folder / "upgrade", "-DUPGRADED") / library.name
    if how == "link":
        (folder / "new").symlink_to(upgraded)
        (folder / "new").replace(library)
    else:
        upgraded.replace(library.resolve())
    assert gpud.ctl("run", "--max-wait", "0", "true").returncode == 75
    assert "grants are paused: the NVIDIA driver's library was replaced" in gpud.ok("events")

    gpud.reload(poll="50ms")
    waiter = gpud.queue("true")
    until(lambda: "version mismatch" in gpud.job(waiter.job)["reason"])
    driver.set(".", old_module=None)
    assert waiter.wait() == 0


def test_gpus_wait_for_their_fabric(gpud, make_driver):
    driver = make_driver(4)
    driver.set(0, fabric=nvml.FABRIC_NOT_STARTED)
    driver.set(1, fabric=nvml.FABRIC_IN_PROGRESS)
    driver.set(2, fabric=nvml.FABRIC_COMPLETED, fabric_status=nvml.UNKNOWN)
    driver.set(3, fabric=nvml.FABRIC_COMPLETED)
    assert gpud.start(driver=driver, poll="50ms").states() == ["faulty", "faulty", "faulty", "free"]
    assert "could not join the NVSwitch fabric (NVML error 999)" in reasons(gpud)[2]
    assert "hint: see `systemctl status nvidia-fabricmanager`" in gpud.run([GPUD, "check"]).stdout

    waiter = gpud.queue("--gpu-ids", 1, "true")
    assert "NVSwitch fabric is not up yet" in waiter.said
    driver.set(1, fabric=nvml.FABRIC_COMPLETED)
    assert waiter.wait() == 0
    gpud.reload(wait_for_fabric=False)
    gpud.await_gpus("free", "free", "free", "free")


def test_before_hopper_the_fabric_managers_unit_is_the_sign(gpud, make_driver):
    """tests/system/test_fabric.py has the same under a real systemd."""
    driver, unit, systemctl = make_driver(2), gpud.folder / "unit", gpud.folder / "bin/systemctl"
    driver.set(0, name="NVIDIA A100-SXM4-80GB", switch_links=12)
    driver.set(1, name="NVIDIA A100-PCIE-40GB", switch_links=0)
    unit.write_text("LoadState=loaded\nActiveState=activating\n")
    systemctl.parent.mkdir()
    systemctl.write_text(f"#!/bin/sh\ncat {unit}\n")
    systemctl.chmod(0o755)
    gpud.daemon_env["PATH"] = f"{systemctl.parent}:{gpud.env['PATH']}"
    assert gpud.start(driver=driver, poll="50ms").states() == ["faulty", "free"]
    assert "nvidia-fabricmanager.service is activating" in reasons(gpud)[0]
    unit.write_text("LoadState=loaded\nActiveState=active\n")
    gpud.await_gpus("free", "free")


def test_a_desktops_gpu_is_granted_and_other_programs_are_named(gpud, make_driver):
    driver = make_driver(3)
    driver.use(0, program(gpud, "chromium").pid, 183 * MIB, "compute+graphics")
    driver.use(1, program(gpud, "python3").pid, 400 * MIB, "compute+graphics")
    driver.use(2, program(gpud, "nvidia-cuda-mps-server").pid, 27 * MIB)
    assert gpud.start(driver=driver, poll="50ms").states() == ["free", "busy", "busy"]
    assert [reason.split()[0] for reason in reasons(gpud)[1:]] == ["python3", "nvidia-cuda-mps-server"]
    assert "nvidia-cuda-mps-server by " in gpud.ok("ls")
    assert "add its name to ignore_processes" in gpud.run([GPUD, "check"]).stdout

    gpud.reload(ignore_processes=["nvidia-cuda-mps-server"])
    gpud.await_gpus("free", "busy", "free")
    held = gpud.hold("--gpu-ids", "0,2")
    gpus = gpud.listing()["gpus"]
    assert [gpu["processes"][0]["kind"] for gpu in gpus] == ["graphics", "compute", "ignored"]
    assert gpus[0]["memory_used"] == 183 * MIB
    assert not finish(held)
    gpud.await_gpus("free", "busy", "free")

    driver.use(2, program(gpud, "client").pid, GIB, "mps")
    assert gpud.states() == ["free", "busy", "busy"]


def test_compute_modes(gpud, make_driver):
    driver = make_driver(2)
    driver.set(0, compute_mode=nvml.PROHIBITED)
    driver.set(1, compute_mode=nvml.EXCLUSIVE_PROCESS)
    assert gpud.start(driver=driver, poll="50ms").states() == ["drained", "free"]
    assert gpud.job(gpud.hold("--share").job)["gpus"] == [1]
    second = gpud.queue("--share", "printenv", "GPUD_GPUS")
    assert "GPU 0 is drained (its compute mode is Prohibited)" in second.said
    assert "GPU 1 cannot be shared, as its compute mode is Exclusive_Process" in second.said
    driver.set(1, compute_mode=0)
    assert second.communicate()[0] == "1\n"


def test_beside_a_lost_gpu_a_job_is_given_uuids_for_as_long_as_it_runs(gpud, make_driver):
    driver = make_driver(2)
    gpud.start(driver=driver)
    driver.set(0, error=nvml.GPU_IS_LOST)
    held = gpud.hold(script="echo $CUDA_VISIBLE_DEVICES > visible")
    assert (gpud.folder / "visible").read_text() == driver.uuid(1) + "\n"
    driver.set(0, error=None)
    gpud.kill()
    assert gpud.start().ok("exec", held.job, "printenv", "CUDA_VISIBLE_DEVICES") == driver.uuid(1) + "\n"
    assert gpud.ok("run", "--gpu-mem", "80G", "printenv", "CUDA_VISIBLE_DEVICES") == "0\n"


def test_the_newer_recovery_actions_are_named(make_driver, read):
    driver = make_driver(3)
    for gpu, action in enumerate((5, 6, 7)):
        driver.set(gpu, recovery=action)
    assert [sample.fault.removeprefix("the driver says that ") for sample in read(driver).samples] == [
        "its IMEX domain must be restored",
        "its PCIe bus needs a reset",
        "the whole system needs a reboot",
    ]


def test_the_drivers_reserve_is_read(make_driver, read):
    (sample,) = read(make_driver(1)).samples
    assert (sample.gpu.memory_reserved, sample.memory_used) == (480 * MIB, 0)


def test_what_suspending_depends_on_is_read(gpud, make_driver, read):
    driver = make_driver(3)
    driver.set(1, persistent=0)
    driver.set(2, persistent=None)
    driver.use(0, gpud.popen(["sleep", "600"]).pid)
    driver.use(1, gpud.popen(["sleep", "600"]).pid, kind="mps")
    reading = read(driver)
    assert reading.driver == "580.105.08"
    assert [sample.persistent for sample in reading.samples] == [True, False, None]
    assert [sample.mps for sample in reading.samples] == [False, True, False]


def test_the_drivers_reserve_is_not_given_to_a_sharer(gpud, make_driver):
    """The card has 81559M, of which the driver keeps 480M."""
    gpud.start(driver=make_driver(1)).hold("--share", "--gpu-mem", "81000M")
    assert gpud.ctl("run", "--max-wait", 0, "--share", "--gpu-mem", "500M", "true").returncode == 75
    gpud.ok("run", "--share", "--gpu-mem", "79M", "true")


def test_the_stand_in_can_take_as_long_as_an_h100(gpud, make_driver):
    driver = make_driver(8)
    script = "import time; from gpud.devices.nvml import Nvml; n = Nvml(); n.read(); a = time.process_time(); n.read()"
    command = [sys.executable, "-c", script + "; print(time.process_time() - a)"]
    driver.set(".", timed=1)
    assert float(gpud.run(command, env=gpud.env | driver.env).stdout) > 8 * 0.0042


def test_a_daemon_of_0_1_0_gets_only_the_fields_that_it_knows(gpud, make_driver):
    driver = make_driver(1)
    driver.use(0, gpud.popen(["sleep", "600"]).pid)
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb") as replies:
        command = [sys.executable, "-c", "from gpud.devices.probe import main; main()"]
        gpud.popen(command, stdin=theirs, env=gpud.env | driver.env)
        ours.sendall(b"?")
        reading = msgpack.unpackb(replies.read(int.from_bytes(replies.read(4), "big")))
    (sample,) = reading["samples"]
    assert [" ".join(part) for part in (reading, sample, sample["gpu"], *sample["tenants"])] == [
        "samples problem",
        "index gpu memory_used utilization tenants fault mig memory_lingers xids energy",
        "uuid index name memory_total simulated minor links numa parent slice profile",
        "pid memory compute name uid user lineage cgroup container",
    ]


@pytest.mark.parametrize("error", [None, nvml.DRIVER_NOT_LOADED])
@pytest.mark.parametrize(("release", "asked_with"), [("0.1.0", b"?"), ("0.2.0", b"2")])
def test_an_old_daemon_gets_what_its_own_probe_would_send(gpud, make_driver, release, asked_with, error):
    def answer_of(code):
        ours, theirs = socket.socketpair()
        with ours, theirs, ours.makefile("rb") as replies:
            script = f"from gpud.devices import probe; assert probe.__file__.startswith('{code}/gpud/'); probe.main()"
            gpud.popen([sys.executable, "-c", script], stdin=theirs, env=gpud.env | driver.env | {"PYTHONPATH": code})
            theirs.close()
            ours.sendall(asked_with)
            return msgpack.unpackb(replies.read(int.from_bytes(replies.read(4), "big")))

    driver = make_driver(2)
    driver.use(0, gpud.popen(["sleep", "600"]).pid, kind="mps")
    driver.set(1, error=nvml.GPU_IS_LOST)
    driver.set(".", error=error)
    old = answer_of(str(source.get(release)))
    assert len(old["samples"]) == (0 if error else 2)
    assert answer_of(str(source.ROOT)) == old


def test_a_call_that_a_gpu_lacks_is_made_once_and_one_that_failed_is_made_again(gpud, make_driver):
    driver = make_driver(2)
    driver.set(1, retiring=0)
    script = f"""if True:
        import pathlib, pynvml
        from gpud.devices.nvml import Nvml

        real, asked = pynvml.nvmlDeviceGetRetiredPagesPendingStatus, []

        def fails_at_first_on_gpu_1(handle):
            asked.append(pynvml.nvmlDeviceGetMinorNumber(handle))
            if asked == [0, 1]:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
            return real(handle)

        pynvml.nvmlDeviceGetRetiredPagesPendingStatus = fails_at_first_on_gpu_1
        nvml = Nvml()
        nvml.read()
        nvml.read()
        pathlib.Path("{driver.folder}/1/retiring").write_text("1")
        print([bool(sample.fault) for sample in nvml.read().samples], asked)
    """
    said = gpud.run([sys.executable, "-c", script], env=gpud.env | driver.env).stdout
    assert said == "[False, True] [0, 1, 1, 1]\n"
