"""A suspended job's wait is bounded by whom its GPU is lent to."""

import pytest

from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state.model import Need
from gpud.core.state.policy import Idle, Limits
from tests.core.suspending.story import HOUR, Lab


def test_a_job_with_no_end_cannot_borrow_and_is_told_what_would_do():
    lab = Lab()
    lab.suspend(lab.starts())
    endless, script = lab.ask("bob"), lab.ask("carol", kind="request", time=60)
    assert lab.reads() == []
    assert lab.why(endless) == (
        "needs 1 GPU, none is free; GPU 0 is kept for alice #1 (suspended); "
        "with a --time, it could borrow the GPU of a job that is idle or suspended"
    )
    assert "--time" not in lab.why(script)
    lab.update(endless, "bob", time=HOUR)
    assert lab.settles() == [endless]
    with pytest.raises(Refusal, match="is suspended, and waits for its GPU"):
        lab.update(endless, "bob", time=2 * HOUR)


def test_it_is_next_on_its_gpu():
    lab = Lab()
    job = lab.starts()
    lab.suspend(job)
    borrower, later = lab.starts("bob", time=HOUR), lab.ask("carol", time=60)
    lab.resume(job)
    assert "it goes on after bob #2, which has GPU 0 until" in lab.why(job)
    assert (lab.ends(borrower), lab.phases(job, later)) == ([], ["running", "queued"])


def test_a_job_that_stays_suspended_does_not_make_the_machine_wait_for_a_large_one():
    lab = Lab(2, overtake=0)
    lab.suspend(lab.starts())
    lab.ask("bob", gpus=2)
    assert lab.starts("carol").indices == [1]


def test_a_preemptible_borrower_makes_way_at_once():
    lab = Lab()
    job = lab.starts()
    lab.suspend(job)
    borrower = lab.starts("bob", preemptible=True)
    lab.resume(job)
    lab.reads()
    assert (borrower.cause, mentions.plain(borrower.reason)) == (
        "preemption",
        "it is preemptible, and made way for alice #1",
    )


@pytest.mark.parametrize("memories", [["10G"], []])
def test_a_borrower_with_no_limit_is_suspended_after_its_slice_even_if_it_uses_no_cuda(memories):
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.suspend(job)
    borrower = lab.starts("bob", suspendable=True)
    lab.computes(borrower, *memories)
    lab.resume(job)
    lab.settles(after="29m")
    assert lab.phases(job, borrower) == ["suspended", "running"]
    lab.settles(after="1m")
    assert (lab.phases(job, borrower), borrower.suspension.cause) == (["running", "suspended"], "slice")


def test_a_borrower_that_turns_out_not_to_be_suspendable_is_named():
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.suspend(job)
    borrower = lab.starts("bob", suspendable=True)
    lab.computes(borrower, "1G", "1G")
    lab.resume(job)
    lab.settles(after="1h")
    assert "bob #2, which has GPU 0 and cannot be suspended now: it has 2 processes" in lab.why(job)


def test_nobody_is_suspended_behind_a_lender_that_would_never_make_way_again():
    lab = Lab()
    job = lab.starts()
    lab.suspend(job)
    lab.ask("bob", suspendable=True)
    assert lab.reads() == []
    borrower = lab.starts("carol", suspendable=True, time=9 * HOUR)
    lab.resume(job)
    lab.settles(after="8h")
    assert lab.phases(job, borrower) == ["suspended", "running"]


def test_room_is_kept_to_suspend_the_borrower():
    lab = Lab(2, ram="25G")
    job, other = lab.starts(suspendable=True), lab.starts()
    lab.suspend(job)
    lab.starts("bob", suspendable=True)
    with pytest.raises(Refusal, match="5G is left"):
        lab.suspend(other)


def test_an_idle_job_gives_way_only_when_needed_and_wakes_by_itself():
    lab = Lab(idle=Idle(reclaim=60))
    notebook = lab.starts(suspendable=True, idle=600)
    lab.idles(notebook, "10m")
    assert lab.phases(notebook) == ["running"]
    first, second = lab.ask("bob", time=24 * HOUR), lab.ask("bob", time=24 * HOUR)
    assert (lab.settles(), notebook.suspension.cause) == ([first], "idle")
    assert (lab.ends(first), lab.phases(notebook)) == ([], ["running"])
    assert lab.settles(after="10s") == [second]
    lab.resume(notebook)
    lab.ask("bob", time=24 * HOUR)
    lab.ends(second)
    assert lab.settles(after="9m") == []
    lab.resume(notebook)  # as before each cell
    assert lab.settles(after="9m") == lab.settles(after="9m") == []


def test_an_idle_job_that_can_be_suspended_is_not_ended_for_one_with_no_limit():
    lab = Lab(idle=Idle(reclaim=60))
    notebook, waiter = lab.starts(suspendable=True), lab.ask("bob")
    lab.idles(notebook, "1h")
    lab.settles(after="1h")
    assert lab.phases(notebook) == ["running"]
    assert "with a --time, it could borrow" in lab.why(waiter)


def test_an_idle_job_that_never_asks_still_gets_a_turn():
    lab = Lab()
    notebook = lab.starts(suspendable=True)
    borrower = lab.ask("bob", suspendable=True)
    lab.idles(notebook, "30m")
    lab.computes(borrower, "10G", utilization=90)
    lab.settles(after="7h")
    assert lab.phases(notebook, borrower) == ["suspended", "running"]
    lab.settles(after="1h")
    assert lab.phases(notebook, borrower) == ["running", "suspended"]


def test_its_own_idle_limit_ends_a_job_that_cannot_be_suspended_once_another_waits():
    lab = Lab()
    job = lab.starts(idle=600)
    lab.idles(job, "20m")
    assert lab.phases(job) == ["running"]
    lab.ask("bob")
    lab.reads()
    assert job.cause == "idle"


@pytest.mark.parametrize(("lack", "words"), [("fence", "no fence"), ("proof", "has not passed")])
def test_without_a_fence_or_a_proof_idle_reclaim_is_as_before_and_says_why(lack, words):
    lab = Lab(proved=lack != "proof", idle=Idle(reclaim=60))
    lab.fenced = lack != "fence"
    job = lab.starts(suspendable=True)
    lab.ask("bob", time=60)
    lab.idles(job, "30m")
    assert words in lab.told(job)[-1]
    lab.settles(after="1m")
    assert job.cause == "idle"


def test_preemption_suspends_and_the_job_comes_back_last():
    lab = Lab()
    job = lab.starts(preemptible=True, suspendable=True)
    first, second = lab.ask("bob", time=HOUR), lab.ask("carol", time=HOUR)
    assert (lab.settles(), lab.ends(first), lab.phases(job)) == ([first], [second], ["suspended"])
    lab.ends(second)
    assert (lab.phases(job), job.attempt, len(job.suspensions)) == (["running"], 1, 1)


@pytest.mark.parametrize(
    ("demand", "words"),
    [({}, "no time limit"), ({"time": 60, "res": (Need("licence"),)}, "host resources")],
)
def test_preemption_ends_it_as_before_where_suspending_would_not_do(demand, words):
    lab = Lab(capacity={"licence": 1})
    job = lab.starts(preemptible=True, suspendable=True, res=(Need("licence"),))
    lab.ask("bob", **demand)
    lab.reads()
    assert (job.cause, words in job.reason) == ("preemption", True)


def test_a_large_job_keeps_the_first_gpu_while_the_second_is_being_freed():
    lab = Lab(2)
    jobs = [lab.starts(preemptible=True, suspendable=True) for _ in range(2)]
    large = lab.ask("bob", gpus=2, time=HOUR)
    lab.reads()
    lab.moves(jobs[0])
    lab.reads()
    assert lab.phases(*jobs) == ["suspended", "suspending"]
    assert lab.settles() == [large]


@pytest.mark.parametrize("preemptible", [False, True])
def test_a_booking_suspends_it_in_time_and_it_goes_on_afterwards(preemptible):
    lab = Lab(limits=Limits(reserve=100 * HOUR))
    job = lab.starts(suspendable=True, preemptible=preemptible)
    booking = lab.book("bob", "1h", "20m")
    assert lab.risk(booking) is None
    lab.settles(after="59m")
    assert lab.phases(job) == ["running"]
    lab.settles(after="45s")
    assert "GPU 0 is kept for bob's booking R1" in lab.why(job)
    lab.passes("15s")
    lab.ends(lab.starts("bob"))
    assert lab.phases(job) == ["suspended"]
    lab.settles(after="20m")
    assert lab.phases(job) == ["running"]


def test_maintenance_suspends_nothing_and_is_at_risk_from_what_is_suspended():
    lab = Lab()
    job = lab.starts(suspendable=True)
    window = lab.book(None, "1h", "1h")
    lab.settles(after="1h")
    assert (lab.phases(job), lab.risk(window)) == (["running"], "alice #1 has no time limit")
    lab.suspend(job)
    assert lab.risk(window) == "alice #1 is suspended, and a reset would lose it"


def test_a_booking_prefers_a_gpu_on_which_nothing_is_suspended():
    lab = Lab(2)
    lab.suspend(lab.starts())
    assert lab.booked_gpus(lab.book("bob", "1h", "1h")) == [1]


def test_a_reading_from_before_the_save_is_no_trespass_and_no_room():
    lab = Lab()
    job, waiter = lab.starts(preemptible=True, suspendable=True), lab.ask("bob", time=HOUR)
    lab.reads()
    begun_before = lab.table.state.next_event
    lab.answers(job, "saved")
    lab.reads(begun_before=begun_before)
    assert (lab.phases(job), len(lab.told(job))) == (["suspended"], 1)
    assert lab.reads(processes=(), used="0") == [(waiter, [0])]


def test_a_job_whose_second_process_stays_on_the_gpu_gets_it_back():
    lab = Lab()
    job = lab.starts()
    lab.send(events.Suspend(job, "alice"))
    lab.answers(job, "saved")
    lab.reads()
    lab.passes("3s")
    lab.reads()
    assert (lab.phases(job), job.suspend_failure.why) == (["resuming"], "a process of the job is still on the GPU")


def test_no_borrower_makes_way_for_a_job_that_would_find_no_room():
    lab = Lab()
    job = lab.starts(memory="75G", suspendable=True)
    lab.suspend(job)
    borrower = lab.starts("bob", preemptible=True)
    lab.resume(job)
    lab.reads(used="20G")
    assert lab.phases(borrower) == ["running"]
    lab.reads(used="10G")
    assert lab.phases(borrower) == ["ending"]


def test_an_idle_borrower_does_not_take_back_the_gpu_that_it_has_just_left():
    lab = Lab()
    job, borrower = lab.starts(suspendable=True), lab.ask("bob", suspendable=True, idle=60)
    lab.settles(after="1h")
    lab.computes(borrower, "1G", utilization=0)
    lab.settles(after="1m")
    assert lab.phases(job, borrower) == ["running", "suspended"]


def test_its_terminal_names_the_way_back_that_works():
    lab = Lab(2)
    job, notebook = lab.starts(kind="run"), lab.starts(suspendable=True, idle=60)
    lab.send(events.Suspend(job, "root", by_admin=True))
    lab.settles()
    assert "an admin's `gpuctl resume 1` lets it go on; Ctrl-C has no effect" in lab.told(job)[-1]
    lab.starts("bob", time=HOUR)
    lab.idles(notebook, "2m")
    lab.ask("carol", time=HOUR)
    lab.settles()
    assert "`gpuctl resume 2` asks for its GPU back" in lab.told(notebook)[-1]


def test_the_refusal_of_a_sweep_names_a_task_that_would_do():
    lab = Lab(2)
    sweep = lab.submit(tasks=2)
    _, second = lab.settles()
    lab.computes(second, "1G")
    lab.suspend(second)
    with pytest.raises(Refusal) as refusal:
        lab.resume(sweep)
    assert mentions.plain(refusal.value.hint).endswith("as in 1.1")
