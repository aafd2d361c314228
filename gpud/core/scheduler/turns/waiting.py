"""Says why a job is suspended, and what it waits for."""

import math

from gpuctl.protocol import mentions
from gpuctl.protocol.units import format_size
from gpud.core.bookings import phases
from gpud.core.bookings.calendar import Calendar
from gpud.core.jobs.time_limits import latest_end
from gpud.core.scheduler.explain import ReasonCode, Why
from gpud.core.scheduler.loans import goes_on_by_itself, suspension_of
from gpud.core.scheduler.turns import resuming
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Now
from gpud.core.state.table import Table
from gpud.core.suspension import steps
from gpud.core.suspension.budget import Budget


def why_suspended(table: Table, job: Job, now: Now) -> Why:
    """For a running job in any step of a suspension."""
    suspension = suspension_of(job)
    if lifecycle.is_suspended(job):
        why = _what_it_waits_for(table, job, now)
    else:
        where = "to RAM" if suspension.step == "suspending" else f"back to GPU {suspension.gpu.index}"
        text = f"its {format_size(suspension.memory)} are being moved {where}"
        if suspension.trouble:
            text += f", which is stuck: {suspension.trouble}"
            text += f"; gpud keeps trying, and `gpuctl cancel {job.marked_ref}` ends it"
        why = Why("moving", text)
        if suspension.step == "resuming":
            return why  # the reason for the suspension would read as one for resuming
    return Why(why.code, f"{suspension.reason}; {why.text}", why.blocked_by)


def how_it_goes_on(job: Job) -> str:
    suspension, command = suspension_of(job), f"`gpuctl resume {job.marked_ref}`"
    if not goes_on_by_itself(job):
        return f"an admin's {command} lets it go on" if suspension.by_admin else f"{command} lets it go on"
    if suspension.wanted is None:
        return f"its CUDA calls wait until it goes on by itself, and {command} asks for its GPU back sooner"
    return f"it goes on by itself, and `gpuctl show {job.marked_ref}` says when"


def _what_it_waits_for(table: Table, job: Job, now: Now) -> Why:
    suspension = suspension_of(job)
    uuid, name = suspension.gpu.uuid, f"GPU {suspension.gpu.index}"
    if not goes_on_by_itself(job):
        return Why("held", how_it_goes_on(job))
    if table.paused:
        return Why("paused", f"grants are paused: {table.paused}")
    if booking := Calendar(table, now).bookings_against(job).get(uuid):
        code: ReasonCode = "maintenance" if booking.is_maintenance else "booking"
        return Why(code, f"{name} is kept for {booking.label}, {phases.period(booking)}", (booking.name,))
    if borrowers := table.claimants(uuid):
        last = max(borrowers, key=lambda borrower: latest_end(table, borrower, now.uptime))
        text = f"it goes on after {last.label}, which has {name}{_until_when(table, job, last, now)}"
        return Why("gpus", text + _others_first(table, job, now), tuple(borrower.id for borrower in borrowers))
    if lack := steps.lack_of_room(table, job):
        return Why("gpus", f"it cannot go on while {lack}")
    if now.uptime < suspension.retry_at:
        return Why("gpus", f"it could not be resumed ({suspension.trouble}), and gpud will try again")
    return Why("turn", f"it goes on when it is its turn on {name}")


def _until_when(table: Table, job: Job, borrower: Job, now: Now) -> str:
    if table.is_leaving(borrower):
        return " and is leaving it"
    until, problem = latest_end(table, borrower, now.uptime), None
    has_asked = suspension_of(job).wanted is not None
    if borrower.lease and not borrower.suspension and has_asked:
        turn = resuming.makes_way_at(table, resuming.loans_now(table, now), borrower, job, now)
        if turn < until:
            if not borrower.spec.demand.preemptible:
                problem = Budget(table).why_not(borrower, now, is_borrower=True)
            until = until if problem else turn
    if until < math.inf:
        return f" until {mentions.time(now.wall + max(0, until - now.uptime))} at the latest"
    if problem:
        return f" and cannot be suspended now: {problem}; it has no time limit, so ask its owner or an admin"
    return "" if has_asked else f"; `gpuctl resume {job.marked_ref}` asks for it back"


def _others_first(table: Table, job: Job, now: Now) -> str:
    loans = resuming.loans_now(table, now)
    line = resuming.in_order(loans, loans.in_line(suspension_of(job).gpu.uuid), now)
    first = line[0] if line else job
    return "" if first is job else f"; {first.label} is suspended there too, and comes first"
