"""A GPU that is lost before gpud has ever read it, and that answers later."""

from dataclasses import replace

import pytest

from gpud.core import events
from gpud.core.state.model import Sample
from tests.support.story import Machine

LOST = Sample(1, None, None, None, (), fault="it is lost")


@pytest.fixture
def machine():
    """It has one GPU that works, and one that is lost."""
    machine = Machine(1)
    machine.samples.append(LOST)
    machine.reads()
    assert machine.states() == ["free", "faulty"]
    return machine


def working(machine, index, uuid):
    first = machine.samples[0]
    return replace(first, index=index, gpu=replace(first.gpu, index=index, uuid=uuid))


def recovers(machine):
    machine.samples[1] = working(machine, 1, "GPU-1")
    return machine.reads()


def drain(machine, *names, off=False):
    machine.send(events.Drain(names, everything=not names, off=off, reason="for repair", user="root"))


def test_it_stays_drained(machine):
    drain(machine, "1")
    machine.restart("second boot")
    machine.ask(gpus=2)
    assert recovers(machine) == []
    machine.restart()
    machine.reads()
    assert machine.states() == ["free", "drained"]
    assert machine.table.state.out_of_service.drains == {"GPU-1": "by root: for repair"}
    drain(machine, "1", off=True)
    assert machine.reads() == [(machine.job(1), [0, 1])]


def test_it_stays_exempt_from_a_drain_of_the_machine(machine):
    drain(machine)
    drain(machine, "1", off=True)
    recovers(machine)
    assert machine.states() == ["drained", "free"]


def test_its_drain_does_not_pass_to_a_known_gpu_that_takes_its_index(machine):
    machine.samples.append(working(machine, 2, "GPU-2"))
    machine.reads()
    drain(machine, "1")
    machine.samples[1:] = [working(machine, 1, "GPU-2")]
    machine.reads()
    assert machine.states() == ["free", "free"]
    machine.samples[1:] = [working(machine, 1, "GPU-1"), working(machine, 2, "GPU-2")]
    machine.reads()
    assert machine.states() == ["free", "drained", "free"]


def test_a_job_that_named_it_starts(machine):
    job = machine.ask(gpu_ids=("1",))
    assert machine.reads() == []
    assert recovers(machine) == [(job, [1])]


def test_each_task_of_a_sweep_that_named_it_starts(machine):
    machine.submit(tasks=5, gpu_ids=("1",))
    starts = recovers(machine)
    for task in range(5):
        ((job, gpus),) = starts
        assert (job.task, gpus) == (task, [1])
        machine.exits(job)
        starts = machine.reads()


@pytest.mark.parametrize("user", ["alice", None], ids=["booking", "maintenance"])
def test_a_booking_that_named_it_holds(machine, user):
    booking = machine.book(user, "1s", "1h", gpu_ids=("1",))
    machine.passes("2s")
    machine.ask("bob", gpu_ids=("1",))
    assert recovers(machine) == []
    assert (machine.booked_gpus(booking), machine.risk(booking)) == ([1], None)


def test_a_booking_that_named_it_gives_way_to_one_that_has_its_real_uuid():
    machine = Machine(2)
    earlier = machine.book("alice", "1h", "1h", gpu_ids=("1",))
    del machine.samples[1]
    machine.restart("second boot")
    machine.reads()
    machine.samples.append(LOST)
    machine.reads()
    later = machine.book("bob", "1h", "1h", gpu_ids=("1",))
    recovers(machine)
    assert (machine.booked_gpus(earlier), machine.risk(earlier)) == ([1], None)
    assert machine.risk(later) == "gpud no longer manages one of its GPUs"
