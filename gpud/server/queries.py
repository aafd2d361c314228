"""The verbs that only read. Each answers with one page at most, so that none stalls the loop."""

import asyncio
import heapq
from contextlib import suppress

from gpud.core.model import EventFilter
from gpud.host import procfs
from gpud.server import requests, views
from gpud.server.connection import Message
from gpud.server.context import Call

PAGE = 1000
LS_PATIENCE = 0.25  # for a fresh reading, before the last one has to do
LONG_POLL = 20.0


async def ls(call: Call, request: requests.Ls) -> Message:
    """The first page has every running job. `after` and `limit` page through the queue."""
    table = call.parts.table
    if not request.after:
        await call.parts.granter.fresh(LS_PATIENCE)
    running, queue = (
        [job for job in jobs.values() if job.id > request.after and (not request.mine or job.spec.uid == call.uid)]
        for jobs in (table.state.running, table.state.queue)
    )
    page = queue[: max(0, min(PAGE, PAGE if request.limit is None else request.limit))]
    chosen = list(heapq.merge(sorted(running, key=lambda job: job.id), page, key=lambda job: job.id))
    return {
        "now": procfs.now().wall,
        "gpus": views.gpus(table),
        "jobs": views.jobs(table, chosen, call.uid),
        "more": len(queue) - len(page),
        "after": page[-1].id if page else request.after,
        "warnings": views.warnings(table),
        "enforce": call.parts.settings.enforce,
        "lapses": call.parts.enforcer.warnings(),
        "notes": call.parts.enforcer.notes(),
    }


async def show(call: Call, request: requests.Show) -> Message:
    ledger = call.parts.ledger
    (job,) = views.jobs(ledger.table, [ledger.job(request.job)], call.uid)
    job["events"] = [views.event(e) for e in ledger.events(EventFilter(job=request.job), 0, PAGE, newest=True)]
    return {"now": procfs.now().wall, "job": job}


async def events(call: Call, request: requests.Events) -> Message:
    """With `wait`, an answer that would be empty is held back until something happens."""
    ledger, state = call.parts.ledger, call.parts.table.state
    if request.wait and request.after + 1 >= state.next_event:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(call.parts.changed.wait(), LONG_POLL)
    wanted = EventFilter(request.job, request.user, request.since)
    limit = PAGE if request.tail is None else max(0, min(request.tail, PAGE))
    found = ledger.events(wanted, max(0, request.after), limit, newest=request.tail is not None)
    more = request.tail is None and len(found) == PAGE
    after = found[-1].seq if more else state.next_event - 1
    return {"events": [views.event(event) for event in found], "more": more, "after": after}
