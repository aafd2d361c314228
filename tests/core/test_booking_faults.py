"""Rare cases of bookings and forecasts: too little time to make way, and a clock that is set back."""

import pytest

from gpuctl.protocol.wire import Refusal
from gpud.core.jobs import cancellation
from gpud.core.state.model import GpuProcess, Process
from tests.support.story import Machine, uid_of


def test_a_forecast_can_move_past_a_max_wait_that_has_all_but_run_out():
    machine = Machine(gpus=1)
    machine.ask("bob")
    machine.reads()
    machine.submit(max_wait=3)
    machine.clock += 3 - 1e-9
    assert cancellation.next_to_give_up(machine.table, machine.now) > machine.now.wall


def test_a_booking_does_not_leave_its_owners_job_for_one_that_cannot_make_way_in_time():
    machine = Machine(gpus=2, grace=30)
    machine.ask("bob", preemptible=True, gpu_ids=("0",))
    machine.reads()
    booking = machine.book("alice", "20s", "1h")
    machine.ask("alice")
    machine.reads()
    machine.reads()
    assert (machine.booked_gpus(booking), machine.risk(booking)) == ([1], None)


def test_a_booking_does_not_leave_its_owners_own_process_for_anothers_job():
    machine = Machine(gpus=2)
    machine.ask("bob", time=600, gpu_ids=("1",))
    machine.reads()
    booking = machine.book("alice", "10s", "1h")
    machine.passes("20s")
    stray = GpuProcess(7, 0, uid=uid_of("alice"), user="alice", lineage=(Process(7, 1),))
    machine.reads(gpu=0, processes=(stray,))
    machine.reads()
    assert machine.booked_gpus(booking) == [0]


def test_a_longer_limit_does_not_push_a_booking_onto_a_job_that_cannot_make_way_in_time():
    machine = Machine(gpus=2, grace=30)
    machine.ask("bob", preemptible=True, grace=600, gpu_ids=("0",))
    machine.reads()
    job = machine.ask("carol", time=60)
    machine.reads()
    booking = machine.book("alice", "5m", "1h")
    with pytest.raises(Refusal, match="it would run into alice's booking"):
        machine.update(job, "carol", time=3600)
    assert machine.risk(booking) is None


def test_a_job_that_outlasts_its_sigkill_is_a_risk_from_the_first_moment():
    machine = Machine(gpus=1, grace=30)
    job = machine.ask("bob")
    machine.reads()
    machine.cancel(job)
    machine.passes("1m")
    assert machine.risk(machine.book("alice", "0s", "1h")).startswith("bob #1 ")


def machine_whose_clock_was_ahead():
    """Meanwhile alice's booking seemed over, and bob's moved onto its GPU, since his own had a stranger on it."""
    machine = Machine(gpus=2)
    alice, bob = machine.book("alice", "1h", "1h", gpu_ids=("0",)), machine.book("bob", "1h", "5h")
    machine.clock_error = 3 * 3600
    machine.reads(gpu=1, processes=(GpuProcess(7, 0, lineage=(Process(7, 1),)),))
    assert machine.booked_gpus(bob) == [0]
    return machine, alice, bob


def test_a_booking_gets_its_gpu_back_when_the_clock_is_put_right():
    machine, alice, bob = machine_whose_clock_was_ahead()
    machine.clock_error = 0
    machine.reads()
    assert (machine.booked_gpus(alice), machine.booked_gpus(bob)) == ([0], [1])
    assert machine.risk(alice) is None


def test_bookings_that_cannot_be_parted_again_are_at_risk():
    machine, alice, bob = machine_whose_clock_was_ahead()
    machine.book("carol", "1h", "1h", gpu_ids=("1",))
    machine.clock_error = 0
    machine.reads()
    assert machine.risk(alice) == "the clock was set back, and it now shares a GPU with bob's booking R2"
    assert "alice's booking R1" in machine.risk(bob)
