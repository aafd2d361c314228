"""What really is on each GPU, and a driver that reports it late, or not at all."""

import asyncio
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpuctl.protocol.units import GIB
from gpud.core.state.model import Gpu, GpuProcess, Reading, Sample
from gpud.host.process import procfs
from tests.simulation.kernel import FOOTPRINT

DRIVER = "580.178.04"


@dataclass
class Card:
    gpu: Gpu
    procs: list = field(default_factory=list)  # a dead one stays while the driver tears it down
    residue: list = field(default_factory=list)  # the dead ones that are no longer listed, but still hold memory
    residue_size: int = FOOTPRINT
    had_residue: bool = False
    xids: list = field(default_factory=list)
    lost: bool = False
    vanishes_when_lost: bool = False

    @property
    def used_memory(self):
        return sum(proc.gpu_memory for proc in self.procs) + self.residue_size * bool(self.residue)

    @property
    def free_memory(self):
        return self.gpu.memory_total - self.used_memory


class Gpus:
    def __init__(self, agenda, rng, trace, count):
        self._agenda, self._rng, self._trace = agenda, rng, trace
        self.cards = [Card(Gpu(f"GPU-{n}", n, "H100", 80 * GIB, minor=n)) for n in range(count)]
        self.hangs = False
        self._vouching = 0

    def enter(self, proc, indices):
        self._trace.event("computes", f"{proc} on {indices}")
        for index in indices:
            self.cards[index].procs.append(proc)

    def on_death(self, proc):
        for card in self.cards:
            if proc not in card.procs:
                continue
            luck, place = self._rng.random(), card.procs
            if luck < 0.1 and proc.tenure and proc.tenure.has_memory_sign and not self._vouching:
                card.procs.remove(proc)
                (place := card.residue).append(proc)
                card.had_residue = True
                self._trace.reached["memory outlasts its process"] += 1
            self._agenda.after(self._rng.uniform(0, 5) if luck < 0.25 else 0, self._leave, place, proc)

    def _leave(self, place, proc):
        if proc in place:
            place.remove(proc)

    @contextmanager
    def vouched_for(self):
        """`drain --off` and `adopt` take a person's word for a GPU's memory. Here that word is true."""
        for card in self.cards:
            # A baseline may yet come from a reading that saw it. What is left in future must stand out from that.
            card.residue_size += GIB * card.had_residue
            card.had_residue = False
            card.residue.clear()
        self._vouching += 1
        try:
            yield
        finally:
            self._vouching -= 1

    def reset(self):
        self.cards = [Card(card.gpu) for card in self.cards]
        self.hangs = False

    def _sample(self, card):
        if card.lost:
            return Sample(card.gpu.index, None, fault="it has fallen off the bus")
        processes = tuple(
            GpuProcess(p.pid, p.gpu_memory, uid=p.uid, lineage=procfs.lineage(p.pid), cgroup=p.cgroup)
            if p.alive
            else GpuProcess(p.pid, p.gpu_memory)
            for p in card.procs
        )
        xids, card.xids = tuple(card.xids), []
        use = min(100, 20 * sum(not proc.is_idle for proc in card.procs))
        return Sample(card.gpu.index, card.gpu, card.used_memory, use, processes, xids=xids, persistent=True)

    def sample(self):
        self._trace.event("reading", [card.procs for card in self.cards])
        listed = [card for card in self.cards if not (card.lost and card.vanishes_when_lost)]
        return Reading(tuple(map(self._sample, listed)), driver=DRIVER)


class Prober:
    is_closed = True

    def __init__(self, world):
        self._world, self._ahead = world, None
        self._taken_at = None  # of the last reading

    def let_go(self):
        self._ahead = None

    def begin(self):
        """Take the next reading now."""
        self._ahead = self._ahead or self._sample()
        return True

    def _sample(self):
        self._taken_at = self._world.agenda.now
        return self._world.gpus.sample()

    async def read(self, timeout, is_full):
        with self._world.witness.delays.waiting():
            return await self._read(timeout)

    async def _read(self, timeout):
        world, ahead, self._ahead = self._world, self._ahead, None
        if world.gpus.hangs:
            await asyncio.sleep(timeout)
            world.trace.event("reading times out")
            return Reading(problem="the NVIDIA driver hangs")
        reading = ahead or self._sample()
        taken_at = self._taken_at
        await asyncio.sleep(world.rng.uniform(0, 4 if world.rng.random() < world.theme.slow_readings else 0.02))
        world.witness.suspensions.reading_arrives(taken_at, reading)
        return reading
