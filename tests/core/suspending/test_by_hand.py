"""`suspend` and `resume`: what stops, what is refused, and what each answer of the driver leads to."""

import pytest

from gpuctl.protocol.units import GIB
from gpuctl.protocol.wire import Refusal
from gpud.core import effects, events
from gpud.core.jobs.time_limits import time_run
from gpud.core.state.model import Process
from gpud.core.state.policy import Limits
from tests.core.suspending.story import HOUR, STRANGER, Lab


def test_the_time_limit_and_the_bill_stop():
    lab = Lab()
    job = lab.starts(time=2 * HOUR)
    lab.passes("1h")
    lab.send(events.Suspend(job, "alice"))
    lab.passes("1m")
    lab.settles()
    assert (job.state, job.gpus, lab.states()) == ("running", (), ["free"])
    lab.settles(after="5h")
    lab.send(events.TimeUp(job))
    lab.restart()
    lab.reads()
    job = lab.job(job.id)
    assert (lab.phases(job), time_run(job, lab.now)) == (["suspended"], HOUR)
    lab.resume(job)
    lab.reads()
    lab.settles(after="1m")
    assert job.lease.deadline == lab.now.uptime + HOUR
    lab.ends(job)
    assert sum(stint.gpu_seconds for stint in job.stints) == HOUR + 120
    assert [gap.ended - gap.begun for gap in job.suspensions] == [5 * HOUR]


@pytest.mark.parametrize(
    ("demand", "change", "words"),
    [
        ({"gpus": 2}, {}, "exactly one GPU"),
        ({"share": True, "gpu_mem": GIB}, {}, "shares"),
        ({}, {"persistent": False}, "persistence mode is off"),
        ({}, {"mps": True}, "MPS"),
        ({}, {"processes": ()}, "no CUDA process"),
        ({}, {"processes": (STRANGER,)}, "also used by python by carol"),
        ({"memory": "30G"}, {}, "30G of RAM, and 20G is left"),
        ({"ram": 60 * GIB}, {}, "promised by --ram"),
    ],
)
def test_what_cannot_be_suspended_is_refused_and_goes_on(demand, change, words):
    lab = Lab(2, ram="20G", capacity={"--ram": 64 * GIB})
    job = lab.starts(**demand)
    lab.reads(**change)
    with pytest.raises(Refusal, match=words):
        lab.suspend(job)
    assert lab.phases(job) == ["running"]


def test_a_proof_holds_for_one_driver_and_a_failure_withdraws_it():
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.ask("bob", time=60)
    lab.driver = "590.44.01"
    assert lab.settles(after="1h") == []
    lab.send(events.Prove(lab.driver, ("GPU-0",), ("GPU-0",), "root"))
    assert lab.settles() == []
    lab.send(events.Prove(lab.driver, ("GPU-0",), (), "root"))
    assert (len(lab.settles()), lab.phases(job)) == (1, ["suspended"])


def test_only_an_admin_resumes_what_an_admin_suspended():
    lab = Lab()
    job = lab.starts()
    lab.suspend(job, "root")
    with pytest.raises(Refusal, match="an admin has suspended it"):
        lab.resume(job)
    lab.resume(job, "root")
    lab.settles()
    assert lab.phases(job) == ["running"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"processes": (STRANGER,), "used": "1G"}, "busy (python by carol"),
        ({"used": "3G"}, "has under 78.2G free"),
        ({"persistent": False}, "persistence mode is off"),
    ],
)
def test_no_restore_without_room(change, words):
    lab = Lab()
    job = lab.starts(memory="78G")
    lab.suspend(job)
    lab.resume(job)
    lab.reads(**change)
    assert lab.phases(job) == ["suspended"]
    assert words in lab.why(job)
    lab.reads(processes=(), used="0", persistent=True)
    assert lab.phases(job) == ["resuming"]


def test_a_job_that_had_filled_its_gpu_can_go_on():
    lab = Lab()
    job = lab.starts(memory="80G")
    lab.suspend(job)
    lab.resume(job)
    lab.settles()
    assert lab.phases(job) == ["running"]


def test_a_failed_save_leaves_it_running_and_is_not_tried_again_at_once():
    lab = Lab()
    job = lab.starts(suspendable=True)
    lab.ask("bob", time=60)
    lab.passes("30m")
    lab.reads()
    lab.answers(job, "running", "the driver's Lock failed")
    lab.reads()
    assert (lab.phases(job), lab.told(job)) == (
        ["running"],
        ["job 1 could not be suspended, and goes on: the driver's Lock failed"],
    )
    assert len(lab.settles(after="10m")) == 1


def test_a_move_in_doubt_keeps_the_gpu_and_counts_against_the_limit():
    lab = Lab()
    job, _ = lab.starts(time=HOUR), lab.ask("bob", time=60)
    lab.send(events.Suspend(job, "alice"))
    lab.send(events.CallDriver(job, Process(9, 9), 100))
    lab.restart()
    job = lab.job(job.id)
    assert effects.MoveGpuState(job) in lab.effects[-3:]
    lab.answers(job, None, "the driver did not answer GetState", touched=False)
    assert lab.reads(processes=(), used="0") == []
    assert "which is stuck: the driver did not answer GetState" in lab.why(job)
    lab.send(events.TimeUp(job))
    assert job.outcome == "timeout"


def test_a_failed_restore_ends_the_attempt_and_the_next_is_never_suspended():
    lab = Lab()
    job = lab.submit(suspendable=True)
    lab.reads()
    lab.computes(job, "10G")
    lab.suspend(job)
    lab.resume(job)
    lab.reads()
    lab.answers(job, "broken", "the driver's Restore failed")
    assert (job.outcome, job.reason) == ("lost", "its GPU state was lost: the driver's Restore failed")
    assert (lab.ends(job), job.attempt) == ([job], 2)
    lab.computes(job, "10G")
    lab.ask("bob", time=60)
    assert lab.settles(after="1d") == []


def test_a_cancel_gives_it_a_chance_to_save_only_if_its_gpu_is_free():
    lab = Lab(2)
    first, second = lab.starts(), lab.starts()
    lab.suspend(first)
    lab.suspend(second)
    lab.starts("bob", time=HOUR, gpu_ids=("1",))
    lab.cancel(first)
    lab.cancel(second)
    assert [job.suspension.step for job in (first, second)] == ["resuming", "suspended"]
    assert first.kill_at > second.kill_at == lab.now.uptime + 30


def test_its_gpu_counts_towards_its_owners_limit_and_can_be_lent_to_their_own_job():
    lab = Lab(2, limits=Limits(gpus_per_user=1))
    job = lab.starts()
    lab.suspend(job)
    endless = lab.ask()
    assert lab.reads() == []
    assert lab.starts(time=HOUR).indices == [0]
    assert lab.phases(endless) == ["queued"]


def test_a_drain_keeps_it_suspended():
    lab = Lab()
    job = lab.starts()
    lab.suspend(job)
    lab.send(events.Drain(("0",), False, False, "a fan", "root"))
    lab.resume(job)
    lab.settles()
    assert "GPU 0 is drained (by root: a fan)" in lab.why(job)
    lab.send(events.Drain(("0",), False, True, "", "root"))
    lab.settles()
    assert lab.phases(job) == ["running"]
