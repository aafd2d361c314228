"""gpud suspends a job by itself where it would have ended it. tests/core has the rules in detail."""

from tests.support.cuda_site import BOB
from tests.support.harness import until


def assert_made_way(job, cause):
    assert (job.view()["suspension"]["cause"], job.step(), job.is_on_gpu()) == (cause, "suspended", False)


def test_an_idle_job_runs_on_behind_a_shut_fence_and_wakes_by_itself(site):
    job = site.start(tables='[idle]\nwarn = "100ms"\nreclaim = "100ms"').run("--suspendable")
    open_gpu = f"open {site.driver.node(0)}"
    until(lambda: job.events("idle"), "the warning")
    assert (job.ask(open_gpu), site.driver.calls()) == ("allowed", [])

    borrower = site.queue_borrower().await_start()
    assert_made_way(job, "idle")
    job.tell("check")  # it blocks
    assert (job.ask("ping"), job.ask(open_gpu)) == ("pong", "denied")
    borrower.finish()
    assert job.answer() == "ok"
    assert job.ask(open_gpu) == "allowed"
    job.finish()


def test_a_preemptible_job_is_not_run_again(site):
    job = site.start().submit("--preemptible", "--suspendable")
    borrower = site.queue_borrower().await_start()
    assert_made_way(job, "preemption")
    borrower.finish()
    job.finish()


def test_a_job_makes_way_for_a_booking(site):
    job = site.start(tables='[limits]\nreserve = "2h"').submit("--suspendable")
    booked = site.ctl(BOB, "reserve", "--from", "+2s", "--time", "1h")
    assert booked.returncode == 0, booked.stderr
    booker = site.queue(uid=BOB).await_start()
    assert_made_way(job, "booking")
    booker.finish()
    site.await_rounds()
    assert job.view()["reason_code"] == "booking"
    site.gpud.ok("cancel", booked.stdout.strip())
    job.finish()


def test_two_jobs_with_no_limit_take_turns(site):
    first = site.start(tables='[suspend]\njobs = "all"\nslice = "500ms"\nmax_wait = "500ms"').submit()
    second = site.queue(uid=BOB).await_start()
    for job in (first, second):
        until(lambda job=job: job.events("continued"), f"job {job.id} to have another turn")
    assert "made way for" in first.events("suspending")[0]
    first.finish()
    second.finish()
    site.await_empty()
