"""The lane for short jobs."""

import pytest

from gpuctl.protocol.wire import Refusal
from gpud.core.state.policy import ShortLane
from tests.support.story import Machine, started

HOUR, DAY = 3600, 86400
LANE = ShortLane(gpus=1, time=1800)


def full_machine(time=DAY, **policy):
    machine = Machine(4, short=LANE, **policy)
    jobs = [machine.submit("alice", time=time) for _ in range(4)]
    assert started(machine) == jobs[:3]
    return machine, jobs


def test_a_short_job_starts_at_once_on_a_machine_full_of_long_ones():
    machine, jobs = full_machine()
    why = machine.waits()[jobs[3].id].why
    assert (why.code, why.text.rpartition("; ")[2]) == ("short-lane", "GPU 3 is kept for jobs of up to --time 30m")
    machine.ask("bob", time=1801), machine.ask("bob", kind="request", time=60)
    test = machine.ask("carol", time=300)
    assert started(machine) == [test]


def test_the_lane_does_work_that_makes_way_for_short_jobs_only():
    machine, _ = full_machine()
    spare = machine.submit("bob", preemptible=True, time=DAY)
    assert (started(machine), started(machine), spare.state) == ([spare], [], "running")
    test = machine.ask("carol", time=300)
    assert (started(machine), spare.state, spare.kill_at) == ([], "ending", 30)
    machine.exits(spare)
    assert started(machine) == [test]


@pytest.mark.parametrize("time", [DAY, None])
def test_a_job_for_the_whole_machine_starts_and_short_ones_pass_it_meanwhile(time):
    machine, jobs = full_machine(time, overtake=0)
    machine.cancel(jobs[3])
    whole = machine.ask("bob", gpus=4)
    long = machine.ask("dave", time=HOUR)
    assert started(machine) == []
    machine.cancel(long)
    test = machine.ask("carol", time=300)
    assert started(machine) == [test]
    machine.passes("1m")
    for job in jobs[:3]:
        machine.exits(job)
    machine.ask("carol", time=300)
    assert started(machine) == []
    machine.exits(test)
    assert started(machine) == [whole]


def test_the_lane_is_any_gpu_that_works():
    machine = Machine(3, short=LANE)
    named = machine.ask(gpu_ids=("2",))
    assert machine.reads(gpu=1, fault="it is lost") == [(named, [2])]
    machine.ask()
    assert started(machine) == []


def test_a_long_job_that_names_the_lanes_gpu_is_not_starved():
    machine, jobs = full_machine(overtake=0)
    machine.cancel(jobs[3])
    named = machine.ask("bob", gpu_ids=("3",))
    machine.submit("alice", time=2 * DAY)
    assert started(machine) == []
    machine.exits(jobs[0])
    assert machine.reads() == [(named, [3])]


def test_a_job_cannot_grow_out_of_the_lane():
    machine, jobs = full_machine()
    machine.cancel(jobs[3])
    test = machine.ask("carol", time=300)
    machine.reads()
    machine.update(test, "carol", time=1800)
    with pytest.raises(Refusal, match="kept for jobs of up to 30m"):
        machine.update(test, "carol", time=HOUR)
    machine.exits(jobs[0]), machine.reads()
    machine.update(test, "carol", time=HOUR)
    assert test.spec.demand.time == HOUR
