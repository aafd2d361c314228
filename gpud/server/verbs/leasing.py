"""The verbs of a lease: asking for GPUs, taking them, and giving them back."""

from dataclasses import replace

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.jobs import cancellation
from gpud.core.jobs.release import leases_meant, require_releasable
from gpud.core.jobs.supervision import KeeperReport
from gpud.core.scheduler import offers
from gpud.core.state import lifecycle
from gpud.core.state.model import Job, Process
from gpud.host.isolation import oom
from gpud.host.process import engines, pidfd, procfs
from gpud.host.process.cgroup import Cgroup
from gpud.server import views
from gpud.server.transport.connection import Reply
from gpud.server.verbs import intake, requests
from gpud.server.verbs.context import Call, Parts

MAX_SCRIPT = 8  # processes that hold one request


def expect_ask(parts: Parts) -> None:
    """With nobody waiting, the job will probably start at once."""
    if not parts.table.state.queue:
        parts.enforcer.expect_start()


async def ask(call: Call, request: requests.Ask) -> replies.Standing:
    parts = call.parts
    expect_ask(parts)
    job = call.own_job(request.job, request.key) if request.job else await _find_or_queue(call, request)
    if job.spec.client != call.process:
        raise Refusal(f"cannot wait for job {job.marked_id}: another process asked for it", "use a new key", "denied")
    parts.notices.attach(job, call.connection)
    if lifecycle.is_waiting(job):
        parts.ledger.handle(events.WaiterListens(job))
    elif lifecycle.is_running(job):
        parts.notices.send_offer(job)  # the reply to its `take` was lost, and a second one gets the same lease
    standing = intake.standing_with_warnings(call, job)
    if request.job:
        standing["warnings"] = []  # it has had them
    return standing


async def _find_or_queue(call: Call, request: requests.Ask) -> Job:
    table, user = call.parts.table, await call.user()
    if job := table.state.by_key.get((call.uid, request.key)):
        return job
    if request.kind == "request":
        refuse_if_locked(call, "request")
    if (request.kind == "request") != bool(request.script) or len(request.script) > MAX_SCRIPT:
        why = f"a request, and only that, names a script, of up to {MAX_SCRIPT} pids"
        raise Refusal(f"cannot accept the job: {why}", "see the protocol", "usage")
    script = tuple(pidfd.owned(pid, call.uid).process for pid in request.script)
    spec = replace(intake.spec(call, request, request.kind, user), script=script)
    return await intake.queue(call, spec, request.payload)


def refuse_if_locked(call: Call, verb: str) -> None:
    """gpud never moves a process that it did not start, so that process could not open its GPUs."""
    if call.parts.enforcer.lock_holds:
        raise Refusal(
            f"cannot {verb} GPUs here: this machine lets only jobs that gpuctl starts open one",
            "use `gpuctl run -- CMD`, or `gpuctl shell`",
        )


def _job_to_start(call: Call, request: requests.Take) -> Job:
    job = call.own_job(request.job, request.key)
    if job.spec.client != call.process:
        raise Refusal(
            f"cannot start job {job.marked_id}: another process asked for it", "leave it to that one", "denied"
        )
    return job


async def prepare(call: Call, request: requests.Take) -> Reply:
    """The job is next in line. This grants nothing, and only makes its `take` quicker."""
    job = _job_to_start(call, request)
    async with call.parts.turn_to_start(job):
        if lifecycle.is_waiting(job):
            _, command = _processes(call, job, request)
            if command:
                await call.parts.enforcer.place_ahead(job, command)
    return {}


async def take(call: Call, request: requests.Take) -> Reply:
    parts, job = call.parts, _job_to_start(call, request)
    if job.spec.kind == "request" and lifecycle.is_waiting(job):
        refuse_if_locked(call, "request")
    async with parts.turn_to_start(job):
        if lifecycle.is_waiting(job):
            await start(call, job, *_processes(call, job, request))
        if lifecycle.is_waiting(job):
            parts.ledger.handle(events.WaiterListens(job))
    return {"granted": True, **views.grant(job)} if lifecycle.is_running(job) else {"granted": False}


async def start(
    call: Call,
    job: Job,
    holders: tuple[Process, ...],
    command: Process | None,
    shown: tuple[bytes, ...] | None = None,
    code_changed: str | None = None,
) -> None:
    """If the offer has gone, or the journal cannot be written, the job stays queued and keeps its place."""
    parts = call.parts
    lease = offers.lease_for(parts.table, job, holders, command, procfs.now())
    if lease is None:
        parts.ledger.handle(events.OfferFailed(job))
        return
    if command:
        asked = job.spec.demand
        lease = await parts.capper.contain(job, lease)
        if (asked.share, asked.gpu_mem) != (job.spec.demand.share, job.spec.demand.gpu_mem):
            parts.ledger.handle(events.OfferFailed(job))  # `update` came meanwhile, so its cap would be the wrong one
            return
    try:
        parts.ledger.handle(events.TakeOffer(job, lease, shown, code_changed))
    except Refusal:
        parts.ledger.handle(events.OfferFailed(job))


def _processes(call: Call, job: Job, request: requests.Take) -> tuple[tuple[Process, ...], Process | None]:
    """The holders and the command. gpud will signal all below the keeper, so that must be the caller's child."""
    if job.spec.kind == "request":
        return job.spec.script, None
    keeper, command = (pidfd.owned(pid or 0, call.uid) for pid in (request.keeper, request.command))
    if (keeper.parent, command.parent) != (call.process.pid, keeper.process.pid):
        raise Refusal(
            f"cannot start job {job.marked_id} in processes that you did not fork", "see the protocol", "denied"
        )
    return (keeper.process,), command.process


async def withdraw(call: Call, request: requests.Withdraw) -> Reply:
    """The client gives up before its command has run, or its script has learnt of the GPUs."""
    job = call.own_job(request.job, request.key)
    verdict = (
        cancellation.MAX_WAIT_RAN_OUT if request.timed_out else cancellation.on_request("its caller was interrupted")
    )
    call.parts.ledger.handle(events.Cancel(job, verdict, force=True))
    return {}


async def report(call: Call, request: requests.Report) -> replies.Standing:
    job = call.own_job(request.job, request.key)
    if job.live:
        _take_report(call, job, request)
    return views.standing(call.parts.table, job)


def _take_report(call: Call, job: Job, request: requests.Report) -> None:
    parts, lease = call.parts, job.lease
    if not (lease and lease.command and call.process in (job.spec.client, *lease.holders)):
        code = "unknown" if job.attempt > 1 else "denied"  # "unknown" sends away the keeper of an earlier attempt
        raise Refusal(f"cannot report on job {job.marked_id}: you are not its keeper", "see the protocol", code)
    if request.empty and parts.table.state.queue:
        parts.enforcer.expect_hand_off()
    parts.notices.attach(job, call.connection)
    if request.peak_ram and not (job.suspension or job.suspensions or job.suspend_failure):  # it would count GPU state
        parts.ledger.handle(events.RamMeasured(job, request.peak_ram))
    if request.emptied_at is not None and pidfd.alive(lease.command):
        parts.ledger.handle(events.SeenRunning(job))
    said = KeeperReport(
        request.exit_code,
        request.signal,
        request.empty,
        request.abandoned,
        request.emptied_at,
        out_of_ram=oom.cause(*lease.cgroups) if request.exit_code or request.signal else None,
        interrupted=request.interrupted,
        has_containers=engines.has_containers(lease, below_keeper=not request.empty),
    )
    has_others = any(Cgroup(name).is_populated() for name in lease.cgroups) if lease.cgroup else bool(job.guests)
    if job.lingering and not said.has_containers and not (said.abandoned or said.interrupted):
        parts.ledger.handle(events.ContainersGone(job, oom.cause(*lease.cgroups)))
    parts.ledger.handle(events.KeeperReported(job, said, has_others))


async def held(call: Call, request: requests.Held) -> replies.Held:
    """What a `gpuctl release` means, as arguments for the verb `release`."""
    indices = frozenset(request.gpus)
    if request.job is None:
        jobs = leases_meant(call.parts.table, call.uid, request.script[:256], indices)
    else:
        jobs = [_own_lease(call, request.job)]
        require_releasable(jobs[0], indices)
    return {"leases": [{"job": job.id, "gpus": sorted(indices.intersection(job.indices))} for job in jobs]}


async def release(call: Call, request: requests.Release) -> replies.Released:
    call.parts.ledger.handle(events.Release(_own_lease(call, request.job), frozenset(request.gpus)))
    return {"kept": call.parts.table.unwritable is None}


def _own_lease(call: Call, id: int) -> Job:
    job = call.parts.ledger.job(id)
    if job.spec.uid != call.uid:
        raise Refusal(
            f"cannot release job {job.marked_id}: it belongs to {job.spec.user}",
            f"ask them; an admin can end it with `gpuctl cancel --force {job.marked_id}`",
            "denied",
        )
    return job
