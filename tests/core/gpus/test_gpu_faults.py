"""Xids, and MIG layouts that change."""

from dataclasses import replace

import pytest

from gpud.core.gpus.status import status_of
from gpud.server import views
from tests.support.story import Machine


@pytest.mark.parametrize("xid", [46, 110, 136, 151, 155, 156, 158])
def test_an_xid_that_calls_for_a_reset_makes_the_gpu_faulty(xid):
    machine = Machine(2)
    machine.reads(xids=(xid,))
    job = machine.ask()
    assert machine.reads(xids=()) == [(job, [1])]
    assert status_of(machine.table, machine.table.managed()[0]).reason.startswith(f"Xid {xid} (")


def recut(machine):
    """The same slices are made anew, and so have other UUIDs."""
    machine.samples = [
        replace(sample, gpu=replace(sample.gpu, uuid=sample.gpu.uuid + "-new")) if sample.gpu.parent else sample
        for sample in machine.samples
    ]


def test_new_slices_wait_for_a_lease_on_a_slice_that_has_gone():
    machine = Machine("mig")
    old = machine.ask(types=("3g",))
    machine.reads()
    recut(machine)
    machine.reads()
    new = machine.ask("bob", types=("1g",))
    assert machine.reads() == []
    assert "it is still leased under an earlier MIG layout" in machine.why(new)
    assert machine.states().count("free") == 1  # the other GPU
    machine.exits(old)
    assert machine.reads() == [(new, [1])]


def test_slices_cut_from_a_leased_gpu_are_not_shown_as_free():
    machine = Machine("mig")
    sliced = machine.samples
    machine.samples = [replace(sample, mig=False) for sample in sliced if not sample.gpu.parent]
    machine.reads()
    machine.ask(gpu_ids=("1",))
    machine.reads()
    machine.samples = sliced
    machine.reads()
    assert machine.states() == ["free", "leased", "drained", "drained", "drained", "drained"]


@pytest.mark.parametrize("trouble", [{"fault": "it is lost"}, {"xids": (79,)}, {"mig": True}])
def test_with_no_fence_a_gpu_beside_one_that_cuda_skips_is_named_by_uuid(trouble):
    machine = Machine(3)
    healthy = machine.samples[0]
    before = machine.ask(gpu_ids=("2",))
    machine.reads()
    during = machine.ask(gpu_ids=("1",))
    machine.reads(**trouble)
    assert [views.grant(job)["visible"] for job in (before, during)] == [["2"], ["GPU-1"]]

    machine.samples[0] = healthy
    machine.restart()
    during = machine.job(during.id)
    machine.reads()
    assert views.grant(during)["visible"] == ["GPU-1"]
    during.lease = replace(during.lease, fenced=True)
    assert views.grant(during)["visible"] == ["0"]
