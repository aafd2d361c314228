"""When a job is told that it asked for far too much GPU memory."""

import pytest

from gpuctl.protocol.units import GIB
from gpud.core.state.model import GpuProcess
from tests.support.story import Machine


def running(gpus=1, gpu_mem=40 * GIB, **demand):
    machine = Machine(gpus, "80G")
    job = machine.ask(gpus=gpus, gpu_mem=gpu_mem, **demand)
    machine.reads()
    return machine, job


def works(machine, job, size="2.5G", polls=11):
    for _ in range(polls):
        machine.passes("2s")
        for gpu in job.indices:
            machine.uses(gpu, [(job, size)])


@pytest.mark.parametrize("demand", [{}, {"share": True}, {"gpus": 4}])
def test_it_hears_of_its_peak_on_one_gpu(demand):
    machine, job = running(**demand)
    works(machine, job, polls=1)
    works(machine, job, "1G")
    machine.exits(job)
    assert machine.told(job) == [
        "job 1 used up to 2.5G of a GPU's memory, and asked for 40G; --gpu-mem 4G should do, and may start sooner"
    ]
    machine.restart()


@pytest.mark.parametrize(("asked", "used", "is_told"), [(40, "16G", True), (40, "17G", False), (2, "100M", False)])
def test_only_a_large_saving_is_worth_a_word(asked, used, is_told):
    machine, job = running(gpu_mem=asked * GIB)
    works(machine, job, used)
    machine.exits(job)
    assert bool(machine.told(job)) == is_told


@pytest.mark.parametrize(("polls", "status"), [(0, 0), (10, 0), (400, 1)], ids=["never measured", "brief", "failed"])
def test_too_little_evidence(polls, status):
    machine, job = running()
    works(machine, job, polls=polls)
    machine.exits(job, status)
    assert machine.told(job) == []


@pytest.mark.parametrize(("polls", "is_told"), [(11, False), (301, True)])
def test_a_job_that_is_cancelled_must_have_run_for_longer(polls, is_told):
    machine, job = running()
    works(machine, job, polls=polls)
    machine.cancel(job)
    machine.exits(job)
    assert bool(machine.told(job)) == is_told


def away(machine, job):
    machine.restart()


def unread(machine, job):
    machine.passes("1m")


def in_a_container(machine, job):
    for _ in range(3):
        machine.reads(processes=(GpuProcess(7, 30 * GIB),), used="30G")


def unreported(machine, job):
    for _ in range(3):
        machine.reads(processes=(GpuProcess(7, None, lineage=job.lease.holders),))


@pytest.mark.parametrize("meanwhile", [away, unread, in_a_container, unreported])
@pytest.mark.parametrize("polls_after", [0, 11])
def test_a_time_in_which_it_may_have_used_more(meanwhile, polls_after):
    machine, job = running()
    works(machine, job)
    meanwhile(machine, job)
    job = machine.job(1)
    works(machine, job, polls=polls_after)
    machine.exits(job)
    assert (job.state, machine.told(job)) == ("done", [])
