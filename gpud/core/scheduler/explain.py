"""Says why a job waits. It is worked out when asked for, from the same plan that grants."""

import math
from dataclasses import dataclass
from typing import Literal

from gpuctl.protocol import mentions
from gpuctl.protocol.units import commas, count, format_time
from gpud.core.bookings import phases
from gpud.core.gpus.matching import suits
from gpud.core.jobs.feasibility import amount_of
from gpud.core.jobs.updates import is_decided_by_admin
from gpud.core.scheduler import loans
from gpud.core.scheduler.capacity import TAKEN
from gpud.core.scheduler.plan import Plan
from gpud.core.state import lifecycle
from gpud.core.state.booking import Booking
from gpud.core.state.model import Demand, Gpu, Job, Now
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility

MAX_OBSTACLES = 4
MAX_BLOCKERS = 64
TIME_TO_TYPE = 30.0  # a --time that is said to fit still does after so long

# docs/why.md says what each means.
ReasonCode = Literal[
    "gpus",
    "resources",
    "limit",
    "kept",
    "booking",
    "maintenance",
    "short-lane",
    "impossible",
    "turn",
    "starting",
    "held",
    "dependency",
    "begin",
    "launch",
    "sweep",
    "batch",
    "stopped",
    "paused",
    "lent",
    "moving",
]


@dataclass(frozen=True)
class Why:
    code: ReasonCode
    text: str
    blocked_by: tuple[int | str, ...] = ()  # the ids of jobs, and the names of bookings
    advice: str | None = None  # it changes as time passes

    @property
    def sentence(self) -> str:
        return f"{self.text}; {self.advice}" if self.advice else self.text


@dataclass(frozen=True)
class EarlierPlan:
    plan: Plan
    next_job: int  # the jobs with lower ids were there when it was made
    parked: set[int]  # but these were not in line

    def had_in_line(self, job: Job) -> bool:
        """A task counts as having waited for as long as its sweep has."""
        was_there = (job.parent or job.id) < self.next_job
        return was_there and job.id not in self.parked and job.id not in self.plan.capacity.jobs


def why_it_waited(table: Table, job: Job, earlier: EarlierPlan | None) -> str | None:
    """For a job that is about to start. None if it did not have to wait."""
    if earlier and earlier.had_in_line(job) and (why := why_in_line(table, earlier.plan, job)).code != "turn":
        return why.text
    batch = job.spec.batch
    if job.attempt > 1 or batch is None:
        return None
    if before := [*batch.after, *batch.after_any]:
        return "it was to run after job " + ", ".join(_first_few([mentions.job(id) for id in before]))
    if job.waits_since > job.submitted:
        return f"it was not to begin before {mentions.time(job.waits_since)}"
    return None


def why_parked(table: Table, job: Job) -> Why:
    unhold = f"`gpuctl update {job.marked_ref} --unhold`"
    if job.held and is_decided_by_admin(table, job, "held"):
        return Why("held", f"an admin has held it, and can let it go with {unhold}")
    if job.held:
        why = f" ({job.postponed})" if job.postponed else ""
        return Why("held", f"it is held{why}; {unhold} lets it go")
    if job.postponed:
        return Why("launch", job.postponed)
    if job.throttled:
        return Why("sweep", "its sweep has as many tasks under way as its limit allows")
    if job.awaits:
        refs = _first_few([table.state.jobs[id].marked_ref for id in job.awaits])
        return Why("dependency", "it waits for job " + ", ".join(refs), job.awaits[:MAX_BLOCKERS])
    if job.deferred:
        return Why("begin", f"it is not to begin before {mentions.time(job.waits_since)}")
    return Why("sweep", job.reason or "")


def why_queued(table: Table, plan: Plan, job: Job) -> Why | None:
    """The reasons that a job does not share with the others of its lane."""
    if job.id in table.absent:
        return Why("stopped", "its gpuctl is stopped, so others go first until it resumes")
    if table.paused:
        return Why("paused", f"grants are paused: {table.paused}")
    if job.provisional:
        return Why("batch", "the rest of its batch is being placed")
    if job.id in plan.capacity.jobs:
        return Why("starting", "about to start")
    if job is plan.protected or plan.reservations.has_one(job):
        why = why_in_line(table, plan, job)
        return Why(why.code, f"{why.text}; what comes free is kept for it", why.blocked_by, why.advice)
    return None


def why_in_line(table: Table, plan: Plan, job: Job) -> Why:
    demand = job.spec.demand
    suitable = [gpu for gpu in plan.capacity.gpus if suits(gpu, demand)]
    if len(suitable) < demand.gpus:
        text = f"it cannot start unless an admin adds GPUs: those that suit it are down to {len(suitable)}"
        return Why("impossible", text)
    for name, amount in demand.needs.items():
        if amount > table.policy.capacity.get(name, 0):
            text = f"it cannot start unless an admin raises what there is to {amount_of(name, amount)}"
            return Why("impossible", text)
    if plan.limits.blocks(job):
        return _at_limit(plan, job)
    found = [why for why in (_lack_of_gpus(table, plan, job, suitable), *_lack_of_resources(plan, job)) if why]
    if found:
        blockers = _ids([blocker for why in found for blocker in why.blocked_by])
        return Why(found[0].code, "; ".join(why.text for why in found), blockers, found[0].advice)
    if (headroom := plan.limits.headroom(job)) and demand.gpus > max(0, headroom.gpus):
        return _at_limit(plan, job)  # the GPUs that it could have for nothing are barred
    return Why("turn", "others are being started first")


def _at_limit(plan: Plan, job: Job) -> Why:
    headroom, spec = plan.limits.headroom(job), job.spec
    assert headroom
    for booking in plan.bars.calendar.bookings:
        is_granted = booking.uid == spec.uid and booking.by_admin
        if is_granted and headroom.gpus < spec.demand.gpus <= max(0, headroom.gpus) + booking.demand.gpus:
            text = f"the limit is {headroom.limit}, so it needs the GPUs of {booking.label}, {phases.period(booking)}"
            on_them = [other.id for uuid in booking.uuids for other in plan.capacity.on.get(uuid, ())]
            return Why("limit", text, _ids([booking.name, *on_them]))
    text, jobs = plan.limits.obstacle(job)
    return Why("limit", text, _ids([other.id for other in jobs]))


def _lack_of_gpus(table: Table, plan: Plan, job: Job, suitable: list[Gpu]) -> Why | None:
    demand, capacity = job.spec.demand, plan.capacity
    booked, reserved = plan.bars.calendar.bookings_against(job), plan.reservations.reserved_for(job)
    lane = plan.reservations.lane(job)
    lent = plan.bars.loans.barred_gpus(job)
    empty = capacity.usable(demand)
    usable = [gpu for gpu in empty if not any(gpu.uuid in barred for barred in (booked, reserved, lane, lent))]
    if len(usable) >= demand.gpus:
        return None
    holders: list[Job] = []
    others: list[Job] = []
    bookings: dict[Booking, list[Gpu]] = {}
    obstacles = []
    for gpu in suitable:
        if gpu.uuid in booked:
            bookings.setdefault(booked[gpu.uuid], []).append(gpu)
        jobs_on_it, obstacle = list(capacity.on[gpu.uuid]), capacity.obstacle(gpu, demand)
        if obstacle == TAKEN:
            holders += jobs_on_it
        elif obstacle:
            others += jobs_on_it
            obstacles.append(f"GPU {gpu.label} {obstacle}" + (f" ({_names(job, jobs_on_it)})" if jobs_on_it else ""))
        elif gpu.uuid in reserved and gpu.uuid not in booked:
            others.append(reserved[gpu.uuid])
            obstacles.append(f"GPU {gpu.label} is kept for {reserved[gpu.uuid].label}")
        elif gpu.uuid in lent and gpu.uuid not in booked:
            lenders = plan.bars.loans.lenders[gpu.uuid]
            others += lenders
            obstacles.append(f"GPU {gpu.label} is kept for {_names(job, lenders)}")
        elif gpu.uuid in lane:
            obstacles.append(f"GPU {gpu.label} is kept for jobs of up to --time {format_time(table.policy.short.time)}")

    parts = [_shortage(demand, len(usable))]
    if holders:
        parts.append(f"held by {_names(job, holders)}")
    parts += _first_few([_kept_for(booking, gpus) for booking, gpus in bookings.items()] + obstacles)
    blockers = _ids([*(booking.name for booking in bookings), *(other.id for other in holders + others)])
    code: ReasonCode = "gpus"
    advice = None
    if len(empty) >= demand.gpus:
        only_booked = [booked[gpu.uuid] for gpu in empty if gpu.uuid in booked and gpu.uuid not in reserved]
        if only_booked:
            code = "maintenance" if all(booking.is_maintenance for booking in only_booked) else "booking"
            advice = _time_that_fits(plan, job, only_booked, demand.gpus - len(usable))
        elif any(gpu.uuid in reserved for gpu in empty):
            code = "kept"
        else:
            code = "lent" if any(gpu.uuid in lent for gpu in empty) else "short-lane"
    return Why(code, "; ".join(parts), blockers, advice or _how_to_borrow(table, plan, job, suitable, len(usable)))


def _shortage(demand: Demand, usable: int) -> str:
    one, several = ("has room", "have room") if demand.share else ("is free", "are free")
    return f"needs {count(demand.gpus, 'GPU')}, {usable or 'none'} {several if usable > 1 else one}"


def _how_to_borrow(table: Table, plan: Plan, job: Job, suitable: list[Gpu], usable: int) -> str | None:
    """If a time limit would give it enough GPUs of jobs that are suspended, or idle and would be."""
    if not job.spec.is_contained:
        return None
    longest = []
    for gpu in suitable:
        on_it = plan.capacity.on[gpu.uuid]
        if not on_it and (lenders := plan.bars.loans.refusing(job, gpu.uuid)):
            longest.append(min(loans.longest_loan(table, loans.suspension_of(each).cause) for each in lenders))
        elif on_it and _is_idle_and_would_lend(table, on_it[0], job, plan.now):
            longest.append(math.inf)
        elif on_it and _could_have_a_turn(table, plan, job, on_it[0], gpu.uuid):
            longest.append(loans.longest_loan(table, "slice"))
    if not longest or usable + len(longest) < job.spec.demand.gpus:
        return None
    limit = "a --time" if min(longest) == math.inf else f"a --time of up to {format_time(min(longest))}"
    return f"with {limit}, it could borrow the GPU of a job that is idle or suspended"


def _could_have_a_turn(table: Table, plan: Plan, job: Job, holder: Job, uuid: str) -> bool:
    """On a GPU where long jobs take turns."""
    lent = plan.bars.loans
    if uuid not in lent.barred_gpus(job) or uuid in lent.shared_with(job):
        return False
    # A plan's holder may have yet to start, or may have ended since.
    return lent.all_can_wait(uuid) and lifecycle.is_running(holder) and not eligibility.to_gpud(table, holder, plan.now)


def _is_idle_and_would_lend(table: Table, holder: Job, job: Job, now: Now) -> bool:
    idleness = table.idleness.get(holder.id)
    if not (idleness and idleness.warned) or eligibility.to_gpud(table, holder, now):
        return False
    return not (loans.leaves_in_time(table, job, "idle") or eligibility.has_consent(table.policy, job.spec))


def _kept_for(booking: Booking, gpus: list[Gpu]) -> str:
    subject = f"GPUs {commas(gpu.label for gpu in gpus)} are" if len(gpus) > 1 else f"GPU {gpus[0].label} is"
    return f"{subject} kept for {booking.label}, {phases.period(booking)}"


def _time_that_fits(plan: Plan, job: Job, bookings: list[Booking], missing: int) -> str | None:
    """`bookings` has one for each empty GPU that is booked. The job needs `missing` of those GPUs."""
    if len(bookings) < missing or not job.spec.is_contained:
        return None
    times = sorted((plan.bars.calendar.longest_time(job, booking) for booking in bookings), reverse=True)
    longest = times[missing - 1]
    time = (longest - TIME_TO_TYPE) // 60 * 60 if longest > 60 + TIME_TO_TYPE else longest // 2
    return f"--time {format_time(time)} would fit" if time >= 1 else None


def _lack_of_resources(plan: Plan, job: Job) -> list[Why]:
    demand, capacity = job.spec.demand, plan.capacity
    barred, short = plan.reservations.barred_resources(job), capacity.short_of(demand)
    found = []
    for name in dict.fromkeys([*short, *barred]):
        free = amount_of(name, max(0, capacity.left[name]))
        text = f"it needs {amount_of(name, demand.needs[name])}, with {free} free"
        users = [other for other, _ in capacity.jobs.values() if name in other.spec.demand.needs]
        if name in barred:
            text += f" and kept for {barred[name].label}"
            users.insert(0, barred[name])
        elif users:
            text += f"; {_names(job, users)} has the rest"
        found.append(Why("resources" if name in short else "kept", text, _ids([other.id for other in users])))
    return found


def _ids(blockers: list[int | str]) -> tuple[int | str, ...]:
    return tuple(dict.fromkeys(blockers))[:MAX_BLOCKERS]


def _names(job: Job, others: list[Job]) -> str:
    def name(other: Job) -> str:
        if other.id in job.spec.inside:
            return f"{other.label} (its own script)"
        phase = lifecycle.phase_of(other)
        is_worth_saying = lifecycle.is_ending(other) or other.suspension
        return f"{other.label} ({phase})" if is_worth_saying else other.label

    return ", ".join(_first_few(list(dict.fromkeys(map(name, others)))))


def _first_few(items: list[str]) -> list[str]:
    more = len(items) - MAX_OBSTACLES
    return [*items[:MAX_OBSTACLES], f"{more} more"] if more > 0 else items
