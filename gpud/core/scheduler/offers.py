"""Turns a plan into offers, and an offer into a lease."""

import math
from dataclasses import replace

from gpud.core.bookings.calendar import Calendar
from gpud.core.gpus import caps
from gpud.core.gpus.status import status_apart_from_leases, unexplained_memory
from gpud.core.scheduler import explain, preemption
from gpud.core.scheduler.plan import Plan
from gpud.core.state.model import Job, Lease, LeasedGpu, Now, Process
from gpud.core.state.records import Overtaken, Protected, Record, Started
from gpud.core.state.table import Offer, Table
from gpud.core.suspension.budget import Budget

OFFER_SECONDS = 5.0
# Each running job has a block of ports, below the range that the kernel hands out by itself.
FIRST_PORT, PORT_BLOCK, PORT_BLOCKS = 20000, 4, 2000


def make_offers(table: Table, plan: Plan, earlier: explain.EarlierPlan | None, now: Now) -> list[Record]:
    """Set GPUs aside for the waiters whose turn it is. Returns what else the plan calls for."""
    state = table.state
    for id, uuids in plan.starts.items():
        _offer(table, state.jobs[id], uuids, earlier, now)
    records: list[Record] = []
    for job in plan.overtaken.values():
        if job.overtaken is None and job.id not in plan.starts:
            records.append(Overtaken(now.wall, job.id))
    if plan.protected and plan.protected.id != state.protected:
        records.append(Protected(now.wall, plan.protected.id))
    budget = Budget(table)
    for id, waiter in plan.victims.waiters.items():
        records += preemption.preempt(table, plan.capacity, state.jobs[id], waiter, budget, now)
    return records


def offer_if_it_needs_nothing(table: Table, job: Job, now: Now) -> None:
    """Such a job need not wait for a reading."""
    demand = job.spec.demand
    if not (demand.gpus or demand.needs or table.unwritable) and job.id in table.state.queue:
        _offer(table, job, (), None, now)


def _offer(table: Table, job: Job, uuids: tuple[str, ...], earlier: explain.EarlierPlan | None, now: Now) -> None:
    # The daemon starts a submitted job's keeper itself, and has its own deadline for that.
    expires = math.inf if job.spec.batch else now.uptime + OFFER_SECONDS
    table.offers[job.id] = Offer(uuids, expires, explain.why_it_waited(table, job, earlier))


def is_behind_its_like(table: Table, job: Job) -> bool:
    """Whether a job just like it waits ahead of it, so that no reading could start it."""
    if job.id not in table.state.queue:
        return False
    lane, depth = table.state.queue.find(job)
    if depth == 0:
        return False
    ahead = lane[depth - 1]
    return ahead.id not in table.offers and ahead.id not in table.absent


def expire_offers(table: Table, now: Now) -> None:
    """Take back the offers that were not taken in time, as from a gpuctl stopped by Ctrl-Z."""
    for id in [id for id, offer in table.offers.items() if offer.expires <= now.uptime]:
        del table.offers[id]
        table.absent.add(id)


def lease_for(table: Table, job: Job, holders: tuple[Process, ...], command: Process | None, now: Now) -> Lease | None:
    """What the job would get by taking its offer now. None if that has lapsed, or a GPU of it is taken or booked."""
    offer, demand = table.offers.get(job.id), job.spec.demand
    if offer is None or job.id not in table.state.queue:
        return None
    if table.state.bookings and not Calendar(table, now, margin=0).barred_gpus(job).isdisjoint(offer.uuids):
        return None
    managed = {gpu.uuid: gpu for gpu in table.managed()}
    grantable = ("free", "busy") if demand.share else ("free",)
    gpus = []
    for uuid in offer.uuids:
        if uuid not in managed or status_apart_from_leases(table, managed[uuid]).state not in grantable:
            return None
        gpus.append(LeasedGpu(uuid, managed[uuid].index, unexplained_memory(table.samples[uuid])))
    return Lease(
        tuple(gpus),
        holders,
        grace=table.policy.grace_for(demand),
        command=command,
        deadline=None if demand.time is None else now.uptime + demand.time,
        port=_free_port(table, job) if command else None,
        begun=now.uptime,
        share=caps.share_for(table, job, [managed[uuid] for uuid in offer.uuids]),
        by_uuid=_cuda_may_skip_a_gpu(table),
    )


def take(
    table: Table, job: Job, lease: Lease, shown: tuple[bytes, ...] | None, code_changed: str | None, now: Now
) -> list[Record]:
    """`lease` came from `lease_for`. Putting the command in its cgroup took a while, so the offer is checked again."""
    current = lease_for(table, job, lease.holders, lease.command, now)
    if current is None:
        table.offers.pop(job.id, None)
        return []
    if [gpu.uuid for gpu in current.holds] != [gpu.uuid for gpu in lease.holds]:
        return []
    lease = replace(lease, begun=current.begun, deadline=current.deadline, port=current.port)
    spec, waited_for = job.spec, table.offers[job.id].waited_for
    return [Started(now.wall, job.id, lease, spec.uid, spec.key, shown, spec.demand.share, waited_for, code_changed)]


def _cuda_may_skip_a_gpu(table: Table) -> bool:
    """CUDA gives no number to a GPU that is lost or in MIG mode, so the others' numbers are then not the driver's."""
    for gpu in table.state.gpus.values():
        sample = table.samples.get(gpu.uuid)
        if sample is None or sample.fault or sample.mig or gpu.uuid in table.state.out_of_service.faults:
            return True
    return False


def _free_port(table: Table, job: Job) -> int | None:
    taken = {other.lease.port for other in table.state.leased.values() if other.lease}
    ports = (FIRST_PORT + (job.id + step) % PORT_BLOCKS * PORT_BLOCK for step in range(PORT_BLOCKS))
    return next((port for port in ports if port not in taken), None)
