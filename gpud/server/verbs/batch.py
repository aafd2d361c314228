"""The verbs for jobs that the daemon starts itself: `submit`, `fit`, `confirm`, and a keeper's `begin`."""

from dataclasses import replace

from gpuctl.protocol import mentions, replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.jobs import admission
from gpud.core.jobs.endings import Verdict
from gpud.core.scheduler import fitting
from gpud.core.state import lifecycle
from gpud.core.state.model import MAX_NAME, Batch, Job, Spec
from gpud.host.process import pidfd, procfs
from gpud.server import views
from gpud.server.transport.connection import Reply
from gpud.server.verbs import caller_limits, dependencies, intake, leasing, requests
from gpud.server.verbs.context import Call

NOW_PATIENCE = 20.0
FIT_PATIENCE = 1.0  # the client is waiting for other hosts too


async def submit(call: Call, request: requests.Submit) -> replies.Standing:
    parts = call.parts
    if not (request.command and request.cwd.startswith(b"/") and request.batch.log.startswith(b"/")):
        raise Refusal("cannot accept the job: it needs a command, and whole paths", "see the protocol", "usage")
    before = await dependencies.find(call, request.after, request.after_any)
    batch = intake.batch(request.batch, before.after, before.after_any)
    if batch.own_log and parts.log_prefix:
        batch = replace(batch, log=parts.log_prefix)
    spec = replace(intake.spec(call, request, "submit", await call.user()), batch=batch)
    if batch.whole:
        return await _queue_whole(call, spec, request.payload)
    return intake.standing_with_warnings(call, await queue(call, spec, request.payload, before.jobs))


async def _queue_whole(call: Call, spec: Spec, payload: bytes) -> replies.Standing:
    """It is queued provisionally, and confirmed when each task has its offer. Only a lost race leaves a trace."""
    parts, batch = call.parts, spec.batch
    assert batch
    if not parts.ledger.by_key(call.uid, spec.key):
        found = await _fit(call, spec, NOW_PATIENCE)
        fitting.check_whole(spec)
        if found.now < fitting.size(spec):
            raise fitting.no_room(spec, found.now)
    job = await queue(call, replace(spec, batch=replace(batch, provisional=True, max_wait=None)), payload)
    await _require_offers(call, job)
    if not batch.provisional:
        _confirm(call, job)
    return intake.standing_with_warnings(call, job)


async def _require_offers(call: Call, job: Job) -> None:
    table = call.parts.table

    def offered() -> int:
        return sum(each.id in table.offers for each in table.state.members(job))

    if not (job.provisional and job.spec.batch and job.spec.batch.whole) or offered() == fitting.size(job.spec):
        return
    await call.parts.poller.fresh(NOW_PATIENCE)
    if job.provisional and (room := offered()) < fitting.size(job.spec):
        call.parts.ledger.handle(
            events.Cancel(job, Verdict("cancelled", "unconfirmed", "not all of its batch could start"))
        )
        raise fitting.no_room(job.spec, room)


async def confirm(call: Call, request: requests.Confirm) -> replies.Standing:
    job = call.own_job(request.job, request.key)
    await _require_offers(call, job)  # a restart forgets offers
    _confirm(call, job)
    return views.standing(call.parts.table, job)


def _confirm(call: Call, job: Job) -> None:
    if job.provisional and job.outcome:
        raise Refusal(f"cannot start job {job.marked_id}: {job.reason}", "submit it again")
    if job.provisional and lifecycle.is_waiting(job):
        call.parts.ledger.handle(events.Confirm(job))


async def fit(call: Call, request: requests.Fit) -> replies.Fit:
    spec = Spec(
        "", "submit", call.uid, await call.user(), intake.demand(request.demand), client=None, batch=Batch(b"/")
    )
    found = await _fit(call, spec, FIT_PATIENCE)
    return {"now": found.now, "slots": found.slots, "waiting": views.waiting_by_user(call.parts.table).total()}


async def _fit(call: Call, spec: Spec, patience: float) -> fitting.Fit:
    spec = await caller_limits.with_limits(call, spec)
    await call.after(call.parts.poller.fresh(patience))
    table, now = call.parts.table, procfs.now()
    return fitting.fit(table, admission.admit(table, spec, (), (), now).spec, now)


async def queue(call: Call, spec: Spec, payload: bytes, follows: tuple[Job, ...] = ()) -> Job:
    parts = call.parts
    job = parts.ledger.by_key(call.uid, spec.key) or await intake.queue(call, spec, payload, follows)
    if spec.batch and spec.batch.max_wait == 0 and not spec.batch.provisional:
        await parts.poller.fresh(NOW_PATIENCE)
        if job.cause == "max-wait":
            hint = f"see who is in the way with `{mentions.LS}`, or allow a longer --max-wait"
            raise Refusal(f"cannot start job {job.marked_id} now", hint, "max-wait")
    return job


async def begin(call: Call, request: requests.Begin) -> Reply:
    """Two keepers may be about for one job, if the daemon that started the first has died. One gets it."""
    parts, job = call.parts, call.own_job(request.job, request.key)
    command = pidfd.owned(request.command, call.uid)
    if not job.spec.batch or command.parent != call.process.pid:
        raise Refusal(
            f"cannot start job {job.marked_id} in a process that you did not fork", "see the protocol", "denied"
        )
    intake.check_command(request.shown or ())
    code_changed = request.code_changed and request.code_changed[:MAX_NAME]
    async with parts.turn_to_start(job):
        if lifecycle.is_waiting(job) and job.attempt == request.attempt:
            await leasing.start(call, job, (call.process,), command.process, request.shown, code_changed)
    if parts.table.unwritable and lifecycle.is_waiting(job):
        # A write that failed may be on disk all the same. The next daemon would then expect this keeper.
        raise Refusal(f"cannot start job {job.marked_id} yet: {parts.table.unwritable}", "ask again", "down")
    if not _is_kept_by_caller(call, job):
        parts.poller.wake()
        return {"granted": False}
    parts.notices.attach(job, call.connection)
    return {"granted": True, **views.grant(job)}


def _is_kept_by_caller(call: Call, job: Job) -> bool:
    return lifecycle.is_running(job) and job.lease is not None and call.process in job.lease.holders
