"""Which GPUs the bookings keep from a job that would start now.

- A booking that is active keeps its GPUs from everyone but its owner. One that is lent keeps them from nobody.
- Before that, a job may have them if its limit and grace period end in time, or if it is preemptible and has time
  to make way.
- A job with no limit is kept from them only within the `horizon`, or a distant booking would idle the machine.
- A suspended job goes on as if it started now, with the time that it has left. If gpud could suspend it again, it only
  needs the time to go there and back.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

from gpud.core.bookings import phases
from gpud.core.jobs.time_limits import longest_stay, save_seconds, time_run
from gpud.core.state.booking import Booking
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility

MARGIN = 1.0  # seconds, for a job to start after its offer, and to die after its SIGKILL
NO_GPUS: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _OfOthers:
    """The bookings that are not one user's own, the earliest first."""

    bookings: list[Booking]
    gpus_of_first: list[frozenset[str]]  # the GPUs of the first so many of them, from none to all


class Calendar:
    def __init__(self, table: Table, now: Now, margin: float = MARGIN) -> None:
        self._table, self._policy, self._now, self._margin = table, table.policy, now, margin
        self.bookings = phases.in_force(table, now)
        self._covered = {booking.id: phases.covered(table, booking) for booking in self.bookings}
        self._owners = {booking.uid for booking in self.bookings}
        self._of_others: dict[int | None, _OfOthers] = {}
        self._own: dict[int | None, frozenset[str]] = {}
        self._granted: dict[int | None, frozenset[str]] = {}
        for booking in self.bookings:
            if booking.is_under_way(now.wall):
                self._own[booking.uid] = self._own.get(booking.uid, NO_GPUS).union(booking.uuids)
                if booking.by_admin:
                    self._granted[booking.uid] = self._granted.get(booking.uid, NO_GPUS).union(booking.uuids)

    def own_gpus(self, uid: int) -> frozenset[str]:
        """Those that are booked for a user now."""
        return self._own.get(uid, NO_GPUS)

    def granted_gpus(self, uid: int) -> frozenset[str]:
        """Those of them that an admin booked. They count towards no limit."""
        return self._granted.get(uid, NO_GPUS)

    def barred_gpus(self, job: Job) -> frozenset[str]:
        if not self.bookings:
            return NO_GPUS
        others, barring = self._barring(job)
        return others.gpus_of_first[barring]

    def bookings_against(self, job: Job) -> dict[str, Booking]:
        """For each GPU that is barred to it, the first booking that does so."""
        others, barring = self._barring(job)
        return {uuid: booking for booking in reversed(others.bookings[:barring]) for uuid in self._covered[booking.id]}

    def next_bar(self, job: Job) -> float:
        """When one more booking will bar it, on the wall clock."""
        others, barring = self._barring(job)
        return others.bookings[barring].begins - self._lead(job) if barring < len(others.bookings) else math.inf

    def longest_time(self, job: Job, booking: Booking) -> float:
        """The longest --time with which the job would be gone before the booking."""
        return booking.begins - self._now.wall - self._policy.grace_for(job.spec.demand) - self._margin

    def _lead(self, job: Job) -> float:
        """For how long before a booking's start it bars the job."""
        moves = 2 * save_seconds(job.suspension.memory) if job.suspension else 0
        if job.spec.demand.preemptible or (job.suspension and eligibility.could_be_again(self._table, job)):
            return moves + self._policy.grace_for(job.spec.demand) + self._margin
        stay = longest_stay(self._policy, job.spec)
        if job.suspension:
            stay += moves - time_run(job, self._now)
        return self._policy.bookings.horizon if stay == math.inf else stay + self._margin

    def _barring(self, job: Job) -> tuple[_OfOthers, int]:
        """Other people's bookings, and how many of the first bar the job."""
        owner = job.spec.uid if job.spec.uid in self._owners else None
        if owner not in self._of_others:
            bookings = [booking for booking in self.bookings if booking.is_maintenance or booking.uid != owner]
            gpus = [NO_GPUS]
            for booking in bookings:
                gpus.append(gpus[-1] | self._covered[booking.id])
            self._of_others[owner] = _OfOthers(bookings, gpus)
        others, lead, wall = self._of_others[owner], self._lead(job), self._now.wall
        return others, bisect_left(others.bookings, True, key=lambda booking: wall < booking.begins - lead)
