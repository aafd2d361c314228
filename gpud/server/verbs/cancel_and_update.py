"""The verbs by which an owner or an admin changes a job: `cancel` and `update`."""

from dataclasses import replace

from gpuctl.protocol import replies
from gpuctl.protocol.wire import MAX_CANCELLED, Refusal
from gpud.core import events
from gpud.core.jobs import cancellation
from gpud.core.jobs.updates import Change
from gpud.core.state import lifecycle
from gpud.core.state.model import Job
from gpud.core.state.records import Ended, Ending
from gpud.server import views
from gpud.server.verbs import intake, requests
from gpud.server.verbs.context import Call

IN_ONE_STEP = 50


def _cannot_save(call: Call, job: Job) -> list[str]:
    """Of a job or a sweep that has been cancelled: those that cannot reach their GPU to save their work."""
    suspended = call.parts.table.state.suspended.values()
    return [each.ref for each in suspended if job.id in (each.id, each.parent) and _ends_suspended(each)]


def _ends_suspended(job: Job) -> bool:
    return lifecycle.is_ending(job) and lifecycle.is_suspended(job)


async def cancel(call: Call, request: requests.Cancel) -> replies.Cancelled:
    parts, ledger = call.parts, call.parts.ledger
    job = ledger.job(request.job, request.task)
    await call.require_owner_or_admin(job, "cancel")
    if request.force and not job.spec.is_contained and job.lease:
        await call.require_admin(f"cannot take job {job.marked_id}'s GPUs from its script (its owner can release them)")
    verdict = cancellation.on_request(f"cancelled by {await call.user()}")
    job = ledger.job(request.job, request.task)  # a task may have become a job meanwhile
    was_live = job.live
    if job.is_made_up and job.task is not None:
        ledger.handle(events.CancelFutureTask(ledger.job(job.id), job.task, verdict))
        job = ledger.job(request.job, request.task)
    else:
        ledger.handle(events.Cancel(job, verdict, request.force))
    return {
        **views.standing(parts.table, job),
        "ref": job.ref,
        "kind": job.spec.kind,
        "was_live": was_live,
        "cannot_save": _cannot_save(call, job),
    }


async def cancel_mine(call: Call, request: requests.CancelMine) -> replies.CancelledMine:
    state = call.parts.table.state
    verdict = cancellation.on_request(f"cancelled by {await call.user()}")
    if len(request.jobs) > MAX_CANCELLED:
        raise Refusal("cannot cancel so many at once", f"send {MAX_CANCELLED} at a time", "usage")
    named = [job for id in request.jobs if (job := state.jobs.get(id))]
    if request.of_anyone and (others := next((job for job in named if job.spec.uid != call.uid), None)):
        await call.require_admin(f"cannot cancel the jobs of {others.spec.user}: they are not yours")
    own = {job.id: job for job in named if job.id in state.jobs and (request.of_anyone or job.spec.uid == call.uid)}
    jobs = [job for job in own.values() if job.parent not in own]
    # Those that wait go first, so that none of them starts on the GPUs that another leaves.
    # The newest go first too, or they would end for want of a job that they were to follow.
    jobs.sort(key=lambda job: (bool(job.started), -job.id))
    cancelled = []
    for start in range(0, len(jobs), IN_ONE_STEP):
        if start:
            await call.parts.pacer.pause()
        some = jobs[start : start + IN_ONE_STEP]
        each = (events.Cancel(job, verdict, request.force and job.spec.is_contained, request.queued) for job in some)
        records = call.parts.ledger.handle(events.CancelMany(tuple(each)))
        ended = [state.jobs[record.job] for record in records if isinstance(record, Ending | Ended)]
        touched = {job.id for job in ended} | {job.parent for job in ended}
        cancelled += [job.id for job in some if job.id in touched]
    cannot_save = [ref for job in jobs for ref in _cannot_save(call, job)]
    return {"jobs": cancelled, "cannot_save": cannot_save, "kept": call.parts.table.unwritable is None}


async def update(call: Call, request: requests.Update) -> replies.Standing:
    job = intake.job_at(call, requests.Ref(request.job, request.task), "update")
    await call.require_owner_or_admin(job, "update")
    demand = intake.changes(request)
    if demand.keys() & {"time", "priority"}:
        raise Refusal(
            "cannot read the request: `time` and `priority` are fields of its own", "see the protocol", "usage"
        )
    change = Change(request.time, request.held, request.priority, request.keep, request.among_own)
    change = replace(change, demand=demand or None, limit=request.limit, name=request.name)
    call.parts.ledger.handle(events.Update(job, change, await call.user(), await call.is_admin()))
    return views.standing(call.parts.table, job)
