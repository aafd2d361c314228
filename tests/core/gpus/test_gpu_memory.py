"""What --gpu-mem matches. The totals and reserves are those that real cards report, in MiB."""

from dataclasses import replace

import pytest

from gpuctl.protocol.units import GIB, MIB
from gpuctl.protocol.wire import Refusal
from gpud.core.state.model import GpuProcess
from tests.support.story import Machine


@pytest.mark.parametrize(
    ("name", "total", "label"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, 80),
        ("NVIDIA H100 NVL", 95830, 94),
        ("NVIDIA H200", 143771, 141),
        ("NVIDIA GH200 480GB", 97871, 96),
        ("NVIDIA B200", 183359, 180),
        ("NVIDIA GB300", 284208, 288),
        ("NVIDIA A100-SXM4-40GB", 40960, 40),
        ("NVIDIA L40S", 46068, 48),
        ("NVIDIA L4", 23034, 24),
        ("Tesla T4", 15360, 16),
        ("NVIDIA GeForce RTX 3090", 24576, 24),
        ("NVIDIA RTX 4000 SFF Ada Generation", 20475, 20),
        ("A card yet to come", 57000, 56),
    ],
)
def test_a_whole_gpu_matches_the_size_on_its_label_and_no_more(name, total, label):
    machine = Machine(1, f"{total}M")
    machine.reads(used="1M")
    machine.samples[0] = replace(machine.samples[0], gpu=replace(machine.samples[0].gpu, name=name))
    job = machine.ask(gpu_mem=label * GIB)
    assert machine.reads() == [(job, [0])]
    with pytest.raises(Refusal, match=f"the most to be had is {label}G") as refusal:
        machine.ask(gpu_mem=label * GIB + MIB)
    assert refusal.value.hint == f"ask for at most --gpu-mem {label}G"


def test_a_slice_matches_the_size_in_its_profile():
    machine = Machine("mig")
    for at, sample in enumerate(machine.samples):
        if sample.gpu.profile == "1g.10gb":
            machine.samples[at] = replace(sample, gpu=replace(sample.gpu, memory_total=9728 * MIB))
    machine.reads()
    job = machine.ask(gpu_mem=10 * GIB)
    machine.reads()
    assert machine.table.state.gpus[job.gpus[0].uuid].profile == "1g.10gb"


def test_a_job_that_asks_by_the_label_gets_its_turn_after_a_window():
    machine = Machine("h100x8")
    first = machine.ask(gpus=8, time=600)
    machine.reads()
    second = machine.ask("bob", gpu_mem=80 * GIB, window=60)
    machine.passes("2m")
    machine.exits(first)
    assert machine.reads() == [(second, [0])]


def test_the_drivers_reserve_is_no_room_for_sharers():
    machine = Machine("rtx3090x4")
    one_gpu = {"gpu_ids": ("0",), "share": True}
    first, second = (machine.ask(gpu_mem=12 * GIB, **one_gpu) for _ in range(2))
    assert machine.reads() == [(first, [0])]
    assert "GPU 0 has under 12G free" in machine.why(second)
    the_rest = machine.ask("bob", gpu_mem=12 * GIB - 316 * MIB, **one_gpu)
    assert machine.reads() == [(the_rest, [0])]
    with pytest.raises(Refusal, match=r"the largest share to be had is 23\.7G") as refusal:
        machine.ask(gpu_mem=24 * GIB, share=True)
    assert "--gpu-mem 24260M, or leave out --share" in refusal.value.hint


def test_beside_a_desktop_only_what_is_really_free_counts():
    machine = Machine("desktop")
    free = (20475 - 460 - 3534) * MIB
    too_large, fitting = machine.ask(gpu_mem=free + MIB), machine.ask(gpu_mem=free)
    assert machine.reads() == [(fitting, [0])]
    machine.exits(fitting)
    assert machine.reads(used="4M", processes=(GpuProcess(1, 4 * MIB, compute=False),)) == [(too_large, [0])]


def test_the_drivers_reserve_is_no_room_for_a_neighbour_of_a_job_that_overruns():
    machine = Machine("rtx3090x4")
    greedy, _ = (machine.ask(user, gpu_ids=("0",), share=True, gpu_mem=10 * GIB) for user in ("alice", "bob"))
    machine.reads()
    for _ in range(2):
        machine.uses(0, [(greedy, "14G")])
        machine.passes("1m")
    assert greedy.state == "ending"
