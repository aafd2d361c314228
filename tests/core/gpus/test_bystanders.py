"""Which processes make a GPU busy, and which belong to a desktop."""

from dataclasses import replace

import pytest

from gpuctl.protocol import mentions
from gpuctl.protocol.units import GIB, MIB, parse_size
from gpud.core import events
from gpud.core.gpus.status import status_of
from gpud.core.state.model import Demand, GpuProcess, Process, Spec
from tests.support.story import Machine

SOMEONE = 1234
MPS_SERVER = GpuProcess(7, 27 * MIB, name="nvidia-cuda-mps-server", executable="/usr/bin/nvidia-cuda-mps-server")


def drawing(name, memory="183M", **facts):
    """A process that nvidia-smi calls C+G."""
    process = GpuProcess(7, parse_size(memory), name=name, uid=SOMEONE, lineage=(Process(7, 0),), graphics=True)
    return replace(process, **facts)


def reason(machine):
    return mentions.plain(status_of(machine.table, machine.table.managed()[0]).reason)


@pytest.mark.parametrize(
    ("tenant", "state"),
    [
        (drawing("chromium"), "free"),
        (drawing("chrome", "1500M"), "free"),
        (drawing("gnome-remote-de", "900M"), "free"),
        (drawing("some-viewer"), "free"),
        (drawing("chrome", "17G"), "busy"),
        (drawing("chrome", graphics=False), "busy"),
        (drawing("simulator", "900M"), "busy"),
        (drawing("python3"), "busy"),
        (drawing("pt_main_thread", executable="/opt/conda/bin/python3.12"), "busy"),
        (drawing("some-viewer", container="c0ffee12c0ff"), "busy"),
        (replace(drawing("some-viewer"), memory=None), "busy"),
        (drawing(None), "busy"),
    ],
)
def test_a_process_that_draws_and_computes(tenant, state):
    machine = Machine()
    machine.reads(processes=(tenant,))
    assert machine.states() == [state]


@pytest.mark.parametrize(
    ("entry", "tenant", "state"),
    [
        ("nvidia-cuda-mps-server", MPS_SERVER, "free"),
        ("/usr/bin/nvidia-cuda-mps-server", MPS_SERVER, "free"),
        ("nvidia-cuda-mps-server", GpuProcess(7, 27 * MIB, name="nvidia-cuda-mps"), "free"),
        ("nvidia-cuda-mps-control", MPS_SERVER, "busy"),
        ("/opt/nvidia-cuda-mps-server", MPS_SERVER, "busy"),
        ("mps", MPS_SERVER, "busy"),
    ],
)
def test_ignore_processes(entry, tenant, state):
    machine = Machine(ignore_processes=(entry,))
    machine.reads(processes=(tenant,))
    assert machine.states() == [state]


def test_a_programs_name_cannot_drive_a_terminal():
    machine = Machine()
    machine.reads(processes=(GpuProcess(7, GIB, name="x\x1b[2J", user="eve"),))
    assert reason(machine) == r"x\x1b[2J by eve, pid 7, no lease"


@pytest.mark.parametrize("facts", [{}, {"compute": False}, {"name": "ignored"}])
def test_what_a_job_leaves_behind_is_no_bystander(facts):
    machine = Machine(ignore_processes=("ignored",))
    first, second = machine.ask(), machine.ask("bob")
    machine.reads()
    orphan = replace(drawing("chrome"), **facts)
    machine.reads(processes=(replace(orphan, lineage=orphan.lineage + first.lease.holders),))
    machine.exits(first)
    assert machine.reads(processes=(orphan,)) == []
    assert reason(machine) == f"{orphan.name}, pid 7, still there after job 1"
    assert machine.reads(processes=()) == [(second, [0])]


@pytest.mark.parametrize("forgets", [False, True])
def test_an_unknown_program_that_the_owner_began_during_the_job_may_be_the_jobs(forgets):
    machine = Machine()
    job = machine.ask()
    machine.reads()
    machine.exits(job)
    machine.restart()
    if forgets:
        machine.send(events.Archived([machine.job(job.id)], events=0))
    machine.reads(processes=(drawing("simulator", uid=job.spec.uid),))
    assert machine.states() == ["stuck"]


def test_the_owners_desktop_goes_on_through_a_job_and_a_restart():
    machine = Machine()
    machine.passes("1h")
    job = machine.ask()
    viewer = drawing("some-viewer", uid=job.spec.uid)
    assert machine.reads(processes=(viewer,)) == [(job, [0])]
    machine.restart()
    machine.reads()
    browser = drawing("chromium", pid=8, uid=job.spec.uid, lineage=(Process(8, 400_000),))
    machine.reads(processes=(viewer, browser))
    machine.exits(machine.job(job.id))
    machine.reads()
    assert machine.states() == ["free"]


def test_a_small_rendering_process_can_still_be_adopted():
    machine = Machine()
    machine.reads(processes=(tenant := drawing("simulator"),))
    spec = Spec("key", "adopt", SOMEONE, "alice", Demand(), tenant.lineage[0], tenant.lineage)
    machine.send(events.Adopt(spec))
    assert machine.states() == ["leased"]


def test_in_exclusive_process_mode_only_an_mps_server_may_stay():
    machine = Machine(ignore_processes=("nvidia-cuda-mps-server",))
    job = machine.ask()
    assert machine.reads(compute_mode="exclusive", processes=(drawing("chromium"),)) == []
    assert reason(machine) == "chromium, pid 7, and its compute mode is Exclusive_Process"
    assert machine.reads(processes=(MPS_SERVER,)) == [(job, [0])]
