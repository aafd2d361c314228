"""What a user sees of a job that is suspended and resumed by hand, and of a daemon that is too old for that."""

import json
import sys

from tests.e2e.views.test_metrics import value
from tests.releases import source
from tests.releases.source import use_code
from tests.support.driver import CUDA_JOB, NOT_SUPPORTED
from tests.support.harness import PATIENCE, assert_refused, line_from

USE_THE_API = """
import sys, time, gpuctl
job = gpuctl.Job(int(sys.argv[1]))
for move, is_suspended in ((job.suspend, True), (job.resume, False)):
    move()
    while bool(job.info().suspended) != is_suspended:
        time.sleep(0.02)
    print(gpuctl.status().gpus[0].suspended)
"""


def start_job(gpud, driver):
    gpud.env |= driver.env
    id = gpud.start(driver=driver, poll="100ms").submit("--time", "1h", *CUDA_JOB, "--gate", "gate")
    gpud.await_log(id, "\n")  # it prints its pid once it has filled its memory
    return id


def test_a_suspended_job_is_seen_in_every_view(gpud, make_driver):
    driver = make_driver(1)
    id = start_job(gpud, driver)
    with driver.hold("Checkpoint", "midway") as gate:
        waiter = gpud.spawn("suspend", "--wait", id)
        gate.wait()
        assert " suspending" in gpud.ok("ls")
    assert f"job {id} is suspended" in waiter.communicate(timeout=PATIENCE)[1]
    assert waiter.returncode == 0

    gpud.await_gpus("free")
    job = gpud.job(id)
    assert f"suspended: {job['user']} #{id}" in gpud.ok("ls")
    assert gpud.ok("ls", "--free") == ""
    assert "in RAM; it goes on with GPU 0" in gpud.ok("show", id)
    assert "SUSPENDED" in gpud.ok("report")
    assert "gpud may suspend jobs with --suspendable" in gpud.ok("limits")
    figures = gpud.ok("metrics")
    assert [value(figures, name) for name in ("suspended_jobs", "leases", "suspensions_total")] == [1, 0, 1]

    gpud.hold("--time", "1m")
    waiter = gpud.spawn("resume", "--wait", env=gpud.env | {"GPUD_JOB_ID": str(id)})
    assert f"job {id} is suspended: " in line_from(waiter.stderr)
    assert "no chance to save" in gpud.ctl("cancel", "--force", id).stderr
    assert f"cannot resume job {id}" in waiter.communicate(timeout=PATIENCE)[1]
    assert waiter.returncode == 1


def test_a_failed_suspend_says_why_and_the_api_can_try_again(gpud, make_driver):
    driver = make_driver(1)
    id = start_job(gpud, driver)
    driver.fail("Checkpoint", NOT_SUPPORTED)
    failed = gpud.ctl("suspend", "--wait", id)
    assert failed.returncode == 1
    assert f"cannot suspend job {id}: the driver's Checkpoint failed with error {NOT_SUPPORTED}" in failed.stderr

    driver.fail("Checkpoint", None)
    result = gpud.run([sys.executable, "-c", USE_THE_API, str(id)])
    assert result.stdout == f"[{id}]\n[]\n", result.stderr
    gpud.folder.joinpath("gate").touch()
    gpud.ok("wait", id)


def test_an_old_daemon_is_said_to_be_too_old(gpud):
    use_code(gpud, client=source.ROOT, daemon=source.get())
    gpud.start(2).hold()
    for new, what, status in (
        ("suspend 1", "suspend job 1", 1),
        ("submit --idle 1h true", "use --idle", 1),
        ("run --suspendable true", "use --suspendable", 125),
    ):
        assert_refused(gpud.ctl(*new.split()), status, f"cannot {what}: this machine's gpud is too old")
    listing = json.loads(gpud.ok("ls", "--json"))
    assert (listing["gpus"][0]["suspended"], listing["jobs"][0]["demand"]["suspendable"]) == ([], False)
