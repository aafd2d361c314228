"""What a waiter is told, and what a job that has started remembers."""

import pytest

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB
from gpud.core.forecast.making import Basis
from gpud.core.forecast.waits import Waits
from gpud.core.scheduler import plan
from gpud.core.state.policy import Idle, Limits
from tests.support.story import Machine, started

HOUR, DAY = 3600, 86400


def hours_until(machine, moment):
    return None if moment is None else round((moment - machine.now.wall) / HOUR, 1)


def test_the_estimate_counts_the_tasks_that_will_pass_a_large_job():
    machine = Machine(4)
    for hours in (1, 4, 7, 10):
        machine.submit(time=hours * HOUR)
    machine.reads()
    machine.submit(tasks=100, time=12 * HOUR)
    large = machine.submit("bob", gpus=4, time=HOUR)
    wait = machine.waits()[large.id]
    assert (hours_until(machine, wait.passable_until), hours_until(machine, wait.estimate)) == (25, 34)
    assert (wait.place, wait.place_is_guess, wait.guess) == (9, False, None)


def test_places_count_the_tasks_that_are_no_jobs_yet():
    machine = Machine(1)
    machine.submit(tasks=6, time=HOUR), machine.reads()
    first, second = machine.submit(time=HOUR), machine.submit(time=HOUR)
    waits = machine.waits()
    assert (waits[first.id].place, waits[second.id].place) == (6, 7)


def test_places_are_the_order_of_starting():
    machine = Machine(1)
    machine.ask(time=60), machine.reads()
    long = [machine.ask(time=10 * HOUR) for _ in range(3)]
    short = [machine.ask(time=600) for _ in range(3)]
    waits = machine.waits()
    assert [waits[job.id].place for job in short + long] == [1, 2, 3, 4, 5, 6]


def test_what_rests_on_a_job_with_no_limit_is_a_guess():
    machine = Machine(2)
    machine.ask(), machine.ask(time=10 * HOUR), machine.reads()
    small, large = machine.ask("bob", time=HOUR), machine.ask("bob", gpus=2, time=HOUR)
    waits = machine.waits()
    figures = [(hours_until(machine, wait.estimate), hours_until(machine, wait.guess)) for wait in waits.values()]
    assert figures == [(10, 4), (None, 10)]
    assert (waits[small.id].place_is_guess, waits[large.id].place) == (True, 2)


def test_nothing_is_promised_where_a_job_with_no_limit_could_get_in_first():
    machine = Machine(2)
    machine.ask(), machine.reads()
    machine.ask("bob", gpus=2)
    late = machine.submit("carol", begin="1h", time=HOUR)
    wait = machine.waits()[late.id]
    assert (wait.estimate, hours_until(machine, wait.guess)) == (None, 1)


def test_the_estimate_does_not_count_on_a_booking_going_unused():
    machine = Machine(1)
    machine.book("alice", "30m", "8h")
    job = machine.submit("bob", time=2 * HOUR)
    wait = machine.waits()[job.id]
    assert (hours_until(machine, wait.estimate), hours_until(machine, wait.guess)) == (8.5, 1)


def test_jobs_that_follow_others_or_begin_later_get_estimates():
    machine = Machine(1, idle=Idle(warn=60, reclaim=60))
    first = machine.submit(time=HOUR)
    machine.reads()
    second, late = machine.submit(after=[first], time=HOUR), machine.submit(begin="5h", tasks=2, time=HOUR)
    waits = machine.waits()
    assert [(waits[job.id].why.code, hours_until(machine, waits[job.id].estimate)) for job in (second, late)] == [
        ("dependency", 1),
        ("begin", 5),
    ]
    assert waits[second.id].why.blocked_by == (first.id,)


def test_a_sharer_is_foreseen_to_get_the_memory_that_a_neighbour_leaves():
    machine = Machine(1)
    first = machine.ask(share=True, gpu_mem=50 * GIB, time=HOUR)
    machine.reads(), machine.uses(0, [(first, "50G")])
    second = machine.ask(share=True, gpu_mem=50 * GIB)
    assert hours_until(machine, machine.waits()[second.id].estimate) == 1


def test_beyond_the_forecast_places_go_on_as_guesses():
    machine = Machine(1)
    jobs = [machine.submit(time=60) for _ in range(520)]
    machine.reads()
    waits = machine.waits()
    assert [waits[job.id].place for job in jobs[1:]] == list(range(1, 520))
    assert [(waits[job.id].place_is_guess, bool(waits[job.id].estimate)) for job in jobs[500:502]] == [
        (False, True),
        (True, False),
    ]


def test_a_forecast_changes_nothing_and_is_current_until_something_else_does():
    machine = Machine(1)
    running, sweep = machine.submit(time=HOUR), machine.submit(tasks=3, time=HOUR)
    machine.reads()
    basis = Basis.of(machine.table, machine.now)
    assert machine.waits()
    machine.passes("2s"), machine.reads(utilization=70)
    assert basis.holds_for(Basis.of(machine.table, machine.now))
    assert (running.state, sweep.progress.last) == ("running", 0)
    machine.clock_error = 60
    assert not basis.holds_for(Basis.of(machine.table, machine.now))
    machine.clock_error = 0
    machine.update(running, time=2 * HOUR)
    assert not basis.holds_for(Basis.of(machine.table, machine.now))


def test_with_no_forecast_nothing_is_promised():
    machine = Machine(1)
    jobs = [machine.ask(time=HOUR) for _ in range(3)]
    machine.reads()
    (wait,) = Waits(machine.table, None, machine.now).of([jobs[1].id])
    assert (wait.place, wait.place_is_guess, wait.estimate) == (1, True, None)


def test_a_started_job_keeps_why_it_waited():
    machine = Machine(1)
    first, second = machine.ask(), machine.ask()
    machine.reads(used="0"), machine.reads(used="9G")
    machine.exits(first), machine.reads(), machine.reads(used="0"), machine.restart()
    assert machine.job(first.id).waited_for is None
    assert mentions.plain(machine.job(second.id).waited_for) == "needs 1 GPU, none is free; held by alice #1"


def test_a_job_with_a_begin_starts_then_and_has_earned_nothing_before():
    machine = Machine(1)
    late = machine.submit(begin="2d", max_wait=HOUR)
    assert (started(machine), machine.table.next_round) == ([], machine.now.wall + 2 * DAY)
    running = machine.ask("carol")
    machine.reads(), machine.passes("47h")
    other = machine.ask("bob")
    machine.passes("1h"), machine.reads(), machine.restart("second boot")
    assert machine.job(running.id).state == "lost"
    assert machine.job(other.id).state == "lost"
    assert started(machine) == [machine.job(late.id)]
    assert machine.job(late.id).waits_since == machine.now.wall


@pytest.mark.parametrize("time", [DAY, None])
def test_gpus_are_kept_for_a_job_from_when_an_admin_gives_it_a_priority(time):
    machine = Machine(4)
    running = [machine.ask(time=time and HOUR) for _ in range(4)]
    machine.reads()
    large, other = machine.ask("bob", gpus=4), machine.ask("carol", time=DAY)
    machine.update(large, "root", priority=100)
    machine.exits(running[0])
    assert (started(machine), machine.waits()[other.id].why.code) == ([], "kept")
    assert machine.why(large).endswith("what comes free is kept for it")
    for job in running[1:]:
        machine.exits(job)
    assert started(machine) == [large]


def test_joining_a_gpu_that_one_holds_adds_none_to_a_limit():
    machine = Machine(2, limits=Limits(gpus_per_user=1))
    machine.submit(tasks=20, share=True, gpu_mem=5 * GIB)
    gpus = [indices for _ in range(10) for _, indices in machine.reads()]
    assert gpus == [[0]] * 16


@pytest.mark.parametrize("ranked", [10, plan.MAX_RANKED])
def test_any_of_a_users_demands_starts_beside_a_free_gpu(monkeypatch, ranked):
    monkeypatch.setattr(plan, "MAX_RANKED", ranked)
    machine = Machine(2)
    for number in range(300):
        machine.submit(gpu_ids=("0",), time=HOUR + number)
    machine.reads()
    last = machine.submit(gpu_ids=("1",))
    assert started(machine) == [last]


def test_a_backlog_keeps_no_newcomer_and_no_priority_from_its_turn(monkeypatch):
    monkeypatch.setattr(plan, "MAX_RANKED", 10)
    machine = Machine(1)
    first, *_ = [machine.submit(time=HOUR + number) for number in range(30)]
    machine.reads(), machine.passes("1h")
    urgent, newcomer = machine.submit(time=DAY, priority=1), machine.submit("bob", time=DAY)
    machine.exits(first)
    assert started(machine) == [newcomer]
    machine.exits(newcomer)
    assert started(machine) == [urgent]
