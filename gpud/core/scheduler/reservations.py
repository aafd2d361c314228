"""Reservations: GPUs and host resources that one plan keeps for a job which cannot start yet.

Four kinds of job get one: the protected job (overtaking.py), one that an admin gave a priority, one that preemptible
jobs are making way for (preemption.py), and one that waits only for its --window to pass. Another job may still use
what is reserved for the first two, if it is preemptible or its time limit shows that it will be gone by then.
Each plan works its reservations out anew, and none is stored. What `gpuctl reserve` makes is a booking.
"""

import math
from collections import Counter
from dataclasses import dataclass

from gpud.core.gpus.matching import suits
from gpud.core.gpus.status import computing
from gpud.core.jobs.time_limits import latest_end
from gpud.core.scheduler import openings, short_lane
from gpud.core.scheduler.bars import Bars
from gpud.core.scheduler.capacity import Capacity, without_window
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table


@dataclass(frozen=True)
class Reservation:
    job: Job
    uuids: frozenset[str]
    spare: Counter[str]  # the host resources that others may still take
    until: float = math.inf  # uptime; a job that is sure to be gone by then may use all of it


class Reservations:
    def __init__(self, table: Table, capacity: Capacity, bars: Bars, now: Now) -> None:
        self._table, self._capacity, self._bars, self._now = table, capacity, bars, now
        self._firm: list[Reservation] = []
        self._firm_gpus: frozenset[str] = frozenset()
        self._lendable: list[Reservation] = []
        self._for_long_jobs: set[str] = set()

    def _is_exempt(self, job: Job) -> bool:
        """Reservations do not apply to a script that already holds GPUs: that could deadlock."""
        return bool(job.spec.inside) and any(id in self._table.state.leased for id in job.spec.inside)

    def _not_lent_to(self, job: Job) -> list[Reservation]:
        if not self._lendable or job.spec.demand.preemptible:
            return []
        ends_by = latest_end(self._table, job, self._now.uptime)
        found = []
        for reservation in self._lendable:
            if reservation.until < math.inf:
                may_borrow = ends_by <= reservation.until
            else:
                # The wait is for jobs with no limit, which a short job adds little to.
                may_borrow = short_lane.is_short(self._table.policy, job)
            if not may_borrow:
                found.append(reservation)
        return found

    def _against(self, job: Job) -> list[Reservation]:
        if self._is_exempt(job):
            return []
        return [reservation for reservation in self._not_lent_to(job) + self._firm if reservation.job is not job]

    def reserved_gpus(self, job: Job) -> frozenset[str]:
        """Those that are kept from a job which has no reservation itself. Its owner's booked GPUs never are."""
        if self._is_exempt(job):
            return frozenset()
        uuids = self._firm_gpus
        for reservation in self._not_lent_to(job):
            uuids = uuids | reservation.uuids
        own = self._bars.calendar.own_gpus(job.spec.uid)
        return uuids - own if own else uuids

    def reserved_for(self, job: Job) -> dict[str, Job]:
        """The GPUs that are kept from any job, each with the job that it is reserved for."""
        own = self._bars.calendar.own_gpus(job.spec.uid)
        return {uuid: reservation.job for reservation in self._against(job) for uuid in reservation.uuids - own}

    def lane(self, job: Job) -> frozenset[str]:
        """A GPU that is kept for a long job cannot be the lane, unless this job could otherwise borrow it."""
        kept = self._for_long_jobs & self.reserved_gpus(job) if self._for_long_jobs else ()
        return self._bars.lane(job, self._capacity, kept)

    def barred_gpus(self, job: Job) -> frozenset[str]:
        """For whatever reason."""
        return self._barred_but_for_loans(job) | self._bars.loans.barred_gpus(job)

    def barred_to_a_turn(self, job: Job) -> frozenset[str]:
        """Those on which no running job is suspended for it."""
        loans = self._bars.loans
        return self._barred_but_for_loans(job) | (loans.barred_gpus(job) - loans.shared_with(job))

    def _barred_but_for_loans(self, job: Job) -> frozenset[str]:
        return self.reserved_gpus(job) | self._bars.calendar.barred_gpus(job) | self.lane(job)

    def barred_resources(self, job: Job) -> dict[str, Job]:
        """The host resources that it may not have, each with the job that it is reserved for."""
        barred = {}
        for name, amount in job.spec.demand.needs.items():
            for reservation in self._against(job):
                if amount > reservation.spare[name]:
                    barred[name] = reservation.job
        return barred

    def _new(self, job: Job, uuids: list[str], then: Capacity, until: float = math.inf) -> Reservation:
        self._bars.watch(job)
        if short_lane.is_long(self._table.policy, job):
            self._for_long_jobs.update(uuids)
        spare = then.left.copy()
        spare.subtract(job.spec.demand.needs)
        return Reservation(job, frozenset(uuids), spare, until)

    def _add_firm(self, reservation: Reservation) -> None:
        self._firm.append(reservation)
        self._firm_gpus |= reservation.uuids

    def is_about_to_be_taken(self, uuid: str) -> bool:
        """Whether it is kept for a job that only waits for others to make way, or for its --window."""
        return uuid in self._firm_gpus

    def is_about_to_start(self, job: Job) -> bool:
        return any(reservation.job is job for reservation in self._firm)

    def has_one(self, job: Job) -> bool:
        """Whether what comes free is kept for it."""
        return any(reservation.job is job for reservation in self._lendable)

    def reserve_what_comes_free(self, job: Job) -> None:
        capacity, demand = self._capacity, without_window(job.spec.demand)
        ends = {}
        for id, (other, _) in capacity.jobs.items():
            can_make_way = other.spec.demand.preemptible
            ends[id] = self._now.uptime if can_make_way else latest_end(self._table, other, self._now.uptime)
        opening = openings.opening(capacity, demand, ends, lambda then: self._bars.lasting(job, then))
        if opening is None or opening.at == math.inf:
            uuids = [gpu.uuid for gpu in capacity.usable(demand, self._bars.lasting(job, capacity))][: demand.gpus]
            if len(uuids) < demand.gpus:
                # Any of them may be the next to come free.
                booked = self._bars.calendar.barred_gpus(job)
                uuids = [gpu.uuid for gpu in capacity.gpus if suits(gpu, demand) and gpu.uuid not in booked]
            self._lendable.append(self._new(job, uuids, capacity))
            return
        then = capacity.without(capacity.jobs[id][0] for id, end in ends.items() if end <= opening.at)
        # GPUs that are in use until then are reserved first, which leaves any free ones that it can spare to others.
        usable = then.usable(demand, self._bars.lasting(job, then))
        uuids = sorted((gpu.uuid for gpu in usable), key=lambda uuid: not capacity.on[uuid])
        self._lendable.append(self._new(job, uuids[: demand.gpus], then, opening.at))

    def reserve_while_window_passes(self, job: Job, barred: frozenset[str]) -> bool:
        """Whether it waits only for its --window to pass on GPUs that are empty. Those must stay so."""
        capacity, demand = self._capacity, job.spec.demand
        if not demand.window or demand.preemptible or capacity.short_of(demand):
            return False
        usable = capacity.usable(without_window(demand), barred)
        empty = [gpu.uuid for gpu in usable if not (capacity.on[gpu.uuid] or computing(self._table, gpu.uuid))]
        if len(empty) < demand.gpus:
            return False
        self._add_firm(self._new(job, empty[: demand.gpus], capacity))
        return True

    def reserve_after(self, job: Job, leaving: list[Job], barred: frozenset[str]) -> None:
        """Reserve what `job` will get when these have gone."""
        then, demand = self._capacity.without(leaving), without_window(job.spec.demand)
        self._add_firm(self._new(job, list(then.choose(demand, barred, demand.gpus)), then))
