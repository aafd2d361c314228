"""Processes in no job that come to a suspended job's GPU, at the worst moment: as it is about to be restored."""

from gpuctl.protocol.units import GIB
from tests.simulation.keepers import sleep
from tests.simulation.users import USERS

CHANCE = 0.25  # at each resume


class Strangers:
    def __init__(self, world):
        self._world = world

    def on_opening(self, group):
        """Some come before the daemon's last look for room, and some after it."""
        world = self._world
        tenures = [proc.tenure for proc in world.kernel.members(group.name) if proc.tenure]
        if tenures and world.rng.random() < CHANCE:
            world.agenda.after(world.rng.choice((0, 0, 0, 0.1)) * world.rng.random(), self.come_to, tenures[0].home)

    def come_to(self, index):
        """It takes all of the memory that is left, or a little."""
        world = self._world
        free = world.gpus.cards[index].free_memory
        if not (world.stormy and world.host.on and free > 0):
            return
        stranger = world.kernel.spawn("outsider", world.rng.choice(USERS))
        stranger.gpu_memory = free if world.rng.random() < 0.7 else min(free, GIB)
        world.trace.event("stranger comes", stranger)
        world.gpus.enter(stranger, [index])
        world.kernel.run(stranger, sleep(world, world.rng.uniform(0.5, 3)))
