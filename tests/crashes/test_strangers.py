"""Other processes on the GPU of a suspended job. A restore that finds too little room can never be tried again."""

import shlex

from tests.support.driver import MIB
from tests.support.harness import PATIENCE, until


def leave(stranger):
    stranger.communicate(timeout=PATIENCE)


def test_a_job_waits_for_a_stranger_to_leave(site):
    job = site.start().submit()
    job.suspend()
    stranger = site.stranger()
    job.request("resume")
    job.await_reason(f"pid {stranger.pid}")
    site.await_rounds()
    assert (job.step(), job.is_frozen(), site.driver.calls("Restore")) == ("suspended", True, [])
    leave(stranger)
    job.finish()


def test_a_stranger_comes_between_the_decision_and_the_call(site):
    """With a slow poll, only a reading that is taken for the restore can show it."""
    job = site.start(poll="1h").submit()
    job.suspend()
    with site.driver.hold("GetState", "after") as gate:
        job.request("resume")
        gate.wait()
        stranger = site.stranger()
    job.await_step("suspended")
    job.await_reason(f"pid {stranger.pid}")
    until(job.is_frozen, "it to be frozen again")
    assert site.driver.calls("Restore") == []
    leave(stranger)
    job.request("resume")
    job.finish()


def test_a_stranger_comes_while_the_daemon_is_away_from_a_resume(site):
    job = site.start().submit()
    job.suspend()
    with site.driver.hold("GetState", "after") as gate:
        job.request("resume")
        gate.wait()
        site.gpud.kill()
        stranger = site.stranger()
    site.gpud.start()
    job.await_reason(f"pid {stranger.pid}")
    assert site.driver.calls("Restore") == []
    leave(stranger)
    job.finish()


def test_memory_that_no_process_owns_is_in_the_way_too(site):
    job = site.start().submit()
    job.suspend()
    site.driver.set(0, used=3 * MIB)
    job.request("resume")
    job.await_reason("GPU 0 has under 10M free")
    assert site.driver.calls("Restore") == []
    site.driver.set(0, used=None)
    job.finish()


def test_persistence_mode_is_turned_off_meanwhile(site):
    job = site.start().submit()
    job.suspend()
    site.driver.set(0, persistent=0)
    job.request("resume")
    job.await_reason("persistence mode is off")
    assert site.driver.calls("Restore") == []
    site.driver.set(0, persistent=1)
    job.finish()


def test_a_job_is_not_suspended_beside_a_stranger(site):
    site.driver.set(0, total=64 * MIB)
    job = site.start().submit()
    stranger = site.stranger()
    assert f"pid {stranger.pid}" in str(site.call(job.uid, "suspend", job=job.id))
    assert site.driver.calls() == []


def test_a_second_process_of_the_job_comes_during_the_save(site):
    site.driver.set(0, total=64 * MIB)
    second = f"until [ -e {site.work}/second ]; do sleep 0.02; done; {shlex.join(site.gated_command())}"
    job = site.start().submit(command=["sh", "-c", f"({second}) & {shlex.join(site.gated_command())}; wait"])
    with site.driver.hold("Checkpoint", "midway") as gate:
        job.request("suspend")
        gate.wait()
        borrower = site.queue_borrower()
        (site.work / "second").touch()
        until(lambda: len(job.lines()) == 2, "the second process to fill its memory")
    (failure,) = until(lambda: job.events("suspend-failed"), "the suspend to be undone")
    assert "a process of the job is still on the GPU" in failure
    job.await_step("running")
    assert borrower.step() == "queued"
    job.finish()
    assert job.lines().count("ok") == 2
