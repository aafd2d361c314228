"""Idle reclaim: a running job that leaves its GPUs unused is warned, and ended if another job needs them.

After the `[idle] warn` time its owner is told. If `[idle] reclaim` is set and a waiter could start on its GPUs, a
countdown of that length begins. Any use of the GPUs, or `gpuctl update --keep`, stops it. The clocks start again with
the daemon, which can only give a job more time. A job's own --idle is a second limit, with no countdown after it.

A job that can be suspended is never ended for being idle. turns/making_way.py suspends it instead.
"""

import math

from gpuctl.protocol.units import format_time
from gpud.core.gpus.metering import IDLE_USE
from gpud.core.jobs import cancellation
from gpud.core.jobs.endings import Verdict
from gpud.core.scheduler import openings
from gpud.core.scheduler.plan import Plan
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Record, note_to_owner
from gpud.core.state.table import Idleness, Table
from gpud.core.suspension import eligibility
from gpud.core.suspension.budget import Budget

# An idle job that goes on by itself may have a CUDA call waiting. It gets this long to show that.
SECONDS_TO_SHOW_USE = 10.0


def review(table: Table, now: Now) -> list[Record]:
    """After each reading."""
    if table.ignores_idleness:
        return []
    idle = []
    for job in table.state.leased.values():
        if lifecycle.phase_of(job) != "running" or not job.gpus or job.id in table.exiting:
            continue
        if job.id not in table.idleness or _uses_a_gpu(table, job):
            table.idleness[job.id] = Idleness(since=now.uptime)
        if now.uptime - table.idleness[job.id].since >= min(table.policy.idle.warn, job.spec.demand.idle or math.inf):
            idle.append(job)
    to_end = [job for job in idle if _countdown(table, job, now) is not None and not _can_be_suspended(table, job, now)]
    waiters = _waiters_for(table, to_end, now) if to_end and not table.paused else {}
    return [record for job in idle for record in _warn_or_end(table, job, waiters.get(job.id), now)]


def _countdown(table: Table, job: Job, now: Now) -> float | None:
    """How long it has between a warning and its end, while a job waits. None if it is not to be ended."""
    own, site = job.spec.demand.idle, table.policy.idle
    idle_for = now.uptime - table.idleness[job.id].since
    if own and idle_for >= own:
        # One that was to be suspended is warned first that it cannot be.
        return min(own, site.reclaim or own) if eligibility.has_consent(table.policy, job.spec) else 0
    return site.reclaim if idle_for >= site.warn else None


def _can_be_suspended(table: Table, job: Job, now: Now) -> bool:
    return Budget(table).why_not(job, now) is None


def suspended_after(table: Table, job: Job) -> float:
    """For how long a job must have been idle. Its --idle cannot outlast the site's reclaim."""
    own, site = job.spec.demand.idle, table.policy.idle
    return site.warn if own is None else min(own, site.warn + (site.reclaim or math.inf))


def may_be_suspended_as_idle(table: Table, job: Job, now: Now) -> bool:
    idleness = table.idleness.get(job.id)
    if idleness is None or now.uptime < idleness.spared_until or now.wall < (job.keep_until or 0):
        return False
    return now.uptime - idleness.since >= suspended_after(table, job)


def note_resumed(table: Table, job: Job, now: Now) -> None:
    """A job that has gone on without asking is as idle as it was. Any other begins anew."""
    assert job.suspension
    idleness = table.idleness.get(job.id)
    if idleness and job.suspension.cause == "idle" and job.suspension.wanted is None:
        idleness.spared_until = now.uptime + min(SECONDS_TO_SHOW_USE, suspended_after(table, job))
    else:
        table.idleness.pop(job.id, None)


def _uses_a_gpu(table: Table, job: Job) -> bool:
    """Use that is unknown counts as use."""
    for gpu in job.gpus:
        sample = table.samples.get(gpu.uuid)
        if sample is None or sample.utilization is None or sample.utilization > IDLE_USE:
            return True
    return False


def _waiters_for(table: Table, idle: list[Job], now: Now) -> dict[int, Job]:
    """For each idle job whose GPUs would let a waiter start, that waiter. The longest idle are taken first."""
    ranks = {job.id: table.idleness[job.id].since for job in idle if now.wall >= (job.keep_until or 0)}
    ranks |= {job.id: -math.inf for job in table.state.leased.values() if table.is_leaving(job)}
    plan = Plan(table, now)
    capacity = plan.capacity
    waiters: dict[int, Job] = {}
    hopeless = set()
    for waiter in filter(plan.deserves_room, plan.line):
        demand, kind = waiter.spec.demand, (plan.bars.kind_of(waiter), waiter.spec.inside)
        if kind in hopeless:
            continue
        barred = plan.bars.lasting(waiter, capacity)
        if len(capacity.usable(demand, barred)) >= demand.gpus and not capacity.fits(demand, barred):
            continue  # it is not GPUs that it lacks
        candidates = {id: rank for id, rank in ranks.items() if id in capacity.jobs and id not in waiter.spec.inside}
        leaving = openings.fewest_to_leave(capacity, demand, candidates, barred)
        if leaving is None:
            hopeless.add(kind)
        else:
            waiters |= {job.id: waiter for job in leaving}
            capacity = capacity.without(leaving)
            capacity.take(waiter, capacity.choose(demand, barred, most=demand.gpus))
    return waiters


def _warn_or_end(table: Table, job: Job, waiter: Job | None, now: Now) -> list[Record]:
    idleness, countdown = table.idleness[job.id], _countdown(table, job, now)
    how_long = format_time(now.uptime - idleness.since)
    fact = f"job {job.marked_ref} has not used its GPUs for {how_long}"
    was_warned = idleness.warned
    idleness.warned = True
    if countdown is None or waiter is None:
        idleness.reclaim_at = None
        if was_warned:
            return []
        what_next = f"`gpuctl cancel {job.marked_ref}` gives them back"
        if _can_be_suspended(table, job, now):
            what_next = "it may be suspended while another job needs them"
        return [note_to_owner(job, "idle", f"{fact}; {what_next}", now)]
    if countdown and idleness.reclaim_at is None:
        idleness.reclaim_at = now.uptime + countdown
        text = (
            f"{fact}, and {waiter.label} waits; it is ended in {format_time(countdown)} unless it does, "
            f"or you run `gpuctl update {job.marked_ref} --keep 1h`"
        )
        if eligibility.has_consent(table.policy, job.spec):
            text += f"; it cannot be suspended, since {Budget(table).why_not(job, now)}"
        return [note_to_owner(job, "idle", text, now)]
    if countdown and now.uptime < (idleness.reclaim_at or 0):
        return []
    verdict = Verdict("cancelled", "idle", f"it left its GPUs idle for {how_long} while {waiter.label} waited")
    return cancellation.cancel(table, job, verdict, now)
