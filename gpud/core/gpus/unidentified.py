"""A GPU that was lost before gpud ever read it has no UUID, so gpud makes one up from its index.

People can drain that GPU, book it or wait for it. When it answers, all of those pass to its real UUID.
"""

from dataclasses import replace

from gpud.core.state import lifecycle
from gpud.core.state.booking import Booking
from gpud.core.state.model import Demand, Gpu, Now
from gpud.core.state.records import Booked, Identified, Record, Updated
from gpud.core.state.table import Table


def made_up_gpu(index: int) -> Gpu:
    return Gpu(f"unknown-{index}", index, "unknown GPU")


def pass_on(table: Table, listed: dict[str, Gpu], now: Now) -> list[Record]:
    """What follows when `listed` takes the place of the table's GPUs.

    Only a GPU that is new can be the lost one. A known GPU gets its index when the driver stops listing it.
    """
    real_uuids = {}
    for gpu in listed.values():
        made_up = made_up_gpu(gpu.index).uuid
        if gpu.uuid not in table.state.gpus and made_up not in listed and not gpu.parent:
            real_uuids[made_up] = gpu.uuid
    return _drains(table, real_uuids, now) + _bookings(table, real_uuids, now) + _waiting_jobs(table, real_uuids, now)


def _drains(table: Table, real_uuids: dict[str, str], now: Now) -> list[Record]:
    service = table.state.out_of_service
    named = {*service.drains, *service.exempt}
    return [Identified(now.wall, made_up, uuid) for made_up, uuid in real_uuids.items() if made_up in named]


def _bookings(table: Table, real_uuids: dict[str, str], now: Now) -> list[Record]:
    """A booking by count or type moves by itself."""
    records: list[Record] = []
    for booking in table.state.bookings.values():
        free = {made_up: uuid for made_up, uuid in real_uuids.items() if not _is_booked(table, uuid, booking)}
        if demand := _renamed(booking.demand, free):
            records.append(Booked(now.wall, replace(booking, demand=demand, uuids=demand.gpu_ids)))
    return records


def _is_booked(table: Table, uuid: str, wanted: Booking) -> bool:
    """A GPU may have been booked under its real UUID, and have been forgotten since."""
    others = (other for other in table.state.bookings.values() if not other.cancelled)
    return any(uuid in other.uuids and other.overlaps(wanted) for other in others)


def _waiting_jobs(table: Table, real_uuids: dict[str, str], now: Now) -> list[Record]:
    records: list[Record] = []
    for job in table.state.jobs.values():
        if lifecycle.is_waiting(job) and (demand := _renamed(job.spec.demand, real_uuids)):
            records.append(Updated(now.wall, job.id, "gpud", demand=demand))
    return records


def _renamed(demand: Demand, real_uuids: dict[str, str]) -> Demand | None:
    """None if it names none of them."""
    if real_uuids.keys().isdisjoint(demand.gpu_ids):
        return None
    return replace(demand, gpu_ids=tuple(real_uuids.get(uuid, uuid) for uuid in demand.gpu_ids))
