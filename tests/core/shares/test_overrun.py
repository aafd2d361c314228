"""Which sharer is ended for taking too much, and when."""

from dataclasses import replace

import pytest

from gpuctl.protocol.units import GIB
from tests.support.story import Machine


def sharers(*shares, **demand):
    machine = Machine(1, "80G")
    jobs = [machine.ask(f"user{n}", share=True, gpu_mem=size * GIB, **demand) for n, size in enumerate(shares)]
    assert len(machine.reads()) == len(jobs)
    return machine, jobs


def test_it_is_ended_at_the_first_reading_that_shows_a_neighbour_short():
    machine, (greedy, honest) = sharers(10, 30)
    machine.uses(0, [(greedy, "60G"), (honest, "1G")])
    assert (greedy.state, greedy.cause, honest.state) == ("ending", "overrun", "running")
    assert machine.told(greedy) == []


@pytest.mark.parametrize(("grace", "given"), [(600, 10), (3, 3)])
def test_a_long_grace_period_does_not_keep_the_neighbour_waiting(grace, given):
    machine, (greedy, _) = sharers(10, 30, grace=grace)
    machine.uses(0, [(greedy, "60G")])
    assert greedy.kill_at == machine.now.uptime + given


def test_one_that_is_a_little_over_is_spared_if_the_end_of_another_is_enough():
    machine, (careless, greedy, _) = sharers(10, 10, 30)
    for _ in range(2):  # the second reading comes while the greedy one is still there
        machine.uses(0, [(careless, "11G"), (greedy, "60G")])
        assert (careless.state, greedy.state) == ("running", "ending")
    assert len(machine.told(careless)) == 1


def test_two_are_ended_if_the_end_of_one_is_not_enough():
    machine, (first, second, honest) = sharers(5, 5, 60)
    machine.uses(0, [(first, "35G"), (second, "35G")])
    assert [job.state for job in (first, second, honest)] == ["ending", "ending", "running"]


def test_a_neighbour_that_is_ending_is_owed_nothing():
    machine, (greedy, leaving) = sharers(10, 30)
    machine.cancel(leaving)
    machine.uses(0, [(greedy, "60G"), (leaving, "1G")])
    assert greedy.state == "running"


def test_what_a_neighbour_takes_in_the_middle_of_a_reading_is_not_counted_twice():
    machine, (careless, honest) = sharers(10, 60)
    machine.uses(0, [(careless, "11G"), (honest, "1G")])
    machine.reads(used="70G")
    assert careless.state == "running"


def test_memory_that_was_unexplained_before_the_grants_is_no_room():
    machine = Machine(1, "80G")
    machine.reads(used="15G")
    greedy, _ = (machine.ask(user, share=True, gpu_mem=30 * GIB) for user in ("alice", "bob"))
    machine.reads()
    machine.uses(0, [(greedy, "40G")])
    assert greedy.state == "running"
    machine.reads(used="55G")
    assert greedy.state == "ending"


def test_memory_that_the_driver_does_not_report_ends_no_job():
    machine, (greedy, _) = sharers(10, 30)
    machine.uses(0, [(greedy, "1G")])
    (process,) = machine.samples[0].processes
    machine.reads(processes=(replace(process, memory=None),), used="60G")
    assert (greedy.state, machine.told(greedy)) == ("running", [])


def test_a_job_that_is_over_on_two_gpus_is_ended_once():
    machine = Machine(2, "80G")
    greedy, _ = (machine.ask(user, gpus=2, share=True, gpu_mem=30 * GIB) for user in ("alice", "bob"))
    machine.reads()
    machine.uses(0, [(greedy, "1G")])
    too_much = (replace(machine.samples[0].processes[0], memory=60 * GIB),)
    machine.samples = [replace(sample, processes=too_much, memory_used=60 * GIB) for sample in machine.samples]
    machine.reads()
    assert [event.kind for event in machine.table.state.events].count("ending") == 1
