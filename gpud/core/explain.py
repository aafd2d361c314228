"""Says why each waiter waits. Worked out when asked for, and never stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from gpud.core import forecast
from gpud.core.admission import amount_of, suits
from gpud.core.model import Job, Now
from gpud.core.plan import Plan
from gpud.core.pool import HELD
from gpud.core.queue import Lane
from gpud.core.table import Table

MAX_OBSTACLES = 4
MAX_ESTIMATES = 20
STARTING = "about to start"


@dataclass(frozen=True)
class Wait:
    job: Job
    place: int | None  # None while it is not in line
    reason: str
    estimate: float | None = None


def waits(table: Table, only: set[int], now: Now) -> Iterator[Wait]:
    """The place and reason of each queued job in `only`."""
    state = table.state
    yield from (Wait(job, None, _why_parked(table, job)) for id in only if (job := state.parked.get(id)))
    if not (jobs := [state.jobs[id] for id in only if id in state.queue]):
        return
    plan = Plan(table, now)
    order = _order(table, plan)
    places = {job.id: place for place, job in enumerate(order, start=1)}
    hopeful = (
        job for job in order if job.id not in plan.pool.jobs and job.id not in table.absent and not plan.limit_on(job)
    )
    estimates = {} if table.paused else forecast.estimates(table, plan.pool, list(islice(hopeful, MAX_ESTIMATES)), now)
    reasons: dict[int, str] = {}  # by the first job of each lane
    for job in jobs:
        first = state.queue.find(job)[0][0]
        if job.id in table.absent:
            reason = "its gpuctl is stopped, so others go first until it resumes"
        elif table.paused:
            reason = f"grants are paused: {table.paused}"
        elif job.provisional:
            reason = "the rest of its batch is being placed"
        elif job.id in plan.pool.jobs:
            reason = STARTING
        elif job is plan.protected:
            reason = _reason(table, plan, job) + "; what comes free is kept for it"
        else:
            reason = reasons.get(first.id) or reasons.setdefault(first.id, _reason(table, plan, job))
        yield Wait(job, places.get(job.id, len(state.queue)), reason, estimates.get(job.id))


def line(table: Table, now: Now) -> list[Job]:
    """The jobs in the queue, by their places."""
    return _order(table, Plan(table, now)) if table.state.queue else []


def _order(table: Table, plan: Plan) -> list[Job]:
    """The likely order: those that start, then one from each lane in turn, higher priorities first."""
    queue = table.state.queue
    ranked = {id(lane): lane for lane in (queue.find(job)[0] for job in plan.line)}
    tiers: dict[tuple[bool, int, int], list[Lane]] = {}
    levels: dict[int, list[int]] = {}  # each user's priorities, the highest first
    for lane in (ranked | {id(lane): lane for lane in queue.lanes()}).values():
        spec = lane[0].spec
        if spec.demand.priority not in (own := levels.setdefault(spec.uid, [])):
            own.append(spec.demand.priority)
        tiers.setdefault((spec.demand.preemptible, -spec.site_priority, own.index(spec.demand.priority)), []).append(
            lane
        )
    order = [table.state.jobs[id] for id in (*table.offers, *plan.starts) if id in queue]
    for tier in sorted(tiers):
        rest = [[job for job in lane if job.id not in plan.pool.jobs] for lane in tiers[tier]]
        order += filter(None, chain.from_iterable(zip_longest(*rest)))
    return order


def _why_parked(table: Table, job: Job) -> str:
    if job.held:
        return f"it is held; `gpuctl update {job.ref} --unhold` lets it go"
    if job.awaits:
        return "it waits for job " + ", ".join(_some([table.state.jobs[id].ref for id in job.awaits]))
    return job.reason or ""


def _reason(table: Table, plan: Plan, job: Job) -> str:
    demand, pool = job.spec.demand, plan.pool
    suitable = [gpu for gpu in pool.gpus if suits(gpu, demand)]
    if len(suitable) < demand.gpus:
        return f"it cannot start unless an admin adds GPUs: those that suit it are down to {len(suitable)}"
    for name, amount in demand.needs.items():
        if amount > table.policy.capacity.get(name, 0):
            return f"it cannot start unless an admin raises what there is to {amount_of(name, amount)}"
    if limit := plan.limit_on(job):
        return limit

    parts = []
    barred = plan.barred(job)
    if len(usable := pool.usable(demand, barred)) < demand.gpus:
        obstacles = {gpu: pool.why_not(gpu, demand) for gpu in suitable if gpu not in usable}
        holders = [other for gpu, why in obstacles.items() if why == HELD for other in pool.on[gpu.uuid]]
        others = [
            f"GPU {gpu.label} {why or 'is kept for ' + barred[gpu.uuid].label}"
            + (f" ({_names(job, list(pool.on[gpu.uuid]))})" if pool.on[gpu.uuid] else "")
            for gpu, why in obstacles.items()
            if why != HELD
        ]
        parts += [f"{len(usable)} of {demand.gpus} {'with room' if demand.share else 'free'}"]
        parts += [f"held by {_names(job, holders)}"] * bool(holders) + _some(others)
    kept = plan.kept_resources(job)
    for name in dict.fromkeys([*pool.short_of(demand), *kept]):
        users = [other for other, _ in pool.jobs.values() if name in other.spec.demand.needs]
        text = f"it needs {amount_of(name, demand.needs[name])}, with {amount_of(name, max(0, pool.left[name]))} free"
        parts.append(
            text
            + (
                f" and kept for {kept[name].label}"
                if name in kept
                else f"; {_names(job, users)} has the rest" * bool(users)
            )
        )
    return "; ".join(parts) or "others are being started first"


def _names(job: Job, others: list[Job]) -> str:
    def name(other: Job) -> str:
        note = "its own script" if other.id in job.spec.inside else "ending" if other.outcome else None
        return other.label + (f" ({note})" if note else "")

    return ", ".join(_some(list(dict.fromkeys(map(name, others)))))


def _some(items: list[str]) -> list[str]:
    more = len(items) - MAX_OBSTACLES
    return items[:MAX_OBSTACLES] + ([f"{more} more"] if more > 0 else [])
