"""Which GPU a job gets, and what happens to one that misuses it."""

from dataclasses import replace

import pytest

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state.model import GpuProcess, Need
from gpud.core.state.policy import Idle
from tests.support.story import Machine


def where(machine, **demand):
    job = machine.ask(**demand)
    machine.reads()
    return job.indices


def test_promises_count_before_memory_is_touched_and_measurements_after():
    machine = Machine(1, "24G")
    jobs = [machine.ask(share=True, gpu_mem=5 * GIB) for _ in range(10)]
    assert len(machine.reads()) == 4
    machine.exits(jobs[3])
    assert machine.uses(0, [(jobs[0], "10G")]) == []
    assert machine.why(jobs[4]) == "needs 1 GPU, none has room; GPU 0 has under 5G free (alice #1, alice #2, alice #3)"
    assert machine.uses(0, [(jobs[0], "9G")]) == [(jobs[4], [0])]


def test_sharers_and_exclusive_leases_never_meet():
    machine = Machine(2)
    assert [where(machine), where(machine, share=True), where(machine), where(machine, share=True)] == [
        [0],
        [1],
        [],
        [1],
    ]
    assert machine.states() == ["leased", "shared"]


def test_with_memory_they_pack_and_without_they_spread():
    machine = Machine(3)
    assert [where(machine, share=True, gpu_mem=30 * GIB) for _ in range(3)] == [[0], [0], [1]]
    assert [where(machine, share=True) for _ in range(6)] == [[2], [2], [1], [2], [1], []]


def test_a_sharer_may_sit_beside_a_stranger_that_is_below_the_thresholds():
    machine = Machine(1)
    machine.reads(pids=[7], utilization=50)
    job = machine.ask(share=True)
    assert (machine.reads(), machine.why(job)) == ([], "needs 1 GPU, none has room; GPU 0 is at 50% use or more")
    assert machine.reads(utilization=49) == [(job, [0])]
    machine.exits(job)
    machine.reads()
    assert machine.states() == ["busy"]


def test_use_is_averaged_over_the_window():
    machine = Machine(1)
    machine.reads(pids=[7], utilization=100)
    job = machine.ask(share=True, max_util=20, window=600)
    machine.passes("10m")
    machine.reads(utilization=0)
    machine.passes("7m")
    assert (machine.reads(), machine.why(job)) == ([], "needs 1 GPU, none has room; GPU 0 is above 20% use over 10m")
    machine.passes("61s")
    assert machine.reads() == [(job, [0])]


def test_the_job_that_overruns_is_warned_and_ended_only_if_it_squeezes_a_neighbour():
    machine = Machine(1, "24G")
    greedy, modest = (machine.ask(user, share=True, gpu_mem=10 * GIB) for user in ("alice", "bob"))
    machine.reads()
    for _ in range(2):
        machine.uses(0, [(greedy, "14G"), (modest, "2G")], utilization=90)
        machine.passes("1m")
    assert (len(machine.told(greedy)), machine.told(modest), greedy.state) == (1, [], "running")
    machine.uses(0, [(greedy, "15G"), (modest, "2G")])
    assert (greedy.state, modest.state) == ("ending", "running")
    assert mentions.plain(greedy.reason) == (
        "it uses 15G of GPU 0, and its share is 10G, which leaves bob #2 short; give it a larger --gpu-mem"
    )


def test_bridged_pairs_go_together():
    machine = Machine("rtx3090x4")
    assert [where(machine, gpus=2), where(machine, gpus=2)] == [[0, 2], [1, 3]]
    machine = Machine("rtx3090x4")
    assert [where(machine), where(machine), where(machine, gpus=2)] == [[0], [2], [1, 3]]


@pytest.mark.parametrize(("gpus", "wanted"), [(4, [4, 5, 6, 7]), (1, [0]), (2, [0, 1]), (3, [4, 5, 6])])
def test_small_jobs_leave_good_sets_whole(gpus, wanted):
    machine = Machine("pciex8")
    where(machine, gpus=2, gpu_ids=("2", "3"))
    assert where(machine, gpus=gpus) == wanted


def test_one_model_and_the_smallest_that_suffices():
    wanted = [({}, [3]), ({"gpus": 2}, [0, 1]), ({"gpu_mem": 20 * GIB}, [0]), ({"gpu_mem": 42 * GIB}, [2])]
    assert [where(Machine("mixed"), **demand) for demand, _ in wanted] == [gpus for _, gpus in wanted]


def test_mig_slices():
    machine = Machine("mig")
    demands = [{"types": ("1g",)}, {"gpu_mem": 8 * GIB}, {"gpu_mem": 8 * GIB}, {}, {}, {"types": ("a100",)}]
    jobs = [machine.ask(**demand) for demand in demands for _ in [machine.reads()]]
    machine.reads()
    labels = [[machine.table.state.gpus[hold.uuid].label for hold in job.gpus] for job in jobs]
    assert labels == [["1:2"], ["1:3"], ["1:1"], ["0"], [], []]
    for demand in ({"gpus": 2}, {"gpus": 2, "types": ("1g",)}, {"gpu_ids": ("1",)}):
        with pytest.raises(Refusal):
            machine.ask(**demand)


def idle_machine(**idle):
    machine = Machine(1, idle=Idle(warn=1800, **idle))
    job = machine.ask()
    machine.reads(), machine.reads()
    return machine, job


def after(machine, time, **changes):
    machine.passes(time)
    machine.reads(**changes)


def test_an_idle_lease_is_only_warned_unless_the_admin_says_so_and_someone_waits():
    for idle, waiters in (({}, 1), ({"reclaim": 900}, 0)):
        machine, job = idle_machine(**idle)
        for _ in range(waiters):
            machine.ask("bob")
        after(machine, "29m")
        assert machine.told(job) == []
        after(machine, "1m"), after(machine, "9h"), after(machine, "9h")
        assert (len(machine.told(job)), job.state) == (1, "running")


def test_the_countdown_runs_from_a_warning_given_while_someone_waits_and_can_be_put_off():
    machine, job = idle_machine(reclaim=900)
    after(machine, "9h")
    machine.ask("bob")
    after(machine, "1s"), after(machine, "14m")
    assert (job.state, "bob #2 waits; it is ended in 15m" in machine.told(job)[1]) == ("running", True)
    machine.update(job, keep=3600)
    after(machine, "59m"), after(machine, "1m"), after(machine, "14m")
    assert job.state == "running"
    after(machine, "1m")
    assert job.state == "ending"


@pytest.mark.parametrize(
    "changes", [{"utilization": None}, {"utilization": 30, "pids": [7]}], ids=["unknown", "container"]
)
def test_what_is_not_idle(changes):
    machine, job = idle_machine(reclaim=1)
    machine.ask("bob")
    for _ in range(3):
        after(machine, "1h", **changes)
    assert (machine.told(job), job.state) == ([], "running")


def test_only_as_many_idle_jobs_are_reclaimed_as_help():
    machine = Machine(4, idle=Idle(warn=60, reclaim=60), capacity={"licence": 1})
    jobs = [machine.ask(gpus=0, res=(Need("licence"),)), *(machine.ask() for _ in range(4))]
    machine.reads(), machine.reads()
    machine.send(events.Drain(("0",), everything=False, off=False, reason="", user="root"))
    machine.ask("bob"), machine.ask("carol", res=(Need("licence"),))
    for _ in range(5):
        after(machine, "1m")
    assert [job.state for job in jobs[1:]] == ["running", "ending", "running", "running"]


def test_an_overrun_counts_on_each_gpu_and_spares_a_neighbours_container():
    machine = Machine(2, "24G")
    wide = machine.ask(gpus=2, share=True, gpu_mem=5 * GIB)
    machine.reads()
    for gpu in "01":
        machine.ask("bob", gpu_ids=(gpu,), share=True, gpu_mem=10 * GIB)
    machine.reads()
    tenants = (GpuProcess(1, 6 * GIB, lineage=wide.lease.holders), GpuProcess(2, 10 * GIB))
    for _ in range(3):
        after(machine, "1m", processes=tenants, memory_used=16 * GIB)
    assert wide.state == "running"
    machine.uses(1, [(wide, "23G")])
    assert wide.state == "ending"


def test_a_slice_is_not_leased_while_its_gpu_still_is():
    machine = Machine("mig")
    sliced = machine.samples
    machine.samples = [replace(sample, mig=False) for sample in sliced if not sample.gpu.parent]
    machine.reads()
    assert where(machine, gpu_ids=("1",)) == [1]
    machine.samples = sliced
    machine.reads()
    assert where(machine, types=("1g",)) == []
