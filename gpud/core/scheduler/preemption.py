"""Preemption: a job that asked for --preemptible makes way for any that did not.

As few are ended as will let the waiter start, and those that have run least go first. Each gets its grace period.
A submitted one is then queued again (jobs/endings.py). One that can be suspended for the waiter is suspended instead.
"""

import math
from functools import cached_property

from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.scheduler import loans, openings
from gpud.core.scheduler.capacity import Capacity, without_window
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Record
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget


class Victims:
    """The preemptible jobs that one pass chooses. Any that are leaving or chosen already are counted on first."""

    def __init__(self, table: Table, capacity: Capacity) -> None:
        self._table, self._capacity = table, capacity
        self.waiters: dict[int, Job] = {}  # for each job that must go, the waiter that needs its place
        self._ranks: dict[int, float] = {}
        self._of_use: dict[frozenset[str], list[int]] = {}
        leased = table.state.leased.values()
        self.any_is_preemptible = any(job.spec.demand.preemptible for job in leased)
        self.are_possible = self.any_is_preemptible or any(map(lifecycle.is_moving, table.state.suspended.values()))
        if not self.are_possible:
            return
        for job in leased:
            if lifecycle.is_suspended(job):
                continue  # it keeps its host resources: ending it now would give it no chance to save
            if table.is_leaving(job):
                self._ranks[job.id] = -math.inf
            elif job.spec.demand.preemptible:
                self._ranks[job.id] = -job.open_since

    @cached_property
    def _at_best(self) -> Capacity:
        """The room if all of them went."""
        return self._capacity.without(self._capacity.jobs[id][0] for id in self._ranks)

    def _with_a_gpu_outside(self, barred: frozenset[str]) -> list[int]:
        if barred not in self._of_use:
            self._of_use[barred] = [id for id in self._ranks if not barred.issuperset(self._capacity.jobs[id][1])]
        return self._of_use[barred]

    def needed_for(self, waiter: Job, barred: frozenset[str]) -> list[Job] | None:
        """The jobs whose end would let `waiter` start, or None if preempting would not be enough."""
        if waiter.spec.demand.preemptible or not self.are_possible:
            return None
        demand = without_window(waiter.spec.demand)
        ids = list(self._ranks) if demand.needs else self._with_a_gpu_outside(barred)
        if self._capacity.short_of(demand):
            ids = [id for id in ids if not self._capacity.jobs[id][0].suspension]  # those will free only a GPU
        if not (ids and self._at_best.fits(demand, barred)):
            return None
        return openings.fewest_to_leave(self._capacity, demand, {id: self._ranks[id] for id in ids}, barred)

    def choose(self, leaving: list[Job], waiter: Job) -> None:
        for job in leaving:
            self._ranks[job.id] = -math.inf
            if not self._table.is_leaving(job):
                self.waiters.setdefault(job.id, waiter)


def preempt(table: Table, capacity: Capacity, job: Job, waiter: Job, budget: Budget, now: Now) -> list[Record]:
    if job.suspension and job.suspension.trouble is None:
        return []  # it is being resumed, and makes way when that is done
    reason = f"it is preemptible, and made way for {waiter.label}"
    if eligibility.has_consent(table.policy, job.spec):
        why = _why_not_suspended(table, capacity, job, waiter, budget, now)
        if why is None:
            budget.take(eligibility.memory_of(table, job))
            return [steps.begin(table, job, "preemption", reason, now, hands_on=True)]
        reason += f"; it was not suspended, since {why}"
    return endings.cut_short(table, job, Verdict("cancelled", "preemption", reason), now)


def lacks_only_gpus(capacity: Capacity, waiter: Job, saved: int) -> bool:
    """A suspended job keeps its host resources, and takes `saved` more RAM."""
    demand = waiter.spec.demand
    return not capacity.short_of(demand) and not (demand.ram and demand.ram + saved > capacity.left["--ram"])


def _why_not_suspended(table: Table, capacity: Capacity, job: Job, waiter: Job, budget: Budget, now: Now) -> str | None:
    if why := budget.why_not(job, now):
        return why
    if not lacks_only_gpus(capacity, waiter, eligibility.memory_of(table, job)):
        return "that job needs its host resources too"
    if not loans.may_lend(table, job, waiter, "preemption", budget):
        return "that job has no time limit, and might never give the GPU back"
    return None
