"""What the bookings call for at each round: moving to fitter GPUs, preempting, announcing, and charging."""

import math
from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import format_time
from gpud.core.bookings import phases, risks
from gpud.core.bookings.assignment import Assigner
from gpud.core.bookings.risks import Outlook
from gpud.core.jobs import endings
from gpud.core.jobs.endings import Verdict
from gpud.core.state import lifecycle, past_use, retention
from gpud.core.state.booking import Booking
from gpud.core.state.model import Job, Now
from gpud.core.state.records import Booked, BookingForgotten, Record, note_to_owner
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility, steps
from gpud.core.suspension.budget import Budget

REMINDER = 3600.0  # before the start
KEEP = 7 * 86400.0  # after the end
MAX_OVER = 256  # bookings that are kept though they are over
MAX_RISKS_TOLD = 64


def reassign(table: Table, now: Now) -> list[Record]:
    """With no reading, every GPU would look broken."""
    bookings = {booking.id: booking for booking in phases.not_over(table, now)}
    if not bookings or table.paused:
        return []
    assigner = Assigner(table, now)
    records: list[Record] = []
    for booking in phases.in_force(table, now):
        better = assigner.improve(booking, bookings.values())
        if better != booking:
            bookings[booking.id] = better
            records.append(Booked(now.wall, better))
    return records


def _jobs_to_preempt(table: Table, now: Now) -> list[tuple[float, Job, Booking]]:
    """Each with the time at which it must be suspended, or told to go."""
    bookings, running = phases.in_force(table, now), table.state.leased.values()
    if not bookings or not any(
        job.spec.demand.preemptible or eligibility.has_consent(table.policy, job.spec) for job in running
    ):
        return []
    outlook, found = Outlook(table, now), {}
    for booking in reversed(bookings):
        for job in outlook.jobs_in_the_way(booking):
            if lifecycle.is_running(job) and (job.spec.demand.preemptible or outlook.suspends(booking, job)):
                found[job.id] = outlook.last_call(job, booking), job, booking
    return list(found.values())


def preempt(table: Table, now: Now) -> list[Record]:
    records: list[Record] = []
    budget = Budget(table)
    for due, job, booking in _jobs_to_preempt(table, now):
        if now.wall < due or (job.suspension and job.suspension.trouble is None):
            continue
        if not (booking.is_maintenance or table.paused or budget.why_not(job, now)):
            budget.take(eligibility.memory_of(table, job))
            records.append(steps.begin(table, job, "booking", f"it made way for {booking.label}", now))
        elif job.spec.demand.preemptible:
            verdict = Verdict("cancelled", "preemption", f"it is preemptible, and made way for {booking.label}")
            records += endings.cut_short(table, job, verdict, now)
    return records


def keep_up(table: Table, now: Now) -> list[Record]:
    """Note how each booking is used, charge for it, and say what is new."""
    if not table.state.bookings:
        return []
    outlook = Outlook(table, now)
    records: list[Record] = []
    for before in table.state.bookings.values():
        booking, charge = _with_use(table, before, now)
        if booking != before:
            records.append(Booked(now.wall, booking, charge=charge))
        if announced := _announce_phase(table, booking, now):
            records.append(announced)
            booking = announced.booking
        if not table.paused and booking.begins - now.wall <= max(REMINDER, table.policy.bookings.horizon):
            records += _announce_risks(booking, outlook.risks(booking), now)
    return records + _forget_old(table, now)


def _with_use(table: Table, booking: Booking, now: Now) -> tuple[Booking, float]:
    """Jobs are charged for as always. The charge here is for GPUs that were kept empty."""
    if booking.is_maintenance:
        return booking, 0
    if not booking.is_under_way(now.wall) or phases.is_wanted(table, booking):
        booking = replace(booking, unused_since=None)
    elif booking.unused_since is None or booking.unused_since > now.wall:
        booking = replace(booking, unused_since=now.wall)
    idle_gpus = 0
    if phases.phase_of(table, booking, now) == "active":
        idle_gpus = sum(not table.claimants(uuid) for uuid in booking.uuids)
    if idle_gpus == booking.idle_gpus:
        return booking, 0
    charge = past_use.worth(booking.idle_since, min(now.wall, booking.until), booking.idle_gpus)
    return replace(booking, idle_gpus=idle_gpus, idle_since=now.wall), charge


def _announce_phase(table: Table, booking: Booking, now: Now) -> Booked | None:
    """Of the phases, `told` holds only the last that was announced."""
    phase = phases.phase_of(table, booking, now)
    if phase in booking.told or phase == "cancelled" or now.wall < booking.begins - REMINDER:
        return None
    until = phases.end_of(booking)
    unused = format_time(table.policy.bookings.no_show or 0)
    news = {
        "upcoming": f"begins at {mentions.time(booking.begins)}",
        "active": f"{'is taken up again' if 'lent' in booking.told else 'has begun'}, and lasts until {until}",
        "lent": f"was unused for {unused}, so its GPUs are lent to others until its owner has a job for them",
        "ended": "is over",
    }
    told = (phase, *(each for each in booking.told if each not in news))
    return Booked(now.wall, replace(booking, told=told), f"{booking.label} {news[phase]}", tell=phase != "ended")


def _announce_risks(booking: Booking, found: list[risks.Risk], now: Now) -> list[Record]:
    """A job that is making way has been told already."""
    lasting = [risk for risk in found if not risk.is_passing]
    new = [risk for risk in lasting if risk.key not in booking.told]
    if not new or len(booking.told) > MAX_RISKS_TOLD:
        return []
    told = replace(booking, told=(*booking.told, *(risk.key for risk in new)))
    news = f"{booking.label}, from {mentions.time(booking.begins)}, is at risk: {risks.in_words(lasting)}"
    records: list[Record] = [Booked(now.wall, told, news, tell=True)]
    for risk in new:
        if risk.job:
            text = (
                f"job {risk.job.marked_ref} is on a GPU of {booking.label}, {phases.period(booking)}; "
                "gpud will not end it, so please end it by then, or agree otherwise"
            )
            records.append(note_to_owner(risk.job, "in-the-way", text, now))
    return records


def _forget_old(table: Table, now: Now) -> list[Record]:
    """By the clock that is believed, so that one which is far ahead erases nothing."""
    believed = retention.believed(table.state, now)
    over = [booking for booking in table.state.bookings.values() if booking.is_over(believed)]
    old = [booking for booking in over if believed >= booking.until + KEEP]
    return [BookingForgotten(now.wall, booking.id) for booking in old or over[:-MAX_OVER]]


def next_change(table: Table, now: Now) -> float:
    """When a round will next have something to do for a booking, on the wall clock."""
    times = [due for due, _, _ in _jobs_to_preempt(table, now)]
    for booking in phases.not_over(table, now):
        times += [booking.begins, booking.until, phases.lent_at(table, booking)]
    return min((time for time in times if time > now.wall), default=math.inf)
