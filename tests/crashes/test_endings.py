"""Cancel, a time limit, a drain, a full disk and a reboot, for a job that is suspended or on the move."""

import os
import signal

import pytest

from tests.support.cuda_site import ALICE
from tests.support.harness import PATIENCE, alive, until

NO_CHANCE = "no chance to save"
MOVES = {"suspend": "Checkpoint", "resume": "Restore"}


def hold_move(site, job, verb):
    if verb == "resume":
        job.suspend()
    gate = site.driver.hold(MOVES[verb], "midway")
    job.request(verb)
    gate.wait()
    return gate


def assert_cancelled(job, has_saved):
    assert (job.await_end()["state"], "saved" in job.lines()) == ("cancelled", has_saved)
    assert not alive(job.pid)


def test_cancel_with_the_gpu_free_resumes_the_job_so_that_it_can_save(site):
    job = site.start().submit()
    job.suspend()
    site.gpud.await_gpus("free")
    cancelled = site.ctl(ALICE, "cancel", job.id)
    assert (cancelled.returncode, NO_CHANCE in cancelled.stderr) == (0, False)
    assert_cancelled(job, has_saved=True)
    site.await_empty()


def test_cancel_with_the_gpu_lent_says_that_the_job_cannot_save(site):
    job = site.start().submit("--grace", "500ms")
    job.suspend()
    borrower = site.queue_borrower().await_start()
    assert NO_CHANCE in site.ctl(ALICE, "cancel", job.id).stderr
    assert_cancelled(job, has_saved=False)
    assert site.driver.calls("Restore") == []
    borrower.finish()
    site.await_empty()


def test_a_cancelled_job_is_thawed_but_kept_off_the_gpu_that_it_has_lent(site):
    job = site.start().run(command=["sh", "-c", 'trap "" TERM; exec "$@"', "sh", *site.command()])
    job.suspend()
    site.queue_borrower().await_start()
    job.request("cancel")
    assert job.ask(f"open {site.driver.node(0)}") == "denied"


def test_cancel_by_force_does_not_resume_the_job(site):
    job = site.start().submit()
    job.suspend()
    site.gpud.await_gpus("free")
    job.request("cancel", force=True)
    assert_cancelled(job, has_saved=False)
    assert site.driver.calls("Restore") == []
    site.await_empty()


@pytest.mark.parametrize("daemon", ["stays", "is killed"])
@pytest.mark.parametrize("verb", MOVES)
def test_cancel_during_a_move_waits_until_the_job_can_save(site, verb, daemon):
    job = site.start().submit()
    with hold_move(site, job, verb):
        borrower = site.queue_borrower()
        assert job.request("cancel")["cannot_save"] == []
        if daemon == "is killed":
            site.gpud.kill()
            site.gpud.start()
        site.await_rounds()
    assert_cancelled(job, has_saved=True)
    borrower.await_start().finish()
    site.await_empty()


@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.parametrize("verb", MOVES)
def test_cancel_by_force_does_not_wait_for_a_move(site, verb, is_second):
    job = site.start().submit("--grace", "5m")
    with hold_move(site, job, verb):
        if is_second:
            job.request("cancel")
        job.request("cancel", force=True)
        assert_cancelled(job, has_saved=False)
        site.await_empty()


def test_a_signal_that_a_frozen_run_does_not_handle_ends_it(site):
    job = site.start().run()
    job.suspend()
    job.process.send_signal(signal.SIGHUP)
    assert job.process.wait(PATIENCE) == -signal.SIGHUP
    site.await_empty()


def test_a_signal_that_a_frozen_run_handles_reaches_it_when_it_goes_on(site):
    job = site.start().run(command=site.command("--save"))
    job.suspend()
    job.process.send_signal(signal.SIGTERM)
    site.await_rounds()
    job.request("resume")
    assert (job.answer(), job.process.wait(PATIENCE)) == ("saved", 0)


def test_a_time_limit_waits_while_the_job_is_suspended(site):
    job = site.start().submit("--time", "4s")
    job.suspend()
    site.gpud.kill()
    site.gpud.start()
    outlasting = site.queue("-n", 0, "--time", "4s", command=["sleep", "600"])
    assert outlasting.await_end()["state"] == "timeout"
    assert (job.step(), job.view()["time_left"] > 0) == ("suspended", True)
    job.request("resume")
    assert (job.await_end()["state"], "saved" in job.lines()) == ("timeout", True)


def test_a_move_that_is_stuck_does_not_outlast_the_time_limit(site):
    job = site.start().submit("--time", "3s", "--grace", "200ms")
    with site.driver.hold("Checkpoint", "midway") as gate:
        job.request("suspend")
        os.kill(gate.wait(), signal.SIGKILL)
        assert job.await_end()["state"] == "timeout"
    site.await_empty()


def test_a_job_stays_suspended_while_its_gpu_is_drained(site):
    job = site.start().submit()
    job.suspend()
    assert f"job {job.id} of {ALICE} stays suspended" in site.gpud.ctl("drain", 0, "--reason", "a fan").stderr
    job.request("resume")
    site.await_rounds()
    assert (job.step(), "GPU 0 is drained" in job.view()["reason"]) == ("suspended", True)
    site.gpud.ok("drain", 0, "--off")
    job.finish()


def test_a_drain_just_before_the_restore(site):
    job = site.start().submit()
    job.suspend()
    with site.driver.hold("GetState", "after") as gate:
        job.request("resume")
        gate.wait()
        site.gpud.ok("drain", "--all")
    job.await_step("suspended")
    assert site.driver.calls("Restore") == []
    site.gpud.ok("drain", "--all", "--off")
    job.finish()


def test_nothing_moves_while_the_disk_is_full(fill_disk, site):
    job = site.start().submit()
    filler, _ = fill_disk()
    assert "ok" not in site.call(ALICE, "suspend", job=job.id)
    assert site.driver.calls() == []
    filler.unlink()
    until(lambda: "ok" in site.call(ALICE, "suspend", job=job.id), "the disk to be used again")
    job.await_step("suspended")

    borrower = site.queue_borrower().await_start()
    job.request("resume")
    filler, _ = fill_disk()
    borrower.finish()
    site.await_rounds()
    assert (job.is_on_gpu(), site.driver.calls("Restore")) == (False, [])
    assert "space" in job.view()["reason"]
    filler.unlink()
    job.finish()


@pytest.mark.parametrize("verb", MOVES)
def test_the_daemon_dies_with_the_end_of_a_move_unwritten(fill_disk, site, verb):
    job = site.start().submit()
    with hold_move(site, job, verb):
        borrower = site.queue_borrower()
        filler, _ = fill_disk()
    settled = {"suspend": "suspended", "resume": "running"}[verb]
    job.await_step(settled)
    site.await_rounds()
    assert borrower.step() == "queued"
    site.gpud.kill()
    filler.unlink()
    site.gpud.start()
    job.await_step(settled)
    if verb == "suspend":
        borrower.await_start().finish()
        job.resume()
    job.finish()


@pytest.mark.parametrize("verb", [None, *MOVES])
def test_after_a_reboot_a_submitted_job_starts_anew(site, verb):
    job = site.start().submit()
    if verb is None:
        job.suspend()
        site.gpud.power_cut()
    else:
        with hold_move(site, job, verb):
            site.gpud.power_cut()
    calls = len(site.driver.calls())
    site.gpud.start()
    job.await_start(attempt=2).await_work()
    assert (job.step(), len(site.driver.calls())) == ("running", calls)
    job.suspend()
    job.resume()
    job.finish(attempt=2)
    site.await_empty()


def test_after_a_reboot_a_suspended_run_is_lost(site):
    job = site.start().run()
    job.suspend()
    site.gpud.power_cut()
    site.gpud.start()
    assert site.gpud.await_state(job.id, "lost")["reason"] == "the machine was restarted"
    site.await_empty()
