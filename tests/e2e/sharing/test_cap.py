"""The hard cap, set through the real pynvml on the stand-in library. nvml.c describes its files."""

import os
import signal
from pathlib import Path

import pynvml
import pytest

from gpuctl.protocol.units import GIB
from gpud.host.isolation import dmem
from gpud.host.process.cgroup import Cgroup
from tests.e2e.sharing.test_variables import FOR_5G, SHARE, log_of, of_shares
from tests.support.harness import finish, need, need_cgroups, until

CAPPED = f"{5 * GIB} 0"  # the hard limit, and no soft one
NO_PERMISSION = 4


@pytest.fixture
def driver(gpud, make_driver):
    """Two GPUs under driver 615. The test starts the daemon."""
    need_cgroups()
    need(hasattr(pynvml, "nvmlDeviceSetMemoryLimits_v1"), "a recent nvidia-ml-py")
    driver = make_driver(2)
    driver.set(".", driver="615.71.09")
    for gpu in "01":
        (driver.folder / gpu / "limits").mkdir()
    gpud.settings |= {"cgroups": True, "poll": "50ms"}
    gpud.daemon_env |= driver.env
    return driver


def limit_files(driver):
    return sorted(driver.folder.glob("*/limits/*"))


def limits_of(gpud, driver, id):
    """Of a running job's cgroup, on each GPU."""
    inode = Cgroup(gpud.job(id)["cgroup"]).path.stat().st_ino
    files = [driver.folder / f"{gpu}/limits/{inode}" for gpu in "01"]
    return [file.read_text() if file.exists() else None for file in files]


def assert_falls_back(gpud, driver, words, *demand):
    held = gpud.hold(*SHARE, *demand, script=f"env > {gpud.folder}/env")
    job = gpud.job(held.job)
    assert of_shares((gpud.folder / "env").read_text()) == FOR_5G
    assert (job["share_limit"], words in job["cap_problem"]) == ("variables", True), job["cap_problem"]
    if job["cgroup"]:
        assert limits_of(gpud, driver, held.job) == [None, None]
        assert f"0::{job['cgroup']}\n" in Path(f"/proc/{job['pid']}/cgroup").read_text()
    return held


def test_the_cap_is_on_each_gpu_before_the_command_runs_and_there_are_no_fractions(gpud, driver):
    gpud.start()
    script = f"cat {driver.folder}/*/limits/* > {gpud.folder}/seen; env > {gpud.folder}/env"
    held = gpud.hold("-n", 2, *SHARE, script=script)
    assert (gpud.folder / "seen").read_text() == 2 * CAPPED
    assert limits_of(gpud, driver, held.job) == [CAPPED, CAPPED]
    assert of_shares((gpud.folder / "env").read_text()) == of_shares(gpud.ok("exec", held.job, "env")) == {}
    assert "a hard cap, in the driver" in gpud.ok("show", held.job)
    assert "nvidia-ml" not in Path(f"/proc/{gpud.daemon.pid}/maps").read_text()

    submitted = gpud.submit(*SHARE, "env")
    assert of_shares(log_of(gpud, submitted)) == {}
    assert [gpud.job(submitted)[name] for name in ("share_limit", "cap_problem")] == ["cap", None]
    finish(held)
    for demand in (["--share"], ["--gpu-mem", "5G"]):
        gpud.ok("run", *demand, "true")
    assert len(limit_files(driver)) == 3


def test_a_cap_that_the_driver_has_forgotten_is_set_again_or_the_owner_is_told(gpud, driver):
    def forget():
        for file in limit_files(driver):
            file.unlink()

    def replace_the_probe():
        (probe,) = gpud.children_of(gpud.daemon.pid, b"gpud.devices.probe")
        os.kill(probe, signal.SIGKILL)

    held = gpud.start().hold(*SHARE)
    gpud.kill()
    forget()
    gpud.start()
    until(lambda: limits_of(gpud, driver, held.job) == [CAPPED, None], "the cap after a restart")
    until(lambda: not gpud.children_of(gpud.daemon.pid, b"gpud.devices.limits"))

    forget()
    driver.set(0, limit_error=NO_PERMISSION)
    replace_the_probe()
    until(lambda: gpud.job(held.job)["cap_problem"], "the refusal")
    assert "may be gone: it could not be set again, since the driver does not permit" in gpud.ok("show", held.job)

    driver.set(0, limit_error=None)
    replace_the_probe()
    until(lambda: not gpud.job(held.job)["cap_problem"], "the cap after a new probe")
    assert limits_of(gpud, driver, held.job) == [CAPPED, None]
    assert finish(held).count("may have lost the hard cap on its share") == 1


def test_where_the_driver_refuses_the_job_gets_the_variables_and_no_cap_at_all(gpud, driver):
    gpud.start()
    driver.set(0, limit_error=NO_PERMISSION)
    held = assert_falls_back(gpud, driver, "does not permit gpud", "--gpu-ids", 0)
    assert "variables only; no hard cap, since the driver does not permit" in gpud.ok("show", held.job)
    assert "has no hard cap on its share" in gpud.log.read_text()

    driver.set(0, limit_error=None, limit_ignored=1)
    assert_falls_back(gpud, driver, "does not report it", "--gpu-ids", 0)

    driver.set(0, limit_ignored=None)
    (driver.folder / "1/limits").rmdir()
    assert_falls_back(gpud, driver, "not supported", "-n", 2)
    assert len(limit_files(driver)) == 1  # GPU 0 took it, for the cgroup that the job then left


def test_an_old_driver_is_not_asked(gpud, driver):
    driver.set(".", driver="580.105.08")
    assert_falls_back(gpud.start(), driver, "needs NVIDIA's driver 615 or later, and this machine has 580.105.08")


def test_an_old_binding(gpud, driver):
    (gpud.folder / "old").mkdir()
    source = Path(pynvml.__file__).read_text()
    (gpud.folder / "old/pynvml.py").write_text(source.replace("MemoryLimits_v1", "SomethingElse"))
    gpud.daemon_env["PYTHONPATH"] = str(gpud.folder / "old")
    assert_falls_back(gpud.start(), driver, "nvidia-ml-py is too old")


def test_with_no_cgroup(gpud, driver):
    assert_falls_back(gpud.start(cgroups=False), driver, "it has no cgroup")
    assert gpud.run(["sh", "-c", f"gpuctl request {' '.join(SHARE)}; true"]).stdout == "0\n"
    assert "watched only; no hard cap, since it is a script's lease" in gpud.ok("show", 2)


def test_a_call_that_hangs_is_given_up_and_holds_up_no_other_job(gpud, driver):
    driver.set(0, limit_hang=1)
    sharer = gpud.start().gated(*SHARE, "--gpu-ids", 0, script="env")
    until(lambda: limit_files(driver), "the call")
    gpud.ok("run", "true")
    gpud.await_log(sharer, "attempt 1")
    job = gpud.job(sharer)
    assert gpud.job(2)["started"] < job["started"]
    assert (of_shares(gpud.ok("logs", sharer)), limits_of(gpud, driver, sharer)) == (FOR_5G, [None, None])
    assert job["cap_problem"] == "the driver did not answer in 3s"
    assert gpud.children_of(gpud.daemon.pid, b"gpud.devices.limits") == []
    assert_falls_back(gpud, driver, "did not answer for an earlier job")


def test_a_share_that_is_changed_while_its_cap_is_being_set_gets_the_new_size(gpud, driver):
    driver.set(0, limit_hang=1)
    sharer = gpud.start().gated("--share", "--gpu-mem", "1G", "--gpu-ids", 0)
    until(lambda: limit_files(driver), "the call")
    gpud.ok("update", sharer, "--gpu-mem", "5G")
    until(lambda: gpud.listing()["gpus"][0]["reason"] == "starting", "a new offer")
    driver.set(0, limit_hang=None)
    gpud.await_state(sharer, "running")
    assert limits_of(gpud, driver, sharer) == [CAPPED, None]


def test_dmem_is_handed_down_only_in_gpuds_own_cgroups(tmp_path):
    """On plain folders, since few kernels have the controller."""
    base = tmp_path / "gpud.slice/jobs.scope"
    job = base / "user-7/job-1"
    job.mkdir(parents=True)
    assert dmem.withheld_by(job) is None

    (tmp_path / "cgroup.controllers").write_text("cpu dmem\n")
    assert dmem.withheld_by(job) == tmp_path

    for folder in (base.parent, base, job.parent, job):
        (folder / "cgroup.controllers").write_text("cpu dmem\n")
    dmem.hand_down(base, job)
    written = {file.parent: file.read_text() for file in tmp_path.rglob("cgroup.subtree_control")}
    assert (written, dmem.withheld_by(job)) == ({base: "+dmem", job.parent: "+dmem"}, None)
