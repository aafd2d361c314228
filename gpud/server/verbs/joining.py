"""The verbs that bring processes under a lease that gpuctl did not start: `join`, `containers` and `adopt`."""

from gpuctl.protocol import mentions, replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state import lifecycle
from gpud.core.state.model import Demand, Job, Spec
from gpud.host.isolation import slices
from gpud.host.process import pidfd, procfs
from gpud.host.threads import in_thread
from gpud.server import views
from gpud.server.verbs import requests
from gpud.server.verbs.context import Call
from gpud.server.verbs.leasing import refuse_if_locked
from gpud.server.workers.containers import NoCgroup

MAX_GUESTS = 256
READING_PATIENCE = 5.0


async def join(call: Call, request: requests.Join) -> replies.Joined:
    """For `exec`: the caller itself becomes part of its owner's job."""
    parts, job = call.parts, call.parts.ledger.job(request.job, request.task)
    if job.spec.uid != call.uid:
        raise Refusal(
            f"cannot join job {job.marked_id}: it belongs to {job.spec.user}", f"see `{mentions.LS} --mine`", "denied"
        )
    _require_running(job)
    if job.spec.is_contained:
        guests = tuple(guest for guest in job.guests if pidfd.alive(guest) and guest != call.process)
        if len(guests) >= MAX_GUESTS:
            raise Refusal(f"cannot join job {job.marked_id}: {MAX_GUESTS} others have", "end some of them first")
        parts.ledger.handle(events.Join(job, (*guests, call.process)))
        await parts.enforcer.admit(job, call.process)
        _require_running(job)
    return {**views.grant(job), "job": job.id, "key": job.spec.key}


def _require_running(job: Job) -> None:
    if job.sweep:
        raise Refusal(f"cannot join job {job.marked_id}: it is a sweep", f"name one of its tasks, as in {job.id}.0")
    if not lifecycle.is_running(job):
        raise Refusal(f"cannot join job {job.marked_id}: it is {job.state}", "only a running job can be joined")
    if job.suspension:
        why = f"cannot join job {job.marked_id}: it is {job.suspension.step}"
        raise Refusal(why, f"try again after `gpuctl resume --wait {job.marked_ref}`")


async def containers(call: Call, request: requests.Containers) -> replies.Containers:
    """The cgroup that a container engine is to be given. Root may ask too, since many reach Docker through sudo."""
    job = call.parts.ledger.job(request.job)
    if call.uid != 0 or job.spec.key != request.key:
        job = call.own_job(request.job, request.key)
    try:
        name = await call.parts.containers.cgroup_for(job)
    except NoCgroup as problem:
        return {"cgroup": None, "slice": None, "problem": str(problem)}
    if await call.parts.capper.cap_cgroup(job, name):
        call.parts.capper.renew_soon()  # it tries again, and tells the job's owner
    return {"cgroup": name, "slice": slices.unit_of(name), "problem": None}


async def adopt(call: Call, request: requests.Adopt) -> replies.Adopted:
    parts = call.parts
    refuse_if_locked(call, "adopt")
    process, user = pidfd.owned(request.pid, call.uid).process, await call.user()
    command = await in_thread(lambda: (procfs.read(process.pid, "cmdline") or b"")[: 1 << 16].split(b"\0")[:-1])
    await parts.poller.fresh(READING_PATIENCE)
    # Asking again, as after a lost reply, finds the same job.
    for job in parts.table.state.leased.values():
        if job.spec.kind == "adopt" and job.spec.script == (process,):
            return {"job": job.id, "gpus": job.indices}
    key = f"adopt-{process.pid}-{process.start}-{parts.table.state.next_job}"
    spec = Spec(key, "adopt", call.uid, user, Demand(), call.process, (process,), tuple(command))
    parts.ledger.handle(events.Adopt(spec))
    job = parts.table.state.by_key[call.uid, key]
    return {"job": job.id, "gpus": job.indices}
