"""Who goes first, and for how long anyone can be passed over."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.protocol import mentions
from gpuctl.protocol.wire import Refusal
from gpud.core.forecast.rough_order import RoughOrder
from gpud.core.scheduler.plan import Plan
from gpud.core.state.model import Need
from gpud.core.state.policy import Limits
from tests.support.story import Machine, started

HOUR = 3600


def turn_over(machine, time="1h"):
    """The oldest running job ends after `time`."""
    machine.passes(time)
    machine.exits(next(iter(machine.table.state.leased.values())))
    return started(machine)


@pytest.mark.parametrize("time", ["1s", "3d"])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_newcomer_gets_the_next_gpu_ahead_of_500_jobs(gpus, time):
    machine = Machine(gpus)
    for _ in range(500):
        machine.ask("alice", time=600)
    machine.reads()
    machine.passes(time)
    newcomer = machine.ask("bob")
    assert turn_over(machine, "1s") == [newcomer]


def test_two_long_queues_share_the_machine_however_old_one_is():
    machine = Machine(4)
    for _ in range(200):
        machine.ask("alice")
    machine.reads()
    for _ in range(20):
        turn_over(machine)
    for _ in range(100):
        machine.ask("bob")
    turns = Counter(job.spec.user for _ in range(40) for job in turn_over(machine))
    assert 18 <= turns["bob"] <= 32


def test_gpus_that_come_free_together_are_split():
    machine = Machine(4)
    for user in ["alice"] * 4 + ["bob"] * 4:
        machine.ask(user)
    assert Counter(job.spec.user for job in started(machine)) == {"alice": 2, "bob": 2}


@pytest.mark.parametrize("owner", ["alice", "bob"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_large_job_behind_an_endless_stream_starts_within_the_bound(owner, restarts):
    machine = Machine(4)
    for _ in range(6):
        machine.ask("alice")
    machine.reads()
    large = machine.ask(owner, gpus=4)
    while machine.job(large.id).state == "queued":
        machine.ask("alice"), machine.ask(f"user{machine.clock}")
        turn_over(machine, "30m")
        if restarts:
            machine.restart()
        assert machine.clock <= (24 + 5) * HOUR
    assert machine.clock >= 24 * HOUR


def test_only_a_job_that_will_be_gone_in_time_backfills():
    machine = Machine(3, overtake=0)
    running = machine.ask(time=2 * HOUR)
    machine.reads()
    large, endless, long = machine.ask(gpus=3), machine.ask(), machine.ask(time=2 * HOUR + 1)
    script, short = machine.ask(kind="request", time=60), machine.ask(time=2 * HOUR)
    assert started(machine) == [short]
    assert machine.why(endless) == "needs 1 GPU, none is free; held by alice #1, alice #6; GPU 2 is kept for alice #2"
    assert machine.why(large).endswith("what comes free is kept for it")
    assert machine.waits()[large.id].estimate == machine.now.wall + 2 * HOUR + 30
    machine.exits(running), machine.exits(short)
    assert (started(machine), long.state, script.state) == ([large], "queued", "queued")


def test_a_gpu_that_the_large_job_can_spare_is_not_kept():
    machine = Machine(3, overtake=0)
    machine.ask(gpus=2, time=HOUR)
    machine.reads()
    _, small = machine.ask(gpus=2), machine.ask()
    assert started(machine) == [small]


def test_there_is_no_estimate_behind_a_job_without_a_limit():
    machine = Machine(1)
    machine.ask(time=HOUR)
    machine.reads()
    jobs = [machine.ask(), machine.ask()]
    first, second = (machine.waits()[job.id] for job in jobs)
    assert (first.estimate, second.estimate) == (machine.now.wall + HOUR + 30, None)


def test_priority_counts_among_ones_own_jobs_and_an_admins_for_all():
    machine = Machine(1)
    machine.ask("carol")
    machine.reads()
    bobs, low, high, last = machine.ask("bob"), machine.ask(), machine.ask(priority=99), machine.ask("carol")
    machine.update(last, "root", priority=1)
    assert [turn_over(machine, "1s") for _ in range(4)] == [[last], [bobs], [high], [low]]


def test_limits_and_their_overrides():
    overrides = {"group_limits": {"lab": Limits(3), "big": Limits(4)}, "user_limits": {"carol": Limits(1)}}
    machine = Machine(8, limits=Limits(2, default_time=HOUR, max_time=2 * HOUR), **overrides)
    people = {"alice": (), "bob": ("lab", "big"), "carol": ("big",)}
    jobs = [machine.ask(user, groups=groups) for user, groups in people.items() for _ in range(5)]
    assert Counter(job.spec.user for job in started(machine)) == {"alice": 2, "bob": 4, "carol": 1}
    assert (machine.why(jobs[4]), jobs[0].spec.demand.time) == (
        "alice holds 2 GPUs, and the limit is 2 for each user",
        HOUR,
    )
    for demand in ({"gpus": 3}, {"time": 3 * HOUR}):
        with pytest.raises(Refusal, match="your limit here"):
            machine.ask(**demand)


def test_the_limit_while_others_wait_leaves_no_gpu_idle_for_nothing():
    machine = Machine(6, limits=Limits(gpus_when_others_wait=2))
    for user in ["alice", "bob"] * 9:
        machine.ask(user)
    assert len(started(machine)) == 6
    large = machine.ask("carol", gpus=2)
    assert (turn_over(machine), turn_over(machine)) == ([], [large])


def test_a_range_takes_what_is_free_and_allowed():
    machine = Machine(8, limits=Limits(gpus_per_user=5))
    jobs = [machine.ask(user, gpus=2, gpus_max=8) for user in ("alice", "bob", "carol")]
    machine.reads()
    assert [len(job.gpus) for job in jobs] == [5, 3, 0]


def test_preemptible_jobs_go_beyond_limits_and_only_as_many_as_needed_make_way():
    machine = Machine(4, limits=Limits(gpus_per_user=2))
    spare = []
    for _ in range(5):
        spare.append(machine.ask(preemptible=True))
        machine.reads()
        machine.passes("1m")
    waiter = machine.ask("bob", gpus=2)
    assert (machine.reads(), machine.reads()) == ([], [])
    assert [job.state for job in spare] == ["running", "running", "ending", "ending", "queued"]
    machine.exits(spare[2])
    assert (machine.reads(), mentions.plain(spare[2].reason)) == ([], "it is preemptible, and made way for bob #6")
    machine.exits(spare[3])
    assert (started(machine), [job.state for job in spare[:2]]) == ([waiter], ["running"] * 2)


def test_nothing_is_preempted_in_vain():
    machine = Machine(2)
    spare, _ = machine.ask(preemptible=True), machine.ask()
    machine.reads()
    machine.ask("bob", gpus=2)
    assert (machine.reads(), spare.state) == ([], "running")


def test_host_resources_are_counted_and_kept():
    machine = Machine(4, capacity={"--cpus": 8, "licence": 1}, overtake=0)
    first = machine.ask(cpus=4, res=(Need("licence"),))
    machine.reads()
    large, small, licensed = machine.ask(cpus=8), machine.ask(gpus=0, cpus=1), machine.ask(res=(Need("licence"),))
    plain = machine.ask()
    assert started(machine) == [plain]
    assert machine.why(large).startswith("it needs 8 CPUs, with 4 CPUs free; alice #1 has the rest")
    assert machine.why(small) == "it needs 1 CPU, with 4 CPUs free and kept for alice #2"
    machine.exits(first)
    assert started(machine) == [large, licensed]


def test_nothing_is_kept_for_a_script_that_waits_for_itself():
    machine = Machine(2, overtake=0)
    script = machine.ask(kind="request")
    machine.reads()
    machine.ask(kind="request", gpus=2, inside=[script])
    other = machine.ask("bob")
    assert started(machine) == [other]


def test_a_pipeline_that_holds_cpus_may_take_gpus_kept_for_a_job_that_needs_them():
    machine = Machine(2, capacity={"--cpus": 8}, overtake=0)
    pipeline = machine.ask(gpus=0, cpus=2)
    machine.reads()
    machine.ask("bob", gpus=2, cpus=8)
    step = machine.ask(inside=[pipeline])
    assert started(machine) == [step]


@pytest.mark.parametrize("preemptible", [False, True])
def test_an_empty_gpu_is_left_to_settle_for_a_job_with_a_window(preemptible):
    machine = Machine(1)
    first = machine.ask(preemptible=preemptible)
    machine.reads(utilization=100)
    machine.passes("1h")
    calm = machine.ask("bob", max_util=10, window=600)
    machine.ask(preemptible=preemptible)
    machine.reads()
    machine.exits(first)
    assert machine.reads(utilization=0) == []
    machine.passes("10m")
    assert started(machine) == [calm]


def test_only_those_are_preempted_whose_end_helps():
    machine = Machine(1, capacity={"--cpus": 10})
    machine.reads(used="500M")
    old = machine.ask(gpus=0, cpus=8, preemptible=True)
    machine.reads()
    machine.passes("1m")
    young = machine.ask(cpus=1, preemptible=True)
    machine.reads()
    machine.ask("bob", gpus=0, cpus=8), machine.ask("bob", gpu_mem=80 << 30)
    machine.reads()
    assert (old.state, young.state) == ("ending", "running")


def test_ones_own_small_jobs_do_not_starve_a_large_one_under_a_limit():
    machine = Machine(8, limits=Limits(gpus_per_user=4))
    for _ in range(4):
        machine.ask()
    machine.reads()
    large = machine.ask(gpus=4)
    while large.state == "queued":
        machine.ask()
        turn_over(machine)
        assert machine.clock <= 28 * HOUR


def test_kept_gpus_are_lent_only_on_terms_that_hold():
    machine = Machine(3, overtake=0)
    running = machine.ask(time=HOUR)
    machine.reads()
    large, short, spare = machine.ask(gpus=3), machine.ask(time=60), machine.ask(preemptible=True)
    assert started(machine) == [short, spare]
    with pytest.raises(Refusal, match=f"kept for alice #{mentions.job(2)}"):
        machine.update(short, time=9 * HOUR)
    machine.exits(running), machine.exits(short), machine.reads()
    machine.exits(spare)
    assert (spare.state, started(machine)) == ("cancelled", [large])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3), st.integers(0, 1)), min_size=1, max_size=25))
def test_places_count_along_the_line(asks):
    machine = Machine(gpus=4)
    jobs = [machine.ask(user, gpus=gpus, priority=priority) for user, gpus, priority in asks]
    machine.table.absent.add(jobs[0].id)  # so that one who starts is not the first of its lane
    line = RoughOrder(machine.table, Plan(machine.table, machine.now))
    assert sorted(job.id for job in line) == [job.id for job in jobs]
    assert [line.place(job) for job in line] == list(range(1, len(jobs) + 1))
