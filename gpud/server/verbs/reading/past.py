"""The verbs that look back: `history`, `tasks`, `newest` and `events`."""

import asyncio
from heapq import nsmallest
from itertools import islice

from gpuctl.protocol import replies
from gpuctl.protocol.wire import Refusal
from gpud.core.state import sweeps
from gpud.core.state.model import AuditFilter, JobFilter
from gpud.host.process import procfs
from gpud.server.verbs import requests
from gpud.server.verbs.context import Call
from gpud.server.verbs.reading.pages import (
    LONG_POLL,
    PAGE,
    PAGE_BYTES,
    event_views,
    job_views,
    page_length,
    within_size,
)


async def history(call: Call, request: requests.History) -> replies.HistoryPage:
    """Ended jobs, the highest id first. `before` pages through them."""
    wanted = JobFilter(request.user, request.since, request.tasks)
    async with call.alone(call.connection.quota.searching):
        before = request.before or call.parts.table.state.next_job
        found, is_cut = await call.parts.history.jobs(wanted, before, page_length(request.limit), PAGE_BYTES)
        page = within_size(found)
        more = is_cut or len(page) < len(found) or len(page) == PAGE
        return {"now": procfs.now().wall, "jobs": await job_views(call, page), "more": more}


async def tasks(call: Call, request: requests.Tasks) -> replies.TaskPage:
    """A sweep's tasks that have ended, in order. Those that were cancelled before they became jobs are left out."""
    ledger = call.parts.ledger
    sweep = ledger.job(request.job)
    if not sweep.progress:
        raise Refusal(f"cannot list the tasks of job {sweep.marked_id}: it is no sweep", "use `show`", "usage")
    async with call.alone(call.connection.quota.searching):
        if request.unsuccessful:
            numbers = nsmallest(PAGE, (task for task in sweep.progress.unfinished if task > request.after))
        else:
            numbers = list(islice(sweeps.become_jobs(sweep, request.after), PAGE))
        found = [ledger.find_task(sweep, number) async for number in call.parts.pacer.each(numbers)]
        ended = [task for task in found if task and not task.live]
        page = within_size(ended)
        is_cut = len(page) < len(ended)
        after = (page[-1].task or 0) if is_cut else max(numbers, default=request.after)
        jobs = await job_views(call, page)
        return {"now": procfs.now().wall, "jobs": jobs, "after": after, "more": is_cut or len(numbers) == PAGE}


async def newest(call: Call, request: requests.Newest) -> replies.Newest:
    """The caller's newest job, live or ended. A sweep stands for its tasks."""
    state = call.parts.table.state
    async with call.alone(call.connection.quota.searching):
        known = max((job.id for job in state.jobs.values() if job.spec.uid == call.uid and not job.parent), default=0)
        past, _ = await call.parts.history.jobs(JobFilter(await call.user()), state.next_job, 1, PAGE_BYTES)
    return {"job": max([known, *(job.id for job in past)]) or None}


async def events(call: Call, request: requests.Events) -> replies.EventPage:
    """With `wait`, an answer that would be empty is held back until something happens."""
    state = call.parts.table.state
    if request.wait and request.after + 1 >= state.next_event:
        await call.after(asyncio.wait_for(call.parts.changed.wait(), LONG_POLL))
    wanted = AuditFilter(request.job, request.user, request.since)
    async with call.alone(call.connection.quota.searching):
        last, newest = state.next_event - 1, request.tail is not None
        found = await call.parts.history.events(wanted, max(0, request.after), page_length(request.tail), newest=newest)
        more = not newest and len(found) == PAGE
        return {"events": await event_views(call, found), "more": more, "after": found[-1].seq if more else last}
