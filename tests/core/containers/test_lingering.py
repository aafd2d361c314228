"""A job goes on while its containers do."""

import pytest

from gpud.core import events
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.state.model import GpuProcess
from tests.support.story import Machine

SLICE = "/gpud.slice/gpud-job1_0.slice"


def with_container(machine, job, **report):
    """The job starts a container, and its command ends."""
    machine.reads()
    machine.send(events.Enclose(job, SLICE))
    machine.send(events.CommandExited(job))
    reports(machine, job, **report)
    return job


def reports(machine, job, exit_code=0, has_containers=True, **more):
    report = KeeperReport(exit_code, empty=True, has_containers=has_containers, **more)
    machine.send(events.KeeperReported(job, report, has_others=has_containers))


@pytest.mark.parametrize(("status", "outcome"), [(0, "done"), (125, "failed")])
def test_the_gpu_is_granted_again_only_after_them(status, outcome):
    machine = Machine()
    job = with_container(machine, machine.ask(), exit_code=status)
    waiter = machine.ask("bob")
    container = GpuProcess(7, 1 << 30, cgroup=f"{SLICE}/docker-1.scope")
    assert (machine.reads(processes=(container,)), job.state) == ([], "running")
    assert machine.table.job_of(container, "GPU-0") is job

    machine.send(events.ContainersGone(job, out_of_ram=None))
    machine.send(events.ProcessesGone(job))
    assert (job.state, machine.reads(processes=())) == (outcome, [(waiter, [0])])


def test_a_command_that_a_signal_kills_takes_them_along():
    machine = Machine()
    job = with_container(machine, machine.ask(), exit_code=None, signal=2)
    assert (job.state, job.reason) == ("ending", "killed by SIGINT")


ENDINGS = {
    "cancelled": lambda machine, job: machine.cancel(job),
    "timeout": lambda machine, job: machine.send(events.TimeUp(job)),
    "lost": lambda machine, job: machine.send(events.HoldersGone(job)),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("outcome", ENDINGS)
def test_a_job_that_is_cut_short_is_not_done_though_its_command_was(outcome, restart):
    machine = Machine()
    machine.signals_arrive = False  # there is no command for one to reach
    job = with_container(machine, machine.submit(time=60.0))
    if restart:
        machine.restart()
        job = machine.job(job.id)
        machine.send(events.CommandExited(job))
    ENDINGS[outcome](machine, job)
    reports(machine, job, has_containers=False)
    assert job.state == outcome


def test_a_cancel_just_as_the_command_ends_stays_a_cancel():
    machine = Machine()
    machine.signals_arrive = False
    job = machine.ask()
    machine.reads()
    machine.cancel(job)
    reports(machine, job)
    reports(machine, job, has_containers=False)
    assert job.state == "cancelled"


def test_it_starts_again_after_a_reboot_with_no_cgroup_of_the_last_attempt():
    machine = Machine()
    id = with_container(machine, machine.submit()).id
    machine.restart("second boot")
    job = machine.job(id)
    assert machine.reads() == [(job, [0])]
    assert (job.attempt, job.lingering, job.lease.containers) == (2, False, None)
