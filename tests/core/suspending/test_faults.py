"""Rare cases of suspending: an old plan, maintenance, and a booking that begins within a save."""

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


def test_a_booking_is_at_risk_from_a_job_that_cannot_be_saved_by_its_start():
    lab = Lab()
    lab.starts(memory="60G", suspendable=True)
    booking = lab.book("bob", "20s", "1h")
    lab.reads()
    assert lab.risk(booking) == "alice #1 is still making way"


def test_a_booking_is_not_at_risk_from_a_save_that_began_in_time():
    lab = Lab()
    job = lab.starts(memory="60G", suspendable=True)
    booking = lab.book("bob", "66s", "1h")
    lab.reads()
    lab.passes("60s")
    assert (lab.phases(job), lab.risk(booking)) == (["suspending"], None)
