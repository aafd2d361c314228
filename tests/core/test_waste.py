"""Leased GPUs that do no work, and work on GPUs that are not leased."""

from dataclasses import replace

import pytest

from gpuctl.protocol.units import GIB
from gpud.core import events
from gpud.core.gpus import unleased_metering, unleased_spans
from gpud.core.state.model import GpuProcess, Now, Process, Reading
from gpud.core.state.records import Tallied
from gpud.server.verbs import requests
from gpud.server.verbs.reading import unleased
from tests.support.story import Machine

CAROL = GpuProcess(7, GIB, name="python", uid=1234, user="carol", lineage=(Process(7, 0),))


def watch(machine, seconds, **changes):
    """A reading with these changes, and then one every ten seconds."""
    machine.reads(**changes)
    for _ in range(seconds // 10):
        machine.passes("10s")
        machine.reads()


def spans(machine, **fields):
    return unleased.view(machine.table, requests.Unleased(**fields), machine.now)["spans"]


def charged(machine, **fields):
    sums = {}
    for span in spans(machine, **fields):
        sums[span["user"]] = sums.get(span["user"], 0) + span["gpu_seconds"]
    return sums


def process_of(job, **facts):
    return replace(CAROL, pid=50, uid=job.spec.uid, user=job.spec.user, **facts)


def test_only_time_at_or_below_the_threshold_is_idle():
    machine = Machine(gpus=2)
    job = machine.ask(gpus=2)
    machine.reads(gpu=1, utilization=90)
    for seconds, use in ((10, 0), (20, 1), (40, 2), (80, None)):
        watch(machine, seconds, utilization=use)
    machine.send(events.SaveUsage())
    machine.restart()
    watch(machine, 100, utilization=0)
    machine.exits(machine.job(job.id))
    assert machine.job(job.id).usage.idle == 130


@pytest.mark.parametrize(("use", "idle"), [(None, None), (90, 0)])
def test_idleness_that_is_unknown_is_not_zero(use, idle):
    machine = Machine()
    job = machine.ask()
    watch(machine, 20, utilization=use)
    assert machine.table.usage_of(job).idle == idle


def test_sharers_split_the_idle_time():
    machine = Machine()
    jobs = [machine.ask(user, share=True, gpu_mem=GIB) for user in ("alice", "bob")]
    watch(machine, 60)
    assert [machine.table.usage_of(job).idle for job in jobs] == [30, 30]


def test_a_user_counts_once_on_each_managed_gpu():
    machine = Machine(gpus=3)
    machine.send(events.SettingsChanged(replace(machine.table.policy, gpus=("0", "1"))))
    machine.reads(gpu=2, processes=(CAROL,))
    watch(machine, 60, processes=(CAROL, replace(CAROL, pid=8), replace(CAROL, pid=9, uid=99, user="dave")))
    watch(machine, 10, gpu=1, processes=(CAROL,))
    assert charged(machine) == {"carol": 80, "dave": 70}
    assert charged(machine, user="dave") == {"dave": 70}


def test_bystanders_do_not_count():
    machine = Machine(ignore_processes=("viewer",))
    desktop = replace(CAROL, pid=8, name="chrome", graphics=True)
    watch(machine, 60, processes=(replace(CAROL, name="viewer"), desktop, replace(CAROL, pid=9, compute=False)))
    assert charged(machine) == {}


def test_a_lease_covers_its_owner_and_its_job_on_that_gpu_only():
    machine = Machine(gpus=2)
    job = machine.ask()
    machine.reads()
    through_sudo = replace(CAROL, pid=8, uid=0, user="root", lineage=job.lease.holders)
    watch(machine, 60, processes=(process_of(job), through_sudo, GpuProcess(9, GIB), CAROL))
    assert charged(machine) == {"carol": 60}
    watch(machine, 20, gpu=1, processes=(process_of(job),))
    assert charged(machine) == {"carol": 80, "alice": 20}


def test_a_process_that_outlives_its_job_has_time_to_leave():
    machine = Machine()
    job = machine.ask()
    machine.reads()
    watch(machine, 60, processes=(process_of(job, lineage=job.lease.holders),))
    machine.exits(job)
    watch(machine, 30)
    assert charged(machine) == {}
    watch(machine, 20)
    assert charged(machine) == {"alice": 20}


def test_a_process_that_cannot_be_looked_up_has_a_label():
    machine = Machine()
    watch(machine, 100, pids=[9])
    assert charged(machine) == {"(unknown)": 70}


def test_a_process_on_a_mig_slice_counts_once():
    machine = Machine("mig")
    piece = next(sample.gpu for sample in machine.samples if sample.gpu.parent)
    for at, sample in enumerate(machine.samples):
        if sample.gpu.uuid in (piece.uuid, piece.parent):
            machine.reads(gpu=at, processes=(CAROL,))
    watch(machine, 20)
    assert charged(machine) == {"carol": 20}


def test_only_checkpoints_are_journalled_and_time_unwatched_does_not_count():
    machine = Machine()
    watch(machine, 60, processes=(CAROL,))
    assert not any(isinstance(record, Tallied) for record in machine.journal)
    machine.send(events.SaveUsage())
    watch(machine, 20)
    machine.restart()
    assert charged(machine) == {"carol": 60}
    machine.passes("1m")
    watch(machine, 10)
    machine.send(events.GpusRead(Reading(problem="the driver hangs"), 1, 1))
    machine.passes("1h")
    watch(machine, 10)
    assert charged(machine) == {"carol": 80}


def test_steady_use_is_one_span_until_its_rate_changes():
    machine = Machine(gpus=2)
    for gpu in (0, 0, 0, 1, 1):
        watch(machine, 300, gpu=gpu, processes=(CAROL,))
        machine.send(events.SaveUsage())
    assert [(span["ended"] - span["begun"], span["gpu_seconds"]) for span in spans(machine)] == [
        (900, 900),
        (600, 1200),
    ]
    assert charged(machine, since=machine.now.wall - 600) == {"carol": 1200}


def visit(machine, *processes):
    """Ten seconds of use, a checkpoint, and the rest of the hour with none."""
    watch(machine, 10, processes=processes)
    machine.reads(processes=())
    machine.send(events.SaveUsage())
    machine.passes("3590s")


def test_a_full_list_keeps_its_sum_and_blurs_the_old_first():
    machine, visits = Machine(), unleased_spans.MAX_SPANS + 50
    for _ in range(visits):
        visit(machine, CAROL)
    machine.restart()
    lengths = [span["ended"] - span["begun"] for span in spans(machine)]
    assert (len(lengths), charged(machine)) == (unleased_spans.MAX_SPANS, {"carol": 10 * visits})
    assert lengths[0] > 3600
    assert set(lengths[-100:]) == {10}


def test_users_beyond_the_limit_share_a_name_and_pages_miss_nobody():
    machine, most = Machine(), unleased_metering.MAX_USERS
    crowd = [replace(CAROL, pid=n, uid=n, user=f"user{n}") for n in range(1, most + 4)]
    for _ in range(6):
        visit(machine, *crowd)
    first = unleased.view(machine.table, requests.Unleased(), machine.now)
    assert first["after"] is not None
    early, late = charged(machine), charged(machine, after=first["after"])
    assert len(early) + len(late) == most + 1
    assert early | late == {f"user{n}": 60 for n in range(1, most + 1)} | {"(others)": 180}


def test_old_use_is_forgotten():
    machine = Machine()
    visit(machine, CAROL, replace(CAROL, pid=9, uid=99, user="dave"))
    watch(machine, 100, processes=(CAROL,))
    machine.send(events.SaveUsage())
    forget = events.ForgetUnleased(before=machine.now.wall - 40)
    machine.send(forget)
    machine.restart()
    assert (charged(machine), list(machine.table.state.unleased)) == ({"carol": 40}, ["carol"])
    assert machine.send(forget).records == []


def test_a_step_of_the_clock_neither_stretches_use_nor_makes_it_old():
    machine = Machine()
    visit(machine, CAROL)
    watch(machine, 20, processes=(CAROL,))
    year_behind = Now(machine.now.wall - 365 * 86400, machine.now.uptime)
    machine.engine.handle_in_memory(events.SaveUsage(), year_behind)
    machine.send(events.ForgetUnleased(before=machine.now.wall - 86400))
    assert [span["ended"] - span["begun"] for span in spans(machine)] == [10, 20]
