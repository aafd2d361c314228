"""The GPUs that a job may not have even if they are empty: booked, reserved or lent ones, and the short lane."""

import math
from collections.abc import Collection, Hashable

from gpud.core.bookings.calendar import Calendar
from gpud.core.scheduler import short_lane
from gpud.core.scheduler.capacity import Capacity, shape_of, without_window
from gpud.core.scheduler.loans import Loans
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table


class Bars:
    def __init__(self, table: Table, capacity: Capacity, now: Now) -> None:
        self._policy, self._capacity, self._emptied = table.policy, capacity, capacity.emptied()
        self.calendar = Calendar(table, now)
        self.loans = Loans(table, self.calendar, now)
        self.next_change = math.inf  # when a booking comes near enough to bar a job that the plan rests on
        self._prospects: dict[Hashable, bool] = {}

    def kind_of(self, job: Job) -> Hashable:
        """Jobs of one kind fit in the same room, and have the same bars but for reservations."""
        spec = job.spec
        bars = self.calendar.barred_gpus(job), self.loans.barred_gpus(job), short_lane.is_long(self._policy, job)
        return shape_of(spec.demand), spec.uid, bars

    def lane(self, job: Job, capacity: Capacity, reserved: Collection[str] = ()) -> frozenset[str]:
        """`reserved` are the GPUs that are kept for long jobs."""
        if not self._policy.short.gpus:
            return frozenset()
        booked = self.calendar.barred_gpus(job) | self.calendar.own_gpus(job.spec.uid)
        return short_lane.barred_gpus(self._policy, capacity, job, booked.union(reserved))

    def lasting(self, job: Job, capacity: Capacity) -> frozenset[str]:
        """Those that no reservation has a part in."""
        return self.calendar.barred_gpus(job) | self.lane(job, capacity) | self.loans.barred_gpus(job)

    def watch(self, job: Job) -> None:
        """The plan keeps something for this job, and must be made anew when a booking bars it."""
        self.next_change = min(self.next_change, self.calendar.next_bar(job))

    def fits_in_the_end(self, job: Job) -> bool:
        """Whether only other jobs are in its way. Nothing is kept for a job that must wait for a booking to pass."""
        if job.spec.inside:
            # The jobs that it was asked for from will not end before it has.
            others = (other for other, _ in self._capacity.jobs.values() if other.id not in job.spec.inside)
            fits = self._fits_in(job, self._capacity.without(others))
        else:
            kind = self.kind_of(job)
            if kind not in self._prospects:
                self._prospects[kind] = self._fits_in(job, self._emptied)
            fits = self._prospects[kind]
        if fits:
            self.watch(job)
        return fits

    def _fits_in(self, job: Job, then: Capacity) -> bool:
        barred = self.calendar.barred_gpus(job) | self.lane(job, then) | self.loans.barred_for_long(job)
        return then.fits(without_window(job.spec.demand), barred)
