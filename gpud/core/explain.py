"""Says why each waiter waits. Worked out when asked for, and never stored."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuctl.units import format_size
from gpud.core.admission import suits
from gpud.core.conditions import Condition, awaits_reading, condition
from gpud.core.model import Gpu, Job
from gpud.core.schedule import Turn, has_room, turns
from gpud.core.table import Table

MAX_OBSTACLES = 4
STARTING = "about to start"


@dataclass(frozen=True)
class Wait:
    job: Job
    place: int | None  # None while it is not in line
    reason: str


def waits(table: Table, only: set[int]) -> Iterator[Wait]:
    """The place and reason of each queued job in `only`."""
    yield from (Wait(job, None, _why_parked(table, job)) for id in only if (job := table.state.parked.get(id)))
    conditions = {gpu: condition(table, gpu) for gpu in table.managed()}
    left = sum(id in table.state.queue for id in only)
    for place, turn in enumerate(turns(table), start=1):
        if not left:
            return
        if turn.job.id in only:
            left -= 1
            yield Wait(turn.job, place, _reason(table, turn, conditions))


def _why_parked(table: Table, job: Job) -> str:
    if job.held:
        return f"it is held; `gpuctl update {job.ref} --unhold` lets it go"
    if job.awaits:
        return "it waits for job " + ", ".join(_some([table.state.jobs[id].ref for id in job.awaits]))
    return job.reason or ""


def _reason(table: Table, turn: Turn, conditions: dict[Gpu, Condition]) -> str:
    job, demand = turn.job, turn.job.spec.demand
    if job.id in table.absent:
        return "its gpuctl is stopped, so others go first until it resumes"
    if table.paused:
        return f"grants are paused: {table.paused}"
    if job.id in table.offers or turn.starts:
        return STARTING
    if (suitable := sum(suits(gpu, demand) for gpu in conditions)) < demand.gpus:
        return f"it cannot start unless an admin adds GPUs: those that suit it are down to {suitable}"

    holders: dict[str, None] = {}
    others = []
    for gpu, current in conditions.items():
        if not suits(gpu, demand) or gpu in turn.free:
            continue
        if current.state == "leased" and (holder := table.state.owners.get(gpu.uuid) or table.offered(gpu.uuid)):
            holders[holder.label + " (its own script)" * (holder.id in job.spec.inside)] = None
        elif awaits_reading(table, gpu.uuid):
            others.append(f"GPU {gpu.index} is being handed on")
        elif current.state != "free":
            others.append(f"GPU {gpu.index} is {current.state} ({current.reason})")
        elif not has_room(table, gpu, demand):
            others.append(f"GPU {gpu.index} has under {format_size(demand.gpu_mem or 0)} free")
        else:
            others.append(f"GPU {gpu.index} is kept for {turn.kept[gpu.uuid].label}")

    parts = [f"{len(turn.free)} of {demand.gpus} free"]
    if holders:
        parts.append("held by " + ", ".join(_some(list(holders))))
    return "; ".join(parts + _some(others))


def _some(items: list[str]) -> list[str]:
    more = len(items) - MAX_OBSTACLES
    return items[:MAX_OBSTACLES] + ([f"{more} more"] if more > 0 else [])
