"""What may keep a booking from its GPUs. It is worked out afresh each time, so it is right after any clock step.

A booking suspends the jobs that it may, and ends no job that is not preemptible. So it is at risk from any other job
that may outlast its start, from a process in no job, and from a GPU that is out of service. Maintenance suspends no
job, since a reset or a reboot would lose it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from gpuctl.protocol import mentions
from gpud.core.bookings import phases
from gpud.core.bookings.calendar import MARGIN
from gpud.core.gpus.status import Status, computing, describe, is_emptying, trouble_of
from gpud.core.jobs.time_limits import latest_end, save_seconds
from gpud.core.state import lifecycle
from gpud.core.state.booking import Booking
from gpud.core.state.model import Gpu, Job, Now
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility
from gpud.core.suspension.budget import Budget

MAX_NAMED = 3


class Fitness(IntEnum):
    """How well a GPU would serve a booking, the best first."""

    SPOKEN_FOR = 0  # its jobs leave in time, or use the booking. Taking it leaves an empty GPU to others
    EMPTY = 1
    PREEMPTIBLE = 2  # its job would have to be ended now
    SUSPENDED = 3  # its job is suspended, or would have to be
    OWNERS = 4  # a job of the booking's owner will still be there
    LATE = 5  # a job's limit ends after the start. From here on, the booking is at risk
    ENDLESS = 6
    BROKEN = 7


@dataclass(frozen=True)
class Risk:
    key: str  # the same for as long as the risk is
    text: str
    job: Job | None = None
    is_passing: bool = False  # its job is making way


class Outlook:
    """What is on each GPU at one moment, and for how long."""

    def __init__(self, table: Table, now: Now) -> None:
        self._table, self._now = table, now
        self.gpus = {gpu.uuid: gpu for gpu in table.managed()}
        self._troubles = {uuid: found for uuid, gpu in self.gpus.items() if (found := _lasting_trouble(table, gpu))}
        self._jobs = {uuid: table.claimants(uuid) for uuid in table.state.gpus}
        self._suspended: defaultdict[str, list[Job]] = defaultdict(list)
        for job in table.state.suspended.values():
            if job.suspension and lifecycle.phase_of(job) == "suspended":
                self._suspended[job.suspension.gpu.uuid].append(job)

    @cached_property
    def _suspendable(self) -> dict[int, int]:
        """The GPU memory of each job that gpud could suspend now, or is suspending or resuming."""
        table, found = self._table, {}
        for job in table.state.leased.values():
            if job.suspension and lifecycle.is_running(job) and job.suspension.trouble is None:
                if job.suspension.step == "suspending" or eligibility.could_be_again(table, job):
                    found[job.id] = job.suspension.memory
            elif not Budget(table).why_not(job, self._now):
                found[job.id] = eligibility.memory_of(table, job)
        return found

    def suspends(self, booking: Booking, job: Job) -> bool:
        return not booking.is_maintenance and job.id in self._suspendable

    @cached_property
    def clashes(self) -> dict[int, Booking]:
        """For each booking that shares a GPU with another, that other.

        It takes a clock that is set back: a booking that seemed over returns, and its GPU has been given away.
        """
        found = {}
        holders: defaultdict[str, list[Booking]] = defaultdict(list)
        for booking in phases.not_over(self._table, self._now):
            for uuid in sorted(phases.covered(self._table, booking)):
                holders[uuid] = [earlier for earlier in holders[uuid] if earlier.until > booking.begins]
                for earlier in holders[uuid]:
                    if not (earlier.is_maintenance and booking.is_maintenance):
                        found[earlier.id], found[booking.id] = booking, earlier
                holders[uuid].append(booking)
        return found

    def end_of(self, job: Job) -> float:
        """The latest, on the wall clock."""
        return self._now.wall + (latest_end(self._table, job, self._now.uptime) - self._now.uptime)

    def _grace_of(self, job: Job) -> float:
        return job.lease.grace if job.lease else self._table.policy.grace_for(job.spec.demand)

    def _seconds_to_save(self, job: Job) -> float:
        """Those that are left, if its save is under way."""
        seconds = save_seconds(self._suspendable[job.id])
        if job.suspension and job.suspension.step == "suspending":
            seconds -= self._now.uptime - job.suspension.clock_stopped
        return max(0, seconds)

    def last_call(self, job: Job, booking: Booking) -> float:
        """When a job must be suspended, or told to go. A preemptible one is still ended in time if its save fails."""
        saving = save_seconds(self._suspendable[job.id]) if self.suspends(booking, job) else 0
        ending = self._grace_of(job) if job.spec.demand.preemptible else 0
        return booking.begins - (saving + ending + MARGIN)

    def fitness(self, booking: Booking, uuid: str) -> Fitness:
        trouble = self._troubles.get(uuid)
        if uuid not in self.gpus or (trouble and trouble.state in ("faulty", "drained")):
            return Fitness.BROKEN
        if trouble and not self._is_used_by_owner(booking, uuid):
            return Fitness.ENDLESS
        fitness = max((self._fitness_with(job, booking, uuid) for job in self._jobs[uuid]), default=Fitness.EMPTY)
        if trouble:
            fitness = max(fitness, Fitness.OWNERS)
        return max(fitness, Fitness.SUSPENDED) if self._suspended.get(uuid) else fitness

    def _is_used_by_owner(self, booking: Booking, uuid: str) -> bool:
        """Its owner can end such processes, which is better than moving to a GPU that another's job is on."""
        if booking.is_maintenance or uuid not in booking.uuids or self._now.wall < booking.begins:
            return False
        return {process.uid for process in computing(self._table, uuid)} == {booking.uid}

    def _fitness_with(self, job: Job, booking: Booking, uuid: str) -> Fitness:
        is_own, has_begun = job.spec.uid == booking.uid, self._now.wall >= booking.begins
        end = self.end_of(job)
        if not has_begun and end <= booking.begins:
            return Fitness.SPOKEN_FOR
        # Until it must act, a booking leaves the empty GPUs alone. It could otherwise take each one that a waiter has
        # had a job preempted for, without end.
        must_act = has_begun if is_own else self._now.wall >= self.last_call(job, booking)
        if job.spec.demand.preemptible and not must_act:
            return Fitness.SPOKEN_FOR
        if is_own:
            return Fitness.SPOKEN_FOR if has_begun and uuid in booking.uuids else Fitness.OWNERS
        if job.spec.demand.preemptible:
            return Fitness.PREEMPTIBLE
        if self.suspends(booking, job):
            return Fitness.SUSPENDED
        return Fitness.LATE if end < math.inf else Fitness.ENDLESS

    def jobs_in_the_way(self, booking: Booking) -> list[Job]:
        """Other people's jobs on its GPUs whose limits do not end before its start."""
        jobs, has_begun = {}, self._now.wall >= booking.begins
        for uuid in sorted(phases.covered(self._table, booking)):
            for job in self._jobs.get(uuid, ()):
                if job.spec.uid != booking.uid and (has_begun or self.end_of(job) > booking.begins):
                    jobs[job.id] = job
        return list(jobs.values())

    def risks(self, booking: Booking) -> list[Risk]:
        if phases.phase_of(self._table, booking, self._now) not in ("upcoming", "active"):
            return []
        found = []
        for job in self.jobs_in_the_way(booking):
            if self.will_make_way(job, booking):
                continue
            if job.spec.demand.preemptible or self.suspends(booking, job):
                found.append(Risk(f"job {job.id}", f"{job.label} is still making way", job, is_passing=True))
            else:
                found.append(Risk(f"job {job.id}", self._why_it_may_stay(job), job))
        for uuid in sorted(phases.covered(self._table, booking)):
            if text := self._trouble_for(booking, uuid):
                found.append(Risk(uuid, text))
            if booking.is_maintenance:
                for job in self._suspended.get(uuid, ()):
                    found.append(Risk(f"job {job.id}", f"{job.label} is suspended, and a reset would lose it", job))
        if other := self.clashes.get(booking.id):
            found.append(Risk(other.name, f"the clock was set back, and it now shares a GPU with {other.label}"))
        return found

    def will_make_way(self, job: Job, booking: Booking) -> bool:
        if self.suspends(booking, job):
            return self._now.wall + self._seconds_to_save(job) < booking.begins
        return job.spec.demand.preemptible and self._now.wall + self._grace_of(job) <= booking.begins

    def _why_it_may_stay(self, job: Job) -> str:
        if not job.spec.is_contained:
            return f"{job.label} is a script's lease, which gpud cannot end"
        if (end := self.end_of(job)) < math.inf:
            return f"{job.label} may run until {mentions.time(end)}"
        return f"{job.label} has no time limit"

    def _trouble_for(self, booking: Booking, uuid: str) -> str | None:
        """Maintenance minds only processes."""
        trouble = self._troubles.get(uuid)
        if booking.is_maintenance and not (trouble and trouble.state in ("busy", "stuck")):
            return None
        if uuid not in self.gpus:
            return "gpud no longer manages one of its GPUs"
        return f"GPU {self.gpus[uuid].label} is {trouble.state} ({trouble.reason})" if trouble else None


def _lasting_trouble(table: Table, gpu: Gpu) -> Status | None:
    """A stranger counts even while a job is on the GPU, or is being cleaned up after."""
    trouble = trouble_of(table, gpu)
    if trouble and not is_emptying(table, gpu.uuid, trouble):
        return trouble
    processes = []
    for process in computing(table, gpu.uuid):
        is_leaving = not process.lineage or (trouble and table.from_job.get((gpu.uuid, process.pid)))
        if not (is_leaving or table.job_of(process, gpu.uuid)):
            processes.append(process)
    return Status("busy", f"{describe(processes)}, no lease") if processes else None


def in_words(risks: list[Risk]) -> str:
    texts = [risk.text for risk in risks[:MAX_NAMED]]
    if more := len(risks) - len(texts):
        texts.append(f"{more} more")
    return "; ".join(texts)
