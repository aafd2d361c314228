"""Calls that fail or hang, and processes that cannot answer them."""

import os
import shutil
import signal

import pytest

from tests.support.cuda_site import ALICE
from tests.support.driver import NOT_READY, NOT_SUPPORTED, OPERATING_SYSTEM, UNKNOWN
from tests.support.harness import PATIENCE, alive, process_state, until

TAKING_TURNS = '[suspend]\nslice = "10ms"'


def await_failed_suspend(job):
    (failure,) = until(lambda: job.events("suspend-failed"), "the suspend to fail")
    job.await_step("running")
    return failure


def be_impatient(site):
    """Only once the probe has started, which has the same time to answer."""
    site.gpud.reload(driver_timeout="400ms")
    until(lambda: "settings were reloaded" in site.gpud.log.read_text(), "the reload")


@pytest.mark.parametrize(
    ("call", "code"), [("GetState", OPERATING_SYSTEM), ("Lock", NOT_READY), ("Checkpoint", NOT_SUPPORTED)]
)
def test_a_failed_suspend_leaves_the_job_running_and_is_not_tried_again_at_once(site, call, code):
    job = site.start(TAKING_TURNS).submit("--suspendable")
    site.driver.fail(call, code)
    borrower = site.queue_borrower()
    assert f"{call} failed with error {code}" in await_failed_suspend(job)
    site.await_rounds()
    assert (site.driver.results(call), borrower.step()) == ([code], "queued")
    assert "that failed before" in job.view()["cannot_suspend"]
    job.await_work()
    job.finish()


def test_a_long_kernel_keeps_lock_from_working(site):
    job = site.start().submit()
    be_impatient(site)
    with site.driver.hold("cuCtxSynchronize") as kernel:
        kernel.wait()
        job.request("suspend")
        assert "its work on the GPU did not stop in time" in await_failed_suspend(job)
    job.finish()


@pytest.mark.parametrize("call", ["GetState", "Unlock"])
def test_a_resume_is_tried_again_until_it_works(site, call):
    job = site.start().submit()
    job.suspend()
    site.driver.fail(call, UNKNOWN)
    job.request("resume")
    job.await_reason(f"{call} failed with error {UNKNOWN}")
    site.driver.fail(call, None)
    job.await_step("running")
    job.finish()
    assert site.driver.results("Restore") == [0]


@pytest.mark.parametrize(
    ("verb", "call"), [("suspend", "Lock"), ("suspend", "Checkpoint"), ("resume", "Restore"), ("resume", "Unlock")]
)
def test_a_job_keeps_its_gpu_while_a_call_hangs(site, verb, call):
    job = site.start().submit()
    be_impatient(site)
    if verb == "resume":
        job.suspend()
    with site.driver.hold(call) as gate:
        job.request(verb)
        caller = gate.wait()
        borrower = site.queue_borrower()
        job.await_reason(f"the driver did not answer {call}")
        until(lambda: not alive(caller), "the caller to be ended")
        site.await_rounds()
        assert borrower.step() == "queued"
    if verb == "suspend":
        borrower.await_start().finish()
        job.request("resume")
    job.await_step("running")
    job.finish()


def test_a_process_that_never_answers_is_left_running(site):
    job = site.start().submit()
    be_impatient(site)
    with site.driver.hang():
        job.request("suspend")
        assert "the driver did not answer GetState" in await_failed_suspend(job)
        job.finish()


def test_a_stopped_process(site):
    def stop():
        os.kill(job.pid, signal.SIGSTOP)
        until(lambda: process_state(job.pid) == "T", "it to stop")

    job = site.start().submit()
    stop()
    job.request("suspend")
    assert "is stopped" in await_failed_suspend(job)
    os.kill(job.pid, signal.SIGCONT)

    job.suspend()
    os.kill(job.pid, signal.SIGSTOP)  # it takes effect at the thaw
    job.request("resume")
    job.await_reason("is stopped")
    assert site.driver.calls("Restore") == []
    os.kill(job.pid, signal.SIGCONT)
    job.await_step("running")
    job.finish()


def test_a_process_that_is_stopped_halfway_through_the_save(site):
    job = site.start().submit()
    be_impatient(site)
    with site.driver.hold("Checkpoint", "midway") as gate:
        job.request("suspend")
        gate.wait()
        os.kill(job.pid, signal.SIGSTOP)
    borrower = site.queue_borrower()
    job.await_reason("is stopped")
    assert (job.step(), borrower.step()) == ("suspending", "queued")
    os.kill(job.pid, signal.SIGCONT)
    borrower.await_start().finish()
    job.resume()
    job.finish()


def test_a_missing_library(site):
    """A driver's upgrade takes it away for a while."""
    folder = shutil.copytree(site.driver.env["LD_LIBRARY_PATH"], site.gpud.folder / "lib")
    site.driver.env["LD_LIBRARY_PATH"] = str(folder)
    library, away = folder / "libcuda.so.1", folder / "away"
    job = site.start().submit()
    library.rename(away)
    job.request("suspend")
    assert "the driver's library cannot be used" in await_failed_suspend(job)

    away.rename(library)
    job.suspend()
    library.rename(away)
    job.request("resume")
    job.await_reason("the driver's library cannot be used")
    away.rename(library)
    job.await_step("running")
    job.finish()


def test_after_a_failed_restore_a_submitted_job_runs_again_and_is_left_alone(site):
    job = site.start(TAKING_TURNS).submit("--suspendable", "--grace", "200ms")
    first_pid = job.pid
    site.driver.fail("Restore", UNKNOWN)
    site.queue_borrower().await_start().finish()
    job.await_start(attempt=2)
    assert not alive(first_pid)
    assert f"has lost its GPU state: the driver's Restore failed with error {UNKNOWN}" in "\n".join(job.lines())

    borrower = site.queue_borrower()
    site.await_rounds()
    assert "that failed before" in job.view()["cannot_suspend"]
    assert (site.driver.results("Checkpoint"), borrower.step()) == ([0], "queued")
    job.finish(attempt=2)


def test_after_a_failed_restore_a_run_is_lost(site):
    job = site.start().run()
    job.suspend()
    site.driver.fail("Restore", UNKNOWN)
    resumed = site.ctl(ALICE, "resume", "--wait", job.id)
    assert (resumed.returncode, "its GPU state was lost" in resumed.stderr) == (1, True), resumed.stderr
    assert job.process.wait(PATIENCE) != 0
    assert "has lost its GPU state" in job.process.stderr.read()
    site.gpud.await_state(job.id, "lost")
    assert site.driver.results("Restore") == [UNKNOWN]


def test_a_failed_restore_that_no_daemon_heard_of(site):
    job = site.start().submit("--no-restart", "--grace", "200ms")
    job.suspend()
    site.driver.fail("Restore", UNKNOWN)
    with site.driver.hold("Restore", "after") as gate:
        job.request("resume")
        gate.wait()
        site.gpud.kill()
    site.gpud.start()
    view = job.await_end()
    assert (view["state"], "its GPU state was lost" in view["reason"]) == ("lost", True)
    site.await_empty()
