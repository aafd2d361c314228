"""The verbs that change state: asking for GPUs, taking them, and giving them back."""

from dataclasses import replace

from gpuctl.wire import Refusal
from gpud.core import admission, endings, schedule
from gpud.core.model import Job, Process, Spec
from gpud.host import pidfd, procfs
from gpud.host.cgroup import Cgroup
from gpud.server import requests, views
from gpud.server.connection import Message
from gpud.server.context import Call

MAX_KEY = 64
MAX_COMMAND = 1 << 17  # bytes; gpuctl shortens what it sends of a longer one, and still runs all of it
MAX_SCRIPT = 8  # processes that hold one request
FIRST_LOOK, SECOND_LOOK = 120.0, 1.0  # seconds to wait for a reading before a refusal


async def ask(call: Call, request: requests.Ask) -> Message:
    parts = call.parts
    job = call.own_job(request.job, request.key) if request.job else await _find_or_queue(call, request)
    if job.spec.client != call.process:
        raise Refusal(f"cannot wait for job {job.id}: another process asked for it", "use a new key", "denied")
    parts.audience.attach(job, call.connection)
    if job.state == "queued":
        parts.granter.welcome(job)
    elif job.state == "running":
        parts.audience.offer(job)  # the reply to its `take` was lost, and a second one gets the same lease
    return parts.audience.standing(job)


async def _find_or_queue(call: Call, request: requests.Ask) -> Job:
    parts, state = call.parts, call.parts.table.state
    user = await call.user()
    if request.kind == "request":
        refuse_if_locked(call, "request")

    def attempt() -> Job:
        if (call.uid, request.key) not in state.by_key:
            pid = call.process.pid
            inside = parts.table.enclosing(procfs.lineage(pid), procfs.cgroup(pid)) if state.running else []
            parts.ledger.promise(admission.admit(parts.table, _spec(call, request, user), inside, procfs.now()))
        return state.by_key[call.uid, request.key]

    try:
        return attempt()
    except Refusal as refusal:
        if refusal.code != "refused":
            raise
    # A refusal is final, so it must not rest on an old reading, or on none.
    await parts.granter.fresh(SECOND_LOOK if parts.table.read_after else FIRST_LOOK)
    return attempt()


def refuse_if_locked(call: Call, verb: str) -> None:
    """gpud never moves a process that it did not start, so that process could not open its GPUs."""
    if call.parts.enforcer.lock_holds:
        raise Refusal(
            f"cannot {verb} GPUs here: this machine lets only jobs that gpuctl starts open one",
            "use `gpuctl run -- CMD`, or `gpuctl shell`",
        )


def _spec(call: Call, request: requests.Ask, user: str) -> Spec:
    size = sum(len(word) + 1 for word in request.command) + len(request.cwd or b"")
    if not 0 < len(request.key) <= MAX_KEY or size > MAX_COMMAND or len(request.script) > MAX_SCRIPT:
        limits = f"{MAX_KEY} characters of key, {MAX_COMMAND} bytes of command and {MAX_SCRIPT} pids"
        raise Refusal("cannot accept the job: a field is empty or too long", f"the limits are {limits}", "usage")
    if (request.kind == "request") != bool(request.script):
        raise Refusal("cannot accept the job: a request, and only that, names a script", "see the protocol", "usage")
    state, most = call.parts.table.state, call.parts.per_user
    live = (state.queue, state.running)
    if sum(map(len, live)) >= most and sum(j.spec.uid == call.uid for jobs in live for j in jobs.values()) >= most:
        raise Refusal(f"cannot accept the job: you have {most} already", "wait until some of them have ended")
    return Spec(
        request.key,
        request.kind,
        call.uid,
        user,
        request.demand,
        client=call.process,
        script=tuple(pidfd.owned(pid, call.uid).process for pid in request.script),
        command=request.command,
        cwd=request.cwd,
        name=request.name,
    )


async def take(call: Call, request: requests.Take) -> Message:
    parts, job = call.parts, call.own_job(request.job, request.key)
    if job.spec.client != call.process:
        raise Refusal(f"cannot start job {job.id}: another process asked for it", "leave it to that one", "denied")
    async with parts.starting:
        if job.state == "queued":
            await _start(call, job, request)
        if job.state == "queued":
            parts.granter.welcome(job)
    return {"granted": True, **views.grant(job)} if job.state == "running" else {"granted": False}


async def _start(call: Call, job: Job, request: requests.Take) -> None:
    """If the offer has gone, or the journal cannot be written, the job stays queued and keeps its place."""
    parts, table = call.parts, call.parts.table
    holders, command = _processes(call, job, request)
    started = schedule.start(table, job, holders, command, procfs.now())
    if started and command:
        lease = await parts.enforcer.contain(job, started.lease)
        # That took a while, and anything may have happened to the job or its GPUs.
        again = schedule.start(table, job, holders, command, procfs.now())
        same = again and [hold.uuid for hold in again.lease.holds] == [hold.uuid for hold in lease.holds]
        started = again and replace(again, lease=replace(again.lease, cgroup=lease.cgroup, fenced=lease.fenced))
        started = started if same else None
    if started:
        try:
            parts.ledger.promise(started)
        except Refusal:
            table.offers.pop(job.id, None)


def _processes(call: Call, job: Job, request: requests.Take) -> tuple[tuple[Process, ...], Process | None]:
    """The holders and the command. gpud will signal all below the keeper, so that must be the caller's child."""
    if job.spec.kind == "request":
        return job.spec.script, None
    keeper, command = (pidfd.owned(pid or 0, call.uid) for pid in (request.keeper, request.command))
    if (keeper.parent, command.parent) != (call.process.pid, keeper.process.pid):
        raise Refusal(f"cannot start job {job.id} in processes that you did not fork", "see the protocol", "denied")
    return (keeper.process,), command.process


async def withdraw(call: Call, request: requests.Withdraw) -> Message:
    """The client gives up before its command has run, or its script has learnt of the GPUs."""
    job = call.own_job(request.job, request.key)
    reason = "--max-wait ran out" if request.timed_out else "its caller was interrupted"
    call.parts.ledger.record(endings.cancel(call.parts.table, job, reason, procfs.now(), force=True))
    return {}


async def report(call: Call, request: requests.Report) -> Message:
    parts, job = call.parts, call.own_job(request.job, request.key)
    if job.live:
        if not (job.lease and job.lease.command and call.process in (job.spec.client, *job.lease.holders)):
            raise Refusal(f"cannot report on job {job.id}: you are not its keeper", "see the protocol", "denied")
        parts.audience.attach(job, call.connection)
        account = endings.Account(request.exit_code, request.signal, request.empty, request.abandoned)
        others = Cgroup(job.lease.cgroup).is_populated() if job.lease.cgroup else bool(job.guests)
        parts.ledger.record(endings.report(parts.table, job, account, others, procfs.now()))
    return parts.audience.standing(job)


async def held(call: Call, request: requests.Held) -> Message:
    """What a `gpuctl release` means, as arguments for the verb `release`."""
    indices = set(request.gpus)
    if request.job is None:
        jobs = endings.held(call.parts.table, call.uid, request.script[:256], indices)
    else:
        jobs = [_own_lease(call, request.job)]
        endings.require_releasable(jobs[0], indices)
    return {"leases": [{"job": job.id, "gpus": sorted(indices & set(job.indices))} for job in jobs]}


async def release(call: Call, request: requests.Release) -> Message:
    table = call.parts.table
    call.parts.ledger.record(endings.release(table, _own_lease(call, request.job), set(request.gpus), procfs.now()))
    return {"kept": table.unwritable is None}


def _own_lease(call: Call, id: int) -> Job:
    job = call.parts.ledger.job(id)
    if job.spec.uid != call.uid:
        raise Refusal(
            f"cannot release job {job.id}: it belongs to {job.spec.user}",
            f"ask them; an admin can end it with `gpuctl cancel --force {job.id}`",
            "denied",
        )
    return job


async def cancel(call: Call, request: requests.Cancel) -> Message:
    parts, job = call.parts, call.parts.ledger.job(request.job)
    if job.spec.uid != call.uid:
        await call.require_admin(f"cannot cancel job {job.id}: it belongs to {job.spec.user}")
    if request.force and not job.spec.is_contained and job.lease:
        await call.require_admin(f"cannot take job {job.id}'s GPUs from its script (its owner can release them)")
    reason = f"cancelled by {await call.user()}"
    was_live = job.live
    parts.ledger.record(endings.cancel(parts.table, job, reason, procfs.now(), force=request.force))
    return {**parts.audience.standing(job), "kind": job.spec.kind, "was_live": was_live}
