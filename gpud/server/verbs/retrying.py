"""The verbs for what has failed: `failures`, `payload` and `retry`."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core.jobs import retries
from gpud.core.state.model import Job, Spec
from gpud.host.process import identity, procfs
from gpud.host.threads import in_thread
from gpud.server.verbs import batch, dependencies, intake, requests
from gpud.server.verbs.context import Call
from gpud.server.verbs.reading import pages
from gpud.server.workers.launcher import stored_order


async def _family(call: Call, job: Job) -> list[Job]:
    """In the order of their ids. Those that the history has forgotten are left out."""
    ledger, pacer = call.parts.ledger, call.parts.pacer
    first = ledger.find(job.parent or job.id) or job
    while first.retry_of and (earlier := ledger.find(first.retry_of)):
        first = earlier
        await pacer.pause()
    family = [first]
    for member in family:  # it grows meanwhile
        async for id in pacer.each(ledger.retries_of([member.id]).get(member.id, [])):
            if retry := ledger.find(id):
                family.append(retry)
    return sorted(family, key=lambda member: member.id)


def _as_of_now(job: Job) -> Job:
    """A copy of a live job, which a thread may read while the loop changes the job itself."""
    if not job.live:
        return job
    progress = job.progress and replace(job.progress, unfinished=list(job.progress.unfinished))
    return replace(job, progress=progress)


async def _standing(job: Job, family: list[Job]) -> retries.Standing:
    return await in_thread(partial(retries.standing, _as_of_now(job), list(map(_as_of_now, family))))


def _tasks_that_were_jobs(left: dict[int, Job]) -> list[int]:
    """The others were cancelled with their sweep, and there may be a million of them."""
    ended: dict[int, set[int]] = {}
    for holder in left.values():
        if holder.progress and holder.id not in ended:
            ended[holder.id] = set(holder.progress.unfinished)
    return sorted(task for task, holder in left.items() if not holder.progress or task in ended[holder.id])


async def failures(call: Call, request: requests.Failures) -> replies.Failures:
    """The last run of each task that is still to be mended, a page at a time."""
    ledger = call.parts.ledger
    job = ledger.job(request.job, request.task)
    async with call.alone(call.connection.quota.searching):
        family = await _family(call, job)
        found = await _standing(job, family)
        numbers = await in_thread(partial(_tasks_that_were_jobs, found.left))
        start = bisect_right(numbers, request.after)
        runs, after = [], request.after
        async for task in call.parts.pacer.each(numbers[start : start + pages.page_length(request.limit)]):
            holder = found.left[task]
            run = ledger.find_task(holder, task) if holder.sweep else holder
            if run:
                runs.append(run)
            after = task
        page = pages.within_size(runs)
        if len(page) < len(runs):
            after = page[-1].task or 0
        return {
            "now": procfs.now().wall,
            "jobs": await pages.job_views(call, page),
            "after": after,
            "more": bool(numbers) and after < numbers[-1],
            "left": len(found.left),
            "mended": found.mended,
            "retrying": found.retrying,
            "under_way": [retry.id for retry in found.under_way],
            "family": [member.id for member in family],
        }


def _own_job(call: Call, id: int, task: int | None, what: str) -> Job:
    job = call.parts.ledger.job(id, task)
    if job.spec.uid != call.uid:
        raise Refusal(f"cannot {what} job {job.marked_ref}: it belongs to {job.spec.user}", "ask them to", "denied")
    return job


async def _stored_payload(call: Call, job: Job, what: str) -> bytes:
    try:
        payload: bytes = (await in_thread(partial(stored_order, call.parts.launches, job)))["payload"]
    except OSError:
        why = "its environment is kept for only a week, and less if newer ones of yours need the room"
        raise Refusal(f"cannot {what} job {job.marked_ref}: {why}", "submit it anew") from None
    return payload


async def payload(call: Call, request: requests.Ref) -> replies.Payload:
    """Not even an admin gets another's."""
    what = "read the environment of"
    job = _own_job(call, request.job, request.task, what)
    if job.spec.batch is None:
        raise Refusal(f"cannot {what} job {job.marked_ref}: only a submitted job's is kept", "see /proc/PID/environ")
    identity.require_unconfined(call.process, f"cannot {what} job {job.marked_ref}")
    async with call.alone(call.connection.quota.searching):
        stored = await _stored_payload(call, job, what)
    return {"payload": stored, "command": list(job.spec.command), "cwd": job.spec.cwd or b"/", "params": job.params}


async def retry(call: Call, request: requests.Retry) -> replies.Standing:
    async with call.connection.quota.retrying:
        return await _retry(call, request)


async def _retry(call: Call, request: requests.Retry) -> replies.Standing:
    job = _own_job(call, request.job, request.task, "retry")
    intake.check_key(request.key)
    if made_before := call.parts.ledger.by_key(call.uid, request.key):
        return intake.standing_with_warnings(call, made_before)
    before = await dependencies.find(call, request.after or (), request.after_any)
    retries.check(job, request.after is not None, request.tasks is not None)
    found = await _standing(job, await _family(call, job))
    if request.once and not found.left:
        hint = f"see `gpuctl show {job.marked_id}`"
        raise Refusal(f"cannot retry job {job.marked_ref}: another retry has got there first", hint)

    def make_spec() -> tuple[Spec, list[str]]:
        tasks = retries.tasks_to_repeat(job, found, request.tasks) if job.sweep else []
        spec = retries.spec_for_retry(job, tasks, intake.changes(request), request.limit)
        return spec, retries.warnings(job, found, tasks)

    spec, warnings = await in_thread(make_spec)
    spec = _with_changes(spec, request, before)
    spec = replace(spec, key=request.key, user=await call.user())
    stored = request.payload if request.payload is not None else await _stored_payload(call, job, "retry")
    standing = intake.standing_with_warnings(call, await batch.queue(call, spec, stored, before.jobs))
    standing["warnings"] += warnings
    return standing


def _with_changes(spec: Spec, request: requests.Retry, before: dependencies.Dependencies) -> Spec:
    assert spec.batch
    changed = replace(spec.batch, after=before.after, after_any=before.after_any)
    if request.max_wait is not None:
        changed = replace(changed, max_wait=request.max_wait)
    if request.code:
        changed = replace(changed, **vars(request.code))
    spec = replace(spec, batch=changed)
    if request.name is not None:
        spec = replace(spec, name=request.name)
    if request.notify:
        notify, channels = tuple(dict.fromkeys(request.notify)), tuple(dict.fromkeys(request.channels))
        spec = replace(spec, notify=notify, channels=channels)
    return spec
