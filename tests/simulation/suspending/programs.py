"""Jobs that are likely to be suspended: trainers, which always compute, and notebooks, which seldom do."""

import math

from gpuctl.protocol.units import GIB
from tests.simulation.keepers import compute, open_gpus, sleep
from tests.simulation.sockets import Link
from tests.simulation.suspending.driver import RUNNING

STEP = 0.5  # seconds of work between two CUDA calls


def choose_demand(rng):
    """For one GPU. Returns the program too."""
    program = rng.choice((train, train, notebook))
    demand = {"gpus": 1}
    for chance, more in (
        (0.65, {"suspendable": True}),
        (0.4, {"time": rng.uniform(3, 10)}),
        (0.2, {"preemptible": True}),
        (0.2, {"ram": GIB}),
        (0.7 if program is notebook else 0, {"idle": 1.0}),
    ):
        if rng.random() < chance:
            demand |= more
    return demand, program


def _open_gpu(world, proc):
    """Some load their data first. False if the GPU is denied."""
    proc.lingers = world.rng.choice((0, 0, 1, 1000))
    proc.saves = proc.role == "command" and world.rng.random() < 0.5
    proc.gpu_memory = world.rng.choice((1, 2, 2, 3)) * GIB
    yield from sleep(world, world.rng.choice((0, 0, 0, 2.5)) * world.rng.random())
    return proc.tenure.lasts and open_gpus(world, proc)


def _work(world, proc, seconds):
    """A CUDA call blocks while the process is locked or saved."""
    for _ in range(math.ceil(seconds / STEP)):
        while world.driver.state_of(proc) != RUNNING:
            yield math.inf
        yield from sleep(world, STEP)


def _fork(world, proc, program, **options):
    child = world.kernel.spawn("worker", proc.uid, proc)
    proc.tenure.procs.append(child)
    world.kernel.run(child, program(world, child, **options))
    return child


def _train(world, proc):
    """Now and then a second process comes to the GPU, as to evaluate a checkpoint."""
    if not (yield from _open_gpu(world, proc)):
        return 1
    yield from _work(world, proc, world.rng.uniform(0, 5))
    if world.rng.random() < 0.15:
        _fork(world, proc, compute, forks=False)
    yield from _work(world, proc, world.rng.uniform(0, 5))
    return 0


def train(world, command):
    """The command may be a script that waits for the CUDA process."""
    if not command.tenure.lasts:
        return 1
    if world.rng.random() < 0.6:
        status = yield from _train(world, command)
    else:
        child = _fork(world, command, _train)
        while child.alive:
            yield math.inf
        status = child.status
    if status:
        return 1
    world.witness.exits_well(command)
    return 0


def notebook(world, command):
    """Before a cell it may ask for its GPU. If it does not, the cell waits until gpud finds the GPU free."""
    if not (yield from _open_gpu(world, command)):
        return 1
    link, asks = Link(world, command), world.rng.random() < 0.6
    for _ in range(world.rng.randint(1, 2)):
        command.is_idle = True
        yield from sleep(world, world.rng.uniform(2, 7))
        if asks:
            yield from link.insist("resume", job=command.tenure.job)
        command.is_idle = False
        yield from _work(world, command, 1)
    world.witness.exits_well(command)
    return 0
