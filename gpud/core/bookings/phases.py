"""Where a booking stands at a moment, and which GPUs it covers."""

import math
from typing import Literal

from gpuctl.protocol import mentions
from gpud.core.gpus.matching import suits
from gpud.core.state.booking import Booking
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table

Phase = Literal["upcoming", "active", "lent", "ended", "cancelled"]


def phase_of(table: Table, booking: Booking, now: Now) -> Phase:
    """A booking that nobody has come for is lent, until its owner has a job for it."""
    if booking.cancelled:
        return "cancelled"
    if booking.is_over(now.wall):
        return "ended"
    if now.wall < booking.begins:
        return "upcoming"
    if now.wall >= lent_at(table, booking) and not is_wanted(table, booking):
        return "lent"
    return "active"


def lent_at(table: Table, booking: Booking) -> float:
    no_show = table.policy.bookings.no_show
    if booking.is_maintenance or booking.unused_since is None or no_show is None:
        return math.inf
    return booking.unused_since + no_show


def not_over(table: Table, now: Now) -> list[Booking]:
    return _earliest_first([booking for booking in table.state.bookings.values() if not booking.is_over(now.wall)])


def past(table: Table, now: Now) -> list[Booking]:
    """Those that took place and are over."""
    bookings = [each for each in table.state.bookings.values() if each.is_over(now.wall) and not _was_called_off(each)]
    return _earliest_first(bookings)


def _earliest_first(bookings: list[Booking]) -> list[Booking]:
    return sorted(bookings, key=lambda booking: (booking.begins, booking.id))


def _was_called_off(booking: Booking) -> bool:
    """Whether it was cancelled before it began."""
    return booking.cancelled and "active" not in booking.told and "lent" not in booking.told


def in_force(table: Table, now: Now) -> list[Booking]:
    """Those that are neither over nor lent."""
    return [booking for booking in not_over(table, now) if phase_of(table, booking, now) != "lent"]


def covered(table: Table, booking: Booking) -> frozenset[str]:
    """The UUIDs of its GPUs, with their MIG slices."""
    gpus = table.state.gpus
    if not booking.demand.gpus:
        return frozenset(gpus)
    slices = [gpu.uuid for gpu in gpus.values() if gpu.parent and gpu.parent in booking.uuids]
    return frozenset([*booking.uuids, *slices])


def owners_jobs(table: Table, booking: Booking) -> list[Job]:
    """Those that are on its GPUs, or have been offered one."""
    jobs = (job for uuid in booking.uuids for job in table.claimants(uuid))
    return list({job.id: job for job in jobs if job.spec.uid == booking.uid}.values())


def is_wanted(table: Table, booking: Booking) -> bool:
    """Whether its owner has a job on it, or one in line that could use it."""
    if booking.uid is None:
        return False
    gpus = [table.state.gpus[uuid] for uuid in booking.uuids if uuid in table.state.gpus]
    for job in table.state.queue.firsts_of(booking.uid):
        if job.spec.demand.gpus and any(suits(gpu, job.spec.demand) for gpu in gpus):
            return True
    return bool(owners_jobs(table, booking))


def end_of(booking: Booking) -> str:
    """For a sentence, after "until"."""
    return "further notice" if booking.ends is None else mentions.time(booking.ends)


def period(booking: Booking) -> str:
    return f"from {mentions.time(booking.begins)} until {end_of(booking)}"
