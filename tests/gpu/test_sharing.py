"""`make test-gpu`: sharers on one real GPU. They take most of its memory for a few seconds."""

import subprocess
from pathlib import Path

import pytest

from gpuctl.protocol.units import GIB, MIB
from tests.support.harness import line_from, need, until

pytestmark = pytest.mark.gpu

SHARER = str(Path(__file__).with_name("sharer.py"))


class Sharer:
    def __init__(self, gpud, uuid, python, framework, share):
        demand = ["--gpu-ids", uuid, "--share", "--gpu-mem", f"{share // MIB}M", "--max-wait", "10s"]
        # A framework may say more than a pipe holds when it runs out of memory. This way pytest shows it.
        self.process = gpud.spawn("run", *demand, "--", python, SHARER, framework, stdin=subprocess.PIPE, stderr=None)
        self.pid = int(line_from(self.process.stdout))

    def ask_for(self, size):
        print(int(size), file=self.process.stdin, flush=True)

    def take(self, size):
        self.ask_for(size)
        return line_from(self.process.stdout)


@pytest.fixture
def total(gpu):
    need((gpu()["memory_total"] or 0) >= 15 * GIB, "a GPU with 16G or more")
    return gpu()["memory_total"]


@pytest.fixture
def start(gpud, gpu, total, torch_python):
    def start(framework, share):
        module = framework.partition("_")[0]
        find = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
        need(subprocess.run([torch_python, "-c", find]).returncode == 0, f"{module}, beside PyTorch")
        return Sharer(gpud, gpu()["uuid"], torch_python, framework, share)

    return start


def test_jax_stays_within_its_share_while_a_large_sharer_starts(gpud, gpu, total, start):
    before = gpu()["memory_used"]
    jax = start("jax", 5 * GIB)
    assert jax.take(2 * GIB) == "taken"
    assert jax.take(4 * GIB) == "refused"
    until(lambda: gpu()["memory_used"] - before >= 2 * GIB, "a reading with JAX's array on the GPU")
    assert gpu()["memory_used"] - before <= 5 * GIB

    large = start("torch", total // 2)
    assert large.take(total // 2 - 2 * GIB) == "taken"
    assert [gpud.job(id)["state"] for id in (1, 2)] == ["running", "running"]
    assert "its share is" not in gpud.ok("events")


@pytest.mark.parametrize("framework", ["cupy", "torch_and_its_fraction"])
def test_a_framework_is_refused_more_than_its_share(gpud, start, framework):
    sharer = start(framework, 5 * GIB)
    assert [sharer.take(3 * GIB), sharer.take(3 * GIB)] == ["taken", "refused"]
    assert "its share is" not in gpud.ok("events")


def test_a_greedy_sharer_is_ended_before_its_honest_neighbour_dies(gpud, gpu, total, start):
    honest, greedy = start("torch", total * 3 // 8), start("torch", total // 8)
    need(gpud.job(2)["share_limit"] == "variables", "a driver with no hard cap")
    need(greedy.pid in [entry["pid"] for entry in gpu()["processes"]], "a driver that gives the pids of this namespace")

    greedy.ask_for(total * 3 // 4)
    # The neighbour asks for its own share as soon as the other has gone, which must be within a few seconds.
    assert greedy.process.wait(5) != 0
    assert honest.take(total * 3 // 8 - 2 * GIB) == "taken"
    assert (gpud.job(1)["state"], gpud.job(2)["cause"]) == ("running", "overrun")
