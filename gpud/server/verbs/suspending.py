"""The verbs `suspend`, `resume` and `prove_suspend`."""

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core import events
from gpud.core.state import lifecycle
from gpud.core.state.model import Job
from gpud.core.state.table import Table
from gpud.core.suspension import eligibility
from gpud.host.process import procfs
from gpud.server import views
from gpud.server.transport.connection import Reply
from gpud.server.verbs import intake, requests
from gpud.server.verbs.context import Call
from gpud.server.workers import suspender

READING_PATIENCE = 3.0


async def suspend(call: Call, request: requests.Ref) -> replies.Moved:
    job, table = intake.job_at(call, request, "suspend"), call.parts.table
    await call.require_owner_or_admin(job, "suspend")
    user = await call.user()
    await call.after(call.parts.poller.fresh(READING_PATIENCE))
    may_begin = lifecycle.is_running(job) and not eligibility.of_job(table, job)
    if may_begin and (lack := await suspender.lack_of_ram(table, job, eligibility.memory_of(table, job))):
        raise Refusal(f"cannot suspend job {job.marked_ref}: {lack}", "try again when there is more RAM free")
    changed = call.parts.ledger.handle(events.Suspend(job, user, by_admin=job.spec.uid != call.uid))
    return _moved(call, job, bool(changed), _doubts(table, job) if changed else [])


def _doubts(table: Table, job: Job) -> list[str]:
    """What keeps gpud from suspending by itself is only a warning here."""
    assert job.lease
    found = []
    if not job.lease.fenced:
        found.append("it has no fence, so nothing keeps its other processes off the GPU meanwhile")
    if obstacle := eligibility.of_proof(table, job.gpus[0].uuid):
        found.append(f"{obstacle.why}, so resuming is untried here")
    return found


async def resume(call: Call, request: requests.Ref) -> replies.Moved:
    job = intake.job_at(call, request, "resume")
    await call.require_owner_or_admin(job, "resume")
    # Only then are groups looked up: a notebook asks before each cell.
    is_admin = bool(job.suspension and job.suspension.by_admin) and await call.is_admin()
    changed = call.parts.ledger.handle(events.Resume(job, await call.user(), is_admin))
    return _moved(call, job, bool(changed), [])


def _moved(call: Call, job: Job, changed: bool, warnings: list[str]) -> replies.Moved:
    (view,) = views.jobs(call.parts.table, [job], call.uid)
    return {"now": procfs.now().wall, "job": view, "changed": changed, "warnings": warnings}


async def prove(call: Call, request: requests.ProveSuspend) -> Reply:
    call.parts.ledger.handle(events.Prove(request.driver, request.passed, request.failed, await call.user()))
    call.parts.poller.wake()
    return {}
