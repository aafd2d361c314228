"""An ordinary user suspends a job and resumes it."""

import time

from gpud.host.isolation import devfilter
from tests.support.cuda_site import ALICE, JOB_MEMORY
from tests.support.driver import MIB
from tests.support.harness import until

CALLS = ["Lock", "Checkpoint", "Restore", "Unlock"]


def test_a_run_is_frozen_lends_its_gpu_and_goes_on(site):
    job = site.start().run()
    suspended = site.ctl(ALICE, "suspend", "--wait", job.id)
    assert (suspended.returncode, "warning" in suspended.stderr) == (0, False), suspended.stderr
    until(job.is_frozen, "the job to be frozen")
    assert not job.is_on_gpu()
    assert devfilter.is_attached(job.cgroup(), "gpud_suspended")
    assert site.gpud.listing()["suspend"]["ram_used"] == JOB_MEMORY
    job.tell("ping")

    borrower = site.queue_borrower().await_start()
    job.request("resume")
    site.await_rounds()
    assert (job.step(), job.view()["blocked_by"]) == ("suspended", [borrower.id])
    borrower.finish()
    assert job.answer() == "pong"
    job.await_step("running")
    assert job.ask(f"open {site.driver.node(0)}") == "allowed"
    said = job.finish()
    assert f"job {job.id} is suspended" in said
    assert f"job {job.id} goes on" in said

    calls = site.driver.calls()
    assert [call.name for call in calls if call.name != "GetState"] == CALLS
    assert {(call.uid, call.target, call.result) for call in calls} == {(ALICE, job.pid, 0)}
    site.await_empty()


def test_a_submitted_jobs_limit_and_bill_stop_and_its_moves_show_progress(site):
    memory = 64 * MIB
    site.driver.set(0, total=2 * memory)
    job = site.start().submit("--time", "1h", command=site.gated_command(memory=memory))

    def await_halfway():
        until(lambda: 0.25 < job.view()["suspension"]["progress"] < 0.75, "the progress to show")

    with site.driver.hold("Checkpoint", "midway"):
        job.request("suspend")
        await_halfway()
    job.await_step("suspended")
    before = job.view()
    site.await_rounds()
    after = job.view()
    assert (after["time_left"], after["gpu_seconds"]) == (before["time_left"], before["gpu_seconds"])

    with site.driver.hold("Restore", "midway") as gate:
        job.request("resume")
        gate.wait()
        until(lambda: job.view()["suspension"]["progress"] > 0.25, "the progress to show")
        resumed = time.monotonic()
    job.await_step("running")
    assert job.view()["time_left"] >= before["time_left"] - (time.monotonic() - resumed)

    view = job.finish()
    (gap,) = view["suspensions"]
    assert abs(view["gpu_seconds"] + gap["ended"] - gap["begun"] - (view["ended"] - view["started"])) < 0.01
    assert 0 < view["peak_ram"] < memory
    assert f"job {job.id} is suspended" in "\n".join(job.lines())
    assert {call.uid for call in site.driver.calls()} == {ALICE}


def test_without_cgroups_it_works_by_hand_only(site):
    site.start(cgroups=False, tables='[suspend]\nslice = "10ms"')
    assert "there is no fence" in site.gpud.listing()["suspend"]["problem"]
    job = site.submit("--suspendable")
    borrower = site.queue_borrower()
    site.await_rounds()
    assert "it has no fence" in job.view()["cannot_suspend"]
    assert site.driver.calls() == []

    (warning,) = job.request("suspend")["warnings"]
    assert "it has no fence" in warning
    borrower.await_start().finish()
    job.resume()
    job.finish()


def test_until_the_check_has_passed_gpud_suspends_nothing_by_itself(site):
    unproved = "`gpud check --suspend` has not passed"
    site.start(proved=False, tables='[suspend]\nslice = "10ms"')
    job = site.run("--suspendable")
    borrower = site.queue_borrower()
    site.await_rounds()
    assert unproved in job.view()["cannot_suspend"]
    assert site.driver.calls() == []

    site.prove()
    borrower.await_start().finish()
    assert f"gpud suspends nothing by itself here: {unproved}" in job.finish()
