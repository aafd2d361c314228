"""The planner: works out who starts now, and on what. It changes nothing, so explaining a wait uses it too.

A plan is made in passes, and each pass starts at most one job:

1. Take the first job of each lane (state/lanes.py), and rank those by fair share (fairness.py). That is the line.
2. Sort the line by urgency. First come jobs that an admin gave a priority, then the protected job, then large jobs that
   have waited long (overtaking.py). Last come preemptible jobs, and those of a user whose launch has just failed.
3. Go down the line. Skip a job whose owner is at a limit (limits.py). If a job fits in what is neither taken
   (capacity.py), barred (bars.py) nor reserved, give it GPUs. That changes everyone's fair share, so begin a new pass.
4. For a job that does not fit, see whether preemptible jobs should make way (preemption.py), and whether anything
   must be reserved for it against the jobs behind (reservations.py). Then go on down the line.

The plan is complete after a pass that starts nobody. Its line, limits and reservations say why the rest wait.
Suspended jobs are not in the line: loans.py bars their GPUs to some waiters, and turns/ gives them back.

Two bounds keep a very long queue from holding up the daemon. A plan is cut short after a few passes, and the next round
goes on from there. And only so many lanes are ranked: the rest are a backlog, which gets what no ranked job can use.
"""

import math
from collections.abc import Hashable, Iterator
from itertools import chain

from gpud.core.jobs import launch_failures
from gpud.core.scheduler import overtaking
from gpud.core.scheduler.bars import Bars
from gpud.core.scheduler.capacity import Capacity
from gpud.core.scheduler.fairness import FairShare
from gpud.core.scheduler.limits import UserLimits
from gpud.core.scheduler.preemption import Victims
from gpud.core.scheduler.reservations import Reservations
from gpud.core.state.lanes import Lane, arrival
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table

MAX_STARTS = 256  # in one plan
MAX_RANKED = 5000  # lanes
MAX_WEIGHED = 3000  # jobs, over all the passes of one plan. The first pass weighs all of its line
MAX_ADMIN_RESERVATIONS = 4
MAX_SUSPENDED_FOR = 200  # only for so many at the front of the line are idle and long jobs suspended


class Plan:
    # Of the last pass.
    line: list[Job]
    limits: UserLimits
    reservations: Reservations
    victims: Victims

    def __init__(self, table: Table, now: Now, lanes: list[Lane] | None = None) -> None:
        """`lanes` stand in for the queue's, to ask what would happen if more jobs came."""
        self._table, self.now = table, now
        self._lanes, self._backlog = table.state.queue.front_and_backlog(MAX_RANKED) if lanes is None else (lanes, [])
        self.capacity = Capacity(table, now)
        self.bars = Bars(table, self.capacity, now)
        self._fair_share = FairShare(table.state.past_use, list(table.state.leased.values()), now.wall)
        for id, offer in table.offers.items():
            self._fair_share.count_start(table.state.jobs[id], len(offer.uuids))
        self._long_ago = overtaking.long_ago(table, now)
        self.starts: dict[int, tuple[str, ...]] = {}  # the UUIDs for each job that starts
        self.overtaken: dict[int, Job] = {}
        self.protected: Job | None = None
        self._next_change = math.inf
        most_passes = MAX_STARTS
        if lanes is None:
            most_passes = min(MAX_STARTS, MAX_WEIGHED // max(1, len(self._lanes)))
        self.is_cut = False
        while not self.is_cut and self._start_one():
            self.is_cut = len(self.starts) >= most_passes

    @property
    def next_change(self) -> float:
        """When the plan would come out otherwise, though nothing else had changed. It is on the wall clock."""
        return min(self._next_change, self.bars.next_change, self.limits.next_change)

    def deserves_room(self, job: Job) -> bool:
        """Whether GPUs may be reserved or reclaimed for it: it is not preemptible, and only jobs are in its way."""
        if job.spec.demand.preemptible or self.limits.blocks(job):
            return False
        return self.bars.fits_in_the_end(job)

    def _start_one(self) -> bool:
        """One pass. True if it started a job."""
        by_age = sorted(self._first_of_each(self._lanes), key=arrival)
        self.line = self._fair_share.ranked(by_age)
        self.limits = UserLimits(self._table, self.capacity, self.bars, by_age, self.now)
        self.reservations = Reservations(self._table, self.capacity, self.bars, self.now)
        self.victims = Victims(self._table, self.capacity)
        oldest, first = overtaking.guarded_jobs(by_age, self.line, self.deserves_room)
        self.protected = self._choose_protected(oldest, first)
        self._sort_by_urgency(by_age)
        hopeless: set[Hashable] = set()  # the kinds of job for which this pass has found no room
        admins_jobs = 0
        for job in chain(self._worth_a_look(by_age), self._hopeful_of_backlog()):
            if not self.limits.blocks(job) and self._kind_of(job) not in hopeless:
                barred = self.reservations.barred_gpus(job)
                if (uuids := self._gpus_for(job, barred)) is not None:
                    self._start(job, uuids, oldest + first)
                    return True
                if self._wait_for_window(job, barred) or self._preempt_for(job, barred):
                    continue
                if not job.spec.demand.needs:  # which host resources are barred to it goes by its time limit too
                    hopeless.add(self._kind_of(job))
            if job is self.protected:
                self.reservations.reserve_what_comes_free(job)
            elif job.spec.site_priority > 0 and admins_jobs < MAX_ADMIN_RESERVATIONS and self._may_reserve_for(job):
                admins_jobs += 1
                self.reservations.reserve_what_comes_free(job)
        return False

    def _kind_of(self, job: Job) -> Hashable:
        return self.bars.kind_of(job), self.reservations.reserved_gpus(job)

    def _may_reserve_for(self, job: Job) -> bool:
        return self.deserves_room(job) and not self._is_demoted(job)

    def _first_of_each(self, lanes: list[Lane]) -> Iterator[Job]:
        offers, absent = self._table.offers, self._table.absent
        for lane in lanes:
            for job in lane:
                if job.id not in self.starts and job.id not in offers and job.id not in absent:
                    yield job
                    break

    def _hopeful_of_backlog(self) -> Iterator[Job]:
        for job in self._first_of_each(self._backlog):
            if self.victims.any_is_preemptible or self.capacity.may_fit(job.spec.demand):
                yield job

    def _choose_protected(self, oldest: list[Job], first: list[Job]) -> Job | None:
        """A job stays protected for as long as it is in the line, and deserves room."""
        table = self._table
        earlier = self.protected or table.state.protected_job()
        if earlier and any(job is earlier for job in self.line) and self.deserves_room(earlier):
            return earlier
        is_after_a_change = self.starts or table.changes != table.changes_planned
        candidates = oldest + first if is_after_a_change else oldest
        for job in candidates:
            if self.now.wall >= overtaking.protected_from(table, job):
                return job
        for job in oldest:
            self._next_change = min(self._next_change, overtaking.protected_from(table, job))
        return None

    def _sort_by_urgency(self, by_age: list[Job]) -> None:
        """Fair share has sorted it by priority already, and usually no job has any other urgency."""
        is_any_urgent = any(job.submitted <= self._long_ago or job.spec.site_priority > 0 for job in by_age)
        is_any_urgent = is_any_urgent or self._table.policy.suspend.jobs == "all"
        if is_any_urgent or self._table.demoted_until or (self.protected and self.protected.spec.site_priority < 0):
            self.line.sort(key=self._urgency, reverse=True)
        elif protected := self.protected:
            self.line = [protected, *(job for job in self.line if job is not protected)]

    def _worth_a_look(self, by_age: list[Job]) -> list[Job]:
        """Those of the line that may start, preempt, or get a reservation. On a full machine, few are."""
        if self.victims.any_is_preemptible:
            return self.line
        ids = {job.id for job in by_age if job.spec.site_priority > 0 or self.capacity.may_fit(job.spec.demand)}
        if self.victims.are_possible:
            ids.update(job.id for job in self.line[:MAX_SUSPENDED_FOR])
        if not ids:
            return [self.protected] if self.protected else []
        return [job for job in self.line if job.id in ids or job is self.protected]

    def _urgency(self, job: Job) -> tuple[object, ...]:
        """The more urgent go first. Equals keep the order that fair share gave them."""
        spec = job.spec
        if spec.demand.preemptible or (self._table.demoted_until and self._is_demoted(job)):
            return (False,)
        if spec.site_priority > 0:
            return True, spec.site_priority, job is self.protected, (0, -arrival(job)[0])
        if spec.demand.gpus > 1 and self._has_waited_long(job):
            return True, spec.site_priority, job is self.protected, (spec.demand.gpus, -job.waits_since)
        # With time slicing for all, a job that can make way again goes before one that cannot.
        can_wait = self._table.policy.suspend.jobs == "all" and spec.demand.gpus > 1 and spec.demand.priority <= 0
        return True, spec.site_priority, job is self.protected, (-1 if can_wait else 0, 0)

    def _is_demoted(self, job: Job) -> bool:
        return job is not self.protected and launch_failures.is_demoted(self._table, job, self.now)

    def _has_waited_long(self, job: Job) -> bool:
        return overtaking.has_waited_long(self._fair_share, job, self._long_ago)

    def _gpus_for(self, job: Job, barred: frozenset[str]) -> tuple[str, ...] | None:
        """None if it does not fit. It gets its owner's booked GPUs before any others."""
        demand = job.spec.demand
        if not self.capacity.fits(demand, barred) or self.reservations.barred_resources(job):
            return None
        booked, headroom = self.bars.calendar.own_gpus(job.spec.uid), self.limits.headroom(job)
        if headroom is None or (demand.gpus_max or demand.gpus) <= headroom.gpus:
            return self.capacity.choose(demand, barred, preferred=[booked])
        uncounted = self.limits.uncounted_gpus(job)
        most = max(0, headroom.gpus) + sum(gpu.uuid in uncounted for gpu in self.capacity.usable(demand, barred))
        return self.capacity.choose(demand, barred, most, [uncounted, booked]) if most >= demand.gpus else None

    def _start(self, job: Job, uuids: tuple[str, ...], guarded: list[Job]) -> None:
        self.starts[job.id] = uuids
        self.capacity.take(job, uuids)
        self._fair_share.count_start(job, len(uuids))
        for other in guarded:
            if self._overtakes(job, uuids, other):
                self.overtaken[other.id] = other
        if job is self.protected:
            self.protected = None

    def _overtakes(self, job: Job, uuids: tuple[str, ...], other: Job) -> bool:
        """An older job that goes first because of its age overtakes nobody."""
        if other is job:
            return False
        if arrival(job) < arrival(other) and (job is self.protected or self._has_waited_long(job)):
            return False
        return overtaking.takes_from(self._table, job, uuids, other)

    def _wait_for_window(self, job: Job, barred: frozenset[str]) -> bool:
        window = job.spec.demand.window
        if not (window and self.reservations.reserve_while_window_passes(job, barred)):
            return False
        self._next_change = min(self._next_change, self.now.wall + max(self._table.policy.poll, window / 4))
        return True

    def _preempt_for(self, waiter: Job, barred: frozenset[str]) -> bool:
        """True if preemptible jobs were all that stood in its way."""
        leaving = None if self._is_demoted(waiter) else self.victims.needed_for(waiter, barred)
        if leaving is None or self.reservations.barred_resources(waiter):
            return False
        self.victims.choose(leaving, waiter)
        self.reservations.reserve_after(waiter, leaving, barred)
        return True
