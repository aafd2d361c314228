"""Suspends running jobs for those that wait: idle ones for any waiter, and long ones for a waiter that has had little.

Time slicing: a job that has run for a `slice` since it started or was resumed makes way for one that has yet to start.
The job that has run longest goes first. It does not make way for a task of its own sweep, nor for another user who has
as many GPUs as its owner. resuming.py has its way back.
"""

import math
from collections import Counter
from collections.abc import Hashable

from gpuctl.protocol.units import format_time
from gpud.core.jobs.time_limits import time_run
from gpud.core.scheduler import idle_reclaim, loans, openings
from gpud.core.scheduler.plan import MAX_SUSPENDED_FOR, Plan
from gpud.core.scheduler.preemption import lacks_only_gpus
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, SuspendCause
from gpud.core.state.records import Record
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget


def turn_ends(table: Table, job: Job) -> float:
    """From when a running job may be made to take turns, in uptime."""
    assert job.lease
    begun = job.lease.resumed.uptime if job.lease.resumed else job.lease.begun
    return begun + table.policy.suspend.slice


def _consenting(table: Table) -> list[Job]:
    running = (job for job in table.state.leased.values() if lifecycle.phase_of(job) == "running")
    return [job for job in running if eligibility.has_consent(table.policy, job.spec)]


def next_change(table: Table, now: Now) -> float:
    """When one more job's slice will be over, on the wall clock."""
    ends = (turn_ends(table, job) - now.uptime for job in _consenting(table))
    return now.wall + min((seconds for seconds in ends if seconds > 0), default=math.inf)


def candidates(table: Table, now: Now) -> dict[int, SuspendCause]:
    """The jobs that would be suspended for a waiter, and why."""
    found: dict[int, SuspendCause] = {}
    for job in _consenting(table):
        is_idle = idle_reclaim.may_be_suspended_as_idle(table, job, now)
        if (is_idle or now.uptime >= turn_ends(table, job)) and not eligibility.to_gpud(table, job, now):
            found[job.id] = "idle" if is_idle else "slice"
    return found


def review(table: Table, plan: Plan, now: Now) -> list[Record]:
    """After the plan. It makes way for one waiter, and the next round sees to the next."""
    causes = candidates(table, now)
    if not causes or plan.is_cut:
        return []
    held = Counter(job.spec.uid for job, uuids in plan.capacity.jobs.values() for _ in uuids)
    budget, hopeless = Budget(table), set[Hashable]()
    for waiter in plan.line[:MAX_SUSPENDED_FOR]:
        kind = waiter.spec.uid, waiter.spec.demand, waiter.spec.inside, waiter.parent
        if kind in hopeless or waiter.spec.demand.window or not _could_start(plan, waiter):
            continue
        hopeless.add(kind)
        ranks = {}
        for id, cause in causes.items():
            job = table.state.jobs[id]
            is_fair = cause == "idle" or _has_had_less(waiter, job, held)
            if is_fair and loans.may_lend(table, job, waiter, cause, budget):
                ranks[id] = _rank(table, job, cause, now)
        # A GPU that a suspended job is waiting for is the last choice.
        for barred in (plan.reservations.barred_gpus(waiter), plan.reservations.barred_to_a_turn(waiter)):
            if leaving := _needed_for(table, plan, waiter, ranks, barred, budget):
                return [_suspend(table, job, causes[job.id], waiter, now) for job in leaving]
    return []


def _could_start(plan: Plan, waiter: Job) -> bool:
    """If jobs made way for it. Those that are doing so already will be enough for one that has a firm reservation."""
    if not waiter.spec.demand.gpus or plan.reservations.is_about_to_start(waiter):
        return False
    return plan.deserves_room(waiter) and not plan.reservations.barred_resources(waiter)


def _has_had_less(waiter: Job, job: Job, held: Counter[int]) -> bool:
    """`held` counts each user's GPUs."""
    if waiter.spec.uid == job.spec.uid:
        return waiter.parent is None or waiter.parent != job.parent
    return held[waiter.spec.uid] < held[job.spec.uid] and waiter.spec.site_priority >= job.spec.site_priority


def _rank(table: Table, job: Job, cause: SuspendCause, now: Now) -> float:
    """The lowest goes first: the longest idle, and after all idle ones, the one that has run longest."""
    if cause == "idle":
        return table.idleness[job.id].since - now.uptime
    return 1 / (1 + time_run(job, now))


def _needed_for(
    table: Table, plan: Plan, waiter: Job, ranks: dict[int, float], barred: frozenset[str], budget: Budget
) -> list[Job]:
    ranks = {id: rank for id, rank in ranks.items() if barred.isdisjoint(plan.capacity.jobs[id][1])}
    if not ranks:
        return []
    ranks |= {job.id: -math.inf for job in table.state.leased.values() if table.is_leaving(job)}
    leaving = openings.fewest_to_leave(plan.capacity, waiter.spec.demand, ranks, barred) or []
    leaving = [job for job in leaving if not table.is_leaving(job)]
    memory = sum(eligibility.memory_of(table, job) for job in leaving)
    return leaving if lacks_only_gpus(plan.capacity, waiter, memory) and not budget.lack(memory) else []


def _suspend(table: Table, job: Job, cause: SuspendCause, waiter: Job, now: Now) -> Record:
    return steps.begin(table, job, cause, reason(table, job, cause, waiter, now), now, hands_on=True)


def reason(table: Table, job: Job, cause: SuspendCause, other: Job, now: Now) -> str:
    if cause == "idle":
        how_long = format_time(int(now.uptime - table.idleness[job.id].since))
        return f"it had left its GPU idle for {how_long}, and {other.label} needed it"
    return f"it had run for {format_time(int(time_run(job, now)))}, and made way for {other.label}"
