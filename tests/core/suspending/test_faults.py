"""Faults of suspending that the simulation found."""

from gpud.core.scheduler.plan import Plan
from tests.core.suspending.story import Lab


def test_a_plan_is_still_of_use_when_a_job_that_was_suspended_has_gone_on():
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.suspend(job)
    earlier = Plan(lab.table, lab.now)
    lab.resume(job)
    lab.settles()
    waiter = lab.ask("bob")
    assert earlier.bars.loans.barred_gpus(waiter) == earlier.bars.loans.barred_for_long(waiter) == frozenset()


def test_a_cancel_does_not_put_a_suspended_job_back_on_a_gpu_under_maintenance():
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.suspend(job)
    lab.book(None, "1m", "1h")
    lab.settles(after="2m")
    lab.cancel(job)
    assert (job.state, job.gpus) == ("ending", ())
