"""The verbs that only read. Each answers with one page at most, so that none stalls the loop."""

import asyncio
from collections.abc import Iterable
from itertools import chain, islice

from gpud.core.line import Line
from gpud.core.model import EventFilter, Job, JobFilter
from gpud.core.plan import Plan
from gpud.host import procfs
from gpud.server import requests, views
from gpud.server.connection import Message
from gpud.server.context import Call

PAGE, PAGE_BYTES = 1000, 2 << 20
LS_PATIENCE = 0.25  # for a fresh reading, before the last one has to do
LONG_POLL = 20.0


def _page(limit: int | None) -> int:
    return PAGE if limit is None else max(0, min(limit, PAGE))


def _within_size(jobs: Iterable[Job]) -> list[Job]:
    page, room = [], PAGE_BYTES
    for job in jobs:
        page.append(job)
        if (room := room - sum(map(len, job.spec.command)) - 16 * len(job.spec.command)) < 0:
            break
    return page


async def ls(call: Call, request: requests.Ls) -> Message:
    """The first page has every running job. `after` or `line`, and `limit`, page through those that wait."""
    table = call.parts.table
    if request.fresh and not request.after:
        await call.after(call.parts.granter.fresh(LS_PATIENCE))
    live = [job for job in table.state.jobs.values() if job.ended is None]
    live = [job for job in live if job.spec.uid == call.uid] if request.mine else live
    chosen, queue = [], []
    after, begun, fold = request.after, request.begun, request.fold
    for job in live:
        if job.lease or job.started or (begun and job.stints) or (job.parent and job.id in table.offers):
            chosen += [job] * (not after)
        elif job.id > after and not (fold and job.parent):
            queue.append(job)
    skip = min(max(0, request.line or 0), len(queue))
    ordered: Iterable[Job] = queue
    if request.line is not None and request.limit != 0 and table.state.queue:
        by_id = {job.id: job for job in queue}
        ahead = (by_id.pop(job.parent or job.id, None) for job in Line(table, Plan(table, procfs.now())))
        ordered = chain(filter(None, ahead), by_id.values())
    page = _within_size(islice(ordered, skip, skip + _page(request.limit)))
    chosen = sorted(chosen + page, key=lambda job: job.id)
    return {
        "now": procfs.now().wall,
        "gpus": views.gpus(table),
        "jobs": views.jobs(table, chosen, call.uid),
        "more": len(queue) - skip - len(page),
        "after": page[-1].id if page else request.after,
        "warnings": views.warnings(table),
        "enforce": call.parts.settings.enforce,
        "lapses": call.parts.enforcer.warnings(),
        "notes": call.parts.enforcer.notes(),
    }


async def show(call: Call, request: requests.Show) -> Message:
    """With `wait`, the answer is held back for that long, or until the job has ended."""
    ledger, loop = call.parts.ledger, asyncio.get_running_loop()
    deadline = loop.time() + min(request.wait, LONG_POLL)
    while (job := ledger.job(request.job, request.task)).live and (left := deadline - loop.time()) > 0:
        await call.after(asyncio.wait_for(call.parts.changed.wait(), left))
    (view,) = views.jobs(ledger.table, [job], call.uid)
    if request.events:
        found = [] if job.id == job.parent else ledger.events(EventFilter(job=job.id), 0, PAGE, newest=True)
        view["events"] = list(map(views.event, found))
    return {"now": procfs.now().wall, "job": view}


async def history(call: Call, request: requests.History) -> Message:
    """Ended jobs, the highest id first. `before` pages through them."""
    ledger, wanted = call.parts.ledger, JobFilter(request.user, request.since, request.tasks)
    found = ledger.ended(wanted, request.before or ledger.table.state.next_job, _page(request.limit))
    return {"now": procfs.now().wall, "jobs": views.jobs(ledger.table, found, call.uid), "more": len(found) == PAGE}


async def events(call: Call, request: requests.Events) -> Message:
    """With `wait`, an answer that would be empty is held back until something happens."""
    ledger, state = call.parts.ledger, call.parts.table.state
    if request.wait and request.after + 1 >= state.next_event:
        await call.after(asyncio.wait_for(call.parts.changed.wait(), LONG_POLL))
    wanted = EventFilter(request.job, request.user, request.since)
    found = ledger.events(wanted, max(0, request.after), _page(request.tail), newest=request.tail is not None)
    more = request.tail is None and len(found) == PAGE
    after = found[-1].seq if more else state.next_event - 1
    return {"events": [views.event(event) for event in found], "more": more, "after": after}


async def trends(call: Call, request: requests.Trends) -> Message:
    now = procfs.now().wall
    return call.parts.granter.gauges.view(request.since, request.until or now, request.points, now)


async def stats(call: Call, request: requests.Stats) -> Message:
    return {"paused": call.parts.table.paused, **call.parts.tally.view(procfs.now().wall)}
