"""Chooses who starts next: first come, first served.

A waiter that does not fit yet keeps the free GPUs that suit it, so small jobs cannot starve a large one.
It keeps none while it depends on a GPU that no job's end will free (busy, stuck, drained or faulty).
A script that holds GPUs and asks for more may take kept ones, or it and their keeper could wait for each other.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gpuctl.units import MIB
from gpud.core.admission import suits
from gpud.core.conditions import awaits_reading, condition, unexplained_memory, unleased
from gpud.core.model import Demand, Gpu, Hold, Job, Lease, Now, Process
from gpud.core.records import Started
from gpud.core.table import Offer, Table

OFFER_SECONDS = 5.0
LOOKAHEAD = 1000  # waiters examined at one time, however long the queue
# `--gpu-mem 24G` should get a 24G card on which an idle display server holds a few megabytes.
MEMORY_SLACK = 256 * MIB
# Each running job has a block of ports, below the range that the kernel hands out by itself.
FIRST_PORT, PORT_BLOCK, PORT_BLOCKS = 20000, 4, 2000


@dataclass(frozen=True)
class Turn:
    """What the queue holds for one waiter."""

    job: Job
    free: list[Gpu]  # the free GPUs that suit it, and that nobody ahead keeps
    kept: dict[str, Job]  # who ahead keeps which free GPU

    @property
    def starts(self) -> bool:
        return len(self.free) >= self.job.spec.demand.gpus


def has_room(table: Table, gpu: Gpu, demand: Demand) -> bool:
    used = table.samples[gpu.uuid].memory_used or 0
    return not demand.gpu_mem or (gpu.memory_total or 0) - used + MEMORY_SLACK >= demand.gpu_mem


def turns(table: Table) -> Iterator[Turn]:
    """Walk the queue in order. Granting and explaining both use this, so a reason is always the real one."""
    states = [(gpu, condition(table, gpu).state) for gpu in table.managed()]
    free = [gpu for gpu, state in states if state == "free"]
    coming = [gpu for gpu, state in states if state == "leased" or _is_emptying(table, gpu, state)]
    coming = [gpu for gpu in coming if not table.state.drain_of(gpu.uuid)]
    kept: dict[str, Job] = {}
    taken: set[str] = set()  # kept by those who start now
    for job in table.state.queue:
        demand = job.spec.demand
        usable = [gpu for gpu in free if suits(gpu, demand) and has_room(table, gpu, demand)]
        turn = Turn(job, [gpu for gpu in usable if gpu.uuid not in kept], kept)
        if not turn.starts and any(id in table.state.running for id in job.spec.inside):
            turn = Turn(job, [gpu for gpu in usable if gpu.uuid not in taken], kept)
        yield turn
        if not turn.free or job.id in table.offers or job.id in table.absent:
            continue
        if len(usable) + sum(suits(gpu, demand) for gpu in coming) >= demand.gpus:
            wanted = {gpu.uuid: job for gpu in turn.free[: demand.gpus]}
            kept = kept | wanted
            taken.update(wanted if turn.starts else ())


def _is_emptying(table: Table, gpu: Gpu, state: str) -> bool:
    """Whether `gpu` is only stuck for the moment that the driver takes to clean up."""
    _, report_due = table.troubles.get(gpu.uuid, (None, 0))
    return state == "stuck" and (report_due is not None or awaits_reading(table, gpu.uuid))


def make_offers(table: Table, now: Now) -> list[Job]:
    """Set GPUs aside for the waiters whose turn it is, and return those."""
    if table.unwritable:
        return []
    ahead = islice(turns(table), LOOKAHEAD)
    chosen = [t for t in ahead if t.starts and t.job.id not in table.offers and t.job.id not in table.absent]
    for turn in chosen:
        demand = turn.job.spec.demand
        # CUDA numbers the devices in the order listed, so the order of --gpu-ids is kept.
        _offer(table, turn.job, demand.gpu_ids or tuple(gpu.uuid for gpu in turn.free[: demand.gpus]), now)
    return [turn.job for turn in chosen]


def arrive(table: Table, job: Job, now: Now) -> None:
    """The job's gpuctl has shown that it is listening. A job that needs no GPU need not wait for one."""
    table.absent.discard(job.id)
    if not job.spec.demand.gpus and not table.unwritable and job.id in table.state.queue:
        _offer(table, job, (), now)


def _offer(table: Table, job: Job, uuids: tuple[str, ...], now: Now) -> None:
    # The daemon starts a submitted job's runner itself, and has its own deadline for that.
    table.offers[job.id] = Offer(uuids, expires=math.inf if job.spec.batch else now.uptime + OFFER_SECONDS)


def expire_offers(table: Table, now: Now) -> bool:
    """Take back the offers that were not taken in time, as from a gpuctl stopped by Ctrl-Z."""
    lapsed = [id for id, made in table.offers.items() if made.expires <= now.uptime]
    for id in lapsed:
        del table.offers[id]
        table.absent.add(id)
    return bool(lapsed)


def start(table: Table, job: Job, holders: tuple[Process, ...], command: Process | None, now: Now) -> Started | None:
    """Turn the job's offer into a lease. None, and no offer is left, if it has lapsed or gone bad."""
    made = table.offers.get(job.id)
    grantable = {gpu.uuid: gpu for gpu in table.managed() if unleased(table, gpu).state == "free"}
    if made is None or job.id not in table.state.queue or not all(uuid in grantable for uuid in made.uuids):
        table.offers.pop(job.id, None)
        return None
    demand = job.spec.demand
    lease = Lease(
        tuple(Hold(u, grantable[u].index, unexplained_memory(table.samples[u])) for u in made.uuids),
        holders,
        grace=table.policy.grace if demand.grace is None else demand.grace,
        command=command,
        deadline=None if demand.time is None else now.uptime + demand.time,
        port=_port(table, job) if command else None,
        begun=now.uptime,
    )
    return Started(now.wall, job.id, lease, job.spec.uid, job.spec.key)


def _port(table: Table, job: Job) -> int | None:
    taken = {other.lease.port for other in table.state.running.values() if other.lease}
    ports = (FIRST_PORT + (job.id + step) % PORT_BLOCKS * PORT_BLOCK for step in range(PORT_BLOCKS))
    return next((port for port in ports if port not in taken), None)
