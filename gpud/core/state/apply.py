"""How each record changes the state. Nothing here decides anything, so replaying a journal gives the same state."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from gpuctl.protocol import mentions
from gpuctl.protocol.units import commas, count, format_time
from gpud.core.state import apply_suspension, lifecycle, past_use, sweeps
from gpud.core.state.dependencies import why_doomed
from gpud.core.state.durable import Snapshot, State, load_of
from gpud.core.state.model import (
    Job,
    LeasedGpu,
    Notification,
    Occasion,
    PastUse,
    Progress,
    Stint,
    cause_in_old_reason,
)
from gpud.core.state.out_of_service import drain_reason
from gpud.core.state.records import (
    Booked,
    BookingForgotten,
    Booted,
    Cleared,
    Clocked,
    Confirmed,
    Drained,
    Due,
    Enclosed,
    Ended,
    Ending,
    Exited,
    Faulted,
    GpuRecord,
    Identified,
    Inventory,
    JobRecord,
    Joined,
    Lingering,
    Measured,
    Noted,
    Notified,
    Overtaken,
    Postponed,
    Protected,
    Proved,
    Queued,
    Record,
    Released,
    Repaired,
    Requeued,
    Restored,
    Resumed,
    Resuming,
    Signalled,
    Split,
    Started,
    SuspensionRecord,
    Tallied,
    Throttled,
    Updated,
    Warned,
)


class IllegalRecord(Exception):
    """A record that does not follow from the state. The state is unchanged."""


def check_batch(state: State, records: Sequence[Record]) -> None:
    """Raise unless each can be applied after those before it. They are tried on a copy of what they touch."""
    if len(records) == 1:
        _check(state, records[0])
        return
    ids = {record.job for record in records if isinstance(record, Queued | Split | JobRecord)}
    ids |= {record.sweep for record in records if isinstance(record, Split)}
    if any(isinstance(record, Started | Resuming) for record in records):
        ids |= state.leased.keys()
    copies = [copy(state.jobs[id]) for id in sorted(ids) if id in state.jobs]
    for job in copies:
        job.progress = Progress() if job.progress else None
        job.awaits = ()
    trial = State(Snapshot(jobs=tuple(job for job in copies if job.live)))
    trial.jobs |= {job.id: job for job in copies if not job.live}
    for record in records:
        apply_record(trial, record)


def _check(state: State, record: Record) -> None:
    if isinstance(record, Queued | Split) and record.job in state.jobs:
        raise IllegalRecord(f"job id {record.job} is in use")
    if isinstance(record, Split) and record.sweep not in state.tasks:
        raise IllegalRecord(f"task {record.task} of job {record.sweep}, which is no live sweep")
    if not isinstance(record, JobRecord):
        return
    job = state.jobs.get(record.job)
    if job is None or not lifecycle.allows(job, record):
        story = mentions.plain("; ".join(event.text for event in state.events if event.job == record.job))
        now = job.state if job else "unknown"
        raise IllegalRecord(f"{type(record).__name__} for job {record.job}, which is {now} ({story})")
    if isinstance(record, SuspensionRecord) and not apply_suspension.fits(job, record):
        raise IllegalRecord(f"{type(record).__name__} for job {record.job}, whose suspension is {job.suspension}")
    for gpu in gpus_taken_by(record):
        if others := [other for other in state.in_the_way(gpu.uuid, job.spec.demand.share) if other is not job]:
            raise IllegalRecord(f"GPU {gpu.index} is held by job {others[0].id}")


def gpus_taken_by(record: Record) -> tuple[LeasedGpu, ...]:
    if isinstance(record, Started):
        return record.lease.holds
    return (record.gpu,) if isinstance(record, Resuming) else ()


def apply_record(state: State, record: Record) -> None:
    _check(state, record)
    state.believed = state.believed or record.at
    last_sign_of_life = state.last_at
    # A job's record may be dated back, to when its command ended.
    state.last_at = max(state.last_at, record.at) if isinstance(record, JobRecord) else record.at
    match record:
        case Queued():
            _add_job(state, record)
        case Split():
            _add_task(state, record)
        case _ if isinstance(record, JobRecord):
            job = state.jobs[record.job]
            job.state = lifecycle.state_after(job, record)
            _change_job(state, job, record)
            state.index(job)
        case Booted():
            state.boot_id, state.vacancies = record.boot_id, {}
            state.out_of_service.apply(record)
            for job in state.timed_waiters.values():
                job.queued_uptime = -max(0, last_sign_of_life - job.submitted)
        case Clocked():
            state.believed = record.believed
        case Booked():
            _book(state, record)
        case BookingForgotten():
            state.bookings.pop(record.id, None)
        case Tallied():
            _tally(state, record)
        case Noted():
            state.audit(record.at, record.kind, record.text, record.job, record.user, record.gpus)
        case Repaired():
            state.next_job = max(state.next_job, record.next_job)
            state.audit(record.at, "repaired", "the journal was repaired", None, None, ())
        case Notified():
            state.notifications.pop(record.letter, None)
            state.new_notifications.pop(record.letter, None)
        case _:
            _change_gpus(state, record)


def _add_job(state: State, record: Queued) -> None:
    job = Job(record.job, record.spec, record.at, awaits=record.awaits, doomed=record.doomed)
    job.queued_uptime = record.uptime
    job.deferred = job.waits_since > record.at
    job.held = bool(job.spec.batch and job.spec.batch.hold)
    text = f"asked for {count(job.spec.demand.gpus, 'GPU')}"
    if job.sweep:
        job.progress = Progress()
        text += f" for each of {count(job.sweep.size, 'task')}"
    state.add(job)
    _audit_job(state, job, record.at, "queued", text)


def _add_task(state: State, record: Split) -> None:
    sweep = state.jobs[record.sweep]
    assert sweep.progress
    if record.early:
        sweep.progress.early.append(record.task)
    else:
        sweep.progress.last = record.task
    task = sweeps.task_of(sweep, record.task, record.job)
    state.add(task)
    _audit_job(state, task, record.at, "queued", f"queued as task {task.marked_ref}")


def _change_job(state: State, job: Job, record: JobRecord) -> None:
    match record:
        case Updated():
            _update(state, job, record)
        case Throttled():
            job.throttled = record.on
        case Confirmed():
            for each in (job, *state.tasks.get(job.id, {}).values()):
                assert each.spec.batch
                each.spec = replace(each.spec, batch=replace(each.spec.batch, provisional=False))
        case Postponed():
            _postpone(state, job, record)
        case Resumed():
            job.postponed = None
        case Due():
            job.deferred = False
        case Overtaken():
            job.overtaken = record.at
        case Protected():
            state.protected = job.id
            job.protected = job.protected or record.at
            _audit_job(state, job, record.at, "protected", "what comes free is now kept for it")
        case Started():
            _start(state, job, record)
        case Warned():
            job.warned = True
            _audit_job(state, job, record.at, "warned", "warned of its time limit")
        case Measured():
            job.usage, job.last_seen = record.usage, record.at
        case Joined():
            job.guests = record.guests
            _audit_job(state, job, record.at, "joined", f"joined by pid {record.guests[-1].pid}")
        case Enclosed():
            assert job.lease
            job.lease = replace(job.lease, containers=record.containers)
            _audit_job(state, job, record.at, "containers", f"its containers run in {record.containers}")
        case Lingering():
            job.lingering = True
            _audit_job(state, job, record.at, "lingering", "its command has ended, and its containers run on")
        case Exited():
            job.exit_code, job.signal = record.exit_code, record.signal
        case Released():
            _release(state, job, record)
        case Ending():
            _set_outcome(job, record)
            job.kill_at = record.kill_at
            _audit_job(state, job, record.at, "ending", f"ending ({record.reason})")
        case Signalled():
            job.signalled = True
        case Requeued():
            _requeue(state, job, record)
        case Ended():
            _end(state, job, record)
        case _:
            apply_suspension.apply(state, job, record)


def _update(state: State, job: Job, record: Updated) -> None:
    changes = _update_work(state, job, record)
    if record.time is not None:
        job.spec = replace(job.spec, demand=replace(job.spec.demand, time=record.time))
        job.warned = False
        if job.lease:
            job.lease = replace(job.lease, deadline=job.lease.begun + record.time)
        changes.append(f"time limit set to {format_time(record.time)}")
    if record.held is not None:
        job.held, job.postponed = record.held, None
        changes.append("held" if job.held else "let go")
        if job.progress and not job.held:
            job.progress.forgiven = job.progress.failures
    if record.priority is not None:
        demand = replace(job.spec.demand, priority=record.priority)
        job.spec = replace(job.spec, demand=demand, site_priority=record.site_priority or 0)
        changes.append(f"priority set to {record.priority}")
    if record.keep is not None:
        job.keep_until = record.at + record.keep
        changes.append(f"kept from reclaim for {format_time(record.keep)}")
    if record.by_admin:
        job.admin_set = _decided_by_admin(job, record)
    _audit_job(state, job, record.at, "updated", f"{' and '.join(changes)} by {record.user}")


def _update_work(state: State, job: Job, record: Updated) -> list[str]:
    """Its demand, its name and a sweep's limit. Returns the changes in words."""
    changes = []
    state.loads[job.spec.uid].subtract(load_of(job))
    if record.demand is not None:
        if record.demand.gpus > job.spec.demand.gpus:  # it has not been passed over as a job of this size
            job.overtaken = job.protected = None
            if state.protected == job.id:
                state.protected = 0
        job.spec = replace(job.spec, demand=record.demand)
        changes.append("demand changed")
    if record.limit is not None and job.spec.batch and job.sweep:
        job.spec = replace(job.spec, batch=replace(job.spec.batch, sweep=replace(job.sweep, limit=record.limit)))
        changes.append(f"limit set to {count(record.limit, 'task')} at a time")
    if record.name is not None:
        job.spec = replace(job.spec, name=record.name)
        changes.append("renamed")
    state.loads[job.spec.uid].update(load_of(job))
    return changes


def _decided_by_admin(job: Job, record: Updated) -> tuple[str, ...]:
    """Letting a job go, or giving it priority 0, hands that choice back to its owner."""
    decided = set(job.admin_set)
    for name, value in (("held", record.held), ("priority", record.priority), ("time", record.time)):
        if value:
            decided.add(name)
        elif value is not None:
            decided.discard(name)
    return tuple(sorted(decided))


def _postpone(state: State, job: Job, record: Postponed) -> None:
    job.postponed = record.reason
    if not record.gave_up:
        _audit_job(state, job, record.at, "postponed", record.reason)
        return
    job.held = True
    _audit_job(state, job, record.at, "held", f"held: {record.reason}")
    if "end" in job.spec.notify or "fail" in job.spec.notify:
        _notify(state, job, "held")


def _start(state: State, job: Job, record: Started) -> None:
    job.started, job.lease, job.waited_for = record.at, record.lease, record.waited_for
    job.reason = job.overtaken = job.protected = None
    if record.command:
        job.spec = replace(job.spec, command=record.command)
    if job.attempt == 1:
        _notify_if_asked(state, job, "start")
    sweep = state.jobs.get(job.parent or 0)
    job.code_changed = record.code_changed
    if sweep and record.code_changed and not sweep.code_changed:
        sweep.code_changed = f"from task {job.ref} on, {record.code_changed}"
    if sweep and sweep.started is None:
        sweep.started, sweep.waited_for = record.at, record.waited_for
        _notify_if_asked(state, sweep, "start")

    state.occupy(job)
    for gpu in job.gpus:
        state.vacancies.pop(gpu.uuid, None)
        apply_suspension.note_taken(state, gpu.uuid)
    uid = str(job.spec.uid)
    state.past_use[uid] = past_use.with_start(state.past_use.get(uid, PastUse()), job.spec.demand.gpus, record.at)
    if state.protected == job.id:
        state.protected = 0

    text = f"started on GPU {commas(job.indices)}" if job.gpus else "started with no GPU"
    if job.attempt > 1:
        text += f", attempt {job.attempt}"
    _audit_job(state, job, record.at, "started", text)


def _release(state: State, job: Job, record: Released) -> None:
    assert job.lease
    given_back = [gpu for gpu in job.gpus if gpu.uuid in record.uuids]
    _vacate(state, job, given_back, record.at)
    _audit_job(state, job, record.at, "released", f"gave back GPU {commas(gpu.index for gpu in given_back)}")
    job.lease = replace(job.lease, holds=tuple(gpu for gpu in job.gpus if gpu not in given_back))


def _set_outcome(job: Job, record: Ending | Ended) -> None:
    job.outcome, job.reason = record.outcome, record.reason
    job.cause = record.cause or cause_in_old_reason(record.reason)


def _requeue(state: State, job: Job, record: Requeued) -> None:
    _vacate(state, job, job.gpus, record.at)
    _audit_job(state, job, record.at, "requeued", f"{record.reason}; queued again")
    job.attempt += 1
    if record.retry:
        job.retried += 1
    job.usage = record.usage
    # The rest belonged to the attempt that is over.
    job.lease = job.started = job.kill_at = job.exit_code = job.signal = None
    job.outcome = job.cause = job.reason = job.waited_for = None
    job.guests, job.warned, job.signalled, job.lingering = (), False, False, False
    job.held = job.parent in state.tasks and state.jobs[job.parent].held


def _end(state: State, job: Job, record: Ended) -> None:
    _set_outcome(job, record)
    job.ended, job.usage = record.at, record.usage or job.usage
    _vacate(state, job, job.gpus, record.at)
    _audit_job(state, job, record.at, record.outcome, record.reason)
    state.loads[job.spec.uid].subtract(load_of(job))
    wants_fail = "fail" in job.spec.notify and not lifecycle.has_succeeded(job)
    _notify_if_asked(state, job, "fail" if wants_fail else "end")

    state.tasks.pop(job.id, None)
    if job.parent and state.tasks.get(job.parent, {}).pop(job.id, None):
        sweeps.count_in(state.jobs[job.parent], job)
    for dependant in state.dependants.pop(job.id, ()):
        if dependant.live:
            at = dependant.awaits.index(job.id)
            dependant.awaits = dependant.awaits[:at] + dependant.awaits[at + 1 :]
            dependant.doomed = dependant.doomed or why_doomed(dependant.spec, job)
            state.index(dependant)


def _vacate(state: State, job: Job, gpus: Sequence[LeasedGpu], at: float) -> None:
    """Close the job's stint, charge its owner for it, and make these GPUs vacancies."""
    if job.lease and not lifecycle.is_suspended(job):
        job.stints += (Stint(job.open_since, at, tuple(job.indices)),)
    if job.gpus:
        uid = str(job.spec.uid)
        *before, last = job.stints
        was_resumed = job.lease and job.lease.resumed
        earlier = sum(stint.gpu_seconds for stint in before if stint.begun >= (job.started or 0)) if was_resumed else 0
        state.past_use[uid] = past_use.with_stint(state.past_use.get(uid, PastUse()), last, earlier)
    state.vacate(job, gpus)
    apply_suspension.drop(job, at)


def _change_gpus(state: State, record: GpuRecord) -> None:
    match record:
        case Inventory():
            state.gpus = {gpu.uuid: gpu for gpu in record.gpus}
            state.to_follow_up.update(state.tasks)  # how many tasks are queued ahead depends on the GPUs
        case Cleared():
            state.vacancies.pop(record.uuid, None)
        case Proved():
            state.proofs[record.driver] = record.models
            passed = ", ".join(record.models) or "no GPU"
            state.audit(
                record.at,
                "checked",
                f"under driver {record.driver}, suspending works on {passed}",
                None,
                record.user,
                (),
            )
        case Faulted() | Identified():
            state.out_of_service.apply(record)
        case Drained():
            state.out_of_service.apply(record)
            _audit_gpus(state, record, "drained", f"drained {drain_reason(record)}")
        case Restored():
            state.out_of_service.apply(record)
            # An admin's word outweighs memory that has not come back. A reading must still show no process.
            for uuid in state.vacancies.keys() & record.uuids:
                state.vacancies[uuid] = replace(state.vacancies[uuid], baseline=None)
            _audit_gpus(state, record, "restored", f"put back in service by {record.user}")


def _book(state: State, record: Booked) -> None:
    booking = record.booking
    state.bookings[booking.id] = booking
    state.next_booking = max(state.next_booking, booking.id + 1)
    if record.charge:
        uid = str(booking.uid)
        state.past_use[uid] = past_use.with_charge(state.past_use.get(uid, PastUse()), record.charge, record.at)
    if record.news:
        indices = tuple(state.gpus[uuid].index for uuid in booking.uuids if uuid in state.gpus)
        state.audit(record.at, "booking", record.news, None, booking.user or booking.by, indices)


def _tally(state: State, record: Tallied) -> None:
    before = state.unleased.pop(record.user, ())
    if spans := before[: record.start] + record.spans + before[record.stop :]:
        state.unleased[record.user] = spans


def _notify_if_asked(state: State, job: Job, occasion: Occasion) -> None:
    if occasion in job.spec.notify:
        _notify(state, job, occasion)


def _notify(state: State, job: Job, occasion: Occasion) -> None:
    if job.parent or job.provisional:
        return
    for channel in job.spec.channels:
        notification = Notification(job.id, occasion, channel)
        if notification not in state.notifications:
            state.notifications[notification] = state.new_notifications[notification] = None


def _audit_job(state: State, job: Job, at: float, kind: str, text: str) -> None:
    state.audit(at, kind, text, job.id, job.spec.user, tuple(job.indices))


def _audit_gpus(state: State, record: Drained | Restored, kind: str, text: str) -> None:
    indices = tuple(state.gpus[uuid].index for uuid in record.uuids if uuid in state.gpus)
    subject = f"GPU {commas(indices)}" if indices else "every GPU"
    state.audit(record.at, kind, f"{subject} {text}", None, record.user, indices)
