"""`gpud check --suspend`, on the stand-in driver."""

import re
import signal
import subprocess
import sys

import pytest

from tests.releases import source
from tests.support import driver as cuda
from tests.support.driver import CUDA_JOB
from tests.support.harness import GPUD, PATIENCE, alive, as_user, assert_refused, line_from, need_cgroups, until

ALICE, GROUP = 61001, 61100
MODEL = "NVIDIA H100 80GB HBM3"
# Root's Python may lie in root's home, so the right to read files must outlast the check's change of uid.
KEEPS_READING = ["setpriv", "--securebits", "+no_setuid_fixup"]
KEEPS_READING += ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]


@pytest.fixture
def start(gpud, make_driver):
    def start(gpus=1, version="580.105.08", **settings):
        need_cgroups()
        driver = make_driver(gpus)
        driver.make_nodes()
        driver.set(".", driver=version)
        gpud.env |= driver.env
        gpud.start(driver=driver, **{"cgroups": True, "socket_mode": "0666"} | settings)
        return driver

    return start


def begin(gpud, prefix=(), **options):
    return gpud.popen([*prefix, GPUD, "check", "--suspend"], **options)


def begin_with(gpud, deadline):
    """A check with one of its deadlines shortened."""
    code = f"from gpud import cli; from gpud.tools import check_cycle; check_cycle.{deadline}; cli.main()"
    return gpud.popen([sys.executable, "-c", code, "check", "--suspend"])


def outcome(process):
    """Its status, and each finding on one line."""
    said, errors = process.communicate(timeout=PATIENCE)
    assert not errors
    return process.returncode, [" ".join(finding.split()) for finding in re.split(r"\n(?=\S)", said)]


def check(gpud, prefix=(), **options):
    return outcome(begin(gpud, prefix, **options))


def plain_check(gpud):
    status, findings = outcome(gpud.popen([GPUD, "check", "--config", gpud.config]))
    assert status == 0
    return [finding for finding in findings if finding.split()[1] == "suspend"]


def is_proved(gpud):
    return gpud.listing()["suspend"]["problem"] is None


def prove(gpud, driver):
    gpud.call("prove_suspend", driver="580.105.08", passed=[driver.uuid(0)], failed=[])
    assert is_proved(gpud)


def await_no_job(gpud):
    until(lambda: not gpud.listing()["jobs"], "the check's job to end")


def test_a_pass_holds_until_the_driver_changes(gpud, start):
    driver = start(2)
    (before,) = plain_check(gpud)
    assert re.match(r"note suspend .* has not passed .* hint: `sudo gpud check --suspend`", before)
    status, findings = check(gpud)
    assert status == 0
    for index in (0, 1):
        assert re.match(rf"ok GPU {index} suspended in \d+\.\ds and resumed in \d+\.\ds", findings[index])
    assert findings[2:] == [f"ok suspend {MODEL} with driver 580.105.08 is proved"]
    assert driver.results("Checkpoint") == driver.results("Restore") == [0, 0]
    for job in (1, 2):
        gpud.await_state(job, "done")
    assert plain_check(gpud)[0].startswith("ok suspend")

    gpud.stop()
    assert is_proved(gpud.start())
    gpud.stop()
    driver.set(".", driver="590.44.01")
    assert not is_proved(gpud.start())


def test_under_sudo_the_job_and_the_drivers_caller_are_the_users(gpud, start):
    driver = start(socket_mode="0660")
    subprocess.run(["chgrp", str(GROUP), gpud.socket], check=True)
    status, findings = check(gpud, KEEPS_READING, env=gpud.env | {"SUDO_UID": str(ALICE), "SUDO_GID": str(ALICE)})
    assert status == 0, findings
    assert gpud.job(1)["uid"] == ALICE
    assert {call.uid for call in driver.calls()} == {ALICE}


def test_only_an_admin_may_run_it(gpud, start):
    start()
    assert check(gpud, as_user(ALICE)) == (
        1,
        ["FAULT suspend only an admin may check suspending hint: run `sudo gpud check --suspend`"],
    )
    assert gpud.job(1) is None


@pytest.mark.parametrize("why", ["no fence", "580 or later", "persistence mode is off", "cuInit failed"])
def test_what_is_in_the_way_is_named(gpud, start, why):
    version = "570.86.15" if why == "580 or later" else "580.105.08"
    driver = start(version=version, enforce="watch" if why == "no fence" else "fence")
    if why == "persistence mode is off":
        driver.set(0, persistent=0)
    if why == "cuInit failed":
        driver.fail("cuInit", cuda.UNKNOWN)
    status, findings = check(gpud)
    assert status == 1
    assert re.match(f"FAULT GPU 0 could not be tried: .*{why}.* hint: ", findings[0])
    assert not driver.calls("Checkpoint")
    assert not is_proved(gpud)
    await_no_job(gpud)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("Checkpoint", "801"), ("Restore", "GPU state was lost"), ("corrupt", "its GPU memory has changed")],
)
def test_a_failed_cycle_withdraws_the_proof(gpud, start, fault, words):
    driver = start()
    prove(gpud, driver)
    if fault == "corrupt":
        driver.corrupt()
    else:
        driver.fail(fault, cuda.NOT_SUPPORTED)
    status, (of_gpu, of_model) = check(gpud)
    assert status == 1
    assert re.match(f"FAULT GPU 0 .*{words}.* hint: ", of_gpu)
    assert of_model.startswith(f"FAULT suspend {MODEL} with driver 580.105.08 failed")
    assert not is_proved(gpud)
    await_no_job(gpud)


def test_a_process_that_stays_on_its_gpu_fails_the_model_though_another_gpu_passes(gpud, start):
    driver = start(2)
    with driver.hold("Checkpoint", "after") as gate:
        running = begin_with(gpud, "READING_SECONDS = 1")
        gate.wait()
        driver.use(0, driver.calls("Checkpoint")[0].target)
    status, findings = outcome(running)
    assert status == 1
    assert findings[0].startswith("FAULT GPU 0 the driver still lists the process")
    assert findings[1].startswith("ok GPU 1")
    assert not is_proved(gpud)


def test_a_driver_that_hangs_does_not_hang_the_check(gpud, start):
    driver = start()
    with driver.hold("Checkpoint"):
        status, findings = outcome(begin_with(gpud, "STEP_SECONDS = 0.3"))
        assert status == 1
        assert findings[0].startswith("FAULT GPU 0 suspending did not finish")
        await_no_job(gpud)


def test_gpus_in_use_are_skipped_and_their_model_stays_off(gpud, start):
    driver = start(3)
    driver.set(0, name="Tesla T4")
    gpud.stop()
    gpud.start().hold("--gpu-ids", 0)
    stranger = gpud.popen(CUDA_JOB, env=gpud.env | {"CUDA_VISIBLE_DEVICES": "1"}, stdin=subprocess.PIPE)
    line_from(stranger.stdout)
    status, findings = check(gpud)
    assert status == 0
    assert findings[0].startswith("note GPU 0 skipped: it is leased")
    assert findings[1].startswith("note GPU 1 skipped: it is busy")
    assert findings[2].startswith("ok GPU 2")
    assert re.match("note suspend Tesla T4 .* not tried this time", findings[3])
    assert findings[4].startswith(f"ok suspend {MODEL}")
    assert stranger.pid not in [call.target for call in driver.calls()]


def test_a_job_that_borrows_the_gpu_is_no_failure_but_nothing_is_proved(gpud, start):
    driver = start()
    prove(gpud, driver)
    with driver.hold("Checkpoint") as gate:
        running = begin(gpud)
        gate.wait()
        borrower = gpud.queue("--time", "1m", "sleep", "600")
        running.send_signal(signal.SIGSTOP)
    gpud.await_state(borrower.job, "running")
    running.send_signal(signal.SIGCONT)
    status, findings = outcome(running)
    assert status == 1
    assert findings[0].startswith(f"note GPU 0 could not be tried: job {borrower.job} took the GPU")
    assert findings[-1].startswith("FAULT suspend nothing was proved")
    assert is_proved(gpud)
    gpud.await_state(1, "cancelled")
    assert gpud.job(borrower.job)["state"] == "running"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_check_leaves_no_job(gpud, start, number):
    driver = start()
    with driver.hold("Checkpoint") as gate:
        running = begin(gpud)
        gate.wait()
        running.send_signal(signal.SIGSTOP)
    until(lambda: gpud.job(1)["suspended"], "the job to be suspended")
    running.send_signal(number)
    running.send_signal(signal.SIGCONT)
    assert "Traceback" not in running.communicate(timeout=PATIENCE)[1]
    assert running.returncode != 0
    await_no_job(gpud)
    assert not alive(driver.calls()[0].target)
    assert not is_proved(gpud)


def test_where_there_is_nothing_to_try(gpud):
    def fault():
        status, (finding,) = check(gpud)
        assert status == 1
        return finding

    assert fault().startswith("FAULT suspend no daemon is running")
    assert_refused(gpud.run([GPUD, "check", "--suspend", "--settings"]), 2, "--settings")
    gpud.start(1, socket_mode="0666")
    assert "these GPUs report none" in fault()
    gpud.stop()
    gpud.tables = '[suspend]\njobs = "none"\n'
    gpud.start()
    assert "turned off" in fault()
    gpud.stop()

    gpud.tables, gpud.state = "", gpud.folder / "old-state"
    gpud.daemon_env["PYTHONPATH"] = str(source.get("0.2.0"))
    gpud.start()
    assert "too old" in fault()
    assert plain_check(gpud) == []
