"""`gpuctl update`: a job's time limit, priority, hold, name and protection from idle reclaim, and what it waits for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuctl.protocol.units import format_time
from gpuctl.protocol.wire import Refusal
from gpud.core.gpus.matching import suits
from gpud.core.jobs import admission, time_limits, validation
from gpud.core.state import lifecycle, sweeps
from gpud.core.state.model import MAX_NAME, Demand, Job, Now
from gpud.core.state.records import Record, Updated
from gpud.core.state.table import Table

MAX_KEEP = 86400.0


@dataclass(frozen=True)
class Change:
    """None leaves a thing as it is."""

    time: float | None = None
    held: bool | None = None
    priority: int | None = None
    keep: float | None = None
    among_own: bool = False  # even an admin's priority then counts only among the owner's jobs
    demand: Mapping[str, Any] | None = None  # fields of Demand, other than its time and priority
    limit: int | None = None  # a sweep's tasks at a time
    name: str | None = None


def update(table: Table, job: Job, change: Change, user: str, is_admin: bool, now: Now) -> list[Record]:
    """For a sweep, the change reaches each of its tasks that it suits. An admin may go beyond `max_time`."""
    _check(table, job, change, is_admin)
    tasks = table.state.tasks.get(job.id, {}).values()
    records: list[Record] = []
    for each in (job, *tasks):
        own = change if each is job else replace(change, limit=None, name=sweeps.name_of_task(change.name, each))
        if lifecycle.has_lease(each):
            own = replace(own, held=None, demand=None)
            if change.time is not None:
                _check_time_of_running(table, job, each, change.time, is_admin, now)
        if each.outcome or own == Change() or (not is_admin and _what_it_would_undo(table, each, own)):
            continue
        by_admin = is_admin and not change.among_own
        site_priority = own.priority if by_admin else each.spec.site_priority
        record = Updated(now.wall, each.id, user, own.time, own.held, own.priority, site_priority, own.keep, by_admin)
        records.append(replace(record, demand=_new_demand(table, each, own, now), limit=own.limit, name=own.name))
    return records


def _new_demand(table: Table, job: Job, change: Change, now: Now) -> Demand | None:
    """It is checked as a new job's would be, together with a sweep's new limit."""
    if not change.demand and change.limit is None:
        return None
    batch, demand = job.spec.batch, replace(job.spec.demand, **(change.demand or {}))
    if batch and batch.sweep and change.limit is not None:
        batch = replace(batch, sweep=replace(batch.sweep, limit=change.limit))
    spec = replace(job.spec, demand=replace(demand, time=change.time or demand.time), batch=batch)
    validation.check(table.policy, spec)
    possible = admission.possible_demand(table, spec, replace(job, parent=None), now)
    return replace(possible, time=demand.time) if change.demand else None


def made_longer(table: Table, records: list[Record]) -> list[tuple[Job, float]]:
    """The running jobs that these records give more time, each with its new limit."""
    longer = []
    for record in records:
        if isinstance(record, Updated) and record.time and (job := table.state.leased.get(record.job)):
            before = job.spec.demand.time
            if before is not None and record.time > before and job.spec.is_contained:
                longer.append((job, record.time))
    return longer


def _check(table: Table, job: Job, change: Change, is_admin: bool) -> None:
    what = f"cannot update job {job.marked_ref}"
    if change == Change(among_own=change.among_own):
        raise Refusal(f"{what}: no change was named", "give one such as --time, --hold or -n", "usage")
    if len(change.name or "") > MAX_NAME:
        raise Refusal("cannot use so long a name", f"keep --name to {MAX_NAME} characters", "usage")
    if not 0 <= (change.keep or 0) <= MAX_KEEP:
        raise Refusal(f"{what}: --keep is at most {format_time(MAX_KEEP)}", "ask again when that has passed", "usage")
    if job.outcome:
        raise Refusal(f"{what}: it {'is ending' if job.live else 'has ended'}", f"see `gpuctl show {job.marked_id}`")
    if change.held and lifecycle.has_lease(job):
        hint = f"only a waiting job can be held; `gpuctl cancel {job.marked_id}` ends it"
        raise Refusal(f"{what}: it is running already", hint)
    _check_work(job, change, what)
    if not is_admin and (undone := _what_it_would_undo(table, job, change)):
        raise Refusal(f"{what}: an admin has {undone}", "ask an admin to change it", "denied")
    if change.time is not None:
        # A running job can be warned at once, so its --signal needs no room. One that is starting has no handler yet.
        is_new = "signal" in (change.demand or {})
        signal = None if lifecycle.has_lease(job) or is_new else job.spec.demand.signal
        spec = replace(job.spec, demand=replace(job.spec.demand, time=change.time, grace=None, signal=signal))
        validation.check(table.policy, spec)
        if not is_admin:
            admission.check_max_time(table, spec)


def _check_work(job: Job, change: Change, what: str) -> None:
    batch = job.spec.batch
    if change.limit is not None and not job.sweep:
        hint = f"name its sweep, {job.parent}" if job.parent else "leave out --array"
        raise Refusal(f"{what}: only a sweep has a limit on its tasks", hint, "usage")
    if change.name is not None and batch and batch.fills_logs and b"{name" in batch.log + (batch.error_log or b""):
        raise Refusal(f"{what}: its name is a part of its log's", "leave out --name")
    if not change.demand:
        return
    if lifecycle.has_lease(job):
        hint = f"cancel it, and use `gpuctl retry {job.marked_ref}` with the change"
        raise Refusal(f"{what}: it is running, and only what a waiting job asks for can change", hint)
    if batch is None:
        raise Refusal(f"{what}: only a submitted job's demand can change", "end its command, and type it again")
    if batch.provisional:
        raise Refusal(f"{what}: the rest of its batch is being placed", "try again in a moment")


def _check_time_of_running(table: Table, named: Job, job: Job, time: float, is_admin: bool, now: Now) -> None:
    """`job` is the one that was `named`, or a task of it."""
    ran = time_limits.time_run(job, now)
    if ran >= time:
        who = "it" if job is named else "a task"
        raise Refusal(
            f"cannot update job {named.marked_ref}: {who} has run for {format_time(ran)} already",
            "--time is the whole limit, counted from the start; use `gpuctl cancel` to end it now",
        )
    is_longer = job.spec.demand.time is not None and time > job.spec.demand.time
    if is_longer and not is_admin and (waiter := _borrowed_from(table, job)):
        why = f"cannot give job {job.marked_ref} more time: it started on GPUs that are kept for {waiter.label}"
        raise Refusal(why, "ask an admin, or submit the rest as a new job")


def _borrowed_from(table: Table, job: Job) -> Job | None:
    """The waiter, if `job` got GPUs that were reserved for it by promising to be gone in time."""
    if job.spec.demand.preemptible:
        return None
    state = table.state
    waiters = [lane[0] for lane in state.queue.lanes() if lane[0].spec.site_priority > max(0, job.spec.site_priority)]
    waiters = [waiter for waiter in waiters if (job.started or 0) >= waiter.submitted]
    if (protected := state.protected_job()) and (job.started or 0) >= (protected.protected or 0):
        waiters.append(protected)
    for waiter in waiters:
        if any(suits(state.gpus[gpu.uuid], waiter.spec.demand) for gpu in job.gpus):
            return waiter
    return None


def is_decided_by_admin(table: Table, job: Job, name: str) -> bool:
    """Whether an admin has decided "held", "priority" or "time" for the job, or for its sweep."""
    sweep = table.state.jobs.get(job.parent or 0)
    return name in job.admin_set or (sweep is not None and name in sweep.admin_set)


def _what_it_would_undo(table: Table, job: Job, change: Change) -> str | None:
    """What an admin did that an owner's change would undo."""
    if change.held is False and is_decided_by_admin(table, job, "held"):
        return "held it"
    if change.priority is not None and not change.among_own and is_decided_by_admin(table, job, "priority"):
        return "set its priority"
    is_longer = change.time is not None and change.time > (job.spec.demand.time or 0)
    if is_longer and is_decided_by_admin(table, job, "time"):
        return "set its time limit"
    return None
