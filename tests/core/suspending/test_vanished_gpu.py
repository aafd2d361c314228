"""The driver stops listing the GPU of a suspended job, and another GPU takes its index."""

from dataclasses import replace

import pytest

from gpud.core import events
from tests.core.suspending.story import HOUR, Lab

DEMANDS = [{}, {"time": HOUR}, {"preemptible": True}]


def lose_first_gpu(lab):
    _, other = lab.samples
    lab.samples = [replace(other, index=0, gpu=replace(other.gpu, index=0))]
    lab.reads()


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("is_wanted", [False, True])
@pytest.mark.parametrize("own", DEMANDS)
@pytest.mark.parametrize("others", DEMANDS)
def test_the_other_gpu_is_still_granted(own, others, is_wanted, restarts):
    lab = Lab(gpus=2)
    job = lab.starts(suspendable=True, **own)
    lab.suspend(job)
    if restarts:
        lab.restart()
        job = lab.job(job.id)
    lose_first_gpu(lab)
    if is_wanted:
        lab.resume(job)
        assert "the driver no longer lists GPU 0" in lab.why(job)

    first, second = (lab.ask(user, suspendable=True, **others) for user in ("bob", "carol"))
    assert lab.settles() == [first]
    assert [gpu.uuid for gpu in first.gpus] == ["GPU-1"]
    assert lab.waits()[second.id].place == 1
    assert lab.phases(job) == ["suspended"]

    lab.cancel(job)
    lab.exits(job)
    assert job.state == "cancelled"


def test_the_job_goes_on_once_its_gpu_is_back():
    lab = Lab(gpus=2)
    job = lab.starts(suspendable=True, time=HOUR)
    lab.suspend(job)
    both = lab.samples
    lose_first_gpu(lab)
    lab.resume(job)
    lab.book("bob", "1m", "1h")
    lab.settles(after="2h")
    assert lab.phases(job) == ["suspended"]

    lab.samples = both
    lab.settles()
    assert lab.phases(job) == ["running"]
    assert [gpu.uuid for gpu in job.gpus] == ["GPU-0"]


def test_a_gpu_that_vanishes_within_a_save_is_remembered_until_the_save_ends():
    lab = Lab(gpus=2)
    job = lab.starts(suspendable=True, time=HOUR)
    lab.send(events.Suspend(job, "alice", by_admin=False))
    lose_first_gpu(lab)
    assert "GPU-0" in lab.table.state.gpus

    lab.answers(job, "saved")
    waiter = lab.ask("bob", suspendable=True)
    assert lab.settles() == [waiter]
    assert lab.phases(job) == ["suspended"]
