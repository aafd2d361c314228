"""Gives a suspended job its GPU back, and has the borrower make way where it can.

Of several jobs that are suspended on one GPU, an overdue one goes first, then one that has asked, and among
those the one that has run least.
A preemptible borrower makes way at once. One that can be suspended does so after its `slice`, once the suspended job
is overdue (loans.py) or has run far less than the borrower. Any other borrower has a time limit.
"""

import math

from gpuctl.protocol.wire import Refusal
from gpud.core.bookings.calendar import Calendar
from gpud.core.gpus.status import status_apart_from_leases
from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.jobs.time_limits import save_seconds, time_run
from gpud.core.scheduler import idle_reclaim
from gpud.core.scheduler.loans import Loans, suspension_of
from gpud.core.scheduler.plan import Plan
from gpud.core.scheduler.turns import making_way
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now, SuspendCause
from gpud.core.state.records import Record
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget

# A borrower makes way before it has to only when it has run this many times as long as the suspended job.
FAR_MORE = 2


def loans_now(table: Table, now: Now) -> Loans:
    return Loans(table, Calendar(table, now), now)


def in_order(loans: Loans, jobs: list[Job], now: Now) -> list[Job]:
    def rank(job: Job) -> tuple[float, bool, bool, float]:
        due = loans.overdue_at(job)
        overdue_since = due if due <= now.uptime else math.inf
        has_not_asked = suspension_of(job).wanted is None
        return overdue_since, has_not_asked, job.spec.demand.preemptible, time_run(job, now)

    return sorted(jobs, key=rank)


def _resume_first(table: Table, loans: Loans, uuid: str, jobs: list[Job], now: Now) -> list[Record]:
    if table.claimants(uuid):
        return []
    for job in in_order(loans, jobs, now):
        if not steps.lack_of_room(table, job):
            return [steps.resume(table, job, now)]
    return []


def before_plan(table: Table, now: Now) -> list[Record]:
    """For those that are next on their GPUs."""
    if table.paused or not table.state.suspended:
        return []
    loans, budget = loans_now(table, now), Budget(table)
    records: list[Record] = []
    for uuid in loans.lenders:
        resumed = _undo_if_still_there(table, loans, uuid, now)
        if not resumed:
            resumed = _resume_first(table, loans, uuid, loans.kept_for(uuid), now)
        records += resumed
        if not resumed and (first := _first_to_ask(table, loans, uuid, now)):
            for borrower in table.state.holders(uuid):
                records += _make_way(table, loans, borrower, first, budget, now)
    return records


def after_plan(table: Table, plan: Plan | None, now: Now) -> list[Record]:
    """For those whose GPUs no waiter has taken."""
    if table.paused or not table.state.suspended:
        return []
    if plan and (plan.is_cut or plan.capacity.is_emptying):
        return []  # a waiter may need this GPU together with one that the driver is still cleaning up
    loans = loans_now(table, now)
    records: list[Record] = []
    for uuid in loans.lenders:
        if not (plan and plan.reservations.is_about_to_be_taken(uuid)):
            records += _resume_first(table, loans, uuid, loans.in_line(uuid), now)
    return records


def before_cancel(table: Table, job: Job, now: Now) -> list[Record]:
    """A suspended job that is about to be ended gets its GPU back if that is free, so that it can save its work."""
    if lifecycle.phase_of(job) != "suspended" or table.paused:
        return []
    assert job.lease
    uuid, memory = suspension_of(job).gpu.uuid, suspension_of(job).memory
    booking = Calendar(table, now).bookings_against(job).get(uuid)
    if booking and booking.begins < now.wall + 2 * save_seconds(memory) + job.lease.grace:
        return []
    return _resume_first(table, loans_now(table, now), uuid, [job], now)


def _undo_if_still_there(table: Table, loans: Loans, uuid: str, now: Now) -> list[Record]:
    """A second process of the job may have come to the GPU during the save. Nobody else can then have the GPU."""
    if uuid not in table.state.gpus or table.claimants(uuid):
        return []
    for job in loans.lenders[uuid]:
        is_ready = now.uptime >= suspension_of(job).retry_at
        if is_ready and steps.is_alone_on_its_gpu(table, job) and not steps.lack_of_room(table, job):
            return [steps.resume(table, job, now, failure="a process of the job is still on the GPU")]
    return []


def _first_to_ask(table: Table, loans: Loans, uuid: str, now: Now) -> Job | None:
    """The suspended job for which a borrower would make way. It has asked for the GPU, or is overdue."""
    gpu = table.state.gpus.get(uuid)
    if gpu is None or status_apart_from_leases(table, gpu).state in ("drained", "faulty"):
        return None
    in_line = [job for job in loans.in_line(uuid) if steps.would_have_room(table, job)]
    wanted = [job for job in in_line if suspension_of(job).wanted is not None or now.uptime >= loans.overdue_at(job)]
    return in_order(loans, wanted, now)[0] if wanted else None


def makes_way_at(table: Table, loans: Loans, borrower: Job, lender: Job, now: Now) -> float:
    """In uptime. It is infinite if the borrower will keep the GPU until it ends."""
    assert borrower.lease
    if suspension_of(lender).gpu.uuid in loans.booked_for(borrower):
        return math.inf
    if borrower.spec.demand.preemptible and not lender.spec.demand.preemptible:
        return now.uptime
    if not (borrower.spec.demand.preemptible or eligibility.has_consent(table.policy, borrower.spec)):
        return math.inf
    if idle_reclaim.may_be_suspended_as_idle(table, borrower, now):
        return now.uptime
    has_had_far_more = borrower.lease.begun + FAR_MORE * time_run(lender, now)
    if lender.spec.demand.preemptible:
        has_had_far_more = math.inf
    return max(making_way.turn_ends(table, borrower), min(loans.overdue_at(lender), has_had_far_more))


def _make_way(table: Table, loans: Loans, borrower: Job, lender: Job, budget: Budget, now: Now) -> list[Record]:
    if lifecycle.phase_of(borrower) != "running" or now.uptime < makes_way_at(table, loans, borrower, lender, now):
        return []
    preemptible, memory = borrower.spec.demand.preemptible, eligibility.memory_of(table, borrower)
    reason = f"it is preemptible, and made way for {lender.label}"
    if budget.why_not(borrower, now, is_borrower=True):
        if not preemptible:
            return []
        return endings.cut_short(table, borrower, Verdict("cancelled", "preemption", reason), now)
    cause: SuspendCause = "preemption"
    if not preemptible:
        # One that has yet to use CUDA must be frozen, or it would find no GPU.
        cause = "idle" if memory and idle_reclaim.may_be_suspended_as_idle(table, borrower, now) else "slice"
        reason = making_way.reason(table, borrower, cause, lender, now)
    budget.take(memory)
    return [steps.begin(table, borrower, cause, reason, now)]


def next_change(table: Table, now: Now) -> float:
    """When a round will next have something to do for a suspended job, on the wall clock."""
    if not table.state.suspended:
        return math.inf
    loans, times = loans_now(table, now), []
    for uuid, lenders in loans.lenders.items():
        times += [suspension_of(job).retry_at for job in lenders]
        times += [loans.overdue_at(job) for job in lenders]
        if first := _first_to_ask(table, loans, uuid, now):
            times += [makes_way_at(table, loans, job, first, now) for job in table.state.holders(uuid)]
    return now.wall + min((time - now.uptime for time in times if time > now.uptime), default=math.inf)


def check_longer(table: Table, longer: list[tuple[Job, float]], now: Now) -> None:
    """A job that has borrowed a GPU by its time limit cannot have that raised."""
    loans = loans_now(table, now)
    for job, _ in longer:
        lenders = [each for gpu in job.gpus for each in loans.lenders.get(gpu.uuid, ()) if each is not job]
        if lenders and not job.spec.demand.preemptible and eligibility.to_gpud(table, job, now):
            why = f"cannot give job {job.marked_ref} more time: {lenders[0].label} is suspended, and waits for its GPU"
            raise Refusal(why, "ask an admin, or submit the rest as a new job")
