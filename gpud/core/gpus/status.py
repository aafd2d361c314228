"""What state a GPU is in, and why. Only a `free` one is ever granted whole."""

from dataclasses import dataclass
from typing import Literal

from gpuctl.protocol import mentions
from gpuctl.protocol.units import MIB, format_size, printable
from gpud.core.gpus import bystanders
from gpud.core.state.model import Gpu, GpuProcess, Sample
from gpud.core.state.table import Table

GpuState = Literal["free", "leased", "shared", "busy", "stuck", "drained", "faulty", "reserved"]
# Those that have a remedy of their own, which `gpud check` gives.
StatusCause = Literal["fabric", "mig", "old-mig-layout", "compute-mode", "unlisted-process"]

# How far memory may stay above its level at the grant, once a job has left. The driver's own use drifts.
LEFTOVER_SLACK = 512 * MIB
# With no baseline, only a large share is evidence of a process that the driver does not list. Desktops
# have been seen to hold over a tenth of a card beyond the sum of their processes.
HIDDEN_SHARE = 0.25
MPS_SERVER = ("nvidia-cuda-mps-server",)


@dataclass(frozen=True)
class Status:
    state: GpuState
    reason: str | None = None
    cause: StatusCause | None = None


def unexplained_memory(sample: Sample) -> int | None:
    """Memory in use beyond what the listed processes account for, where that says anything."""
    sizes = [process.memory for process in sample.processes or ()]
    if sample.memory_used is None or sample.memory_lingers or None in sizes:
        return None
    return max(0, sample.memory_used - sum(filter(None, sizes)))


def describe(processes: list[GpuProcess]) -> str:
    """Name the first of `processes`. Memory is left out: a reason should not change with every reading."""
    first, more = processes[0], len(processes) - 1
    program = " by ".join(filter(None, (printable(first.name or ""), first.user)))
    who = f"{program}, pid {first.pid}" if program else f"pid {first.pid}"
    if first.container:
        who += f" in container {first.container}"
    return f"{who} and {more} more" if more else who


def computing(table: Table, uuid: str) -> list[GpuProcess]:
    """The processes that count as use of this GPU."""
    return [
        process
        for process in table.processes_on(uuid)
        if process.compute and (uuid, process.pid) not in table.bystanders
    ]


def _left_by_jobs(table: Table, uuid: str) -> list[GpuProcess]:
    """The processes that have outlived their job, among them those that only draw."""
    return [
        process
        for process in table.processes_on(uuid)
        if table.from_job.get((uuid, process.pid)) and not table.job_of(process, uuid)
    ]


def _holding_the_only_context(table: Table, sample: Sample, uuid: str) -> list[GpuProcess]:
    """In Exclusive_Process mode even a bystander keeps a job out. An MPS server does not: jobs go through it."""
    if sample.compute_mode != "exclusive":
        return []
    return [
        process
        for process in table.processes_on(uuid)
        if process.compute and not bystanders.is_one_of(process, MPS_SERVER)
    ]


def _is_leased_under_another_layout(table: Table, gpu: Gpu) -> bool:
    """An admin can change the MIG layout under a lease that is not using its GPU at that moment."""
    if gpu.parent and table.claimants(gpu.parent):
        return True
    whole = gpu.parent or gpu.uuid
    # The driver does not say which new slices lie where a vanished one did, so all of that GPU waits.
    vanished = table.state.gpus.keys() - table.samples.keys()
    return any(table.state.gpus[uuid].parent == whole and table.claimants(uuid) for uuid in vanished)


def memory_by_job(table: Table, uuid: str) -> dict[int, int]:
    used: dict[int, int] = {}
    for process in table.processes_on(uuid):
        if process.memory and (job := table.job_of(process, uuid)):
            used[job.id] = used.get(job.id, 0) + process.memory
    return used


def awaits_reading(table: Table, uuid: str) -> bool:
    """Whether a job has left this GPU since the last reading began."""
    vacancy = table.state.vacancies.get(uuid)
    return vacancy is not None and table.read_after <= vacancy.after


def leftover(table: Table, uuid: str) -> str | None:
    """What shows that the last holder has not left this vacancy, or None if it has."""
    vacancy, sample = table.state.vacancies[uuid], table.samples.get(uuid)
    if sample is None or sample.fault or awaits_reading(table, uuid):
        return f"not read since job {mentions.job(vacancy.job)} left"
    if vacancy.shared:
        return None  # whatever is still there makes it busy, and counts against its room
    if processes := computing(table, uuid) or _left_by_jobs(table, uuid):
        return f"{describe(processes)}, still there after job {mentions.job(vacancy.job)}"
    memory = unexplained_memory(sample)
    if memory is not None and vacancy.baseline is not None and memory > vacancy.baseline + LEFTOVER_SLACK:
        return f"{format_size(memory - vacancy.baseline)} not given back after job {mentions.job(vacancy.job)}"
    return None


def status_apart_from_leases(table: Table, gpu: Gpu) -> Status:
    """What the GPU's status would be if it were neither leased nor offered."""
    drained = table.state.out_of_service.drain_of(gpu)
    if fault := table.state.out_of_service.faults.get(gpu.parent or gpu.uuid):
        return Status("faulty", fault)
    if table.problem:
        return Status("drained", drained) if drained else Status("faulty", table.problem)
    sample = table.samples.get(gpu.uuid)
    if sample is None:
        return Status("faulty", "the driver no longer lists it")
    if sample.fault:
        return Status("faulty", sample.fault)
    if drained:
        return Status("drained", drained)
    if sample.fabric_problem and table.policy.wait_for_fabric:
        return Status("faulty", sample.fabric_problem, "fabric")
    if sample.mig:
        return Status("drained", "MIG is on, so only its slices are leased", "mig")
    if sample.compute_mode == "prohibited":
        return Status("drained", "its compute mode is Prohibited", "compute-mode")
    if _is_leased_under_another_layout(table, gpu):
        return Status("drained", "it is still leased under an earlier MIG layout", "old-mig-layout")
    if gpu.uuid in table.state.vacancies and (why := leftover(table, gpu.uuid)):
        return Status("stuck", why)
    if processes := computing(table, gpu.uuid):
        return Status("busy", f"{describe(processes)}, no lease")
    if processes := _holding_the_only_context(table, sample, gpu.uuid):
        return Status("busy", f"{describe(processes)}, and its compute mode is Exclusive_Process", "compute-mode")
    memory = unexplained_memory(sample)
    if memory and gpu.memory_total and memory > HIDDEN_SHARE * gpu.memory_total:
        return Status("busy", "its memory is in use by a process that the driver does not list", "unlisted-process")
    if sample.processes is None:
        return Status("free", "its driver does not list processes")
    return Status("free")


def status_of(table: Table, gpu: Gpu) -> Status:
    beneath, jobs = status_apart_from_leases(table, gpu), table.claimants(gpu.uuid)
    has_own_fault = beneath.state == "faulty" and beneath.reason != table.problem
    if has_own_fault or not jobs:
        return beneath
    state: GpuState = "shared" if jobs[0].spec.demand.share else "leased"
    if drain := table.state.out_of_service.drain_of(gpu):
        return Status(state, f"drained {drain}")
    return Status(state, None if jobs[0].lease else "starting")


def trouble_of(table: Table, gpu: Gpu) -> Status | None:
    """What is wrong with it that no job's end will mend."""
    found = status_apart_from_leases(table, gpu)
    if found.state == "free":
        return None
    if found.state == "busy" and table.state.holders(gpu.uuid):
        has_strangers = not all(table.job_of(process, gpu.uuid) for process in computing(table, gpu.uuid))
        return found if has_strangers and gpu.uuid not in table.state.owners else None
    return found


def is_emptying(table: Table, uuid: str, trouble: Status) -> bool:
    """Whether it is stuck, but not yet for longer than the driver may take to clean up."""
    _, report_due = table.troubles.get(uuid, (None, 0))
    return trouble.state == "stuck" and (report_due is not None or awaits_reading(table, uuid))
