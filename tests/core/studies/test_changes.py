"""Changing what waits, and holding a sweep that fails."""

import random

import pytest

from gpuctl.protocol.wire import Refusal
from gpud.core.state import lifecycle
from tests.support.story import Machine


def running(machine):
    return list(machine.table.state.leased.values())


def test_a_lowered_limit_also_binds_the_tasks_that_were_queued_already():
    machine = Machine(gpus=4)
    sweep = machine.submit(tasks=20)
    machine.update(sweep, limit=1)
    ((first, _),) = machine.reads()
    assert "as many tasks under way as its limit allows" in machine.why(machine.job(first.id + 1))
    machine.exits(first)
    assert [task.task for task, _ in machine.reads()] == [1]
    machine.update(sweep, limit=3)
    assert [task.task for task, _ in machine.reads()] == [2, 3]


def test_an_offer_does_not_outlive_a_change_of_demand():
    machine = Machine(gpus=2)
    job = machine.submit()
    assert machine.offers() == [job]
    machine.update(job, demand={"gpus": 2})
    assert not machine.takes(job)
    assert machine.reads() == [(job, [0, 1])]


def test_a_change_is_held_to_the_limits_of_a_new_job():
    machine = Machine(gpus=2)
    sweep = machine.submit(tasks=1_000_000)
    for demand, why in (({"gpus": 3}, "this machine has 2"), ({"gpus": 0}, "need no GPU"), ({"gpus": -1}, "negative")):
        with pytest.raises(Refusal, match=why):
            machine.update(sweep, demand=demand)
    machine.update(sweep, demand={"gpus": 0}, limit=5)
    assert machine.table.state.loads[sweep.spec.uid]["watched"] == 5


def test_a_sweep_with_nothing_left_to_start_is_not_held():
    machine = Machine(gpus=2)
    sweep = machine.submit(tasks=2, max_failures=1)
    (first, _), (second, _) = machine.reads()
    machine.exits(first, 1)
    assert not sweep.held
    machine.exits(second)
    assert sweep.state == "failed"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_changed_each_task_runs_once_and_within_the_limit(seed):
    rng, machine = random.Random(seed), Machine(gpus=4)
    id, started = machine.submit(tasks=30, max_failures=2).id, []
    for _ in range(2000):
        sweep, step = machine.job(id), rng.random()
        if not sweep.live:
            break
        if step < 0.1:
            machine.update(sweep, limit=rng.randint(1, 4))
        elif step < 0.2:
            machine.update(sweep, demand={"gpus": rng.randint(1, 3)})
        elif step < 0.3:
            machine.update(sweep, held=rng.random() < 0.2)
        elif step < 0.33:
            machine.restart()
        elif step < 0.6 and running(machine):
            machine.exits(rng.choice(running(machine)), status=int(rng.random() < 0.3))
        elif new := machine.reads():
            started += [task.task for task, _ in new]
            assert not sweep.held
            assert sweep.progress.failures - sweep.progress.forgiven < 2
            assert sum(map(lifecycle.is_running, running(machine))) <= (sweep.sweep.limit or 4)
            assert {len(gpus) for _, gpus in new} == {sweep.spec.demand.gpus}
    assert sorted(started) == list(range(30))
    assert not +machine.table.state.loads[sweep.spec.uid]
