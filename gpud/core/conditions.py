"""What state a GPU is in, and why. Only a `free` one is ever granted whole."""

from dataclasses import dataclass
from typing import Literal

from gpuctl.units import MIB, format_size
from gpud.core.model import Gpu, Sample, Tenant
from gpud.core.table import Table

GpuState = Literal["free", "leased", "shared", "busy", "stuck", "drained", "faulty"]

# How far memory may stay above its level at the grant, once a job has left. The driver's own use drifts.
LEFTOVER_SLACK = 512 * MIB
# With no baseline, only a large share is evidence of a process that the driver does not list. Desktops
# have been seen to hold over a tenth of a card beyond the sum of their processes.
HIDDEN_SHARE = 0.25


@dataclass(frozen=True)
class Condition:
    state: GpuState
    reason: str | None = None


def unexplained_memory(sample: Sample) -> int | None:
    """Memory in use beyond what the listed processes account for, where that says anything."""
    sizes = [tenant.memory for tenant in sample.tenants or ()]
    if sample.memory_used is None or sample.memory_lingers or None in sizes:
        return None
    return max(0, sample.memory_used - sum(filter(None, sizes)))


def describe(tenants: list[Tenant]) -> str:
    """Name the first of `tenants`. Memory is left out: a reason should not change with every reading."""
    first, more = tenants[0], len(tenants) - 1
    who = f"{first.user}, pid {first.pid}" if first.user else f"pid {first.pid}"
    who += f" in container {first.container}" if first.container else ""
    return who + (f" and {more} more" if more else "")


def computing(table: Table, uuid: str) -> list[Tenant]:
    return [tenant for tenant in table.tenants(uuid) if tenant.compute]


def memory_by_job(table: Table, uuid: str) -> dict[int, int]:
    used: dict[int, int] = {}
    for tenant in table.tenants(uuid):
        if tenant.memory and (job := table.job_of(tenant, uuid)):
            used[job.id] = used.get(job.id, 0) + tenant.memory
    return used


def awaits_reading(table: Table, uuid: str) -> bool:
    """Whether a job has left this GPU since the last reading began."""
    vacancy = table.state.vacancies.get(uuid)
    return vacancy is not None and table.read_after <= vacancy.after


def leftover(table: Table, uuid: str) -> str | None:
    """What shows that the last holder has not left this vacancy, or None if it has."""
    vacancy, sample = table.state.vacancies[uuid], table.samples.get(uuid)
    if sample is None or sample.fault or awaits_reading(table, uuid):
        return f"not read since job {vacancy.job} left"
    if vacancy.shared:
        return None  # whatever is still there makes it busy, and counts against its room
    if tenants := computing(table, uuid):
        return f"{describe(tenants)}, still there after job {vacancy.job}"
    memory = unexplained_memory(sample)
    if memory is not None and vacancy.baseline is not None and memory > vacancy.baseline + LEFTOVER_SLACK:
        return f"{format_size(memory - vacancy.baseline)} not given back after job {vacancy.job}"
    return None


def unleased(table: Table, gpu: Gpu) -> Condition:
    """The condition of `gpu`, leaving aside leases and offers."""
    drained = table.state.service.drain_of(gpu)
    if fault := table.state.service.faults.get(gpu.parent or gpu.uuid):
        return Condition("faulty", fault)
    if table.problem:
        return Condition("drained", drained) if drained else Condition("faulty", table.problem)
    sample = table.samples.get(gpu.uuid)
    if sample is None:
        return Condition("faulty", "the driver no longer lists it")
    if sample.fault:
        return Condition("faulty", sample.fault)
    if drained:
        return Condition("drained", drained)
    if sample.mig:
        return Condition("drained", "MIG is on, so only its slices are leased")
    if gpu.uuid in table.state.vacancies and (why := leftover(table, gpu.uuid)):
        return Condition("stuck", why)
    if tenants := computing(table, gpu.uuid):
        return Condition("busy", f"{describe(tenants)}, no lease")
    memory = unexplained_memory(sample)
    if memory and gpu.memory_total and memory > HIDDEN_SHARE * gpu.memory_total:
        return Condition("busy", "its memory is in use by a process that the driver does not list")
    if sample.tenants is None:
        return Condition("free", "its driver does not list processes")
    return Condition("free")


def condition(table: Table, gpu: Gpu) -> Condition:
    beneath = unleased(table, gpu)
    if not (jobs := table.claimants(gpu.uuid)) or (beneath.state == "faulty" and beneath.reason != table.problem):
        return beneath
    drain = table.state.service.drain_of(gpu)
    reason = f"drained {drain}" if drain else None if jobs[0].lease else "starting"
    return Condition("shared" if jobs[0].spec.demand.share else "leased", reason)
